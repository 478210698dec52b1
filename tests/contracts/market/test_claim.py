"""Both rules take tallies alike."""

import pytest

from sledger.protocol.signing import Key
from sledger.protocol.units import HOUR
from tests.contracts.calls import events, plain, refusal
from tests.contracts.helpers import MACHINE, MACHINE_IDS, WEEK, logged, mine_at
from tests.contracts.market.helpers import (
    METER,
    NEXT_METER,
    RATE,
    SECOND_MACHINE,
    ref_of,
    sign_typed,
    signed_tally,
)

TALLY_TYPE = "bytes32 machineId,bytes32 holder,uint64 firstHour,uint16[] gpuMinutes"
NOT_SIGNED, INVALID = ("TallyNotSigned", 1, METER.address), ("InvalidTally", 1)


@pytest.fixture
def other_rule(rule, leases, rentals):
    return rentals if rule == leases else leases


def charges(receipt):
    """For each tally that moved money, what left the renter and what went back."""
    return [(paid + fee, released) for _, _, paid, fee, released in events(receipt, "Unlocked")]


def test_claim__tally_signed_as_a_wallet_would__pays_with_no_hour_posted(rule, ledger, stranger, start):
    values = MACHINE, ref_of(rule, 1), start, [60, 60]
    signed = sign_typed(METER.secret, "Sledger", ledger, "Tally", TALLY_TYPE, values)
    tally = 1, start, [60, 60], signed.signature
    mine_at(start + 2 * HOUR)

    assert rule.tallyHash(tally) == signed.message_hash
    assert charges(rule.claim([tally], sender=stranger)) == [(2 * RATE, 0)]


def test_claim__another_signer_or_anything_altered__reverts(
    rule, other_rule, ledger, governance, operator, custodian, agent, start
):
    def signed(rule=rule, number=1, first_hour=start, gpu_minutes=(60, 60), ledger=ledger, **signing):
        return signed_tally(ledger, rule, number, first_hour, gpu_minutes, **signing)[-1]

    keys = [Key(int(each.private_key, 16).to_bytes(32)) for each in (governance, operator, custodian, agent)]
    changes = [
        *({"meter": key} for key in (*keys, NEXT_METER)),
        *({"gpu_minutes": each} for each in ((60,), (60, 59), (60, 60, 0))),
        *({"rule": other_rule}, {"number": 2}, {"machine_id": MACHINE_IDS[1]}),
        *({"first_hour": start + HOUR}, {"ledger": rule}),
    ]
    mine_at(start + 3 * HOUR)
    good = 1, start, [60, 60], signed()
    assert refusal(rule.claim, [good]) is None

    for change in changes:
        assert refusal(rule.claim, [good, (*good[:3], signed(**change))]) == NOT_SIGNED, change


def test_claim__not_from_1_to_168_whole_hours_that_have_ended__reverts(rule, ledger, start):
    def claiming(first_hour, hours):
        return refusal(rule.claim, [signed_tally(ledger, rule, 1, first_hour, [60] * hours)])

    mine_at(start + HOUR - 1)
    assert claiming(start, 1) == INVALID
    mine_at(start + HOUR)

    assert [claiming(start, hours) for hours in (0, 1, 2)] == [INVALID, None, INVALID]
    assert [claiming(start - WEEK, hours) for hours in (168, 169)] == [None, INVALID]
    assert claiming(start - 1, 1) == claiming(start - HOUR + 1, 1) == INVALID


def test_claim__tallies_overlap_in_any_order__pays_each_hour_once_by_the_first(rule, claim, money, start):
    assert charges(claim(rule, start + HOUR, 0)) == [(0, RATE)]
    assert charges(claim(rule, start + HOUR, 60, 60)) == [(RATE, 0)]
    assert logged(claim(rule, start + HOUR, 60, 0)) == []
    assert charges(claim(rule, start, 60, 60, 60)) == [(RATE, 0)]

    assert logged(claim(rule, start, 60, 60, 60)) == []
    paid, fees, locked, _ = money()
    assert (paid + fees, locked) == (2 * RATE, 0)


def test_claim__hours_outside_the_booking_and_minutes_beyond_its_gpus__pays_its_price_only(
    rule, claim, start
):
    assert charges(claim(rule, start - 2 * HOUR, 60, 60)) == []
    assert charges(claim(rule, start + 3 * HOUR, 60, 60)) == []

    assert charges(claim(rule, start - HOUR, 0, 2**16 - 1, 0, 480, 0)) == [(2 * RATE, RATE)]


@pytest.mark.parametrize(("wait", "expected"), [(WEEK - 1, (3 * RATE, 0)), (WEEK, (2 * RATE, RATE))])
def test_claim__a_week_after_the_first_hours_end__passes_over_that_hour(rule, claim, start, wait, expected):
    mine_at(start + HOUR + wait)

    assert charges(claim(rule, start, 60, 60, 60)) == [expected]


def test_claim__custodian_key_revoked__still_pays(rule, registry, claim, governance, custodian, start):
    registry.revokeKey(custodian, start, sender=governance)

    assert charges(claim(rule, start, 60, 60, 60)) == [(3 * RATE, 0)]


def test_claim__several_bookings__pays_each_and_passes_over_those_that_are_not_its_own(
    rule, rentals, ledger, book, start_lease, stranger, start
):
    book(1, gpus=0b110, machine=SECOND_MACHINE)
    start_lease(start + HOUR, gpus=0b11000, machine_id=SECOND_MACHINE)
    own, foreign = (2, 3) if rule == rentals else (3, 2)
    mine_at(start + 3 * HOUR)
    tallies = [
        (foreign, 0, [], b""),
        signed_tally(ledger, rule, own, start + HOUR, [120], machine_id=MACHINE_IDS[1]),
        (own, 0, [], b""),
        (4, 0, [], b""),
        signed_tally(ledger, rule, 1, start, [60]),
    ]

    assert charges(rule.claim(tallies, sender=stranger)) == [(2 * RATE, 0), (RATE, 0)]


def test_settle_many__some_are_not_open__settles_the_rest(
    market, rule, book, open_lease, rentals, stranger, start
):
    book(1, gpus=2)
    open_lease(gpus=4)
    mine_at(start + 3 * HOUR + WEEK)

    rule.settleMany([1, 1, 4, 3, 2], sender=stranger)

    assert [each.isOpen for each in market.getBookings([1, 2, 3])] == [
        False,
        rule != rentals,
        rule == rentals,
    ]


def test_due_of__through_a_bookings_life__shows_the_hours_to_claim_and_when_to_settle(
    rule, other_rule, claim, stranger, start
):
    def due_at(time):
        mine_at(time)
        nothing, (first_hour, unproved, needs_settling) = plain(rule.dueOf([2, 1]))
        assert nothing == (0, 0, False)
        return [first_hour + n * HOUR for n in range(256) if unproved >> n & 1], needs_settling

    first, second, third, end = range(start, start + 4 * HOUR, HOUR)
    assert plain(other_rule.dueOf([1])) == ((0, 0, False),)
    assert [due_at(second - 1), due_at(second)] == [([], False), ([first], False)]
    claim(rule, second, 60)
    assert [due_at(end - 1), due_at(end)] == [([first], False), ([first, third], True)]
    rule.settle(1, sender=stranger)
    assert [due_at(second + WEEK - 1), due_at(second + WEEK)] == [([first, third], False), ([third], True)]
    rule.settle(1, sender=stranger)
    assert [due_at(end + WEEK - 1), due_at(end + WEEK)] == [([third], False), ([], True)]
    rule.settle(1, sender=stranger)
    assert plain(rule.dueOf([1])) == ((0, 0, False),)


def test_due_of__booking_ends_a_second_into_an_hour__shows_that_hour_once_it_is_over(
    rule, claim, operator, start
):
    mine_at(start + 2 * HOUR + 1)
    rule.end(1, sender=operator)
    assert plain(rule.dueOf([1])) == ((start, 0b11, False),)
    mine_at(start + 3 * HOUR)
    assert plain(rule.dueOf([1])) == ((start, 0b111, False),)

    assert charges(claim(rule, start, 0, 60, 1)) == [(RATE + 222, RATE)]


def test_due_of__lease_waiting_or_within_an_hour__needs_settling_only_once_it_is_over(
    leases, open_lease, start_lease, hour
):
    open_lease()
    start_lease(hour + 90, gpus=2, duration=600)
    mine_at(hour + 599)
    assert plain(leases.dueOf([1, 2])) == ((0, 0, False), (hour, 0, False))
    mine_at(hour + 600)
    assert plain(leases.dueOf([1, 2])) == ((0, 0, True), (hour, 0, False))
    mine_at(hour + HOUR)
    assert plain(leases.dueOf([1, 2])) == ((0, 0, True), (hour, 1, True))


def test_due_of__lease_never_ready_has_lost_its_gpu__still_needs_settling(leases, open_lease, book, hour):
    open_lease()
    mine_at(hour + 600)
    book(1)

    assert plain(leases.dueOf([1])) == ((0, 0, True),)


def test_due_of__lease_with_nothing_locked__needs_settling_once_its_last_hour_is_overdue(
    leases, start_lease, claim, money, hour
):
    start_lease(rate=60, duration=HOUR + 1)
    mine_at(hour + 2 * HOUR)
    claim(leases, hour, 60)
    assert (money().locked, plain(leases.dueOf([1]))) == (0, ((hour, 0b10, False),))

    mine_at(hour + 2 * HOUR + WEEK)

    assert plain(leases.dueOf([1])) == ((hour, 0, True),)
