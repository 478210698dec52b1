"""Private copies of folders that nobody vouches for: plain files only, within limits."""

import os
import re
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from stat import S_ISDIR, S_ISREG
from typing import NamedTuple

from sledger.errors import InputError, UnreachableError
from sledger.system.files import read_bytes, reporting

_MAX_DEPTH = 2
_TAR_BYTES_PER_FILE = 4096
_UNUSED_TAR_TYPES = (tarfile.GNUTYPE_SPARSE, tarfile.XGLTYPE)


class Limits(NamedTuple):
    files: int
    file_bytes: int
    total_bytes: int = sys.maxsize

    @property
    def archive_bytes(self) -> int:
        return min(self.total_bytes, self.files * self.file_bytes) + self.files * _TAR_BYTES_PER_FILE


def is_plain(folder: Path, limits: Limits) -> bool:
    """Whether a copy would be the same, so that it can be read where it is."""
    files, size, waiting = 0, 0, [(str(folder), 1)]
    with reporting(folder, "read"):
        for parent, depth in waiting:
            with os.scandir(parent) as entries:
                for entry in entries:
                    facts = entry.stat(follow_symlinks=False)
                    files, size = files + 1, size + facts.st_size
                    if S_ISDIR(facts.st_mode) and depth < _MAX_DEPTH and os.listdir(entry):  # noqa: PTH208
                        waiting.append((entry.path, depth + 1))
                    elif not S_ISREG(facts.st_mode) or facts.st_size > limits.file_bytes:
                        return False
                    if entry.name[0] == "." or files > limits.files or size > limits.total_bytes:
                        return False
    return True


def copy_folder(folder: Path, target: Path, limits: Limits) -> None:
    """Hidden files stay behind, as they do with `ipfs add`."""

    def fail(error: OSError) -> None:
        raise error

    copied, size = 0, 0
    with reporting(folder, "read"):
        for parent, subfolders, names in os.walk(folder, onerror=fail):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            links = [name for name in subfolders if Path(parent, name).is_symlink()]
            for path in (Path(parent, name) for name in names + links if not name.startswith(".")):
                copied += 1
                relative = path.relative_to(folder)
                if copied > limits.files or len(relative.parts) > _MAX_DEPTH or not path.is_file():
                    raise InputError(f"{path}: a bundle has no such file. Give the folder of one hour.")
                size += _write(target / relative, read_bytes(path, limits.file_bytes))
                if size > limits.total_bytes:
                    raise InputError(f"{folder}: it is over the limit of {limits.total_bytes:,} bytes.")


class _Member(tarfile.TarInfo):
    """tarfile believes the size of a long name or a pax header, and follows a chain of them to any depth."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # The archive's offset stays at a member's first header until its last is read.
        header_bytes = self.offset - archive.offset + (0 if self.isfile() else self.size)
        if header_bytes > _TAR_BYTES_PER_FILE or self.size < 0 or self.type in _UNUSED_TAR_TYPES:
            raise tarfile.ReadError
        member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        if member.size < 0 or any(key.startswith("GNU.sparse.") for key in member.pax_headers):
            raise tarfile.ReadError
        return member


def unpack_tar(chunks: Iterable[bytes], target: Path, limits: Limits, origin: str) -> None:
    """Unpack an archive of one folder, whatever that folder's name."""
    with reporting(target, "write"), tempfile.TemporaryFile() as download:
        download.writelines(chunks)
        download.seek(0)
        size = 0
        try:
            with tarfile.open(fileobj=download, mode="r:", tarinfo=_Member) as archive:
                for count, member in enumerate(archive):
                    parts = PurePosixPath(member.name).parts[1:]
                    plain = member.isfile() and 0 < len(parts) <= _MAX_DEPTH and ".." not in parts
                    size += member.size
                    if (
                        count > limits.files
                        or size > limits.total_bytes
                        or member.size > limits.file_bytes
                        or not (plain or member.isdir())
                    ):
                        raise UnreachableError(f"{origin} sent {member.name[:100]!r}, which no bundle holds.")
                    if content := archive.extractfile(member):
                        _write(target.joinpath(*parts), content.read())
        except (tarfile.TarError, ValueError):
            raise UnreachableError(
                f"{origin} did not send a whole tar archive. Try another source."
            ) from None
        except (FileExistsError, IsADirectoryError):
            raise UnreachableError(
                f"{origin} sent one name as both a file and a folder. Try another source."
            ) from None


def write_files(
    files: Iterable[tuple[tuple[str, ...], bytes]], target: Path, limits: Limits, origin: str
) -> None:
    """Each is given by the parts of its path."""
    size = 0
    for count, (parts, content) in enumerate(files, 1):
        size += len(content)
        is_plain = len(parts) <= _MAX_DEPTH and all(
            re.fullmatch(r"(?!\.\.?\Z)[^/\0]+", part) for part in parts
        )
        if (
            count > limits.files
            or size > limits.total_bytes
            or len(content) > limits.file_bytes
            or not is_plain
        ):
            raise UnreachableError(f"{origin} sent {'/'.join(parts)[:100]!r}, which no bundle holds.")
        _write(target.joinpath(*parts), content)


def _write(path: Path, data: bytes) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.write_bytes(data)
