"""One row of events, intervals or quantities, from CSV or JSON. Each raises ValueError with the cure."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

from sledger.allocations.facts import (
    BASES,
    FOR_EVER,
    HOUR,
    RESERVED,
    UNITS,
    WHOLE,
    Fact,
    Kind,
    default_profile,
    number,
    profile_named,
    spell,
    unit_of,
)
from sledger.allocations.readers.columns import METER_COLUMNS
from sledger.allocations.readers.values import Amounts, Times, parse_text
from sledger.system.tables import column_key
from sledger.system.typed import require_unspoilt

T = TypeVar("T")

_MAX_LABEL = 64
_EVENTS = (Kind.CREATE, Kind.RESIZE, Kind.STOP, Kind.START, Kind.RENAME, Kind.DELETE, Kind.OFFBOARD)


@dataclass
class Row:
    """One file's way of reading, and the cells of the row at hand."""

    times: Times
    amounts: Amounts
    divisors: Mapping[str, Fraction]
    defaults: Mapping[str, str]
    cells: Mapping[str, str]

    def raw(self, column: str) -> str:
        return self.cells.get(column) or self.defaults.get(column, "")

    def read(self, column: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(self.raw(column))
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None

    def text(self, column: str) -> str:
        is_id = column in ("resource_id", "tenant")
        return self.read(column, lambda text: parse_text(require_unspoilt(text) if is_id else text))

    def label(self, column: str) -> str:
        return self.read(column, lambda text: parse_text(text, _MAX_LABEL))

    def texts(self, *columns: str) -> dict[str, Any]:
        """Those that are filled in."""
        return {column: self.text(column) for column in columns if self.cells.get(column)}

    def time(self, column: str) -> int:
        return self.read(column, self.times.parse)

    def amount(self, column: str) -> Fraction:
        amount = self.read(column, self.amounts.parse)
        return amount / self.divisors[column] if column in self.divisors else amount

    def choice(self, column: str, choices: tuple[str, ...]) -> str:
        if (word := self.raw(column).lower()) not in choices:
            raise ValueError(f"{column}: {word[:40]!r} is not one of {', '.join(choices)}")
        return word

    def require_reserved(self) -> None:
        if self.raw("basis").lower() not in ("", RESERVED):
            raise ValueError("basis: this can only be a reservation; give what was measured as intervals")

    def require_clear(self) -> None:
        """Of what shows only in the whole file."""
        self.times.require_clear()
        self.amounts.require_clear()

    def bounds(self, has_end: bool) -> tuple[int, int]:
        start, end = self.time("start"), self.time("end") if has_end else FOR_EVER
        if end < start:
            raise ValueError("end: it is before the start; mend one of them")
        return start, end


def read_event(row: Row) -> Iterator[Fact]:
    kind, time = row.choice("event", _EVENTS), row.time("time")
    if kind == Kind.OFFBOARD and row.raw("resource_id"):
        raise ValueError("resource_id: offboard is of a whole tenant; leave it empty, or write delete")
    if kind in (Kind.OFFBOARD, Kind.RENAME) and not row.raw("resource_id"):
        yield Fact(
            "", row.text("tenant"), time, kind, {"name": row.text("name")} if kind == Kind.RENAME else {}
        )
        return
    body = row.texts("tenant")
    if kind == Kind.CREATE:
        body = _names(row) | _held(row)
    elif kind == Kind.RESIZE:
        if not (change := _shape(row, lambda _: "") | row.texts("machine")):
            raise ValueError(f"a resize changes something; fill in one of {', '.join(METER_COLUMNS)}")
        body |= change
    elif kind == Kind.RENAME:
        body["name"] = row.text("name")
    elif kind == Kind.START:
        body |= row.texts("machine")
        if change := _shape(row, lambda _: ""):
            yield Fact(row.text("resource_id"), "", time, Kind.RESIZE, body | change)
    yield Fact(row.text("resource_id"), "", time, kind, body)


def read_interval(row: Row) -> Iterator[Fact]:
    basis = row.choice("basis", BASES) if row.raw("basis") else RESERVED
    resource_id, (start, end) = row.text("resource_id"), row.bounds(basis != RESERVED or bool(row.raw("end")))
    if basis == RESERVED:
        yield Fact(resource_id, "", start, Kind.INTERVAL, _names(row) | _held(row), end)
        return
    for meter, amounts in _shape(row, lambda _: WHOLE).items():
        for profile, amount in amounts.items() if meter == "gpu" else [("", amounts)]:
            yield _observation(row, start, end, basis, (meter, profile, unit_of(meter, profile), amount))


def read_quantity(row: Row) -> Iterator[Fact]:
    """The quantity is spread evenly over its time."""
    basis, (start, end) = row.choice("basis", BASES[1:]), row.bounds(has_end=True)
    if start == end:
        raise ValueError("end: it is the same as the start; give the time in which the quantity was used")
    meter = row.label("meter").lower()
    profile = profile_named(row.label("profile")) if row.raw("profile") else WHOLE if meter == "gpu" else ""
    unit = unit_of(meter, profile) if meter in UNITS else row.label("unit")
    if row.raw("unit") and column_key(row.raw("unit")).rstrip("s") != column_key(unit).rstrip("s"):
        raise ValueError(f"unit: {meter} is counted in {unit}; convert the quantity, or name another meter")
    yield _observation(
        row, start, end, basis, (meter, profile, unit, spell(row.amount("quantity") * HOUR / (end - start)))
    )


def without_zeros(shape: dict[str, Any]) -> dict[str, Any]:
    """So that 0 and an empty cell are one fact."""
    gpus = {profile: amount for profile, amount in shape.get("gpu", {}).items() if amount != "0"}
    return {meter: amount for meter, amount in (shape | {"gpu": gpus}).items() if amount and amount != "0"}


def _observation(row: Row, start: int, end: int, basis: str, level: tuple[str, str, str, str]) -> Fact:
    body = _names(row) | {"observed": [basis, level]}
    return Fact(row.text("resource_id"), "\t".join((basis, *level[:3])), start, Kind.INTERVAL, body, end)


def _names(row: Row) -> dict[str, Any]:
    return {"tenant": row.text("tenant"), **row.texts("name", "machine")}


def _held(row: Row) -> dict[str, Any]:
    shape = _shape(row, default_profile)
    # A profile with no GPUs yet is kept for the resize that adds some.
    return without_zeros(shape) | ({"gpu": shape["gpu"]} if shape.get("gpu", {}).keys() - {WHOLE} else {})


def _shape(row: Row, unnamed: Callable[[Fraction], str]) -> dict[str, Any]:
    """The amounts that are filled in. `unnamed` gives the profile of GPUs that have none."""
    shape: dict[str, Any] = {
        meter: spell(row.amount(column)) for column, meter in METER_COLUMNS.items() if row.cells.get(column)
    }
    profile = profile_named(row.label("gpu_profile")) if row.cells.get("gpu_profile") else None
    if "gpu" in shape:
        shape["gpu"] = {profile or unnamed(number(shape["gpu"])): shape["gpu"]}
    elif profile:
        raise ValueError("gpu: it is empty, and gpu_profile is not; write how many, or 0")
    return shape
