"""A record: what one machine did in one hour. Also its supplement, and a correction of both."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from operator import attrgetter
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from sledger.protocol.fields import (
    ZERO_HASH,
    Address,
    Amount,
    Hash,
    Id,
    Signature,
    Time,
    Uint8,
    Uint32,
    id_hash,
    json_object,
    keccak,
)
from sledger.protocol.signing import Domain, Key, abi_words
from sledger.protocol.units import HOUR, MAX_RATE, MINUTE

MAX_REASON_LENGTH = 200

_FIELDS = (
    "uint8 version,string machineId,string site,uint64 hourStart,uint8 samples,uint32 gpuSeconds,"
    "uint32 energyWh,uint64 rateUsdcPerGpuHour,uint64 grossUsdc,bytes32 tenantRef,bytes32 prevHash"
)
# The members of each EIP-712 type.
SIGNED_FIELDS = {"Record": _FIELDS, "Supplement": _FIELDS, "Correction": f"{_FIELDS},string reason"}
_TYPEHASHES = {name: keccak(f"{name}({members})".encode()) for name, members in SIGNED_FIELDS.items()}


@json_object
@dataclass(frozen=True)
class Record:
    """The signed fields. Their types fit the contract's; whether they obey the rules is a verdict."""

    # The EIP-712 type that it is signed as.
    TYPE: ClassVar[str] = "Record"

    version: Uint8
    machine_id: Id
    site: Id
    hour_start: Time
    samples: Uint8
    gpu_seconds: Uint32
    energy_wh: Uint32
    rate_usdc_per_gpu_hour: Amount
    gross_usdc: Amount
    tenant_ref: Hash
    prev_hash: Hash


@dataclass(frozen=True)
class SignedRecord(Record):
    """A record file. `custodian` is not signed: it only says whom to expect."""

    custodian: Address
    signature: Signature


@dataclass(frozen=True)
class Supplement(Record):
    """Counts only the added minutes. `prev_hash` is the hash of the record that it adds to."""

    TYPE = "Supplement"


@dataclass(frozen=True)
class SignedSupplement(SignedRecord):
    """A supplement file. `batch` is not signed: it only says where to look."""

    TYPE = "Supplement"

    batch: Uint32


@dataclass(frozen=True)
class Correction(Record):
    """Bills the whole hour anew. `prev_hash` is the hash of the hour's record, unless that is void."""

    TYPE = "Correction"

    reason: Annotated[str, Field(min_length=1, max_length=MAX_REASON_LENGTH)]


@dataclass(frozen=True)
class SignedCorrection(SignedRecord, Correction):
    """A correction file."""

    batch: Uint32


# What a batch holds.
Batched = SignedSupplement | SignedCorrection

_SIGNED = attrgetter(*(field.name for field in fields(Record)))


def signed_values(record: Record) -> tuple[Any, ...]:
    """The signed fields, in their order, but for a correction's reason."""
    return tuple(_SIGNED(record))


def record_hash(record: Record, domain: Domain) -> bytes:
    version, machine_id, site, *rest = _SIGNED(record)
    if isinstance(record, Correction):
        rest.append(keccak(record.reason.encode()))
    return domain.digest(_TYPEHASHES[record.TYPE], version, id_hash(machine_id), id_hash(site), *rest)


def with_signature(
    record: Record, custodian: str, signature: bytes, batch: int | None = None
) -> SignedRecord:
    """A record's file or, given its batch, a supplement's or a correction's."""
    values: list[Any] = [*signed_values(record), custodian, signature]
    if batch is None:
        return SignedRecord(*values)
    values.append(batch)
    if isinstance(record, Correction):
        values.insert(-3, record.reason)
        return SignedCorrection(*values)
    return SignedSupplement(*values)


def sign_record(record: Record, domain: Domain, key: Key, batch: int | None = None) -> SignedRecord:
    return with_signature(record, key.address, key.sign(record_hash(record, domain)), batch)


def charge_down(gpu_seconds: int, rate_per_gpu_hour: int) -> int:
    return gpu_seconds * rate_per_gpu_hour // HOUR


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
