"""Times, rates and addresses as people type them."""

import re
import warnings
from datetime import UTC, datetime
from decimal import Decimal

from dateutil import parser

from sledger.protocol.units import DAY, HOUR, MAX_GPUS, MAX_RATE, MINUTE, dollars, month_of

_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        MINUTE: "m min mins minute minutes",
        HOUR: "h hr hrs hour hours",
        DAY: "d day days",
        7 * DAY: "w wk week weeks",
    }.items()
    for spelling in spellings.split()
}


def parse_time(value: object) -> int:
    """Unix time. A time with no zone is UTC, and one that can be read in two ways is refused."""
    text = str(value).strip()
    if re.fullmatch(r"[0-9]{10}", text):
        return int(text)
    if not re.search(r"[0-9]{4}", text):
        raise ValueError(f"{text!r} has no four-digit year; write it like 2026-09-27T14:00Z")
    if re.search(r"(?i)(UTC|GMT) ?[+-] ?0*[1-9]", text):
        raise ValueError(f"programs disagree on the sign in {text!r}; write it like 2026-09-27T14:00+02:00")
    year_first = bool(re.match(r"[0-9]{4}", text))
    try:
        with warnings.catch_warnings(action="error"):
            # Two defaults expose a missing part, and two orders an ambiguous day and month.
            one, other = (
                parser.parse(
                    text.upper(), default=datetime(year, month, month, tzinfo=UTC), dayfirst=day_first
                )
                for year, month, day_first in ((2000, 1, False), (2004, 3, not year_first))
            )
        if one.year < 2000 or one.year > 2999 or one.microsecond:
            raise ValueError
    except (ValueError, OverflowError, parser.UnknownTimezoneWarning):
        raise ValueError(f"{text!r} is not a time; write it like 2026-09-27T14:00Z") from None
    if one != other:
        raise ValueError(f"{text!r} can be read as more than one date; write it like 2026-09-27T14:00Z")
    return int(one.timestamp())


def parse_hour(value: object) -> int:
    time = parse_time(value)
    if time % HOUR:
        raise ValueError(f"{str(value)!r} is not on a whole UTC hour; write it like 2026-09-27T14:00Z")
    return time


def parse_day(value: object) -> int:
    time = parse_time(value)
    if time % DAY:
        raise ValueError(f"{str(value)!r} is not the start of a UTC day; write it like 2026-09-27")
    return time


def parse_month(value: object) -> tuple[int, int]:
    """Its start and its end."""
    text = str(value).strip()
    try:
        one, other = (parser.parse(text, default=datetime(n, n % 7, 1, tzinfo=UTC)) for n in (2003, 2004))
    except (ValueError, OverflowError):
        one = other = datetime.fromtimestamp(0, UTC)
    if one != other or one.day != 1 or not 2000 <= one.year <= 2999:
        raise ValueError(f"{text!r} is not a month; write it like 2026-09")
    return month_of(int(one.timestamp()))


def parse_dollars(value: object) -> int:
    """To base units."""
    text = str(value).strip().removeprefix("$").strip()
    if re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+\.[0-9]+|[1-9][0-9]{0,2}(,[0-9]{3}){2,}", text):
        text = text.replace(",", "")
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):
        raise ValueError(f"the comma in {text!r} may mark decimals or thousands; use a point, or no comma")
    if not re.fullmatch(r"[0-9]{1,12}([.,][0-9]{1,6})?|[.,][0-9]{1,6}", text):
        raise ValueError(f"{text!r} is not dollars with at most six decimals; write it like 0.90")
    return int(Decimal(text.replace(",", ".")) * 10**6)


def parse_rate(value: object) -> int:
    """Dollars per GPU-hour, to base units."""
    rate = parse_dollars(value)
    if rate > MAX_RATE:
        raise ValueError(f"{value} is above the limit of {dollars(MAX_RATE)}; give dollars, not base units")
    return rate


def parse_percent(value: object) -> int:
    """To hundredths of a percent."""
    text = str(value).strip().removesuffix("%").strip().replace(",", ".")
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,2})?", text) or Decimal(text) > 100:
        raise ValueError(f"{value!r} is not a percentage with at most two decimals; write it like 12.5")
    return int(Decimal(text) * 100)


def parse_host_port(text: str, default_port: int) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text.strip())
    # A resolver reads a bare number as an address, and 0 as all of them.
    if not match or (match[2] or "").isdigit() or int(match[3] or 0) > 65535:
        raise ValueError(f"write it as HOST:PORT, like 127.0.0.1:{default_port} or [::1]:{default_port}")
    return match[1] or match[2], int(match[3] or default_port)


def parse_duration(value: object) -> int:
    """To seconds. A bare number is refused, since its unit would be a guess."""
    text = str(value).strip().lower()
    parts = re.findall(r"([0-9]{1,9}(?:\.[0-9]{1,3})?) *([a-z]+)", text)
    whole = re.sub(r"[ ,]", "", text) == "".join(map("".join, parts))
    seconds = sum(Decimal(number) * _UNITS.get(unit, 0) for number, unit in parts)
    if not (whole and seconds and seconds % 1 == 0 and all(unit in _UNITS for _, unit in parts)):
        raise ValueError(f"{value!r} is not a length of time; write it like 90s, 20m, 1h30m, 3d or 2w")
    return int(seconds)


def parse_positions(value: object) -> tuple[int, ...]:
    numbers = re.split(r"[,; ]+", str(value).strip())
    if not all(re.fullmatch("[0-9]{1,2}", number) and int(number) < MAX_GPUS for number in numbers):
        raise ValueError(f"{value!r} is not a list of GPUs; write their positions from zero, like 0,1")
    return tuple(sorted(set(map(int, numbers))))


def parse_gibibytes(value: object) -> int:
    """A GPU's memory, which its makers call GB."""
    if not (match := re.fullmatch(r"([0-9]{1,4}) *(?:g|gb|gib)?", str(value).strip().lower())):
        raise ValueError(f"{value!r} is not a GPU's memory in whole gigabytes; write it like 48GB")
    return int(match[1])
