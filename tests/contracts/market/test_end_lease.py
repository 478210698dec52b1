"""Readiness, and the ways that a lease stops."""

import pytest

from sledger.protocol.units import DAY, HOUR
from tests.contracts.helpers import SITE, logged, mine_at
from tests.contracts.market.helpers import (
    ALL_GPUS,
    CANCELLED,
    EXPIRED,
    MODEL,
    RATE,
    SETTLED,
    STARTED,
    events,
    line,
    refusal,
)


def test_report_ready__in_its_last_second__starts_the_whole_duration_then(
    leases, open_lease, operator, agent, renter, hour
):
    open_lease()
    mine_at(hour + 599)
    assert refusal(leases.reportReady, 1, sender=renter) == ("NotParty", 1, renter)

    receipt = leases.reportReady(1, sender=agent)

    assert logged(receipt) == [("Rescheduled", SITE, 1, hour + 599, hour + 599 + HOUR)]
    assert leases.getLease(1).state == STARTED
    mine_at(hour + 600)
    for method in (leases.reportReady, leases.expire):
        assert refusal(method, 1, sender=operator) == ("AlreadyReady", 1)


@pytest.mark.parametrize("action", ["expire", "settle"])
def test_time_out__never_ready__refunds_all_after_ten_minutes(
    leases, open_lease, money, free_gpus, operator, stranger, hour, action
):
    time_out = getattr(leases, action)
    open_lease(gpus=0b11)
    mine_at(hour + 599)
    assert refusal(time_out, 1) == ("NotExpired", 1, hour + 600)
    mine_at(hour + 600)
    assert refusal(leases.reportReady, 1, sender=operator) == ("ReadyTooLate", 1, hour + 600)
    assert free_gpus() == ALL_GPUS

    assert logged(time_out(1, sender=stranger)) == [
        ("Receipt", 1, EXPIRED, MODEL, 2, 0, 0, 0),
        ("Unlocked", SITE, 1, 0, 0, 2 * RATE),
        ("Vacated", SITE, 1),
        ("BookingClosed", SITE, 1),
    ]

    assert (leases.getLease(1).state, money()) == (EXPIRED, (0, 0, 0))
    for method in (leases.expire, leases.reportReady, leases.end, leases.settle):
        assert refusal(method, 1, sender=operator) == ("NotOpen", 1)


def test_prove__never_ready_but_metered__reverts(leases, open_lease, post, hour):
    open_lease()
    [evidence] = post(hour, [line(leases, 1, 60)])

    assert refusal(leases.prove, 1, *evidence) == ("NotReady", 1)


@pytest.mark.parametrize("side", ["renter", "operator"])
def test_end__before_readiness__cancels_and_refunds_all(request, leases, open_lease, money, free_gpus, side):
    open_lease()

    receipt = leases.end(1, sender=request.getfixturevalue(side))

    assert events(receipt, "Receipt") == [(1, CANCELLED, MODEL, 1, 0, 0, 0)]
    assert (money(), free_gpus()) == ((0, 0, 0), ALL_GPUS)


@pytest.mark.parametrize("side", ["renter", "operator", "agent"])
def test_end__twenty_minutes_in__frees_the_gpu_and_the_other_forty_at_once(
    request, leases, start_lease, money, stranger, hour, side
):
    start_lease()
    mine_at(hour + 1200)
    assert refusal(leases.end, 1, sender=stranger) == ("NotParty", 1, stranger)

    assert logged(leases.end(1, sender=request.getfixturevalue(side))) == [
        ("Rescheduled", SITE, 1, hour, hour + 1200),
        ("Unlocked", SITE, 1, 0, 0, 532_800),
        ("Vacated", SITE, 1),
    ]
    assert money() == (0, 0, 266_400)


def test_end__again_later__adds_no_time(market, leases, start_lease, operator, renter, hour):
    start_lease()
    mine_at(hour + 1200)
    leases.end(1, sender=renter)
    mine_at(hour + 2400)

    assert logged(leases.end(1, sender=operator)) == []
    assert refusal(market.reschedule, 1, hour, hour + HOUR, sender=leases) == ("NotOpen", 1)


def test_end__the_second_that_it_started__settles_for_nothing(leases, start_lease, money, renter, hour):
    start_lease(hour + 90)

    assert events(leases.end(1, sender=renter), "Receipt") == [(1, SETTLED, MODEL, 1, 0, 0, 0)]
    assert money() == (0, 0, 0)


def test_settle__no_evidence__releases_each_hour_a_day_after_its_end(
    leases, start_lease, money, stranger, hour
):
    start_lease(hour + 2400)
    mine_at(hour + HOUR + DAY - 1)
    assert logged(leases.settle(1, sender=stranger)) == [("Vacated", SITE, 1)]

    mine_at(hour + HOUR + DAY)
    assert events(leases.settle(1, sender=stranger), "Unlocked") == [(SITE, 1, 0, 0, 266_400)]
    mine_at(hour + 2 * HOUR + DAY)
    assert events(leases.settle(1, sender=stranger), "Receipt") == [(1, SETTLED, MODEL, 1, 0, 0, 0)]
    assert money() == (0, 0, 0)


def test_leases__id_of_a_rental_or_of_nothing__revert(leases, rentals, book, open_lease, operator):
    book(1, gpus=2)
    open_lease()

    for method in (leases.reportReady, leases.expire, leases.end, leases.settle):
        assert [refusal(method, each, sender=operator) for each in (1, 3)] == [("NotOpen", 1), ("NotOpen", 3)]
    assert refusal(rentals.settle, 2) == ("NotOpen", 2)


def test_end__the_second_that_it_runs_out__only_frees_the_gpu(market, leases, start_lease, renter, hour):
    start_lease()
    mine_at(hour + HOUR)
    assert refusal(market.reschedule, 1, hour, hour + DAY, sender=leases) == ("NotOpen", 1)

    assert logged(leases.end(1, sender=renter)) == [("Vacated", SITE, 1)]


def test_close__booking_already_closed__reverts_even_for_its_rule(market, leases, open_lease, renter):
    open_lease()
    leases.end(1, sender=renter)

    assert refusal(market.close, 1, sender=leases) == ("NotOpen", 1)


@pytest.mark.parametrize("order", [(2, 1, 3), (2, 3, 1)])
def test_end__bookings_in_any_order__keeps_the_rest_linked(market, leases, open_lease, renter, order):
    for gpus in (1, 2, 4):
        open_lease(gpus=gpus)
    remaining = [1, 2, 3]

    for number in order:
        leases.end(number, sender=renter)

        remaining.remove(number)
        ends = [0, *remaining, 0]
        links = {each: (ends[place], ends[place + 2]) for place, each in enumerate(remaining)}
        shown = [(each.older, each.newer) for each in market.getBookings([0, 1, 2, 3])]
        assert shown == [links.get(each, (0, 0)) for each in range(4)]
        assert market.getBond(SITE).newestBooking == ends[-2]
