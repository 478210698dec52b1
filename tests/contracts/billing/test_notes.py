import pytest

from sledger.protocol.invoices import HOLD
from sledger.protocol.units import DAY
from tests.contracts.billing.helpers import M1, M2, NOTICE, OTHER_REF, OWNER, TAX, USD, bill, wait
from tests.contracts.calls import events, now, plain, refusal
from tests.contracts.helpers import SITE, TENANT_REF, ZERO_ADDRESS, logged, mine_at, pack


@pytest.fixture
def overpaid(books):
    """Both machines collected $100 of the first invoice, and then a note took $60 from M1."""
    books.paid_invoice({M1: 100 * USD, M2: 100 * USD})
    books.collect(1, M1, M2)
    books.amend(1, {M1: 40 * USD, M2: 100 * USD})
    wait(HOLD)
    books.collect(1, M1, M2)


def test_amend__credit_after_collection__comes_out_of_that_machines_next_receipts(books, credits, overpaid):
    assert (books.debt(M1), books.debt(M2), logged(books.release(1))) == (60 * USD, 0, [])
    books.close()
    books.paid_invoice({M1: 100 * USD, M2: 100 * USD}, ref=OTHER_REF)

    books.collect(2, M2)
    receipt = books.collect(2, M1)

    assert events(receipt, "Repaid") == [(SITE, 1, ZERO_ADDRESS, 60 * USD)]
    assert (books.received(M1, M2), books.debt(M1)) == ([40 * USD, 100 * USD], 0)
    assert logged(books.release(1)) == [("Released", SITE, TENANT_REF, 1, 60 * USD)]
    assert (books.credit(), sum(credits())) == (60 * USD, 340 * USD)


def test_amend__credit_before_payment__lowers_what_is_due(books):
    books.issue({M1: 100, M2: 100})

    assert logged(books.amend(1, {M1: 40, M2: 100})) == [("Billed", SITE, TENANT_REF, 1, 1, 140, 0)]

    books.pay(1, 200)
    wait(HOLD)
    books.collect(1, M1, M2)
    assert (books.received(M1, M2), books.credit()) == ([40, 100], 60)


def test_amend__credit_when_part_paid__makes_no_debt_and_ends_at_the_new_parts(books):
    books.issue({M1: 100, M2: 100})
    books.pay(1, 100)
    wait(HOLD)
    books.collect(1, M1)
    books.amend(1, {M1: 60, M2: 100})
    wait(HOLD)

    books.collect(1, M1, M2)

    assert (books.received(M1, M2), books.debt(M1), logged(books.release(1))) == ([50, 50], 0, [])
    books.pay(1, 60)
    books.collect(1, M1, M2)
    assert books.received(M1, M2) == [60, 100]


def test_amend__debit__is_due_at_once_and_holds_the_invoice_again(books):
    books.paid_invoice({M1: 100})
    books.collect(1, M1)

    books.amend(1, {M1: 110, M2: 30})

    books.pay(1, 45)
    assert books.collect_refusal(1, M1) == ("InvoiceHeld", 1, now() + HOLD)
    wait(HOLD)
    books.collect(1, M1, M2)
    assert (books.received(M1, M2), books.credit()) == ([110, 30], 5)


@pytest.mark.parametrize("more", [0, 10_000])
def test_amend__debit_undoes_a_credit__clears_the_debt_in_one_collection(books, overpaid, more):
    books.amend(1, {M1: 100 * USD + more, M2: 100 * USD})
    books.pay(1, USD)
    wait(HOLD)

    books.collect(1, M1)

    assert (books.debt(M1), books.received(M1)) == (0, [100 * USD + more])
    assert books.invoice(1).drawn == books.invoice(1).paid


def test_amend__to_zero__gives_everything_back(settlement, invoices, dollar, books, credits, tenant):
    books.paid_invoice({M1: 100, M2: 50}, 30)
    books.collect(1, M1)
    invoices.collectTax(SITE, 1, sender=tenant)
    books.amend(1, {M1: 0, M2: 0})
    wait(HOLD)

    books.collect(1, M1, M2)
    invoices.collectTax(SITE, 1, sender=tenant)

    books.release(1)
    tax_payee = bytes.fromhex(TAX[2:]).rjust(32, b"\0")
    assert (books.credit(), books.debt(M1), invoices.debtOf(tax_payee)) == (50, 100, 30)
    for debtor in (pack(M1), tax_payee):
        invoices.repay(debtor, 1000, sender=tenant)
    books.release(1)
    invoices.refund(SITE, TENANT_REF, sender=tenant)
    assert (books.paid(), dollar.balanceOf(settlement)) == ([0], 130)


def test_amend__tax_lowered_after_collection__comes_out_of_the_next_tax(invoices, books, credits, stranger):
    books.paid_invoice({M1: 100}, 20)
    invoices.collectTax(SITE, 1, sender=stranger)
    books.amend(1, {M1: 100}, 5)
    books.paid_invoice({M1: 100}, 20)

    for number in (1, 2):
        invoices.collectTax(SITE, number, sender=stranger)

    books.release(1)
    assert (credits(TAX), books.credit()) == ([25], 15)


def test_amend__money_moved_between_machines__reaches_the_other_once_repaid(invoices, books, tenant):
    books.paid_invoice({M1: 100})
    books.collect(1, M1)
    books.amend(1, {M1: 30, M2: 70})
    wait(HOLD)
    books.collect(1, M1, M2)
    assert books.received(M2) == [0]

    invoices.repay(pack(M1), 70, sender=tenant)

    assert logged(books.release(1)) == []
    books.collect(1, M2)
    assert books.received(M2) == [70]


def test_amend__wrong_caller_number_or_invoice__reverts(invoices, books, issuer, other_issuer):
    books.issue({M1: 1})

    def amending(number=1, note=1, sender=issuer):
        return refusal(invoices.amend, SITE, number, note, bill({M1: 2}), sender=sender)

    assert amending(sender=other_issuer) == ("NotIssuer", SITE, other_issuer)
    assert amending(number=2) == ("NoInvoice", SITE, 2)
    for note in (0, 2):
        assert amending(note=note) == ("NumberOutOfOrder", 1, note)


def test_release__another_machine_has_not_collected__leaves_its_part(books):
    books.paid_invoice({M1: 100, M2: 100})
    books.collect(1, M1)
    books.amend(1, {M1: 40, M2: 90})
    wait(HOLD)
    books.collect(1, M1)

    books.release(1)

    books.collect(1, M2)
    assert (books.credit(), books.received(M2)) == (10, [90])


def test_release__tenant_owes_another_invoice__pays_it(books):
    books.paid_invoice({M1: 100})
    books.issue({M1: 25})
    books.amend(1, {M1: 60})
    wait(HOLD)

    books.release(1)

    assert (books.paid(), books.credit()) == ([60, 25], 15)


def test_repay__several_debts__pays_the_newest_first_and_takes_no_more(
    invoices, dollar, books, tenant, overpaid
):
    books.paid_invoice({M1: 10 * USD})
    books.collect(2, M1)
    assert books.debt(M1) == 50 * USD
    books.amend(2, {M1: 0})
    wait(HOLD)
    books.collect(2, M1)
    before = dollar.balanceOf(tenant)

    receipt = invoices.repay(pack(M1), 15 * USD, sender=tenant)

    assert events(receipt, "Repaid") == [(SITE, 2, tenant, 10 * USD), (SITE, 1, tenant, 5 * USD)]
    invoices.repay(pack(M1), 999 * USD, sender=tenant)
    assert (before - dollar.balanceOf(tenant), books.debt(M1)) == (60 * USD, 0)
    assert refusal(invoices.repay, pack(M1), 1, sender=tenant) == ("ZeroAmount",)


def test_cancel__within_the_hold__returns_the_money_to_the_tenants_credit(
    invoices, books, governance, issuer
):
    books.issue({M1: 100})
    books.pay(1, 70)
    books.amend(1, {M1: 90})
    wait(HOLD - 1)

    receipt = invoices.cancel(SITE, 1, sender=governance)

    assert logged(receipt) == [
        ("InvoiceCancelled", SITE, TENANT_REF, 1),
        ("Released", SITE, TENANT_REF, 1, 70),
    ]
    gone = "NoInvoice", SITE, 1
    assert refusal(invoices.cancel, SITE, 1, sender=governance) == gone
    assert refusal(invoices.amend, SITE, 1, 2, bill({M1: 1}), sender=issuer) == gone
    wait(HOLD)
    assert books.collect_refusal(1, M1) == gone
    books.pay(1, 5)
    books.issue({M2: 100})
    assert books.paid() == [0, 75]


def test_cancel__not_governance_or_too_late__reverts(invoices, books, governance, issuer):
    books.issue({M1: 100})
    until = now() + HOLD
    for method in (invoices.cancel, invoices.cancelNotes):
        assert refusal(method, SITE, 1, sender=issuer) == ("NotGovernance", issuer)
    mine_at(until)

    assert refusal(invoices.cancelNotes, SITE, 1, sender=governance) == ("HoldOver", until)
    books.amend(1, {M1: 90})
    assert refusal(invoices.cancel, SITE, 1, sender=governance) == ("HoldOver", until)


def test_cancel_notes__one_issued_in_anothers_hold__goes_back_past_both(invoices, books, governance, credits):
    books.paid_invoice({M1: 100})
    books.amend(1, {M1: 80})
    wait(HOLD)
    for parts in ({M1: 0, M2: 500}, {M1: 0, M2: 501}):
        books.amend(1, parts)
        wait(HOLD - DAY)
    books.pay(1, 50)

    receipt = invoices.cancelNotes(SITE, 1, sender=governance)

    assert logged(receipt) == [("Billed", SITE, TENANT_REF, 1, 1, 80, 0)]
    assert books.collect_refusal(1, M2) == ("WrongLeaf", pack(M2))
    books.parts[1] = {M1: 80}
    books.collect(1, M1)
    books.release(1)
    assert (credits(OWNER), books.credit()) == ([72], 70)
    books.amend(1, {M1: 81})
    assert [version[-1] for version in invoices.getInvoice(SITE, 1)[1]] == [0, 0, 1, 2, 1]


def test_amend__two_invoices_in_debt__sets_off_only_a_notes_own(books):
    for number in (1, 2):
        books.paid_invoice({M1: 100})
        books.collect(number, M1)
    for number in (1, 2):
        books.amend(number, {M1: 70})
    wait(HOLD)
    for number in (1, 2, 2):
        books.collect(number, M1)
    assert books.debt(M1) == 60
    for number in (1, 2):
        books.amend(number, {M1: 100})
    wait(HOLD)

    debts = []
    for number in (1, 2, 1):
        books.collect(number, M1)
        debts.append(books.debt(M1))

    assert debts == [60, 30, 0]


def test_collect__again_under_one_version__counts_the_machine_once(invoices, books):
    books.issue({M1: 100})
    wait(HOLD)

    for amount in (30, 20):
        books.pay(1, amount)
        books.collect(1, M1)

    assert plain(invoices.getInvoice(SITE, 1))[1][0][:3] == (100, 0, 50)


def test_amend__to_zero_before_any_payment__can_still_be_collected(books):
    books.issue({M1: 100})
    books.amend(1, {M1: 0})
    wait(HOLD)

    books.collect(1, M1)

    assert books.received(M1) == [0]


def test_amend__tax_payee_has_changed__keeps_the_invoices_own(payouts, books, governance, alice):
    books.issue({M1: 100}, 10)
    payouts.setTaxPayee(SITE, alice, sender=governance)
    wait(NOTICE)

    books.amend(1, {M1: 0}, 10)

    assert books.invoice(1).tax_payee == TAX
