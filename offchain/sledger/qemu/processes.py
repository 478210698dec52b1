"""A process that an earlier command started, and never another that has since been given its number."""

import os
import select
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_START_TIME_FIELD = 19


def remember(file: Path, pid: int) -> None:
    file.write_text(_identity(pid))


def is_alive(file: Path) -> bool:
    with _handle(file) as handle:
        return handle is not None and not _ends_within(handle, 0)


def kill(file: Path, seconds: float) -> bool:
    """Whether it is gone, which for a QEMU means that it has let go of its GPUs."""
    with _handle(file) as handle:
        if handle is None:
            return True
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        return _ends_within(handle, seconds)


@contextmanager
def _handle(file: Path) -> Iterator[int | None]:
    with ExitStack() as stack:
        try:
            pid = int((remembered := file.read_text()).partition(" ")[0])
            stack.callback(os.close, handle := os.pidfd_open(pid))
            is_the_same = _identity(pid) == remembered
        except (OSError, ValueError):
            is_the_same = False
        yield handle if is_the_same else None


def _identity(pid: int) -> str:
    started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[_START_TIME_FIELD]
    return f"{pid} {started} {Path('/proc/sys/kernel/random/boot_id').read_text()}"


def _ends_within(handle: int, seconds: float) -> bool:
    return bool(select.select([handle], [], [], seconds)[0])
