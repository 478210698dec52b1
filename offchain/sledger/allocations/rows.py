"""Rows, their totals and their bytes. Quantities are added exactly, and rounded as they leave."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import groupby, islice
from json.encoder import encode_basestring_ascii
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, func, select

from sledger.allocations import schema
from sledger.allocations.facts import FOR_EVER, HOUR, format_time, hour_of, number, rounded
from sledger.allocations.periods import read_calendar
from sledger.errors import InputError
from sledger.system.tables import column_key, safe_cell

_WHEN = ("hour", "period")
_WHO = ("tenant", "tenant_name", "resource_id", "resource_name", "machine")
# A quantity is never added across the other four, so a total always has them.
_FIGURE = ("meter", "profile", "quantity", "unit", "basis")
# A closed period's digest is of these, so they can never change.
COLUMNS = (*_WHEN, *_WHO, *_FIGURE)

MEDIA_TYPES = {"csv": "text/csv; charset=utf-8", "json": "application/json", "ndjson": "application/x-ndjson"}

_ROWS_AT_ONCE, _ROWS_IN_A_CHUNK = 5000, 1000

Row = tuple[str | Decimal, ...]


@dataclass(frozen=True)
class Selection:
    """Slots from `since` up to `until`. A field that is None selects all."""

    since: int = -FOR_EVER
    until: int = FOR_EVER
    tenant: str | None = None
    resource_id: str | None = None
    meter: str | None = None
    profile: str | None = None
    basis: str | None = None

    def conditions(self) -> list[ColumnElement[bool]]:
        spans, pieces = schema.spans.c, schema.pieces.c
        wanted = {"tenant": self.tenant, "resource_id": self.resource_id, "basis": self.basis}
        return [
            pieces.span_id == spans.id,
            pieces.slot.between(self.since, self.until - 1),
            *(spans[name] == value for name, value in wanted.items() if value is not None),
        ]

    def takes(self, level: "Level") -> bool:
        return self.meter in (None, level.meter) and self.profile in (None, level.profile)


class Level(NamedTuple):
    """How much of one thing a span holds."""

    meter: str
    profile: str
    unit: str
    amount: str


@lru_cache(maxsize=16_384)
def levels_of(shape: str) -> list[Level]:
    return [Level(*level) for level in json.loads(shape)]


def quantity_of(amount: str, length: int) -> Fraction:
    return number(amount) * length / HOUR


def columns_for(group_by: Sequence[str] | None) -> tuple[str, ...]:
    if group_by is None:
        return COLUMNS
    known = {column_key(name): name for name in COLUMNS if name != "quantity"}
    if wrong := [name for name in group_by if column_key(name) not in known]:
        raise InputError(
            f"Rows cannot be grouped by {wrong[0][:40]!r}. Choose from {', '.join(known.values())}."
        )
    chosen = dict.fromkeys((*(known[column_key(name)] for name in group_by), *_FIGURE))
    return tuple(chosen)


def read_rows(db: Connection, selection: Selection, columns: Sequence[str]) -> Iterator[Row]:
    """Sorted in the order of `COLUMNS`, with text compared by code point."""
    spans, pieces = schema.spans.c, schema.pieces.c
    when, who = [name for name in _WHEN if name in columns], [name for name in _WHO if name in columns]
    arranged = itemgetter(*map([*when, *who, *_FIGURE].index, columns))
    described = [
        *(spans["name" if name == "resource_name" else name] for name in who),
        spans.basis,
        spans.shape,
    ]
    calendar = read_calendar(db)
    # Most spans fill most of their hours, and so give the same figures again and again.
    figures_of_one = lru_cache(_ROWS_AT_ONCE * 10)(lambda piece: _figures([piece], selection))

    def batch(time: tuple[str, ...], found: Iterable[Any]) -> Iterator[Row]:
        held = defaultdict(list)
        for row in found:
            held[row[:-4]].append(row[-4:-1])
        for names, own in sorted(held.items()):
            for figure in figures_of_one(own[0]) if len(own) == 1 else _figures(own, selection):
                yield arranged(time + names + figure)

    if "hour" in when:
        query = (
            select(*described, pieces.length, pieces.slot)
            .where(*selection.conditions())
            .order_by(pieces.slot)
        )

        def time_of(slot: int) -> tuple[str, ...]:
            return (format_time(hour_of(slot)), calendar.at(slot).name)[: len(when)]

        found = db.execute(query.execution_options(yield_per=_ROWS_AT_ONCE))
        named = lru_cache(1)(time_of)
        for time, rows in groupby(found, lambda row: named(row[-1])):
            yield from batch(time, rows)
        return

    parts: list[tuple[tuple[str, ...], Selection]] = [((), selection)]
    if when:
        first, last = used_slots(db, selection)
        parts = [
            (
                (period.name,),
                replace(
                    selection,
                    since=max(period.since, selection.since),
                    until=min(period.until, selection.until),
                ),
            )
            for period in calendar.between(first, last + 1)
        ]
    for time, part in parts:
        query = (
            select(*described, func.sum(pieces.length), func.count())
            .where(*part.conditions())
            .group_by(*described)
        )
        yield from batch(time, db.execute(query.execution_options(yield_per=_ROWS_AT_ONCE)))


def used_slots(db: Connection, selection: Selection) -> tuple[int, int]:
    """The first and the last in its time that have rows. With none, the first is after the last."""
    slot = schema.pieces.c.slot
    within = slot.between(selection.since, selection.until - 1)
    first, last = (db.scalar(select(bound(slot)).where(within)) for bound in (func.min, func.max))
    return (1, -1) if first is None or last is None else (first, last)


def _figures(pieces: Iterable[tuple[str, str, int]], selection: Selection) -> list[Row]:
    """Of pieces that are each a basis, a shape and a length."""
    # In whole numbers, by the amounts' denominators, since fractions are slow to add.
    sums: dict[tuple[str, str, str, str], Counter[int]] = defaultdict(Counter)
    for basis, shape, length in pieces:
        for level in filter(selection.takes, levels_of(shape)):
            amount = number(level.amount)
            sums[level.meter, level.profile, level.unit, basis][amount.denominator] += amount.numerator * int(
                length
            )
    return [(*what[:2], _total(*parts.items()), *what[2:]) for what, parts in sorted(sums.items())]


@lru_cache(maxsize=16_384)
def _total(*parts: tuple[int, int]) -> Decimal:
    return rounded(sum((Fraction(above, below * HOUR) for below, above in parts), Fraction()))


def encode(form: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """The same rows always give the same bytes. A period's digest is taken of its NDJSON."""
    if form not in MEDIA_TYPES:
        raise InputError(f"The format is one of {', '.join(MEDIA_TYPES)}, not {form[:40]!r}.")
    remaining = iter(rows)
    chunks = iter(lambda: list(islice(remaining, _ROWS_IN_A_CHUNK)), [])
    return _csv(columns, chunks) if form == "csv" else _json(columns, chunks, as_list=form == "json")


def _csv(columns: Sequence[str], chunks: Iterable[list[Sequence[object]]]) -> Iterator[bytes]:
    yield (",".join(columns) + "\n").encode()
    for chunk in chunks:
        yield "".join([",".join(map(_csv_cell, row)) + "\n" for row in chunk]).encode()


@lru_cache(maxsize=65_536, typed=True)
def _csv_cell(value: object) -> str:
    """Text is always quoted, so that no other separator can make a formula of its middle."""
    return '"' + str(safe_cell(value)).replace('"', '""') + '"' if isinstance(value, str) else str(value)


def _json(
    columns: Sequence[str], chunks: Iterable[list[Sequence[object]]], *, as_list: bool
) -> Iterator[bytes]:
    template, before = "{" + ",".join(f'"{name}":%s' for name in columns) + "}", "[\n"
    for chunk in chunks:
        objects = [template % tuple(map(encode_basestring_ascii, map(str, row))) for row in chunk]
        yield (before + ",\n".join(objects) if as_list else "\n".join(objects) + "\n").encode()
        before = ",\n"
    if as_list:
        yield b"\n]\n" if before == ",\n" else b"[]\n"
