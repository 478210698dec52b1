"""`sledger invoice`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

import click

from sledger.audit.invoices import Books
from sledger.audit.periods import invoice_fields
from sledger.billing import invoices
from sledger.billing.agreements import agreement_ref, read_agreements
from sledger.billing.documents import write_document
from sledger.billing.drafting import draft_period, read_drafts, save_draft
from sledger.bundles.kubo import Kubo
from sledger.chain.contracts import Contracts
from sledger.cli.audit import audit_options, audit_with_progress, open_audit
from sledger.cli.chain import reads, sends, sends_and_then, sends_as_anyone, site_argument
from sledger.cli.evidence import check_file, evidence_option
from sledger.cli.options import (
    ADDRESS,
    DAY,
    DOLLARS,
    PATH,
    URL,
    example,
    from_environment,
    group_with_example,
    json_option,
    range_options,
)
from sledger.cli.output import print_json, print_list, print_table, warn
from sledger.errors import InputError
from sledger.governance.sending import Plan
from sledger.protocol.units import dollars
from sledger.system.secrets import read_secret

_number_argument = click.argument("number", type=click.IntRange(1, 2**32 - 1))


@group_with_example("sledger invoice list IAD-4")
def invoice() -> None:
    """Draft, issue, check and pay a period's invoices."""


@invoice.command(
    epilog=example(
        "sledger invoice draft IAD-4 --month 2026-09 --contracts contracts.toml --seller 'Example Hosting'"
        " --bundles bundles --out invoices"
    )
)
@site_argument
@range_options
@click.option(
    "--contracts", "agreements", type=PATH, required=True, help="The custodian's file of agreements."
)
@from_environment("--seller", click.STRING, "Your name and postal address, for the invoices.", required=True)
@click.option("--out", type=PATH, required=True, help="The folder for the period's drafts and documents.")
@click.option("--without-unchecked", is_flag=True, help="Leave out the records that cannot be checked.")
@audit_options(0)
@json_option
def draft(
    site: str,
    since: int,
    until: int,
    agreements: Path,
    seller: str,
    out: Path,
    without_unchecked: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Work out a period's invoices, and write a draft PDF of each. Nothing is sent.

    It audits the period first, and bills only the records that verify. If a correction has changed an earlier
    invoice, it also drafts a credit note or a debit note for that invoice.
    """
    entered = read_agreements(agreements)
    with open_audit(site, **options) as auditor:

        def audit(first: int, end: int) -> Books:
            return auditor.books(audit_with_progress(auditor, first, end))

        made = draft_period(
            auditor, audit, entered, seller, since, until, warn, without_unchecked=without_unchecked
        )
    for stale in out.glob(f"draft-{site}-*.pdf"):
        stale.unlink()
    save_draft(made, out)
    rows = [
        {
            "kind": each.kind,
            "to": each.buyer.partition("\n")[0],
            "amountUsd": dollars(each.change),
            "file": write_document(each, out, is_draft=True),
        }
        for each in made.documents
    ]
    print_list("drafts", rows, as_json)
    if rows or made.power:
        state = (
            "Nothing is issued yet. Read the drafts, and then issue them and"
            if rows
            else "Nobody owes anything. If that is right,"
        )
        click.echo(
            f"{state} close the period with `sledger invoice issue {shlex.quote(str(out))}`.", err=True
        )


def _issued(contracts: Contracts, folder: Path, **_: object) -> dict[str, object]:
    if documents := invoices.write_issued(contracts, read_drafts(folder), folder):
        advice = (
            "Send each tenant its PDF and the JSON file of the same name. The tenant can then run "
            "`sledger invoice check` and `sledger invoice pay`."
        )
        # On closing, so that it follows the list of documents.
        click.get_current_context().call_on_close(partial(click.echo, advice, err=True))
    return {"documents": documents}


@invoice.command(epilog=example("sledger invoice issue invoices --bundles bundles --keystore issuer.json"))
@click.argument("folder", type=PATH)
@click.option("--bundles", type=PATH, help="Publish the amounts in this folder of bundles.")
@click.option("--kubo", type=URL, help="Publish the amounts on IPFS, through this Kubo API.")
@sends_and_then(_issued)
def issue(contracts: Contracts, folder: Path, bundles: Path | None, kubo: str | None) -> Plan:
    """Issue the drafts in FOLDER, and close their period. For the issuer.

    It writes each invoice into FOLDER, as a PDF and a JSON file. The amounts are published, but names and
    terms stay private. With --safe-file, run it again after the Safe has executed, to write the invoices.
    """
    if bundles and not bundles.is_dir():
        raise InputError(f"{bundles}: there is no such folder. Give the one that holds SITE/HOUR.")
    return invoices.issue(contracts, read_drafts(folder), bundles, Kubo(kubo) if kubo else None)


@invoice.command("list", epilog=example("sledger invoice list IAD-4 --month 2026-09"))
@site_argument
@range_options
@reads
def list_invoices(contracts: Contracts, site: str, since: int, until: int, as_json: bool) -> None:
    """Show a site's invoices, what is due on each, and its tenant's credit."""
    contracts.registry.site(site)
    found, sweeps = contracts.invoicing.swept(site)
    accounts = contracts.invoicing.accounts(site, [each.tenant_ref for each in found], sweeps)
    rows = [
        invoice_fields(each) | {"tenantCreditUsd": dollars(accounts[each.tenant_ref].credit)}
        for each in found
        if since <= each.start < until
    ]
    if as_json:
        print_json({"invoices": rows})
    else:
        print_table([row | {"tenantRef": f"{str(row['tenantRef'])[:10]}..."} for row in rows])


@invoice.command(
    epilog=example(
        "sledger invoice check IAD-4-000001.json --bundles http://127.0.0.1:8080 --evidence IAD-4-000001.zip",
        "sledger invoice check IAD-4-000001.zip",
    )
)
@click.argument("file", type=PATH)
@click.option("--agreement", type=PATH, help="Also check that it bills this agreement. Needs --salt-file.")
@click.option("--salt-file", type=PATH, help="A file with the salt that the site gave you.")
@evidence_option
@audit_options(0)
@json_option
def check(
    file: Path,
    agreement: Path | None,
    salt_file: Path | None,
    evidence: Path | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Check an invoice or a note against the chain and the records. For tenants.

    It fetches only the files of the machines that the invoice bills. Exits with 0 if it is valid, 1 if it is
    not, and 2 if it could not be checked.
    """
    if bool(agreement) != bool(salt_file):
        raise click.UsageError("Give --agreement and --salt-file together.")
    own_ref = agreement_ref(agreement, read_secret(salt_file)) if agreement and salt_file else None
    return check_file(file, own_ref, evidence, as_json, options)


@invoice.command(epilog=example("sledger invoice pay IAD-4 1 --keystore tenant.json"))
@site_argument
@_number_argument
@click.argument("amount", type=DOLLARS, required=False)
@click.option("--overpay", is_flag=True, help="Allow more than is due. The rest becomes the tenant's credit.")
@sends_as_anyone
def pay(contracts: Contracts, sender: str, **payment: Any) -> Plan:
    """Pay what is due on an invoice, or AMOUNT dollars of it. Anyone can."""
    return invoices.pay(contracts, sender, **payment)


@invoice.command(epilog=example("sledger invoice refund IAD-4 1 --keystore issuer.json"))
@site_argument
@_number_argument
@click.option("--to-invoice", is_flag=True, help="Pay this invoice from the credit instead.")
@click.option(
    "--token", type=ADDRESS, help="Return this other token, sent to the deposit address by mistake."
)
@sends_as_anyone
def refund(contracts: Contracts, sender: str, **what: Any) -> Plan:
    """Send back what an invoice's tenant has overpaid. For the issuer, or the tenant's refund address."""
    return invoices.refund(contracts, sender, **what)


@invoice.command(epilog=example("sledger invoice refund-to IAD-4 1 0xTENANT --keystore tenant.json"))
@site_argument
@_number_argument
@click.argument("address", type=ADDRESS)
@sends_as_anyone
def refund_to(contracts: Contracts, sender: str, **change: Any) -> Plan:
    """Change the refund address of an invoice's tenant. For that address, or governance."""
    return invoices.refund_to(contracts, sender, **change)


@invoice.command(epilog=example("sledger invoice cancel IAD-4 1 --safe-file cancel.json"))
@site_argument
@_number_argument
@click.option("--notes", is_flag=True, help="Cancel only its latest notes.")
@sends
def cancel(contracts: Contracts, **which: Any) -> Plan:
    """Cancel a wrong invoice within seven days of its issue. For governance.

    What was paid for it returns to the tenant's credit.
    """
    return invoices.cancel(contracts, **which)


@invoice.command(epilog=example("sledger invoice cancel-power IAD-4 2026-09-01 --safe-file cancel.json"))
@site_argument
@click.argument("day", type=DAY)
@sends
def cancel_power(contracts: Contracts, site: str, day: int) -> Plan:
    """Cancel the power costs of the period that holds DAY, within seven days. For governance."""
    return invoices.cancel_power(contracts, site, day)
