"""Plans the transactions that issue, pay, refund and cancel invoices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from web3.contract.contract import ContractFunction

from sledger.audit.reading import read_post
from sledger.audit.report import Status
from sledger.billing.checking import check_payment, check_sums, is_issued
from sledger.billing.documents import Document, write_document
from sledger.billing.drafting import Draft
from sledger.bundles.attachments import cid_of, publish
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import Batch
from sledger.bundles.sources import Folder, Location, Source, bundle_limits, on_disk
from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.chain.settlement import spending
from sledger.errors import InputError
from sledger.governance.sending import Plan, in_order, plan_one
from sledger.protocol.fields import pack_id
from sledger.protocol.units import day_name, day_of, hour_name, money

# Each takes up to half a million gas, with its account.
_IN_A_TRANSACTION = 20


def issue(contracts: Contracts, drafts: Sequence[Draft], bundles: Path | None, kubo: Kubo | None) -> Plan:
    """Issues the first draft, and publishes again whatever the chain holds of any.

    What the chain holds already is left out, so it can be run again.
    """
    draft, invoicing = drafts[0], contracts.invoicing
    period, power, site = draft.period, draft.power, pack_id(draft.period.site)
    if not period.is_of(contracts.domain):
        raise InputError("The draft was made for another deployment. Check --deployment.")
    source = Folder(bundles) if bundles else kubo
    if source is None:
        raise InputError("Say where to publish, with --bundles DIR, --kubo URL, or both.")
    invoices = invoicing.all_invoices(period.site)
    held = {version.cid for each in invoices for version in each.versions}
    held |= {each.cid for each in invoicing.periods(period.site) if each.machines}
    for published in (published for each in drafts for published in each.published):
        if cid_of(published) in held:
            publish(published, bundles, kubo)

    waiting = [each for each in draft.documents if not is_issued(each, invoices)]
    is_closed = not power or cid_of(power) in held
    if waiting or not is_closed:
        _require_current(contracts, draft, source)
        for document in waiting:
            _require_intact(contracts, document)
        for published in draft.published:
            publish(published, bundles, kubo)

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
            description = f"Issue {noun} {page[0].name}" + f" and {len(page) - 1} more" * (len(page) > 1)
            yield Action(description, invoicing.together([call for each in page for call in calls(each)]))

    # Notes first, so that a period is never closed over an earlier one that still lacks them.
    actions = list(issuing([each for each in waiting if each.note], "note"))
    if power and not is_closed:
        call = invoicing.payouts.closePeriod(
            site, power.start, power.end, power.tree.root, power.tree.count, cid_of(power)
        )
        actions.append(
            Action(f"Close the period from {day_name(power.start)}, and record its power costs", call)
        )
    actions += issuing([each for each in waiting if not each.note], "invoice")
    return in_order(actions, invoicing.site(period.site).issuer or "")


def write_issued(contracts: Contracts, drafts: Sequence[Draft], folder: Path) -> list[Path]:
    """Each document that the chain holds, with its date and its tenant's balance. None is overwritten."""
    site, paths = drafts[0].period.site, {}
    invoices, sweeps = contracts.invoicing.swept(site)
    accounts = contracts.invoicing.accounts(site, [each.tenant_ref for each in invoices], sweeps)
    for each in (each for draft in drafts for each in draft.documents if is_issued(each, invoices)):
        paths[each.name] = path = folder / f"{each.name}.pdf"
        (folder / f"draft-{path.name}").unlink(missing_ok=True)
        if path.exists() and path.with_suffix(".json").exists():
            continue
        ref, issued_at = each.bill.tenant_ref, invoices[each.number - 1].versions[each.note].issued_at
        # Its own invoice counts as it stood before this document, so what that took of the credit is credit.
        balances = [
            it.balance - each.change * (it.number == each.number)
            for it in invoices
            if it.tenant_ref == ref and (it.number <= each.number or it.versions[0].issued_at < issued_at)
        ]
        dated = replace(
            each,
            issued_on=day_of(issued_at),
            due_on=each.due_on + day_of(issued_at) - each.issued_on,
            owed_before_usdc=sum(max(0, it) for it in balances),
            credit_before_usdc=accounts[ref].credit + sum(max(0, -it) for it in balances),
        )
        write_document(dated, folder, is_draft=False)
    return list(paths.values())


def _require_intact(contracts: Contracts, document: Document) -> None:
    bill = document.bill
    adds_up = document.total_usdc == bill.total == sum(bill.parts.values()) + bill.tax_usdc
    checks = check_sums(document), check_payment(contracts, document)
    if not adds_up or any(each.status is Status.FAILED for each in checks):
        raise InputError(f"The draft of {document.name} has been changed. Run `sledger invoice draft` again.")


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
            f"Invoice {number} has {money(due)} left to pay. To pay more, give an amount and --overpay. "
            "The rest then becomes the tenant's credit."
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
            "`sledger settlement collect` has taken it back from the machines' next receipts, or when "
            "`sledger settlement pay-debts` has paid it for them."
        )
    description, call = (
        (f"Pay invoice {number} from its tenant's credit", invoicing.invoices.applyCredit(name, number))
        if to_invoice
        else (f"Refund {money(account.credit)} to {account.refund_to}", invoicing.invoices.refund(name, ref))
    )
    return plan_one(description, invoicing.together([sweep, call]), sender)


def refund_to(contracts: Contracts, sender: str, site: str, number: int, address: str) -> Plan:
    ref = contracts.invoicing.invoice(site, number).tenant_ref
    call = contracts.invoicing.invoices.redirectRefunds(pack_id(site), ref, address)
    return plan_one(f"Send the refunds of the tenant of invoice {number} to {address}", call, sender)


def cancel(contracts: Contracts, site: str, number: int, *, notes: bool) -> Plan:
    functions = contracts.invoicing.invoices
    call = (functions.cancelNotes if notes else functions.cancel)(pack_id(site), number)
    description = f"Cancel {'the latest notes on ' * notes}invoice {number} of {site}"
    return plan_one(description, call, contracts.registry.owner())


def cancel_power(contracts: Contracts, site: str, day: int) -> Plan:
    for period in contracts.invoicing.periods(site):
        if period.start <= day < period.end:
            call = contracts.invoicing.payouts.cancelPower(pack_id(site), period.start)
            description = f"Cancel the power costs of the period from {day_name(period.start)}"
            return plan_one(description, call, contracts.registry.owner())
    raise InputError(f"No closed period of {site} holds {day_name(day)}.")
