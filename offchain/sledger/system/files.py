"""Reading files within limits, writing them so that a crash leaves the old or the new, and locking them."""

import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from sledger.errors import InputError

T = TypeVar("T")

MIB = 1024 * 1024

USUAL_ENCODINGS = ("utf-8", "windows-1252")
# The file system commits together the flushes that wait at once.
_FLUSHES_AT_ONCE = 32

# It warns of an empty file, and of one that `decode_text` refuses in its own words.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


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
        # In steps, since a read takes all the memory that it asks for.
        data = file.read(2**16)
        while len(data) <= limit and (more := file.read(min(len(data), limit + 1 - len(data)))):
            data += more
    if len(data) > limit:
        raise InputError(f"{path}: it is over the limit of {limit:,} bytes. Check that it is the right file.")
    return data


def read_text(path: Path, limit: int = MIB) -> str:
    return as_text(read_bytes(path, limit), path)


def as_text(data: bytes, path: Path) -> str:
    try:
        return decode_text(data)
    except ValueError as error:
        raise InputError(f"{path}: {error}. Save it as UTF-8.") from None


def decode_text(data: bytes) -> str:
    """By its byte-order mark, or else as UTF-8 or Windows-1252. Raises ValueError."""
    # Only here, since it takes a twentieth of a second to load.
    from bs4 import UnicodeDammit

    found = UnicodeDammit(data, user_encodings=USUAL_ENCODINGS)
    text, marked = found.unicode_markup or "", found.detector.sniffed_encoding
    # Past these it guesses, and a guess would spell one name in several ways, for good.
    wanted = [marked] if marked else USUAL_ENCODINGS
    is_guess = found.original_encoding not in map(found.find_codec, wanted)
    if found.detector.markup and (is_guess or found.contains_replacement_characters or "\0" in text):
        raise ValueError(f"it is not text in {' or '.join(wanted)}")
    return text


def read_json(shape: type[T], path: Path, limit: int = MIB) -> T:
    # Only here, since it loads pydantic.
    from sledger.protocol.codec import decode_file

    return decode_file(shape, read_text(path, limit), str(path))


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, replace: bool = True) -> None:
    if not replace and path.exists():
        raise InputError(f"{path}: it exists, so nothing was written. Choose another name.")
    with reporting(path, "write"):
        make_folder(path.parent)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
            draft = Path(scratch, path.name)
            with draft.open("wb") as file:
                os.fchmod(file.fileno(), mode)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            # Unlike a rename, a link fails if the name has been taken meanwhile.
            (os.replace if replace else os.link)(draft, path)
        _flush(path.parent)


def make_folder(folder: Path) -> None:
    """With any parents that it lacks, so that they outlive a power cut."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    _flush(*(path.parent for path in made))


def replace_folder(draft: Path, folder: Path) -> None:
    """A crash leaves the old folder whole, or none, or the draft whole in its place."""
    paths = [f"{parent}/{name}" for parent, _, names in os.walk(draft) for name in (*names, ".")]
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
        for share in [pool.submit(_flush, *paths[n::_FLUSHES_AT_ONCE]) for n in range(_FLUSHES_AT_ONCE)]:
            share.result()
    old = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    _flush(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def _flush(*paths: Path | str) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
