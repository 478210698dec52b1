"""Reading files within limits, writing them so that a crash leaves the old or the new, and locking them."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from charset_normalizer import from_bytes

from sledger.errors import InputError
from sledger.protocol.codec import decode_file

T = TypeVar("T")

MIB = 1024 * 1024


@contextmanager
def reporting(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(
            f"{path}: cannot {action} it: {cause}. Check the path and its permissions."
        ) from None


def read_bytes(path: Path, limit: int = MIB) -> bytes:
    with reporting(path, "read"), path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{path}: it is over the limit of {limit:,} bytes. Check that it is the right file.")
    return data


def read_text(path: Path, limit: int = MIB) -> str:
    return as_text(read_bytes(path, limit), path)


def as_text(data: bytes, path: Path) -> str:
    """A file that a person or another program saved, in whatever encoding."""
    text = from_bytes(data).best()
    if text is None:
        raise InputError(f"{path}: it is not a text file. Save it as plain UTF-8 text.")
    return str(text)


def read_json(shape: type[T], path: Path, limit: int = MIB) -> T:
    return decode_file(shape, read_text(path, limit), str(path))


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, replace: bool = True) -> None:
    if not replace and path.exists():
        raise InputError(f"{path}: it exists and is left as it is. Choose another name.")
    with reporting(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
            draft = Path(scratch, path.name)
            with draft.open("wb") as file:
                os.fchmod(file.fileno(), mode)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            # Unlike a rename, a link fails if the name has been taken meanwhile.
            (os.replace if replace else os.link)(draft, path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def nearest_existing(folder: Path) -> Path:
    """A service's folders are only made at its first start."""
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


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
