"""Rows and their totals. Quantities and costs are added exactly, and rounded as they leave."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, func, select

from sledger.allocations import schema
from sledger.allocations.adjustments import read_parts
from sledger.allocations.facts import FOR_EVER, HOUR, format_time, hour_of, label_key, number, rounded
from sledger.allocations.periods import Calendar, read_calendar
from sledger.allocations.rates import Tariff, read_cards
from sledger.allocations.selection import Selection, levels_of
from sledger.errors import InputError
from sledger.system.tables import column_key

# In place of a rate and a cost. An empty cell would add up as nothing.
UNPRICED = "unpriced"
# A column with all of a row's labels, as JSON.
ALL_LABELS = "labels"

_WHEN = ("hour", "day", "period")
_WHO = ("tenant", "tenant_name", "resource_id", "resource_name", "machine")
# A quantity is never added across the other four, so a total always has them.
_FIGURE = ("meter", "profile", "quantity", "unit", "basis")
_PRICE = ("rate", "cost", "currency")
# A closed period's digest is of these, so they can never change.
COLUMNS = ("hour", "period", *_WHO, *_FIGURE)

_LABEL = re.compile(r"(?i)label:([\w./ -]{1,256})")
_MOST_COLUMNS = 32
_ROWS_AT_ONCE = 5000

Row = tuple[str | Decimal, ...]
# A basis, a shape, and the rates that apply to it. There are none unless the view is priced.
_Held = tuple[str, str, Tariff | None]


@dataclass(frozen=True)
class View:
    """A `net` view adds the adjustments in."""

    columns: tuple[str, ...] = COLUMNS
    priced: bool = False
    net: bool = False

    @classmethod
    def of(cls, group_by: Sequence[str] | None, *, priced: bool = False, net: bool = False) -> "View":
        if group_by is None:
            group_by = [name for name in COLUMNS if name != "quantity" and not (net and name == "hour")]
            chosen = (*group_by[:-4], *_FIGURE)
        else:
            chosen = tuple(dict.fromkeys((*map(_column_named, group_by[: _MOST_COLUMNS + 1]), *_FIGURE)))
        if len(group_by) > _MOST_COLUMNS:
            raise InputError(f"Rows can be grouped by at most {_MOST_COLUMNS} columns.")
        if net and "hour" in chosen:
            raise InputError(
                "An adjustment has no hour, so net totals can be by day or period, but not by hour."
            )
        return cls(chosen + _PRICE * priced, priced, net)


def _column_named(name: str) -> str:
    known = {column_key(each): each for each in (*_WHEN, *_WHO, *_FIGURE) if each != "quantity"}
    if label := _LABEL.fullmatch(name.strip()):
        return f"label:{label[1].strip()}"
    if column_key(name) not in known:
        raise InputError(
            f"Rows cannot be grouped by {name[:40]!r}. Choose from {', '.join(known.values())}, "
            "or name a label, like label:project."
        )
    return known[column_key(name)]


def read_rows(db: Connection, selection: Selection, view: View) -> Iterator[Row]:
    """Sorted by time, names, labels and then what is counted, with text compared by code point."""
    when = [name for name in _WHEN if name in view.columns]
    who = [name for name in (*_WHO, ALL_LABELS) if name in view.columns]
    labels = [name for name in view.columns if name.startswith("label:")]
    arranged = itemgetter(*map([*when, *who, *labels, *_FIGURE, *_PRICE].index, view.columns))
    named = [*who, ALL_LABELS] if labels else who
    calendar, card_of = read_calendar(db), read_cards(db) if view.priced else lambda _: None
    query, width = _pieces_query(selection, view, named), len(named) + 1

    @lru_cache(_ROWS_AT_ONCE)
    def chosen(stored: str) -> tuple[str, ...]:
        found = {label_key(name): value for name, value in json.loads(stored or "{}").items()}
        return tuple(found.get(label_key(name.removeprefix("label:")), "") for name in labels)

    # An adjustment is added in as one more piece, which holds its quantity for an hour.
    adjusted: dict[int, list[Any]] = defaultdict(list)
    for made, day, level, names in read_parts(db, selection) if view.net else ():
        if selection.holds(day):
            adjusted[day.since].append(
                (HOUR, *map(names.get, named), made.basis, json.dumps([level]), made.tenant)
            )

    def lengths_in(stretches: Iterable[tuple[int, int]]) -> dict[tuple[str, ...], dict[_Held, int]]:
        held: dict[tuple[str, ...], dict[_Held, int]] = defaultdict(dict)
        for since, until in stretches:
            card, day = card_of(calendar.at(since).name), calendar.day_at(since).name
            for row in chain(db.execute(query, {"first": since, "end": until}), adjusted.get(since, ())):
                own = held[(*row[1 : width - 1], *chosen(row[width - 1])) if labels else row[1:width]]
                what = row[width], row[width + 1], card.tariff(row[-1], day) if card else None
                own[what] = own.get(what, 0) + int(row[0])
        return held

    # Most spans fill most of their hours, and so give the same figures again and again.
    figures_of_one = lru_cache(_ROWS_AT_ONCE * 10)(lambda piece: _figures([piece], selection, view))
    # Rates and adjustments go by the day.
    step = "day" if (view.priced or view.net) and "hour" not in when else next(iter(when), "")
    stretches = _stretches(db, selection, _ender(calendar, step), adjusted)
    for time, alike in groupby(stretches, lambda stretch: _time_of(calendar, stretch[0], when)):
        for whose, own in sorted(lengths_in(alike).items(), key=itemgetter(0)):
            figures = (
                figures_of_one(*own.items()) if len(own) == 1 else _figures(own.items(), selection, view)
            )
            for figure in figures:
                yield arranged(time + whose + figure)


def _pieces_query(selection: Selection, view: View, named: Sequence[str]) -> Executable:
    """From the slot `first` up to `end`: a length, those names, a basis, a shape, and if priced a tenant."""
    spans, pieces = schema.spans.c, schema.pieces.c
    described: list[Any] = [
        *(spans["name" if name == "resource_name" else name] for name in named),
        spans.basis,
        spans.shape,
    ]
    # Under another name, since the tenant may be there already.
    described += [spans.tenant.label("payer")] if view.priced else []
    query = select(func.sum(pieces.length), *described).group_by(*described)
    if {"hour", "resource_id"} <= {*view.columns}:
        # There is next to nothing to add up, and SQL would still sort it all.
        query = select(pieces.length, *described)
    in_stretch = pieces.slot >= bindparam("first"), pieces.slot < bindparam("end")
    query = query.where(pieces.span_id == spans.id, *in_stretch, *selection.narrowing(spans))
    return query.execution_options(yield_per=_ROWS_AT_ONCE)


def _ender(calendar: Calendar, step: str) -> Callable[[int], int]:
    """Gives the end of the hour, day or period that a slot is in."""
    return {
        "hour": lambda slot: min(hour_of(slot) + HOUR, calendar.at(slot).until),
        "day": lambda slot: calendar.day_at(slot).until,
        "period": lambda slot: calendar.at(slot).until,
    }.get(step, lambda _: FOR_EVER)


def _stretches(
    db: Connection, selection: Selection, end_of: Callable[[int], int], adjusted: Iterable[int]
) -> Iterator[tuple[int, int]]:
    """Only those that have a piece or an adjustment."""
    slot, time = schema.pieces.c.slot, selection.since
    while True:
        starts = [
            start
            for start in (db.scalar(select(func.min(slot)).where(slot >= time)), *adjusted)
            if start is not None and start >= time
        ]
        if (since := min(starts, default=FOR_EVER)) >= selection.until:
            return
        time = min(end_of(since), selection.until)
        yield since, time


def _time_of(calendar: Calendar, slot: int, when: Sequence[str]) -> tuple[str, ...]:
    names = format_time(hour_of(slot)), calendar.day_at(slot).name, calendar.at(slot).name
    return tuple(name for column, name in zip(_WHEN, names, strict=True) if column in when)


def _figures(pieces: Iterable[tuple[_Held, int]], selection: Selection, view: View) -> list[Row]:
    """Of pieces, each with its length. Quantities at different rates stay apart."""
    # In whole numbers, by the amounts' denominators, since fractions are slow to add.
    sums: dict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
    for (basis, shape, tariff), length in pieces:
        for level in filter(selection.takes, levels_of(shape)):
            amount, what = number(level.amount), (*level[:3], basis)
            price = (_rate(tariff, *what) or UNPRICED, tariff.card.currency) if tariff else (UNPRICED, "")
            sums[*what, *price][amount.denominator] += amount.numerator * length
    figures: list[Row] = []
    for (meter, profile, unit, basis, rate, currency), parts in sorted(sums.items()):
        figure: Row = meter, profile, _total("1", *parts.items()), unit, basis
        if view.priced:
            price_columns = (
                (rate, rate) if rate == UNPRICED else (Decimal(rate), _total(rate, *parts.items()))
            )
            figure += (*price_columns, currency)
        figures.append(figure)
    return figures


@lru_cache(maxsize=16_384)
def _rate(tariff: Tariff, *what: str) -> str | None:
    return tariff.card.rate(tariff.tenant, tariff.day, *what)


@lru_cache(maxsize=16_384)
def _total(rate: str, *parts: tuple[int, int]) -> Decimal:
    return rounded(number(rate) * sum((Fraction(above, below * HOUR) for below, above in parts), Fraction()))


def read_records(db: Connection, selection: Selection, view: View) -> Iterator[dict[str, str | Decimal]]:
    return (dict(zip(view.columns, row, strict=True)) for row in read_rows(db, selection, view))
