"""Copies files and folders into a workspace and out of it, as a tar stream through a shell."""

import io
import os
import shlex
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from sledger.errors import InputError, UnreachableError
from sledger.renter.terminal import Workspace, run, status_of
from sledger.system.files import MIB, reporting

# Is given the bytes so far, and about how many there are in all.
Progress = Callable[[int, int], None]

_BLOCK = MIB // 4
# The archive holds the copy in `new`, and then `whole`. Nothing is moved into place until that has arrived.
_UNPACK = """
merge() (
  for each in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    if [ -d "$each" ] && [ ! -L "$each" ] && [ -d "../../$each" ]; then
      merge "$each" && rmdir "$each" || exit
    fi
  done
  find "$1" -mindepth 1 -maxdepth 1 -print0 | xargs -0r mv -ft "../../$1"
)
mkdir -p "$1" && cd "$1" && draft=$(mktemp -d "$PWD/.sledger.XXXXXX") || exit
trap 'rm -rf "$draft"' EXIT
trap 'exit 1' HUP PIPE TERM
cd "$draft" && tar -xf - && [ -e whole ] && cd new && merge .
"""


class _Sending(io.RawIOBase):
    """A command's input, as a file. `passed` is given the bytes so far."""

    def __init__(self, send: Callable[[bytes], None], passed: Callable[[int], None]) -> None:
        self._send, self._passed, self._count = send, passed, 0

    def write(self, data: Any) -> int:
        # tarfile tries again when an archive that failed is thrown away.
        if not self.closed:
            self._send(bytes(data))
            self._count += len(data)
            self._passed(self._count)
        return len(data)


class _Receiving(io.RawIOBase):
    """A command's output, as a file. `passed` is given the bytes so far."""

    def __init__(self, chunks: Iterator[bytes], passed: Callable[[int], None]) -> None:
        self._chunks, self._passed, self._count, self._rest = chunks, passed, 0, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or next(self._chunks, b"")
        data, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(data)] = data
        self._count += len(data)
        self._passed(self._count)
        return len(data)


def copy_in(workspace: Workspace, source: Path, folder: str, progress: Progress) -> None:
    """It keeps its name in that folder, which is made if it is new. If cut short, it replaces nothing."""
    with reporting(source, "read"):
        name, real = source.name * (source.name != ".."), source.resolve(strict=True)
        total = sum(path.lstat().st_size for path in (real, *real.rglob("*")))

    def as_roots(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "root", "root"
        return entry

    def feed(write: Callable[[bytes], None]) -> None:
        try:
            with _Sending(write, lambda done: progress(done, total)) as pipe:
                archive = tarfile.open(fileobj=pipe, mode="w|", bufsize=_BLOCK, format=tarfile.GNU_FORMAT)  # noqa: SIM115
                archive.add(real, f"new/{name or real.name}", filter=as_roots)
                archive.addfile(tarfile.TarInfo("whole"))
                archive.close()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise InputError(
                f"{error.filename or source}: cannot read it: {error.strerror or error}."
            ) from None

    command = f"exec sh -c {shlex.quote(_UNPACK)} sh {_quoted(folder)}"
    if status_of(run(workspace, command, feed, lambda _: None)):
        raise UnreachableError(
            f"{source} was not copied whole. Check the folder's name, and that its disk has room."
        )


def name_of(source: str) -> str:
    if (name := PurePosixPath(source).name) in ("", "..", "~"):
        raise InputError(f"{source!r}: name a file or a folder of the workspace, like :/root/results.")
    return name


def copy_out(
    workspace: Workspace, source: str, folder: Path, progress: Progress, *, is_final: bool = True
) -> list[str]:
    """Gives the names that were left out. Whatever is sent, nothing is written but what was named.

    A copy that is cut short or is not final replaces nothing. It is kept beside the name, as NAME.partial.
    """
    name = name_of(source)
    quoted, unpacking = shlex.quote(f"./{name}"), _Unpacking(name)
    # The last slash follows a link to a folder, and -h one to a file.
    script = (
        f"cd {_quoted(str(PurePosixPath(source).parent))} && echo $(du -skH {quoted} | cut -f 1) && "
        f"if [ -d {quoted} ]; then tar -cf - {quoted}/.; else tar -chf - {quoted}; fi"
    )
    with reporting(folder / name, "write"):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            closed = run(
                workspace, script, lambda _: None, partial(unpacking.unpack, Path(scratch), progress)
            )
            is_whole = closed.status == 0 and unpacking.is_whole
            if (draft := Path(scratch, name)).exists():
                _merge(draft, folder / (name if is_whole and is_final else f"{name}.partial"))
    if status_of(closed) or not is_whole:
        raise UnreachableError(
            f"{source} was not copied whole. Check that it exists, and is not being written."
        )
    return unpacking.left_out


class _SmallHeaders(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, *arguments: Any, **options: Any) -> Any:
        """tarfile reads a long name into memory, however long it claims to be."""
        entry = super().frombuf(*arguments, **options)
        if entry.size > MIB and not (entry.isreg() or entry.isdir()):
            raise tarfile.ReadError
        return entry


class _Unpacking:
    """Into an empty folder. It writes only in folders that it has made, and so never through a link."""

    def __init__(self, name: str) -> None:
        self._name, self._folders, self._files = name, set[PurePosixPath](), set[PurePosixPath]()
        self.left_out: list[str] = []
        self.is_whole = False

    def unpack(self, scratch: Path, progress: Progress, chunks: Iterator[bytes]) -> None:
        total = 0
        reader = io.BufferedReader(_Receiving(chunks, lambda done: progress(done, total)), _BLOCK)
        kibibytes = reader.readline(32).strip()
        total = 1024 * int(kibibytes) if kibibytes.isdigit() else 0
        with suppress(tarfile.TarError, ValueError):
            with tarfile.open(fileobj=reader, mode="r|", bufsize=_BLOCK, tarinfo=_SmallHeaders) as archive:
                for entry in archive:
                    self._add(entry, archive, scratch)
            self.is_whole = True

    def _add(self, entry: tarfile.TarInfo, archive: tarfile.TarFile, scratch: Path) -> None:
        name, link = PurePosixPath(entry.name), PurePosixPath(entry.linkname)
        if name.parts != (self._name,) and (name.parent not in self._folders or name.name == ".."):
            raise UnreachableError(f"The workspace sent {entry.name[:80]!r}, which was not asked for.")
        # A link that climbs only at its start cannot be turned outwards by another link.
        climbs = link.parts.count("..")
        stays_inside = (
            not link.is_absolute() and ".." not in link.parts[climbs:] and climbs < len(name.parts) - 1
        )
        path = scratch / name
        if entry.isdir():
            path.mkdir()
            self._folders.add(name)
        elif entry.isreg() and (content := archive.extractfile(entry)):
            with path.open("xb") as file:
                shutil.copyfileobj(content, file, _BLOCK)
            path.chmod(path.stat().st_mode & entry.mode | 0o600 | entry.mode & 0o100)
            os.utime(path, (min(max(entry.mtime, 0), 2**33),) * 2)
            self._files.add(name)
        elif entry.islnk() and link in self._files:
            path.hardlink_to(scratch / link)
        elif entry.issym() and stays_inside:
            path.symlink_to(entry.linkname)
        else:
            self.left_out.append(str(name))


def _merge(draft: Path, target: Path) -> None:
    """It follows no link inside the target, since an earlier copy may have made it."""
    if draft.is_symlink() or not (draft.is_dir() and target.is_dir()):
        draft.replace(target)
        return
    for each in list(draft.iterdir()):
        if (old := target / each.name).is_symlink():
            old.unlink()
        _merge(each, old)


def _quoted(path: str) -> str:
    """A shell starts in the home folder, which is therefore what an empty path and ~ mean."""
    path = "" if path == "~" else path.removeprefix("~/")
    return shlex.quote(path if path.startswith("/") else f"./{path}")
