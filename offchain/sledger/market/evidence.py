"""Finds the tallies that prove a booking's hours, in a site's bundles and in files of tallies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from sledger.audit.files import load
from sledger.bundles.layout import Hour, samples_file, tallies_file
from sledger.bundles.sources import Folder, Location, Source
from sledger.chain.contracts import Contracts
from sledger.chain.market import Booking
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.billing import Evidence
from sledger.protocol.tallies import TALLY_HOURS, TALLY_WINDOW, Tally, TallyFile
from sledger.protocol.units import HOUR, hour_name, hour_of
from sledger.system.files import MIB, read_json, reporting
from sledger.system.http import StatusError

_MAX_FILE_BYTES = 256 * MIB
# An hour that has not been posted by then is not waited for.
_POSTING_HOURS = 2


class _File(NamedTuple):
    stamp: tuple[int, ...]
    by_holder: dict[bytes, list[Tally]]


class Tallies:
    """A tally is believed for its signature alone, so a void hour's bundle serves as well as any."""

    def __init__(self, contracts: Contracts, site: str, source: Source | None, files: Sequence[Path]) -> None:
        self._contracts, self._site, self._source, self._paths = contracts, site, source, files
        self._files: dict[Path, _File] = {}
        self._locations: dict[int, Location] = {}
        # By the bundle's hour and the machine. What no round of the last hour has needed is let go.
        self._published: dict[tuple[int, str], Sequence[Tally]] = {}
        self._published_before: dict[tuple[int, str], Sequence[Tally]] = {}
        self._unreachable: dict[int, UnreachableError] = {}
        self._next_hour = self._now = 0

    def begin_round(self, next_hour: int, now: int) -> list[InputError]:
        """Reads the files that have changed, and gives what is wrong with any."""
        if hour_of(now) != hour_of(self._now):
            self._published, self._published_before = {}, self._published
            oldest = now - TALLY_WINDOW - HOUR
            self._locations = {start: each for start, each in self._locations.items() if start >= oldest}
        self._next_hour, self._now, self._unreachable = next_hour, now, {}
        custodians = (
            [tallies_file(self._source.bundles, self._site)] if isinstance(self._source, Folder) else []
        )
        known, self._files, errors = self._files, {}, []
        for path in (*self._paths, *custodians):
            try:
                self._files[path] = self._read_file(path, known.get(path))
            except InputError as error:
                if path in self._paths or path.exists():
                    errors.append(error)
        return errors

    @property
    def stamps(self) -> list[tuple[int, ...]]:
        """They change when a file does."""
        return [each.stamp for each in self._files.values()]

    def horizon(self, booking: Booking) -> int:
        """The tallies of the hours before this should have come."""
        this_hour = hour_of(self._now)
        if not self._source:
            return this_hour
        filed = (each.hours.stop for each in self._in_files(booking))
        return min(this_hour, max(self._next_hour, this_hour - _POSTING_HOURS * HOUR, *filed))

    def covering(
        self, booking: Booking, meter: str, hours: Sequence[int]
    ) -> tuple[list[Tally], SledgerError | None]:
        """Few tallies that prove as many of the hours as can be, and what kept any hour from its tally."""
        ref, seen, found = self._contracts.market.ref(booking), self._in_files(booking), list[Tally]()
        unread = set(range(hours[0], self._next_hour, HOUR) if self._source else ())
        unreadable: dict[int, SledgerError] = {}
        trouble: SledgerError | None = None

        def longest(hour: int) -> Tally | None:
            fitting = (each for each in seen if hour in each.hours and each.hours.stop <= self._now)
            return next(
                (
                    each
                    for each in sorted(fitting, key=lambda each: -each.hours.stop)
                    if each.machine_id == booking.machine_id and each.signer(self._contracts.domain) == meter
                ),
                None,
            )

        for hour in hours:
            if found and hour in found[-1].hours:
                continue
            tally, starts = longest(hour), _likeliest_first(unread, hour, hours[-1])
            while not tally and (start := next(starts, None)):
                unread.remove(start)
                try:
                    seen += [each for each in self._in_bundle(booking, start) if each.holder == ref]
                except SledgerError as error:
                    unreadable[start] = error
                tally = longest(hour)
            if tally:
                found.append(tally)
            elif not trouble and any(hour in each.hours and each.hours.stop <= self._now for each in seen):
                trouble = InputError(
                    f"Its meter, {meter}, did not sign the tally that was found for {hour_name(hour)}. "
                    "Use another copy of the bundles, or export the meter's tallies."
                )
                for each in range(hours[0], self._next_hour, HOUR):
                    self._published.pop((each, booking.machine_id), None)
            elif not trouble:
                trouble = self._first_error(booking, hour, unreadable)
        return found, trouble

    def _first_error(
        self, booking: Booking, hour: int, errors: dict[int, SledgerError]
    ) -> SledgerError | None:
        start = min((start for start in errors if start >= hour), default=None)
        # A machine that has retired is in no later bundle.
        if start and (
            start < booking.end
            or self._contracts.registry.machine(booking.machine_id).serves(self._site, start)
        ):
            return errors[start]
        errors.clear()
        return None

    def _in_files(self, booking: Booking) -> list[Tally]:
        ref = self._contracts.market.ref(booking) if self._files else b""
        return [tally for file in self._files.values() for tally in file.by_holder.get(ref, ())]

    def _in_bundle(self, booking: Booking, start: int) -> Sequence[Tally]:
        if (key := (start, booking.machine_id)) not in self._published:
            self._published[key] = (
                self._published_before.pop(key)
                if key in self._published_before
                else load(Evidence, partial(self._read, start), samples_file(booking.machine_id)).tallies
            )
        return self._published[key]

    def _read(self, start: int, name: str) -> bytes:
        # A gateway takes a minute to find that it lacks a bundle.
        if start in self._unreachable:
            raise self._unreachable[start].with_traceback(None)
        try:
            if start not in self._locations and (posted := self._contracts.ledger.hour(self._site, start)):
                self._locations[start] = Location(Hour(self._site, start), posted.summary.cid)
            if not (self._source and start in self._locations):
                raise UnreachableError(f"The post of {hour_name(start)} has left the chain.")
            return self._source.read(self._locations[start], name)
        except UnreachableError as error:
            if not (isinstance(error, StatusError) and error.status == HTTPStatus.NOT_FOUND):
                self._unreachable[start] = error
                # A reorg may have given the hour another bundle.
                self._locations.pop(start, None)
            raise

    def _read_file(self, path: Path, known: _File | None) -> _File:
        with reporting(path, "read"):
            facts = path.stat()
        stamp = facts.st_ino, facts.st_mtime_ns, facts.st_size
        if known and known.stamp == stamp:
            return known
        exported, domain = read_json(TallyFile, path, _MAX_FILE_BYTES), self._contracts.domain
        if (exported.chain_id, exported.ledger) != (domain.chain_id, domain.ledger):
            raise InputError(
                f"{path}: ledger: it is of another deployment; export again with this deployment file"
            )
        by_holder = defaultdict[bytes, list[Tally]](list)
        for tally in exported.tallies:
            by_holder[tally.holder].append(tally)
        return _File(stamp, by_holder)


def _likeliest_first(starts: set[int], hour: int, last: int) -> Iterator[int]:
    """From where the longest tally of `hour` should be. One that came late is in a later bundle."""
    best = min(hour + (TALLY_HOURS - 1) * HOUR, last)
    later = (start for start in starts if start >= hour)
    return iter(sorted(later, key=lambda start: (start > best, abs(start - best))))
