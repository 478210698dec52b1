"""Where bundles are fetched from. No source is trusted: what it gives is checked against the chain."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from sledger.bundles.copies import Limits, copy_folder, is_plain, unpack_tar
from sledger.bundles.layout import MAX_FILE_BYTES, Bundle, Photos, bundle_folder
from sledger.protocol.fields import format_cid
from sledger.system.files import read_bytes
from sledger.system.http import fetch, origin, stream

FILE_SECONDS = 60
BUNDLE_SECONDS = 1800


class Location(NamedTuple):
    """A folder finds a bundle by its site and name, and IPFS by its CID."""

    bundle: Bundle | Photos
    cid: bytes


class Source(Protocol):
    def read(self, location: Location, name: str) -> bytes: ...

    def download(self, location: Location, target: Path, limits: Limits) -> None: ...


def bundle_limits(record_count: int) -> Limits:
    # Room for stray files, which should fail the CID check rather than stop it.
    return Limits(files=3 * record_count + 100, file_bytes=MAX_FILE_BYTES)


@dataclass(frozen=True)
class Folder:
    """A folder of SITE/HOUR folders."""

    bundles: Path

    def read(self, location: Location, name: str) -> bytes:
        return read_bytes(bundle_folder(self.bundles, location.bundle) / name, MAX_FILE_BYTES)

    def download(self, location: Location, target: Path, limits: Limits) -> None:
        copy_folder(bundle_folder(self.bundles, location.bundle), target, limits)


@dataclass(frozen=True)
class Gateway:
    """An IPFS path gateway."""

    url: str

    def read(self, location: Location, name: str) -> bytes:
        return fetch(f"{self._folder(location)}/{name}", limit=MAX_FILE_BYTES, seconds=FILE_SECONDS)

    def download(self, location: Location, target: Path, limits: Limits) -> None:
        chunks = stream(
            f"{self._folder(location)}?format=tar", limit=limits.archive_bytes, seconds=BUNDLE_SECONDS
        )
        unpack_tar(chunks, target, limits, origin(self.url))

    def _folder(self, location: Location) -> str:
        return f"{self.url.rstrip('/').removesuffix('/ipfs')}/ipfs/{format_cid(location.cid)}"


@contextmanager
def on_disk(source: Source, location: Location, limits: Limits) -> Iterator[Path]:
    """The bundle as a folder of plain files, within the limits."""
    if isinstance(source, Folder) and is_plain(
        folder := bundle_folder(source.bundles, location.bundle), limits
    ):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        source.download(location, Path(copy), limits)
        yield Path(copy)
