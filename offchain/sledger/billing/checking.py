"""Checks an invoice or a note for its tenant."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from sledger.audit import words
from sledger.audit.auditor import Auditor
from sledger.audit.invoices import Books
from sledger.audit.own_files import NOT_CHECKED
from sledger.audit.report import Check, Level, Status
from sledger.billing.documents import Document, Payment
from sledger.bundles.attachments import cid_of, fetch
from sledger.chain.contracts import Contracts
from sledger.chain.invoicing import Invoice, Version
from sledger.errors import InputError, SledgerError
from sledger.protocol.invoices import Bill, Published, tax, true_up
from sledger.protocol.signing import Domain
from sledger.protocol.units import DAY, day_of, hour_name, money


def version_of(document: Document, invoices: Sequence[Invoice]) -> Version | None:
    """Whatever the chain holds under its number."""
    versions = invoices[document.number - 1].versions if 0 < document.number <= len(invoices) else ()
    return versions[document.note] if document.note < len(versions) else None


def is_issued(document: Document, invoices: Sequence[Invoice]) -> bool:
    version = version_of(document, invoices)
    return version is not None and version.cid == cid_of(document.bill)


def require_deployment(published: Published, domain: Domain) -> None:
    if not published.is_of(domain):
        raise InputError(
            f"The file is for Ledger {published.ledger} on chain {published.chain_id}. Check --deployment."
        )


def machines_billed(auditor: Auditor, document: Document, invoice: Invoice) -> set[str]:
    """With any that a later note has added. If that note cannot be read, the check says so."""
    bills = [document.bill]
    with suppress(SledgerError):
        bills.append(fetch(Bill, auditor.source, auditor.site, invoice.current.cid))
    return {name for bill in bills for name in (*bill.parts, *(line.machine_id for line in bill.lines))}


def not_issued(document: Document, invoices: Sequence[Invoice]) -> Check:
    # An endpoint that is behind may lack it, but cannot hold another in its place.
    status = Status.FAILED if version_of(document, invoices) else Status.UNKNOWN
    return Check("issued", status, f"the chain does not show this file as {document.name}")


def check_document(books: Books, document: Document, own_ref: bytes | None) -> Iterator[Check]:
    """Of one that `is_issued`, by an audit of its period. `own_ref` is that of the tenant's own agreement."""
    invoice = books.invoices[document.number - 1]
    bill, version = document.bill, invoice.versions[document.note]
    if invoice.cancelled or document.note not in (0, *invoice.standing_notes):
        yield Check("issued", Status.FAILED, "governance has cancelled it, so do not pay it")
        return
    stated = document.total_usdc, document.issued_on, cid_of(document.before) if document.before else None
    held = (
        version.total,
        day_of(version.issued_at),
        invoice.versions[version.follows].cid if document.note else None,
    )
    passed = f"it was issued on the chain, for {money(version.total)}"
    yield _check("issued", stated == held, passed, "its total or its date differs from the chain")
    if invoice.note != document.note:
        detail = (
            f"note {invoice.note} has since made it {money(invoice.current.total)}, which is checked here"
        )
        yield Check("notes", Status.WARNING, detail)

    yield from (records := list(_check_records(books, invoice)))
    usage = books.usage(bill.start, bill.end, bill.last_batch)
    # A correction that could not be read may be what gives an hour its agreed rate.
    is_whole = all(each.status is not Status.UNKNOWN for each in records)
    if is_whole and (wrong := usage.off_the_terms(bill.tenant_ref, document.terms)):
        detail = f"{money(wrong.rate)} for {wrong.machine_id} in {hour_name(wrong.hour)}"
        yield Check("terms", Status.FAILED, f"its terms do not allow the rate of {detail}")
    else:
        yield check_sums(document)
    yield check_payment(books.contracts, document)

    owed = sum(each.balance for each in books.invoices if each.tenant_ref == bill.tenant_ref)
    owed -= books.accounts()[bill.tenant_ref].credit
    standing = f"you owe {money(owed)}" if owed >= 0 else f"you have {money(-owed)} of credit"
    doubt = "The printed names, due date, earlier notes and earlier balance are not checked"
    yield Check("account", Status.PASSED, f"across all your invoices, {standing}. {doubt}")
    if own_ref is None:
        yield Check("tenant", Status.SKIPPED, "give --agreement and --salt-file to check that it bills you")
    else:
        yield _check(
            "tenant", own_ref == bill.tenant_ref, "it bills your agreement", "it bills another agreement"
        )
    if books.only is not None:
        detail = f"{NOT_CHECKED} A machine missing from the invoice is not noticed."
        yield Check("scope", Status.SKIPPED, detail)


def _check_records(books: Books, invoice: Invoice) -> Iterator[Check]:
    period = next(each for each in books.periods if each.start == invoice.start)
    if remark := books.check_invoice(invoice, period):
        yield Check("records", Status(remark.level), f"{remark.cause}: {remark.detail}")
        return
    unread, version = books.unread_batches(period.start, period.end), invoice.current
    counts_up_to = books.bill(version.cid).last_batch
    # Or else a source could hide the correction that the invoice ignores.
    if needed := [
        n for n, posted_at in unread.items() if n <= counts_up_to or posted_at < version.issued_at - DAY
    ]:
        yield Check(
            "records", Status.UNKNOWN, f"batch {needed[0]} may correct these hours, and could not be read"
        )
        return
    if unread:
        yield Check("later", Status.WARNING, words.unread_since(min(unread)))
    yield Check(
        "records", Status.PASSED, "every line, and every machine's part, matches the verified records"
    )
    if books.record_levels(period.start, period.end, counts_up_to) & {Level.FAILED, Level.UNKNOWN}:
        yield Check(
            "audit", Status.WARNING, "some of the period's records did not verify, and it bills none of those"
        )


def check_sums(document: Document) -> Check:
    bill = document.bill
    spans = [each for each in document.terms if bill.start <= each.start < each.end <= bill.end]
    # A minimum would count twice.
    if any(one.end > other.start for one, other in pairwise(sorted(spans, key=lambda it: it.start))):
        return Check("terms", Status.FAILED, "two of its terms cover the same hour")
    shortfall = true_up(spans, bill.lines)
    taxed = tax(bill.usage + shortfall, document.tax_parts_per_million)
    given = f"its stated terms give a true-up of {money(shortfall)} and tax of {money(taxed)}"
    # A note may waive all of an invoice that was issued twice.
    agrees = (bill.true_up_usdc, bill.tax_usdc) == (shortfall, taxed) or not bill.total
    advice = f"Compare them with your agreement: {'; '.join(map(str, document.terms))}"
    return _check("terms", agrees, f"{given}. {advice}", f"{given}, but it bills other amounts")


def check_payment(contracts: Contracts, document: Document) -> Check:
    """Until the account is opened, any refund address will do."""
    bill, token = document.bill, contracts.settlement.token().address
    account = contracts.invoicing.accounts(bill.site, [bill.tenant_ref])[bill.tenant_ref]
    payment = Payment(token, account.deposit, account.refund_to or document.payment.refund_to)
    passed = f"pay to {payment.deposit}, and make sure that the refund address {payment.refund_to} is yours"
    is_since = account.redirected_at >= document.issued_on
    if is_since and payment != document.payment == replace(payment, refund_to=document.payment.refund_to):
        return Check("payment", Status.WARNING, f"the refund address has since been changed: {passed}")
    return _check(
        "payment",
        payment == document.payment,
        passed,
        f"its addresses differ from those on the chain: {passed}",
    )


def _check(name: str, holds: bool, passed: str, failed: str) -> Check:
    return Check(name, Status.PASSED, passed) if holds else Check(name, Status.FAILED, failed)
