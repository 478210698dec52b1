"""Reads a folder out of a CAR, as a trustless gateway sends it. Each block is checked against its CID.

The format is IPFS's UnixFS over dag-pb, of which this knows files, folders and sharded folders.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from io import BytesIO
from typing import IO

from sledger.bundles.copies import Limits
from sledger.errors import UnreachableError

_RAW, _DAG_PB, _SHA256 = b"\x01\x55", b"\x01\x70", b"\x12\x20"
_FOLDER, _FILE, _SHARD = 1, 2, 5
_MAX_BLOCK_BYTES = 2 * 1024 * 1024 + 64
# Of folders, shards and a file's chunks together.
_MAX_DEPTH = 12
# With IPFS's chunks of 256 KiB, and room for the folders.
_SMALLEST_CHUNK, _BLOCKS_PER_FILE = 64 * 1024, 4


class Car:
    """A CID is in its binary form of version 1. Only blocks that are reached from the root are ever used."""

    def __init__(self, file: IO[bytes], limits: Limits) -> None:
        self._file, self._limits, self._places = file, limits, dict[bytes, tuple[int, int]]()
        # One block can be linked many times over.
        self._visits_left = limits.files * _BLOCKS_PER_FILE + limits.archive_bytes // _SMALLEST_CHUNK + 1000
        end = file.tell()
        file.seek(0)
        file.seek(min(_varint(file), end), 1)
        while file.tell() < end:
            if not 34 <= (size := _varint(file)) <= _MAX_BLOCK_BYTES or len(self._places) > self._visits_left:
                raise ValueError
            section = file.read(size)
            start = 34 if section.startswith(_SHA256) else 36
            cid = _version_1(section[:start])
            if len(section) != size or cid[2:] != _SHA256 + sha256(section[start:]).digest():
                raise ValueError
            self._places[cid] = file.tell() - size + start, size - start

    def find(self, root: bytes, path: str) -> bytes | None:
        """The content of the file at this path. None if the CAR does not lead to one."""
        cid: bytes | None = _DAG_PB + _SHA256 + root
        for name in path.split("/"):
            cid = dict(self._entries(cid, 0, whole=False)).get(name) if cid else None
        return self._content(cid, 0) if cid else None

    def files(self, root: bytes) -> Iterator[tuple[tuple[str, ...], bytes]]:
        """The path and the content of each file."""
        waiting: list[tuple[tuple[str, ...], bytes]] = [((), _DAG_PB + _SHA256 + root)]
        for path, folder in waiting:
            for name, cid in self._entries(folder, len(path), whole=True):
                if self._node(cid, 0)[0] in (_FOLDER, _SHARD):
                    waiting.append(((*path, name), cid))
                else:
                    yield (*path, name), self._content(cid, 0)

    def _entries(self, cid: bytes, depth: int, *, whole: bool) -> Iterator[tuple[str, bytes]]:
        """Unless it must be `whole`, shards that the CAR lacks are passed over: a path needs only its own."""
        kind, fields, links = self._node(cid, depth)
        if kind not in (_FOLDER, _SHARD):
            raise ValueError
        # In a shard, each name starts with its bucket's number in hex, which alone names a deeper shard.
        prefix = len(f"{int(fields.get(6, 256)) - 1:x}") if kind == _SHARD else 0
        for name, child in links:
            if len(name) > prefix or not prefix:
                yield name[prefix:], child
            elif whole or child in self._places:
                yield from self._entries(child, depth + 1, whole=whole)

    def _content(self, cid: bytes, depth: int) -> bytes:
        kind, fields, links = self._node(cid, depth)
        if kind not in (0, _FILE) or not isinstance(data := fields.get(2, b""), bytes):
            raise ValueError
        content = bytearray(data)
        for _, child in links:
            content += self._content(child, depth + 1)
            if len(content) > self._limits.file_bytes:
                raise ValueError
        return bytes(content)

    def _node(
        self, cid: bytes, depth: int
    ) -> tuple[int | bytes | None, dict[int, int | bytes], list[tuple[str, bytes]]]:
        """Its UnixFS type and fields, and its links."""
        self._visits_left -= 1
        if self._visits_left < 0 or depth > _MAX_DEPTH:
            raise ValueError
        offset, size = self._places[cid]
        self._file.seek(offset)
        block = self._file.read(size)
        if cid.startswith(_RAW):
            return _FILE, {2: block}, []
        parts = list(_fields(block))
        fields = dict(_fields(dict(parts)[1]))
        links = [dict(_fields(link)) for number, link in parts if number == 2]
        self._visits_left -= size // _SMALLEST_CHUNK
        return (
            fields.get(1),
            fields,
            [(_bytes(link.get(2, b"")).decode(), _version_1(_bytes(link[1]))) for link in links],
        )


@contextmanager
def open_car(chunks: Iterable[bytes], limits: Limits, origin: str) -> Iterator[Car]:
    with tempfile.TemporaryFile() as download:
        download.writelines(chunks)
        try:
            yield Car(download, limits)
        except (ValueError, LookupError):
            raise UnreachableError(
                f"{origin} sent a CAR that is damaged, lacks a block or is no bundle's. Try another source."
            ) from None


def _version_1(cid: bytes) -> bytes:
    return _DAG_PB + cid if cid.startswith(_SHA256) else cid


def _bytes(value: int | bytes) -> bytes:
    if isinstance(value, int):
        raise ValueError
    return value


def _varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 63, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError


def _fields(message: int | bytes) -> Iterator[tuple[int, int | bytes]]:
    """Of a protobuf message that has only numbers and bytes."""
    stream = BytesIO(data := _bytes(message))
    while stream.tell() < len(data):
        number, wire_type = divmod(_varint(stream), 8)
        if wire_type not in (0, 2):
            raise ValueError
        value = _varint(stream)
        yield number, stream.read(value) if wire_type else value
