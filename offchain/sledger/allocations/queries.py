"""Which rows are wanted, as a person says it, and the spans and events behind them."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from sledger.allocations import schema
from sledger.allocations.facts import (
    BASES,
    FOR_EVER,
    HOUR,
    SECOND,
    Fact,
    format_time,
    profile_named,
    rounded,
    spell,
)
from sledger.allocations.history import read_facts, read_sources
from sledger.allocations.periods import find_period, read_calendar
from sledger.allocations.readers.values import MAX_TEXT, parse_instant, parse_text
from sledger.allocations.selection import Selection, levels_of, quantity_of
from sledger.errors import InputError

_MOST_SPANS = 20_000
_NOT_SHOWN = ("unlabelled", "resizedAt", "labelledAt", "changedAt", "observed", "others")

Fields = dict[str, Any]
# With no zone of its own, it is in the database's.
When = datetime | str


@dataclass(frozen=True, kw_only=True)
class Query:
    """What is left out is not narrowed. `until` is the first hour that is not wanted."""

    period: str | None = None
    hour: When | None = None
    since: When | None = None
    until: When | None = None
    tenant: str | None = None
    resource_id: str | None = None
    meter: str | None = None
    profile: str | None = None
    basis: str | None = None

    def resolve(self, db: Connection) -> Selection:
        since = -FOR_EVER if self.since is None else _whole_hour(db, self.since, "from")
        until = FOR_EVER if self.until is None else _whole_hour(db, self.until, "until")
        if self.hour is not None:
            hour = _whole_hour(db, self.hour, "hour")
            since, until = max(since, hour), min(until, hour + HOUR)
        if self.period is not None:
            period = find_period(db, self.period)
            since, until = max(since, period.since), min(until, period.until)
        if since >= until:
            raise InputError("No hour is in all of the periods and time ranges that you gave. Leave one out.")
        tenant, resource_id, meter, profile, basis = (
            None if (text := getattr(self, name)) is None else checked_text(text, name)
            for name in ("tenant", "resource_id", "meter", "profile", "basis")
        )
        if basis and basis.lower() not in BASES:
            raise InputError(f"basis: write one of {', '.join(BASES)}.")
        return Selection(
            since,
            until,
            tenant,
            resource_id,
            meter and meter.lower(),
            profile and profile_named(profile),
            basis and basis.lower(),
        )


def instant(db: Connection, when: When, what: str) -> int:
    try:
        return parse_instant(str(when).strip(), read_calendar(db).zone)
    except ValueError as error:
        raise InputError(f"{what}: {error}.") from None


def checked_text(text: str, what: str, most: int = MAX_TEXT) -> str:
    try:
        return parse_text(text, most)
    except ValueError as error:
        raise InputError(f"{what}: {error}.") from None


def _whole_hour(db: Connection, when: When, what: str) -> int:
    if (time := instant(db, when, what)) % HOUR:
        raise InputError(
            f"{what}: each row is a whole UTC hour. Write a time like 2026-09-27T14:00Z, or give a period."
        )
    return time


class Explanation(NamedTuple):
    """A total is the sum of its `parts`. A part is an amount that the `events` give, times a length."""

    totals: list[Fields]
    parts: list[Fields]
    events: list[Fields]


def explain(db: Connection, selection: Selection) -> Explanation:
    spans, pieces = schema.spans.c, schema.pieces.c
    metered = select(
        schema.spans, func.sum(pieces.length).label("length"), func.min(pieces.slot).label("slot")
    )
    found = db.execute(metered.where(*selection.conditions()).group_by(*spans).limit(_MOST_SPANS + 1)).all()
    if len(found) > _MOST_SPANS:
        raise InputError(
            f"That is too much to explain: over {_MOST_SPANS:,} spans. "
            "Name a tenant, a resource or a shorter time."
        )

    totals: dict[tuple[str, ...], Fraction] = defaultdict(Fraction)
    parts, series = [], set()
    for span in sorted(found, key=lambda span: (span.resource_id, span.slot, span.since, span.series)):
        for level in filter(selection.takes, levels_of(span.shape)):
            quantity = quantity_of(level.amount, int(span.length))
            totals[*level[:3], span.basis] += quantity
            series |= {(span.resource_id, span.series), ("", span.tenant)}
            about = {
                "resource_id": span.resource_id,
                "tenant": span.tenant,
                "from": format_time(max(span.since, span.slot)),
            }
            how = {"amount": level.amount, "seconds": spell(Fraction(int(span.length), SECOND))}
            parts.append(about | how | _figure((*level[:3], span.basis), quantity))
    return Explanation(
        [_figure(*each) for each in sorted(totals.items())], parts, _events(db, series, selection)
    )


def _figure(what: tuple[str, ...], quantity: Fraction) -> Fields:
    meter, profile, unit, basis = what
    return {
        "meter": meter,
        "profile": profile,
        "quantity": rounded(quantity),
        "exact": spell(quantity),
        "unit": unit,
        "basis": basis,
    }


def _events(db: Connection, series: set[tuple[str, str]], selection: Selection) -> list[Fields]:
    columns = schema.facts.c
    within = columns.time < selection.until, columns.until > selection.since
    facts = [
        fact
        for resource_id, name in sorted(series)
        for fact in read_facts(
            db, columns.resource_id == resource_id, columns.series == name, *within, as_first_stated=True
        )[resource_id, name]
    ]
    sources = read_sources(db, (fact.import_id for fact in facts))
    frozen = schema.closed.c
    closed_after = db.scalar(
        select(frozen.last_import).where(frozen.since <= selection.since, frozen.until >= selection.until)
    )
    return [
        {
            "resource_id": fact.resource_id or None,
            "time": format_time(fact.time),
            "event": fact.kind,
            "end": None if fact.until == FOR_EVER else format_time(fact.until),
            "says": _said(fact),
            "source": sources[fact.import_id][0],
            "line": fact.line,
            "imported_at": format_time(sources[fact.import_id][1]),
            "withdrawn_at": fact.withdrawn_at and format_time(fact.withdrawn_at),
            # The frozen rows know nothing of it.
            "after_close": closed_after is not None and fact.import_id > closed_after,
        }
        for fact in facts
    ]


def _said(fact: Fact) -> Fields:
    said = {key: value for key, value in fact.body.items() if key not in _NOT_SHOWN and value != {}}
    if "observed" in fact.body:
        basis, (meter, _, _, amount) = fact.body["observed"]
        said |= {meter: amount, "basis": basis}
    return said if fact.resource_id else {"tenant": fact.series, **said}
