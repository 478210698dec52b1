"""A renter cancels with notice, and a provider ends at once and pays for the notice."""

import pytest

from sledger.protocol.units import DAY, HOUR
from tests.contracts.calls import events, plain, refusal
from tests.contracts.helpers import MACHINE, SITE, WEEK, logged, mine_at
from tests.contracts.market.helpers import (
    ALL_GPUS,
    BOND,
    CLOSED,
    FUNDS,
    MISSED,
    NOTICE,
    PAID,
    PENALTY,
    PROVIDER_ENDED,
    RATE,
    RENTER_CANCELLED,
    TOO_MANY_MISSES,
    Money,
)

# What a tenth off for a day or more takes off one GPU's hour, and what it leaves.
DISCOUNT, CHEAP = 79_920, 719_280


@pytest.fixture
def cancel_at(rentals, renter):
    def cancel_at(time):
        mine_at(time)
        return rentals.cancel(1, sender=renter)

    return cancel_at


@pytest.fixture
def book_cheaply(offer, book):
    def book_cheaply(epochs, gpus=1, notice=2):
        offer(notice=notice, day_discount_bps=1000, week_discount_bps=1000)
        book(epochs, gpus, notice=notice)

    return book_cheaply


def test_cancel__by_the_renter__releases_all_but_the_notice_that_it_was_booked_with(
    rentals, offer, book, cancel_at, claim, epochs, money, free_gpus, operator, agent, renter, start
):
    book(30)
    offer(notice=72)
    for other in (operator, agent):
        assert refusal(rentals.cancel, 1, sender=other) == ("NotParty", 1, other)
    end = start + 25 * HOUR + 1800

    assert logged(cancel_at(start + HOUR + 1800)) == [
        ("RentalCutShort", 1, RENTER_CANCELLED, end),
        ("Rescheduled", SITE, 1, start, end),
        ("Unlocked", SITE, 1, 0, 0, 9 * RATE // 2),
    ]

    assert (rentals.getRental(1).closure, free_gpus()) == (0, ALL_GPUS - 1)
    assert refusal(rentals.cancel, 1, sender=renter) == ("EndsAnyway", 1, end)
    assert events(claim(rentals, start, *[60] * 30), "RentalClosed") == [(1, RENTER_CANCELLED, 4)]
    assert plain(rentals.getAccount(1)) == (30 * RATE, 51 * RATE // 2, 0, 0, NOTICE, RENTER_CANCELLED)
    assert (rentals.getRental(1).closure, epochs()) == (RENTER_CANCELLED, [PAID] * 26 + [CLOSED] * 4)
    assert money() == Money(paid=51 * RATE // 2)


def test_cancel__rental_ends_within_its_notice__reverts(rentals, book, renter, start):
    book(25)
    mine_at(start + HOUR - 1)
    assert refusal(rentals.cancel, 1, sender=renter) is None
    mine_at(start + HOUR)
    assert refusal(rentals.cancel, 1, sender=renter) == ("EndsAnyway", 1, start + 25 * HOUR)


def test_cancel__notice_runs_out_before_the_start__costs_nothing(
    book_cheaply, cancel_at, money, free_gpus, hour
):
    book_cheaply(24, notice=0)

    assert events(cancel_at(hour + 60), "RentalClosed") == [(1, RENTER_CANCELLED, 24)]
    assert (money(), free_gpus()) == (Money(), ALL_GPUS)


def test_cancel__discounted_term__pays_the_full_rate_for_what_it_used_at_the_close(
    rentals, book_cheaply, cancel_at, claim, money, renter, start
):
    book_cheaply(48, gpus=0b11)
    mine_at(start + 1800)
    foreseen = start + 2 * HOUR + 1800, 91 * CHEAP - 5 * DISCOUNT, 5 * DISCOUNT
    assert plain(rentals.cancel.call(1, sender=renter)) == foreseen

    cancel_at(start + 1800)

    assert (rentals.getAccount(1).heldDiscount, money()) == (5 * DISCOUNT, Money(locked=5 * RATE))
    claim(rentals, start, 120, 120)
    assert money() == Money(paid=4 * CHEAP, locked=CHEAP + 5 * DISCOUNT)
    claim(rentals, start + 2 * HOUR, 60)
    assert plain(rentals.getAccount(1))[1:4] == (5 * RATE, 0, 0)
    assert money() == Money(paid=5 * RATE)


def test_cancel__discount_used_is_more_than_what_is_cut_off__pays_only_the_whole_terms_price(
    rentals, book_cheaply, cancel_at, claim, money, start
):
    book_cheaply(24, notice=0)
    claim(rentals, start, *[60] * 23)

    cancel_at(start + 23 * HOUR)

    assert money() == Money(paid=24 * CHEAP)


@pytest.mark.parametrize("is_known", [True, False], ids=["missed before", "missed after"])
def test_cancel__an_hour_is_missed__keeps_the_discount(
    rentals, book_cheaply, cancel_at, claim, money, start, is_known
):
    book_cheaply(24)
    if is_known:
        claim(rentals, start, 0)

    cancel_at(start + HOUR)

    assert rentals.getAccount(1).heldDiscount == (0 if is_known else 3 * DISCOUNT)
    claim(rentals, start, 0, 60, 60)
    assert money() == Money(paid=2 * CHEAP, penalty=CHEAP // 10)


def test_cancel__provider_ends_it_sooner__keeps_the_discount_and_gets_a_penalty_for_the_rest(
    rentals, book_cheaply, cancel_at, claim, money, operator, start
):
    book_cheaply(24)
    cancel_at(start)
    mine_at(start + HOUR)

    rentals.end(1, sender=operator)

    assert events(claim(rentals, start, 60), "RentalClosed") == [(1, PROVIDER_ENDED, 23)]
    assert money() == Money(paid=CHEAP, penalty=CHEAP // 10)


def test_cancel__again_after_a_forced_ending__holds_the_discount_until_the_close_and_then_returns_it(
    rentals, registry, book_cheaply, cancel_at, claim, money, governance, start
):
    book_cheaply(24)
    cancel_at(start)
    registry.retireMachine(MACHINE, start, sender=governance)

    cancel_at(start + HOUR)

    assert (rentals.getAccount(1).heldDiscount, money().locked) == (2 * DISCOUNT, CHEAP + 2 * DISCOUNT)
    claim(rentals, start, 60)
    assert money() == Money(paid=CHEAP)


@pytest.mark.parametrize(("hours", "held"), [(23, 23 * DISCOUNT), (24, 0), (26, 2 * 250_000)])
def test_cancel__extended_rental__repays_only_the_discount_of_the_term_that_is_cut_short(
    rentals, offer, book_cheaply, cancel_at, renter, start, hours, held
):
    book_cheaply(24)
    offer(1_000_000, day_discount_bps=2500, week_discount_bps=2500)
    rentals.extend(1, 24, FUNDS, sender=renter)

    cancel_at(start + (hours - 2) * HOUR)

    assert rentals.getAccount(1).heldDiscount == held


@pytest.mark.parametrize(
    ("gpu_minutes", "wait", "has_notice"),
    [
        pytest.param((0, 0, 0), 2 * HOUR - 1, False, id="three recent misses"),
        pytest.param((60, 0, 56, 0, 0), 0, False, id="four"),
        pytest.param((0, 0, 0), 2 * HOUR, True, id="two hours have ended since"),
        pytest.param((0, 60, 0, 0), 0, True, id="not in a row"),
        pytest.param((0, 0, 0, 60), 0, True, id="a good hour since"),
    ],
)
def test_cancel__after_misses__needs_no_notice_only_for_three_recent_ones_in_a_row(
    rentals, book, cancel_at, claim, start, gpu_minutes, wait, has_notice
):
    book(48)
    claim(rentals, start, *gpu_minutes)
    time = start + len(gpu_minutes) * HOUR + wait

    expected = (1, RENTER_CANCELLED, time + DAY) if has_notice else (1, TOO_MANY_MISSES, time)
    assert events(cancel_at(time), "RentalCutShort") == [expected]


def test_cancel__three_misses_months_into_a_rental__needs_notice_two_hours_later_too(
    rentals, offer, book, claim, renter, start
):
    offer(1000, max_epochs=4000)
    book(4000)
    time = start + 3700 * HOUR
    claim(rentals, time - 3 * HOUR, 0, 0, 0)

    for wait, notice in ((2 * HOUR - 1, 0), (2 * HOUR, DAY)):
        mine_at(time + wait)
        assert rentals.cancel.call(1, sender=renter)[0] == time + wait + notice


def test_cancel__three_misses_during_the_notice__leaves_at_once(
    rentals, book_cheaply, cancel_at, claim, money, free_gpus, start
):
    book_cheaply(48, notice=24)
    cancel_at(start)
    claim(rentals, start, 0, 0, 0)

    assert events(cancel_at(start + 3 * HOUR), "RentalClosed") == [(1, TOO_MANY_MISSES, 45)]
    assert (money(), free_gpus()) == (Money(penalty=3 * CHEAP // 10), ALL_GPUS)


def test_cancel__no_tally_ever_comes__returns_the_notice_too_with_its_penalties(
    rentals, book_cheaply, cancel_at, money, renter, start
):
    book_cheaply(48)
    cancel_at(start + 1800)
    mine_at(start + 3 * HOUR + WEEK)

    rentals.settle(1, sender=renter)

    assert money() == Money(penalty=2 * CHEAP // 10)


@pytest.mark.parametrize("side", ["operator", "agent"])
def test_end__half_an_hour_in__frees_the_gpus_and_pays_the_penalty_for_the_notice(
    request, rentals, book, claim, money, renter, governance, start, side
):
    book(30, gpus=0b11)
    mine_at(start + 1800)
    for other in (renter, governance):
        assert refusal(rentals.end, 1, sender=other) == ("NotParty", 1, other)

    assert logged(rentals.end(1, sender=request.getfixturevalue(side))) == [
        ("RentalCutShort", 1, PROVIDER_ENDED, start + 1800),
        ("Rescheduled", SITE, 1, start, start + 1800),
        ("Vacated", SITE, 1),
        ("Unlocked", SITE, 1, 0, 0, 59 * RATE),
        ("Penalised", SITE, 1, 48 * PENALTY),
    ]

    assert logged(rentals.end(1, sender=request.getfixturevalue(side))) == []
    claim(rentals, start, 60)
    assert plain(rentals.getAccount(1)) == (60 * RATE, RATE, 48 * PENALTY, 0, NOTICE, PROVIDER_ENDED)
    assert money() == Money(paid=RATE, penalty=48 * PENALTY)


@pytest.mark.parametrize(("since", "owed_hours"), [(-1800, 5), (2 * HOUR, 3), (5 * HOUR, 0)])
def test_end__less_than_the_notice_is_left__pays_the_penalty_for_that_only(
    rentals, book, money, operator, start, since, owed_hours
):
    book(5)
    mine_at(start + since)

    rentals.end(1, sender=operator)

    assert money() == Money(locked=(5 - owed_hours) * RATE, penalty=owed_hours * PENALTY)


@pytest.mark.parametrize(
    ("served", "gpu_minutes", "verdict", "expected"),
    [
        (1800, 2 * 27, PAID, Money(paid=2 * 222 * 27 * 60)),
        (1800, 2 * 27 - 1, MISSED, Money(penalty=PENALTY)),
        (180, 0, CLOSED, Money()),
        (181, 0, MISSED, Money(penalty=2 * 222 * 181 // 10)),
    ],
)
def test_end__part_hour_lacks_more_minutes_than_a_whole_one_may__is_missed(
    rentals, offer, book, claim, epochs, money, operator, start, served, gpu_minutes, verdict, expected
):
    offer(notice=0)
    book(1, gpus=0b11, notice=0)
    mine_at(start + served)
    rentals.end(1, sender=operator)

    claim(rentals, start, gpu_minutes)

    assert (epochs(), money()) == ([verdict], expected)


def test_end__penalty_of_one_unit__is_paid_and_shown(rentals, offer, book, money, operator, start):
    offer(1000)
    book(1)
    mine_at(start + HOUR - 36)

    rentals.end(1, sender=operator)

    assert rentals.getAccount(1).penalty == money().penalty == 1


def test_end__with_an_hour_overdue__pays_both_penalties(rentals, book, money, operator, start):
    book(200)
    mine_at(start + HOUR + WEEK)

    rentals.end(1, sender=operator)

    assert money() == Money(locked=168 * RATE, penalty=(1 + NOTICE) * PENALTY)


def test_end__agent_books_and_ends_in_a_loop__spends_at_most_a_tenth_of_the_bond_in_a_day(
    rentals, offer, book, money, operator, agent, hour
):
    offer(BOND // 20)
    mine_at(hour + 60)
    for number in (1, 2):
        book(10)
        rentals.end(number, sender=agent)
    offer(1000)
    book(48)
    resets_at = hour + 60 + DAY
    mine_at(resets_at - 1)

    assert refusal(rentals.end, 3, sender=agent) == ("AgentLimitReached", SITE, resets_at)

    assert (refusal(rentals.end, 3, sender=operator), money().penalty) == (None, BOND // 10)
    mine_at(resets_at)
    rentals.end(3, sender=agent)
    assert money().penalty == BOND // 10 + 2400


def test_end__again_by_an_agent_that_is_over_its_limit__spends_nothing_and_so_is_allowed(
    market, rentals, offer, book, operator, agent, start
):
    offer(BOND // 20)
    book(10)
    mine_at(start + 60)
    rentals.end(1, sender=agent)
    market.unbond(SITE, BOND * 4 // 5, sender=operator)

    assert logged(rentals.end(1, sender=agent)) == []
