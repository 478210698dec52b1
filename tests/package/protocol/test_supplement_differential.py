"""Python and the Ledger give the same verdict on every supplement."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sledger.demo.chain import DevChain, anvil
from sledger.errors import RefusedError
from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.listings import summarise
from sledger.protocol.records import Record, Supplement, charge_down, record_hash, sign_record
from sledger.protocol.tree import Tree
from sledger.protocol.units import MAX_RATE
from sledger.protocol.verdicts import Verdict, energy_ceiling
from tests.package.audit.books import listed_verdict
from tests.package.protocol.test_differential import (
    SITE,
    STRANGER,
    Claim,
    World,
    field_values,
    proofs,
    signatures,
    unsigned,
)
from tests.support.sites import START
from tests.support.vectors import RECORDS, development_key

PARTS = [*field_values(RECORDS[0]), "signature", "index", "proof"]


class Pair(NamedTuple):
    supplement: Claim
    original: Claim


class LateWorld(World):
    """Also an hour of half-full records, a void batch for them, and a good batch under a later key."""

    def __init__(self, chain):
        super().__init__(chain)
        self.machines = self.registry.machines(SITE)
        self.originals = self.post_partial_hour(lambda: 30)
        thief = development_key(3)
        self.rotate(thief)
        self.void = self.post_batch([(self.adding_to(each, 30), each) for each in self.originals], thief)
        self.govern("revokeKey", thief.address, 0)
        self.key = development_key(4)
        self.rotate(self.key)
        self.pairs = self.post_batch([(self.adding_to(each, 30), each) for each in self.originals], self.key)

    def post_partial_hour(self, samples):
        start = self.ledger.next_hour(SITE)
        records = [
            Record(1, name, SITE, start, samples(), 0, 0, 0, 0, ZERO_HASH, ZERO_HASH)
            for name in sorted(self.lasting)
        ]
        return self.post(records, self.key)

    def adding_to(self, original, samples):
        """At every ceiling."""
        record = original.record
        seconds = 60 * samples * self.machines[record.machine_id].gpus
        numbers = samples, seconds, energy_ceiling(samples), MAX_RATE, charge_down(seconds, MAX_RATE)
        prev_hash = record_hash(record, self.contracts.domain)
        return Supplement(1, record.machine_id, SITE, record.hour_start, *numbers, ZERO_HASH, prev_hash)

    def post_batch(self, entries, key):
        domain, number = self.contracts.domain, self.ledger.next_batch(SITE)
        tree = Tree([record_hash(supplement, domain) for supplement, _ in entries])
        summary = summarise([], tree.root, tree.root)._replace(record_count=len(entries))
        self.ledger.post_supplements(SITE, number, summary, key)
        return [
            Pair(Claim(sign_record(supplement, domain, key, number), index, tree.proof(index)), original)
            for index, (supplement, original) in enumerate(entries)
        ]

    def agreed_on(self, pair):
        record, arguments = pair.supplement.record, (*pair.supplement, pair.original)
        posts = self.ledger.hour(SITE, record.hour_start), self.ledger.batch(SITE, record.batch)
        machine = self.machines.get(record.machine_id)
        local = listed_verdict(*arguments, self.contracts.domain, machine, *posts)

        assert self.ledger.check_supplement(*arguments) == local
        call = {"to": self.ledger.contract.address, "data": self.ledger.supplement_calldata(*arguments)}
        assert int.from_bytes(self.chain.node.web3.eth.call(call)) == (local is Verdict.Valid)
        return local


@pytest.fixture(scope="module")
def world():
    with anvil(START) as url:
        yield LateWorld(DevChain.running_at(url))


def changed(data, claim, part):
    if part == "index":
        return claim._replace(index=data.draw(st.integers(0, 8) | unsigned(32)))
    if part == "proof":
        return claim._replace(proof=data.draw(proofs(claim.proof)))
    values = field_values(claim.record) | {
        "signature": signatures(claim.record.signature),
        "batch": unsigned(32, 1, 2),
    }
    return claim._replace(record=replace(claim.record, **{part: data.draw(values[part])}))


@pytest.mark.parametrize(
    ("side", "part"), [("supplement", "batch"), *((side, part) for side in Pair._fields for part in PARTS)]
)
@settings(max_examples=15)
@given(data=st.data())
def test_check_supplement__one_part_changed__both_refuse_alike(world, side, part, data):
    pair = data.draw(st.sampled_from(world.pairs))

    other = pair._replace(**{side: changed(data, getattr(pair, side), part)})

    assert (world.agreed_on(other) is Verdict.Valid) == (other == pair)


@settings(max_examples=15)
@given(data=st.data())
def test_check_supplement__any_split_of_an_hour__both_accept_from_1_added_to_60_in_all(world, data):
    originals = world.post_partial_hour(lambda: data.draw(st.integers(0, 60)))
    counts = [
        data.draw(st.sampled_from([60 - each.record.samples, 61 - each.record.samples]) | st.integers(0, 60))
        for each in originals
    ]
    entries = [(world.adding_to(each, count), each) for each, count in zip(originals, counts, strict=True)]

    for pair in world.post_batch(entries, world.key):
        added = pair.supplement.record.samples
        assert (world.agreed_on(pair) is Verdict.Valid) == (0 < added <= 60 - pair.original.record.samples)


def test_check_supplement__faults_that_were_signed_and_posted__both_name_the_same_first(world):
    seen = Counter()

    @settings(max_examples=120)
    @given(data=st.data())
    def agree(data):
        # The earlier claims are full hours, one of them void.
        original = data.draw(st.sampled_from(world.originals) | st.sampled_from(world.claims))
        supplement = world.adding_to(original, data.draw(st.sampled_from([30, 31, 0])))
        values = field_values(supplement)
        parts = data.draw(st.lists(st.sampled_from(list(values)), max_size=2, unique=True))
        supplement = replace(supplement, **{part: data.draw(values[part]) for part in parts})
        [pair] = world.post_batch([(supplement, original)], world.key)
        seen[world.agreed_on(pair)] += 1

    agree()
    own = {Verdict.NothingAdded, Verdict.WrongOriginal, Verdict.OriginalInvalid, Verdict.TooManyTogether}
    assert own | {Verdict.Valid} <= seen.keys(), seen


def test_check_supplement__void_batch_or_another_key__both_say_so(world):
    supplement, original = world.pairs[0]
    forged = sign_record(supplement.record, world.contracts.domain, STRANGER, supplement.record.batch)

    assert world.agreed_on(world.void[0]) is Verdict.BatchVoid
    assert world.agreed_on(Pair(supplement._replace(record=forged), original)) is Verdict.WrongSigner


def test_post_supplements__refused__says_why_in_words(world):
    summary, following = world.ledger.batch(SITE, 1).summary, world.ledger.next_batch(SITE)

    with pytest.raises(RefusedError, match=f"to post is number {following}, not 1"):
        world.ledger.post_supplements(SITE, 1, summary, world.key)
    with pytest.raises(RefusedError, match=f"Batch {following} has no supplements"):
        world.ledger.post_supplements(SITE, following, summary._replace(record_count=0), world.key)
