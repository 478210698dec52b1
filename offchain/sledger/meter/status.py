"""How a meter stands, read from its buffer without disturbing it."""

from typing import NamedTuple

from sledger.errors import InputError
from sledger.meter.buffer import OWED, reading
from sledger.meter.config import MeterConfig
from sledger.protocol.signing import Domain
from sledger.protocol.units import format_time


class Status(NamedTuple):
    """The backlog is what only waits for the link: refused and withheld hours are counted apart."""

    last_sample: int | None
    backlog_samples: int
    backlog_since: int | None
    buffered_hours: int
    refused_hours: int
    withheld_hours: int
    # Why the custodian refused the newest hour, if it did.
    refusal: str | None
    last_delivery: float | None
    custodian: str | None
    skew: float | None

    def fields(self) -> dict[str, object]:
        def time(value: float | None) -> str | None:
            return None if value is None else format_time(int(value))

        return {
            "lastSample": time(self.last_sample),
            "backlogSamples": self.backlog_samples,
            "backlogSince": time(self.backlog_since),
            "bufferedHours": self.buffered_hours,
            "refusedHours": self.refused_hours,
            "withheldHours": self.withheld_hours,
            "refusal": self.refusal,
            "lastDelivery": time(self.last_delivery),
            "custodian": self.custodian,
            "skewSeconds": None if self.skew is None else round(self.skew, 1),
        }


def read_status(config: MeterConfig, domain: Domain) -> Status:
    if not config.database.exists():
        raise InputError(
            f"{config.database}: it does not exist, so this meter has never run. "
            "Start it with `sledger meter run`, or check `data`."
        )
    with reading(config.database, domain, config.machine) as db:
        hours = db.execute(
            "SELECT max(hour_start + 60 * minute) FILTER (WHERE length > 0 AND NOT withheld),"
            " coalesce(sum(length - delivered) FILTER (WHERE waiting), 0),"
            " min(hour_start) FILTER (WHERE waiting),"
            " count(*),"
            " count(refusal) FILTER (WHERE NOT withheld),"
            " count(*) FILTER (WHERE withheld),"
            " (SELECT refusal FROM hours WHERE NOT withheld AND (refusal NOTNULL OR delivered > 0)"
            "  ORDER BY hour_start DESC LIMIT 1)"
            f" FROM (SELECT *, {OWED} AND refusal IS NULL AND NOT withheld AS waiting FROM hours)"
        ).fetchone()
        return Status(*hours, *db.execute("SELECT time, custodian, skew FROM last_receipt").fetchone())
