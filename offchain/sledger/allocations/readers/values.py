"""One file's times, amounts and names. Each raises ValueError with the cure."""

import re
import unicodedata
from datetime import tzinfo
from fractions import Fraction
from functools import lru_cache

from sledger.allocations.facts import SECOND, from_datetime
from sledger.system.typed import UnclearError, parse_amount, parse_datetime

MAX_TEXT = 256

# How a spreadsheet counts the days of this century.
_DAY_NUMBERS = range(36_526, 73_051)
_YEAR_3000 = 32_503_680_000
_LIKE = "write it like 2026-09-27T14:00:00Z, or as Unix seconds"

# The same few amounts fill most files.
_amount = lru_cache(maxsize=4096)(parse_amount)


def parse_text(value: str, most: int = MAX_TEXT) -> str:
    text = unicodedata.normalize("NFC", value.strip())
    if not 0 < len(text) <= most:
        raise ValueError(f"write 1 to {most} characters" if text else "it is empty; fill it in")
    if not text.isprintable() and any(unicodedata.category(char) in ("Cc", "Cs") for char in text):
        raise ValueError("it has a line break or a control character; remove that")
    return text


def parse_instant(text: str, zone: tzinfo | None, day_first: bool | None = None) -> int:
    """Digits beyond the microsecond are dropped."""
    if unix := re.fullmatch(r"([0-9]{1,20})(?:[.,]([0-9]{1,9}))?", text):
        return _from_unix(int(unix[1]), unix[2] or "")
    try:
        instant = from_datetime(parse_datetime(text, zone, day_first))
    except UnclearError as error:
        raise ValueError(f"{error}, or give --dates dmy or mdy") from None
    if instant < 0:
        raise ValueError(f"{text[:40]!r} is before 1970; {_LIKE}")
    return instant


def _from_unix(seconds: int, decimals: str) -> int:
    if seconds >= _YEAR_3000:
        raise ValueError(f"{seconds} is too large for Unix seconds, and may be milliseconds; {_LIKE}")
    is_day_number = seconds in _DAY_NUMBERS and decimals.strip("0")
    if is_day_number or re.fullmatch(r"20[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])", str(seconds)):
        raise ValueError(f"{seconds} may be a date or a spreadsheet's day number, and not seconds; {_LIKE}")
    return seconds * SECOND + int(decimals[:6].ljust(6, "0"))


class Times:
    """Reads one file's times."""

    def __init__(self, zone: tzinfo | None, day_first: bool | None) -> None:
        self._zone, self._day_first = zone, day_first
        self._all_like_days, self._all_on_minutes = True, True

    def parse(self, text: str) -> int:
        instant = parse_instant(text, self._zone, self._day_first)
        self._all_like_days &= instant // SECOND in _DAY_NUMBERS
        self._all_on_minutes &= instant % (60 * SECOND) == 0
        return instant

    def require_clear(self) -> None:
        if self._all_like_days and not self._all_on_minutes:
            raise ValueError("its times look like a spreadsheet's day numbers; format those columns as dates")


class Amounts:
    """Reads one file's amounts. Its other amounts, or its separator, may show what 1.024 or 1,024 means."""

    def __init__(self, separator: str = ",") -> None:
        self._has_semicolons = separator == ";"
        # An example of each way of writing that was seen.
        self._marks: dict[str, str] = {}

    def parse(self, text: str) -> Fraction:
        amount, mark = _amount(text, comma_is_decimal=self._has_semicolons)
        self._marks.setdefault(mark, text)
        return amount

    def require_clear(self) -> None:
        marks = self._marks
        unclear_point = ".?" in marks and (
            marks.keys() & {",", ",?"} or (self._has_semicolons and "." not in marks)
        )
        if unclear_point or marks.keys() >= {",?", "."}:
            raise ValueError(
                f"the mark in {marks['.?' if unclear_point else ',?']!r} may be for decimals or thousands; "
                "save the file with commas between cells, decimal points, and no thousands separators"
            )
