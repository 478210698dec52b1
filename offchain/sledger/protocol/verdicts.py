"""The Ledger's verdicts, and the parts of its `checkRecord` in their order."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import Record, SignedRecord, charge_down, record_hash
from sledger.protocol.signing import Domain, recover
from sledger.protocol.tree import includes, leaf_hash
from sledger.protocol.units import HOUR, MAX_RATE, MAX_WATTS, MINUTE, SAMPLES_PER_HOUR


class Verdict(IntEnum):
    """Names and numbers are those of the Solidity enum."""

    Valid = 0
    WrongVersion = 1
    PartialHour = 2
    TooManySamples = 3
    PartialMinute = 4
    RateAboveLimit = 5
    EnergyAboveLimit = 6
    WrongGross = 7
    MachineNotListed = 8
    AboveCeiling = 9
    HourNotPosted = 10
    HourVoid = 11
    MalformedSignature = 12
    WrongSigner = 13
    BadProof = 14
    NothingAdded = 15
    BatchNotPosted = 16
    BatchVoid = 17
    WrongOriginal = 18
    OriginalInvalid = 19
    TooManyTogether = 20


class Claim(NamedTuple):
    """A record with its proof in its hour."""

    record: SignedRecord
    position: int
    proof: Sequence[bytes]


def energy_ceiling(samples: int) -> int:
    return MAX_WATTS * samples // SAMPLES_PER_HOUR


def usage_ceiling(samples: int, gpus: int) -> int:
    return MINUTE * samples * gpus


def check_record(
    record: SignedRecord,
    index: int,
    proof: Sequence[bytes],
    domain: Domain,
    machine: Machine | None,
    hour: PostedHour | None,
) -> Verdict:
    """`machine` and `hour` are what the chain holds for the record's machine id, site and hour."""
    if fault := check_rules(record, machine):
        return fault
    if hour is None:
        return Verdict.HourNotPosted
    if hour.voided:
        return Verdict.HourVoid
    digest = record_hash(record, domain)
    return check_signer(digest, record.signature, hour) or check_proof(digest, index, proof, hour)


def machine_hour(record: Record) -> tuple[str, str, int]:
    return record.machine_id, record.site, record.hour_start


def check_rules(record: Record, machine: Machine | None) -> Verdict:
    if record.version != 1:
        return Verdict.WrongVersion
    if record.hour_start % HOUR:
        return Verdict.PartialHour
    if record.samples > SAMPLES_PER_HOUR:
        return Verdict.TooManySamples
    if record.gpu_seconds % MINUTE:
        return Verdict.PartialMinute
    if record.rate_usdc_per_gpu_hour > MAX_RATE:
        return Verdict.RateAboveLimit
    if record.energy_wh > energy_ceiling(record.samples):
        return Verdict.EnergyAboveLimit
    if record.gross_usdc != charge_down(record.gpu_seconds, record.rate_usdc_per_gpu_hour):
        return Verdict.WrongGross
    if machine is None or not machine.serves(record.site, record.hour_start):
        return Verdict.MachineNotListed
    if record.gpu_seconds > usage_ceiling(record.samples, machine.gpus):
        return Verdict.AboveCeiling
    return Verdict.Valid


def check_signer(digest: bytes, signature: bytes, post: PostedHour) -> Verdict:
    signer = recover(digest, signature)
    if signer is None:
        return Verdict.MalformedSignature
    return Verdict.Valid if signer == post.key else Verdict.WrongSigner


def check_proof(digest: bytes, index: int, proof: Sequence[bytes], post: PostedHour) -> Verdict:
    included = includes(post.summary.root, post.summary.record_count, index, leaf_hash(digest), proof)
    return Verdict.Valid if included else Verdict.BadProof
