"""What a slash takes, and which bookings lose their cover."""

import pytest

from sledger.protocol.units import HOUR
from tests.contracts.helpers import MACHINE, MACHINE_IDS, SITE, WEEK, logged, make_record, mine_at, pack
from tests.contracts.market.helpers import (
    BOND,
    CLOSED,
    COOL_DOWN,
    COVER_LOST,
    EXPIRED,
    FUNDS,
    MODEL,
    NO_LIMIT,
    PAID,
    RATE,
    SETTLED,
    deploy_market,
    events,
    leaf,
    line,
    plain,
    provide,
    refusal,
)


@pytest.fixture
def cheat(post_records):
    """Posts an hour that breaks a rule, and gives the arguments that prove it."""

    def cheat(hour_start):
        [(bad, *_)] = post_records(hour_start, [make_record(hour_start, n, version=2) for n in MACHINE_IDS])
        return SITE, hour_start, leaf(bad)

    return cheat


@pytest.fixture
def slash(challenges, cheat, stranger):
    return lambda hour_start: challenges.challengeRecord(*cheat(hour_start), sender=stranger)


@pytest.fixture
def shrink_bond(market, operator, hour):
    """Leaves a bond of `amount` with nothing cooling down, and gives the time that this took it to."""

    def shrink_bond(amount):
        market.unbond(SITE, BOND - amount, sender=operator)
        mine_at(hour + COOL_DOWN)
        market.collectBond(SITE, sender=operator)
        market.withdraw(BOND - amount, operator, sender=operator)
        return hour + COOL_DOWN

    return shrink_bond


def shed_by(receipt):
    return [number for _, number in events(receipt, "Shed")]


def test_slash__provider_runs_as_it_cheats__still_reaches_the_bond(
    market, challenges, cheat, operator, stranger, hour
):
    fault = cheat(hour)
    market.unbond(SITE, BOND, sender=operator)
    leaves_at = hour + HOUR + COOL_DOWN
    mine_at(hour + HOUR + WEEK)
    assert refusal(market.collectBond, SITE) == ("CoolingDown", SITE, leaves_at)
    assert refusal(market.withdraw, 1, operator, sender=operator) == ("BalanceTooLow", operator, 0, 1)

    challenges.challengeRecord(*fault, sender=stranger)

    mine_at(leaves_at)
    assert logged(market.collectBond(SITE, sender=operator)) == [("Unbonded", SITE, operator, 900_000_000)]
    assert plain(market.getBalance(operator)) == (900_000_000, 0)


def test_slash__part_is_leaving__takes_that_first_and_a_tenth_of_the_rest_next_time(
    market, slash, cover, operator, hour
):
    market.unbond(SITE, 150_000_000, sender=operator)

    slash(hour)
    assert cover() == (850_000_000, 0, 50_000_000)
    slash(hour + HOUR)
    assert cover() == (810_000_000, 0, 0)


def test_slash__no_bond_or_one_put_up_after_the_post__reverts(
    governance, ledger, settlement, treasury, dollar, cheat, operator, hour
):
    market, _, _, challenges = deploy_market(governance, ledger, settlement, treasury)
    fault = cheat(hour)
    assert refusal(challenges.challengeRecord, *fault) == ("NothingToSlash", SITE)
    mine_at(hour + HOUR + 1)

    provide(market, dollar, operator)

    assert refusal(challenges.challengeRecord, *fault) == ("NothingToSlash", SITE)
    assert refusal(challenges.challengeRecord, *cheat(hour + HOUR), sender=operator) is None


def test_slash__bond_evicted__answers_for_posts_up_to_that_second_only(
    market, challenges, registry, cheat, cover, governance, newcomer, stranger, hour
):
    registry.setOperator(SITE, newcomer, sender=governance)
    mine_at(hour + 2 * HOUR)
    market.evictBond(SITE, sender=stranger)
    own = cheat(hour)
    mine_at(hour + 2 * HOUR + 1)
    successors = cheat(hour + HOUR)
    # Evicting again must not stretch what it answers for.
    market.evictBond(SITE, sender=stranger)

    assert refusal(challenges.challengeRecord, *successors, sender=stranger) == ("NothingToSlash", SITE)
    challenges.challengeRecord(*own, sender=stranger)

    assert cover() == (0, 0, 900_000_000)


def test_slash__leaves_exactly_enough__sheds_nothing(market, shrink_bond, book, slash, cover, stranger, hour):
    shrink_bond(10 * RATE)
    book(9)

    assert shed_by(slash(hour)) == []
    assert logged(market.shed(SITE, sender=stranger)) == []
    assert cover() == (9 * RATE, 9 * RATE, 0)


def test_slash__leaves_too_little__sheds_the_newest_until_the_rest_fit(
    market, leases, rentals, shrink_bond, open_lease, book, slash, cover, free_gpus, operator, renter, hour
):
    time = shrink_bond(20 * RATE)
    book(17, gpus=0b00001)
    book(1, gpus=0b00010)
    open_lease(gpus=0b00100)
    book(1, gpus=0b01000)
    leases.end(3, sender=renter)
    open_lease(gpus=0b10000)

    assert shed_by(slash(hour)) == [5, 4]

    assert (cover(), market.getBond(SITE).newestBooking) == ((18 * RATE, 18 * RATE, 0), 2)
    assert [each.shed for each in market.getBookings([1, 2, 3, 4, 5])] == [False, False, False, True, True]
    assert free_gpus() == 0b1111_1100
    assert refusal(leases.reportReady, 5, sender=operator) == ("ReadyTooLate", 5, time)
    assert events(leases.expire(5, sender=renter), "Receipt") == [(5, EXPIRED, MODEL, 1, 0, 0, 0)]
    assert events(rentals.settle(4, sender=renter), "RentalClosed") == [(4, COVER_LOST, 1)]
    assert plain(market.getBalance(renter)) == (FUNDS - 18 * RATE, 18 * RATE)
    assert (cover(), market.getBond(SITE).newestBooking) == ((18 * RATE, 18 * RATE, 0), 2)


def test_slash__sheds_a_running_rental_and_lease__pays_what_they_served_and_no_more(
    market, leases, rentals, challenges, shrink_bond, cheat, book, start_lease, post, operator, renter, hour
):
    time = shrink_bond(21 * RATE)
    fault = cheat(hour)
    book(19)
    start = time + HOUR
    start_lease(start + HOUR, gpus=2, duration=2 * HOUR)
    [first] = post(start, [line(rentals, 1, 60)])
    mine_at(start + HOUR + 58 * 60)

    assert shed_by(challenges.challengeRecord(*fault, sender=operator)) == [2, 1]

    [second] = post(start + HOUR, [line(rentals, 1, 58), line(leases, 2, 58)])
    assert refusal(rentals.prove, 1, *second) == ("HourNotBooked", 1, start + HOUR)
    assert events(rentals.prove(1, *first, sender=operator), "RentalClosed") == [(1, COVER_LOST, 18)]
    assert rentals.getEpochs(1, 0, 99) == [PAID, *[CLOSED] * 18]
    receipt = leases.prove(2, *second, sender=operator)
    assert events(receipt, "Receipt") == [(2, SETTLED, MODEL, 1, 3480, 772_560, 77_256)]
    assert plain(market.getBalance(renter)) == (FUNDS - RATE - 772_560, 0)
    assert market.getBond(SITE).reserved == 0


def test_shed__more_than_sixteen_lose_cover__anyone_finishes_and_nothing_is_booked_meanwhile(
    market, rentals, shrink_bond, book, slash, cover, renter, stranger, hour
):
    shrink_bond(180 * RATE)
    book(161, gpus=0b1)
    for place in range(1, 20):
        book(1, gpus=1 << place % 8, machine=pack(MACHINE_IDS[place // 8]))

    assert shed_by(slash(hour)) == list(range(20, 4, -1))

    assert cover() == (162 * RATE, 164 * RATE, 0)
    refused = refusal(rentals.book, MACHINE, 1 << 7, 1, FUNDS, NO_LIMIT, sender=renter)
    assert refused == ("BondTooLow", SITE, 0, RATE)
    assert shed_by(market.shed(SITE, sender=stranger)) == [4, 3]
    assert (cover(), market.getBond(SITE).newestBooking) == ((162 * RATE, 162 * RATE, 0), 2)


def test_slash__bond_put_up_the_second_of_the_post__reaches_it(
    governance, ledger, settlement, treasury, dollar, cheat, operator, hour
):
    market, _, _, challenges = deploy_market(governance, ledger, settlement, treasury)
    fault = cheat(hour)

    provide(market, dollar, operator)

    assert refusal(challenges.challengeRecord, *fault, sender=operator) is None
