"""Python and the Ledger give the same verdict on every input."""

from collections import Counter
from dataclasses import astuple, replace
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sledger.demo.chain import DevChain, anvil
from sledger.protocol.fields import keccak, pack_id, parse_hash
from sledger.protocol.listings import summarise
from sledger.protocol.records import Record, SignedRecord, charge_down, record_hash, sign_record
from sledger.protocol.signing import CURVE_ORDER, Key
from sledger.protocol.tree import Tree
from sledger.protocol.units import HOUR, MAX_RATE
from sledger.protocol.verdicts import Verdict, check_record, energy_ceiling
from tests.support import vectors
from tests.support.sites import START
from tests.support.vectors import CUSTODIAN, RECORDS, development_key, published_example

SITE, FIRST_HOUR = "IAD-4", RECORDS[0].hour_start
GPUS = {record.machine_id: 8 for record in RECORDS}
# These join in the second hour. The last leaves after it.
LATER = {"a": 1, "b" * 32: 64, "c.d_e-f": 4, "leaves": 2}
STOLEN, STRANGER = Key(keccak(b"stolen")), Key(keccak(b"stranger"))
VOID_HOUR = FIRST_HOUR + 2 * HOUR


class Claim(NamedTuple):
    record: SignedRecord
    index: int
    proof: tuple


class World:
    """The vector's hour, an hour of seven records and a void hour, with room to post more."""

    def __init__(self, chain):
        self.chain, self.governance = chain, development_key(0)
        self.contracts = chain.deploy(self.governance)
        self.registry, self.ledger = self.contracts.registry, self.contracts.ledger
        chain.fund(STOLEN.address)
        self.govern("addSite", pack_id(SITE), FIRST_HOUR, STRANGER.address, CUSTODIAN.address)
        chain.send(self.registry.functions.acceptKey(pack_id(SITE)), CUSTODIAN)
        machines = [(name, gpus, 0) for name, gpus in GPUS.items()]
        machines += [(name, gpus, FIRST_HOUR + HOUR) for name, gpus in LATER.items()]
        self.govern(
            "enrolMachines",
            pack_id(SITE),
            [(pack_id(m), *rest, STRANGER.address, "", []) for m, *rest in machines],
        )
        self.govern("retireMachine", pack_id("leaves"), FIRST_HOUR + HOUR)

        self.claims = self.post(RECORDS, CUSTODIAN)
        self.claims += self.post(self.full_hours(FIRST_HOUR + HOUR, GPUS | LATER), CUSTODIAN)
        self.rotate(STOLEN)
        self.claims += self.post(self.full_hours(VOID_HOUR, self.lasting), STOLEN)
        self.govern("revokeKey", STOLEN.address, 0)
        self.key = development_key(2)
        self.rotate(self.key)
        self.machines = self.registry.machines(SITE)

    @property
    def lasting(self):
        return {name: gpus for name, gpus in (GPUS | LATER).items() if name != "leaves"}

    def govern(self, name, *arguments):
        self.chain.send(self.registry.functions[name](*arguments), self.governance)

    def rotate(self, key):
        self.govern("nameKey", pack_id(SITE), key.address)
        self.chain.send(self.registry.functions.acceptKey(pack_id(SITE)), key)

    def full_hours(self, hour_start, machines):
        return [
            Record(
                1,
                name,
                SITE,
                hour_start,
                60,
                3600 * gpus,
                100_000,
                MAX_RATE,
                MAX_RATE * gpus,
                *[keccak(b"")] * 2,
            )
            for name, gpus in sorted(machines.items())
        ]

    def post(self, records, key):
        domain, hour_start = self.contracts.domain, records[0].hour_start
        tree = Tree([record_hash(record, domain) for record in records])
        self.chain.advance_to(hour_start + HOUR)
        self.ledger.post_hour(SITE, hour_start, summarise(records, tree.root, tree.root), key)
        return [Claim(sign_record(record, domain, key), i, tree.proof(i)) for i, record in enumerate(records)]

    def agreed_verdict(self, claim):
        record = claim.record
        machine = self.machines.get(record.machine_id)
        hour = self.ledger.hour(SITE, record.hour_start) if record.site == SITE else None
        local = check_record(*claim, self.contracts.domain, machine, hour)

        assert self.ledger.check_record(*claim) == local
        call = {"to": self.ledger.contract.address, "data": self.ledger.verify_calldata(*claim)}
        assert int.from_bytes(self.chain.node.web3.eth.call(call)) == (local is Verdict.Valid)
        return local


@pytest.fixture(scope="module")
def world():
    with anvil(START) as url:
        yield World(DevChain.running_at(url))


def unsigned(bits, *near):
    edges = {value + step for value in (0, 2**bits - 1, *near) for step in (-60, -1, 0, 1, 60)}
    return st.sampled_from(sorted(edge for edge in edges if 0 <= edge < 2**bits)) | st.integers(
        0, 2**bits - 1
    )


def ids(real):
    return (
        st.sampled_from([*GPUS, *LATER, SITE, "", real + "\0", real + "x" * 32, real.lower(), "b" * 33])
        | st.text()
    )


hashes = st.binary(min_size=32, max_size=32)


def field_values(record):
    return {
        "version": unsigned(8, 1),
        "machine_id": ids(record.machine_id),
        "site": ids(SITE),
        "hour_start": st.integers(-2, 40).map(lambda n: FIRST_HOUR + n * HOUR)
        | unsigned(64, record.hour_start),
        "samples": unsigned(8, record.samples),
        "gpu_seconds": unsigned(32, record.gpu_seconds, 28_800),
        "energy_wh": unsigned(32, record.energy_wh, energy_ceiling(record.samples)),
        "rate_usdc_per_gpu_hour": unsigned(64, record.rate_usdc_per_gpu_hour, MAX_RATE),
        "gross_usdc": unsigned(64, record.gross_usdc),
        "tenant_ref": hashes,
        "prev_hash": hashes,
    }


def signatures(good):
    r, s, v = good[:32], good[32:64], good[64]
    words = st.sampled_from([0, 1, CURVE_ORDER // 2, CURVE_ORDER // 2 + 1, CURVE_ORDER, 2**256 - 1]).map(
        lambda word: word.to_bytes(32)
    )
    mirrored = r + (CURVE_ORDER - int.from_bytes(s)).to_bytes(32) + bytes([55 - v])
    return st.one_of(
        st.sampled_from([mirrored, good[:64], good + b"\0", b""]),
        st.sampled_from([0, 1, 26, 27, 28, 29, 255]).map(lambda other: r + s + bytes([other])),
        (words | hashes).map(lambda other: other + s + bytes([v])),
        (words | hashes).map(lambda other: r + other + bytes([v])),
        st.binary(max_size=70),
    )


def proofs(good):
    cuts = st.integers(0, len(good))
    return st.one_of(
        cuts.map(lambda cut: good[:cut] + good[cut + 1 :]),
        st.tuples(cuts, hashes).map(lambda edit: (*good[: edit[0]], edit[1], *good[edit[0] :])),
        st.tuples(cuts, hashes).map(lambda edit: (*good[: edit[0]], edit[1], *good[edit[0] + 1 :])),
        st.permutations(good).map(tuple),
    )


def test_hour_vector__on_the_chain__has_its_domain_hashes_and_valid_proofs(world):
    assert world.contracts.domain == vectors.DOMAIN
    assert world.ledger.hour(SITE, FIRST_HOUR).summary.root == parse_hash(vectors.HOUR["root"])
    for record, vector in zip(RECORDS, vectors.HOUR["records"], strict=True):
        claim = Claim(record, vector["index"], tuple(map(parse_hash, vector["proof"])))
        assert world.ledger.functions.recordHash(astuple(record)[:11]).call() == parse_hash(
            vector["recordHash"]
        )
        assert world.agreed_verdict(claim) is Verdict.Valid


def test_published_example__high_s__is_refused_by_both(world):
    assert (
        world.agreed_verdict(world.claims[0]._replace(record=published_example()))
        is Verdict.MalformedSignature
    )


@pytest.mark.parametrize("part", [*field_values(RECORDS[0]), "signature", "index", "proof"])
@settings(max_examples=40)
@given(data=st.data())
def test_check_record__one_part_changed__both_refuse_alike(world, part, data):
    claim = data.draw(st.sampled_from(world.claims))
    if part == "index":
        changed = claim._replace(index=data.draw(st.integers(0, 8) | unsigned(32)))
    elif part == "proof":
        changed = claim._replace(proof=data.draw(proofs(claim.proof)))
    else:
        values = field_values(claim.record) | {"signature": signatures(claim.record.signature)}
        changed = claim._replace(record=replace(claim.record, **{part: data.draw(values[part])}))

    honest = changed == claim and claim.record.hour_start != VOID_HOUR
    assert (world.agreed_verdict(changed) is Verdict.Valid) == honest


@settings(max_examples=25)
@given(data=st.data())
def test_check_record__any_lawful_hour__both_accept(world, data):
    hour_start, records = world.ledger.next_hour(SITE), []
    for name, gpus in sorted(world.lasting.items()):
        samples = data.draw(st.integers(0, 60))
        seconds, rate = 60 * data.draw(st.integers(0, samples * gpus)), data.draw(st.integers(0, MAX_RATE))
        numbers = (samples, seconds, data.draw(st.integers(0, energy_ceiling(samples))), rate)
        refs = data.draw(hashes), data.draw(hashes)
        records.append(Record(1, name, SITE, hour_start, *numbers, charge_down(seconds, rate), *refs))

    assert {world.agreed_verdict(claim) for claim in world.post(records, world.key)} == {Verdict.Valid}


def test_check_record__several_faults_and_a_fresh_signature__both_name_the_same_first(world):
    seen = Counter()

    @settings(max_examples=400)
    @given(data=st.data())
    def agree(data):
        claim = data.draw(st.sampled_from(world.claims))
        values = field_values(claim.record)
        parts = data.draw(st.lists(st.sampled_from(list(values)), max_size=3, unique=True))
        record = replace(claim.record, **{part: data.draw(values[part]) for part in parts})
        # With the gross put right and a real key, the later checks are reached too.
        gross = charge_down(record.gpu_seconds, record.rate_usdc_per_gpu_hour)
        if gross < 2**64 and "gross_usdc" not in parts:
            record = replace(record, gross_usdc=gross)
        record = sign_record(record, world.contracts.domain, data.draw(st.sampled_from([CUSTODIAN, STOLEN])))
        if data.draw(st.integers(0, 4)) == 0:
            record = replace(record, signature=data.draw(signatures(record.signature)))
        seen[world.agreed_verdict(claim._replace(record=record))] += 1

    agree()
    assert len(seen) >= 12, seen


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"version": 2}, Verdict.WrongVersion),
        ({"hour_start": FIRST_HOUR + 60}, Verdict.PartialHour),
        ({"samples": 61}, Verdict.TooManySamples),
        ({"gpu_seconds": 27_361}, Verdict.PartialMinute),
        ({"rate_usdc_per_gpu_hour": MAX_RATE + 1}, Verdict.RateAboveLimit),
        ({"energy_wh": 100_001}, Verdict.EnergyAboveLimit),
        ({"gross_usdc": 6_840_001}, Verdict.WrongGross),
        ({"machine_id": "CR-IAD4-07-04\0"}, Verdict.MachineNotListed),
        ({"samples": 56}, Verdict.AboveCeiling),
        ({"hour_start": FIRST_HOUR + 10_000 * HOUR}, Verdict.HourNotPosted),
        ({"hour_start": VOID_HOUR}, Verdict.HourVoid),
        ({"signature": b""}, Verdict.MalformedSignature),
        ({"energy_wh": 1}, Verdict.WrongSigner),
    ],
)
def test_check_record__each_fault__has_its_own_verdict(world, changes, verdict):
    claim = world.claims[0]

    assert world.agreed_verdict(claim._replace(record=replace(claim.record, **changes))) is verdict
