import pytest

from sledger.protocol.units import DAY, HOUR
from sledger.protocol.verdicts import Verdict
from tests.contracts.helpers import MACHINE, SITE, logged, mine_at, rotate
from tests.contracts.market.helpers import (
    ALL_GPUS,
    CLOSED,
    FUNDS,
    MET,
    MISSED,
    NO_LIMIT,
    PAID,
    PENDING,
    RATE,
    SHORT,
    TERM_OVER,
    TOO_MANY_MISSES,
    deploy_market,
    events,
    fund,
    line,
    plain,
    provide,
    refusal,
)


@pytest.fixture
def start(hour):
    return hour + HOUR


@pytest.fixture
def served(rentals, post, start):
    """Posts the first epochs with so many GPU-minutes each."""
    return lambda *counts: post(start, *([line(rentals, 1, count)] if count else [] for count in counts))


@pytest.fixture
def prove(rentals, stranger):
    return lambda evidence: rentals.prove(1, *evidence, sender=stranger)


@pytest.fixture
def epochs(rentals):
    return lambda: rentals.getEpochs(1, 0, 99)


def test_prove__at_and_just_under_the_sla__pays_a_whole_slice_or_none(
    rentals, book, served, post, prove, epochs, money, start
):
    book(2, gpus=0b111)
    [met] = served(3 * 57)

    assert logged(prove(met)) == [
        ("EpochProved", 1, start, 10_260),
        ("EpochJudged", 1, start, PAID),
        ("Unlocked", SITE, 1, 3 * RATE, 0, 0),
    ]
    assert logged(prove(*post(start + HOUR, [line(rentals, 1, 3 * 57 - 1)]))) == [
        ("EpochProved", 1, start + HOUR, 10_200),
        ("EpochJudged", 1, start + HOUR, MISSED),
        ("RentalClosed", 1, TERM_OVER, 0),
        ("Unlocked", SITE, 1, 0, 0, 3 * RATE),
        ("Vacated", SITE, 1),
        ("BookingClosed", SITE, 1),
    ]
    assert plain(rentals.getRental(1)) == (2, 2, 1, 1, TERM_OVER, 3 * RATE)
    assert (epochs(), money()) == ([PAID, MISSED], (3 * RATE, 0, 0))
    assert refusal(rentals.prove, 1, *met) == refusal(rentals.settle, 1) == ("NotOpen", 1)


def test_prove__out_of_order__waits_and_judges_in_order(rentals, book, served, prove, epochs, money, start):
    """The three misses come first, but a settled epoch lies between them."""
    book(6)
    evidence = served(0, 0, 60, 56, 60)
    for number in (3, 1, 0, 4):
        prove(evidence[number])
    assert epochs() == [MISSED, MISSED, PENDING, SHORT, MET, PENDING]
    assert money() == (0, 0, 4 * RATE)
    assert refusal(rentals.prove, 1, *evidence[4]) == ("AlreadyProved", 1, start + 4 * HOUR)

    judged = events(prove(evidence[2]), "EpochJudged")

    assert judged == [(1, start + n * HOUR, verdict) for n, verdict in ((2, PAID), (3, MISSED), (4, PAID))]
    assert plain(rentals.getRental(1)) == (6, 5, 2, 0, 0, RATE)
    assert money() == (2 * RATE, 0, RATE)


def test_prove__third_miss_in_a_row__closes_it_and_returns_the_remainder(
    book, served, prove, epochs, money, free_gpus, start
):
    book(7)
    evidence = served(60, 56, 0, 1, 60)
    for number in (4, 0, 1, 2):
        prove(evidence[number])

    receipt = prove(evidence[3])

    assert events(receipt, "RentalClosed") == [(1, TOO_MANY_MISSES, 3)]
    assert events(receipt, "Rescheduled") == [(SITE, 1, start, start + 5 * HOUR)]
    assert epochs() == [PAID, *[MISSED] * 3, *[CLOSED] * 3]
    assert (money(), free_gpus()) == ((RATE, 0, 0), ALL_GPUS)


def test_settle__site_falls_silent__misses_each_epoch_a_day_after_its_end(
    rentals, book, epochs, money, renter, start
):
    book(168)
    mine_at(start + HOUR + DAY - 1)
    assert logged(rentals.settle(1, sender=renter)) == []

    mine_at(start + HOUR + DAY)
    assert events(rentals.settle(1, sender=renter), "EpochJudged") == [(1, start, MISSED)]
    assert money() == (0, 0, 167 * RATE)
    mine_at(start + 3 * HOUR + DAY)
    assert events(rentals.settle(1, sender=renter), "RentalClosed") == [(1, TOO_MANY_MISSES, 165)]
    assert (epochs()[:4], money()) == ([MISSED, MISSED, MISSED, CLOSED], (0, 0, 0))


def test_settle__evidence_waited_behind_a_gap__pays_it_however_late(
    rentals, book, served, prove, epochs, money, operator, start
):
    book(2)
    prove(served(60, 60)[1])
    mine_at(start + 30 * DAY)

    rentals.settle(1, sender=operator)

    assert (epochs(), money()) == ([MISSED, PAID], (RATE, 0, 0))


def test_settle__more_epochs_overdue_than_one_call_judges__resumes(
    governance, ledger, settlement, dollar, treasury, operator, renter, start
):
    market, _, rentals, _ = deploy_market(governance, ledger, settlement, treasury, max_misses=255)
    fund(market, dollar, renter, FUNDS)
    provide(market, dollar, operator)
    rentals.book(MACHINE, 1, 40, FUNDS, NO_LIMIT, sender=renter)
    mine_at(start + 3 * DAY)

    rentals.settle(1, sender=renter)
    assert rentals.getRental(1).judged == 32
    rentals.settle(1, sender=renter)

    assert plain(rentals.getRental(1)) == (40, 40, 0, 40, TERM_OVER, RATE)
    assert plain(market.getBalance(renter)) == (FUNDS, 0)


def test_settle__key_revoked_mid_rental__misses_what_was_not_yet_paid_and_goes_on(
    rentals, registry, book, served, post, prove, epochs, money, governance, custodian, successor, start
):
    book(4)
    paid, unsent, waiting = served(60, 60, 60)
    prove(paid)
    prove(waiting)

    registry.revokeKey(custodian, start, sender=governance)

    assert refusal(rentals.prove, 1, *unsent) == ("RecordInvalid", Verdict.HourVoid)
    rotate(registry, governance, successor)
    prove(*post(start + 3 * HOUR, [line(rentals, 1, 60)], key=successor))
    assert epochs() == [PAID, PENDING, MET, MET]
    mine_at(start + 2 * HOUR + DAY)
    rentals.settle(1, sender=governance)
    assert (epochs(), money()) == ([PAID, MISSED, MISSED, PAID], (2 * RATE, 0, 0))


def test_settle__two_epochs_overdue__returns_both_at_once(rentals, book, money, renter, start):
    book(5)
    mine_at(start + 2 * HOUR + DAY)

    rentals.settle(1, sender=renter)

    assert money() == (0, 0, 3 * RATE)
