"""Plans the transactions that issue, pay, refund and cancel invoices, and checks one for its tenant."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from web3.contract.contract import ContractFunction

from sledger.audit.invoices import Books
from sledger.audit.reading import read_post
from sledger.audit.report import Check, Level, Status
from sledger.billing.documents import Document, Payment, write_document
from sledger.billing.drafting import Draft, off_the_terms
from sledger.bundles.attachments import cid_of, publish
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import Batch
from sledger.bundles.sources import Folder, Location, Source, bundle_limits, on_disk
from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.chain.invoicing import Invoice
from sledger.chain.settlement import spending
from sledger.errors import InputError
from sledger.governance.sending import Plan, in_order, plan_one
from sledger.protocol.fields import pack_id
from sledger.protocol.invoices import Bill, tax, true_up
from sledger.protocol.units import count, day_name, day_of, hour_name, money

# Each takes up to half a million gas, with its account.
_IN_A_TRANSACTION = 20


def issue(contracts: Contracts, draft: Draft, bundles: Path | None, kubo: Kubo | None) -> Plan:
    """Publishes the draft's files. What the chain holds already is left out, so it can be run again."""
    invoicing, period, site = contracts.invoicing, draft.period, pack_id(draft.period.site)
    if (period.chain_id, period.ledger) != (contracts.domain.chain_id, contracts.domain.ledger):
        raise InputError("The draft is of another deployment. Check --deployment.")
    source = Folder(bundles) if bundles else kubo
    if source is None:
        raise InputError("Say where to publish, with --bundles DIR, --kubo URL, or both.")
    invoices = invoicing.all_invoices(period.site)
    waiting = [each for each in draft.documents if not _is_issued(each, invoices)]
    power = draft.power
    is_closed = not power or any(
        each.cid == cid_of(power) and each.machines for each in invoicing.periods(period.site)
    )
    if waiting or not is_closed:
        _require_current(contracts, draft, source)
    for each in (*filter(None, [power]), *(each.bill for each in draft.documents)):
        publish(each, bundles, kubo)

    accounts = invoicing.accounts(period.site, [each.bill.tenant_ref for each in waiting])

    def calls(document: Document) -> Iterator[ContractFunction]:
        bill, ref = document.bill, document.bill.tenant_ref
        committed = bill.total, bill.tax_usdc, bill.tree.count, bill.tree.root, cid_of(bill)
        if document.note:
            yield invoicing.invoices.amend(site, document.number, document.note, committed)
            return
        if not accounts[ref].refund_to:
            accounts[ref] = accounts[ref]._replace(refund_to=document.payment.refund_to)
            yield invoicing.invoices.openAccount(site, ref, document.payment.refund_to)
        elif accounts[ref].waiting:
            yield invoicing.invoices.sweep(site, ref)
        yield invoicing.invoices.issue(site, document.number, ref, bill.start, committed)

    def issuing(documents: list[Document], noun: str) -> Iterator[Action]:
        for page in (
            documents[at : at + _IN_A_TRANSACTION] for at in range(0, len(documents), _IN_A_TRANSACTION)
        ):
            description = f"Issue {count(len(page), noun)} from {page[0].name} on"
            yield Action(description, invoicing.together([call for each in page for call in calls(each)]))

    # Notes first, so that a period is never closed over an earlier one that still lacks them.
    actions = list(issuing([each for each in waiting if each.note], "note"))
    if power and not is_closed:
        call = invoicing.payouts.closePeriod(
            site, power.start, power.end, power.tree.root, power.tree.count, cid_of(power)
        )
        actions.append(Action(f"Close the period from {day_name(power.start)}, and commit its power", call))
    actions += issuing([each for each in waiting if not each.note], "invoice")
    return in_order(actions, invoicing.site(period.site).issuer or "")


def write_issued(contracts: Contracts, draft: Draft, folder: Path) -> list[Path]:
    """Those of its documents that the chain holds, dated by it."""
    invoices, paths = contracts.invoicing.all_invoices(draft.period.site), []
    for each in draft.documents:
        if _is_issued(each, invoices):
            day = day_of(invoices[each.number - 1].versions[each.note].issued_at)
            dated = replace(each, issued_on=day, due_on=each.due_on + day - each.issued_on)
            paths.append(write_document(dated, folder, is_draft=False))
            (folder / f"draft-{each.name}.pdf").unlink(missing_ok=True)
    return paths


def _is_issued(document: Document, invoices: Sequence[Invoice]) -> bool:
    versions = invoices[document.number - 1].versions if 0 < document.number <= len(invoices) else ()
    return document.note < len(versions) and versions[document.note].cid == cid_of(document.bill)


def _require_current(contracts: Contracts, draft: Draft, source: Source) -> None:
    site, cure = draft.period.site, "Run `sledger invoice draft` again."
    if sum(bool(key.void_since) for key in contracts.registry.keys(site)) != draft.revoked_keys:
        raise InputError(f"A key of {site} has been revoked since the draft was made. {cure}")
    for number in range(draft.period.last_batch + 1, contracts.ledger.next_batch(site)):
        summary = read_post(contracts, batch := Batch(site, number)).summary
        with on_disk(source, Location(batch, summary.cid), bundle_limits(summary.record_count)) as folder:
            if any(path.stem.partition("@")[2] < hour_name(draft.period.end) for path in folder.glob("*@*")):
                raise InputError(f"Batch {number} has changed hours that the draft bills. {cure}")


def pay(
    contracts: Contracts, payer: str, site: str, number: int, amount: int | None, *, overpay: bool
) -> Plan:
    invoicing = contracts.invoicing
    due = max(0, invoicing.invoice(site, number).balance)
    if not (amount or due) or ((amount or due) > due and not overpay):
        raise InputError(
            f"Invoice {number} lacks {money(due)}. Check that it is not paid already, or give an amount and "
            "--overpay to leave the rest as the tenant's credit."
        )
    amount = amount or due
    call = invoicing.invoices.pay(pack_id(site), number, amount)
    return Plan(
        spending(
            invoicing.settlement, payer, amount, f"Pay {money(amount)} for invoice {number} of {site}", call
        ),
        payer,
    )


def refund(
    contracts: Contracts, sender: str, site: str, number: int, *, token: str | None, to_invoice: bool
) -> Plan:
    """Of the tenant of that invoice."""
    invoicing, name = contracts.invoicing, pack_id(site)
    ref = invoicing.invoice(site, number).tenant_ref
    sweep = invoicing.invoices.sweep(name, ref)
    account = invoicing.accounts(site, [ref], [sweep])[ref]
    if token:
        return plan_one(
            f"Send {token} back to {account.refund_to}", invoicing.invoices.giveBack(name, ref, token), sender
        )
    if not account.credit:
        raise InputError(
            f"The tenant of invoice {number} has no credit. A credit note's money becomes credit when "
            "`sledger settlement collect` has taken it back from the machines."
        )
    description, call = (
        (f"Pay invoice {number} from its tenant's credit", invoicing.invoices.applyCredit(name, number))
        if to_invoice
        else (f"Refund {money(account.credit)} to {account.refund_to}", invoicing.invoices.refund(name, ref))
    )
    return plan_one(description, invoicing.together([sweep, call]), sender)


def cancel(contracts: Contracts, site: str, number: int, what: str) -> Plan:
    """`what` is the invoice, its notes, or the power of its period."""
    invoicing, name = contracts.invoicing, pack_id(site)
    invoice = invoicing.invoice(site, number)
    description, call = {
        "invoice": ("", invoicing.invoices.cancel(name, number)),
        "notes": ("the latest notes on ", invoicing.invoices.cancelNotes(name, number)),
        "power": ("the power of the period of ", invoicing.payouts.cancelPower(name, invoice.start)),
    }[what]
    return plan_one(f"Cancel {description}invoice {number} of {site}", call, contracts.registry.owner())


def check_document(books: Books, document: Document, own_ref: bytes | None) -> Iterator[Check]:
    """`books` are those of an audit of its period. `own_ref` is that of the tenant's own agreement."""
    bill, invoicing = document.bill, books.contracts.invoicing
    if not _is_issued(document, books.invoices):
        # An endpoint that is behind may lack it, but cannot hold another in its place.
        is_taken = 0 < document.number <= len(books.invoices) and document.note < len(
            books.invoices[document.number - 1].versions
        )
        yield Check(
            "issued",
            Status.FAILED if is_taken else Status.UNKNOWN,
            f"the chain does not hold this as {document.name}",
        )
        return
    invoice = books.invoices[document.number - 1]
    version = invoice.versions[document.note]
    if invoice.cancelled or document.note not in (0, *invoice.standing_notes):
        yield Check("issued", Status.FAILED, "governance has cancelled it, so do not pay it")
        return
    before = cid_of(document.before) if document.before else None
    agrees = (document.total_usdc, document.issued_on, before) == (
        version.total,
        day_of(version.issued_at),
        invoice.versions[version.follows].cid if document.note else None,
    )
    yield _check(
        "issued",
        agrees,
        f"the chain holds it, for {money(version.total)}",
        "its total or its date is not the chain's",
    )
    if invoice.note != document.note:
        yield Check(
            "notes",
            Status.WARNING,
            f"note {invoice.note} has since made it {money(invoice.current.total)}, which is checked here",
        )

    period = next(each for each in books.periods if each.start == invoice.start)
    if remark := books.check_invoice(invoice, period):
        yield Check("records", Status(remark.level), f"{remark.cause}: {remark.detail}")
    else:
        yield Check("records", Status.PASSED, "the verified records give each line, and each machine's part")
        if books.record_levels(period.start, period.end) & {Level.FAILED, Level.UNKNOWN}:
            yield Check(
                "audit",
                Status.WARNING,
                "some of the period's records did not verify, and it bills none of those",
            )
    yield _check_terms(document, bill)

    account = invoicing.accounts(bill.site, [bill.tenant_ref])[bill.tenant_ref]
    payment = Payment(invoicing.settlement.token().address, account.deposit, str(account.refund_to))
    passed = f"pay to {payment.deposit}, and refunds go to {payment.refund_to}"
    yield _check(
        "payment", payment == document.payment, passed, f"its addresses are not the chain's: {passed}"
    )
    if own_ref is None:
        yield Check("tenant", Status.SKIPPED, "give --agreement and --salt-file to check that it is yours")
    else:
        yield _check(
            "tenant",
            own_ref == bill.tenant_ref,
            "it bills your agreement",
            "it bills another agreement than yours",
        )


def _check_terms(document: Document, bill: Bill) -> Check:
    if line := off_the_terms(bill.lines, document.terms):
        return Check(
            "terms", Status.FAILED, f"they do not give {line.machine_id} {money(line.rate_usdc_per_gpu_hour)}"
        )
    shortfall = true_up(
        [each for each in document.terms if bill.start <= each.start < each.end <= bill.end], bill.lines
    )
    taxed = tax(bill.usage + shortfall, document.tax_parts_per_million)
    given = f"its stated terms give a true-up of {money(shortfall)} and tax of {money(taxed)}"
    # A note may waive all of an invoice that was issued twice.
    agrees = (bill.true_up_usdc, bill.tax_usdc) == (shortfall, taxed) or not bill.total
    return _check(
        "terms", agrees, f"{given}. Compare the terms with your agreement", f"{given}, and it bills others"
    )


def _check(name: str, holds: bool, passed: str, failed: str) -> Check:
    return Check(name, Status.PASSED, passed) if holds else Check(name, Status.FAILED, failed)
