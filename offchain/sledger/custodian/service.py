"""The custodian as a process: it stands by until it can lead, and then takes samples and keeps posting."""

import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from threading import Event

from sledger.billing.agreements import read_agreements
from sledger.chain.contracts import Connection, unless_down
from sledger.chain.deployment import read_deployment
from sledger.chain.rpc import NodeError
from sledger.custodian import metrics
from sledger.custodian.config import CustodianConfig, Keyring
from sledger.custodian.custodian import Custodian
from sledger.custodian.database import Database, DeposedError, Leadership
from sledger.custodian.invitations import Invitations
from sledger.custodian.pinning import Pinning
from sledger.custodian.posts import ForeignRootError, View
from sledger.custodian.server import serving
from sledger.custodian.status import UnbilledGpus, free_bytes, meter_states, posts_affordable
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.units import HOUR, MINUTE, POSTING_WINDOW, hour_name, hour_of
from sledger.system import log
from sledger.system.clock import Clock
from sledger.system.config import read_toml
from sledger.system.files import exclusive
from sledger.system.health import Health
from sledger.system.processes import collect_rarely
from sledger.system.service import Tasks, monitoring
from sledger.system.web import server_context
from sledger.wire.joining import Join, Welcome
from sledger.wire.uplink import Receipt, Upload

_TICKS_BETWEEN_LOOKS = 5
_TICKS_BETWEEN_PINNING = 120
_STALE_BLOCK = 3 * MINUTE
_PRICING_SECONDS = 10 * MINUTE


class Service:
    def __init__(self, path: Path, config: CustodianConfig, clock: Clock, stop: Event) -> None:
        self._config, self._clock, self._stop = config, clock, stop
        if (config.own_posts_before or 0) > clock.now():
            raise InputError(
                f"{path}: own_posts_before: it has not come, and would silence the alarm; give a past time"
            )
        read_agreements(config.contracts)
        self._deployment = read_deployment(config.deployment)
        self._chain = Connection(self._deployment, config.rpc, config.rpc_seconds)
        self._keyring = Keyring(lambda: read_toml(CustodianConfig, path).key)
        self._archive = config.archive(self._deployment.domain)
        self._services = [each.open() for each in config.pinning]
        self._database = Database(config.database_url)
        self._leadership = Leadership(
            self._database, f"{socket.gethostname()}:{config.data.resolve()}", config.takeover_seconds
        )
        self._health = Health(metrics.FAILING, passes=(DeposedError,), alarms=(ForeignRootError,))
        self._leader: Custodian | None = None
        self._view: View | None = None
        self._unbilled = UnbilledGpus()
        self._good_until = self._measured_at = self._priced_at = 0.0

    def run(self) -> None:
        config = self._config
        tls = server_context(config.tls) if config.tls else None
        self._refuse_a_wrong_chain()
        collect_rarely()
        with ExitStack() as stack:
            stack.enter_context(exclusive(config.data))
            if config.database is None:
                # With a database of its own, only the folder can show that another custodian runs.
                stack.enter_context(exclusive(config.bundles / f".{config.site}"))
            stack.enter_context(closing(self._database)).prepare(self._deployment.domain, config.site)
            stack.enter_context(monitoring(config.monitor, metrics.REGISTRY, self._problems))
            port = stack.enter_context(
                serving(
                    *config.listen,
                    self._take,
                    uploads_per_second=config.uploads_per_second,
                    tls=tls,
                    welcome=self._welcome,
                )
            )
            log.info("started", f"Taking samples for {config.site} on {config.listen[0]}:{port}.")
            if Invitations(config).any_open():
                log.info("inviting", "Next, run `sledger meter join` on each machine that has not joined.")
            while self._wait_to_lead():
                self._lead()
            with suppress(SledgerError):
                self._leadership.release()
        log.info("stopped", "Stopped.")

    def _refuse_a_wrong_chain(self) -> None:
        with unless_down():
            self._chain.contracts.registry.site(self._config.site)

    def _wait_to_lead(self) -> bool:
        metrics.LEADER.set(0)
        while not self._stop.is_set():
            with self._health.trying("lease"):
                if self._leadership.try_to_lead():
                    return True
            self._stop.wait(min(1, self._leadership.beat_seconds))
        return False

    def _lead(self) -> None:
        config, ended = self._config, Event()
        custodian = Custodian(
            config.site,
            self._database,
            self._archive,
            self._keyring.find,
            config.contracts,
            config,
            self._clock.now(),
        )
        self._leader = custodian
        metrics.LEADER.set(1)
        log.info("leading", f"Leading {config.site}.")
        term, between_pinning = Tasks(ended, self._health), self._clock.tick * _TICKS_BETWEEN_PINNING
        pin = partial(self._keep_pinned, Pinning(self._archive, self._services), ended)
        term.start("keep", pin, between_pinning, after=between_pinning)
        term.start(
            "tallies", lambda: custodian.unpublished.write(self._clock.now()), self._clock.tick * MINUTE
        )
        with ThreadPoolExecutor(max_workers=1) as pool:
            beating = pool.submit(term.repeat, "lease", self._leadership.beat, self._leadership.beat_seconds)
            self._view = None
            try:
                while not self._stop.is_set():
                    if beating.done():
                        beating.result()
                    if not self._step(custodian):
                        self._rest()
            except DeposedError as error:
                log.warning("deposed", str(error))
                self._health.clear()
            finally:
                self._leader = None
                ended.set()

    def _look(self, custodian: Custodian) -> View:
        """While the custodian only waits, one look at the chain serves for a minute."""
        view, now = self._view, self._clock.now()
        if (
            view
            and not custodian.is_sending
            and 0 <= now - view.own_time < MINUTE
            and time.monotonic() < self._good_until
            and hour_of(now) == hour_of(view.now)
        ):
            return view.later(now)
        self._good_until = 0
        self._view = custodian.look(self._chain.contracts, now)
        self._good_until = time.monotonic() + MINUTE * self._clock.tick
        return self._view

    def _step(self, custodian: Custodian) -> bool:
        view = None
        with self._health.trying("chain"):
            view = self._look(custodian)
        if view is None:
            return False
        tasks: dict[str, Callable[[View], bool]] = {
            "key": custodian.accept_key,
            "post": custodian.post,
            "prune": custodian.prune,
            "measure": lambda view: self._measure(custodian, view),
        }
        for name, task in tasks.items():
            with self._health.trying(name):
                try:
                    if task(view):
                        self._good_until = 0
                        return True
                except NodeError:
                    self._good_until = 0
                    raise
        # A development chain's endpoint is not judged by the wall clock, but another may still be ahead.
        if view.own_time - view.last_block_time > _STALE_BLOCK:
            self._chain.node.move_on()
        return False

    def _rest(self) -> None:
        self._stop.wait(min(self._clock.tick * _TICKS_BETWEEN_LOOKS, HOUR - self._clock.now() % HOUR))

    def _measure(self, custodian: Custodian, view: View) -> bool:
        if abs(view.own_time - self._measured_at) >= MINUTE:
            with self._database.reading() as db:
                states = meter_states(db, custodian.roster.meters_in(hour_of(view.own_time)), view.own_time)
            metrics.SILENT_METERS.set(len(states.silent))
            metrics.SKEWED_METERS.set(len(states.skewed))
            metrics.FREE_BYTES.set(min(map(free_bytes, (self._config.data, self._config.bundles))))
            self._measured_at = view.own_time
            agreements = read_agreements(self._config.contracts)
            metrics.EXPIRING_AGREEMENTS.set(len(agreements.expiring(view.own_time)))
            unbilled = self._unbilled.find(self._database, view.contracts, agreements, view.own_time)
            metrics.UNBILLED_GPUS.set(sum(row.gpus for row in unbilled))
        if view.site.key and abs(view.own_time - self._priced_at) >= _PRICING_SECONDS:
            metrics.POSTS_AFFORDABLE.set(posts_affordable(view.contracts.node, view.site.key))
            self._priced_at = view.own_time
        return False

    def _take(self, uploads: Sequence[Upload]) -> Sequence[Receipt]:
        if (leader := self._leader) and leader.roster.machines is not None:
            with self._health.trying("intake"):
                return leader.intake.take(uploads, self._clock.now())
            leader.drain.begin(self._clock.now())
        raise UnreachableError("No samples are taken now.")

    def _welcome(self, join: Join) -> Welcome:
        listed = leader.roster.machines if (leader := self._leader) else None
        return Invitations(self._config).answer(join, listed or {})

    def _keep_pinned(self, pinning: Pinning, ended: Event) -> None:
        if view := self._view:
            pinning.keep(view.later(self._clock.now()), ended)

    def _problems(self) -> list[str]:
        problems, leader = self._health.problems(), self._leader
        if leader and 0 < (next_hour := leader.roster.next_hour) < self._clock.now() - HOUR - POSTING_WINDOW:
            problems.append(f"post: {hour_name(next_hour)} is late.")
        return problems
