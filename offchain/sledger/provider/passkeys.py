"""WebAuthn ceremonies, and the passkeys that wallets have signed for."""

import secrets
import time
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, Literal
from urllib.parse import urlsplit

import webauthn
from sqlalchemy import Row, select
from webauthn.helpers import options_to_json_dict, parse_authentication_credential_json
from webauthn.helpers.structs import (
    AuthenticatorSelectionCriteria,
    PublicKeyCredentialDescriptor,
    ResidentKeyRequirement,
    UserVerificationRequirement,
)

from sledger.errors import SledgerError
from sledger.protocol.fields import keccak
from sledger.protocol.signing import recover
from sledger.provider.callers import DeniedError, NotFoundError, NotNowError, TooManyError
from sledger.provider.database import former_markets, passkeys
from sledger.system import log
from sledger.system.sql import Store
from sledger.wire.node_api import Binding, Ceremony, Credential, NodeIdentity, Passkey, TokenRequest

CEREMONY_SECONDS = 300
_MOST_PASSKEYS, _MOST_CEREMONIES, _MOST_CEREMONIES_A_SUBJECT = 16, 10_000, 16
_VERIFIED = UserVerificationRequirement.REQUIRED


@dataclass
class Pending:
    """A ceremony. With no booking, it makes a passkey. Times are by the monotonic clock."""

    wallet: str
    booking_id: int | None
    id: str = field(default_factory=secrets.token_urlsafe)
    challenge: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    code: str = field(default_factory=lambda: f"{secrets.randbelow(1000):03} {secrets.randbelow(1000):03}")
    options: dict[str, Any] = field(default_factory=dict)
    state: Literal["waiting", "done", "failed"] = "waiting"
    changed_at: float = field(default_factory=time.monotonic)
    made: Credential | None = None
    signed_in_with: bytes | None = None
    token: TokenRequest | None = None

    @property
    def age(self) -> float:
        return time.monotonic() - self.changed_at

    def shown(self) -> Ceremony:
        return Ceremony(
            self.state, self.wallet, self.booking_id, self.code, self.options, self.made, self.token
        )


class Passkeys:
    def __init__(self, store: Store, node: NodeIdentity) -> None:
        self._store, self._node, self._host = store, node, str(urlsplit(node.url).hostname)
        self._ceremonies: dict[str, Pending] = {}
        self._lock = Lock()

    def of(self, wallet: str) -> tuple[Passkey, ...]:
        return tuple(Passkey(row.id, row.added_at) for row in self._rows(wallet))

    def begin_enrolment(self, wallet: str) -> Pending:
        self._require_room(wallet)
        pending = Pending(wallet, None)
        # With a user handle of its own, it replaces no passkey that the authenticator already has.
        options = webauthn.generate_registration_options(
            rp_id=self._host,
            rp_name="Sledger",
            user_name=wallet,
            challenge=pending.challenge,
            timeout=CEREMONY_SECONDS * 1000,
            authenticator_selection=AuthenticatorSelectionCriteria(
                resident_key=ResidentKeyRequirement.PREFERRED, user_verification=_VERIFIED
            ),
        )
        return self._add(pending, options_to_json_dict(options))

    def begin_sign_in(self, wallet: str, booking_id: int, token: TokenRequest | None) -> Pending:
        if not (rows := self._rows(wallet)):
            raise DeniedError(f"{wallet} has no passkey at this node. Make one with `sledger passkey add`.")
        pending = Pending(wallet, booking_id, token=token)
        options = webauthn.generate_authentication_options(
            rp_id=self._host,
            challenge=pending.challenge,
            timeout=CEREMONY_SECONDS * 1000,
            allow_credentials=[PublicKeyCredentialDescriptor(row.credential_id) for row in rows],
            user_verification=_VERIFIED,
        )
        return self._add(pending, options_to_json_dict(options))

    def ceremony(self, ceremony_id: str) -> Pending:
        pending = self._ceremonies.get(ceremony_id)
        if not pending or pending.age > CEREMONY_SECONDS:
            raise NotFoundError("That link has expired. Run the command again for a new one.")
        return pending

    def holds(self, pending: Pending) -> bool:
        return pending.id in self._ceremonies

    def answer(self, ceremony_id: str, credential: dict[str, Any]) -> Pending:
        """A ceremony takes one answer, right or wrong."""
        with self._lock:
            pending = self.ceremony(ceremony_id)
            if pending.state != "waiting":
                raise NotNowError("That link has been used. Run the command again for a new one.")
            try:
                (self._sign_in if pending.booking_id else self._make)(pending, credential)
            # Whatever the library makes of a stranger's bytes, it is no sign-in.
            except Exception as error:
                pending.state = "failed"
                log.warning("refused", f"A passkey of {pending.wallet} was refused.")
                if isinstance(error, SledgerError):
                    raise
                raise DeniedError("The passkey's answer does not verify. Run the command again.") from None
            pending.changed_at, pending.state = time.monotonic(), "done"
            return pending

    def bind(self, wallet: str, binding: Binding) -> Passkey:
        with self._lock:
            pending = self.ceremony(binding.ceremony)
            if pending.wallet != wallet or not (made := pending.made):
                raise NotNowError(
                    "That ceremony has made no passkey for this wallet. Finish it in a browser."
                )
            if recover(self._node.passkey_digest(wallet, made), binding.signature) != wallet:
                raise DeniedError(f"signature: {wallet} did not sign this passkey for this node.")
            self._require_room(wallet)
            passkey = Passkey(keccak(made.credential_id), int(time.time()))
            row = {**vars(passkey), **vars(made), "wallet": wallet, "signature": binding.signature}
            with self._store.changing() as db:
                db.execute(passkeys.insert().prefix_with("OR REPLACE"), row | {"sign_count": 0})
            # The page that made the passkey waits for this, and only then says that it was added.
            pending.made, pending.changed_at = None, time.monotonic()
        log.info("passkey", f"{wallet} added a passkey.")
        return passkey

    def remove(self, wallet: str, passkey: bytes) -> None:
        with self._store.changing() as db:
            if not db.execute(passkeys.delete().filter_by(wallet=wallet, id=passkey)).rowcount:
                raise NotFoundError(
                    "The wallet has no such passkey. `sledger passkey list` shows its passkeys."
                )

    def _make(self, pending: Pending, credential: dict[str, Any]) -> None:
        made = webauthn.verify_registration_response(credential=credential, **self._expected(pending))
        pending.made = Credential(made.credential_id, made.credential_public_key)

    def _sign_in(self, pending: Pending, credential: dict[str, Any]) -> None:
        answer = parse_authentication_credential_json(credential)
        row = {row.credential_id: row for row in self._rows(pending.wallet)}[answer.raw_id]
        verified = webauthn.verify_authentication_response(
            credential=answer,
            credential_public_key=row.public_key,
            credential_current_sign_count=row.sign_count,
            **self._expected(pending),
        )
        with self._store.changing() as db:
            own = passkeys.update().filter_by(wallet=pending.wallet, id=row.id)
            db.execute(own.values(sign_count=verified.new_sign_count))
        pending.signed_in_with = row.id

    def _expected(self, pending: Pending) -> dict[str, Any]:
        return {
            "expected_challenge": pending.challenge,
            "expected_rp_id": self._host,
            "expected_origin": self._node.url,
            "require_user_verification": True,
        }

    def _rows(self, wallet: str) -> list[Row[Any]]:
        """Only those that the wallet signed for at this address, on any market that it has served."""
        with self._store.reading() as db:
            rows = db.execute(select(passkeys).filter_by(wallet=wallet).order_by(passkeys.c.added_at)).all()
            former = [self._node._replace(market=each) for each in db.scalars(select(former_markets))]

        def is_signed(row: Row[Any], node: NodeIdentity) -> bool:
            made = Credential(row.credential_id, row.public_key)
            return recover(node.passkey_digest(wallet, made), row.signature) == wallet

        return [row for row in rows if any(is_signed(row, node) for node in (self._node, *former))]

    def _require_room(self, wallet: str) -> None:
        if len(self._rows(wallet)) >= _MOST_PASSKEYS:
            raise NotNowError(
                f"A wallet has at most {_MOST_PASSKEYS} passkeys. Use `sledger passkey remove`."
            )

    def _add(self, pending: Pending, options: dict[str, Any]) -> Pending:
        pending.options, subject = options, (pending.wallet, pending.booking_id)
        with self._lock:
            kept = {each.id: each for each in self._ceremonies.values() if each.age <= CEREMONY_SECONDS}
            alike = [each for each in kept.values() if (each.wallet, each.booking_id) == subject]
            if len(alike) >= _MOST_CEREMONIES_A_SUBJECT:
                del kept[alike[0].id]
            if len(kept) >= _MOST_CEREMONIES:
                raise TooManyError("Too many sign-ins are under way. Try again in five minutes.")
            self._ceremonies = kept | {pending.id: pending}
        return pending
