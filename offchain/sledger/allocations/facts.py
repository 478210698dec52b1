"""What the history is made of, whatever file it came from."""

import re
from enum import StrEnum
from fractions import Fraction
from typing import Any, NamedTuple

from sledger.allocations.exact import FOR_EVER

RESERVED = "reserved"
BASES = (RESERVED, "measured", "reported")
WHOLE, SHARE = "whole", "share"
UNITS = {
    "gpu": "GPU-hours",
    "vcpu": "vCPU-hours",
    "memory": "GiB-hours",
    "storage": "GiB-hours",
    "public_ip": "IP-hours",
}
KEPT_WHILE_STOPPED = ("storage", "public_ip")

_MIG_SLICE = re.compile(r"(?:[0-9]c\.)?[0-9]g\.[0-9]+gb(?:[+.-][a-z]+)*", re.IGNORECASE)
_PART_OF_A_CARD = re.compile(
    rf"{_MIG_SLICE.pattern}|shar[ed]|slice|vgpu|(?<![a-z])(mig|mps)(?![a-z])", re.IGNORECASE
)


class Kind(StrEnum):
    """What happens at one instant takes effect in this order."""

    OFFBOARD = "offboard"
    CREATE = "create"
    INTERVAL = "interval"
    # A pod as one listing saw it. If that was after a resize, its later shape stands in for the first.
    SCHEDULE = "schedule"
    RENAME = "rename"
    RESIZE = "resize"
    STOP = "stop"
    START = "start"
    DELETE = "delete"
    # A pod's end, and the time by which it should have ended. Of several, the earliest counts.
    TERMINATE = "terminate"
    DEADLINE = "deadline"


class Fact(NamedTuple):
    """A resource's reservation has no `series`, and each thing that is observed of it has its own.

    A tenant's fact has no `resource_id`, and the tenant as its `series`.
    """

    resource_id: str
    series: str
    time: int
    kind: str
    # `tenant`, `name` and `machine`; each meter's amount, with `gpu` by profile; or else `observed`.
    body: dict[str, Any]
    until: int = FOR_EVER
    line: int = 0
    import_id: int = 0


def profile_named(name: str) -> str:
    """A slice has one spelling, and a model keeps its own."""
    plain = name.lower().removeprefix("mig-").removeprefix("mig ")
    return plain if _MIG_SLICE.fullmatch(plain) or plain == WHOLE or plain.startswith(SHARE) else name


def default_profile(gpus: Fraction) -> str:
    return WHOLE if gpus.denominator == 1 else SHARE


def is_whole_card(profile: str) -> bool:
    return not _PART_OF_A_CARD.search(profile)


def unit_of(meter: str, profile: str) -> str:
    return "slice-hours" if meter == "gpu" and not is_whole_card(profile) else UNITS[meter]
