"""What a slash takes, and which bookings lose their cover."""

import pytest

from sledger.protocol.units import DAY, HOUR
from tests.contracts.calls import events, plain, refusal
from tests.contracts.helpers import MACHINE, MACHINE_IDS, SITE, WEEK, logged, mine_at, pack, rotate
from tests.contracts.market.helpers import (
    BOND,
    CLOSED,
    COOL_DOWN,
    COVER_LOST,
    EXPIRED,
    FUNDS,
    MISSED,
    MODEL,
    NO_LIMIT,
    NOTICE,
    PAID,
    SETTLED,
    fund,
    provide,
)

# At this rate the bond covers twenty hours, and after a slash eighteen.
SHARE = BOND // 20
NOTHING = "NothingToSlash", SITE


@pytest.fixture
def slash(challenges, cheat, stranger):
    return lambda *arguments: challenges.challengeRecord(*cheat(*arguments), sender=stranger)


def shed_by(receipt):
    return [number for _, number in events(receipt, "Shed")]


def test_slash__provider_runs_as_it_cheats__still_reaches_the_bond(
    market, challenges, cheat, operator, stranger, hour
):
    fault = cheat(hour)
    market.unbond(SITE, BOND, sender=operator)
    leaves_at = hour + HOUR + COOL_DOWN
    mine_at(hour + HOUR + WEEK)
    assert refusal(market.collectBond, SITE, operator) == ("CoolingDown", SITE, leaves_at)
    assert refusal(market.withdraw, 1, operator, sender=operator) == ("BalanceTooLow", operator, 0, 1)

    challenges.challengeRecord(*fault, sender=stranger)

    mine_at(leaves_at)
    market.collectBond(SITE, operator, sender=operator)
    assert plain(market.getBalance(operator)) == (900_000_000, 0)


def test_slash__part_is_leaving__takes_that_first_and_a_tenth_of_the_rest_next_time(
    market, slash, cover, operator, hour
):
    market.unbond(SITE, 150_000_000, sender=operator)

    slash(hour)
    assert cover() == (850_000_000, 0, 50_000_000)
    slash(hour + HOUR, hour + HOUR + DAY)
    assert cover() == (810_000_000, 0, 0)


def test_slash__bond_is_empty_or_one_unit__reverts_or_takes_that(
    market, challenges, cheat, operator, custodian, stranger, hour
):
    market.unbond(SITE, BOND, sender=operator)
    mine_at(hour + COOL_DOWN)
    market.collectBond(SITE, operator, sender=operator)
    fault = cheat(hour)
    assert refusal(challenges.challengeRecord, *fault) == NOTHING

    market.addBond(SITE, 1, custodian, 0, sender=operator)

    assert events(challenges.challengeRecord(*fault, sender=stranger), "Slashed") == [(SITE, stranger, 1, 0)]


@pytest.mark.parametrize(
    ("period", "offset"),
    [(DAY, 0), (DAY, 12 * HOUR), (DAY, DAY - 1), (DAY + 1, 0)],
    ids=["midnight", "noon", "before midnight", "where a longer day would hold two slashes"],
)
def test_slash__posts_less_than_a_day_apart__costs_one_slash_in_any_order(
    challenges, cheat, cover, stranger, hour, period, offset
):
    first = hour - hour % period + 3 * period + offset
    gaps = -DAY, 1 - DAY, 0, 0, DAY - 1, DAY
    early, *near, late = (cheat(hour + n * HOUR, first + gap) for n, gap in enumerate(gaps))

    for fault in (near.pop(1), late):
        challenges.challengeRecord(*fault, sender=stranger)

    assert {refusal(challenges.challengeRecord, *each) for each in near} == {("SlashedThatDay", SITE, first)}
    challenges.challengeRecord(*early, sender=stranger)
    assert cover() == (729_000_000, 0, 0)


def test_slash__key_not_vouched_for_or_disowned_when_it_posted__reverts(
    challenges, admissions, registry, vouch, cheat, governance, operator, successor, stranger, hour
):
    rotate(registry, governance, successor)
    before = cheat(hour, key=successor)
    mine_at(hour + HOUR + 1)
    vouch(successor)
    vouched = cheat(hour + HOUR, key=successor)
    admissions.disown(SITE, successor, sender=operator)
    after = cheat(hour + 2 * HOUR, key=successor)

    found = [refusal(challenges.challengeRecord, *each, sender=stranger) for each in (before, vouched, after)]

    assert found == [NOTHING, None, NOTHING]


def test_slash__faults_either_side_of_a_handover__slashes_each_provider_for_its_own_that_day(
    market, challenges, core, registry, cheat, governance, operator, newcomer, stranger, hour
):
    own = cheat(hour)
    registry.setOperator(SITE, newcomer, sender=governance)
    market.evictBond(SITE, operator, sender=stranger)
    nobodys = cheat(hour + HOUR)
    # Evicting again must not stretch what it answers for.
    market.evictBond(SITE, operator, sender=stranger)
    mine_at(hour + 3 * HOUR)
    provide(market, core, newcomer)
    successors = cheat(hour + 2 * HOUR)
    assert refusal(challenges.challengeRecord, *nobodys) == NOTHING

    for fault, bonds in ((own, [900_000_000, BOND]), (successors, [900_000_000] * 2)):
        challenges.challengeRecord(*fault, sender=stranger)
        assert [market.getBalance(each).locked for each in (operator, newcomer)] == bonds


def test_slash__leaves_exactly_enough__sheds_nothing(market, offer, book, slash, cover, operator, hour):
    offer(SHARE)
    book(18)

    assert shed_by(slash(hour)) == []
    assert logged(market.shed(SITE, operator, sender=operator)) == []
    assert cover() == (18 * SHARE, 18 * SHARE, 0)


def test_slash__leaves_too_little__sheds_the_newest_until_the_rest_fit(
    market, leases, rentals, offer, open_lease, book, slash, cover, free_gpus, operator, renter, start
):
    offer(SHARE)
    mine_at(start)
    book(17, gpus=0b00001)
    book(1, gpus=0b00010)
    open_lease(gpus=0b00100)
    book(1, gpus=0b01000)
    leases.end(3, sender=renter)
    open_lease(gpus=0b10000, rate=SHARE)

    assert shed_by(slash(start - HOUR)) == [5, 4]

    assert (cover(), market.getBond(SITE).newestBooking) == ((18 * SHARE, 18 * SHARE, 0), 2)
    assert [each.shed for each in market.getBookings([1, 2, 3, 4, 5])] == [False, False, False, True, True]
    assert free_gpus() == 0b1111_1100
    assert plain(rentals.dueOf([4]))[0][1:] == (0, True)
    assert refusal(leases.reportReady, 5, sender=operator) == ("ReadyTooLate", 5, start)
    assert events(leases.expire(5, sender=renter), "Receipt") == [(5, EXPIRED, MODEL, 1, 0, 0, 0)]
    assert events(rentals.settle(4, sender=renter), "RentalClosed") == [(4, COVER_LOST, 1)]
    assert plain(market.getBalance(renter)) == (FUNDS - 18 * SHARE, 18 * SHARE)
    assert (cover(), market.getBond(SITE).newestBooking) == ((18 * SHARE, 18 * SHARE, 0), 2)


def test_slash__sheds_a_running_rental_and_lease__pays_what_they_served_and_no_more(
    market, leases, rentals, offer, book, start_lease, slash, claim, epochs, renter, hour, start
):
    offer(SHARE)
    book(19)
    start_lease(start + HOUR, gpus=2, duration=2 * HOUR)

    assert shed_by(slash(hour, start + HOUR + 1800)) == [2, 1]

    assert events(claim(rentals, start, 60, 60, 60), "RentalClosed") == [(1, COVER_LOST, 17)]
    assert epochs() == [PAID, PAID, *[CLOSED] * 17]
    receipt = claim(leases, start + HOUR, 60, 60, number=2)
    assert events(receipt, "Receipt") == [(2, SETTLED, MODEL, 1, 1800, 399_600, 39_960)]
    assert plain(market.getBalance(renter)) == (FUNDS - 3 * SHARE // 2 - 399_600, 0)
    assert market.getBond(SITE).reserved == 0


def test_settle__rental_was_shed_after_its_machine_retired__releases_all_from_the_retirement(
    market, rentals, registry, offer, book, slash, governance, renter, hour, start
):
    offer(SHARE)
    book(19)
    registry.retireMachine(MACHINE, start, sender=governance)
    assert shed_by(slash(hour, start + 2 * HOUR)) == [1]

    rentals.settle(1, sender=renter)

    assert plain(market.getBalance(renter)) == (FUNDS - SHARE, SHARE)


def test_slash__older_booking_was_extended__sheds_that_first(
    rentals, offer, book, slash, cover, renter, hour
):
    offer(SHARE)
    book(9)
    book(9, gpus=2)
    rentals.extend(1, 1, SHARE, sender=renter)

    assert shed_by(slash(hour)) == [1]

    assert cover() == (18 * SHARE, 9 * SHARE, 0)
    assert refusal(rentals.extend, 1, 1, SHARE, sender=renter) == ("NotExtendable", 1)


def test_slash__bond_was_evicted__sheds_as_of_the_eviction(
    market, challenges, registry, offer, book, cheat, governance, operator, newcomer, hour, start
):
    offer(SHARE)
    book(20)
    fault = cheat(hour, start + 60)
    registry.setOperator(SITE, newcomer, sender=governance)
    market.evictBond(SITE, operator, sender=newcomer)
    mine_at(start + 2 * HOUR)

    assert shed_by(challenges.challengeRecord(*fault, sender=newcomer)) == [1]

    assert market.getBooking(1).end == start + 60


def test_claim__missed_hour_of_a_shed_rental__takes_no_cover_of_the_others_for_its_penalty(
    market, rentals, dollar, offer, book, slash, claim, epochs, cover, operator, custodian, hour, start
):
    offer(SHARE)
    book(18, gpus=2)
    book(2)
    assert shed_by(slash(hour, start + 2 * HOUR)) == [2]
    fund(market, dollar, operator, 7)
    market.addBond(SITE, 7, custodian, 0, sender=operator)
    market.unbond(SITE, 3, sender=operator)

    assert events(claim(rentals, start, 0, 0, number=2), "Penalised") == [(SITE, 2, 7)]

    assert (epochs(2), rentals.getAccount(2).penalty) == ([MISSED] * 2, 7)
    assert cover() == (18 * SHARE, 18 * SHARE, 0)


def test_shed__more_than_sixteen_lose_cover__anyone_finishes_and_nothing_is_booked_meanwhile(
    market, rentals, offer, book, slash, cover, operator, renter, stranger, hour
):
    rate = BOND // 200
    offer(rate)
    book(179, gpus=0b1)
    for place in range(1, 20):
        book(1, gpus=1 << place % 8, machine=pack(MACHINE_IDS[place // 8]))

    assert shed_by(slash(hour)) == list(range(20, 4, -1))

    assert cover() == (180 * rate, 182 * rate, 0)
    refused = refusal(rentals.book, MACHINE, 1 << 7, 1, FUNDS, NO_LIMIT, NOTICE, sender=renter)
    assert refused == ("BondTooLow", SITE, 0, rate)
    assert shed_by(market.shed(SITE, operator, sender=stranger)) == [4, 3]
    assert (cover(), market.getBond(SITE).newestBooking) == ((180 * rate, 180 * rate, 0), 2)
