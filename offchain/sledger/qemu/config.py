"""The launcher's TOML file."""

import os
import stat
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from sledger.devices.pci import PciAddress
from sledger.errors import InputError
from sledger.protocol.quotes import Image
from sledger.protocol.units import MAX_GPUS
from sledger.system.config import RelativePath, Section, read_toml

# A board's functions, of which the first is the GPU.
Board = Annotated[
    tuple[PciAddress, ...],
    BeforeValidator(lambda board: [board] if isinstance(board, str) else board),
    Field(min_length=1, max_length=8),
]


class GuestImage(Section):
    kernel: RelativePath
    initrd: RelativePath
    append: str = ""
    disk: RelativePath | None = None
    disk_format: Literal["qcow2", "raw"] = "qcow2"
    check: str | None = None


class Internet(Section):
    operator_networks: tuple[IPv4Network, ...]
    dns: IPv4Address


class QemuConfig(Section):
    version: Literal[1]
    data: RelativePath
    gpus: tuple[Board, ...] = Field(default=(), max_length=MAX_GPUS)
    simulated_gpus: int = Field(default=0, ge=0, le=8, strict=True)
    accelerator: Literal["kvm", "tcg"] = "kvm"
    first_uid: int = Field(default=70_000, ge=1000, lt=2**31, strict=True)
    boot_seconds: int = Field(default=300, ge=1, le=480, strict=True)
    arguments: tuple[str, ...] = ()
    internet: Internet | None = None
    image: dict[Image, GuestImage] = Field(min_length=1)

    @model_validator(mode="after")
    def _has_gpus(self) -> Self:
        functions = [function for board in self.gpus for function in board]
        if bool(self.gpus) == bool(self.simulated_gpus):
            raise ValueError("give either gpus or simulated_gpus")
        if len(set(functions)) < len(functions):
            raise ValueError("gpus: it names a PCI address twice; keep one")
        return self


def read_config(path: Path) -> QemuConfig:
    """It says what root runs, so one who comes through sudo must not be able to change it."""
    config = read_toml(QemuConfig, path.absolute())
    for each in (path.resolve(), *path.resolve().parents) if "SUDO_UID" in os.environ else ():
        found = each.stat()
        is_shared = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not found.st_mode & stat.S_ISVTX
        if found.st_uid or is_shared:
            raise InputError(f"{each}: users other than root can change it. Run chown root and chmod go-w.")
    return config
