"""Which stored samples are late, and how long more are waited for. The conditions are for SQL queries."""

from sqlalchemy import ColumnElement, exists

from sledger.custodian.schema import chains, supplemented
from sledger.protocol.units import DAY, HOUR

# A sample can be billed if its hour is no further than this before the next hour to post.
MAX_LATENESS = 90 * DAY
# How long an hour that its meter has not ended is waited for.
_PATIENCE = 7 * DAY

_SAME_MACHINE_HOUR = (supplemented.c.machine_id == chains.c.machine_id) & (
    supplemented.c.hour_start == chains.c.hour_start
)


def is_over(now: float) -> ColumnElement[bool]:
    """No more samples are expected for this chain."""
    return chains.c.ended | (chains.c.hour_start <= int(now) - HOUR - _PATIENCE)


def is_supplemented(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return exists().where(_SAME_MACHINE_HOUR, *conditions)


def is_late(next_hour: int) -> ColumnElement[bool]:
    """This chain of a posted hour may hold samples that nothing bills yet."""
    beyond_the_record = chains.c.billed.is_(None) | (chains.c.length > chains.c.billed)
    return (chains.c.hour_start < next_hour) & beyond_the_record & ~is_supplemented()


def has_chain() -> ColumnElement[bool]:
    """The samples of this supplemented machine-hour are not pruned yet."""
    return exists().where(_SAME_MACHINE_HOUR)
