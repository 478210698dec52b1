"""An extension is priced, covered and admitted as a new booking is, and follows on with no gap."""

import pytest

from sledger.protocol.units import DAY, HOUR
from tests.contracts.calls import events, plain, refusal, send_quickly
from tests.contracts.helpers import MACHINE, SITE, TENANT_REF, mine_at
from tests.contracts.market.helpers import (
    BOND,
    FUNDS,
    MISSED,
    MODEL,
    NEXT_METER,
    NOTICE,
    PAID,
    RATE,
    SECOND_MACHINE,
    SETTLED,
    Money,
    provide,
    ref_of,
)

NOT_EXTENDABLE = "NotExtendable", 1


@pytest.fixture
def extension(rule, leases, quoted):
    """The arguments of `extend` for one more hour of booking 1."""
    return lambda **quoting: (1, *quoted(**quoting)) if rule == leases else (1, 1, FUNDS)


@pytest.fixture
def extending(rule, extension, renter):
    return lambda sender=renter, **quoting: refusal(rule.extend, *extension(**quoting), sender=sender)


def test_extend__in_the_last_second__keeps_the_gpu_and_its_ref_with_no_gap(
    market, rule, extension, extending, claim, money, operator, renter, start
):
    mine_at(start + 3 * HOUR - 1)
    assert extending(operator, renter=operator.address) == ("NotParty", 1, operator)

    receipt = rule.extend(*extension(), sender=renter)

    assert events(receipt, "Rescheduled") == [(SITE, 1, start, start + 4 * HOUR)]
    assert plain(market.holdersOf(MACHINE).holders[0]) == (ref_of(rule, 1), start, start + 4 * HOUR)
    assert money() == Money(locked=4 * RATE)
    mine_at(start + 4 * HOUR)
    assert extending() == NOT_EXTENDABLE
    claim(rule, start, *[60] * 5)
    assert (sum(money()[:2]), extending()) == (4 * RATE, ("NotOpen", 1))


def test_extend__balance_bond_or_pledge_is_short__reverts(market, offer, extending, operator, renter):
    offer(capacity=0)
    assert extending() == ("CapacityReached", MACHINE, 0)
    offer(capacity=1)
    market.unbond(SITE, BOND - 4 * RATE, sender=operator)
    assert extending() is None

    market.unbond(SITE, 1, sender=operator)
    assert extending() == ("BondTooLow", SITE, 4 * RATE - 1, 4 * RATE)
    market.withdraw(FUNDS - 4 * RATE + 1, renter, sender=renter)
    assert extending() == ("BalanceTooLow", renter, RATE - 1, RATE)


def test_extend__machine_would_take_no_new_booking__reverts(registry, extending, governance, start):
    registry.retireMachine(MACHINE, start + 3 * HOUR, sender=governance)
    assert extending() is None
    registry.retireMachine(MACHINE, start + 2 * HOUR, sender=governance)
    assert extending() == ("NotInService", MACHINE)
    registry.suspendKey(SITE, sender=governance)
    assert extending() == ("SiteNotPosting", SITE)


def test_extend__new_meter_key_has_started__reverts(registry, vouch, extending, governance, start):
    registry.setMeterKey(MACHINE, NEXT_METER.address, 0, sender=governance)
    mine_at(start + HOUR)
    vouch()

    assert extending() == NOT_EXTENDABLE


def test_extend__site_has_a_new_provider__reverts(market, core, registry, extending, governance, newcomer):
    registry.setOperator(SITE, newcomer, sender=governance)
    provide(market, core, newcomer)

    assert extending() == NOT_EXTENDABLE


def test_rates_at__four_extensions__gives_the_rate_of_each_second(
    market, rule, offer, extension, renter, start
):
    rates = [RATE, 500_000, 2_000_000, 1000, 900_000]
    for rate in rates[1:]:
        offer(rate)
        rule.extend(*extension(rate=rate), sender=renter)
    refs = [TENANT_REF, ref_of(rule, 1)]

    for before, after, time in zip(
        rates, rates[1:], range(start + 3 * HOUR, start + DAY, HOUR), strict=False
    ):
        assert [rule.ratesAt(refs, time - 1), rule.ratesAt(refs, time)] == [[0, before], [0, after]]
    assert rule.ratesAt(refs, 0) == market.ratesOf(refs) == [0, RATE]
    assert rule.ratesAt(refs, start + DAY) == [0, 900_000]


def test_extend_lease__quote_at_another_rate__charges_an_hour_of_two_rates_their_mean(
    leases, quoted, start_lease, claim, money, renter, agent, hour
):
    start_lease(gpus=0b11, duration=900)
    quote, signature = quoted(signer=agent, gpus=0b11, rate=2 * RATE)
    digest = leases.quoteHash(quote)

    receipt = leases.extend(1, quote, signature, sender=renter)

    assert events(receipt, "LeaseExtended") == [(1, digest, 4 * RATE, hour + 4500)]
    assert (leases.leaseOf(digest), leases.getLease(1).duration, leases.getLease(1).escrow) == (
        1,
        4500,
        9 * RATE // 2,
    )
    for method, *arguments in ((leases.extend, 1), (leases.open,)):
        assert refusal(method, *arguments, quote, signature, sender=renter) == ("QuoteUsed", 1)
    # Half of an hour that is worth 1.75 times the rate on each GPU, and then a quarter at twice the rate.
    charged = 7 * RATE // 4 + RATE
    assert events(claim(leases, hour, 60, 30), "Receipt") == [
        (1, SETTLED, MODEL, 2, 2700, charged, charged // 10)
    ]
    assert money() == Money(charged - charged // 10, charged // 10)


def test_extend_lease__quote_does_not_fit__reverts(
    leases, quoted, open_lease, operator, renter, stranger, hour
):
    def extending(sender=renter, **changes):
        return refusal(leases.extend, 1, *quoted(**{"duration": 60} | changes), sender=sender)

    open_lease()
    assert extending() == NOT_EXTENDABLE
    leases.reportReady(1, sender=operator)

    assert extending() is None
    assert extending(gpus=2) == extending(machine_id=SECOND_MACHINE) == ("QuoteForOtherGpus", 1)
    assert extending(signer=renter) == ("QuoteNotSigned",)
    assert extending(stranger) == ("NotQuotedRenter", renter, stranger)
    assert extending(issued_at=hour - 300) == ("QuoteNotCurrent", hour - 300, hour)
    assert extending(max_cost=13_319) == ("InvalidEscrow", 13_320, 13_319)


def test_extend_lease__not_ready__says_so_before_any_fault_of_the_site(
    leases, registry, quoted, open_lease, governance, renter
):
    open_lease()
    registry.suspendKey(SITE, sender=governance)

    assert refusal(leases.extend, 1, *quoted(duration=60), sender=renter) == NOT_EXTENDABLE


def test_extend_lease__one_unit_is_locked__reserves_it_once(leases, quoted, start_lease, money, renter):
    start_lease(rate=1)

    leases.extend(1, *quoted(), sender=renter)

    assert money() == Money(locked=1 + RATE)


def test_extend_lease__to_a_whole_day__is_paid_for_25_hours_and_goes_no_further(
    leases, quoted, start_lease, claim, money, renter, hour
):
    start_lease(hour + 1800, duration=6 * HOUR)

    for salt in range(1, 4):
        leases.extend(1, *quoted(duration=6 * HOUR, salt=salt.to_bytes(32)), sender=renter)

    assert refusal(leases.extend, 1, *quoted(duration=1), sender=renter) == NOT_EXTENDABLE
    claim(leases, hour, *[60] * 25)
    assert (leases.getLease(1).hoursProved, money()) == (2**25 - 1, Money(24 * 719_280, 24 * 79_920))


def test_extend_lease__after_a_minute_was_released__locks_enough_whatever_the_rounding(
    leases, quoted, start_lease, claim, money, renter, hour
):
    start_lease(rate=1_000_000, duration=2 * HOUR)
    claim(leases, hour, 59)

    leases.extend(1, *quoted(rate=1_000_000, duration=60), sender=renter)

    assert refusal(leases.settle, 1) is None
    claim(leases, hour + HOUR, 60, 1)
    assert money() == Money(1_800_000, 200_000)


def test_extend_rental__offer_has_changed__has_todays_rate_and_the_discount_of_its_own_length(
    rentals, offer, book, claim, epochs, money, renter, start
):
    book(2, gpus=0b11)
    offer(1_000_000, notice=0, day_discount_bps=1000, week_discount_bps=1000)
    assert refusal(rentals.extend, 1, 24, 43_199_999, sender=renter) == (
        "PriceAboveMaximum",
        43_200_000,
        43_199_999,
    )

    receipts = [rentals.extend(1, term, 43_200_000, sender=renter) for term in (1, 24)]

    assert [events(each, "RentalExtended") for each in receipts] == [
        [(1, 1, 2_000_000)],
        [(1, 24, 1_800_000)],
    ]
    assert plain(rentals.getRental(1)) == (27, 0, 0, 0, 0, 2 * RATE)
    assert plain(rentals.getAccount(1)) == (4 * RATE + 45_200_000, 0, 0, 0, NOTICE, 0)
    claim(rentals, start, 120, 120, 120, 0, *[120] * 23)
    assert epochs() == [PAID] * 3 + [MISSED] + [PAID] * 23
    assert money() == Money(paid=4 * RATE + 2_000_000 + 23 * 1_800_000, penalty=180_000)


def test_extend_rental__claimed_in_tallies_that_overlap__pays_each_hour_once_at_its_own_rate(
    rentals, offer, book, claim, epochs, money, renter, start
):
    book(2)
    offer(2 * RATE)
    rentals.extend(1, 2, FUNDS, sender=renter)

    claim(rentals, start, 60)
    claim(rentals, start, 60, 60, 60, 0)

    assert (epochs(), money()) == ([PAID] * 3 + [MISSED], Money(paid=4 * RATE, penalty=RATE // 5))


def test_extend_rental__term_out_of_range_too_early_or_cancelled__reverts(
    rentals, offer, book, renter, start
):
    def extending(epochs=1):
        return refusal(rentals.extend, 1, epochs, FUNDS, sender=renter)

    offer(1000, max_epochs=4000)
    book(4000)
    assert [extending(0), extending(4001)] == [("InvalidTerm", 0, 4000), ("InvalidTerm", 4001, 4000)]
    assert extending(4000) is None
    rentals.extend(1, 1, FUNDS, sender=renter)
    mine_at(start - 1)
    assert extending() == NOT_EXTENDABLE
    mine_at(start)
    assert extending() is None

    rentals.cancel(1, sender=renter)

    assert extending() == NOT_EXTENDABLE


def test_extend_rental__beyond_65535_epochs_or_255_extensions__reverts(rentals, offer, book, renter):
    offer(1000, max_epochs=2**16 - 1)
    book(1)
    assert [refusal(rentals.extend, 1, 2**16 - less, FUNDS, sender=renter) for less in (2, 1)] == [
        None,
        NOT_EXTENDABLE,
    ]

    for _ in range(255):
        send_quickly(rentals.extend, 1, 1, FUNDS, sender=renter)

    assert rentals.getAccount(1).total == 256 * 1000
    assert refusal(rentals.extend, 1, 1, FUNDS, sender=renter) == NOT_EXTENDABLE
