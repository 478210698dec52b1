"""An hour confirms a lease's seconds in it, less 60 for each top of a minute that its line lacks."""

import pytest

from sledger.protocol.units import DAY, HOUR
from sledger.protocol.verdicts import Verdict
from tests.contracts.helpers import SITE, logged, mine_at, rotate
from tests.contracts.market.helpers import FUNDS, MODEL, RATE, SETTLED, events, line, plain, refusal


def test_prove__twenty_metered_minutes_on_one_gpu__costs_266400(
    market, leases, start_lease, post, money, renter, stranger, hour
):
    start_lease(hour + 300)
    mine_at(hour + 1500)
    leases.end(1, sender=renter)

    receipt = leases.prove(1, *post(hour, [line(leases, 1, 20)])[0], sender=stranger)

    assert logged(receipt) == [
        ("HourConfirmed", 1, hour, 1200),
        ("Unlocked", SITE, 1, 239_760, 26_640, 0),
        ("Receipt", 1, SETTLED, MODEL, 1, 1200, 266_400, 26_640),
        ("BookingClosed", SITE, 1),
    ]
    assert plain(leases.getLease(1)) == (SETTLED, HOUR, 1200, 0b1, RATE, 266_400, 26_640)
    assert money() == (239_760, 26_640, 0)
    assert market.getBond(SITE).newestBooking == 0


@pytest.mark.parametrize(
    ("start", "end", "gpu_count", "gpu_minutes", "confirmed"),
    [
        pytest.param(30, 200, 1, 3, 170, id="part minutes at both ends"),
        pytest.param(30, 200, 1, 2, 110, id="a sample missing"),
        pytest.param(60, 180, 1, 2, 120, id="the top that it ends on is not its own"),
        pytest.param(60, 181, 1, 2, 61, id="the top that it starts on is, and so is one it outlives"),
        pytest.param(59, 61, 1, 1, 2, id="two seconds around a top"),
        pytest.param(61, 119, 1, 0, 0, id="between two tops, with no line"),
        pytest.param(1, 119, 1, 0, 0, id="no line, and longer than its missing sample"),
        pytest.param(0, 600, 4, 39, 540, id="one GPU of four missing for a minute"),
        pytest.param(59, 121, 2, 1, 0, id="never below zero"),
        pytest.param(30, 200, 1, 60, 170, id="a line longer than the lease"),
        pytest.param(3000, 3600, 1, 10, 600, id="ending on the hour"),
    ],
)
def test_prove__part_of_one_hour__charges_the_confirmed_seconds_and_returns_the_rest(
    market, leases, start_lease, post, renter, hour, start, end, gpu_count, gpu_minutes, confirmed
):
    start_lease(hour + start, gpus=2**gpu_count - 1, duration=end - start)
    [evidence] = post(hour, [line(leases, 1, gpu_minutes)] if gpu_minutes else [])

    receipt = leases.prove(1, *evidence, sender=renter)

    charged = 222 * gpu_count * confirmed
    assert events(receipt, "Receipt") == [(1, SETTLED, MODEL, gpu_count, confirmed, charged, charged // 10)]
    assert plain(market.getBalance(renter)) == (FUNDS - charged, 0)


@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reversed"])
def test_prove__across_an_hour__rounds_the_charge_and_the_fee_once(
    leases, start_lease, post, money, stranger, hour, step
):
    start_lease(hour + HOUR - 64, rate=1_000_000, duration=74)

    for evidence in post(hour, *[[line(leases, 1, 1, 1_000_000)]] * 2)[::step]:
        leases.prove(1, *evidence, sender=stranger)

    # Hour by hour it would be 17,777 + 2,777, with fees of 1,777 + 277.
    assert money() == (20_555 - 2055, 2055, 0)


def test_prove__six_hours_over_seven__pays_and_releases_as_each_is_decided(
    leases, start_lease, post, money, renter, stranger, hour
):
    start_lease(hour + 1800, duration=6 * HOUR)
    first, second = post(hour, [line(leases, 1, 30)], [line(leases, 1, 50)])
    leases.prove(1, *second, sender=stranger)
    assert money() == (599_400, 66_600, 5 * RATE)
    leases.prove(1, *first, sender=stranger)
    leases.prove(1, *post(hour + 6 * HOUR, [line(leases, 1, 30)])[0], sender=stranger)
    assert leases.getLease(1).hoursProved == 0b100_0011
    mine_at(hour + 6 * HOUR + DAY)

    receipt = leases.settle(1, sender=renter)

    assert events(receipt, "Receipt") == [(1, SETTLED, MODEL, 1, 6600, 1_465_200, 146_520)]
    assert money() == (1_318_680, 146_520, 0)


def test_prove__record_of_several_bookings__pays_each_its_own_line_at_the_rate_on_the_chain(
    leases, start_lease, post, money, stranger, hour
):
    for gpus in (0b0001, 0b0110, 0b1000):
        start_lease(gpus=gpus)
    [evidence] = post(hour, [line(leases, 1, 60, 10 * RATE), line(leases, 2, 30, 1)])

    receipts = [leases.prove(number, *evidence, sender=stranger) for number in (1, 2, 3)]

    assert [events(each, "Receipt")[0][4:6] for each in receipts] == [(3600, RATE), (900, RATE // 2), (0, 0)]
    assert money() == (1_078_920, 119_880, 0)


def test_prove__key_revoked_mid_lease__keeps_what_was_paid_and_returns_the_void_hour(
    leases, registry, start_lease, post, money, governance, custodian, successor, stranger, hour
):
    start_lease(duration=3 * HOUR)
    full = [line(leases, 1, 60)]
    paid, void = post(hour, full, full)
    leases.prove(1, *paid, sender=stranger)

    registry.revokeKey(custodian, hour, sender=governance)

    assert refusal(leases.prove, 1, *void) == ("RecordInvalid", Verdict.HourVoid)
    rotate(registry, governance, successor)
    leases.prove(1, *post(hour + 2 * HOUR, full, key=successor)[0], sender=stranger)
    assert money() == (2 * 719_280, 2 * 79_920, RATE)
    mine_at(hour + 2 * HOUR + DAY)
    leases.settle(1, sender=stranger)
    assert money() == (2 * 719_280, 2 * 79_920, 0)
