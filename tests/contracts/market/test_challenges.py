import pytest

from sledger.protocol.fields import ZERO_HASH, keccak
from sledger.protocol.records import record_hash
from sledger.protocol.units import HOUR, MAX_RATE
from tests.contracts.calls import events, plain, refusal
from tests.contracts.helpers import (
    MACHINE,
    MACHINE_IDS,
    OTHER_SITE,
    SITE,
    WEEK,
    Enrolment,
    domain_of,
    logged,
    make_record,
    make_records,
    mine_at,
    pack,
    rotate,
)
from tests.contracts.market.helpers import BOND, leaf

BROKEN_RULE, DUPLICATE, BROKEN_CHAIN = range(3)
NO_FAULT = ("NoFault",)
WRONG_HASH = keccak(b"another record")


@pytest.fixture
def post_leaves(post_records):
    return lambda *arguments, **options: [
        [leaf(each) for each in evidence] for evidence in post_records(*arguments, **options)
    ]


@pytest.fixture
def following(ledger):
    """The next hour's records, each chained to its machine's unless another `prevHash` is given."""

    def following(records, *prev_hashes):
        hashes = [
            *prev_hashes,
            *(record_hash(each, domain_of(ledger)) for each in records[len(prev_hashes) :]),
        ]
        return [
            make_record(record.hour_start + HOUR, record.machine_id, prev_hash=prev_hash)
            for record, prev_hash in zip(records, hashes, strict=True)
        ]

    return following


def with_first(hour_start, /, **changes):
    return [make_record(**{"hour_start": hour_start} | changes), *make_records(hour_start)[1:]]


def test_challenge_record__inflated_gross__slashes_a_tenth_and_rewards_a_fifth_of_that(
    market, challenges, post_leaves, operator, treasury, stranger, hour
):
    [(bad, *_)] = post_leaves(hour, with_first(hour, gross_usdc=6_840_001))
    assert not challenges.isSlashed(SITE, hour)

    assert logged(challenges.challengeRecord(SITE, hour, bad, sender=stranger)) == [
        ("Challenged", SITE, hour, stranger, BROKEN_RULE),
        ("Slashed", SITE, stranger, 100_000_000, 20_000_000),
    ]

    balances = [plain(market.getBalance(account)) for account in (stranger, treasury, operator)]
    assert balances == [(20_000_000, 0), (80_000_000, 0), (0, 900_000_000)]
    assert market.getBond(SITE).amount == 900_000_000
    assert challenges.isSlashed(SITE, hour)


def test_challenge_record__each_broken_rule__is_a_fault(
    challenges, registry, post_leaves, governance, operator, stranger, hour
):
    registry.addSite(OTHER_SITE, 0, operator, stranger, sender=governance)
    registry.enrolMachines(OTHER_SITE, [Enrolment(pack("foreign"))], sender=governance)
    faults = [
        {"prev_hash": WRONG_HASH},
        {"version": 2},
        {"samples": 61},
        {"gpu_seconds": 61},
        {"gpu_seconds": 28_860},
        {"samples": 56},
        {"rate_usdc_per_gpu_hour": MAX_RATE + 1},
        {"energy_wh": 100_001},
        {"gross_usdc": 6_839_999},
        {"machine_id": "unlisted"},
        {"machine_id": MACHINE_IDS[0] + "\0"},
        {"machine_id": "foreign"},
        {"machine_id": "foreign", "site": "FRA-1"},
        {"site": "FRA-1"},
        {"hour_start": hour},
        {"hour_start": hour + 15 * HOUR + 1},
    ]

    posted = post_leaves(hour, *(with_first(hour + n * HOUR, **fault) for n, fault in enumerate(faults)))

    for n, (bad, *_) in enumerate(posted):
        assert refusal(challenges.challengeRecord, SITE, hour + n * HOUR, bad, sender=stranger) is None, (
            faults[n]
        )


def test_challenge_duplicate__one_machine_twice__slashes_once_for_the_hour(
    challenges, post_leaves, stranger, hour
):
    records = [make_record(hour), make_record(hour, MACHINE_IDS[1], version=2), make_record(hour)]
    [(one, broken, other)] = post_leaves(hour, records)

    receipt = challenges.challengeDuplicate(SITE, hour, other, one, sender=stranger)

    assert events(receipt, "Challenged") == [(SITE, hour, stranger, DUPLICATE)]
    assert events(receipt, "Slashed") == [(SITE, stranger, BOND // 10, BOND // 50)]
    assert refusal(challenges.challengeDuplicate, SITE, hour, one, other) == ("AlreadySlashed", SITE, hour)
    assert refusal(challenges.challengeRecord, SITE, hour, broken) == ("AlreadySlashed", SITE, hour)


def test_challenge_chain__wrong_or_zero_prev_hash__slashes_the_later_hour(
    challenges, post_leaves, following, stranger, hour
):
    records = make_records(hour)
    before, after = post_leaves(hour, records, following(records, WRONG_HASH, ZERO_HASH))
    assert refusal(challenges.challengeChain, SITE, hour + HOUR, after[1], before[1], sender=stranger) is None

    receipt = challenges.challengeChain(SITE, hour + HOUR, after[0], before[0], sender=stranger)

    assert events(receipt, "Challenged") == [(SITE, hour + HOUR, stranger, BROKEN_CHAIN)]
    assert [challenges.isSlashed(SITE, each) for each in (hour, hour + HOUR)] == [False, True]


def test_challenge__honest_hours_across_a_rotation_and_a_retirement__finds_no_fault(
    challenges, registry, vouch, post_leaves, following, governance, successor, hour
):
    at_limits = {"gpu_seconds": 28_800, "energy_wh": 100_000, "rate_usdc_per_gpu_hour": MAX_RATE}
    records = with_first(hour, **at_limits)
    records[1] = make_record(hour, MACHINE_IDS[1], (), samples=0, energy_wh=0)
    registry.retireMachine(MACHINE, hour + HOUR, sender=governance)
    registry.enrolMachines(SITE, [Enrolment(pack("sled-4"))], sender=governance)
    [before] = post_leaves(hour, records)
    rotate(registry, governance, successor)
    vouch(successor)
    mine_at(hour + 5 * HOUR)
    later = hour + HOUR
    [after] = post_leaves(later, [*following(records), make_record(later, "sled-4")], key=successor)

    for hour_start, leaves in ((hour, before), (later, after)):
        assert {refusal(challenges.challengeRecord, SITE, hour_start, each) for each in leaves} == {NO_FAULT}
    for other in before:
        assert refusal(challenges.challengeDuplicate, SITE, hour, before[0], other) == NO_FAULT
        for each in (after[0], after[3]):
            assert refusal(challenges.challengeChain, SITE, later, each, other) == NO_FAULT


def test_challenge__leaf_not_where_it_is_said_to_be__reverts(challenges, post_leaves, following, hour):
    records = make_records(hour)
    second = following(records)
    before, after, third = post_leaves(hour, records, second, following(second))
    record, index, proof = before[0]
    absent = "NotInHour", SITE, hour

    assert refusal(challenges.challengeRecord, SITE, hour, ((2, *record[1:]), index, proof)) == absent
    assert refusal(challenges.challengeRecord, SITE, hour, after[0]) == absent
    assert refusal(challenges.challengeRecord, OTHER_SITE, hour, before[0]) == ("NotInHour", OTHER_SITE, hour)
    for start in (hour + 1, hour + 3 * HOUR):
        assert refusal(challenges.challengeRecord, SITE, start, before[0]) == ("NotInHour", SITE, start)
    # One leaf must not pass as two by claiming a second place.
    for twin in (after[0], (record, 1, proof), (record, 4, proof), (before[2][0], 3, before[2][2])):
        assert refusal(challenges.challengeDuplicate, SITE, hour, before[0], twin) == absent
        assert refusal(challenges.challengeDuplicate, SITE, hour, twin, before[2]) == absent
    skipping = refusal(challenges.challengeChain, SITE, hour + 2 * HOUR, third[0], before[0])
    assert skipping == ("NotInHour", SITE, hour + HOUR)
    assert refusal(challenges.challengeChain, SITE, hour + HOUR, third[0], before[0]) == skipping


@pytest.mark.parametrize(("wait", "expected"), [(WEEK, None), (WEEK + 1, NO_FAULT)])
def test_challenge_chain__any_prev_hash__is_excused_only_after_a_final_hour(
    challenges, post_leaves, following, stranger, hour, wait, expected
):
    records = make_records(hour)
    [before] = post_leaves(hour, records)
    mine_at(hour + HOUR + wait)
    [after] = post_leaves(hour + HOUR, following(records, ZERO_HASH, WRONG_HASH))

    found = [
        refusal(challenges.challengeChain, SITE, hour + HOUR, after[n], before[n], sender=stranger)
        for n in (0, 1)
    ]

    assert found == [expected, expected]


def test_challenge_chain__hour_before_is_of_a_key_that_was_not_vouched_for__is_no_fault(
    challenges, registry, vouch, post_leaves, following, governance, successor, hour
):
    records = make_records(hour)
    rotate(registry, governance, successor)
    [before] = post_leaves(hour, records, key=successor)
    mine_at(hour + HOUR + 1)
    vouch(successor)

    [after] = post_leaves(hour + HOUR, following(records, WRONG_HASH), key=successor)

    assert refusal(challenges.challengeChain, SITE, hour + HOUR, after[0], before[0]) == NO_FAULT


def test_challenge__hour_made_void__excuses_its_links_and_nothing_else(
    challenges, registry, vouch, post_leaves, following, governance, custodian, successor, stranger, hour
):
    records = make_records(hour)
    [sound] = post_leaves(hour, records)
    stolen = hour + HOUR
    forged = [make_record(stolen, prev_hash=WRONG_HASH), make_record(stolen), make_record(stolen, "unlisted")]
    [void] = post_leaves(stolen, forged)
    registry.revokeKey(custodian, stolen + HOUR, sender=governance)
    rotate(registry, governance, successor)
    vouch(successor)
    [resumed] = post_leaves(stolen + HOUR, following(following(records)), key=successor)

    assert refusal(challenges.challengeChain, SITE, stolen, void[0], sound[0]) == NO_FAULT
    assert refusal(challenges.challengeChain, SITE, stolen + HOUR, resumed[0], void[0]) == NO_FAULT
    assert refusal(challenges.challengeDuplicate, SITE, stolen, *void[:2], sender=stranger) is None
    receipt = challenges.challengeRecord(SITE, stolen, void[2], sender=stranger)
    assert events(receipt, "Slashed") == [(SITE, stranger, BOND // 10, BOND // 50)]


def test_challenge__hour_posted_late__is_open_for_seven_days_from_the_post(
    challenges, post_leaves, stranger, hour
):
    deadline = hour + 50 * HOUR + WEEK
    mine_at(hour + 50 * HOUR)
    [(bad, *_)] = post_leaves(hour, with_first(hour, version=2))

    mine_at(deadline)
    assert refusal(challenges.challengeRecord, SITE, hour, bad, sender=stranger) is None
    mine_at(deadline + 1)
    assert refusal(challenges.challengeRecord, SITE, hour, bad) == ("ChallengeTooLate", hour, deadline)
