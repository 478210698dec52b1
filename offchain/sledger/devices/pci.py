"""Which passed-through GPUs are on the PCI bus. This has not been run on hardware."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

DEVICES = Path("/sys/bus/pci/devices")

PciAddress = Annotated[
    str, StringConstraints(to_lower=True, pattern=r"^[0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]$")
]

# Display controllers and accelerators. A board's audio function and an NVSwitch have other classes.
_GPU_CLASSES = ("0x03", "0x12")


def read_bus() -> set[str]:
    """The addresses of the GPUs that are bound to vfio, and answer."""
    found = set()
    for device in DEVICES.glob("*"):
        with suppress(OSError):
            is_gpu = (device / "class").read_text().startswith(_GPU_CLASSES)
            if is_gpu and "vfio" in (device / "driver").readlink().name:
                # A GPU that has fallen off keeps its folder, and its registers read as all ones.
                with (device / "config").open("rb", buffering=0) as config:
                    if config.read(2).strip(b"\xff"):
                        found.add(device.name)
    return found


def on_bus(hidden: Collection[str], addresses: Mapping[str, str], bus: Collection[str]) -> set[str]:
    """Those of the `hidden` UUIDs that are surely there.

    The bus shows no UUID, so GPUs without an address are there only if just as many other GPUs answer.
    """
    named = {uuid for uuid in hidden if addresses.get(uuid) in bus}
    others = {uuid for uuid in hidden if uuid not in addresses}
    return named | others if len(others) == len({*bus} - {*addresses.values()}) else named
