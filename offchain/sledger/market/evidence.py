"""Finds the tallies that prove a booking's hours, in a site's bundles and in files that meters exported."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from http import HTTPStatus
from itertools import chain
from pathlib import Path

from sledger.audit.files import load
from sledger.bundles.layout import Hour, samples_file
from sledger.bundles.sources import Location, Source
from sledger.chain.contracts import Contracts
from sledger.chain.market import Booking
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.billing import Evidence
from sledger.protocol.signing import recover
from sledger.protocol.tallies import TALLY_HOURS, TALLY_WINDOW, Tally, TallyFile
from sledger.protocol.units import HOUR
from sledger.system.files import MIB, read_json
from sledger.system.http import StatusError

_MAX_FILE_BYTES = 256 * MIB


class Tallies:
    """A tally is believed for its signature alone, so a void hour's bundle serves as well as any."""

    def __init__(self, contracts: Contracts, site: str, source: Source | None, files: Sequence[Path]) -> None:
        self._contracts, self._site, self._source, self._files = contracts, site, source, files
        self._exported: dict[bytes, list[Tally]] = {}
        # By the bundle's CID and the machine.
        self._published: dict[tuple[bytes, str], tuple[int, Sequence[Tally]]] = {}
        self._locations: dict[int, Location | None] = {}
        self._unreachable: dict[Location, UnreachableError] = {}
        self._next_hour = 0

    def begin_round(self, next_hour: int) -> None:
        self._next_hour, self._locations, self._unreachable = next_hour, {}, {}
        self._published = {
            key: each for key, each in self._published.items() if each[0] >= next_hour - TALLY_WINDOW
        }
        self._exported = defaultdict(list)
        for path in self._files:
            for tally in self._read_file(path):
                self._exported[tally.holder].append(tally)

    def covering(
        self, booking: Booking, meter: str, hours: Sequence[int]
    ) -> tuple[list[Tally], SledgerError | None]:
        """Few tallies that prove as many of the hours as can be, and what kept any hour from its tally."""
        ref, domain = self._contracts.market.ref(booking), self._contracts.domain
        found: list[Tally] = []
        trouble, now = None, self._contracts.node.present()[1]
        for hour in hours:
            if found and hour in found[-1].hours:
                continue
            errors: list[SledgerError] = []
            exported = sorted(self._exported.get(ref, ()), key=lambda each: -each.hours.stop)
            for tally in chain(exported, self._in_bundles(booking.machine_id, hour, hours[-1], errors)):
                if (
                    (tally.machine_id, tally.holder) == (booking.machine_id, ref)
                    and hour in tally.hours
                    and tally.hours.stop <= now
                    and recover(tally.digest(domain), tally.signature) == meter
                ):
                    found.append(tally)
                    break
            else:
                trouble = trouble or next(iter(errors), None)
        return found, trouble

    def _in_bundles(
        self, machine_id: str, hour: int, last: int, errors: list[SledgerError]
    ) -> Iterator[Tally]:
        """First where the longest tally from `hour` should be. One that came late is in a later bundle."""
        best = min(hour + (TALLY_HOURS - 1) * HOUR, last, self._next_hour - HOUR)
        for start in chain(
            range(best, hour - 1, -HOUR), range(max(hour, best + HOUR), self._next_hour, HOUR)
        ):
            try:
                yield from self._in_bundle(machine_id, start)
            except SledgerError as error:
                errors.append(error)

    def _in_bundle(self, machine_id: str, start: int) -> Sequence[Tally]:
        if self._source and start not in self._locations:
            posted = self._contracts.ledger.hour(self._site, start)
            self._locations[start] = posted and Location(Hour(self._site, start), posted.summary.cid)
        if not (self._source and (location := self._locations[start])):
            return ()
        if (key := (location.cid, machine_id)) not in self._published:
            evidence = load(Evidence, partial(self._read, self._source, location), samples_file(machine_id))
            self._published[key] = start, evidence.tallies
        return self._published[key][1]

    def _read(self, source: Source, location: Location, name: str) -> bytes:
        # A gateway takes a minute to find that it lacks a bundle.
        if location in self._unreachable:
            raise self._unreachable[location]
        try:
            return source.read(location, name)
        except UnreachableError as error:
            if not (isinstance(error, StatusError) and error.status == HTTPStatus.NOT_FOUND):
                self._unreachable[location] = error
            raise

    def _read_file(self, path: Path) -> Sequence[Tally]:
        exported, domain = read_json(TallyFile, path, _MAX_FILE_BYTES), self._contracts.domain
        if (exported.chain_id, exported.ledger) != (domain.chain_id, domain.ledger):
            raise InputError(f"{path}: ledger: it is of another deployment; export it with this one's file")
        return exported.tallies
