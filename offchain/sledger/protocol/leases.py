"""Lease lines: each tenant's part of a record."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from sledger.protocol.fields import ZERO_HASH, Amount, Hash, Uint32, json_object, keccak
from sledger.protocol.records import Record
from sledger.protocol.signing import abi_words
from sledger.protocol.units import MAX_RATE, MINUTE


@json_object
@dataclass(frozen=True)
class LeaseLine:
    tenant_ref: Hash
    gpu_seconds: Uint32
    rate_usdc_per_gpu_hour: Amount


class Usage(NamedTuple):
    """What a record says of its lines."""

    tenant_ref: bytes
    gpu_seconds: int
    rate: int


def tenant_ref(salt: bytes, contract: bytes) -> bytes:
    """Only who holds the 32-byte salt can tell which rental contract a ref stands for."""
    return keccak(salt + contract)


def combine(lines: Sequence[LeaseLine]) -> Usage:
    if not lines:
        return Usage(ZERO_HASH, 0, 0)
    gpu_seconds = sum(line.gpu_seconds for line in lines)
    mean_rate_down = sum(line.gpu_seconds * line.rate_usdc_per_gpu_hour for line in lines) // gpu_seconds
    ref = lines[0].tenant_ref if len(lines) == 1 else keccak(_abi_encode(lines))
    return Usage(ref, gpu_seconds, mean_rate_down)


def lines_match(lines: Sequence[LeaseLine], record: Record) -> bool:
    refs = [ZERO_HASH, *(line.tenant_ref for line in lines)]
    return (
        all(earlier < later for earlier, later in pairwise(refs))
        and all(line.gpu_seconds > 0 and line.gpu_seconds % MINUTE == 0 for line in lines)
        and all(line.rate_usdc_per_gpu_hour <= MAX_RATE for line in lines)
        and combine(lines) == (record.tenant_ref, record.gpu_seconds, record.rate_usdc_per_gpu_hour)
    )


def _abi_encode(lines: Sequence[LeaseLine]) -> bytes:
    offset = 32
    return abi_words(offset, len(lines)) + b"".join(
        abi_words(line.tenant_ref, line.gpu_seconds, line.rate_usdc_per_gpu_hour) for line in lines
    )
