"""From a meter's samples to a record. The custodian and whoever checks it run the same code."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple

from pydantic import StrictBool

from sledger.protocol.fields import Amount, Hash, Id, Signature, Time, Uint8, json_object
from sledger.protocol.listings import Machine
from sledger.protocol.records import LeaseLine, Record, Supplement, charge_down, combine, signed_values
from sledger.protocol.samples import Head, InvalidSampleError, Sample, SampleChain
from sledger.protocol.signing import Domain, recover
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


@dataclass(frozen=True)
class LateEvidence(Evidence):
    """A supplement's samples file. Its samples go on from where the chain stood after the record's.

    The meter signed the last head and the whole count, so neither of these two can be made up.
    """

    after_count: Uint8
    after_head: Hash


class Tally(NamedTuple):
    """All that billing needs of some samples, so that an hour can be added up as it arrives."""

    samples: int = 0
    watt_minutes: int = 0
    gpu_minutes: Mapping[bytes, int] = {}

    def plus(self, samples: Iterable[Sample]) -> "Tally":
        count, watt_minutes, gpu_minutes = self.samples, self.watt_minutes, dict(self.gpu_minutes)
        for sample in samples:
            count += 1
            if sample.watts is not None:
                watt_minutes += sample.watts
            for holder, gpus in sample.holders.items():
                gpu_minutes[holder] = gpu_minutes.get(holder, 0) + len(gpus)
        return Tally(count, watt_minutes, gpu_minutes)

    def lines(self, contracts: Mapping[bytes, Terms]) -> tuple[LeaseLine, ...]:
        billed: Counter[Terms] = Counter()
        for holder, minutes in self.gpu_minutes.items():
            if terms := contracts.get(holder):
                billed[terms] += minutes
        lines = (
            LeaseLine(terms.tenant_ref, minutes * MINUTE, terms.rate_usdc_per_gpu_hour)
            for terms, minutes in billed.items()
        )
        return tuple(sorted(lines, key=lambda line: line.tenant_ref))


def bill(
    machine_id: str, site: str, hour_start: int, tally: Tally, lines: tuple[LeaseLine, ...], prev_hash: bytes
) -> Record:
    usage = combine(lines)
    return Record(
        version=1,
        machine_id=machine_id,
        site=site,
        hour_start=hour_start,
        samples=tally.samples,
        gpu_seconds=usage.gpu_seconds,
        energy_wh=tally.watt_minutes // SAMPLES_PER_HOUR,
        rate_usdc_per_gpu_hour=usage.rate,
        gross_usdc=charge_down(usage.gpu_seconds, usage.rate),
        tenant_ref=usage.tenant_ref,
        prev_hash=prev_hash,
    )


def lease_lines(evidence: Evidence) -> tuple[LeaseLine, ...]:
    return Tally().plus(evidence.samples).lines(evidence.contracts)


def build_record(evidence: Evidence, site: str, prev_hash: bytes) -> Record:
    """A supplement, if the evidence is late."""
    tally = Tally().plus(evidence.samples)
    record = bill(
        evidence.machine_id, site, evidence.hour_start, tally, tally.lines(evidence.contracts), prev_hash
    )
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
    head = reduce(chain.extend, evidence.samples, start)
    meter = machine.meter_key_at(evidence.hour_start)
    if recover(chain.checkpoint(head, ended=evidence.ended), evidence.signature or b"") != meter:
        raise InvalidSampleError(f"the listed meter {meter} did not sign them")
    return head
