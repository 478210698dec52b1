"""From a meter's samples to a record. The custodian and whoever checks it run the same code."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Literal

from pydantic import StrictBool

from sledger.protocol.fields import Amount, Hash, Id, Signature, Time, json_object
from sledger.protocol.leases import LeaseLine, combine
from sledger.protocol.listings import Machine
from sledger.protocol.records import Record, charge_down
from sledger.protocol.samples import InvalidSampleError, Sample, SampleChain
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


def lease_lines(evidence: Evidence) -> tuple[LeaseLine, ...]:
    gpu_minutes: Counter[Terms] = Counter()
    for sample in evidence.samples:
        for holder, gpus in sample.holders.items():
            if terms := evidence.contracts.get(holder):
                gpu_minutes[terms] += len(gpus)
    lines = (
        LeaseLine(terms.tenant_ref, minutes * MINUTE, terms.rate_usdc_per_gpu_hour)
        for terms, minutes in gpu_minutes.items()
    )
    return tuple(sorted(lines, key=lambda line: line.tenant_ref))


def build_record(evidence: Evidence, site: str, prev_hash: bytes) -> Record:
    usage = combine(lease_lines(evidence))
    watt_minutes = sum(sample.watts for sample in evidence.samples if sample.watts is not None)
    return Record(
        version=1,
        machine_id=evidence.machine_id,
        site=site,
        hour_start=evidence.hour_start,
        samples=len(evidence.samples),
        gpu_seconds=usage.gpu_seconds,
        energy_wh=watt_minutes // SAMPLES_PER_HOUR,
        rate_usdc_per_gpu_hour=usage.rate,
        gross_usdc=charge_down(usage.gpu_seconds, usage.rate),
        tenant_ref=usage.tenant_ref,
        prev_hash=prev_hash,
    )


def require_meter_signature(evidence: Evidence, domain: Domain, machine: Machine) -> None:
    """Raise InvalidSampleError unless the machine's meter signed exactly this. Silence needs no signature."""
    if not evidence.samples and not evidence.ended and evidence.signature is None:
        return
    chain = SampleChain(domain, machine.machine_id, evidence.hour_start, machine.gpus)
    head = reduce(chain.extend, evidence.samples, chain.start())
    if not machine.serves(machine.site, evidence.hour_start):
        raise InvalidSampleError("they are of an hour in which the machine did not serve")
    meter = machine.meter_key_at(evidence.hour_start)
    if recover(chain.checkpoint(head, ended=evidence.ended), evidence.signature or b"") != meter:
        raise InvalidSampleError(f"the listed meter {meter} did not sign them")
