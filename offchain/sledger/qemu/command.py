"""The command line of a guest's QEMU."""

from collections.abc import Iterator
from pathlib import Path

from sledger.qemu import network
from sledger.qemu.config import QemuConfig
from sledger.wire.launcher import Specification

DISK = "disk.qcow2"
# QEMU's own test device, which stands in for a GPU.
SIMULATED_GPU = "0x1b36:0x0005"

_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"


def uid_of(config: QemuConfig, wanted: Specification) -> int:
    """No two guests share a GPU, and so none share this."""
    return config.first_uid + min(wanted.gpus)


def qemu_command(
    config: QemuConfig, name: str, wanted: Specification, key: str, port: int, console: int, tap: int | None
) -> list[str]:
    """`port` and `console` are listening sockets, and `tap` is the way out. QEMU never runs as root."""
    image, uid, is_kvm = config.image[wanted.image], uid_of(config, wanted), config.accelerator == "kvm"
    settings = f"console=ttyS0 quiet panic=-1 {image.append} sledger.key={key}"
    devices = [*_gpus(config, wanted)]
    if image.disk:
        devices += ["-drive", f"file={DISK},format=qcow2,if=virtio"]
    if tap is not None and config.internet:
        settings += f" sledger.address={network.GUEST} sledger.gateway={network.GATEWAY}"
        settings += f" sledger.dns={config.internet.dns}"
        devices += ["-netdev", f"tap,id=out,fd={tap}"]
        devices += ["-device", "virtio-net-pci,netdev=out,romfile="]
    return [
        # VFIO pins all of the guest's memory.
        *(("prlimit", f"--memlock={(wanted.memory_mib + 1024) * 2**20}") if config.gpus else ()),
        *("setpriv", f"--reuid={uid}", f"--regid={uid}", "--no-new-privs", "--bounding-set=-all"),
        f"--groups={Path('/dev/kvm').stat().st_gid if is_kvm else uid}",
        *("qemu-system-x86_64", "-name", name, "-sandbox", _SANDBOX),
        *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"),
        *("-machine", "q35", "-accel", config.accelerator, *(("-cpu", "host") if is_kvm else ())),
        *("-smp", str(wanted.cores), "-m", f"{wanted.memory_mib}M"),
        *(
            "-kernel",
            str(image.kernel.resolve()),
            "-initrd",
            str(image.initrd.resolve()),
            "-append",
            settings,
        ),
        *("-chardev", f"socket,id=console,fd={console},server=on,wait=off", "-serial", "chardev:console"),
        *("-chardev", f"socket,id=port,fd={port},server=on,wait=off"),
        *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=port,name=sledger"),
        *("-device", "virtio-rng-pci"),
        *devices,
        *config.arguments,
    ]


def _gpus(config: QemuConfig, wanted: Specification) -> Iterator[str]:
    for position in wanted.gpus:
        if config.simulated_gpus:
            yield from ("-device", "pci-testdev")
            continue
        yield from ("-device", f"pcie-root-port,id=gpu{position},chassis={position + 1}")
        for number, function in enumerate(config.gpus[position]):
            slot = f"bus=gpu{position},addr=0.{number},multifunction=on"
            yield from ("-device", f"vfio-pci,host={function},{slot}")
