"""CSV files as spreadsheets save them: with any separator, titles above the header, and empty rows."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from sledger.errors import InputError

_MOST_TITLE_ROWS = 20


class Table(NamedTuple):
    """Each row comes with its line. Cells are stripped, and a row may be shorter than the header."""

    separator: str
    header: list[str]
    rows: Iterator[tuple[int, list[str]]]


def column_key(name: str) -> str:
    """ "Machine ID", "machineId" and "machine_id" are one column."""
    return re.sub(r"[\W_]", "", name).lower()


def find_table(
    text: str, path: Path, is_header: Callable[[list[str]], bool], *, headless: bool = False
) -> Table | None:
    """If it is `headless`, the row that `is_header` accepts is also the first of the rows."""
    for separator in ",;\t|":
        for line, header in islice(_rows(text[: 2**20], path, separator, strict=False), _MOST_TITLE_ROWS):
            if is_header(header):
                return Table(separator, header, _under(header, line, headless, text, path, separator))
    return None


def _under(
    header: list[str], first: int, headless: bool, text: str, path: Path, separator: str
) -> Iterator[tuple[int, list[str]]]:
    keys, width = list(map(column_key, header)), len(header)
    for line, cells in _rows(text, path, separator, strict=True):
        # Files that were joined repeat their header.
        is_header = column_key(cells[0]) == keys[0] and list(map(column_key, cells)) == keys
        if line < first or (is_header and not headless):
            continue
        if any(cells[width:]):
            raise InputError(
                f"{path}: line {line}: it has more cells than the header. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        yield line, cells


def _rows(text: str, path: Path, separator: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    # Not through StringIO, which would hold the text again at four bytes a character.
    lines = (line[0] for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))
    reader: Any = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        if strict:
            raise InputError(
                f"{path}: line {reader.line_num}: it is not a CSV file ({error}). Look for an unclosed quote."
            ) from None
