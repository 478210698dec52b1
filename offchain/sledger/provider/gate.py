"""Who gets a shell: one who has the service key, signs in with a passkey, and whose wallet is on the list.

A token stands in for the sign-in that made it, and all three are checked again each time that it is used.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from threading import RLock
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Row, func, select

from sledger.chain.market import Booking
from sledger.protocol.codec import encode
from sledger.protocol.units import format_time
from sledger.provider import metrics
from sledger.provider.callers import ApiError, DeniedError, NotFoundError, NotNowError, TooManyError
from sledger.provider.database import (
    access,
    is_of_this_market,
    read_access,
    read_tokens,
    shells,
    tokens,
    workspaces,
)
from sledger.provider.machines import Machine
from sledger.provider.passkeys import Passkeys, Pending
from sledger.provider.watch import Watch, workspace_name
from sledger.system import log
from sledger.system.sql import Store, upsert
from sledger.wire.node_api import (
    SESSION_SECONDS,
    Access,
    AccessRequest,
    AccessToken,
    Ending,
    IssuedToken,
    OpenedAccess,
    Party,
    SignIn,
    SignInRequest,
)

GRANT_SECONDS = 60
_MOST_SHELLS, _MOST_TOKENS = 16, 256


class Factors(NamedTuple):
    """What a sign-in showed, with the token that was made from it if that is what came."""

    booking_id: int
    key_hash: bytes
    wallet: str
    passkey: bytes
    token: AccessToken | None = None


@dataclass(eq=False)
class Shell:
    """One that is live. `close` can be called from any thread."""

    machine: Machine
    booking: Booking
    by: Factors
    close: Callable[[Ending], None]
    receipt: int = 0

    @property
    def name(self) -> str:
        return workspace_name(self.booking)


class Gate:
    def __init__(
        self, store: Store, machines: Mapping[str, Machine], watch: Watch, passkeys: Passkeys
    ) -> None:
        self._store, self._machines, self._watch, self._passkeys = store, machines, watch, passkeys
        # By the grant's hash: its ceremony, and the hash of the service key that began it.
        self._grants: dict[bytes, tuple[Pending, bytes]] = {}
        self._live: set[Shell] = set()
        # Held from a check to what follows from it, so that no shell slips past a revocation.
        self._lock = RLock()

    def open(self, booking: Booking, asked: AccessRequest, by: Party) -> OpenedAccess:
        """A new service key and list replace any earlier ones. A quote is taken to be the node's own."""
        name, machine, key = workspace_name(booking), self._machine(booking), secrets.token_urlsafe()
        if self._watch.is_over(booking):
            raise NotNowError(f"Booking {booking.id} is over.")
        wallets = tuple(dict.fromkeys(asked.wallets or [booking.renter]))
        opened = Access(booking.id, wallets, int(time.time()), by, None, None)
        with self._lock:
            if by == "renter" and (before := self._access(name)) and before.revoked_by == "operator":
                raise DeniedError(
                    "The operator revoked this access, and only the operator can open it again."
                )
            with self._store.changing() as db:
                image = db.scalar(select(workspaces.c.image).filter_by(name=name))
                if image is None:
                    image, quote = (
                        _image_for(machine, booking, asked, by),
                        asked.quote and encode(asked.quote),
                    )
                    db.execute(workspaces.insert().values(name=name, image=image, quote=quote))
                elif asked.image not in (None, image):
                    raise ApiError(f"image: this workspace has {image!r}, which cannot change; leave it out")
                upsert(db, access, [{**vars(opened), "name": name, "key_hash": _hashed(key)}])
            self._close(lambda shell: shell.name == name, "replaced")
            self._void(tokens.c.name == name)
        log.info("opened", f"The {by} opened access to booking {booking.id}.")
        return OpenedAccess(opened, key)

    def revoke(self, booking_id: int, by: Party) -> Access:
        """It needs no chain. What the operator revokes, the supervisor ends and the renter cannot undo."""
        with self._lock:
            self._close(lambda shell: shell.booking.id == booking_id, "revoked")
            with self._store.changing() as db:
                own = (access.c.booking_id == booking_id) & is_of_this_market(access)
                unrevoked = access.update().where(own, access.c.revoked_by.is_distinct_from("operator"))
                db.execute(unrevoked.values(revoked_at=int(time.time()), revoked_by=by))
                name = db.scalar(select(access.c.name).where(own).order_by(access.c.opened_at.desc()))
            self._void(tokens.c.name == name)
        if not name:
            raise NotFoundError(f"No access to booking {booking_id} was ever opened here.")
        log.info("revoked", f"The {by} revoked access to booking {booking_id}.")
        return read_access(self._store, name=name)[0]

    def remove_passkey(self, wallet: str, passkey: bytes) -> None:
        with self._lock:
            self._passkeys.remove(wallet, passkey)
            self._close(
                lambda shell: (shell.by.wallet, shell.by.passkey) == (wallet, passkey), "passkey removed"
            )
            self._void((tokens.c.wallet == wallet) & (tokens.c.passkey == passkey))

    @property
    def has_shells(self) -> bool:
        return bool(self._live)

    def is_listed(self, wallet: str) -> bool:
        return any(
            wallet in each.wallets and not each.revoked_at
            for name in self._watch.live()
            for each in read_access(self._store, name=name)
        )

    def begin_sign_in(self, asked: SignInRequest) -> SignIn:
        key_hash, grant = _hashed(asked.service_key), secrets.token_urlsafe()
        if asked.token and not asked.token.label and asked.token.seconds > SESSION_SECONDS:
            raise ApiError(
                f"token.seconds: a session lasts at most {SESSION_SECONDS} seconds; for longer, add a label"
            )
        self._require_entry(asked.booking_id, key_hash, asked.wallet)
        pending = self._passkeys.begin_sign_in(asked.wallet, asked.booking_id, asked.token)
        with self._lock:
            self._grants = {
                each: held for each, held in self._grants.items() if self._passkeys.holds(held[0])
            }
            self._grants[_hashed(grant)] = pending, key_hash
        return SignIn(pending.id, grant)

    def issue_token(self, grant: str) -> IssuedToken:
        """Only for a grant, so that no token can make another."""
        secret, token_id, now = secrets.token_urlsafe(), secrets.token_hex(6), int(time.time())
        with self._lock:
            pending, by = self._spend(grant)
            if not pending.token:
                raise DeniedError("That sign-in did not ask for a token. Sign in again.")
            name = workspace_name(self._require_factors(by))
            row = by._asdict() | {
                "id": token_id,
                "secret_hash": _hashed(secret),
                "label": pending.token.label,
            }
            del row["token"]
            live = select(func.count()).where(
                tokens.c.name == name, tokens.c.expires_at > now, tokens.c.revoked_at.is_(None)
            )
            with self._store.changing() as db:
                if db.execute(live).scalar_one() >= _MOST_TOKENS:
                    raise NotNowError(
                        f"A booking has at most {_MOST_TOKENS} tokens and sessions. Revoke some."
                    )
                db.execute(
                    tokens.insert().values(
                        **row, name=name, opened_at=now, expires_at=now + pending.token.seconds
                    )
                )
        log.info("token", f"{by.wallet} made the token {token_id} for booking {by.booking_id}.")
        return IssuedToken(read_tokens(self._store, id=token_id)[0], secret)

    def check_token(self, secret: str) -> tuple[AccessToken, Booking]:
        """It raises unless the token would open a shell now."""
        token, by = self._token(secret)
        return token, self._require_factors(by)

    def find_token(self, secret: str) -> AccessToken:
        if not (found := read_tokens(self._store, secret_hash=_hashed(secret))):
            raise DeniedError(
                "This node does not know that token or sign-in, or it has expired. Sign in again."
            )
        return found[0]

    def revoke_token(self, token_id: str, **equal: object) -> AccessToken:
        with self._lock:
            if not read_tokens(self._store, id=token_id, **equal):
                raise NotFoundError("The booking has no such token. `sledger token list` shows its tokens.")
            self._close(lambda shell: bool(shell.by.token and shell.by.token.id == token_id), "token revoked")
            self._void(tokens.c.id == token_id)
        return read_tokens(self._store, id=token_id)[0]

    def release(self, secret: str) -> AccessToken:
        """The supervisor then ends the lease."""
        token, booking = self.check_token(secret)
        if not booking.is_lease or token.wallet != booking.renter:
            raise DeniedError("A token can end only a lease, and it must be a token that its renter made.")
        with self._store.changing() as db:
            db.execute(
                workspaces.update()
                .filter_by(name=workspace_name(booking))
                .values(released_at=int(time.time()))
            )
        return token

    def admit(self, secret: str, close: Callable[[Ending], None]) -> Shell:
        """Spends a grant or takes a token, and checks every factor again. `leave` must follow."""
        with self._lock:
            _, by = self._spend(secret) if _hashed(secret) in self._grants else self._token(secret)
            booking = self._require_factors(by)
            shell = Shell(self._machine(booking), booking, by, close)
            if sum(each.name == shell.name for each in self._live) >= _MOST_SHELLS:
                raise TooManyError(f"A workspace has at most {_MOST_SHELLS} shells at once. Close one.")
            receipt = {
                "name": shell.name,
                "booking_id": booking.id,
                "wallet": by.wallet,
                "passkey": by.passkey,
                "token": by.token and by.token.id,
                "token_label": by.token and by.token.label,
            }
            with self._store.changing() as db:
                added = shells.insert().values(**receipt, opened_at=int(time.time())).returning(shells.c.id)
                shell.receipt = db.execute(added).scalar_one()
            self._live.add(shell)
        metrics.SHELLS.inc()
        log.info("shell", f"{by.wallet} opened a shell in booking {booking.id}.")
        return shell

    def leave(self, shell: Shell, ending: Ending) -> None:
        with self._lock:
            self._live.discard(shell)
        metrics.SHELLS.dec()
        shell.machine.look_soon()
        with self._store.changing() as db:
            db.execute(
                shells.update().filter_by(id=shell.receipt).values(closed_at=int(time.time()), ending=ending)
            )

    def close_ended(self) -> None:
        live = self._watch.live()
        self._close(lambda shell: shell.name not in live, "booking ended")
        self._close(
            lambda shell: bool((token := shell.by.token) and token.label and _has_expired(token)),
            "token expired",
        )

    def close_all(self) -> None:
        self._close(lambda _: True, "node stopped")

    def _close(self, chosen: Callable[[Shell], bool], ending: Ending) -> None:
        for shell in filter(chosen, self._live.copy()):
            shell.close(ending)

    def _spend(self, grant: str) -> tuple[Pending, Factors]:
        pending, key_hash = self._grants.pop(_hashed(grant), (None, b""))
        if not (pending and pending.booking_id and pending.signed_in_with) or pending.age > GRANT_SECONDS:
            raise DeniedError("That sign-in was not finished, has been used, or has expired. Sign in again.")
        return pending, Factors(pending.booking_id, key_hash, pending.wallet, pending.signed_in_with)

    def _token(self, secret: str) -> tuple[AccessToken, Factors]:
        token = self.find_token(secret)
        if token.revoked_at or _has_expired(token):
            what = "was revoked" if token.revoked_at else "expired"
            raise DeniedError(f"The token {what} at {format_time(token.revoked_at or token.expires_at)}.")
        with self._store.reading() as db:
            key_hash = db.execute(select(tokens.c.key_hash).filter_by(id=token.id)).scalar_one()
        return token, Factors(token.booking_id, key_hash, token.wallet, token.passkey, token)

    def _void(self, which: ColumnElement[bool]) -> None:
        with self._store.changing() as db:
            db.execute(
                tokens.update()
                .where(which, tokens.c.revoked_at.is_(None))
                .values(revoked_at=int(time.time()))
            )

    def _require_factors(self, by: Factors) -> Booking:
        if by.passkey not in (each.id for each in self._passkeys.of(by.wallet)):
            raise DeniedError("The passkey has been removed. Sign in with another.")
        return self._require_entry(by.booking_id, by.key_hash, by.wallet)

    def _require_entry(self, booking_id: int, key_hash: bytes, wallet: str) -> Booking:
        booking = self._watch.find(booking_id)
        if not self._watch.is_current:
            raise NotNowError(
                "The node cannot see the chain, and opens no shell until it can. Try again later."
            )
        if not booking or self._watch.is_over(booking):
            raise NotNowError(f"Booking {booking_id} is over, or is not on this node's machines.")
        machine, row = self._machine(booking), self._access(workspace_name(booking))
        if not (row and secrets.compare_digest(row.key_hash, key_hash)):
            raise DeniedError(
                f"That is not the service key of booking {booking_id}. `sledger access open` gives one."
            )
        if row.revoked_at:
            raise DeniedError(f"The {row.revoked_by} revoked access to booking {booking_id}.")
        if wallet not in row.wallets:
            raise DeniedError(f"{wallet} is not on the list of booking {booking_id}. Its renter can add it.")
        if booking.start > self._watch.now():
            raise NotNowError(f"Booking {booking_id} starts at {format_time(booking.start)}.")
        if not (booking.start and machine.is_running(row.name) and row.checked_at):
            raise NotNowError("The workspace is not ready. Try again in a minute.")
        return booking

    def _machine(self, booking: Booking) -> Machine:
        machine = self._machines[booking.machine_id]
        if machine.refusal:
            raise DeniedError(machine.refusal)
        return machine

    def _access(self, name: str) -> Row[Any] | None:
        query = select(access, workspaces.c.checked_at).where(
            access.c.name == name, workspaces.c.name == access.c.name
        )
        with self._store.reading() as db:
            return db.execute(query).first()


def _image_for(machine: Machine, booking: Booking, asked: AccessRequest, by: Party) -> str:
    if asked.quote:
        return asked.quote.image
    # Whoever steals the agent's key can sign a quote at any rate.
    if booking.is_lease and by != "operator":
        raise DeniedError(
            f"Without this node's quote, only its operator can open access to lease {booking.id}."
        )
    if not machine.inventory:
        raise NotNowError(f"The launcher of {machine.id} is not answering. Try again in a minute.")
    if asked.image not in machine.inventory.images:
        raise ApiError(f"image: give one of {list(machine.inventory.images[:50])}")
    return asked.image


def _has_expired(token: AccessToken) -> bool:
    return time.time() >= token.expires_at


def _hashed(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()
