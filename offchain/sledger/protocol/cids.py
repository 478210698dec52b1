"""How a CID is spelled. It is always version 1, dag-pb and SHA-256, so the chain stores only the digest."""

import re
from base64 import b32decode, b32encode

_PREFIX = bytes([0x01, 0x70, 0x12, 0x20])


def format_cid(digest: bytes) -> str:
    return "b" + b32encode(_PREFIX + digest).decode().rstrip("=").lower()


def is_cid(text: str) -> bool:
    return bool(re.fullmatch(r"bafybei[a-h][a-z2-7]{51}", text))


def parse_cid(text: str) -> bytes:
    return b32decode(text[1:].upper() + "======").removeprefix(_PREFIX)
