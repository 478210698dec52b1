"""A folder's CID. It is always version 1, dag-pb and SHA-256, so the chain stores only the digest."""

import re
from base64 import b32decode, b32encode
from pathlib import Path

from aleph_cid import hash_folder

_PREFIX = bytes([0x01, 0x70, 0x12, 0x20])


def format_cid(digest: bytes) -> str:
    return "b" + b32encode(_PREFIX + digest).decode().rstrip("=").lower()


def is_cid(text: str) -> bool:
    return bool(re.fullmatch(r"bafybei[a-h][a-z2-7]{51}", text))


def parse_cid(text: str) -> bytes:
    return b32decode(text[1:].upper() + "======").removeprefix(_PREFIX)


def folder_cid(folder: Path) -> bytes:
    """Equals `ipfs add -r --cid-version 1` for a folder with no hidden file and no empty subfolder."""
    return parse_cid(hash_folder(folder, cid_version=1))
