"""Walks a site's hours and then its batches, in order, and stores each as it is done."""

import struct
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from sqlalchemy import select

from sledger.audit.reading import read_post
from sledger.audit.report import Outcome
from sledger.audit.site import schema
from sledger.audit.site.bundle_audit import Setting
from sledger.audit.site.chain_state import ChainState
from sledger.audit.site.gpu_models import GpuModels
from sledger.audit.site.history import forget_events
from sledger.audit.site.index import Index, SiteState, read_audited, read_bundle, store
from sledger.audit.site.links import linked
from sledger.audit.site.results import Audited
from sledger.audit.site.workers import Begin, workers
from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.bundles.sources import Source
from sledger.chain.contracts import Contracts
from sledger.protocol.codec import encode
from sledger.protocol.fields import keccak
from sledger.protocol.leases import lines_match
from sledger.protocol.listings import PostedHour, summarise
from sledger.protocol.records import record_hash
from sledger.protocol.tree import root_of
from sledger.protocol.units import HOUR

QUICK = "quick"
# Starting the workers takes as long as auditing this many records. A bundle counts as at least 100.
_WORTH_WORKERS = 4000

Progress = Callable[[int, int], None]


class Auditor:
    """Without `models` it is quick: it checks signatures, trees and chains, and reads no samples."""

    def __init__(
        self,
        index: Index,
        contracts: Contracts,
        site: str,
        source: Source,
        models: GpuModels | None,
        jobs: int,
    ) -> None:
        self.index, self._contracts, self._site, self._source = index, contracts, site, source
        self._models, self._jobs = models, jobs
        # Other thresholds give other flags.
        self._depth = keccak(encode(models)).hex()[:16] if models else QUICK
        self._chain = ChainState(index, contracts, site, models)

    def audit(self, since: int, until: int, progress: Progress, *, again: bool = False) -> SiteState:
        """With `again`, what the index holds is fetched and checked anew."""
        if again:
            forget_events(self.index, self._site)
        state = self._chain.refresh()
        self._walk(state, since, until, progress, again)
        return state

    def catch_up(self, since: int, until: int, *, retry: bool) -> SiteState:
        """After `audit`, do only what is new or changed and, with `retry`, what could not be fetched."""
        state, columns = self._chain.refresh(), schema.bundles.c
        first, last = max(since, state.first_hour), min(until, state.next_hour)
        done = select(columns.batch, columns.hour_start).filter_by(site=self._site)
        with self.index.reading() as db:
            held = {
                *map(
                    tuple, db.execute(done.where(columns.outcome != Outcome.UNKNOWN.value) if retry else done)
                )
            }
        start = next((hour for hour in range(first, last, HOUR) if (0, hour) not in held), last)
        batch = next((n for n in self._batches(state, first) if (n, 0) not in held), state.next_batch)
        self._walk(state, start, last, lambda *_: None, again=False, first_batch=batch)
        return state

    def _walk(
        self,
        state: SiteState,
        since: int,
        until: int,
        progress: Progress,
        again: bool,
        first_batch: int | None = None,
    ) -> None:
        first, last = max(since, state.first_hour), min(until, state.next_hour)
        # The hour before the first is needed for prevHash.
        hours = range(max(first - HOUR, state.first_hour), last, HOUR) if first < last else range(0)
        batches = self._batches(state, first) if hours else range(0)
        if first_batch is not None:
            batches = range(min([first_batch, *batches[:1]]), state.next_batch)
        total, machines = len(hours) + len(batches), self._chain.machines
        jobs = self._jobs if total * max(100, len(machines)) > _WORTH_WORKERS else 1
        bundles = chain[Bundle](
            (Hour(self._site, start) for start in hours), (Batch(self._site, n) for n in batches)
        )

        with workers(Setting(self._contracts.domain, machines, self._source, self._models), jobs) as begin:
            for done, (audited, depth, is_new) in enumerate(
                self._in_order(bundles, begin, 2 * jobs, again), 1
            ):
                with self.index.changing() as db:
                    whole = linked(db, audited, machines, state.next_hour)
                    if (
                        is_new
                        or whole.entries != audited.entries
                        or set(whole.findings) != set(audited.findings)
                    ):
                        store(db, whole, depth)
                progress(done, total)

    def _batches(self, state: SiteState, since: int) -> range:
        """Those that can add to an hour from then on."""
        numbers = range(1, state.next_batch)
        first = bisect_left(
            numbers, since, key=lambda n: read_post(self._contracts, Batch(self._site, n)).posted_at
        )
        return numbers[first:]

    def _in_order(
        self, bundles: Iterable[Bundle], begin: Begin, ahead: int, again: bool
    ) -> Iterator[tuple[Audited, str, bool]]:
        """Each with its depth, and whether it was fetched. Only a few are ever in memory."""

        def start(bundle: Bundle) -> Callable[[], tuple[Audited, str, bool]]:
            posted = read_post(self._contracts, bundle)
            if not again and (recalled := self._recall(bundle, posted)):
                return lambda: (*recalled, False)
            wait = begin(bundle, posted)
            return lambda: (wait(), self._depth, True)

        waiting: deque[Callable[[], tuple[Audited, str, bool]]] = deque()
        for bundle in bundles:
            waiting.append(start(bundle))
            if len(waiting) > ahead:
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()

    def _recall(self, bundle: Bundle, posted: PostedHour) -> tuple[Audited, str] | None:
        """What the index holds, if its figures still give the root and the totals on the chain."""
        with self.index.reading() as db:
            indexed = read_bundle(db, bundle)
            if indexed is None or (indexed.posted, indexed.outcome) != (posted, Outcome.VALID):
                return None
            if self._depth not in (QUICK, indexed.depth):
                return None
            audited = read_audited(db, indexed)
        try:
            records = [entry.record() for entry in audited.entries]
            hashes = [record_hash(record, self._contracts.domain) for record in records]
            sound = summarise(records, root_of(hashes), posted.summary.cid) == posted.summary and all(
                entry.hash == digest and (indexed.depth == QUICK or lines_match(entry.lines(), record))
                for entry, record, digest in zip(audited.entries, records, hashes, strict=True)
            )
        except (TypeError, AttributeError, OverflowError, struct.error):
            return None
        return (audited, indexed.depth) if sound else None
