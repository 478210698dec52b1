"""The checks of `Ledger.checkRecord`, in its order."""

from collections.abc import Sequence
from enum import IntEnum

from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import SignedRecord, charge_down, record_hash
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

    if hour is None:
        return Verdict.HourNotPosted
    if hour.voided:
        return Verdict.HourVoid

    digest = record_hash(record, domain)
    signer = recover(digest, record.signature)
    if signer is None:
        return Verdict.MalformedSignature
    if signer != hour.key:
        return Verdict.WrongSigner

    if not includes(hour.summary.root, hour.summary.record_count, index, leaf_hash(digest), proof):
        return Verdict.BadProof
    return Verdict.Valid
