"""Makes the workspaces match the bookings. All that it knows is on the chain, the disk or in the launcher."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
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

# A lease that has started has the renter's work in it.
_RESTARTS = 3


class Supervisor:
    """`try_url` raises unless renters' requests reach this node."""

    def __init__(
        self,
        store: Store,
        machines: Mapping[str, Machine],
        watch: Watch,
        chain: Connection,
        agent: Wallet,
        tasks: Tasks,
        try_url: Callable[[], None],
    ) -> None:
        self._store, self._machines, self._watch, self._chain = store, machines, watch, chain
        self._agent, self._try_url, self._tasks = agent, try_url, tasks
        self._unknown_since: dict[str, float] = {}
        self._failed_starts = Counter[str]()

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
        for name, row in taken.items() if watch.is_current else ():
            self._advance(self._machines[live[name].machine_id], live[name], row)

    def describe(self, booking: Booking) -> tuple[WorkspaceState, str]:
        name, machine = workspace_name(booking), self._machines[booking.machine_id]
        row = self._taken([name]).get(name)
        if machine.refusal:
            return "failed", machine.refusal
        if row and row.failed_at:
            return "failed", "The workspace failed its checks, so the node ended the lease."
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
        has_access = access.c.name.is_not(None) & access.c.revoked_at.is_(None)
        query = select(workspaces, has_access.label("has_access")).outerjoin(
            access, access.c.name == workspaces.c.name
        )
        with self._store.reading() as db:
            return {row.name: row for row in db.execute(query.where(workspaces.c.name.in_(names)))}

    def _must_go(
        self, machine: Machine, launched: Launched, watch: Watch, live: Mapping[str, Booking]
    ) -> bool:
        if launched.name in watch.bookings or not watch.is_current:
            self._unknown_since.pop(launched.name, None)
            is_over = launched.name in watch.bookings and launched.name not in live
            return is_over or bool(machine.refusal)
        # A reorg, or an endpoint that lags, may only be hiding its booking. So it is spared for a while.
        since = self._unknown_since.setdefault(launched.name, time.monotonic())
        in_the_way = any(
            each.machine_id == machine.id and each.gpus & mask_of(launched.gpus) for each in live.values()
        )
        return in_the_way or time.monotonic() > since + BELIEVED_SECONDS

    def _advance(self, machine: Machine, booking: Booking, row: Row[Any]) -> None:
        name = row.name
        others = mask_of(gpu for each in machine.workspaces if each.name != name for gpu in each.gpus)
        if row.failed_at or machine.refusal:
            if booking.is_lease:
                self._tasks.begin(f"end {name}", "agent", partial(self._end, booking))
        elif not machine.inventory or others & booking.gpus:
            return
        elif not (machine.is_running(name) and row.checked_at):
            self._tasks.begin(name, f"start {machine.id}", partial(self._start, machine, booking, row))
        elif booking.is_lease and not booking.start and row.has_access:
            self._tasks.begin(name, f"ready {machine.id}", partial(self._report, machine, booking, row))

    def _start(self, machine: Machine, booking: Booking, row: Row[Any]) -> None:
        name = row.name
        try:
            machine.start(name, row.image, positions_of(booking.gpus), is_new=not row.checked_at)
        except SledgerError:
            # Its booking ended meanwhile, and the guest was destroyed in mid-boot.
            if name not in self._watch.live():
                return
            self._failed_starts[name] += 1
            if booking.is_lease and (not booking.start or self._failed_starts[name] >= _RESTARTS):
                self._give_up(name)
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
            self._give_up(row.name)
            raise
        Provider(self._chain.contracts, self._agent).report_ready(booking.id)
        log.info("ready", f"Reported lease {booking.id} ready.", **_about(booking))

    def _give_up(self, name: str) -> None:
        # A node that is stopping fails its own checks. Its next start makes them again.
        if self._tasks.stop.is_set():
            return
        self._mark(name, failed_at=int(time.time()))
        metrics.FAILED_WORKSPACES.inc()

    def _mark(self, name: str, **times: int) -> None:
        with self._store.changing() as db:
            db.execute(workspaces.update().filter_by(name=name).values(**times))
        del self._failed_starts[name]

    def _end(self, booking: Booking) -> None:
        if self._chain.contracts.market.has_time_left(booking.id):
            Provider(self._chain.contracts, self._agent).stop_charge(booking.id)
            log.warning("ended", f"Ended lease {booking.id}, which has no workspace.", **_about(booking))

    def _stop(self, machine: Machine, name: str) -> None:
        machine.stop(name)
        log.info("destroyed", f"Destroyed the workspace {name}.", workspace=name)
        machine.look()
        self._unknown_since.pop(name, None)


def _require_no_problem(machine: Machine) -> None:
    if problems := machine.look().problems:
        raise UnreachableError(f"The launcher of {machine.id} says: {' '.join(problems)}")


def _about(booking: Booking) -> dict[str, object]:
    return {"booking": booking.id, "machine": booking.machine_id}
