"""The spans and the events behind a figure."""

from collections import defaultdict
from fractions import Fraction
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from sledger.allocations import schema
from sledger.allocations.exact import FOR_EVER, SECOND, format_time, rounded, spell
from sledger.allocations.facts import Fact
from sledger.allocations.history import read_facts, read_sources
from sledger.allocations.rows import Selection, levels_of, quantity_of
from sledger.errors import InputError

_MOST_SPANS = 20_000

Fields = dict[str, Any]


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
        raise InputError(f"That is over {_MOST_SPANS:,} spans. Name a tenant, a resource or a shorter time.")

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
        for fact in read_facts(db, columns.resource_id == resource_id, columns.series == name, *within)[
            resource_id, name
        ]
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
            # The frozen rows know nothing of it.
            "after_close": closed_after is not None and fact.import_id > closed_after,
        }
        for fact in facts
    ]


def _said(fact: Fact) -> Fields:
    said = {
        key: value for key, value in fact.body.items() if key not in ("unlabelled", "resizedAt", "observed")
    }
    if "observed" in fact.body:
        basis, (meter, _, _, amount) = fact.body["observed"]
        said |= {meter: amount, "basis": basis}
    return said if fact.resource_id else {"tenant": fact.series, **said}
