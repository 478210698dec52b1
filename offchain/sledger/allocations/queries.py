"""Which rows are wanted, as a person says it."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection

from sledger.allocations.exact import FOR_EVER, HOUR
from sledger.allocations.facts import BASES, profile_named
from sledger.allocations.periods import find_period, read_calendar
from sledger.allocations.readers.values import MAX_TEXT, parse_instant, parse_text
from sledger.allocations.rows import Selection
from sledger.errors import InputError

# With no zone of its own, it is in the ledger's.
When = datetime | str


@dataclass(frozen=True, kw_only=True)
class Query:
    """What is left out is not narrowed. `until` is the first hour that is not wanted."""

    period: str | None = None
    hour: When | None = None
    since: When | None = None
    until: When | None = None
    tenant: str | None = None
    resource_id: str | None = None
    meter: str | None = None
    profile: str | None = None
    basis: str | None = None

    def resolve(self, db: Connection) -> Selection:
        since = -FOR_EVER if self.since is None else _whole_hour(db, self.since, "from")
        until = FOR_EVER if self.until is None else _whole_hour(db, self.until, "until")
        if self.hour is not None:
            hour = _whole_hour(db, self.hour, "hour")
            since, until = max(since, hour), min(until, hour + HOUR)
        if self.period is not None:
            period = find_period(db, self.period)
            since, until = max(since, period.since), min(until, period.until)
        if since >= until:
            raise InputError("No hour lies in all of the times that were given. Leave one out.")
        tenant, resource_id, meter, profile, basis = (
            None if (text := getattr(self, name)) is None else checked_text(text, name)
            for name in ("tenant", "resource_id", "meter", "profile", "basis")
        )
        if basis and basis.lower() not in BASES:
            raise InputError(f"basis: write one of {', '.join(BASES)}.")
        return Selection(
            since,
            until,
            tenant,
            resource_id,
            meter and meter.lower(),
            profile and profile_named(profile),
            basis and basis.lower(),
        )


def instant(db: Connection, when: When, what: str) -> int:
    try:
        return parse_instant(str(when).strip(), read_calendar(db).zone)
    except ValueError as error:
        raise InputError(f"{what}: {error}.") from None


def checked_text(text: str, what: str, most: int = MAX_TEXT) -> str:
    try:
        return parse_text(text, most)
    except ValueError as error:
        raise InputError(f"{what}: {error}.") from None


def _whole_hour(db: Connection, when: When, what: str) -> int:
    if (time := instant(db, when, what)) % HOUR:
        raise InputError(
            f"{what}: rows are by whole UTC hours. Write it like 2026-09-27T14:00Z, or give a period."
        )
    return time
