"""Closing a period freezes its rows and its prices, and records the rows' digest."""

from hashlib import sha256
from typing import NamedTuple

from sqlalchemy import Connection, select

from sledger.allocations import schema
from sledger.allocations.declared import not_counted_among, read_declarations
from sledger.allocations.encoding import encode
from sledger.allocations.facts import format_time
from sledger.allocations.history import last_import
from sledger.allocations.metering import finished_until
from sledger.allocations.periods import Period, closed_periods, read_calendar
from sledger.allocations.rates import current_card, frozen_cards
from sledger.allocations.rows import COLUMNS, UNPRICED, View, read_records, read_rows
from sledger.allocations.selection import Selection, used_slots
from sledger.errors import InputError


class PeriodStatus(NamedTuple):
    """`state` is unfinished, complete or closed. Only a closed period has the last three."""

    period: str
    start: str
    end: str
    state: str
    closed_at: str | None = None
    rows: int | None = None
    digest: str | None = None


def close(db: Connection, period: Period, now: int, *, allow_unpriced: bool) -> PeriodStatus:
    """Closing it again changes nothing, except that one that had no rate card is given today's."""
    if period.name not in closed_periods(db):
        if period.until > now:
            raise InputError(
                f"{period.name} ends at {format_time(period.until)}, and cannot be closed before then."
            )
        if (finished := finished_until(db, period.since)) < period.until:
            raise InputError(
                f"{period.name} is not metered from {format_time(max(finished, period.since))}. "
                "Run `sledger allocations run` first."
            )
        db.execute(
            schema.closed.insert().values((*period, now, last_import(db), *digest_of(db, period), None))
        )
    if (card := current_card(db)) and not frozen_cards(db)[period.name]:
        undeclared = not_counted_among(read_declarations(db))
        if undeclared and not allow_unpriced:
            raise InputError(
                f"{', '.join(undeclared[:30])} may need a rate, and closing freezes the prices. "
                "Say what each is with `sledger allocations declare`, or give --allow-unpriced."
            )
        if not allow_unpriced and (names := unpriced(db, Selection(period.since, period.until))):
            raise InputError(
                f"{period.name} has no rate for {', '.join(names)}, and closing freezes its prices. "
                "Add those rates, with 0 for what is free, or give --allow-unpriced."
            )
        db.execute(schema.closed.update().filter_by(period=period.name).values(rates=card.stored()))
    return status_of(db, period)


def unpriced(db: Connection, selection: Selection) -> list[str]:
    """What was reserved or reported, and has no rate."""
    rows = read_records(db, selection, View.of([], priced=True, net=True))
    lacking = (row for row in rows if row["rate"] == UNPRICED and row["basis"] != "measured")
    return list(dict.fromkeys(f"{row['meter']} {row['profile']}".strip() for row in lacking))


def digest_of(db: Connection, period: Period) -> tuple[int, str]:
    """How many rows it has, and the SHA-256 of its NDJSON export."""
    digest, rows = sha256(), 0
    for chunk in encode("ndjson", COLUMNS, read_rows(db, Selection(period.since, period.until), View())):
        digest.update(chunk)
        rows += chunk.count(b"\n")
    return rows, digest.hexdigest()


def status_of(db: Connection, period: Period) -> PeriodStatus:
    named = period.name, format_time(period.since), format_time(period.until)
    if frozen := db.execute(select(schema.closed).filter_by(period=period.name)).first():
        return PeriodStatus(*named, "closed", format_time(frozen.closed_at), frozen.row_count, frozen.digest)
    return PeriodStatus(
        *named, "complete" if finished_until(db, period.since) >= period.until else "unfinished"
    )


def list_periods(db: Connection) -> list[PeriodStatus]:
    """Those from the first row to the last, and any other that is closed."""
    first, last = used_slots(db, Selection())
    calendar = read_calendar(db)
    periods = {**{period.name: period for period in calendar.between(first, last + 1)}, **calendar.closed}
    return [status_of(db, period) for _, period in sorted(periods.items())]
