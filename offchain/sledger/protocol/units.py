"""Limits, and how hours and money are spelled."""

from datetime import UTC, datetime
from decimal import Decimal

MINUTE = 60
HOUR = 3600
DAY = 24 * HOUR
SAMPLES_PER_HOUR = 60

MAX_GPUS = 64
MAX_RATE = 10**10
MAX_WATTS = 100_000

_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


def hour_of(time: float) -> int:
    return int(time // HOUR) * HOUR


def format_time(time: int) -> str:
    return datetime.fromtimestamp(time, UTC).strftime(_TIME_FORMAT)


def hour_name(hour_start: int) -> str:
    """As in a bundle's path: 2026-09-27T14."""
    return format_time(hour_start)[:13]


def dollars(base_units: int) -> Decimal:
    """Exact, with two decimals or as many more as it needs."""
    whole, fraction = divmod(base_units, 10**6)
    return Decimal(f"{whole}.{f'{fraction:06}'.rstrip('0'):0<2}")
