"""Walks a site's hours and then its batches, in order, and stores each as it is done."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from sqlalchemy import select

from sledger.audit.reading import read_post
from sledger.audit.report import Outcome
from sledger.audit.site import schema
from sledger.audit.site.bundle_audit import Setting
from sledger.audit.site.chain_state import ChainState
from sledger.audit.site.gpu_models import GpuModels
from sledger.audit.site.history import forget_events, is_sealed
from sledger.audit.site.index import Index, SiteState, drop_strays, read_audited, read_bundle, store
from sledger.audit.site.links import linked
from sledger.audit.site.results import Audited
from sledger.audit.site.sealing import Sealer
from sledger.audit.site.workers import Begin, workers
from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.bundles.sources import Source
from sledger.chain.contracts import Contracts
from sledger.protocol.codec import encode
from sledger.protocol.fields import keccak
from sledger.protocol.listings import PostedHour
from sledger.protocol.units import HOUR

QUICK = "quick"
# Starting the workers takes as long as auditing this many records. A bundle counts as at least 100.
_WORTH_WORKERS = 4000

Progress = Callable[[int, int], None]


class _Result(NamedTuple):
    audited: Audited
    depth: str
    is_stored: bool


class Auditor:
    """Without `models` it is quick: it checks signatures, trees and chains, and reads no samples."""

    def __init__(
        self,
        index: Index,
        index_key: bytes,
        contracts: Contracts,
        site: str,
        source: Source,
        models: GpuModels | None,
        jobs: int,
    ) -> None:
        self.index, self.contracts, self.site, self.source = index, contracts, site, source
        self._models, self._jobs, self._sealer = models, jobs, Sealer(contracts.domain, index_key)
        # Other thresholds give other flags.
        self._depth = keccak(encode(models)).hex()[:16] if models else QUICK
        self._chain = ChainState(index, self._sealer, contracts, site, models)

    def audit(self, since: int, until: int, progress: Progress, *, again: bool = False) -> SiteState:
        """With `again`, what the index holds is fetched and checked anew."""
        if again or not is_sealed(self.index, self._sealer, self.site):
            forget_events(self.index, self.site)
        state = self._chain.refresh()
        hours, batches = _hours(state, since, until), self._batches(state, since)
        with self.index.changing() as db:
            drop_strays(db, self.site, since, until, hours, batches)
        self._walk(state, hours, batches, progress, again)
        return state

    def catch_up(self, since: int, until: int, *, retry: bool) -> SiteState:
        """After `audit`, do only what is new or changed and, with `retry`, what could not be fetched."""
        state, columns = self._chain.refresh(), schema.bundles.c
        done = select(columns.batch, columns.hour_start).filter_by(site=self.site)
        if retry:
            done = done.where(columns.outcome != Outcome.UNKNOWN.value)
        with self.index.reading() as db:
            held = {*map(tuple, db.execute(done))}
        hours, batches = _hours(state, since, until), self._batches(state, since)
        hours = range(next((hour for hour in hours if (0, hour) not in held), hours.stop), hours.stop, HOUR)
        # What adds to those hours is linked to them again.
        relinked = self._batches(state, hours.start).start if hours else batches.stop
        first = next((n for n in batches if n >= relinked or (n, 0) not in held), batches.stop)
        self._walk(state, hours, range(first, batches.stop), lambda *_: None, again=False)
        return state

    def _walk(self, state: SiteState, hours: range, batches: range, progress: Progress, again: bool) -> None:
        total, machines = len(hours) + len(batches), self._chain.machines
        jobs = self._jobs if total * max(100, len(machines)) > _WORTH_WORKERS else 1
        bundles = chain[Bundle](
            (Hour(self.site, start) for start in hours), (Batch(self.site, n) for n in batches)
        )
        with workers(Setting(self.contracts.domain, machines, self.source, self._models), jobs) as begin:
            for done, (audited, depth, is_stored) in enumerate(
                self._in_order(bundles, begin, 2 * jobs, again), 1
            ):
                with self.index.changing() as db:
                    whole = linked(db, audited, machines, state.next_hour)
                    relinked = whole.entries != audited.entries or {*whole.findings} != {*audited.findings}
                    if relinked or not is_stored:
                        store(db, whole, depth, self._sealer.of_bundle(whole, depth))
                progress(done, total)

    def _batches(self, state: SiteState, since: int) -> range:
        """Those that can add to an hour from then on."""
        numbers = range(1, state.next_batch)
        first = bisect_left(
            numbers, since, key=lambda n: read_post(self.contracts, Batch(self.site, n)).posted_at
        )
        return numbers[first:]

    def _in_order(
        self, bundles: Iterable[Bundle], begin: Begin, ahead: int, again: bool
    ) -> Iterator[_Result]:
        """Only a few are ever in memory."""
        waiting: deque[Callable[[], _Result]] = deque()
        for bundle in bundles:
            waiting.append(self._start(bundle, begin, again))
            if len(waiting) > ahead:
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()

    def _start(self, bundle: Bundle, begin: Begin, again: bool) -> Callable[[], _Result]:
        posted = read_post(self.contracts, bundle)
        known = None if again else self._recall(bundle, posted)
        outcome = known.audited.outcome if known else None
        if known and outcome is Outcome.VALID and self._depth in (QUICK, known.depth):
            return lambda: known
        # A failure stands until an audit that is as deep has seen the bundle again.
        if known and outcome is Outcome.INVALID and self._depth == QUICK and known.depth != QUICK:
            return lambda: known
        wait = begin(bundle, posted)

        def finish() -> _Result:
            audited = wait()
            if known and outcome is Outcome.INVALID and audited.outcome is Outcome.UNKNOWN:
                return known
            return _Result(audited, self._depth, is_stored=False)

        return finish

    def _recall(self, bundle: Bundle, posted: PostedHour) -> _Result | None:
        with self.index.reading() as db:
            indexed = read_bundle(db, bundle)
            if indexed is None or indexed.posted != posted:
                return None
            audited = read_audited(db, indexed)
        sealed = self._sealer.of_bundle(audited, indexed.depth) == indexed.seal
        return _Result(audited, indexed.depth, is_stored=True) if sealed else None


def _hours(state: SiteState, since: int, until: int) -> range:
    """With the hour before the first, which is needed for prevHash."""
    return range(max(since - HOUR, state.first_hour), min(until, state.next_hour), HOUR)
