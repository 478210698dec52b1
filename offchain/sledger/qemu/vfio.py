"""GPUs that the host has set aside for guests. This has not been run on hardware."""

from collections.abc import Sequence
from pathlib import Path

DEVICES = Path("/sys/bus/pci/devices")

_BRIDGE_CLASS = "0x0604"


def obstacle(board: Sequence[str]) -> str | None:
    """Why the board cannot be given to one guest alone, and be clean for the next."""
    for function in board:
        device = DEVICES / function
        if not device.exists():
            return f"{function} is not on the PCI bus. Check the address with `lspci -D`."
        if (device / "driver").resolve().name != "vfio-pci":
            return f"{function} is not bound to vfio-pci. Run `driverctl set-override {function} vfio-pci`."
        for member in (device / "iommu_group" / "devices").glob("*"):
            if member.name not in board and not _read(member, "class").startswith(_BRIDGE_CLASS):
                return (
                    f"{function} shares its IOMMU group with {member.name}. "
                    "If both are on one board, list them together in `gpus`. Otherwise turn on ACS."
                )
    if not (DEVICES / board[0] / "iommu_group").exists():
        return f"{board[0]} is in no IOMMU group. Turn the IOMMU on, in the firmware and the kernel."
    if not (DEVICES / board[0] / "reset").exists():
        return (
            f"{board[0]} cannot be reset, so a renter could read the last one's data. Remove it from `gpus`."
        )
    return None


def identity(function: str) -> str:
    """Vendor and device, as the guest will see them."""
    return f"{_read(DEVICES / function, 'vendor')}:{_read(DEVICES / function, 'device')}"


def group_file(function: str) -> Path:
    return Path("/dev/vfio", (DEVICES / function / "iommu_group").resolve().name)


def _read(device: Path, attribute: str) -> str:
    return (device / attribute).read_text().strip()
