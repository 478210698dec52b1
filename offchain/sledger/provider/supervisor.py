"""Makes the workspaces match the bookings, and ends those bookings that it does not serve."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import lru_cache, partial
from typing import Any

from sqlalchemy import Row, select

from sledger.chain.contracts import Connection
from sledger.chain.market import Booking
from sledger.chain.wallet import Wallet
from sledger.errors import SledgerError, UnreachableError
from sledger.market import Provider
from sledger.protocol.codec import decode
from sledger.protocol.quotes import Quote, mask_of, positions_of
from sledger.protocol.units import format_time
from sledger.provider import metrics
from sledger.provider.database import access, workspaces
from sledger.provider.machines import Machine
from sledger.provider.watch import BELIEVED_SECONDS, Watch, workspace_name
from sledger.system import log
from sledger.system.service import Tasks
from sledger.system.sql import Store
from sledger.wire.launcher import Launched
from sledger.wire.node_api import WorkspaceState


class Supervisor:
    """`try_url` raises unless renters' requests reach this node. A fault may last `recovery_seconds`."""

    def __init__(
        self,
        store: Store,
        machines: Mapping[str, Machine],
        watch: Watch,
        chain: Connection,
        agent: Wallet,
        tasks: Tasks,
        try_url: Callable[[], None],
        recovery_seconds: float,
    ) -> None:
        self._store, self._machines, self._watch, self._chain = store, machines, watch, chain
        self._agent, self._try_url, self._tasks = agent, try_url, tasks
        self._unknown_since: dict[str, float] = {}
        self._recovery_seconds = recovery_seconds
        self._failing_since: dict[str, float] = {}
        # Each with the reason. Every step works them out afresh, from the chain and the database.
        self._to_end: dict[str, tuple[Booking, str]] = {}
        self._rows = lru_cache(16)(self._read_rows)

    def _look_at_launchers(self) -> None:
        for machine in self._machines.values():
            if machine.config.launcher and time.monotonic() > machine.next_look:
                self._tasks.begin(machine.id, f"launcher {machine.id}", partial(_require_no_problem, machine))

    def step(self) -> None:
        """It waits for nothing: each slow job has a thread of its own."""
        self._tasks.collect()
        self._look_at_launchers()
        # A look at the chain in the middle of a step could make a live booking seem over.
        watch = copy(self._watch)
        live = watch.live()
        taken = self._taken(list(live))
        for machine in self._machines.values():
            for launched in machine.workspaces:
                if self._must_go(machine, launched, watch, live):
                    self._tasks.begin(
                        f"stop {launched.name}",
                        f"stop {machine.id}",
                        partial(self._stop, machine, launched.name),
                    )
        # An outage that hides the chain may hide the launchers too, and they get their time once it is over.
        live = live if watch.is_current else {}
        for name in self._failing_since.copy().keys() - live.keys():
            del self._failing_since[name]
        to_end = {}
        for name, booking in live.items():
            machine, row = self._machines[booking.machine_id], taken.get(name)
            if reason := self._reason_to_end(machine, booking, name, row):
                to_end[name] = booking, reason
            if row:
                self._advance(machine, booking, row)
        self._to_end = to_end

    def end_charges(self) -> None:
        """It raises while any booking that should have ended is still charged for."""
        failures = []
        for name, (booking, reason) in self._to_end.items():
            try:
                if name in self._to_end:
                    self._end(booking, reason)
            except SledgerError as error:
                kind = "lease" if booking.is_lease else "rental"
                failures.append(
                    f"{kind.title()} {booking.id} is still being charged, although {reason}. {error} "
                    f"To end it yourself, run `sledger {kind} end {booking.id}` with the operator's key."
                )
        if failures:
            raise UnreachableError(" ".join(failures[:10]))

    def describe(self, booking: Booking) -> tuple[WorkspaceState, str]:
        name, machine = workspace_name(booking), self._machines[booking.machine_id]
        row = self._taken([name]).get(name)
        if machine.refusal:
            return "failed", machine.refusal
        if row and row.failed_at:
            fault = "could not be run" if booking.start else "failed its checks"
            return "failed", f"The workspace {fault}, so the node ends the booking."
        if self._watch.is_over(booking):
            return "ended", "The booking is over."
        if not row:
            return "waiting", "The workspace is made once access is opened."
        if not (machine.is_running(name) and row.checked_at):
            return "preparing", "The workspace is starting."
        if not row.has_access:
            return "waiting", "Access is not open."
        if not booking.start or name not in self._watch.bookings:
            return "preparing", "The workspace is being checked."
        if self._watch.now() < booking.start:
            return "waiting", f"The term starts at {format_time(booking.start)}."
        return "ready", "The workspace is ready."

    def _taken(self, names: list[str]) -> dict[str, Row[Any]]:
        return self._rows(tuple(names), self._store.revision)

    def _read_rows(self, names: tuple[str, ...], _revision: int) -> dict[str, Row[Any]]:
        has_access = access.c.name.is_not(None) & access.c.revoked_at.is_(None)
        query = select(workspaces, has_access.label("has_access"), access.c.revoked_by).outerjoin(
            access, access.c.name == workspaces.c.name
        )
        with self._store.reading() as db:
            return {row.name: row for row in db.execute(query.where(workspaces.c.name.in_(names)))}

    def _must_go(
        self, machine: Machine, launched: Launched, watch: Watch, live: Mapping[str, Booking]
    ) -> bool:
        if launched.name in watch.bookings or not watch.is_current:
            self._unknown_since.pop(launched.name, None)
            booking = watch.bookings.get(launched.name)
            return bool(machine.refusal or (booking and watch.has_ended(booking)))
        # A reorg, or an endpoint that lags, may only be hiding its booking. So it is spared for a while.
        since = self._unknown_since.setdefault(launched.name, time.monotonic())
        in_the_way = any(
            each.machine_id == machine.id and each.gpus & mask_of(launched.gpus) for each in live.values()
        )
        return in_the_way or time.monotonic() > since + BELIEVED_SECONDS

    def _reason_to_end(
        self, machine: Machine, booking: Booking, name: str, row: Row[Any] | None
    ) -> str | None:
        """Without a `row`, nobody has opened access, and while the launcher fails nobody can."""
        if row and row.revoked_by == "operator":
            return "its access was revoked"
        if row and row.released_at:
            return "its renter asked to end it"
        if machine.refusal:
            return "its machine gives no shells" if row else None
        if booking.start and machine.inventory and (not row or (machine.is_running(name) and row.checked_at)):
            self._failing_since.pop(name, None)
            # Its ending has not gone through, and it would now take away a workspace that works.
            if row and row.failed_at:
                self._mark(name, failed_at=None)
            return None
        if row and row.failed_at:
            return "its workspace cannot be run"
        if (machine.is_failing or _is_obstructed(machine, booking, name)) and self._is_hopeless(booking):
            if not row:
                return "its launcher is failing"
            self._give_up(row)
        return None

    def _is_hopeless(self, booking: Booking) -> bool:
        """Notes a failure. A rental is not charged before its term, and so can wait for that long."""
        now = time.monotonic()
        since = self._failing_since.setdefault(workspace_name(booking), now)
        return now >= since + self._recovery_seconds and self._watch.now() >= booking.start

    def _advance(self, machine: Machine, booking: Booking, row: Row[Any]) -> None:
        name = row.name
        is_unwanted = machine.refusal or row.revoked_by == "operator" or (row.failed_at and not booking.start)
        if is_unwanted or not machine.inventory or _is_obstructed(machine, booking, name):
            return
        if not (machine.is_running(name) and row.checked_at):
            self._tasks.begin(name, f"start {machine.id}", partial(self._start, machine, booking, row))
        elif booking.is_lease and not booking.start and row.has_access:
            self._tasks.begin(name, f"ready {machine.id}", partial(self._report, machine, booking, row))

    def _start(self, machine: Machine, booking: Booking, row: Row[Any]) -> None:
        name = row.name
        try:
            machine.start(name, row.image, positions_of(booking.gpus), is_new=not row.checked_at)
            # A lease's is tried before it is reported ready.
            if not (booking.is_lease or row.checked_at):
                machine.try_shell(name)
        except SledgerError:
            # Its booking ended meanwhile, and the guest was destroyed in mid-boot.
            if name not in self._watch.live():
                return
            if not booking.start or self._is_hopeless(booking):
                if booking.is_lease or not row.checked_at:
                    self._give_up(row)
                else:
                    self._replace(machine, booking, row)
            raise
        finally:
            with suppress(SledgerError):
                machine.look()
        self._mark(name, checked_at=int(time.time()))
        log.info("started", f"Started the workspace of booking {booking.id}.", **_about(booking))

    def _report(self, machine: Machine, booking: Booking, row: Row[Any]) -> None:
        # A report that was left in doubt may have been mined since.
        self._agent.resume()
        lease = self._chain.contracts.market.lease(booking.id)
        if lease.state != "waiting":
            return
        try:
            if row.quote:
                quote = decode(Quote, row.quote, self._store.name)
                quoted = quote.rate_usdc_per_gpu_hour, quote.seconds, quote.escrow
                if (lease.booking.rate, lease.duration, lease.escrow) != quoted:
                    raise UnreachableError(f"Lease {booking.id} is not at the price that was quoted.")
            machine.try_shell(row.name)
            self._try_url()
        except SledgerError:
            if row.name not in self._watch.live():
                return
            self._give_up(row)
            raise
        Provider(self._chain.contracts, self._agent).report_ready(booking.id)
        log.info("ready", f"Reported lease {booking.id} ready.", **_about(booking))

    def _replace(self, machine: Machine, booking: Booking, row: Row[Any]) -> None:
        """A renter can wreck its own disk, and must not get a penalty for it. So a new one is tried first."""
        if self._tasks.stop.is_set():
            return
        try:
            machine.stop(row.name)
        except SledgerError:
            self._give_up(row)
            raise
        self._mark(row.name, checked_at=None)
        log.warning("replaced", f"Discarded the workspace of rental {booking.id}.", **_about(booking))

    def _give_up(self, row: Row[Any]) -> None:
        # A node that is stopping fails its own checks. Its next start makes them again.
        if self._tasks.stop.is_set() or row.failed_at:
            return
        self._mark(row.name, failed_at=int(time.time()))
        metrics.FAILED_WORKSPACES.inc()

    def _mark(self, name: str, **times: int | None) -> None:
        with self._store.changing() as db:
            db.execute(workspaces.update().filter_by(name=name).values(**times))

    def _end(self, booking: Booking, reason: str) -> None:
        if self._chain.contracts.market.has_time_left(booking.id):
            agent = Provider(self._chain.contracts, self._agent)
            (agent.stop_charge if booking.is_lease else agent.end_rental)(booking.id)
            log.warning("ended", f"Ended booking {booking.id}, since {reason}.", **_about(booking))
        self._watch.wake()

    def _stop(self, machine: Machine, name: str) -> None:
        machine.stop(name)
        log.info("destroyed", f"Destroyed the workspace {name}.", workspace=name)
        machine.look()
        self._unknown_since.pop(name, None)


def _is_obstructed(machine: Machine, booking: Booking, name: str) -> bool:
    """Whether an earlier workspace still holds one of its GPUs."""
    return any(each.name != name and mask_of(each.gpus) & booking.gpus for each in machine.workspaces)


def _require_no_problem(machine: Machine) -> None:
    if problems := machine.look().problems:
        raise UnreachableError(f"The launcher of {machine.id} says: {' '.join(problems)}")


def _about(booking: Booking) -> dict[str, object]:
    return {"booking": booking.id, "machine": booking.machine_id}
