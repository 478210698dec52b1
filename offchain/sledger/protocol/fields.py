"""Field types. In memory they are plain ints and bytes; the annotations say how JSON spells them."""

import re
from base64 import b32encode
from binascii import unhexlify
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Annotated, TypeVar

import multibase
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    with_config,
)
from pydantic.alias_generators import to_camel
from sha3 import keccak_256

from sledger.protocol.units import YEAR_10000, format_time

T = TypeVar("T")

ZERO_HASH = bytes(32)

_HASH_LENGTH = 66
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,31}")
_DECIMAL = re.compile(r"0|[1-9][0-9]{0,19}")


def keccak(data: bytes) -> bytes:
    digest: bytes = keccak_256(data).digest()
    return digest


@lru_cache(maxsize=2**14)
def id_hash(text: str) -> bytes:
    """An id as EIP-712 encodes a string."""
    return keccak(text.encode())


def to_hex(data: bytes) -> str:
    return "0x" + data.hex()


def parse_hex(text: object) -> bytes:
    try:
        if isinstance(text, str) and text.startswith(("0x", "0X")):
            return unhexlify(text[2:])
    except ValueError:
        pass
    raise ValueError("write it as text: 0x and pairs of hex digits")


def parse_hash(text: object) -> bytes:
    data = parse_hex(text)
    if len(data) != 32:
        raise ValueError(f"it has {2 * len(data)} hex digits after 0x and needs 64")
    return data


@lru_cache(maxsize=1024)
def to_address(raw: bytes) -> str:
    """Spell 20 bytes with the EIP-55 checksum."""
    digits = raw.hex()
    mask = keccak(digits.encode()).hex()
    return "0x" + "".join(d.upper() if m >= "8" else d for d, m in zip(digits, mask, strict=False))


def parse_address(text: object) -> str:
    raw = parse_hex(text)
    if len(raw) != 20:
        raise ValueError(f"it has {2 * len(raw)} hex digits after 0x and an address has 40")
    address, digits = to_address(raw), str(text)[2:]
    if digits not in (address[2:], digits.lower(), digits.upper()):
        raise ValueError("its capitals do not match its checksum, so a character is mistyped; copy it again")
    return address


def parse_id(text: object) -> str:
    if not isinstance(text, str) or not _ID.fullmatch(text):
        raise ValueError("an id is 1 to 32 letters, digits, '.', '_' or '-', starting with a letter or digit")
    return text


def _parse_time(text: object) -> int:
    try:
        time = datetime.fromisoformat(str(text).upper())
    except ValueError:
        time = None
    if not time or not time.tzinfo or time.microsecond or not 0 <= time.timestamp() < YEAR_10000:
        raise ValueError("write it as a time with its zone, like 2026-09-27T14:00:00Z")
    return int(time.timestamp())


def _parse_amount(text: object) -> int:
    if not isinstance(text, str) or not _DECIMAL.fullmatch(text) or int(text) >= 2**64:
        raise ValueError('write it as whole base units in quotes, like "900000" for $0.90')
    return int(text)


def _remembering(parse: Callable[[object], T]) -> Callable[[object], T]:
    """A bundle's files spell the same hashes, times and rates again and again."""
    remembered = lru_cache(maxsize=1024)(parse)
    return lambda text: remembered(text) if type(text) is str and len(text) <= _HASH_LENGTH else parse(text)


def _text(pattern: str, description: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "pattern": f"^(?:{pattern})$", "description": description})


Uint8 = Annotated[int, Field(strict=True, ge=0, lt=2**8)]
Uint32 = Annotated[int, Field(strict=True, ge=0, lt=2**32)]
Uint64 = Annotated[int, Field(strict=True, ge=0, lt=2**64)]
Amount = Annotated[
    int,
    PlainValidator(_remembering(_parse_amount)),
    PlainSerializer(str),
    _text(_DECIMAL.pattern, "Millionths of a dollar"),
]
Time = Annotated[
    int,
    PlainValidator(_remembering(_parse_time)),
    PlainSerializer(format_time),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]
Hash = Annotated[
    bytes,
    PlainValidator(_remembering(parse_hash)),
    PlainSerializer(to_hex),
    _text("0x[0-9a-fA-F]{64}", "32 bytes"),
]
Hex = Annotated[bytes, PlainValidator(parse_hex), PlainSerializer(to_hex), _text("0x[0-9a-fA-F]*", "Bytes")]
Signature = Hex
Address = Annotated[
    str, BeforeValidator(_remembering(parse_address)), _text("0x[0-9a-fA-F]{40}", "An address")
]
Id = Annotated[str, BeforeValidator(_remembering(parse_id))]

# Marks a dataclass as a JSON object with exactly its fields as keys, in camel case.
json_object = with_config(ConfigDict(alias_generator=to_camel, extra="forbid"))


def pack_id(text: str) -> bytes:
    """A site's or a machine's id as the contracts take it: left-aligned in one word."""
    return text.encode().ljust(32, b"\0")


def unpack_id(word: bytes) -> str:
    return word.rstrip(b"\0").decode(errors="replace")


# A CID is always version 1, dag-pb and SHA-256, so the chain stores only the digest.
_CID_PREFIX = bytes([0x01, 0x70, 0x12, 0x20])


def format_cid(digest: bytes) -> str:
    return "b" + b32encode(_CID_PREFIX + digest).decode().rstrip("=").lower()


def is_cid(text: str) -> bool:
    try:
        return bool(parse_cid(text))
    except ValueError:
        return False


def parse_cid(text: str) -> bytes:
    """In any spelling that IPFS prints. Version 0 has the same digest, so it names the same folder."""
    try:
        if not re.fullmatch(r"[\w+/-]{46,80}", text):
            raise ValueError
        if text.startswith("Qm"):
            raw: bytes = _CID_PREFIX[:2] + multibase.decode(f"z{text}")
        else:
            raw = multibase.decode(text.lower() if text[0] in "BF" else text)
    except ValueError:
        raw = b""
    if raw[:-32] != _CID_PREFIX or (text[0] in "bB" and len(text) != 59):
        raise ValueError("it is not a folder's CID, which starts with bafybei or Qm; copy it again")
    return raw[-32:]
