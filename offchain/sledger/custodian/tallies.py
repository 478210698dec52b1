"""Meters' tallies, from their arrival until a posted hour holds them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache

from sqlalchemy import Connection, bindparam, select

from sledger.bundles.layout import TALLIES_PER_GPU, Hour, samples_file
from sledger.custodian.archive import Archive, load
from sledger.custodian.database import Database
from sledger.custodian.posts import View
from sledger.custodian.schema import tallies
from sledger.errors import InputError
from sledger.protocol.billing import Evidence
from sledger.protocol.codec import decode
from sledger.protocol.listings import Machine
from sledger.protocol.tallies import TALLY_WINDOW, Tally
from sledger.protocol.units import HOUR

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
        elif is_due and len(taken[row.machine_id]) < TALLIES_PER_GPU * machine.gpus:
            taken[row.machine_id].append(tally)
    _mark(db, [*dropped, *(tally for each in taken.values() for tally in each)], hour.start)
    return taken


def _mark(db: Connection, published: Iterable[Tally], hour_start: int) -> None:
    same = (
        tallies.c.machine_id == bindparam("machine"),
        tallies.c.hour_start == bindparam("hour"),
        tallies.c.signature == bindparam("signed"),
    )
    rows = [{"machine": it.machine_id, "hour": it.last_hour, "signed": it.signature} for it in published]
    if rows:
        db.execute(tallies.update().where(*same, _WAITING).values(published_in=hour_start), rows)
