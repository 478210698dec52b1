"""Who gets a shell: one who has the service key, signs in with a passkey, and whose wallet is on the list."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from threading import RLock
from typing import Any

from sqlalchemy import Row, select

from sledger.chain.market import Booking
from sledger.protocol.codec import encode
from sledger.protocol.units import format_time
from sledger.provider import metrics
from sledger.provider.callers import ApiError, DeniedError, NotFoundError, NotNowError, TooManyError
from sledger.provider.database import access, is_of_this_market, read_access, shells, workspaces
from sledger.provider.machines import Machine
from sledger.provider.passkeys import Passkeys, Pending
from sledger.provider.watch import Watch, workspace_name
from sledger.system import log
from sledger.system.sql import Store, upsert
from sledger.wire.node_api import Access, AccessRequest, Ending, OpenedAccess, Party, SignIn, SignInRequest

GRANT_SECONDS = 60
_MOST_SHELLS = 16


@dataclass(eq=False)
class Shell:
    """One that is live. `close` can be called from any thread."""

    machine: Machine
    booking: Booking
    wallet: str
    passkey: bytes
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
        if not name:
            raise NotFoundError(f"No access to booking {booking_id} was ever opened here.")
        log.info("revoked", f"The {by} revoked access to booking {booking_id}.")
        return read_access(self._store, name=name)[0]

    def remove_passkey(self, wallet: str, passkey: bytes) -> None:
        with self._lock:
            self._passkeys.remove(wallet, passkey)
            self._close(lambda shell: (shell.wallet, shell.passkey) == (wallet, passkey), "passkey removed")

    def is_listed(self, wallet: str) -> bool:
        return any(
            wallet in each.wallets and not each.revoked_at
            for name in self._watch.live()
            for each in read_access(self._store, name=name)
        )

    def begin_sign_in(self, asked: SignInRequest) -> SignIn:
        key_hash, grant = _hashed(asked.service_key), secrets.token_urlsafe()
        self._require_entry(asked.booking_id, key_hash, asked.wallet)
        pending = self._passkeys.begin_sign_in(asked.wallet, asked.booking_id)
        with self._lock:
            self._grants = {
                each: held for each, held in self._grants.items() if self._passkeys.holds(held[0])
            }
            self._grants[_hashed(grant)] = pending, key_hash
        return SignIn(pending.id, grant)

    def admit(self, grant: str, close: Callable[[Ending], None]) -> Shell:
        """Spends the grant, and checks every factor again. `leave` must follow."""
        with self._lock:
            pending, key_hash = self._grants.pop(_hashed(grant), (None, b""))
            if not (pending and pending.booking_id and pending.signed_in_with) or pending.age > GRANT_SECONDS:
                raise DeniedError(
                    "The grant has no sign-in behind it, has been used, or has run out. Sign in again."
                )
            if pending.signed_in_with not in (each.id for each in self._passkeys.of(pending.wallet)):
                raise DeniedError("The passkey has been removed. Sign in with another.")
            booking = self._require_entry(pending.booking_id, key_hash, pending.wallet)
            shell = Shell(self._machine(booking), booking, pending.wallet, pending.signed_in_with, close)
            if sum(each.name == shell.name for each in self._live) >= _MOST_SHELLS:
                raise TooManyError(f"A workspace has at most {_MOST_SHELLS} shells at once. Close one.")
            receipt = {
                "name": shell.name,
                "booking_id": booking.id,
                "wallet": shell.wallet,
                "passkey": shell.passkey,
            }
            with self._store.changing() as db:
                added = shells.insert().values(**receipt, opened_at=int(time.time())).returning(shells.c.id)
                shell.receipt = db.execute(added).scalar_one()
            self._live.add(shell)
        metrics.SHELLS.inc()
        log.info("shell", f"{shell.wallet} opened a shell in booking {booking.id}.")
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

    def close_all(self) -> None:
        self._close(lambda _: True, "node stopped")

    def _close(self, chosen: Callable[[Shell], bool], ending: Ending) -> None:
        for shell in filter(chosen, self._live.copy()):
            shell.close(ending)

    def _require_entry(self, booking_id: int, key_hash: bytes, wallet: str) -> Booking:
        booking = self._watch.find(booking_id)
        if not self._watch.is_current:
            raise NotNowError(
                "The node cannot see the chain, and opens no shell until it can. Try again later."
            )
        if not booking or self._watch.is_over(booking):
            raise NotNowError(f"Booking {booking_id} is over, or is not of this node's machines.")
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


def _hashed(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()
