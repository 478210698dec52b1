"""From a meter's samples to a record. The custodian and whoever checks it run the same code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from pydantic import StrictBool

from sledger.protocol.fields import Amount, Hash, Id, Signature, Time, Uint8, json_object
from sledger.protocol.listings import Machine
from sledger.protocol.records import (
    Correction,
    LeaseLine,
    Record,
    Supplement,
    charge_down,
    combine,
    signed_values,
)
from sledger.protocol.samples import Head, InvalidSampleError, Readings, Sample, SampleChain
from sledger.protocol.signing import Domain, recover
from sledger.protocol.tallies import Tallies
from sledger.protocol.units import MINUTE, SAMPLES_PER_HOUR


@json_object
@dataclass(frozen=True)
class Terms:
    tenant_ref: Hash
    rate_usdc_per_gpu_hour: Amount


@json_object
@dataclass(frozen=True)
class Evidence:
    """A samples file: what the meter signed, and the terms of those holders that had a contract."""

    version: Literal[1]
    machine_id: Id
    hour_start: Time
    ended: StrictBool
    signature: Signature | None
    contracts: Mapping[Hash, Terms]
    samples: tuple[Sample, ...]
    # Those that end with this hour, and any of earlier hours that came too late for their own.
    tallies: Tallies = field(default=(), kw_only=True)

    @cached_property
    def readings(self) -> Readings:
        return Readings.of(self.samples)


@dataclass(frozen=True)
class LateEvidence(Evidence):
    """A supplement's samples file. Its samples go on from where the chain stood after the record's.

    The meter signed the last head and the whole count, so neither of these two can be made up.
    """

    after_count: Uint8
    after_head: Hash


class Sums(NamedTuple):
    """All that billing needs of some samples, so that an hour can be added up as it arrives."""

    samples: int = 0
    watt_minutes: int = 0
    gpu_minutes: Mapping[bytes, int] = {}

    def plus(self, readings: Readings) -> "Sums":
        gpu_minutes = dict(self.gpu_minutes)
        for holders, minutes in readings.holders:
            for holder, gpus in holders.items():
                gpu_minutes[holder] = gpu_minutes.get(holder, 0) + minutes * len(gpus)
        watt_minutes = self.watt_minutes + sum(filter(None, readings.outlet_watts))
        return Sums(self.samples + len(readings.minutes), watt_minutes, gpu_minutes)

    def lines(self, contracts: Mapping[bytes, Terms]) -> tuple[LeaseLine, ...]:
        seconds: dict[tuple[bytes, int], int] = {}
        for holder, minutes in self.gpu_minutes.items():
            if terms := contracts.get(holder):
                key = terms.tenant_ref, terms.rate_usdc_per_gpu_hour
                seconds[key] = seconds.get(key, 0) + minutes * MINUTE
        return tuple([LeaseLine(ref, seconds[ref, rate], rate) for ref, rate in sorted(seconds)])


def bill(
    machine_id: str, site: str, hour_start: int, sums: Sums, lines: tuple[LeaseLine, ...], prev_hash: bytes
) -> Record:
    usage = combine(lines)
    return Record(
        version=1,
        machine_id=machine_id,
        site=site,
        hour_start=hour_start,
        samples=sums.samples,
        gpu_seconds=usage.gpu_seconds,
        energy_wh=sums.watt_minutes // SAMPLES_PER_HOUR,
        rate_usdc_per_gpu_hour=usage.rate,
        gross_usdc=charge_down(usage.gpu_seconds, usage.rate),
        tenant_ref=usage.tenant_ref,
        prev_hash=prev_hash,
    )


def lease_lines(evidence: Evidence) -> tuple[LeaseLine, ...]:
    return Sums().plus(evidence.readings).lines(evidence.contracts)


def build_record(evidence: Evidence, site: str, prev_hash: bytes, reason: str | None = None) -> Record:
    """A supplement if the evidence is late, and a correction if there is a reason."""
    sums = Sums().plus(evidence.readings)
    record = bill(
        evidence.machine_id, site, evidence.hour_start, sums, sums.lines(evidence.contracts), prev_hash
    )
    if reason:
        return Correction(**vars(record), reason=reason)
    return Supplement(*signed_values(record)) if isinstance(evidence, LateEvidence) else record


def require_meter_signature(evidence: Evidence, domain: Domain, machine: Machine) -> Head | None:
    """Raise InvalidSampleError unless the machine's meter signed exactly this. Silence needs no signature."""
    if not evidence.samples and not evidence.ended and evidence.signature is None:
        return None
    if not machine.serves(machine.site, evidence.hour_start):
        raise InvalidSampleError("they are of an hour in which the machine did not serve")
    chain = SampleChain(domain, machine.machine_id, evidence.hour_start, machine.gpus)
    start = chain.start()
    if isinstance(evidence, LateEvidence):
        start = Head(evidence.after_head, evidence.after_count, minute=evidence.after_count - 1)
    head = chain.extend_all(start, evidence.samples, evidence.readings)
    meter = machine.meter_key_at(evidence.hour_start)
    if recover(chain.checkpoint(head, ended=evidence.ended), evidence.signature or b"") != meter:
        raise InvalidSampleError(f"the listed meter {meter} did not sign them")
    return head
