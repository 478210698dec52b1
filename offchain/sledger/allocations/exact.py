"""Exact numbers, and the one rounding. Times are microseconds since 1970."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

SECOND = 10**6
HOUR = 3600 * SECOND
# Later than any time, and a whole hour.
FOR_EVER = 10**8 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def rounded(value: Fraction) -> Decimal:
    """To six decimals, half to even."""
    return Decimal(f"{round(value * 10**6)}e-6")


def spell(value: Fraction) -> str:
    """As a decimal if it has one, and else as a fraction."""
    if value.denominator == 1:
        return str(value.numerator)
    places = value.denominator.bit_length()
    digits, rest = divmod(value.numerator * 10**places, value.denominator)
    return str(value) if rest else f"{Decimal(f'{digits}e-{places}'):f}".rstrip("0").rstrip(".")


@lru_cache(maxsize=4096)
def number(spelled: str) -> Fraction:
    return Fraction(spelled)


def from_datetime(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND


def to_datetime(time: int) -> datetime:
    return _EPOCH + time * _MICROSECOND


def format_time(time: int) -> str:
    return to_datetime(time).isoformat().replace("+00:00", "Z")


def hour_of(time: int) -> int:
    return time - time % HOUR


def hour_after(time: int) -> int:
    """The first whole hour that is not before it."""
    return time + -time % HOUR
