"""A rental's hour is paid whole, or is refunded with a penalty from the bond."""

import pytest

from sledger.protocol.units import HOUR
from tests.contracts.calls import events, plain
from tests.contracts.helpers import SITE, WEEK, logged, mine_at
from tests.contracts.market.helpers import (
    BOND,
    CLOSED,
    MISSED,
    PAID,
    PENALTY,
    PENDING,
    RATE,
    TERM_OVER,
    Money,
)


def test_claim__at_and_just_under_the_sla__pays_the_whole_hour_or_a_penalty(
    rentals, book, claim, epochs, money, start
):
    book(2, gpus=0b111)

    assert logged(claim(rentals, start, 3 * 57)) == [
        ("EpochsJudged", 1, 1, 0),
        ("Unlocked", SITE, 1, 3 * RATE, 0, 0),
    ]
    assert logged(claim(rentals, start + HOUR, 3 * 57 - 1)) == [
        ("EpochsJudged", 1, 0, 1),
        ("RentalClosed", 1, TERM_OVER, 0),
        ("Vacated", SITE, 1),
        ("Unlocked", SITE, 1, 0, 0, 3 * RATE),
        ("Penalised", SITE, 1, 3 * PENALTY),
    ]
    assert plain(rentals.getRental(1)) == (2, 2, 1, 1, TERM_OVER, 3 * RATE)
    assert plain(rentals.getAccount(1))[:3] == (6 * RATE, 3 * RATE, 3 * PENALTY)
    assert (epochs(), money()) == ([PAID, MISSED], Money(paid=3 * RATE, penalty=3 * PENALTY))


def test_claim__out_of_order_and_after_many_misses__pays_every_hour_that_is_proved(
    rentals, book, claim, epochs, money, start
):
    book(8)
    claim(rentals, start + 3 * HOUR, 0, 56, 1)
    claim(rentals, start, 0, 57)
    assert epochs() == [MISSED, PAID, PENDING, MISSED, MISSED, MISSED, PENDING, PENDING]
    assert plain(rentals.getRental(1)) == (8, 5, 1, 3, 0, RATE)

    assert events(claim(rentals, start + 2 * HOUR, *[60] * 5), "EpochsJudged") == [(1, 2, 0)]

    assert rentals.getEpochs(1, 5, 9) == [MISSED, PAID, PENDING]
    assert plain(rentals.getRental(1)) == (8, 7, 3, 0, 0, RATE)
    assert plain(rentals.getAccount(1))[:3] == (8 * RATE, 3 * RATE, 4 * PENALTY)
    assert money() == Money(paid=3 * RATE, locked=RATE, penalty=4 * PENALTY)


def test_claim__two_whole_weeks__keeps_each_verdict_in_its_place(rentals, book, claim, epochs, money, start):
    book(336)
    minutes = [0 if n % 7 == 3 else 60 for n in range(336)]

    claim(rentals, start, *minutes[:168])
    claim(rentals, start + WEEK, *minutes[168:])

    assert epochs() == [PAID if each else MISSED for each in minutes]
    assert money() == Money(paid=288 * RATE, penalty=48 * PENALTY)


def test_claim__penalty_with_part_of_the_bond_leaving__takes_that_first_and_rounds_down_each_hour(
    market, rentals, offer, book, claim, cover, operator, start
):
    offer(1009)
    book(3)
    market.unbond(SITE, 150, sender=operator)

    claim(rentals, start, 0, 0)

    assert cover() == (BOND - 200, 1009, 0)


@pytest.mark.parametrize(
    ("served", "gpu_minutes", "confirmed"),
    [(1800, 60, 1800), (1800, 59, 1740), (1800, 120, 1800), (3599, 2, 59), (1, 2, 1), (1800, 0, 0)],
)
def test_claim__last_part_hour_of_a_cancelled_rental__pays_its_confirmed_seconds_and_is_never_missed(
    rentals, offer, book, claim, epochs, money, operator, renter, start, served, gpu_minutes, confirmed
):
    offer(notice=0)
    book(3, gpus=0b11, notice=0)
    mine_at(start + HOUR + served)
    rentals.cancel(1, sender=renter)

    claim(rentals, start, 120, gpu_minutes, 120)

    assert epochs() == [PAID, PAID if confirmed else CLOSED, CLOSED]
    assert money() == Money(paid=2 * RATE + 2 * 222 * confirmed)
    assert plain(rentals.recordOf(operator)) == (1 + bool(confirmed), 0)


def test_claim__only_a_last_second_is_left_and_the_tally_starts_earlier__pays_that_second(
    rentals, book, claim, money, operator, start
):
    book(3)
    mine_at(start + 2 * HOUR + 1)
    rentals.end(1, sender=operator)
    claim(rentals, start, 60, 60)

    claim(rentals, start, 60, 60, 1)

    assert money() == Money(paid=2 * RATE + 222, penalty=(RATE - 222) // 10)


def test_settle__site_falls_silent__misses_each_epoch_a_week_after_its_end(
    rentals, book, claim, epochs, money, renter, start
):
    book(5)
    claim(rentals, start + 2 * HOUR, 60)
    mine_at(start + HOUR + WEEK - 1)
    assert logged(rentals.settle(1, sender=renter)) == [("Vacated", SITE, 1)]

    mine_at(start + HOUR + WEEK)
    assert events(rentals.settle(1, sender=renter), "EpochsJudged") == [(1, 0, 1)]
    assert money() == Money(paid=RATE, locked=3 * RATE, penalty=PENALTY)
    mine_at(start + 5 * HOUR + WEEK)
    assert events(rentals.settle(1, sender=renter), "RentalClosed") == [(1, TERM_OVER, 0)]
    assert epochs() == [MISSED, MISSED, PAID, MISSED, MISSED]
    assert money() == Money(paid=RATE, penalty=4 * PENALTY)


def test_settle__more_epochs_overdue_than_one_call_judges__resumes(
    rentals, offer, book, money, renter, start
):
    offer(max_epochs=340)
    book(340)
    mine_at(start + 340 * HOUR + WEEK)

    rentals.settle(1, sender=renter)
    assert (rentals.getRental(1).judged, rentals.dueOf([1])[0].needsSettling) == (336, True)
    rentals.settle(1, sender=renter)

    assert plain(rentals.getRental(1)) == (340, 340, 0, 255, TERM_OVER, RATE)
    assert money() == Money(penalty=340 * PENALTY)


def test_record_of__two_rentals_and_a_lease__adds_up_the_providers_epochs(
    rentals, leases, book, start_lease, claim, operator, renter, hour, start
):
    book(4)
    book(3, gpus=0b110)
    start_lease(gpus=0b1000)

    claim(leases, hour, 60, number=3)
    claim(rentals, start, 60, 0, 60)
    claim(rentals, start, 120, 60, 120, number=2)
    claim(rentals, start, 60, 60, 60, 60)

    assert [plain(rentals.recordOf(each)) for each in (operator, renter)] == [(5, 2), (0, 0)]
