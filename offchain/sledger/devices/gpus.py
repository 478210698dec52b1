"""What a GPU reader returns, and what one reading says about a board's health."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import StringConstraints

from sledger.protocol.samples import Health

Uuid = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]

_BEST_TO_WORST: tuple[Health | None, ...] = (None, "ok", "warning", "fault", "missing")
# Zero stands for no XID so far. The others are errors in a program that the GPU ran.
_HARMLESS_XIDS = {0, 13, 31, 43, 45, 68}
# The board, or its machine, needs a reset or a repair.
_FATAL_XIDS = {48, 62, 64, 74, 79, 95, 119, 120, 140}


@dataclass(frozen=True)
class GpuReading:
    """One physical board at one moment. None means that it was not seen, or was out of range."""

    uuid: str
    watts: float | None = None
    millijoules: int | None = None
    activity: int | None = None
    celsius: int | None = None
    ecc_errors: int | None = None
    # From the board's counters alone. `xid` is the last one that the driver raised, however long ago.
    health: Health | None = None
    xid: int | None = None


def health_of(reading: GpuReading) -> Health | None:
    """What this reading suggests, with no history to tell an old XID from a new one."""
    return worst(reading.health, xid_health(reading.xid))


def xid_health(xid: int | None) -> Health | None:
    if xid is None:
        return None
    if xid in _FATAL_XIDS:
        return "fault"
    # A fault stops the rent, so a code that is not known to be fatal only warns.
    return "ok" if xid in _HARMLESS_XIDS else "warning"


def counter_health(*, faults: Sequence[int | None], warnings: Sequence[int | None]) -> Health | None:
    """Health from counters that should be zero. If none could be read, it is unknown."""
    if any(faults):
        return "fault"
    if any(warnings):
        return "warning"
    return "ok" if 0 in (*faults, *warnings) else None


def worst(*healths: Health | None) -> Health | None:
    return max(healths, key=severity, default=None)


def severity(health: Health | None) -> int:
    return _BEST_TO_WORST.index(health)
