"""What comes of auditing one bundle."""

from enum import StrEnum
from struct import Struct
from typing import NamedTuple

from sledger.audit.report import Outcome
from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.protocol.listings import PostedHour
from sledger.protocol.records import LeaseLine, Record, Supplement
from sledger.protocol.units import format_time

_LINE = Struct(">32sIQ")


class Level(StrEnum):
    """From the worst. Only the first two change the outcome."""

    FAILED = "failed"
    UNKNOWN = "unknown"
    WARNING = "warning"
    FLAG = "flag"


class Standing(StrEnum):
    """Of a record that passed its own checks."""

    GOOD = "good"
    VOID = "void"
    # It does not follow from the record before it, or for a supplement, that could not be checked.
    DISPUTED = "disputed"


class Finding(NamedTuple):
    """`batch` is zero for an hour, and `hour_start` for a whole batch. A bundle's has no `machine_id`."""

    batch: int
    hour_start: int
    machine_id: str
    level: str
    cause: str
    detail: str

    @classmethod
    def of_bundle(cls, bundle: Bundle, level: Level, cause: str, detail: str) -> "Finding":
        return cls(*place(bundle), "", level, cause, detail)

    def fields(self) -> dict[str, object]:
        return {
            "level": self.level,
            "hourStart": format_time(self.hour_start) if self.hour_start else None,
            "machineId": self.machine_id or None,
            "batch": self.batch if self.batch > 0 else None,
            "cause": self.cause,
            "detail": self.detail,
        }


class Entry(NamedTuple):
    """A record or a supplement that passed its own checks. The last four are None after a quick audit."""

    machine_id: str
    hour_start: int
    batch: int
    site: str
    samples: int
    gpu_seconds: int
    energy_wh: int
    rate: int
    gross: int
    tenant_ref: bytes
    prev_hash: bytes
    hash: bytes
    standing: str
    packed_lines: bytes | None
    ended: bool | None
    # Where a record and its supplement meet: the head with its count, and the last or first minute.
    edge_head: bytes | None
    edge_minute: int | None

    def record(self) -> Record:
        return (Supplement if self.batch else Record)(
            1, self.machine_id, self.site, self.hour_start, *self[4:11]
        )

    def lines(self) -> list[LeaseLine]:
        return [LeaseLine(*line) for line in _LINE.iter_unpack(self.packed_lines or b"")]


class Audited(NamedTuple):
    """`outcome` is that of the bundle by itself, whatever its links to others."""

    bundle: Bundle
    posted: PostedHour
    outcome: Outcome
    entries: list[Entry]
    findings: list[Finding]


def pack_lines(lines: tuple[LeaseLine, ...]) -> bytes:
    return b"".join(
        [_LINE.pack(line.tenant_ref, line.gpu_seconds, line.rate_usdc_per_gpu_hour) for line in lines]
    )


def place(bundle: Bundle) -> tuple[int, int]:
    """Its batch and its hour, of which one is zero."""
    return (0, bundle.start) if isinstance(bundle, Hour) else (bundle.number, 0)


def bundle_at(site: str, batch: int, hour_start: int) -> Bundle:
    return Batch(site, batch) if batch else Hour(site, hour_start)
