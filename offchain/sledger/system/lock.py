"""Keeps two services off one data folder."""

import fcntl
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
