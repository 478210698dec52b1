"""A record: what one machine did in one hour."""

from dataclasses import dataclass, fields

from sledger.protocol.fields import (
    Address,
    Amount,
    Hash,
    Id,
    Signature,
    Time,
    Uint8,
    Uint32,
    json_object,
    keccak,
)
from sledger.protocol.signing import Domain, Key
from sledger.protocol.units import HOUR

_TYPEHASH = keccak(
    b"Record(uint8 version,string machineId,string site,uint64 hourStart,uint8 samples,uint32 gpuSeconds,"
    b"uint32 energyWh,uint64 rateUsdcPerGpuHour,uint64 grossUsdc,bytes32 tenantRef,bytes32 prevHash)"
)


@json_object
@dataclass(frozen=True)
class Record:
    """The signed fields. Their types fit the contract's; whether they obey the rules is a verdict."""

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


def record_hash(record: Record, domain: Domain) -> bytes:
    return domain.digest(
        _TYPEHASH,
        record.version,
        keccak(record.machine_id.encode()),
        keccak(record.site.encode()),
        record.hour_start,
        record.samples,
        record.gpu_seconds,
        record.energy_wh,
        record.rate_usdc_per_gpu_hour,
        record.gross_usdc,
        record.tenant_ref,
        record.prev_hash,
    )


def sign_record(record: Record, domain: Domain, key: Key) -> SignedRecord:
    unsigned = {field.name: getattr(record, field.name) for field in fields(Record)}
    return SignedRecord(**unsigned, custodian=key.address, signature=key.sign(record_hash(record, domain)))


def charge_down(gpu_seconds: int, rate_per_gpu_hour: int) -> int:
    return gpu_seconds * rate_per_gpu_hour // HOUR
