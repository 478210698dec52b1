"""Keeps two processes off one folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sledger.errors import InputError
from sledger.system.files import reporting


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    with reporting(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{folder}: another process is using it. Stop that one first.") from None
        yield


@contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """Takes turns with other processes on a file or folder that exists."""
    with reporting(path, "read"):
        descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
