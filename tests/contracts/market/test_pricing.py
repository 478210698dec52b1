"""Eight slots, a target of half, and a rate that starts at a dollar.

Each hour the signal moves a quarter of the way to the utilisation, and the rate by 12.5% times how far the
signal is from the target, as a part of the way to empty or full.
"""

from itertools import pairwise

import pytest

from sledger.protocol.units import DAY, HOUR, MAX_RATE
from tests.contracts.calls import plain
from tests.contracts.helpers import MACHINE, SITE, mine_at
from tests.contracts.market.helpers import ALL_GPUS, MODEL, NOTICE, RATE, Policy

DOLLAR, FLOOR, CEILING = 1_000_000, 250_000, 4_000_000
POLICY = Policy(capacity=8, floor=FLOOR, ceiling=CEILING)


@pytest.fixture(scope="module", autouse=True)
def floating(deployment, operator):
    deployment.market.setOffer(SITE, MODEL, DOLLAR, POLICY, NOTICE, "", sender=operator)


@pytest.fixture
def rate_at(market):
    def rate_at(time):
        mine_at(time)
        return market.getOffer(1).price.rate

    return rate_at


@pytest.mark.parametrize(
    ("gpus", "rate"),
    [(0b111, 992_188), (0b1111, DOLLAR), (0b1_1111, 1_007_812)],
    ids=["three", "four", "five"],
)
def test_price__one_slot_from_the_target__moves_at_the_top_of_the_hour(book, rate_at, hour, gpus, rate):
    book(2, gpus)

    assert [rate_at(hour + HOUR - 1), rate_at(hour + HOUR)] == [DOLLAR, rate]


def test_price__full_and_then_empty__climbs_to_the_ceiling_and_falls_to_the_floor(
    rentals, book, rate_at, stranger, hour
):
    book(17, ALL_GPUS)
    rising = [DOLLAR, *(rate_at(hour + n * HOUR) for n in range(1, 19))]
    rentals.settle(1, sender=stranger)
    falling = [CEILING, *(rate_at(hour + n * HOUR) for n in range(19, 49))]

    # The signal is 62.5% and then 71.875%, for steps of 3.125% and 5.46875%.
    assert rising[:3] == [DOLLAR, 1_031_250, 1_087_646]
    assert (rising, falling) == (sorted(rising), sorted(falling, reverse=True))
    assert (rising[-2:], falling[-2:]) == ([CEILING] * 2, [FLOOR] * 2)
    for rates in (rising, falling):
        assert 0.12 < max(abs(after - before) / before for before, after in pairwise(rates)) <= 0.125


def test_price__nothing_booked__falls_and_rests_on_the_floor(rentals, rate_at, hour):
    assert [rate_at(hour + n * HOUR) for n in (1, 2)] == [968_750, 915_772]
    assert rentals.quote(MACHINE, 2, 3).total == 6 * 915_772
    assert rate_at(hour + 400 * DAY) == FLOOR


@pytest.mark.parametrize(("before", "after"), [(0, 8), (8, 0), (0, 4), (8, 4), (0, 3), (8, 5), (0, 5)])
@pytest.mark.parametrize("rate", [FLOOR, CEILING])
def test_price__use_changes_at_a_bound__moves_as_it_would_hour_by_hour(
    market, rentals, offer, book, operator, hour, before, after, rate
):
    if before:
        book(2, 2**before - 1)
    mine_at(hour + 3 * HOUR)
    rentals.settleMany([1], sender=operator)
    if after:
        book(30, 2**after - 1)
    offer(rate, capacity=8, floor=FLOOR, ceiling=CEILING)
    signal, goal = market.getOffer(1).price.signal, 5 * 10**17

    for _ in range(12):
        signal = (3 * signal + after * 10**18 // 8) // 4
        step = rate * abs(signal - goal) // (8 * goal)
        rate = min(rate + step, CEILING) if signal > goal else max(rate - step, FLOOR)
    mine_at(hour + 15 * HOUR)

    assert plain(market.getOffer(1).price)[:2] == (rate, signal)


def test_price__burst_across_the_top_of_an_hour__counts_for_its_seconds_only(
    leases, start_lease, rate_at, renter, hour
):
    start_lease(hour + 45 * 60, gpus=ALL_GPUS)
    mine_at(hour + 75 * 60)
    leases.end(1, sender=renter)

    # A quarter of each hour was used, so the signal is 43.75% and then 39.0625%.
    assert [rate_at(hour + 2 * HOUR - 1), rate_at(hour + 2 * HOUR)] == [984_375, 957_459]


def test_price__pledge_cut_below_its_use__counts_as_full(market, book, rate_at, operator, hour):
    book(2, ALL_GPUS)
    market.setOffer(SITE, MODEL, 0, POLICY._replace(capacity=1), NOTICE, "", sender=operator)

    assert rate_at(hour + HOUR) == 1_031_250


def test_price__fixed_or_nothing_pledged__stays(market, book, rate_at, operator, hour):
    book(30, ALL_GPUS)
    market.setOffer(SITE, MODEL, 0, POLICY._replace(capacity=0), NOTICE, "", sender=operator)
    assert rate_at(hour + 5 * HOUR) == DOLLAR
    market.setOffer(SITE, MODEL, 0, Policy(capacity=8), NOTICE, "", sender=operator)
    assert rate_at(hour + DAY) == RATE


def test_price__use_changes_within_an_hour__adds_up_its_gpu_seconds(market, book, hour):
    def use_at(time):
        mine_at(time)
        return plain(market.getOffer(1).price)[2:]

    mine_at(hour + 100)
    book(3, 0b11)
    mine_at(hour + 300)
    book(3, 0b11100)

    assert use_at(hour + 310) == (5, hour + 310, 2 * 200 + 5 * 10)
    assert use_at(hour + HOUR + 7) == (5, hour + HOUR + 7, 5 * 7)


def test_price__untouched_for_over_a_week__moves_for_168_hours_only(market, book, rate_at, operator, hour):
    market.setOffer(
        SITE, MODEL, 1000, POLICY._replace(floor=1000, ceiling=MAX_RATE), NOTICE, "", sender=operator
    )
    book(200, 0b1_1111)

    before, last, after = (rate_at(hour + n * HOUR) for n in (167, 168, 169))

    assert before < last == after < MAX_RATE


def test_set_offer__rate_was_floating_or_fixed__keeps_or_resets_the_signal(market, operator, hour):
    def signal_after(policy):
        market.setOffer(SITE, MODEL, 0, policy, NOTICE, "", sender=operator)
        return market.getOffer(1).price.signal

    mine_at(hour + HOUR)
    assert signal_after(Policy()) == 375 * 10**15
    mine_at(hour + 2 * HOUR)
    assert market.getOffer(1).price.signal == 375 * 10**15
    assert signal_after(POLICY._replace(target_percent=80)) == 800 * 10**15


@pytest.mark.parametrize("capacity", [4, 7])
def test_price__steady_use__moves_the_signal_to_the_last_digit(market, book, operator, hour, capacity):
    book(30, 0b1_1111)
    market.setOffer(SITE, MODEL, 0, POLICY._replace(capacity=capacity), NOTICE, "", sender=operator)
    signal, utilisation = 5 * 10**17, min(10**18, 5 * 10**18 // capacity)

    for n in range(1, 16):
        mine_at(hour + n * HOUR)
        signal = (3 * signal + utilisation) // 4
        assert market.getOffer(1).price.signal == signal, n
