"""From a file, or from objects in Python, to facts."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from sledger.allocations.facts import Fact
from sledger.allocations.history import MOST_PROBLEMS_SHOWN, refusal
from sledger.allocations.periods import parse_zone
from sledger.allocations.readers.columns import Columns, Layout
from sledger.allocations.readers.documents import documents_in
from sledger.allocations.readers.pods import is_kubernetes, read_pods
from sledger.allocations.readers.records import Row, read_event, read_interval, read_quantity
from sledger.allocations.readers.sacct import read_job
from sledger.allocations.readers.values import Amounts, Times
from sledger.errors import InputError
from sledger.system.files import MIB, decode_text, read_bytes
from sledger.system.tables import find_table
from sledger.system.typed import day_first_in

T = TypeVar("T")

_MAX_BYTES = 256 * MIB
_MOST_IGNORED_NAMED = 1000
_READERS = {"events": read_event, "intervals": read_interval, "quantities": read_quantity, "sacct": read_job}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How files are read. Each is the option of `sledger allocations import` with that name."""

    timezone: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    dates: Literal["dmy", "mdy"] | None = None
    tenant: str | None = None
    basis: str | None = None
    tenant_label: str | None = None
    encoding: str | None = None


class Reader:
    """Once its facts are read, it knows which columns it ignored and which pods a listing had."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._zone = reading, parse_zone(reading.timezone) if reading.timezone else None
        self._defaults = {name: value for name in ("tenant", "basis") if (value := getattr(reading, name))}
        self._columns = Columns(reading.columns, list(self._defaults))
        self.ignored: set[str] = set()
        self.read_as_windows: list[str] = []
        self.listed_pods: set[str] | None = None

    def of_file(self, path: Path) -> Iterator[Fact]:
        text = self._text_of(path)
        if not text or text.isspace():
            raise InputError(f"{path}: it is empty. Check the command that wrote it.")
        if re.match(r"\s*(\{|\[\s*[{\]])", text):
            return self._of_objects(documents_in(text, path), str(path), text)
        return self._of_table(text, path)

    def of_objects(self, objects: Iterable[Mapping[str, object]], source: str) -> Iterator[Fact]:
        return self._of_objects(enumerate(objects, 1), source, "")

    def _text_of(self, path: Path) -> str:
        try:
            text, encoding = decode_text(read_bytes(path, _MAX_BYTES), self._reading.encoding)
        except ValueError as error:
            raise InputError(f"{path}: {error}. Save it as UTF-8, or give its --encoding.") from None
        if encoding == "windows-1252" and not self._reading.encoding:
            self.read_as_windows.append(str(path))
        return text

    def _of_table(self, text: str, path: Path) -> Iterator[Fact]:
        table = find_table(text, path, self._columns.is_header)
        if table is None:
            raise InputError(
                f"{path}: no header row was found. Start with resource_id,tenant,start,end, or name your "
                "own columns, like --map start=scheduled. With no header, number each, like --map start=6."
            )
        try:
            layout = self._columns.layout(table.header)
        except ValueError as error:
            raise InputError(f"{path}: {error}.") from None
        is_sacct, row = layout.kind == "sacct", self._row(text, table.separator)
        self.ignored.update(() if is_sacct else layout.ignored)
        least = max(layout.positions.get(name, 0) for name in ("end", "alloc_tres"))

        def read(cells: list[str]) -> Iterable[Fact]:
            if len(cells) <= least:
                raise ValueError(f"it has {len(cells)} cells of {len(table.header)}; mend or remove it")
            return _read(row, layout, cells)

        # sacct quotes nothing, so a quote in a job's name is only a character. A spreadsheet may quote all.
        is_raw = is_sacct and table.separator == "|" and not text.startswith('"')
        rows = table.rows(headless=self._columns.is_headless, quoted=not is_raw)
        return _facts(str(path), rows, read, row.require_clear)

    def _of_objects(self, documents: Iterable[tuple[int, Any]], source: str, text: str) -> Iterator[Fact]:
        row, layout_of = self._row(text, ","), lru_cache(256)(partial(self._columns.layout, exact=False))
        unused = set(self._columns.sources)

        def read(document: Any) -> Iterable[Fact]:
            if not isinstance(document, Mapping):
                raise ValueError("it is not an object; write one {...} for each event")
            if is_kubernetes(document):
                row.require_reserved()
                facts = list(read_pods(document, self._reading.tenant_label))
                if "items" in document:
                    self.listed_pods = self.listed_pods or set()
                    self.listed_pods.update(fact.resource_id for fact in facts)
                return facts
            layout, values = layout_of(tuple(map(str, document))), list(document.values())
            if len(self.ignored) < _MOST_IGNORED_NAMED:
                self.ignored.update(layout.ignored)
            unused.difference_update(layout.positions)
            for name, position in layout.positions.items():
                if isinstance(values[position], dict | list | bool):
                    raise ValueError(f"{name}: write it as text or a number")
            return _read(row, layout, ["" if value is None else str(value).strip() for value in values])

        def at_the_end() -> None:
            row.require_clear()
            if unused:
                raise ValueError(
                    f"--map names {self._columns.sources[min(unused)]!r}, and nothing in it has that key"
                )

        return _facts(source, documents, read, at_the_end)

    def _row(self, text: str, separator: str) -> Row:
        day_first = self._reading.dates == "dmy" if self._reading.dates else day_first_in(text)
        return Row(
            Times(self._zone, day_first), Amounts(separator), self._columns.divisors, self._defaults, {}
        )


def _read(row: Row, layout: Layout, cells: list[str]) -> Iterable[Fact]:
    row.cells = {
        name: cells[position] for name, position in layout.positions.items() if position < len(cells)
    }
    if layout.kind in ("events", "sacct"):
        row.require_reserved()
    return _READERS[layout.kind](row)


def _facts(
    source: str,
    entries: Iterable[tuple[int, T]],
    read: Callable[[T], Iterable[Fact]],
    at_the_end: Callable[[], None],
) -> Iterator[Fact]:
    problems = []
    for line, entry in entries:
        try:
            for fact in read(entry):
                yield fact._replace(line=line)
        except ValueError as error:
            problems.append(f"{source}: line {line}: {error}.")
            if len(problems) == MOST_PROBLEMS_SHOWN:
                break
    if problems:
        raise refusal(problems)
    try:
        at_the_end()
    except ValueError as error:
        raise refusal([f"{source}: {error}."]) from None
