import json
from dataclasses import replace
from functools import reduce
from itertools import accumulate

import pytest
from eth_account.messages import encode_typed_data
from hypothesis import given
from hypothesis import strategies as st

from sledger.protocol.billing import Evidence, Terms, build_record, lease_lines
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import ZERO_HASH, keccak, to_hex
from sledger.protocol.records import LeaseLine, charge_down, lines_match
from sledger.protocol.samples import GpuSample, InvalidSampleError, Readings, Sample, SampleChain
from sledger.protocol.signing import Domain, recover
from sledger.protocol.tree import Tree, includes, leaf_hash
from sledger.protocol.units import MAX_RATE, MAX_WATTS
from sledger.protocol.verdicts import energy_ceiling, usage_ceiling
from tests.support.shared import ROOT
from tests.support.vectors import DOMAIN, HOUR, RECORDS

HOUR_START = RECORDS[0].hour_start
ALICE, BOB, CAROL = (bytes([number]) * 32 for number in (1, 2, 3))
BUSY, UNSEEN = GpuSample(97, 341, 61, "warning", 2), GpuSample(None, None, None, None, None)
SAMPLE = Sample(5, 1006, "pdu", None, {ALICE: (0,)}, (BUSY, UNSEEN))
CHAIN = SampleChain(DOMAIN, "sled", HOUR_START, gpus=2)


def evidence(samples, contracts):
    return Evidence(1, "sled", HOUR_START, True, None, contracts, tuple(samples))


def test_extend__sample__hashes_the_documented_bytes():
    packed = bytes.fromhex(
        f"05 000003ee 00 ff {ALICE.hex()} 61 0155 3d 01 0002 {'00' * 32} ff ffff ff ff ffff"
    )

    assert CHAIN.extend(CHAIN.start(), SAMPLE) == (keccak(CHAIN.start().hash + packed), 1, 5)


def test_extend__sample_of_minute_zero__starts_the_chain():
    assert CHAIN.extend(CHAIN.start(), replace(SAMPLE, minute=0))[1:] == (1, 0)


def test_energy_ceiling__one_sample__is_whole_watt_hours():
    assert energy_ceiling(1) == 1666


def test_start__is_the_eip712_digest_of_an_empty_checkpoint():
    fields = {
        "machineId": "string",
        "hourStart": "uint64",
        "head": "bytes32",
        "count": "uint8",
        "ended": "bool",
    }
    types = {"Checkpoint": [{"name": name, "type": kind} for name, kind in fields.items()]}
    message = dict(zip(fields, ("sled", HOUR_START, ZERO_HASH, 0, False), strict=True))
    typed = encode_typed_data(HOUR["domain"], types, message)

    assert CHAIN.start().hash == keccak(b"\x19\x01" + typed.header + typed.body)


def test_start__other_chain_ledger_machine_or_hour__differs():
    chains = [
        CHAIN,
        replace(CHAIN, domain=Domain(1, DOMAIN.ledger)),
        replace(CHAIN, domain=Domain(DOMAIN.chain_id, "0x" + "11" * 20)),
        replace(CHAIN, machine_id="sled2"),
        replace(CHAIN, hour_start=HOUR_START + 3600),
    ]

    assert len({chain.start().hash for chain in chains}) == len(chains)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"minute": 5}, "does not come after"),
        ({"minute": 4}, "does not come after"),
        ({"gpus": (BUSY,)}, "has 1 GPUs"),
        ({"holders": {ALICE: (2,)}}, "does not exist"),
        ({"holders": {ALICE: (0, 0)}}, "held twice"),
        ({"holders": {ALICE: (0,), BOB: (0,)}}, "held twice"),
        ({"holders": {ZERO_HASH: (0,)}}, "zero"),
        ({"holders": {ALICE: ()}}, "holds nothing"),
        ({"watts": None}, "source"),
    ],
)
def test_extend__invalid_sample__is_refused(changes, cause):
    with pytest.raises(InvalidSampleError, match=cause):
        reduce(CHAIN.extend, [SAMPLE, replace(SAMPLE, **{"minute": 6} | changes)], CHAIN.start())


def test_build_record__the_vectors_mixed_hour__comes_out_of_its_samples():
    vector = RECORDS[1]
    refs = [bytes.fromhex(line["tenantRef"][2:]) for line in HOUR["records"][1]["leases"]]
    contracts = {ALICE: Terms(refs[0], 900_000), BOB: Terms(refs[1], 799_200)}
    # 240 GPU-minutes for one, 71 for the other, and one GPU whose holder has no contract.
    samples = [
        Sample(
            minute,
            2611 if minute else 2600,
            "pdu",
            None,
            {
                ALICE: (0, 1, 2, 3, 4)[: 5 if minute < 12 else 4],
                BOB: (5, 6)[: 2 if minute < 14 else 1],
                CAROL: (7,),
            },
            (BUSY,) * 8,
        )
        for minute in range(57)
    ]

    record = build_record(
        replace(evidence(samples, contracts), machine_id=vector.machine_id), "IAD-4", vector.prev_hash
    )

    assert vars(record).items() <= vars(vector).items()


def test_lease_lines__two_holders_of_one_contract__make_one_line():
    terms = Terms(CAROL, 500_000)
    sample = replace(SAMPLE, holders={ALICE: (0,), BOB: (1,)})

    assert lease_lines(evidence([sample], {ALICE: terms, BOB: terms})) == (LeaseLine(CAROL, 120, 500_000),)


@given(
    minutes=st.lists(
        st.tuples(
            st.none() | st.integers(0, MAX_WATTS),
            st.lists(st.sampled_from([None, ALICE, BOB, CAROL]), min_size=4, max_size=4),
        ),
        max_size=60,
    ),
    rates=st.dictionaries(st.sampled_from([ALICE, BOB, CAROL]), st.integers(0, MAX_RATE)),
)
def test_build_record__any_valid_samples__obeys_the_rules_and_survives_json(minutes, rates):
    samples = [
        Sample(
            minute,
            watts,
            None if watts is None else "pdu",
            None,
            {holder: tuple(i for i in range(4) if held[i] == holder) for holder in held if holder},
            (BUSY,) * 4,
        )
        for minute, (watts, held) in enumerate(minutes)
    ]
    hour = evidence(samples, {holder: Terms(keccak(holder), rate) for holder, rate in rates.items()})

    record, lines = build_record(hour, "IAD-4", ZERO_HASH), lease_lines(hour)

    assert record.gpu_seconds == 60 * sum(holder in rates for _, held in minutes for holder in held)
    assert record.gpu_seconds <= usage_ceiling(record.samples, 4)
    assert record.energy_wh <= energy_ceiling(record.samples)
    assert lines_match(lines, record)
    owed = sum(charge_down(line.gpu_seconds, line.rate_usdc_per_gpu_hour) for line in lines)
    assert abs(record.gross_usdc - owed) <= 5
    assert decode(Evidence, encode(hour), "samples") == hour


@pytest.mark.parametrize("size", range(1, 19))
def test_tree__each_proof__holds_only_at_its_own_index(size):
    entries = [keccak(bytes([number])) for number in range(size)]
    tree = Tree(entries)

    for index, entry in enumerate(entries):
        holds = [
            at for at in range(size + 1) if includes(tree.root, size, at, leaf_hash(entry), tree.proof(index))
        ]
        assert holds == [index]


def test_chain__the_published_vector__gives_its_heads_and_signer():
    vector = json.loads((ROOT / "tests/vectors/samples.json").read_text())
    hour = decode(Evidence, json.dumps(vector["file"]), "vector")

    heads = list(accumulate(hour.samples, CHAIN.extend, initial=CHAIN.start()))

    assert [to_hex(head.hash) for head in heads] == vector["heads"]
    assert to_hex(CHAIN.checkpoint(heads[-1], ended=True)) == vector["signedDigest"]
    assert recover(CHAIN.checkpoint(heads[-1], ended=True), hour.signature) == vector["meter"]


def maybe(values):
    return st.none() | values


ANY_GPU = st.tuples(
    *(maybe(st.integers(0, most)) for most in (100, 10_000, 150)),
    maybe(st.sampled_from(["ok", "warning", "fault", "missing"])),
    maybe(st.sampled_from([0, 1, 255, 65_534])),
)
ANY_SAMPLE = st.builds(
    lambda minute, power, intrusion, holders, gpus: Sample(minute, *power, intrusion, holders, gpus),
    st.integers(0, 59),
    st.sampled_from([(None, None), (0, "pdu"), (100_000, "bmc")] * 9 + [(None, "pdu"), (1, None)]),
    maybe(st.booleans()),
    st.sampled_from([{}, {b"a" * 32: (1,)}, {b"a" * 32: (1,), b"b" * 32: (0,)}] * 9 + [{b"a" * 32: (2,)}]),
    st.tuples(ANY_GPU, ANY_GPU),
)


@given(st.lists(ANY_SAMPLE, max_size=5), st.booleans(), st.sampled_from([2, 2, 2, 3]))
def test_extend_all__any_samples__does_as_extend_does_one_at_a_time(samples, in_order, gpus):
    chain = SampleChain(DOMAIN, "sled", 0, gpus)
    samples = sorted(samples, key=lambda sample: sample.minute) if in_order else samples

    def outcome(extend):
        try:
            return extend(chain.start())
        except InvalidSampleError:
            return "refused"

    assert outcome(lambda start: chain.extend_all(start, samples, Readings.of(samples))) == outcome(
        lambda start: reduce(chain.extend, samples, start)
    )
