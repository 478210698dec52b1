"""An hour confirms a lease's seconds in it, less 60 for each top of a minute that its tally lacks."""

import pytest

from sledger.protocol.units import HOUR
from tests.contracts.calls import events, plain
from tests.contracts.helpers import SITE, WEEK, logged, mine_at
from tests.contracts.market.helpers import FUNDS, MODEL, RATE, SETTLED, Money


def test_claim__twenty_metered_minutes_on_one_gpu__costs_266400(
    market, leases, start_lease, claim, money, renter, hour
):
    start_lease(hour + 300)
    mine_at(hour + 1500)
    leases.end(1, sender=renter)

    receipt = claim(leases, hour, 20)

    assert logged(receipt) == [
        ("HourConfirmed", 1, hour, 1200),
        ("Receipt", 1, SETTLED, MODEL, 1, 1200, 266_400, 26_640),
        ("Unlocked", SITE, 1, 239_760, 26_640, 0),
    ]
    assert plain(leases.getLease(1)) == (SETTLED, HOUR, 1200, 0b1, RATE, 266_400, 26_640)
    assert money() == Money(239_760, 26_640)
    assert market.getBond(SITE).newestBooking == 0


@pytest.mark.parametrize(
    ("since", "until", "gpu_count", "gpu_minutes", "confirmed"),
    [
        pytest.param(30, 200, 1, 3, 170, id="part minutes at both ends"),
        pytest.param(30, 200, 1, 2, 110, id="a sample missing"),
        pytest.param(60, 180, 1, 2, 120, id="the top that it ends on is not its own"),
        pytest.param(60, 181, 1, 2, 61, id="the top that it starts on is, and so is one it outlives"),
        pytest.param(59, 61, 1, 1, 2, id="two seconds around a top"),
        pytest.param(61, 119, 1, 60, 0, id="between two tops"),
        pytest.param(1, 119, 1, 0, 0, id="no minute, and longer than its missing sample"),
        pytest.param(0, 600, 4, 39, 540, id="one GPU of four missing for a minute"),
        pytest.param(59, 121, 2, 1, 0, id="never below zero"),
        pytest.param(30, 200, 1, 60, 170, id="a tally longer than the lease"),
        pytest.param(0, 3600, 2, 480, 3600, id="the minutes of eight GPUs"),
        pytest.param(3000, 3600, 1, 10, 600, id="ending on the hour"),
    ],
)
def test_claim__part_of_one_hour__charges_the_confirmed_seconds_and_returns_the_rest(
    market, leases, start_lease, claim, renter, hour, since, until, gpu_count, gpu_minutes, confirmed
):
    start_lease(hour + since, gpus=2**gpu_count - 1, duration=until - since)

    receipt = claim(leases, hour, gpu_minutes)

    charged = 222 * gpu_count * confirmed
    assert events(receipt, "Receipt") == [(1, SETTLED, MODEL, gpu_count, confirmed, charged, charged // 10)]
    assert plain(market.getBalance(renter)) == (FUNDS - charged, 0)


@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reversed"])
def test_claim__across_an_hour__rounds_the_charge_and_the_fee_once(
    leases, start_lease, claim, money, hour, step
):
    start_lease(hour + HOUR - 64, rate=1_000_000, duration=74)

    for hour_start in (hour, hour + HOUR)[::step]:
        claim(leases, hour_start, 1)

    # Hour by hour it would be 17,777 + 2,777, with fees of 1,777 + 277.
    assert money() == Money(20_555 - 2055, 2055)


def test_claim__charge_and_lost_minute_both_round_down__leaves_nothing_locked(
    leases, start_lease, claim, money, hour
):
    start_lease(rate=1_000_000)

    claim(leases, hour, 59)

    assert money() == Money(983_333 - 98_333, 98_333)


def test_claim__six_hours_over_seven__pays_and_releases_as_each_is_decided(
    leases, start_lease, claim, money, renter, hour
):
    start_lease(hour + 1800, duration=6 * HOUR)
    claim(leases, hour + HOUR, 50)
    assert money() == Money(599_400, 66_600, 5 * RATE)
    claim(leases, hour, 30)
    claim(leases, hour + 6 * HOUR, 30)
    assert leases.getLease(1).hoursProved == 0b100_0011
    mine_at(hour + 6 * HOUR + WEEK)

    receipt = leases.settle(1, sender=renter)

    assert events(receipt, "Receipt") == [(1, SETTLED, MODEL, 1, 6600, 1_465_200, 146_520)]
    assert money() == Money(1_318_680, 146_520)


def test_claim__first_part_holds_no_top_of_a_minute__is_free_and_needs_no_tally(
    leases, start_lease, claim, money, hour
):
    start_lease(hour + HOUR - 59, duration=59 + 600)

    assert events(claim(leases, hour + HOUR, 10), "Receipt") == [(1, SETTLED, MODEL, 1, 600, 133_200, 13_320)]
    assert money() == Money(119_880, 13_320)
