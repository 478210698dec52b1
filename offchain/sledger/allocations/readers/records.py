"""One row of events, intervals or quantities, from CSV or JSON. Each raises ValueError with the cure."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from typing import Any, TypeVar

from sledger.allocations.declared import default_unit
from sledger.allocations.facts import (
    BASES,
    FOR_EVER,
    HOUR,
    NETWORK,
    NETWORK_UNIT,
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
from sledger.allocations.readers.values import Amounts, Times, parse_text, parse_word
from sledger.system.tables import column_key
from sledger.system.typed import require_unspoilt

T = TypeVar("T")

_NOTHING = ("0", {WHOLE: "0"})
_EVENTS = (
    Kind.CREATE,
    Kind.RESIZE,
    Kind.STOP,
    Kind.START,
    Kind.RENAME,
    Kind.LABEL,
    Kind.DELETE,
    Kind.OFFBOARD,
)


@dataclass
class Row:
    """One file's way of reading, and the cells of the row at hand."""

    times: Times
    amounts: Amounts
    divisors: Mapping[str, Fraction]
    defaults: Mapping[str, str]
    warnings: set[str]
    cells: Mapping[str, str] = field(default_factory=dict)
    label_cells: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The same few amounts fill most files.
        self.spelled = lru_cache(4096)(self._spelled)

    def raw(self, column: str) -> str:
        return self.cells.get(column) or self.defaults.get(column, "")

    def read(self, column: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(self.cells.get(column) or self.defaults.get(column, ""))
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None

    def text(self, column: str) -> str:
        return self.read(column, _parse_id if column in ("resource_id", "tenant") else parse_text)

    def word(self, column: str) -> str:
        return self.read(column, parse_word)

    def labels(self) -> dict[str, str]:
        try:
            return {name: cell and _parse_id(cell) for name, cell in self.label_cells.items()}
        except ValueError as error:
            raise ValueError(f"a label: {error}") from None

    def texts(self, *columns: str) -> dict[str, Any]:
        """Those that are filled in."""
        return {column: self.text(column) for column in columns if self.cells.get(column)}

    def time(self, column: str) -> int:
        return self.read(column, self.times.parse)

    def amount(self, column: str) -> Fraction:
        amount = self.read(column, self.amounts.parse)
        return amount / self.divisors[column] if column in self.divisors else amount

    def _spelled(self, column: str, _cell: str) -> str:
        return (
            spell(self.amount(column)) if column in self.divisors else self.read(column, self.amounts.spelled)
        )

    def choice(self, column: str, choices: tuple[str, ...]) -> str:
        if (word := self.raw(column).lower()) not in choices:
            raise ValueError(f"{column}: {word[:40]!r} is not one of {', '.join(choices)}")
        return word

    def require_reserved(self) -> None:
        if self.raw("basis").lower() not in ("", RESERVED):
            raise ValueError(
                "basis: events, jobs and pods can only be reserved; give what was measured as intervals"
            )

    def require_clear(self) -> None:
        """Of what shows only in the whole file."""
        self.times.require_clear()
        self.amounts.require_clear()

    def bounds(self, has_end: bool) -> tuple[int, int]:
        start, end = (
            self.read("start", self.times.parse),
            self.read("end", self.times.parse) if has_end else FOR_EVER,
        )
        if end < start:
            raise ValueError("end: it is before the start; mend one of them")
        return start, end


@lru_cache(maxsize=4096)
def _parse_id(text: str) -> str:
    return parse_text(require_unspoilt(text))


def read_event(row: Row) -> Iterator[Fact]:
    kind, time = row.choice("event", _EVENTS), row.time("time")
    if labels := {name: "" if value == "-" else value for name, value in row.labels().items() if value}:
        whose = (row.text("resource_id"), "") if row.raw("resource_id") else ("", row.text("tenant"))
        yield Fact(*whose, time, Kind.LABEL, {"labels": labels})
    if kind == Kind.LABEL:
        if not labels:
            raise ValueError("a label event needs a label; add one, like label:project")
        return
    if kind == Kind.OFFBOARD and row.raw("resource_id"):
        raise ValueError(
            "resource_id: an offboard ends a whole tenant; leave it empty, or use the event delete"
        )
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
            raise ValueError(f"this resize changes nothing; fill in one of {', '.join(METER_COLUMNS)}")
        body |= change
    elif kind == Kind.RENAME:
        body["name"] = row.text("name")
    elif kind == Kind.START:
        body |= row.texts("machine")
        if change := _shape(row, lambda _: ""):
            yield Fact(row.text("resource_id"), "", time, Kind.RESIZE, body | change)
    yield Fact(row.text("resource_id"), "", time, kind, body)


def read_interval(row: Row) -> Iterable[Fact]:
    return _labelled(row, _intervals(row)) if row.label_cells else _intervals(row)


def _labelled(row: Row, facts: Iterable[Fact]) -> Iterator[Fact]:
    """Labels are facts of their own, so that a file can be imported again with more of them."""
    for fact in facts:
        yield fact
        if row.label_cells:
            yield Fact(fact.resource_id, fact.series, fact.time, Kind.LABEL, {"labels": row.labels()})


def _intervals(row: Row) -> list[Fact]:
    basis = row.choice("basis", BASES) if row.raw("basis") else RESERVED
    resource_id, (start, end) = row.text("resource_id"), row.bounds(basis != RESERVED or bool(row.raw("end")))
    if basis == RESERVED:
        return [Fact(resource_id, "", start, Kind.INTERVAL, _names(row) | _held(row), end)]
    return [
        _observation(row, start, end, basis, (meter, profile, unit_of(meter, profile), amount))
        for meter, amounts in _shape(row, lambda _: WHOLE).items()
        for profile, amount in (amounts.items() if meter == "gpu" else [("", amounts)])
    ]


def read_quantity(row: Row) -> Iterator[Fact]:
    """The quantity is spread evenly over its time."""
    meter, (start, end) = row.word("meter").lower(), row.bounds(has_end=True)
    basis = "reported" if meter == NETWORK and not row.raw("basis") else row.choice("basis", BASES[1:])
    if start == end:
        raise ValueError("end: it is the same as the start; give the time in which the quantity was used")
    profile = profile_named(row.word("profile")) if row.raw("profile") else WHOLE if meter == "gpu" else ""
    unit = row.read("unit", lambda text: unit_named(meter, profile, text))
    level = meter, profile, unit_of(meter, profile) if meter in UNITS else unit
    rate = spell(row.amount("quantity") * HOUR / (end - start))
    return _labelled(row, [_observation(row, start, end, basis, (*level, rate))])


def unit_named(meter: str, profile: str, text: str) -> str:
    """A built-in meter needs none."""
    if meter == NETWORK and text.lower() in ("", NETWORK_UNIT.lower()):
        return NETWORK_UNIT
    if meter not in UNITS:
        return parse_word(text)
    unit = default_unit(meter, profile)
    if text and column_key(text).rstrip("s") != column_key(unit).rstrip("s"):
        raise ValueError(f"{meter} is counted in {unit}; convert the figure, or name another meter")
    return unit


def without_zeros(shape: dict[str, Any]) -> dict[str, Any]:
    """So that 0 and an empty cell are one fact."""
    gpus = {profile: amount for profile, amount in shape.get("gpu", {}).items() if amount != "0"}
    return {meter: amount for meter, amount in (shape | {"gpu": gpus}).items() if amount and amount != "0"}


def _observation(row: Row, start: int, end: int, basis: str, level: tuple[str, str, str, str]) -> Fact:
    body = _names(row) | {"observed": [basis, level]}
    return Fact(row.text("resource_id"), "\t".join((basis, *level[:3])), start, Kind.INTERVAL, body, end)


def _names(row: Row) -> dict[str, Any]:
    names = {"tenant": row.text("tenant")}
    return names | row.texts("name", "machine") if "name" in row.cells or "machine" in row.cells else names


def _held(row: Row) -> dict[str, Any]:
    # A profile with no GPUs yet is kept for the resize that adds some.
    return {meter: amount for meter, amount in _shape(row, default_profile).items() if amount not in _NOTHING}


def _shape(row: Row, unnamed: Callable[[Fraction], str]) -> dict[str, Any]:
    """The amounts that are filled in. `unnamed` gives the profile of GPUs that have none."""
    shape: dict[str, Any] = {
        meter: row.spelled(column, cell)
        for column, meter in METER_COLUMNS.items()
        if (cell := row.cells.get(column))
    }
    profile = profile_named(row.word("gpu_profile")) if row.cells.get("gpu_profile") else None
    if "gpu" in shape:
        shape["gpu"] = {profile or unnamed(number(shape["gpu"])): shape["gpu"]}
    elif profile:
        raise ValueError("gpu: it is empty, and gpu_profile is not; write how many, or 0")
    return shape
