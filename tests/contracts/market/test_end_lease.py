"""Readiness, and the ways that a lease stops."""

import pytest

from sledger.protocol.units import HOUR
from tests.contracts.calls import events, refusal
from tests.contracts.helpers import SITE, WEEK, logged, mine_at
from tests.contracts.market.helpers import ALL_GPUS, CANCELLED, EXPIRED, MODEL, RATE, SETTLED, STARTED, Money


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
    assert refusal(leases.expire, 1) == ("NotExpired", 1, hour + 600)
    assert logged(leases.settle(1, sender=stranger)) == []
    mine_at(hour + 600)
    assert refusal(leases.reportReady, 1, sender=operator) == ("ReadyTooLate", 1, hour + 600)
    assert free_gpus() == ALL_GPUS

    assert logged(time_out(1, sender=stranger)) == [
        ("Receipt", 1, EXPIRED, MODEL, 2, 0, 0, 0),
        ("Vacated", SITE, 1),
        ("Unlocked", SITE, 1, 0, 0, 2 * RATE),
    ]

    assert (leases.getLease(1).state, money()) == (EXPIRED, Money())
    for method in (leases.expire, leases.reportReady, leases.end, leases.settle):
        assert refusal(method, 1, sender=operator) == ("NotOpen", 1)


def test_claim__never_ready_but_metered__times_out_and_pays_nothing(leases, open_lease, claim, money, hour):
    open_lease()

    assert events(claim(leases, hour, 60), "Receipt") == [(1, EXPIRED, MODEL, 1, 0, 0, 0)]
    assert money() == Money()


@pytest.mark.parametrize("side", ["renter", "operator"])
def test_end__before_readiness__cancels_and_refunds_all(request, leases, open_lease, money, free_gpus, side):
    open_lease()

    receipt = leases.end(1, sender=request.getfixturevalue(side))

    assert events(receipt, "Receipt") == [(1, CANCELLED, MODEL, 1, 0, 0, 0)]
    assert (money(), free_gpus()) == (Money(), ALL_GPUS)


@pytest.mark.parametrize("side", ["renter", "operator", "agent"])
def test_end__twenty_minutes_in__frees_the_gpu_and_the_other_forty_at_once(
    request, leases, start_lease, money, stranger, hour, side
):
    start_lease()
    mine_at(hour + 1200)
    assert refusal(leases.end, 1, sender=stranger) == ("NotParty", 1, stranger)

    assert logged(leases.end(1, sender=request.getfixturevalue(side))) == [
        ("Rescheduled", SITE, 1, hour, hour + 1200),
        ("Vacated", SITE, 1),
        ("Unlocked", SITE, 1, 0, 0, 532_800),
    ]
    assert money() == Money(locked=266_400)


def test_end__again_later__adds_no_time(leases, start_lease, operator, renter, hour):
    start_lease()
    mine_at(hour + 1200)
    leases.end(1, sender=renter)
    mine_at(hour + 2400)

    assert logged(leases.end(1, sender=operator)) == []


def test_end__the_second_that_it_started__settles_for_nothing(leases, start_lease, money, renter, hour):
    start_lease(hour + 90)

    assert events(leases.end(1, sender=renter), "Receipt") == [(1, SETTLED, MODEL, 1, 0, 0, 0)]
    assert money() == Money()


def test_settle__no_evidence__releases_each_hour_a_week_after_its_end(
    leases, start_lease, money, stranger, hour
):
    start_lease(hour + 2400)
    mine_at(hour + HOUR + WEEK - 1)
    assert logged(leases.settle(1, sender=stranger)) == [("Vacated", SITE, 1)]

    mine_at(hour + HOUR + WEEK)
    assert events(leases.settle(1, sender=stranger), "Unlocked") == [(SITE, 1, 0, 0, 266_400)]
    mine_at(hour + 2 * HOUR + WEEK)
    assert events(leases.settle(1, sender=stranger), "Receipt") == [(1, SETTLED, MODEL, 1, 0, 0, 0)]
    assert money() == Money()


def test_rules__id_of_the_other_rule_or_of_nothing__revert(leases, rentals, book, open_lease, operator):
    book(1, gpus=2)
    open_lease()

    for method in (leases.reportReady, leases.expire, leases.end, leases.settle):
        assert [refusal(method, each, sender=operator) for each in (1, 3)] == [("NotOpen", 1), ("NotOpen", 3)]
    for method in (rentals.settle, rentals.cancel, rentals.end):
        assert [refusal(method, each, sender=operator) for each in (2, 3)] == [("NotOpen", 2), ("NotOpen", 3)]


def test_end__the_second_that_it_runs_out__only_frees_the_gpu(leases, start_lease, renter, hour):
    start_lease()
    mine_at(hour + HOUR)

    assert logged(leases.end(1, sender=renter)) == [("Vacated", SITE, 1)]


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
