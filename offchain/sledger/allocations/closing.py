"""Closing a period freezes its rows and records their digest. Adjustments correct it from then on."""

from collections import defaultdict
from decimal import Decimal
from fractions import Fraction
from hashlib import sha256
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, func, select

from sledger.allocations import schema
from sledger.allocations.facts import format_time, number, rounded, spell
from sledger.allocations.history import last_import
from sledger.allocations.metering import finished_until
from sledger.allocations.periods import Period, closed_periods, read_calendar
from sledger.allocations.rows import COLUMNS, Selection, encode, levels_of, quantity_of, read_rows, used_slots
from sledger.errors import InputError
from sledger.system.sql import insert_many

ACCEPTED, DECLINED, MANUAL = "accepted", "declined", "manual"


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


class Subject(NamedTuple):
    period: str
    tenant: str
    resource_id: str
    meter: str
    profile: str
    unit: str
    basis: str


class Adjustment(NamedTuple):
    """A proposal has no id, author, reason or time."""

    id: int | None
    period: str
    tenant: str
    resource_id: str
    meter: str
    profile: str
    unit: str
    basis: str
    quantity: Decimal
    decision: str
    author: str | None = None
    reason: str | None = None
    made_at: str | None = None


def proposals(
    db: Connection, period: Period, tenant: str | None, resource_id: str | None
) -> dict[Subject, Fraction]:
    """What the history now gives, less the frozen rows, less what was accepted, unless it is declined."""
    spans, made = schema.spans.c, schema.adjustments.c
    if not db.scalar(select(schema.late.c.period).filter_by(period=period.name).limit(1)):
        return {}
    is_late = spans.resource_id.in_(select(schema.late.c.resource_id).filter_by(period=period.name))
    described = spans.tenant, spans.resource_id, spans.basis, spans.shape
    differences: dict[Subject, Fraction] = defaultdict(Fraction)

    def add(owner: str, resource: str, basis: str, shape: str, length: int) -> None:
        for level in levels_of(shape):
            differences[Subject(period.name, owner, resource, *level[:3], basis)] += quantity_of(
                level.amount, length
            )

    current = is_late, spans.reach.is_not(None), spans.since < period.until, spans.until > period.since
    for row in db.execute(select(*described, spans.since, spans.until).where(*current)):
        add(*row[:4], min(row.until, period.until) - max(row.since, period.since))
    frozen = select(*described, func.sum(schema.pieces.c.length)).where(
        is_late, *Selection(period.since, period.until).conditions()
    )
    for owner, resource, basis, shape, length in db.execute(frozen.group_by(*described)):
        add(owner, resource, basis, shape, -int(length))
    declined: dict[Subject, Fraction] = {}
    for decided in db.execute(select(schema.adjustments).where(made.period == period.name).order_by(made.id)):
        if decided.decision == ACCEPTED:
            differences[Subject(*decided[1:8])] -= number(decided.quantity)
            declined.pop(Subject(*decided[1:8]), None)
        elif decided.decision == DECLINED:
            declined[Subject(*decided[1:8])] = number(decided.quantity)
    return {
        subject: quantity
        for subject, quantity in sorted(differences.items())
        if quantity not in (0, declined.get(subject))
        and tenant in (None, subject.tenant)
        and resource_id in (None, subject.resource_id)
    }


def record(
    db: Connection, changes: dict[Subject, Fraction], decision: str, author: str, reason: str, now: int
) -> list[Adjustment]:
    last = db.scalar(select(func.max(schema.adjustments.c.id))) or 0
    rows = [
        (serial, *subject, spell(quantity), decision, author, reason, now)
        for serial, (subject, quantity) in enumerate(changes.items(), last + 1)
    ]
    insert_many(db, schema.adjustments, rows)
    return read_adjustments(db, schema.adjustments.c.id > last)


def read_adjustments(db: Connection, *conditions: ColumnElement[bool]) -> list[Adjustment]:
    return [
        Adjustment._make((*row[:8], rounded(number(row.quantity)), *row[9:12], format_time(row.made_at)))
        for row in db.execute(select(schema.adjustments).where(*conditions).order_by("id"))
    ]
