"""Starts, finds and destroys guests. Each has a folder, and outlives the command that started it."""

import os
import shutil
import socket
import subprocess
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from threading import Thread

from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.qemu import channel, network, processes, vfio
from sledger.qemu.command import DISK, SIMULATED_GPU, qemu_command, uid_of
from sledger.qemu.config import QemuConfig
from sledger.system.files import reporting, waiting_for, write_atomically
from sledger.system.processes import run_program
from sledger.wire.launcher import Guest, Inventory, Launched, Specification

_SPECIFICATION, _PID, _CHECKED, _UP, _LOG = "specification.json", "pid", "guest.json", "up", "qemu.log"
_PROGRAMS = "qemu-system-x86_64 qemu-img ssh ssh-keygen socat setpriv unshare nsenter"
_LOOK_AROUND = """
grep -c ^processor /proc/cpuinfo
sed -n 's/^MemTotal: *\\([0-9]*\\) kB/\\1/p' /proc/meminfo
for device in /sys/bus/pci/devices/*; do echo "$(cat $device/vendor):$(cat $device/device)"; done
"""
_SECONDS, _LAST_WORDS = 60, 600


def status(config: QemuConfig) -> Inventory:
    needed = _PROGRAMS + (" slirp4netns ip sysctl" if config.internet else "")
    problems = [
        f"{program} is not on PATH. Install it." for program in needed.split() if not shutil.which(program)
    ]
    if os.geteuid():
        problems.append("The launcher is not root. Run it through sudo.")
    if config.accelerator == "kvm" and not Path("/dev/kvm").exists():
        problems.append("There is no /dev/kvm. Turn virtualisation on in the firmware.")
    obstacles = [*map(vfio.obstacle, config.gpus), *[None] * config.simulated_gpus]
    usable = () if problems else tuple(position for position, found in enumerate(obstacles) if not found)
    lacking = {
        name: f"{path} is missing. Correct the image {name!r} in the launcher's file."
        for name, image in config.image.items()
        for path in (image.kernel, image.initrd, image.disk)
        if path and not path.is_file()
    }
    return Inventory(
        1,
        images=tuple(name for name in config.image if name not in lacking),
        gpus=usable,
        workspaces=tuple(_workspaces(config)),
        simulated=bool(config.simulated_gpus),
        problems=(*problems, *filter(None, obstacles), *lacking.values()),
        cores=os.cpu_count(),
        memory_mib=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20,
    )


def start(config: QemuConfig, name: str, wanted: Specification) -> Guest:
    """A guest that has stopped by itself starts again with its disk."""
    folder = _claim(config, name, wanted)
    with waiting_for(folder):
        if not _is_up(folder):
            _kill(folder)
            try:
                _boot(config, folder, wanted)
            except BaseException:
                _kill(folder)
                raise
        return decode(Guest, (folder / _CHECKED).read_bytes(), str(folder / _CHECKED))


def shell(config: QemuConfig, name: str) -> int:
    if not _is_up(folder := config.data / name):
        raise UnreachableError("The workspace is not running.")
    channel.connect(folder)
    return channel.shell(folder)


def stop(config: QemuConfig, name: str) -> None:
    if not (folder := config.data / name).exists():
        return
    # First, since a start that is waiting for the guest holds the lock.
    _kill(folder)
    with waiting_for(folder), reporting(folder, "remove"):
        _kill(folder)
        for each in _workspaces(config):
            if each.name == name:
                _hand_over(config, each.gpus, 0)
        # Until nothing else is left, the specification keeps its GPUs from the next renter.
        (folder / DISK).unlink(missing_ok=True)
        shutil.rmtree(folder)


def _workspaces(config: QemuConfig) -> Iterator[Launched]:
    for path in sorted(config.data.glob(f"*/{_SPECIFICATION}")):
        with suppress(FileNotFoundError):
            gpus = decode(Specification, path.read_bytes(), str(path)).gpus
            yield Launched(path.parent.name, gpus, _is_up(path.parent))


def _claim(config: QemuConfig, name: str, wanted: Specification) -> Path:
    folder = config.data / name
    with reporting(config.data, "write"):
        config.data.mkdir(parents=True, exist_ok=True, mode=0o700)
    with waiting_for(config.data):
        found = status(config)
        taken = {gpu for each in found.workspaces if each.name != name for gpu in each.gpus}
        if wanted.image not in found.images:
            raise InputError(f"There is no image {wanted.image!r}. Choose from {list(found.images)}.")
        if not set(wanted.gpus) <= (free := set(found.gpus) - taken):
            raise InputError(" ".join([f"Only the GPUs {sorted(free)} are free.", *found.problems]))
        if wanted.internet and not config.internet:
            raise InputError("The node allows the internet. Add [internet] to the launcher's file too.")
        # QEMU can open its disk here, and can neither list nor add a file.
        folder.mkdir(exist_ok=True)
        folder.chmod(0o711)
        write_atomically(folder / _SPECIFICATION, encode(wanted), mode=0o600)
    return folder


def _boot(config: QemuConfig, folder: Path, wanted: Specification) -> None:
    image, uid = config.image[wanted.image], uid_of(config, wanted)
    is_new = not (folder / _CHECKED).exists()
    if image.disk and is_new:
        (folder / DISK).unlink(missing_ok=True)
        backing = "-b", str(image.disk.resolve()), "-F", image.disk_format
        run_program(["qemu-img", "create", "-f", "qcow2", *backing, DISK], folder=folder, seconds=_SECONDS)
        (folder / DISK).chmod(0o600)
        os.chown(folder / DISK, uid, uid)
    _hand_over(config, wanted.gpus, uid)
    with _running(config, folder, wanted):
        channel.connect(folder, config.boot_seconds)
        # From then on the disk is the renter's, and nothing on it is believed.
        if is_new:
            write_atomically(folder / _CHECKED, encode(_examine(config, folder, wanted)))
    (folder / _UP).touch()


@contextmanager
def _running(config: QemuConfig, folder: Path, wanted: Specification) -> Iterator[None]:
    """The console explains a first boot that fails. Once a renter has been in, it is never shown."""
    with ExitStack() as stack:
        log = stack.enter_context((folder / _LOG).open("wb"))
        port, console, watcher = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(3))
        with chdir(folder):
            for listener, path in ((port, Path(channel.PORT)), (console, Path("console"))):
                path.unlink(missing_ok=True)
                listener.bind(str(path))
                path.chmod(0o600)
                listener.listen()
            watcher.connect("console")
        # A guest stalls while its console is not read.
        tail = deque[int](maxlen=_LAST_WORDS)
        Thread(target=_drain, args=(watcher, tail), daemon=True).start()
        stack.callback(watcher.shutdown, socket.SHUT_RDWR)
        inherited, tap, key = [port.fileno(), console.fileno()], None, channel.make_key(folder)
        try:
            with network.namespace() as namespace, ExitStack() as way:
                if wanted.internet and config.internet:
                    tap = way.enter_context(network.tap(namespace))
                    inherited += [tap, way.enter_context(network.way_out(namespace, config.internet, log))]
                command = qemu_command(config, folder.name, wanted, key, port.fileno(), console.fileno(), tap)
                qemu = subprocess.Popen(
                    ["nsenter", f"--net={namespace}", *command],
                    cwd=folder,
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=inherited,
                    start_new_session=True,
                )
                processes.remember(folder / _PID, qemu.pid)
                # So that a connection fails at once if QEMU does.
                port.close()
                yield
        except SledgerError as error:
            is_renters = (folder / _CHECKED).exists()
            said = (folder / _LOG).read_bytes()[-_LAST_WORDS:] + bytes(() if is_renters else tail.copy())
            last_words = " ".join(said.decode(errors="replace").split())
            raise UnreachableError(
                f"The guest did not come up. {error} Its output ended with: {last_words!r}"
            ) from None


def _drain(console: socket.socket, tail: deque[int]) -> None:
    with suppress(OSError):
        while said := console.recv(4096):
            tail.extend(said)


def _examine(config: QemuConfig, folder: Path, wanted: Specification) -> Guest:
    cores, kibibytes, *devices = channel.ask(folder, _LOOK_AROUND, _SECONDS).split()
    if check := config.image[wanted.image].check:
        channel.ask(folder, check, _SECONDS)
    kinds = {vfio.identity(config.gpus[gpu][0]) for gpu in wanted.gpus} if config.gpus else {SIMULATED_GPU}
    return Guest(sum(device in kinds for device in devices), int(cores), int(kibibytes) // 1024)


def _hand_over(config: QemuConfig, gpus: tuple[int, ...], uid: int) -> None:
    for position, board in enumerate(config.gpus):
        for group in map(vfio.group_file, board if position in gpus else ()):
            with suppress(FileNotFoundError):
                os.chown(group, uid, 0)


def _is_up(folder: Path) -> bool:
    return (folder / _UP).exists() and processes.is_alive(folder / _PID)


def _kill(folder: Path) -> None:
    (folder / _UP).unlink(missing_ok=True)
    if not processes.kill(folder / _PID, _SECONDS):
        raise UnreachableError(f"The QEMU process of {folder.name} cannot be killed. A GPU may be hung.")
