"""Meters' tallies, from their arrival until a posted hour holds them, or else in a file for the keeper."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from math import inf
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, select

from sledger.bundles.layout import TALLIES_PER_GPU, Hour, samples_file, tallies_file
from sledger.custodian.archive import Archive, load
from sledger.custodian.database import Database
from sledger.custodian.frozen import SETTLING_SECONDS
from sledger.custodian.posts import View
from sledger.custodian.schema import tallies
from sledger.errors import InputError
from sledger.protocol.billing import Evidence
from sledger.protocol.codec import decode, encode
from sledger.protocol.listings import Machine
from sledger.protocol.tallies import TALLY_WINDOW, Tally, TallyFile
from sledger.protocol.units import HOUR, POSTING_WINDOW, count
from sledger.system import log
from sledger.system.files import reporting, write_atomically

# A machine, and an hour at whose end its meter signed tallies.
Arrival = tuple[str, int]

_WAITING = tallies.c.published_in.is_(None)


def find_late(database: Database, archive: Archive, view: View, hour: Hour) -> set[Arrival]:
    """Which earlier hours have tallies that wait. Those that a bundle holds already stop waiting.

    The bundles are asked, since a meter sends its tallies again to a database that was lost or pruned.
    """
    query = select(tallies.c.machine_id, tallies.c.hour_start).where(
        _WAITING, tallies.c.hour_start < hour.start
    )
    with database.reading() as db:
        late = {(machine_id, start) for machine_id, start in db.execute(query.distinct())}

    @cache
    def stands(earlier: Hour) -> bool:
        return not view.has_posted(earlier) or archive.is_in_folder(earlier, view.post(earlier).summary)

    for machine_id, since in dict(sorted(late, reverse=True)).items():
        for start in range(since, hour.start, HOUR):
            earlier = Hour(hour.site, start)
            try:
                held = load(Evidence, archive.folder(earlier) / samples_file(machine_id)).tallies
            except InputError:
                # A tally may then be published twice, which does no harm.
                continue
            if any((machine_id, tally.last_hour) in late for tally in held) and stands(earlier):
                with database.writing() as db:
                    _mark(db, held, start)
    return late


def take_tallies(
    db: Connection, hour: Hour, machines: Mapping[str, Machine], late: set[Arrival]
) -> dict[str, list[Tally]]:
    """What each machine's samples file of the hour gets. What does not fit waits for the next hour."""
    start = tallies.c.hour_start
    # The nearest to its deadline first, and last those that the market no longer takes.
    order = (start < hour.start - TALLY_WINDOW, start, tallies.c.holder)
    rows = db.execute(select(tallies).where(_WAITING, start <= hour.start).order_by(*order)).all()
    taken, dropped = defaultdict[str, list[Tally]](list), []
    for row in rows:
        machine, tally = machines.get(row.machine_id), decode(Tally, row.body, "The stored tallies")
        is_due = row.hour_start == hour.start or (row.machine_id, row.hour_start) in late
        if not machine or machine.meter_in(row.hour_start) != row.meter:
            # Governance changed the listing, and this custodian heard late.
            dropped.append(tally)
        elif not machine.serves(hour.site, hour.start):
            # No bundle will hold it, so it waits in the file for as long as the market takes it.
            dropped += [tally] if row.hour_start < hour.start - TALLY_WINDOW else []
        elif is_due and len(taken[row.machine_id]) < TALLIES_PER_GPU * machine.gpus:
            taken[row.machine_id].append(tally)
    _mark(db, [*dropped, *(tally for each in taken.values() for tally in each)], hour.start)
    return taken


class Unpublished:
    """Keeps the tallies that no bundle holds in time in a file beside the bundles, where a keeper looks."""

    def __init__(self, database: Database, archive: Archive, site: str) -> None:
        self._database, self._domain, self._path = (
            database,
            archive.domain,
            tallies_file(archive.bundles, site),
        )
        self._written: tuple[object, ...] = ()

    def write(self, now: float) -> None:
        """It needs neither the chain nor a key."""
        start, due = tallies.c.hour_start, int(now) - HOUR - POSTING_WINDOW
        # One that a posted hour holds is deleted when that hour settles.
        is_overdue = (_WAITING & (start <= due)) | (start <= due - SETTLING_SECONDS - POSTING_WINDOW)
        wanted = is_overdue, start > int(now) - HOUR - TALLY_WINDOW
        with self._database.reading() as db:
            state = tuple(db.execute(select(func.count(), func.sum(start)).where(*wanted)).one())
            if state == self._written and self._path.exists() == bool(state[0]):
                return
            newest_first = select(tallies).where(*wanted).order_by(start.desc())
            found = _fewest(db.execute(newest_first.execution_options(yield_per=1000)))
        if found:
            write_atomically(
                self._path, encode(TallyFile(1, self._domain.chain_id, self._domain.ledger, found))
            )
            bookings = count(len({tally.holder for tally in found}), "booking")
            log.warning(
                "unpublished", f"The tallies of {bookings} are in no bundle yet. They are in {self._path}."
            )
        else:
            with reporting(self._path, "remove"):
                self._path.unlink(missing_ok=True)
        self._written = state


def _fewest(newest_first: Iterable[Row[Any]]) -> tuple[Tally, ...]:
    """A tally repeats the day before it, so most add no hour."""
    found: list[Tally] = []
    covered_from: dict[tuple[str, bytes, str], int] = {}
    for row in newest_first:
        if row.hour_start < covered_from.get(key := (row.machine_id, row.holder, row.meter), inf):
            found.append(decode(Tally, row.body, "The stored tallies"))
            covered_from[key] = found[-1].first_hour
    return tuple(reversed(found))


def _mark(db: Connection, published: Iterable[Tally], hour_start: int) -> None:
    same = (
        tallies.c.machine_id == bindparam("machine"),
        tallies.c.hour_start == bindparam("hour"),
        tallies.c.signature == bindparam("signed"),
    )
    rows = [{"machine": it.machine_id, "hour": it.last_hour, "signed": it.signature} for it in published]
    if rows:
        db.execute(tallies.update().where(*same, _WAITING).values(published_in=hour_start), rows)
