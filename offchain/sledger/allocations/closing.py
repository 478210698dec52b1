"""Closing a period freezes its rows, and records their digest."""

from hashlib import sha256
from typing import NamedTuple

from sqlalchemy import Connection, select

from sledger.allocations import schema
from sledger.allocations.exact import format_time
from sledger.allocations.formats import encode
from sledger.allocations.history import last_import
from sledger.allocations.metering import finished_until
from sledger.allocations.periods import Period, closed_periods, read_calendar
from sledger.allocations.rows import COLUMNS, Selection, read_rows, used_slots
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


def close(db: Connection, period: Period, now: int) -> PeriodStatus:
    """Closing it again changes nothing."""
    if period.name not in closed_periods(db):
        if period.until > now:
            raise InputError(
                f"{period.name} ends at {format_time(period.until)}, and can be closed from then."
            )
        if (finished := finished_until(db, period.since)) < period.until:
            raise InputError(
                f"{period.name} is not metered from {format_time(max(finished, period.since))}. "
                "Run `sledger allocations run` first."
            )
        db.execute(schema.closed.insert().values((*period, now, last_import(db), *digest_of(db, period))))
    return status_of(db, period)


def digest_of(db: Connection, period: Period) -> tuple[int, str]:
    """How many rows it has, and the SHA-256 of its NDJSON export."""
    digest, rows = sha256(), 0
    for chunk in encode("ndjson", COLUMNS, read_rows(db, Selection(period.since, period.until), COLUMNS)):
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
