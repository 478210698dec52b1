"""One node's holders by UUID. Slurm's index is a place in a list of device files, not NVML's number."""

import re
from collections.abc import Sequence
from pathlib import Path

from sledger.devices.slurm.answers import ask_relay
from sledger.errors import UnreachableError
from sledger.system.files import read_bytes

DRIVER_GPUS = Path("/proc/driver/nvidia/gpus")

_CURE = "List the UUIDs in Slurm's order as holders.gpu_order."


def node_holders(url: str, node: str, holder_key: bytes, order: Sequence[str]) -> dict[str, bytes]:
    """`order` is the UUIDs themselves, or one word for `driver_order`."""
    answer = ask_relay(url, node, holder_key)
    # Read each time, since minor numbers can change when the driver restarts.
    uuids = driver_order(order[0]) if order[0] in ("minor", "pci") else order
    if answer.gpus != len(uuids) or not all(0 <= index < len(uuids) for index in answer.holders):
        raise UnreachableError(
            f"Slurm has {answer.gpus} GPUs on {node} and this meter knows the order of {len(uuids)}, "
            f"so the indexes cannot be mapped. {_CURE} MIG instances cannot be metered."
        )
    return {uuids[index]: holder for index, holder in answer.holders.items()}


def driver_order(order: str) -> list[str]:
    """This machine's lower-case UUIDs, by "minor" number or by "pci" address."""
    # The folders are named by PCI address.
    gpus = [_minor_and_uuid(path) for path in sorted(DRIVER_GPUS.glob("*/information"))]
    if not gpus:
        raise UnreachableError(f"{DRIVER_GPUS} lists no GPU, so Slurm's indexes cannot be mapped. {_CURE}")
    return [uuid for _, uuid in (sorted(gpus) if order == "minor" else gpus)]


def _minor_and_uuid(path: Path) -> tuple[int, str]:
    text = read_bytes(path).decode(errors="replace")
    minor = re.search(r"^Device Minor:\s+([0-9]+)\s*$", text, re.MULTILINE)
    uuid = re.search(r"^GPU UUID:\s+(GPU-[0-9a-fA-F-]+)\s*$", text, re.MULTILINE)
    if not minor or not uuid:
        raise UnreachableError(f"{path} lacks the GPU's minor number or its UUID. {_CURE}")
    return int(minor[1]), uuid[1].lower()
