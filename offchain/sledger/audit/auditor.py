"""Walks a site's hours and then its batches, in order, and stores each as it is done."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from sqlalchemy import Connection, select

from sledger.audit import schema
from sledger.audit.flags import GpuModels
from sledger.audit.history import ChainState, Sealer, forget_events, is_sealed
from sledger.audit.index import Index, SiteState, drop_strays, read_audited, read_bundle, read_entries, store
from sledger.audit.reading import read_post
from sledger.audit.report import Outcome
from sledger.audit.results import Audited, Entry, Finding, Level, Standing
from sledger.audit.schema import entries
from sledger.audit.workers import Begin, Setting, workers
from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.bundles.sources import Source
from sledger.chain.contracts import Contracts
from sledger.protocol.codec import encode
from sledger.protocol.fields import ZERO_HASH, keccak
from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.units import HOUR, SAMPLES_PER_HOUR, hour_name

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


_CAUSE = "chain"

_Link = tuple[Standing, Level | None, str]
_GOOD: _Link = (Standing.GOOD, None, "")
_VOID: _Link = (Standing.VOID, None, "")


def linked(db: Connection, audited: Audited, machines: Mapping[str, Machine], next_hour: int) -> Audited:
    """With each entry's standing, given the earlier bundles in the index."""
    bundle, findings = audited.bundle, [each for each in audited.findings if each.cause != _CAUSE]
    if audited.posted.voided:
        links = [_VOID] * len(audited.entries)
    elif isinstance(bundle, Hour):
        hashes = _hashes_before(db, bundle)
        links = [_to_hour_before(each, machines[each.machine_id], hashes or {}) for each in audited.entries]
        if hashes is None and any(
            machines[each.machine_id].first_hour < bundle.start for each in audited.entries
        ):
            detail = f"prevHash is not checked, since {hour_name(bundle.start - HOUR)} is not at hand"
            findings.append(Finding.of_bundle(bundle, Level.UNKNOWN, _CAUSE, detail))
    else:
        links = [_to_original(db, each, next_hour) for each in audited.entries]

    standing = []
    for entry, (stands, level, detail) in zip(audited.entries, links, strict=True):
        standing.append(entry if entry.standing == stands else entry._replace(standing=stands.value))
        if level:
            findings.append(Finding(entry.batch, entry.hour_start, entry.machine_id, level, _CAUSE, detail))
    return audited._replace(entries=standing, findings=findings)


def _hashes_before(db: Connection, hour: Hour) -> Mapping[str, bytes] | None:
    """A record that failed its own checks is left out, and so is all of a void hour."""
    before = read_bundle(db, Hour(hour.site, hour.start - HOUR))
    if before and before.posted.voided:
        return {}
    if before is None or before.outcome is Outcome.UNKNOWN:
        return None
    query = select(entries.c.machine_id, entries.c.hash).filter_by(
        site=hour.site, batch=0, hour_start=hour.start - HOUR
    )
    return dict(db.execute(query).all())


def _to_hour_before(record: Entry, machine: Machine, hashes: Mapping[str, bytes]) -> _Link:
    if record.hour_start == machine.first_hour:
        return _GOOD if record.prev_hash == ZERO_HASH else _broken("prevHash is not zero in its first hour")
    if record.prev_hash == hashes.get(record.machine_id, record.prev_hash):
        return _GOOD
    return _broken(f"prevHash is not the hash of its record of {hour_name(record.hour_start - HOUR)}")


def _to_original(db: Connection, added: Entry, next_hour: int) -> _Link:
    if added.hour_start >= next_hour:
        return _broken("it adds to an hour that is not posted")
    hour = read_bundle(db, Hour(added.site, added.hour_start))
    if hour and hour.posted.voided:
        return _VOID
    same = (entries.c.machine_id == added.machine_id, entries.c.hour_start == added.hour_start)
    earlier = {
        each.batch: each
        for each in read_entries(db, *same, entries.c.site == added.site, entries.c.batch < added.batch)
    }
    original = earlier.pop(0, None)
    if original is None or original.standing != Standing.GOOD:
        return Standing.DISPUTED, Level.UNKNOWN, "the record that it adds to is not verified"
    if added.prev_hash != original.hash:
        return _broken("prevHash is not the hash of the record that it adds to")
    if repeats := [batch for batch, each in earlier.items() if each.standing == Standing.GOOD]:
        return _broken(f"batch {repeats[0]} has already added to this record")
    if original.samples + added.samples > SAMPLES_PER_HOUR:
        return _broken("with its record, it has more than 60 samples")
    if added.edge_minute is not None and not _goes_on(original, added.edge_head, added.edge_minute):
        return _broken("its samples do not go on from its record's, so a minute is billed twice or left out")
    return _GOOD


def _goes_on(original: Entry, head: bytes | None, minute: int) -> bool:
    if original.edge_minute is None:
        return True
    return not original.ended and head == original.edge_head and minute > original.edge_minute


def _broken(detail: str) -> _Link:
    return Standing.DISPUTED, Level.FAILED, detail
