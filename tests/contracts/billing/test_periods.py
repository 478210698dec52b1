import pytest

from sledger.protocol.invoices import HOLD
from sledger.protocol.units import DAY, HOUR
from tests.contracts.billing.helpers import M1, M2, MONTH, NEVER, NEW, POWER, TAX, USD, WHOLE, wait
from tests.contracts.calls import events, now, plain, refusal
from tests.contracts.helpers import (
    CID,
    OTHER_SITE,
    SITE,
    TENANT_REF,
    ZERO_ADDRESS,
    logged,
    mine_at,
    pack,
    rotate,
)


def test_collect__power_of_an_idle_month__is_carried_by_that_machine_alone(books, credits):
    books.close({M1: 30 * USD})
    books.close({M1: 50 * USD, M2: 5 * USD})
    books.paid_invoice({M1: 40 * USD, M2: 105 * USD})
    books.collect(1, M1, M2)
    assert credits() == [45 * USD, 10 * USD, 90 * USD]
    books.close({M1: 70 * USD, M2: 5 * USD})
    books.paid_invoice({M1: 40 * USD})

    books.collect(2, M1)

    assert credits() == [75 * USD, 11 * USD, 99 * USD]


def test_collect__an_old_invoice_paid_late__pays_no_later_power_and_none_twice(books):
    books.close({M1: 10 * USD})
    books.issue({M1: 100 * USD})
    books.close({M1: 30 * USD})
    books.paid_invoice({M1: 4 * USD})
    books.collect(2, M1)
    books.pay(1, 100 * USD)

    [(*_, power, _)] = events(books.collect(1, M1), "Collected")

    assert (power, books.standing(M1).powerPaid, books.standing(M1).powerCharged) == (
        6 * USD,
        10 * USD,
        30 * USD,
    )


def test_collect__power_above_the_ceiling__counts_only_that(books, credits):
    for number in (1, 2):
        books.close({M1: 2**64 - 1})
        books.paid_invoice({M1: 1000 * USD})

        books.collect(number, M1)

        assert credits(POWER) == [number * 288 * USD]


def test_pay_power__proved_and_unpaid__takes_only_that(payouts, dollar, books, credits, tenant):
    books.close({M1: 30 * USD})
    books.paid_invoice({M1: 100 * USD})
    assert refusal(payouts.payPower, pack(M1), USD, sender=tenant) == ("ZeroAmount",)
    books.charge(M1)
    before = dollar.balanceOf(tenant)

    paid = [events(payouts.payPower(pack(M1), n * USD, sender=tenant), "PowerPaid") for n in (10, 99)]

    assert paid == [[(SITE, pack(M1), tenant, POWER, n * USD)] for n in (10, 20)]
    books.collect(1, M1)
    assert (before - dollar.balanceOf(tenant), credits()) == (30 * USD, [30 * USD, 10 * USD, 90 * USD])


def test_close_period__the_next__commits_its_power(payouts, books, issuer, start):
    receipt = books.close()

    assert logged(receipt) == [("PeriodClosed", SITE, start, start + MONTH, CID)]
    root = books.powers[start].root
    assert plain(payouts.getPeriod(SITE, start)) == (root, CID, start + MONTH, now(), 3, 288 * USD)
    assert plain(payouts.getSite(SITE)) == (issuer, TAX, start + MONTH)


def test_close_period__again__replaces_its_power_after_a_new_hold(payouts, books, credits, start):
    books.close({M1: 50 * USD})
    books.paid_invoice({M1: 100 * USD})

    books.close({M1: 20 * USD}, start)

    until = now() + HOLD
    mine_at(until - 1)
    assert books.collect_refusal(1, M1) == ("PowerNotCommitted", SITE, start, until)
    mine_at(until)
    books.collect(1, M1)
    assert (credits(POWER), payouts.getPeriod(SITE, start).ceiling) == ([20 * USD], 288 * USD)


def test_close_period__not_the_next_whole_days_that_have_ended__reverts(payouts, issuer, other_issuer, start):
    def closing(first, end, sender=issuer):
        return refusal(payouts.closePeriod, SITE, first, end, CID, 1, CID, sender=sender)

    mine_at(start + DAY - 1)
    assert closing(start, start + DAY) == ("InvalidPeriod", SITE, start)
    mine_at(start + 40 * DAY)
    for first, end in [(DAY, 2 * DAY), (-DAY, DAY), (0, 0), (0, -DAY), (0, DAY + HOUR), (0, 32 * DAY)]:
        assert closing(start + first, start + end) == ("InvalidPeriod", SITE, start)
    assert closing(start, start + DAY, other_issuer) == ("NotIssuer", SITE, other_issuer)
    payouts.closePeriod(SITE, start, start + 31 * DAY, CID, 1, CID, sender=issuer)
    assert closing(start, start + DAY) == ("InvalidPeriod", SITE, start + 31 * DAY)


def test_cancel_power__within_the_hold__stops_collection_until_it_is_committed_again(
    payouts, books, governance, issuer, start
):
    books.issue({M1: USD})
    wait(HOLD - 1)
    assert refusal(payouts.cancelPower, SITE, start, sender=issuer) == ("NotGovernance", issuer)

    assert logged(payouts.cancelPower(SITE, start, sender=governance)) == [("PowerCancelled", SITE, start)]

    wait(HOLD)
    assert books.collect_refusal(1, M1) == ("PowerNotCommitted", SITE, start, NEVER)
    books.close(start=start)
    wait(HOLD)
    assert books.collect_refusal(1, M1) is None
    assert refusal(payouts.cancelPower, SITE, start, sender=governance) == ("HoldOver", now())


def test_set_issuer__another__replaces_it(payouts, invoices, governance, issuer, alice):
    assert logged(payouts.setIssuer(SITE, alice, sender=governance)) == [("IssuerSet", SITE, alice)]

    assert refusal(payouts.requireIssuer, SITE, alice) is None
    assert refusal(invoices.openAccount, SITE, CID, alice, sender=issuer) == ("NotIssuer", SITE, issuer)
    assert payouts.getSites() == [SITE, OTHER_SITE]


def test_set_issuer__before_the_first_terms__no_day_can_be_paid(settlement, tenant, start):
    mine_at(start)

    assert refusal(settlement.pay, SITE, [(start, 1)], sender=tenant) == ("DayInvoiced", SITE, start)


def test_set_issuer__is_was_or_becomes_a_custodian_key__reverts(
    registry, payouts, invoices, governance, custodian, issuer
):
    invoices.openAccount(SITE, CID, issuer, sender=issuer)
    rotate(registry, governance, issuer)

    assert refusal(invoices.refund, SITE, TENANT_REF, sender=issuer) == ("IssuerIsCustodian", SITE, issuer)
    for key in (custodian, issuer):
        assert refusal(payouts.setIssuer, SITE, key, sender=governance) == ("IssuerIsCustodian", SITE, key)


def test_set_issuer_and_tax_payee__not_governance_or_nobody__reverts(payouts, governance, issuer):
    for method in (payouts.setIssuer, payouts.setTaxPayee):
        assert refusal(method, SITE, issuer, sender=issuer) == ("NotGovernance", issuer)
        assert refusal(method, SITE, ZERO_ADDRESS, sender=governance) == ("InvalidPayee", ZERO_ADDRESS)
    assert refusal(payouts.setIssuer, CID, issuer, sender=governance) == ("UnknownSite", CID)


def test_deploy__defaults__each_part_names_the_others(registry, settlement, payouts, invoices):
    assert plain(payouts.parts()) == (registry, settlement, invoices)
    assert (payouts.invoicedFrom(CID), plain(payouts.getSite(CID))) == (
        NEVER,
        (ZERO_ADDRESS, ZERO_ADDRESS, 0),
    )


def test_charge_power__period_committed_again__replaces_the_charge(books, start):
    for cost, again in ((30, None), (20, start)):
        books.close({M1: cost}, again)
        wait(HOLD)
        books.charge(M1)

    assert books.standing(M1).powerCharged == 20


def test_close_period__with_no_end__reverts(payouts, issuer, start):
    found = refusal(payouts.closePeriod, SITE, start, 0, CID, 1, CID, sender=issuer)

    assert found == ("InvalidPeriod", SITE, start)


@pytest.mark.parametrize("has_terms", [False, True])
def test_get_site__only_terms_or_only_an_issuer__has_no_next_period(
    settlement, payouts, governance, issuer, terms, new_site, has_terms
):
    if has_terms:
        settlement.setTerms(new_site, 0, terms, sender=governance)
    else:
        payouts.setOwners(new_site, [pack(NEW)], [(issuer, WHOLE)], sender=governance)
        payouts.setIssuer(new_site, issuer, sender=governance)

    payouts.setTaxPayee(new_site, TAX, sender=governance)

    assert tuple(payouts.getSite(new_site))[1:] == (TAX, 0)


def test_set_issuer__a_new_site__invoices_all_its_days(payouts, governance, issuer, new_site):
    payouts.setIssuer(new_site, issuer, sender=governance)

    assert payouts.invoicedFrom(new_site) == 0
