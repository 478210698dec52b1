"""Times, amounts and names as files spell them. Each raises ValueError with the cure."""

import re
import unicodedata
import warnings
from datetime import datetime, tzinfo
from fractions import Fraction
from functools import lru_cache

from dateutil import parser

from sledger.allocations.facts import SECOND, from_datetime

MAX_TEXT = 256

MAX_AMOUNT = 10**18
# How a spreadsheet counts the days of this century.
_DAY_NUMBERS = range(36_526, 73_051)
_YEAR_3000 = 32_503_680_000
_DAY_AND_MONTH = re.compile(r'(?<![^,;\t|"\n]) ?([0-9]{1,2})([./-])([0-9]{1,2})\2[0-9]{4}(?![0-9])')
_PLAIN_NUMBER = re.compile(r"\+?([0-9]{1,20}(\.[0-9]{0,40})?|\.[0-9]{1,40})([eE][+-]?[0-9]{1,2})?")
_LIKE = "write it like 2026-09-27T14:00:00Z, or as Unix seconds"


def parse_text(value: str, most: int = MAX_TEXT) -> str:
    text = unicodedata.normalize("NFC", value.strip())
    if not 0 < len(text) <= most:
        raise ValueError(f"write 1 to {most} characters" if text else "it is empty; fill it in")
    if not text.isprintable() and any(unicodedata.category(char) in ("Cc", "Cs") for char in text):
        raise ValueError("it has a line break or a control character; remove that")
    return text


def parse_id(value: str) -> str:
    if re.fullmatch(r"[0-9][.,][0-9]+E\+[0-9]+", value):
        raise ValueError(f"a spreadsheet rounded it to {value}; format the column as text, and fill it again")
    return parse_text(value)


def day_first_in(text: str) -> bool | None:
    """Whether a file's dates put the day first, if they show it."""
    shown = set()
    for first, mark, second in (match.groups() for match in _DAY_AND_MONTH.finditer(text)):
        if int(second) > 12 or int(first) > 12 or mark == ".":
            shown.add(int(second) <= 12)
    return shown.pop() if len(shown) == 1 else None


def parse_instant(text: str, zone: tzinfo | None, day_first: bool | None = None) -> int:
    """Digits beyond the microsecond are dropped."""
    if unix := re.fullmatch(r"([0-9]{1,20})(?:[.,]([0-9]{1,9}))?", text):
        return _from_unix(int(unix[1]), unix[2] or "")
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        time = _spelled_otherwise(text, day_first)
    if not 1969 <= time.year < 3000:
        raise ValueError(f"{text[:40]!r} is not from 1970 to 2999; {_LIKE}")
    instant = from_datetime(time if time.tzinfo else _in_zone(time, text, zone))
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


def _spelled_otherwise(text: str, day_first: bool | None) -> datetime:
    if not text:
        raise ValueError(f"it is empty; {_LIKE}")
    if re.fullmatch(r"[0-9.,]+[eE]\+?[0-9]+", text):
        raise ValueError(
            f"a spreadsheet rounded it to {text[:40]}; format the column as text, and fill it again"
        )
    if len(text) > 60 or not re.search(r"[0-9]{4}", text) or re.search(r"(?i)(UTC|GMT) ?[+-] ?0*[1-9]", text):
        raise ValueError(f"{text[:40]!r} is not a time with a four-digit year and a clear zone; {_LIKE}")
    if day_first is not None and day_first_in(text.replace(".", "/")) == (not day_first):
        raise ValueError(f"{text!r} does not have the {'day' if day_first else 'month'} first; check --dates")
    orders = [False] if re.match("[0-9]{4}", text) else [False, True] if day_first is None else [day_first]
    try:
        with warnings.catch_warnings(action="error"):
            # Two defaults expose a part that is missing.
            readings = {
                parser.parse(
                    text.upper(),
                    default=datetime.fromisoformat(default),
                    dayfirst=order,
                    tzinfos=_only_offsets,
                )
                for default in ("2000-01-01", "2004-03-03")
                for order in orders
            }
    except (ValueError, ArithmeticError):
        raise ValueError(f"{text!r} is not a time; {_LIKE}") from None
    if len(readings) > 1:
        raise ValueError(f"{text!r} can be read as more than one date; give --dates dmy or mdy, or {_LIKE}")
    return readings.pop()


def _only_offsets(name: str | None, offset: int | None) -> int | None:
    """A name such as CST or IST stands for several zones."""
    if offset is None and name:
        raise ValueError
    return offset


def _in_zone(time: datetime, text: str, zone: tzinfo | None) -> datetime:
    if zone is None:
        raise ValueError(f"{text!r} has no time zone; give --timezone, like Europe/Berlin or UTC")
    early, late = (time.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    if early.utcoffset() != late.utcoffset():
        what = "came twice" if from_datetime(early) < from_datetime(late) else "was skipped"
        raise ValueError(
            f"{text!r} {what} in {zone}, as the clocks changed; "
            f"add its offset, like {early:%z}, or use Unix seconds"
        )
    return early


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
        amount, mark = _amount(text, self._has_semicolons)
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


@lru_cache(maxsize=4096)
def _amount(text: str, comma_is_decimal: bool) -> tuple[Fraction, str]:
    """With its decimal mark, and a question mark after one that could be for thousands."""
    plain, mark = re.sub(r"(?<=[0-9])[\s'\u2019](?=[0-9]{3}(?![0-9]))", "", text), ""
    if re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+\.[0-9]+|[1-9][0-9]{0,2}(,[0-9]{3}){2,}", plain):
        plain = plain.replace(",", "")
    elif re.fullmatch(r"[1-9][0-9]{0,2}(\.[0-9]{3})+,[0-9]+|[1-9][0-9]{0,2}(\.[0-9]{3}){2,}", plain):
        plain, mark = plain.replace(".", "").replace(",", "."), ","
    elif re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", plain) and not comma_is_decimal:
        raise ValueError(f"the comma in {text!r} may mark decimals or thousands; use a point, or no comma")
    elif decimal := re.search("[.,]", plain):
        mark = decimal[0] + "?" * bool(re.fullmatch(r"[1-9][0-9]{0,2}[.,][0-9]{3}", plain))
        plain = plain.replace(",", ".")
    if not _PLAIN_NUMBER.fullmatch(plain) or Fraction(plain) > MAX_AMOUNT:
        raise ValueError(
            f"{text[:40]!r} is not a number from 0 to 10^18; write it like 4 or 0.5, with no unit"
        )
    return Fraction(plain), mark
