import pytest

from sledger.protocol.invoices import HOLD
from sledger.protocol.units import DAY
from tests.contracts.billing.helpers import (
    FAR,
    M1,
    M2,
    M3,
    MONTH,
    NEVER,
    NEW,
    NOTICE,
    OWNER,
    POWER,
    USD,
    WHOLE,
    wait,
)
from tests.contracts.calls import events, refusal
from tests.contracts.helpers import CID, OTHER_SITE, SITE, ZERO_ADDRESS, Enrolment, logged, mine_at, pack


@pytest.fixture
def move(registry, payouts, governance):
    """Retires a machine, and enrols it at the other site under a new id."""

    def move(former, machine):
        registry.retireMachine(pack(former), 0, sender=governance)
        receipt = payouts.move(pack(former), OTHER_SITE, pack(machine), sender=governance)
        registry.enrolMachines(OTHER_SITE, [Enrolment(pack(machine))], sender=governance)
        return receipt

    return move


def test_transfer_share__within_a_period__pays_the_buyer_from_the_next(
    payouts, books, own, credits, alice, bob, start
):
    own(M1, (alice, WHOLE))
    mine_at(start)

    receipt = payouts.transferShare(pack(M1), bob, 250_000, sender=alice)

    assert events(receipt, "OwnersSet") == [(SITE, pack(M1), start + DAY, ((alice, 750_000), (bob, 250_000)))]
    for _ in range(2):
        books.close()
        books.paid_invoice({M1: 1000 * USD})
    books.collect(2, M1)
    assert credits(alice, bob) == [675 * USD, 225 * USD]
    books.collect(1, M1)
    assert credits(alice, bob) == [1575 * USD, 225 * USD]


def test_transfer_share__to_an_owner_to_itself_or_all__keeps_one_share_each(
    payouts, books, own, alice, bob, stranger, start
):
    own(M1, (alice, 600_000), (bob, 400_000))
    for seller, buyer, sold, owners in [
        (alice, bob, 100_000, [(alice, 500_000), (bob, 500_000)]),
        (alice, alice, 500_000, [(alice, 500_000), (bob, 500_000)]),
        (alice, stranger, 500_000, [(bob, 500_000), (stranger, 500_000)]),
    ]:
        payouts.transferShare(pack(M1), buyer, sold, sender=seller)

        assert books.owners(M1, start) == owners


def test_transfer_share__not_held_or_leaves_a_sliver__reverts(payouts, own, governance, alice, bob):
    own(M1, (alice, 600_000), (bob, 400_000))

    def selling(sold, to=governance, machine=M1, sender=alice):
        return refusal(payouts.transferShare, pack(machine), to, sold, sender=sender)

    for to in (governance, alice, bob):
        assert selling(600_001, to) == ("ShareTooSmall", pack(M1), alice, 600_000)
    assert selling(0, sender=governance) == ("ShareTooSmall", pack(M1), governance, 0)
    assert selling(1, machine=M2) == ("ShareTooSmall", pack(M2), alice, 0)
    assert [selling(sold) for sold in (9999, 590_001)] == [("InvalidShares", pack(M1))] * 2
    assert [selling(sold) for sold in (10_000, 590_000)] == [None, None]
    assert selling(10_000, ZERO_ADDRESS) == ("InvalidPayee", ZERO_ADDRESS)


def test_set_owners__machine_has_been_earning__gives_30_days_notice(
    payouts, books, own, credits, alice, bob, start
):
    mine_at(start + DAY)

    [(*_, since, _)] = events(own(M1, (alice, WHOLE)), "OwnersSet")

    assert since == start + DAY + NOTICE
    payouts.transferShare(pack(M1), bob, WHOLE, sender=alice)
    for number in (1, 2, 3):
        books.close()
        books.paid_invoice({M1: 100 * USD})
        books.collect(number, M1)
    assert credits(OWNER, alice, bob) == [180 * USD, 0, 90 * USD]


def test_set_owners__machine_is_new__own_each_period_that_is_not_closed(
    registry, payouts, governance, books, own, alice, start
):
    mine_at(start + DAY // 2)
    own(M1, (alice, WHOLE))
    books.close()
    registry.enrolMachines(SITE, [Enrolment(pack("sled-7"))], sender=governance)

    payouts.setOwners(SITE, [pack("sled-7"), pack(NEW)], [(alice, WHOLE)], sender=governance)

    assert books.owners(M1, start) == [(alice, WHOLE)]
    for machine in ("sled-7", NEW):
        assert [books.owners(machine, start + n * MONTH) for n in (0, 1)] == [[], [(alice, WHOLE)]]


def test_set_owners__site_is_paid_by_the_day__ends_that_when_they_own_it(
    registry, settlement, payouts, governance, operator, tenant, alice, terms, start
):
    site = pack("AMS-2")
    registry.addSite(site, 0, operator, ZERO_ADDRESS, sender=governance)
    registry.enrolMachines(site, [Enrolment(pack(NEW))], sender=governance)
    settlement.setTerms(site, 0, terms, sender=governance)
    mine_at(start + DAY)

    payouts.setOwners(site, [pack(NEW)], [(alice, WHOLE)], sender=governance)

    since = start + DAY + NOTICE
    mine_at(since)
    assert refusal(settlement.pay, site, [(since - DAY, 1)], sender=tenant) is None
    assert refusal(settlement.pay, site, [(since, 1)], sender=tenant) == ("DayInvoiced", site, since)


def test_set_owners__wrong_caller_machine_or_shares__reverts(payouts, own, governance, issuer, alice, bob):
    own(M2, (alice, WHOLE))

    def listing(owners=((bob, WHOLE),), machine=M1, site=SITE, sender=governance):
        return refusal(payouts.setOwners, site, [pack(machine)], list(owners), sender=sender)

    assert listing(sender=issuer) == ("NotGovernance", issuer)
    assert listing(machine=M2) == ("AlreadyOwned", pack(M2))
    assert listing(machine=FAR) == ("NotOfSite", SITE, pack(FAR))
    assert listing(site=CID) == ("UnknownSite", CID)
    assert listing([(payouts, WHOLE)]) == ("InvalidPayee", payouts)
    for owners in [
        [],
        [(alice, WHOLE - 1)],
        [(alice, WHOLE), (bob, 10_000)],
        [(alice, 990_001), (bob, 9999)],
        [(alice, 500_000), (alice, 500_000)],
    ]:
        assert listing(owners) == ("InvalidShares", pack(M1))


def test_move__owned_and_in_debt__carries_its_owners_its_debts_and_its_power(
    payouts, books, other_books, own, move, credits, alice
):
    own(M1, (alice, WHOLE))
    books.close()
    books.paid_invoice({M1: 100 * USD})
    books.collect(1, M1)
    books.amend(1, {M1: 70 * USD})
    books.close({M1: 20 * USD})
    wait(HOLD)
    books.collect(1, M1)
    books.charge(M1)

    assert logged(move(M1, NEW)) == [("MachineMoved", OTHER_SITE, pack(NEW), pack(M1))]

    assert (books.debt(NEW), payouts.originOf(pack(NEW))) == (30 * USD, pack(M1))
    for costs in ({}, {}, {NEW: 5 * USD}):
        other_books.close(costs)
    other_books.paid_invoice({NEW: 155 * USD})
    receipt = other_books.collect(1, NEW)
    assert events(receipt, "PowerPaid") == [(OTHER_SITE, pack(M1), ZERO_ADDRESS, POWER, 20 * USD)]
    assert [power for *_, power, _ in events(receipt, "Collected")] == [5 * USD]
    books.release(1)
    assert (credits(POWER, alice), books.credit()) == ([25 * USD, 180 * USD], 30 * USD)
    assert (books.standing(M1).powerPaid, books.standing(NEW).formerId) == (20 * USD, pack(M1))


@pytest.mark.parametrize(("months", "charged"), [(2, 50 * USD), (3, 0)])
def test_charge_power__machine_left_over_a_period_ago__adds_no_debt(books, move, months, charged):
    move(M1, NEW)
    for _ in range(months):
        books.close({M1: 50 * USD})
    wait(HOLD)

    books.charge(M1)

    assert books.standing(M1).powerCharged == charged


def test_move__twice_with_a_sale_between__keeps_each_periods_owners(
    payouts, books, own, move, alice, bob, start
):
    own(M1, (alice, WHOLE))
    mine_at(start)
    move(M1, NEW)
    payouts.transferShare(pack(NEW), bob, WHOLE, sender=alice)

    move(NEW, "sled-10")

    assert [books.owners("sled-10", start + n * DAY) for n in (0, 1)] == [[(alice, WHOLE)], [(bob, WHOLE)]]
    assert payouts.originOf(pack("sled-10")) == pack(M1)
    assert refusal(payouts.transferShare, pack(M1), bob, WHOLE, sender=alice) == ("AlreadyMoved", pack(M1))


def test_move__wrong_caller_or_machines__reverts(
    registry, payouts, own, move, governance, issuer, alice, start
):
    def moving(former, machine, site=OTHER_SITE, sender=governance):
        return refusal(payouts.move, pack(former), site, pack(machine), sender=sender)

    own("sled-7", (alice, WHOLE))
    assert moving(M2, NEW) == ("InvalidMove", pack(M2), pack(NEW))
    move(M1, NEW)
    registry.retireMachine(pack(M2), 0, sender=governance)

    assert moving(M2, FAR) is None
    assert moving(M2, FAR, sender=issuer) == ("NotGovernance", issuer)
    assert moving(M1, FAR) == moving(M2, M1, SITE) == ("AlreadyMoved", pack(M1))
    assert moving(M2, "sled-7", SITE) == ("AlreadyOwned", pack("sled-7"))
    assert moving(M2, M3) == ("NotOfSite", OTHER_SITE, pack(M3))
    assert moving(M2, M2, SITE) == ("InvalidMove", pack(M2), pack(M2))
    assert moving(M2, NEW) == ("InvalidMove", pack(M2), pack(NEW))
    mine_at(start + DAY)
    assert moving(M2, FAR) == ("InvalidMove", pack(M2), pack(FAR))


@pytest.mark.parametrize(("owners", "invoiced_from"), [(0, NEVER), (1, 0)])
def test_move__to_a_site_paid_by_the_day__ends_that_only_if_it_has_owners(
    registry, payouts, governance, own, alice, new_site, owners, invoiced_from
):
    if owners:
        own(M1, (alice, WHOLE))
    registry.retireMachine(pack(M1), 0, sender=governance)

    payouts.move(pack(M1), new_site, pack(NEW), sender=governance)

    assert payouts.invoicedFrom(new_site) == invoiced_from


@pytest.mark.parametrize(("terms_age", "is_new"), [(None, True), (DAY - 1, True), (DAY, False)])
def test_set_owners__in_the_machines_first_second__is_late_once_the_terms_are_a_day_old(
    registry, settlement, payouts, governance, terms, alice, new_site, start, terms_age, is_new
):
    first_hour = start + 2 * DAY
    registry.enrolMachines(new_site, [Enrolment(pack(NEW), first_hour=first_hour)], sender=governance)
    if terms_age:
        mine_at(first_hour - terms_age)
        settlement.setTerms(new_site, 0, terms, sender=governance)
    mine_at(first_hour)

    receipt = payouts.setOwners(new_site, [pack(NEW)], [(alice, WHOLE)], sender=governance)

    assert events(receipt, "OwnersSet")[0][2] == (0 if is_new else first_hour + NOTICE)


def test_transfer_share__in_a_days_last_second__holds_from_midnight(payouts, books, own, alice, bob, start):
    own(M1, (alice, WHOLE))
    mine_at(start + DAY - 1)

    payouts.transferShare(pack(M1), bob, WHOLE, sender=alice)

    assert books.owners(M1, start + DAY) == [(bob, WHOLE)]


def test_collect__moved_twice_with_power_unpaid__pays_no_more_than_it_receives(other_books, move, credits):
    books, costs = other_books, {FAR: 20, NEW: 30}
    move(FAR, NEW)
    move(NEW, "sled-10")
    books.close(costs | {"sled-10": 40})
    books.issue({"sled-10": 100})
    wait(HOLD)
    for machine in costs:
        books.charge(machine)

    paid = []
    for amount in (1, 39, 20):
        books.pay(1, amount)
        paid.append([each[-1] for each in events(books.collect(1, "sled-10"), "PowerPaid")])

    assert (paid, credits()) == ([[1], [29, 10], [10]], [60, 0, 0])


def test_charge_power__31_days_after_the_last_hour__still_counts(registry, books, governance, start):
    registry.retireMachine(pack(M1), start + 29 * DAY, sender=governance)
    for _ in range(3):
        books.close({M1: 50})
    wait(HOLD)

    books.charge(M1)

    assert books.standing(M1).powerCharged == 50


def test_collect__debt_to_another_sites_invoice_of_that_number__is_not_set_off(books, other_books, move):
    books.paid_invoice({M1: 100})
    books.collect(1, M1)
    books.amend(1, {M1: 70})
    wait(HOLD)
    books.collect(1, M1)
    move(M1, NEW)
    other_books.close({NEW: 0})
    other_books.paid_invoice({FAR: 100})
    other_books.collect(1, FAR)
    other_books.amend(1, {FAR: 0, NEW: 100})
    wait(HOLD)

    other_books.collect(1, NEW)

    assert books.debt(NEW) == 30
