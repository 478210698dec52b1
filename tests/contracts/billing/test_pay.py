import pytest

from sledger.protocol.invoices import HOLD
from tests.contracts.billing.helpers import M1, M2, MONTH, OTHER_REF, OWNER, USD, bill, wait
from tests.contracts.calls import events, now, plain, refusal, send_quickly
from tests.contracts.helpers import CID, OTHER_SITE, SITE, TENANT_REF, ZERO_ADDRESS, logged


def test_pay__above_what_is_due__keeps_the_rest_for_that_tenant(settlement, dollar, books, tenant):
    books.issue({M1: 100 * USD})
    books.issue({M2: 50 * USD}, ref=OTHER_REF)

    receipt = books.pay(1, 130 * USD)

    assert logged(receipt)[1:] == [
        ("Received", SITE, TENANT_REF, tenant, 130 * USD),
        ("Applied", SITE, TENANT_REF, 1, 100 * USD),
    ]
    assert (books.paid(), books.credit(), books.credit(OTHER_REF)) == ([100 * USD, 0], 30 * USD, 0)
    assert dollar.balanceOf(settlement) == 130 * USD


def test_pay__by_anyone__pays_the_named_invoice_and_spends_no_credit(
    settlement, invoices, dollar, books, alice
):
    for _ in range(3):
        books.issue({M1: 100})
    books.pay(1, 150)
    dollar.mint(alice, 7, sender=alice)
    dollar.approve(settlement, 7, sender=alice)

    receipt = invoices.pay(SITE, 3, 7, sender=alice)

    assert events(receipt, "Received") == [(SITE, TENANT_REF, alice, 7)]
    assert (books.paid(), books.credit()) == ([100, 0, 7], 50)


def test_pay__no_invoice_nothing_or_less_arrives__reverts(invoices, dollar, books, tenant):
    books.issue({M1: 100})

    assert refusal(invoices.pay, SITE, 2, 1, sender=tenant) == ("NoInvoice", SITE, 2)
    assert refusal(invoices.pay, OTHER_SITE, 1, 1, sender=tenant) == ("NoInvoice", OTHER_SITE, 1)
    assert refusal(invoices.pay, SITE, 1, 0, sender=tenant) == ("ZeroAmount",)
    dollar.setTransferFee(1, sender=tenant)
    assert refusal(invoices.pay, SITE, 1, 100, sender=tenant) == ("WrongAmountReceived", 100, 99)


def test_issue__tenant_has_credit__takes_it(invoices, books, start):
    books.sweep(130)

    receipt = books.issue({M1: 60, M2: 30}, 10)

    assert logged(receipt) == [
        ("Billed", SITE, TENANT_REF, 1, 0, 100, 10),
        ("Applied", SITE, TENANT_REF, 1, 100),
    ]
    invoice, [version] = plain(invoices.getInvoice(SITE, 1))
    assert invoice[:8] == (start, 100, 0, 0, 0, 1, False, TENANT_REF)
    assert version == (100, 10, 0, now(), 2, bill({M1: 60, M2: 30})[3], CID, 0)
    assert (books.credit(), invoices.invoiceCount(SITE), invoices.invoiceCount(OTHER_SITE)) == (30, 1, 0)


def test_issue__wrong_caller_number_tenant_or_period__reverts(
    invoices, books, governance, issuer, other_issuer, start
):
    books.issue({M1: 1})

    def issuing(number=2, ref=TENANT_REF, period=start, sender=issuer):
        return refusal(invoices.issue, SITE, number, ref, period, bill({M1: 1}), sender=sender)

    assert issuing() is None
    for sender in (governance, other_issuer):
        assert issuing(sender=sender) == ("NotIssuer", SITE, sender)
    for number in (1, 3):
        assert issuing(number) == ("NumberOutOfOrder", 2, number)
    assert issuing(ref=CID) == ("NoAccount", CID)
    assert issuing(period=start + MONTH) == ("PeriodNotClosed", SITE, start + MONTH)


def test_open_account__new_tenant__has_the_deposit_address_that_was_foretold(
    invoices, dollar, books, issuer, tenant, alice
):
    deposit = invoices.getAccount(SITE, CID)[1]
    dollar.transfer(deposit, 5, sender=tenant)
    assert refusal(invoices.sweep, SITE, CID) == ("NoAccount", CID)

    receipt = invoices.openAccount(SITE, CID, alice, sender=issuer)

    assert logged(receipt) == [("AccountOpened", SITE, CID, alice, deposit)]
    assert deposit not in (books.deposit(), invoices.getAccount(OTHER_SITE, CID)[1])
    invoices.sweep(SITE, CID, sender=alice)
    assert plain(invoices.getAccount(SITE, CID)[0]) == (alice, 5, 5, 0, 0)


def test_open_account__wrong_caller_address_or_again__reverts(invoices, issuer, other_issuer, alice):
    opening = invoices.openAccount

    assert refusal(opening, SITE, CID, alice, sender=other_issuer) == ("NotIssuer", SITE, other_issuer)
    assert refusal(opening, SITE, TENANT_REF, alice, sender=issuer) == ("AccountExists", TENANT_REF)
    for lost in (ZERO_ADDRESS, invoices.address):
        assert refusal(opening, SITE, CID, lost, sender=issuer) == ("InvalidPayee", lost)


@pytest.mark.parametrize(
    ("amount", "paid", "credit"), [(50, [0, 50, 0], 0), (120, [100, 20, 0], 0), (205, [100, 50, 50], 5)]
)
def test_sweep__open_invoices__pays_an_exact_match_or_else_the_oldest(books, amount, paid, credit):
    for total in (100, 50, 50):
        books.issue({M1: total})

    receipt = books.sweep(amount)

    assert events(receipt, "Received") == [(SITE, TENANT_REF, books.deposit(), amount)]
    assert (books.paid(), books.credit()) == (paid, credit)


def test_sweep__nothing_there__does_nothing(invoices, stranger):
    assert logged(invoices.sweep(SITE, TENANT_REF, sender=stranger)) == []


def test_sweep__invoices_cancelled_or_due_again__pays_what_is_due(invoices, governance, books):
    books.issue({M1: 100})
    books.sweep(100)
    books.issue({M1: 100})
    invoices.cancel(SITE, 2, sender=governance)
    books.amend(1, {M1: 130})

    books.sweep(100)

    assert (books.paid(), books.credit()) == ([130, 0], 70)


def test_sweep__more_than_64_open_invoices__keeps_the_rest_as_credit(invoices, books, issuer, start):
    books.close()
    for number in range(1, 67):
        send_quickly(invoices.issue, SITE, number, TENANT_REF, start, bill({M1: 10}), sender=issuer)

    books.sweep(660)

    assert books.credit() == 20
    assert events(books.sweep(3), "Applied") == [(SITE, TENANT_REF, 65, 3)]


def test_sweep__64_invoices_were_paid_by_number__pays_the_next(invoices, books, issuer, tenant, start):
    books.close()
    for number in range(1, 66):
        send_quickly(invoices.issue, SITE, number, TENANT_REF, start, bill({M1: 10}), sender=issuer)
        send_quickly(invoices.pay, SITE, number, 10 if number < 65 else 1, sender=tenant)

    assert events(books.sweep(9), "Applied") == [(SITE, TENANT_REF, 65, 9)]


def test_redirect_refunds__by_that_address_or_governance__changes_who_is_refunded(
    invoices, dollar, books, governance, issuer, tenant, alice, bob
):
    books.sweep(7)

    def redirect(to, sender):
        return refusal(invoices.redirectRefunds, SITE, TENANT_REF, to, sender=sender)

    assert redirect(issuer, issuer) == ("NotGovernance", issuer)
    assert redirect(ZERO_ADDRESS, tenant) == ("InvalidPayee", ZERO_ADDRESS)
    for to, sender in ((alice, tenant), (bob, governance)):
        receipt = invoices.redirectRefunds(SITE, TENANT_REF, to, sender=sender)
        assert logged(receipt) == [("RefundsRedirected", SITE, TENANT_REF, to)]
    invoices.refund(SITE, TENANT_REF, sender=issuer)
    assert (dollar.balanceOf(bob), invoices.getAccount(SITE, TENANT_REF)[0].redirectedAt) == (7, now())


def test_give_back__another_token__goes_to_the_refund_address(
    project, invoices, dollar, books, tenant, stranger
):
    other = stranger.deploy(project.SilentDollar)
    for token in (other, dollar):
        token.mint(books.deposit(), 9, sender=stranger)

    invoices.giveBack(SITE, TENANT_REF, other, sender=stranger)

    assert other.balanceOf(tenant) == 9
    assert refusal(invoices.giveBack, SITE, TENANT_REF, dollar) == ("TokenIsStablecoin",)
    assert refusal(invoices.giveBack, SITE, CID, other) == ("NoAccount", CID)


def test_approve_all__not_the_invoices__reverts(chain, project, dollar, books, issuer):
    deposit = chain.contracts.instance_at(books.deposit(), contract_type=project.Deposit.contract_type)

    assert refusal(deposit.approveAll, dollar, issuer, sender=issuer) == ("NotInvoices", issuer)


@pytest.mark.parametrize("role", ["tenant", "issuer"])
def test_apply_credit_and_refund__tenant_or_issuer__use_up_the_credit(
    request, invoices, dollar, books, tenant, role
):
    sender = request.getfixturevalue(role)
    books.issue({M1: 100})
    books.issue({M1: 20})
    books.pay(1, 150)
    before = dollar.balanceOf(tenant)

    invoices.applyCredit(SITE, 2, sender=sender)
    receipt = invoices.refund(SITE, TENANT_REF, sender=sender)

    assert events(receipt, "Refunded") == [(SITE, TENANT_REF, tenant, 30)]
    assert (books.paid(), dollar.balanceOf(tenant) - before) == ([100, 20], 30)
    assert plain(invoices.getAccount(SITE, TENANT_REF)[0]) == (tenant, 0, 150, 30, 0)
    assert refusal(invoices.refund, SITE, TENANT_REF, sender=sender) == ("ZeroAmount",)


def test_apply_credit_and_refund__anyone_else__reverts(invoices, books, governance, other_issuer, issuer):
    books.issue({M1: 100})

    for sender in (governance, other_issuer):
        assert refusal(invoices.applyCredit, SITE, 1, sender=sender) == ("NotIssuer", SITE, sender)
        assert refusal(invoices.refund, SITE, TENANT_REF, sender=sender) == ("NotIssuer", SITE, sender)
    assert refusal(invoices.applyCredit, SITE, 2, sender=issuer) == ("NoInvoice", SITE, 2)
    assert refusal(invoices.refund, SITE, CID, sender=issuer) == ("NoAccount", CID)


def test_refund__address_is_frozen__leaves_the_credit_for_the_next_invoice(
    invoices, dollar, books, tenant, issuer
):
    books.sweep(30)
    dollar.setFrozen(tenant, True, sender=issuer)

    assert refusal(invoices.refund, SITE, TENANT_REF, sender=issuer) == ("Frozen",)

    books.issue({M1: 100})
    assert books.paid() == [30]


def test_transfer__token_calls_back_to_move_money__reverts(settlement, invoices, dollar, books, tenant):
    books.paid_invoice({M1: 100})
    books.collect(1, M1)
    books.sweep(30)
    dollar.transfer(books.deposit(), 5, sender=tenant)

    for inner, *arguments in [(invoices.sweep, SITE, TENANT_REF), (settlement.push, OWNER)]:
        dollar.callNext(inner.contract, inner.encode_input(*arguments), sender=tenant)
        for outer in [
            (invoices.pay, SITE, 1, 1),
            (invoices.sweep, SITE, TENANT_REF),
            (invoices.refund, SITE, TENANT_REF),
        ]:
            assert refusal(*outer, sender=tenant) == ("ReentrancyGuardReentrantCall",)


def test_pay__token_calls_back_to_collect__finds_nothing_of_that_payment(invoices, dollar, books, tenant):
    books.issue({M1: 100})
    books.pay(1, 40)
    wait(HOLD)
    dollar.callNext(invoices, invoices.collect.encode_input(*books.collection(1, M1)), sender=tenant)

    books.pay(1, 60)

    assert (books.paid(), books.received(M1)) == ([100], [40])


@pytest.mark.parametrize(("amount", "paid"), [(1, [0, 1, 0, 5]), (20, [0, 0, 20, 5]), (12, [10, 1, 1, 5])])
def test_sweep__tenant_has_other_credit__places_only_the_transfer(invoices, books, amount, paid):
    for total in (10, 1, 20, 5):
        books.issue({M1: total})
    books.pay(4, 105)

    books.sweep(amount)

    assert (books.paid(), books.credit()) == (paid, 100)
    assert invoices.getAccount(SITE, TENANT_REF)[0].received == 105 + amount
    books.issue({M1: 200})
    assert books.paid() == [*paid, 100]
