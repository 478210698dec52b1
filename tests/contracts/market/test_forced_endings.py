"""A new meter key, a retirement or a new operator ends a booking, and costs the provider no penalty."""

import pytest

from sledger.protocol.units import DAY, HOUR
from tests.contracts.calls import events, plain, refusal, send_quickly
from tests.contracts.helpers import MACHINE, SITE, WEEK, logged, mine_at
from tests.contracts.market.helpers import (
    CLOSED,
    EXPIRED,
    LISTING_CHANGED,
    METER,
    MISSED,
    NEXT_METER,
    PAID,
    PENALTY,
    RATE,
    Money,
    provide,
    ref_of,
    signed_tally,
)


@pytest.fixture(params=["meter key", "retirement", "operator"])
def end_at(request, market, registry, governance, operator, newcomer):
    """Ends the machine's bookings at the top of an hour in each way in turn, and moves the clock there."""

    def end_at(time):
        if request.param == "meter key":
            registry.setMeterKey(MACHINE, NEXT_METER.address, time, sender=governance)
        if request.param == "retirement":
            registry.retireMachine(MACHINE, time - HOUR, sender=governance)
        mine_at(time)
        if request.param == "operator":
            registry.setOperator(SITE, newcomer, sender=governance)
            market.evictBond(SITE, operator, sender=newcomer)

    return end_at


@pytest.fixture
def charged(money):
    """What the renter was charged, once nothing is locked and no penalty has been paid."""

    def charged():
        paid, fees, locked, penalty = money()
        assert (locked, penalty) == (0, 0)
        return paid + fees

    return charged


@pytest.fixture
def list_too_many_keys(registry, governance, start):
    def list_too_many_keys():
        for time in range(start + DAY, start + DAY + 500 * HOUR, HOUR):
            send_quickly(registry.setMeterKey, MACHINE, METER.address, time, sender=governance)

    return list_too_many_keys


def test_claim__long_after_a_forced_ending__dates_it_back_and_pays_only_until_then(
    market, rule, end_at, claim, charged, start
):
    end_at(start + HOUR)
    mine_at(start + 2 * HOUR)
    assert plain(rule.dueOf([1])) == ((start, 0b1, True),)

    claim(rule, start, 60, 60, 60)

    assert (market.getBooking(1).end, charged()) == (start + HOUR, RATE)


def test_settle__the_second_of_a_forced_ending__releases_the_rest_and_waits_for_the_hour_served(
    rule, end_at, claim, money, holders, charged, stranger, start
):
    end_at(start + HOUR)

    rule.settle(1, sender=stranger)

    assert (money(), holders()[0]) == (Money(locked=RATE), None)
    assert plain(rule.dueOf([1])) == ((start, 0b1, False),)
    claim(rule, start, 60)
    assert charged() == RATE


def test_settle__forced_ending_before_the_start__refunds_all(
    leases, rentals, end_at, book, open_lease, money, stranger, start
):
    book(3)
    mine_at(start - 60)
    open_lease(gpus=2)
    end_at(start)
    assert leases.dueOf([2])[0].needsSettling

    assert events(rentals.settle(1, sender=stranger), "RentalClosed") == [(1, LISTING_CHANGED, 3)]
    leases.settle(2, sender=stranger)

    assert (leases.getLease(2).state, money()) == (EXPIRED, Money())


def test_end__after_a_forced_ending__costs_no_penalty(rentals, end_at, book, money, operator, start):
    book(48)
    end_at(start + HOUR)

    assert events(rentals.end(1, sender=operator), "RentalCutShort") == [(1, LISTING_CHANGED, start + HOUR)]

    assert money() == Money(locked=RATE)


def test_cancel__after_a_forced_ending__makes_that_ending_stand(rentals, end_at, book, money, renter, start):
    book(48)
    end_at(start + HOUR)

    assert events(rentals.cancel(1, sender=renter), "RentalCutShort") == [(1, LISTING_CHANGED, start + HOUR)]

    assert money() == Money(locked=RATE)
    assert refusal(rentals.cancel, 1, sender=renter) == ("EndsAnyway", 1, start + HOUR)


def test_settle__changes_taken_back_in_time__ends_nothing(
    rule, registry, claim, charged, governance, operator, newcomer, start
):
    registry.setMeterKey(MACHINE, NEXT_METER.address, start + HOUR, sender=governance)
    registry.retireMachine(MACHINE, start, sender=governance)
    mine_at(start + HOUR - 1)
    assert logged(rule.settle(1, sender=governance)) == []
    registry.setOperator(SITE, newcomer, sender=governance)

    registry.setMeterKey(MACHINE, METER.address, start + HOUR, sender=governance)
    registry.retireMachine(MACHINE, start + DAY, sender=governance)
    registry.setOperator(SITE, operator, sender=governance)

    claim(rule, start, 60, 60, 60)
    assert charged() == 3 * RATE


def test_claim__meter_key_replaced__takes_for_each_booking_only_the_key_that_it_was_made_with(
    rentals, registry, ledger, vouch, book, claim, charged, governance, start
):
    book(9)
    registry.setMeterKey(MACHINE, NEXT_METER.address, start + HOUR, sender=governance)
    mine_at(start + HOUR)
    vouch()
    book(9, gpus=2)
    registry.setMeterKey(MACHINE, METER.address, start + 4 * HOUR, sender=governance)
    mine_at(start + 9 * HOUR)

    for number, own, other in ((1, METER, NEXT_METER), (2, NEXT_METER, METER)):
        tally = signed_tally(ledger, rentals, number, start, [60] * 9, other)
        assert refusal(rentals.claim, [tally]) == ("TallyNotSigned", number, own.address)
        claim(rentals, start, *[60] * 9, number=number, meter=own)

    assert charged() == (1 + 2) * RATE


def test_settle__operator_replaced_and_nobody_has_evicted_it__evicts_it_and_ends_the_booking_now(
    market, rule, registry, claim, charged, governance, operator, newcomer, start
):
    registry.setOperator(SITE, newcomer, sender=governance)
    mine_at(start + 1800)
    assert rule.dueOf([1])[0].needsSettling

    assert events(rule.settle(1, sender=newcomer), "Evicted") == [(SITE, operator)]

    registry.setOperator(SITE, operator, sender=governance)
    claim(rule, start, 60, 60, 60)
    assert (market.getBooking(1).end, charged()) == (start + 1800, RATE // 2)


def test_settle__operator_replaced_and_nobody_noticed_for_a_week__takes_no_penalty(
    rentals, registry, book, epochs, money, governance, newcomer, start
):
    book(2)
    registry.setOperator(SITE, newcomer, sender=governance)
    mine_at(start + 2 * HOUR + WEEK)

    rentals.settle(1, sender=governance)

    assert (epochs(), money()) == ([MISSED] * 2, Money())


def test_report_ready__successor_has_let_the_gpu__reverts(
    market, leases, core, registry, open_lease, book, governance, operator, newcomer, hour
):
    open_lease()
    registry.setOperator(SITE, newcomer, sender=governance)
    provide(market, core, newcomer)
    book(1)

    assert refusal(leases.reportReady, 1, sender=operator) == ("ReadyTooLate", 1, hour + 600)


def test_settle__lease_reported_ready_after_the_eviction__ends_at_its_start(
    market, leases, registry, open_lease, charged, governance, operator, newcomer, hour
):
    open_lease()
    registry.setOperator(SITE, newcomer, sender=governance)
    market.evictBond(SITE, operator, sender=newcomer)
    mine_at(hour + 60)
    leases.reportReady(1, sender=operator)

    assert events(leases.settle(1, sender=newcomer), "Rescheduled") == [(SITE, 1, hour + 60, hour + 60)]
    assert charged() == 0


def test_book__gpu_of_an_evicted_providers_booking__takes_it_and_each_provider_is_paid_its_own(
    market,
    rule,
    rentals,
    core,
    registry,
    book,
    claim,
    holders,
    governance,
    operator,
    newcomer,
    treasury,
    start,
):
    mine_at(start + 1800)
    registry.setOperator(SITE, newcomer, sender=governance)
    provide(market, core, newcomer)

    assert events(book(1), "Vacated") == [(SITE, 1)]

    claim(rule, start, 60, 60, 60)
    assert holders()[0] == ref_of(rentals, 2)
    assert [market.getOffer(each).price.inUse for each in (1, 2)] == [0, 1]
    claim(rentals, start, 60, 60, 60, number=2)
    former, fees, present = (market.getBalance(each).free for each in (operator, treasury, newcomer))
    assert (former + fees, present) == (RATE // 2, RATE)


def test_settle__hours_before_a_forced_ending__owe_a_penalty_unless_its_time_is_a_guess(
    request, rentals, end_at, book, claim, epochs, money, stranger, start
):
    book(4)
    end_at(start + 3 * HOUR)
    claim(rentals, start, 60, 0)
    mine_at(start + 3 * HOUR + WEEK)

    rentals.settle(1, sender=stranger)

    # Nobody knows when an operator was replaced, so a missed hour may be no fault of its own.
    penalties = 0 if request.node.callspec.params["end_at"] == "operator" else 2
    assert (epochs(), money()) == (
        [PAID, MISSED, MISSED, CLOSED],
        Money(paid=RATE, penalty=penalties * PENALTY),
    )


def test_claim__governance_lists_too_many_keys_to_read__ends_the_rental_now_and_takes_no_penalty(
    market, rentals, list_too_many_keys, book, claim, money, holders, governance, start
):
    book(5)
    list_too_many_keys()
    mine_at(start + 2 * HOUR)
    assert refusal(market.holdersOf, MACHINE, gas=1_000_000) is None
    # Or else anyone could end a booking by sending too little gas.
    assert refusal(rentals.settle, 1, gas=1_900_000) == ("GasTooLow",)
    assert refusal(rentals.settle, 1, gas=2_900_000) is None

    claim(rentals, start, 60)

    assert (holders()[0], money()) == (None, Money(paid=RATE, locked=RATE))
    mine_at(start + 2 * HOUR + WEEK)
    assert refusal(rentals.settle, 1, gas=1_900_000) is refusal(rentals.dueOf, [1], gas=1_900_000) is None
    rentals.settle(1, sender=governance)
    assert money() == Money(paid=RATE)


def test_claim__too_many_keys_were_listed_before_an_extension__ends_nothing(
    leases, rentals, list_too_many_keys, quoted, start_lease, book, claim, money, renter, start
):
    book(2)
    start_lease(start, gpus=2, duration=2 * HOUR)
    list_too_many_keys()
    rentals.extend(1, 1, RATE, sender=renter)
    leases.extend(2, *quoted(gpus=2), sender=renter)

    claim(rentals, start, 60)
    claim(leases, start, 60, number=2)

    assert money().locked == 4 * RATE
