"""The CSV file of machines to enrol, as a spreadsheet saves it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

from sledger.errors import InputError
from sledger.governance.owners import whole_machine
from sledger.protocol.fields import parse_address, parse_id
from sledger.protocol.units import MAX_GPUS
from sledger.system.files import MIB, read_text
from sledger.system.tables import column_key, find_table
from sledger.system.typed import parse_fixed, parse_hour, parse_parts_per_million, require_unspoilt

T = TypeVar("T")

_MAX_BYTES = 64 * MIB
_MAX_TEXT = 64
_MAX_SERIALS = 80
_MOST_PROBLEMS_SHOWN = 10

_REQUIRED = ("machine_id", "gpus", "model", "meter_key", "serials")
_COLUMNS = (*_REQUIRED, "first_hour", "site", "owners", "shares")
_KNOWN = {column_key(column): column for column in _COLUMNS} | {"owner": "owners", "share": "shares"}
# A column such as "Owner 2" or "share_%" is meant for these, and dropping it would pay someone else.
_OF_OWNERS = re.compile("(owner|share)s?([0-9]+|address|wallet|percent|pct)")


class Enrolment(NamedTuple):
    machine_id: str
    gpus: int
    # Zero asks for the next hour.
    first_hour: int
    meter_key: str
    model: str
    serials: tuple[str, ...]


def read_machines_file(
    path: Path, site: str, *, needs_keys: bool = True
) -> tuple[list[Enrolment], dict[str, dict[str, int]]]:
    """Every row and the owners of those that have any, or an error that names the first wrong lines.

    Columns that are not known are ignored. Unless it `needs_keys`, a meter key may be empty.
    """
    enrolments, owners, problems = [], {}, []
    first_seen: dict[tuple[str, str], int] = {}
    for line, cells in _rows(path, needs_keys):
        try:
            enrolment = _enrolment(cells, site, needs_keys)
            for column, value in (("machine_id", enrolment.machine_id), ("meter_key", enrolment.meter_key)):
                if value and (earlier := first_seen.setdefault((column, value.lower()), line)) != line:
                    raise ValueError(f"{column}: line {earlier} has the same; each machine needs its own")
            if shares := _owners(cells):
                owners[enrolment.machine_id] = shares
            enrolments.append(enrolment)
        except ValueError as error:
            problems.append(f"{path}: line {line}: {error}")
            if len(problems) == _MOST_PROBLEMS_SHOWN:
                break
    if problems:
        raise InputError("\n".join([*problems, "Nothing was enrolled."]))
    if not enrolments:
        raise InputError(f"{path}: it has a header and no machines. Add a row for each.")
    return enrolments, owners


def _rows(path: Path, needs_keys: bool) -> Iterator[tuple[int, dict[str, str]]]:
    required = [column for column in _REQUIRED if needs_keys or column != "meter_key"]
    table = find_table(read_text(path, _MAX_BYTES), path, lambda row: "machine_id" in _columns(row))
    if table is None:
        raise InputError(f"{path}: no header row names machine_id. Start with: {','.join(required)}")
    header = _columns(table.header)
    absent = [column for column in _COLUMNS if column not in header]
    for cell, column in zip(table.header, header, strict=True):
        if _OF_OWNERS.fullmatch(column_key(cell)):
            raise InputError(
                f"{path}: the header has {cell!r}. Put all of a machine's owners in one column named owners, "
                "and their percentages in one named shares."
            )
        if cell and not column and (meant := get_close_matches(cell.lower(), absent, 1, cutoff=0.85)):
            raise InputError(f"{path}: the header has {cell!r}. Spell it {meant[0]}, or rename it clearly.")
    if missing := [column for column in required if column not in header]:
        raise InputError(f"{path}: the header has no column {', '.join(missing)}. Add it.")
    if repeated := [column for column in _COLUMNS if header.count(column) > 1]:
        raise InputError(f"{path}: the header has {repeated[0]} twice. Keep one.")
    return ((line, dict(zip(header, cells, strict=False))) for line, cells in table.rows())


def _columns(row: Sequence[str]) -> list[str]:
    """A column that is not known has no name."""
    return [_KNOWN.get(column_key(cell), "") for cell in row]


def _enrolment(cells: Mapping[str, str], site: str, needs_keys: bool) -> Enrolment:
    def cell(column: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(cells.get(column, ""))
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None

    if cells.get("site", "").lower() not in ("", site.lower()):
        raise ValueError(f"site: it is {cells['site'][:40]!r}, not {site}; use one file for each site")
    return Enrolment(
        cell("machine_id", parse_id),
        cell("gpus", _gpu_count),
        cell("first_hour", lambda text: parse_hour(text) if text else 0),
        cell("meter_key", lambda text: _meter_key(text) if text or needs_keys else ""),
        cell("model", _short_text),
        cell("serials", _serials),
    )


def _owners(cells: Mapping[str, str]) -> dict[str, int]:
    names = [each for each in re.split(r"[\s,;|]+", cells.get("owners", "")) if each]
    # A comma is a decimal mark in "62,5 37,5", and a separator in "60,40".
    text = cells.get("shares", "").replace("%", " ").strip()
    percentages = re.split(r"\s*[;|/]\s*|\s*,\s+|\s+", text) if text else []
    percentages = text.split(",") if len(percentages) == 1 < len(names) else percentages
    try:
        addresses = list(map(parse_address, names))
    except ValueError as error:
        raise ValueError(f"owners: give each owner's address, with spaces between them: {error}") from None
    try:
        if len(percentages) != len(names) and (percentages or len(names) > 1):
            raise ValueError(f"give one percentage for each of the {len(names)} owners, like 60 40")
        shares = list(zip_longest(addresses, map(parse_parts_per_million, percentages)))
        return whole_machine(shares) if names else {}
    except ValueError as error:
        raise ValueError(f"shares: {error}") from None


def _gpu_count(text: str) -> int:
    return parse_fixed(text, 0, range(1, MAX_GPUS + 1), f"a whole number from 1 to {MAX_GPUS}")


def _meter_key(text: str) -> str:
    address = parse_address(text)
    if not int(address, 16):
        raise ValueError("it is zero; give the address that `sledger keygen meter` printed")
    return address


def _short_text(text: str) -> str:
    text = require_unspoilt(" ".join(text.split()))
    if not text or len(text) > _MAX_TEXT or not text.isprintable():
        raise ValueError(f"write 1 to {_MAX_TEXT} printable characters")
    return text


def parse_serial(text: str) -> str:
    if len(serials := _serials(text)) > 1:
        raise ValueError("give one serial number, with no space in it")
    return serials[0]


def _serials(text: str) -> tuple[str, ...]:
    serials = tuple(map(_short_text, filter(None, re.split(r"[\s,;|]+", require_unspoilt(text)))))
    if not 1 <= len(serials) <= _MAX_SERIALS:
        raise ValueError(f"give 1 to {_MAX_SERIALS} serial numbers, with spaces between them")
    return serials
