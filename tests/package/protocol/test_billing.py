import json
from dataclasses import astuple, replace

import pytest
from eth_abi import encode as abi_encode
from eth_utils import keccak

from sledger.protocol.billing import (
    Evidence,
    LateEvidence,
    Sums,
    Terms,
    build_record,
    lease_lines,
    require_meter_signature,
)
from sledger.protocol.codec import decode
from sledger.protocol.fields import ZERO_HASH, parse_hash
from sledger.protocol.listings import Machine, MeterKey
from sledger.protocol.records import LeaseLine, Record, Supplement, combine, lines_match, tenant_ref
from sledger.protocol.samples import InvalidSampleError, Readings, Sample, SampleChain
from sledger.protocol.signing import Key
from tests.support.shared import ROOT
from tests.support.vectors import CUSTODIAN, DOMAIN, RECORDS

VECTOR = json.loads((ROOT / "tests/vectors/samples.json").read_text())
SIGNED = decode(Evidence, json.dumps(VECTOR["file"]), "vector")
START, HEADS = SIGNED.hour_start, [parse_hash(head) for head in VECTOR["heads"]]
MACHINE = Machine("sled", "IAD-4", 2, START, None, "in-service", "H100", (MeterKey(VECTOR["meter"], START),))
LATE = LateEvidence(**vars(SIGNED) | {"samples": SIGNED.samples[1:]}, after_count=1, after_head=HEADS[1])
SILENT = replace(SIGNED, samples=(), ended=False, signature=None)
LOW, HIGH = b"\1" * 32, b"\2" * 32


@pytest.mark.parametrize("evidence", [SIGNED, LATE])
def test_require_meter_signature__whole_hour_or_its_late_part__reaches_the_vectors_head(evidence):
    assert require_meter_signature(evidence, DOMAIN, MACHINE) == (HEADS[2], 2, 6)


def test_require_meter_signature__silence__needs_none():
    assert require_meter_signature(SILENT, DOMAIN, MACHINE) is None


@pytest.mark.parametrize(
    "evidence",
    [
        replace(SIGNED, ended=False),
        replace(SIGNED, samples=SIGNED.samples[:1]),
        replace(SIGNED, hour_start=START + 3600),
        replace(SILENT, samples=SIGNED.samples),
        replace(SILENT, ended=True),
        replace(SILENT, signature=SIGNED.signature),
        replace(LATE, after_count=2),
        replace(LATE, after_head=HEADS[0]),
    ],
)
def test_require_meter_signature__anything_changed__names_the_meter_that_did_not_sign(evidence):
    with pytest.raises(InvalidSampleError, match=f"meter {VECTOR['meter']} did not sign"):
        require_meter_signature(evidence, DOMAIN, MACHINE)


def test_require_meter_signature__hour_before_enrolment__says_so():
    with pytest.raises(InvalidSampleError, match=r"^they are of an hour in which the machine did not serve"):
        require_meter_signature(SIGNED, DOMAIN, replace(MACHINE, first_hour=START + 3600))


def test_require_meter_signature__late_sample_after_five_others__may_be_of_minute_five_but_no_earlier():
    meter, chain = Key(b"\7" * 32), SampleChain(DOMAIN, "sled", START, 2)
    machine = replace(MACHINE, meter_keys=(MeterKey(meter.address, START),))
    head = chain.extend(chain.start()._replace(hash=LOW, length=5), SIGNED.samples[0])
    signature = meter.sign(chain.checkpoint(head, ended=True))
    late = replace(LATE, samples=SIGNED.samples[:1], after_count=5, after_head=LOW, signature=signature)

    assert require_meter_signature(late, DOMAIN, machine) == head
    with pytest.raises(InvalidSampleError, match="minute 5 does not come after minute 5"):
        require_meter_signature(replace(late, after_count=6), DOMAIN, machine)


def test_build_record__the_vectors_samples__bills_only_the_holder_with_a_contract():
    ref = b"\3" * 32

    assert build_record(SIGNED, "IAD-4", LOW) == Record(
        1, "sled", "IAD-4", START, 2, 120, 16, 900_000, 30_000, ref, LOW
    )
    assert build_record(LATE, "IAD-4", LOW) == Supplement(
        1, "sled", "IAD-4", START, 1, 60, 0, 900_000, 15_000, ref, LOW
    )


def test_tally__added_in_parts__equals_the_whole_and_leaves_the_parts_alone():
    first = Sums().plus(Readings.of(SIGNED.samples[:1]))

    assert first.plus(Readings.of(SIGNED.samples[1:])) == (2, 1006, {LOW: 2, HIGH: 1})
    assert first == (1, 1006, {LOW: 1})


def test_lease_lines__holders_in_another_order_than_their_refs__are_sorted_by_ref():
    sample = Sample(0, None, None, None, {LOW: (0, 1), HIGH: (2,)}, ())
    hour = replace(SIGNED, samples=(sample,), contracts={LOW: Terms(HIGH, 5), HIGH: Terms(LOW, 7)})

    assert lease_lines(hour) == (LeaseLine(LOW, 60, 7), LeaseLine(HIGH, 120, 5))


def test_combine__no_one_or_two_lines__follows_the_published_table():
    lines = [LeaseLine(LOW, 60, 10), LeaseLine(HIGH, 120, 20)]
    encoded = abi_encode(["(bytes32,uint32,uint64)[]"], [list(map(astuple, lines))])

    assert combine([]) == (ZERO_HASH, 0, 0)
    assert combine(lines[:1]) == (LOW, 60, 10)
    assert combine(lines) == (keccak(encoded), 180, 16)


@pytest.mark.parametrize(
    ("lines", "allowed"),
    [
        ([], True),
        ([(LOW, 60, 10**10), (HIGH, 60, 0)], True),
        ([(LOW, 60, 10**10 + 1), (HIGH, 60, 0)], False),
        ([(HIGH, 60, 1), (LOW, 60, 1)], False),
        ([(LOW, 60, 1), (LOW, 60, 1)], False),
        ([(ZERO_HASH, 60, 1)], False),
        ([(LOW, 0, 1), (HIGH, 60, 1)], False),
        ([(LOW, 30, 1), (HIGH, 30, 1)], False),
    ],
)
def test_lines_match__record_that_was_made_from_them__needs_each_rule_kept(lines, allowed):
    lines = [LeaseLine(*line) for line in lines]
    ref, seconds, rate = combine(lines)
    record = replace(RECORDS[0], tenant_ref=ref, gpu_seconds=seconds, rate_usdc_per_gpu_hour=rate)

    assert lines_match(lines, record) is allowed
    for change in ({"tenant_ref": b"\7" * 32}, {"gpu_seconds": 6000}, {"rate_usdc_per_gpu_hour": 77}):
        assert not lines_match(lines, replace(record, **change))


def test_tenant_ref__is_the_hash_of_the_salt_and_then_the_contract():
    assert tenant_ref(CUSTODIAN.secret, b"terms") == keccak(CUSTODIAN.secret + b"terms")
