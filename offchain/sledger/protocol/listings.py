"""What the Registry and the Ledger say, as the rules need it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sledger.protocol.records import Record

# What an operator can log about a machine, in the order of the Solidity enum.
STATUSES = ("in-service", "maintenance", "gpu-fault", "seal-broken", "module-replaced", "retired")


class MeterKey(NamedTuple):
    address: str
    from_hour: int


@dataclass(frozen=True)
class Machine:
    machine_id: str
    site: str
    gpus: int
    first_hour: int
    last_hour: int | None
    status: str
    model: str
    meter_keys: tuple[MeterKey, ...]

    def serves(self, site: str, hour_start: int) -> bool:
        ended = self.last_hour is not None and hour_start > self.last_hour
        return site == self.site and hour_start >= self.first_hour and not ended

    def meter_key_at(self, hour_start: int) -> str:
        return next(key.address for key in reversed(self.meter_keys) if key.from_hour <= hour_start)

    def meter_in(self, hour_start: int) -> str | None:
        """Its meter's key, if it serves in that hour."""
        return self.meter_key_at(hour_start) if self.serves(self.site, hour_start) else None


class Summary(NamedTuple):
    """What a custodian posts for an hour. `cid` is the digest inside the bundle's CID."""

    root: bytes
    cid: bytes
    record_count: int
    gpu_seconds: int
    energy_wh: int
    gross_usdc: int


class PostedHour(NamedTuple):
    summary: Summary
    posted_at: int
    key: str
    late: bool
    voided: bool


def summarise(records: Sequence[Record], root: bytes, cid: bytes) -> Summary:
    return Summary(
        root,
        cid,
        record_count=len(records),
        gpu_seconds=sum(record.gpu_seconds for record in records),
        energy_wh=sum(record.energy_wh for record in records),
        gross_usdc=sum(record.gross_usdc for record in records),
    )
