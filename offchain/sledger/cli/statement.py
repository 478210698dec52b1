"""`sledger statement`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from sledger.audit import Level, Outcome, SiteAudit
from sledger.audit.own_files import NOT_CHECKED
from sledger.audit.report import LOGS, PARTIAL
from sledger.audit.statements import MACHINE_COLUMNS, TENANT_COLUMNS, Row
from sledger.billing.agreements import agreement_ref
from sledger.billing.earnings import StatedPeriod, Statement, stated_period
from sledger.billing.owners import OWNER_COLUMNS, extent, owner_statement, sites_of
from sledger.bundles.evidence import STATEMENT_FILE
from sledger.chain.contracts import Contracts
from sledger.cli.audit import audit_options, open_audit, run_audit
from sledger.cli.evidence import evidence_option, recording
from sledger.cli.options import (
    ADDRESS,
    DOLLARS,
    ID,
    PATH,
    F,
    example,
    group_with_example,
    one_of,
    range_options,
    stack,
)
from sledger.cli.output import EXIT, print_fields, print_json, print_table, warn
from sledger.protocol.codec import encode
from sledger.protocol.fields import to_hex
from sledger.protocol.units import count, dollars, format_time
from sledger.system.secrets import read_secret
from sledger.system.tables import to_csv

# Only the serial numbers come from events.
_LOG_CALLS = 30
_DAY_COLUMNS = (
    "day",
    "hours",
    "grossUsd",
    "supplementUsd",
    "correctionUsd",
    "receivedUsd",
    "gapUsd",
    "invoiced",
)
_OF_RECEIPTS = {"receipts": "Its part of the receipts", "unpaid": "Rent that has not been paid"}
_CAVEATS = {
    "invalid": "The audit FAILED, and only records that verify are counted. `sledger audit` says why.",
    "could not check": "Some hours could not be checked, and are not counted. `sledger audit` names them.",
}


def _options(command: F) -> F:
    return stack(
        audit_options(_LOG_CALLS),
        click.option(
            "--format",
            "form",
            type=one_of("table", "csv", "json"),
            default="table",
            show_default=True,
            help="The format of the output.",
        ),
        click.option("--json", "as_json", is_flag=True, help="The same as --format json."),
    )(command)


@group_with_example("sledger statement machines IAD-4 --month 2026-09 --bundles http://127.0.0.1:8080")
def statement() -> None:
    """Work out what was earned or is owed in a period.

    It audits the period first, and counts only the records that verify.
    """


@statement.command(
    epilog=example("sledger statement machines IAD-4 --month 2026-09 --bundles bundles --format csv")
)
@click.argument("site", type=ID)
@click.option("--machine", "ids", type=ID, multiple=True, help="Only this machine. Repeatable.")
@evidence_option
@range_options
@_options
def machines(
    site: str, ids: tuple[str, ...], evidence: Path | None, form: str, as_json: bool, **options: Any
) -> int:
    """Show what each machine earned, and how much of that was paid. For owners.

    With --machine, it fetches only those machines' files. The exit status is that of the audit.
    """
    if evidence and not ids:
        raise click.UsageError("--evidence needs --machine, to say which machines it should cover.")
    with recording(evidence, options) as (options, save), _audited(site, ids, **options) as (audit, heading):
        rows, total, unattributed = audit.machine_statement(ids)
        period = partial(_stated, audit, (audit.since, audit.until), dict.fromkeys(sorted(ids)))
        save(audit.outcome, STATEMENT_FILE, lambda: encode(Statement(None, (period(),)), indent=2))
    if unknown := sum(row["serials"] is None for row in rows):
        cure = "Use the --index of an audit that has read all the events, or give more --log-calls."
        click.echo(f"The serial numbers of {count(unknown, 'machine')} are unknown. {cure}", err=True)
    rest = {} if unattributed is None else {"unattributedUsd": unattributed}

    if as_json or form == "json":
        print_json(heading | {"machines": rows, "total": total} | rest)
    elif form == "csv":
        click.echo(to_csv([name for names in MACHINE_COLUMNS.values() for name in names], rows), nl=False)
    else:
        print_fields(heading | rest, as_json=False)
        titles = {"rent": "Rent", "apart": "Other hours. Only notFinalUsd is included in the rent above"}
        if total["correctedHours"] or total["invoicedUsd"]:
            titles["corrected"] = "With supplements and corrections"
        for section, title in (titles | (_OF_RECEIPTS if total["receivedUsd"] is not None else {})).items():
            click.secho(f"\n{title}", bold=True)
            columns = ("machineId", *MACHINE_COLUMNS[section])
            print_table(
                [{name: row[name] for name in columns} for row in (*rows, {"machineId": "Total", **total})]
            )
    return EXIT[audit.outcome]


@statement.command(
    epilog=example(
        "sledger statement tenant IAD-4 agreement.pdf --salt-file salt.txt --month 2026-09"
        " --invoice 4,924.80 --bundles http://127.0.0.1:8080"
    )
)
@click.argument("site", type=ID)
@click.argument("document", type=PATH)
@click.option("--salt-file", type=PATH, required=True, help="A file with the salt that the site gave you.")
@click.option("--invoice", type=DOLLARS, help="An invoice's total to compare, in dollars and before tax.")
@range_options
@_options
def tenant(
    site: str, document: Path, salt_file: Path, invoice: int | None, form: str, as_json: bool, **options: Any
) -> int:
    """Show what you owe under the agreement DOCUMENT. For tenants.

    Exits with 1 if the audit fails or the invoice is above the records, and 2 if that could not be checked.
    """
    ref = agreement_ref(document, read_secret(salt_file))
    with _audited(site, **options) as (audit, heading):
        found = audit.tenant_statement(ref, None if invoice is None else dollars(invoice))
    names = {
        "final": "finalUsd",
        "not final": "notFinalUsd",
        "supplement": "supplementUsd",
        "correction": "correctionUsd",
        "replaced": "replacedUsd",
        "void": "voidUsd",
    }
    totals = {names[part]: amount for part, amount in found.parts.items()} | {"owedUsd": found.owed}
    if invoice is not None and found.excess is not None:
        totals |= {"invoiceUsd": dollars(invoice), "invoiceAboveRecordsUsd": found.excess}

    if as_json or form == "json":
        print_json(heading | {"tenantRef": to_hex(ref), "lines": found.rows} | totals)
    elif form == "csv":
        click.echo(to_csv(TENANT_COLUMNS, found.rows), nl=False)
    else:
        print_fields(heading | {"tenantRef": to_hex(ref)}, as_json=False)
        click.echo()
        print_table(found.rows)
        click.echo()
        print_fields(totals, as_json=False)
    if not found.rows:
        click.echo(
            "No record bills this agreement. Check the salt. Your document must match the site's exactly.",
            err=True,
        )
    if (excess := found.excess) is not None:
        difference = f"is ${abs(excess):,} {'above' if excess > 0 else 'below'}" if excess else "agrees with"
        click.echo(f"The invoice {difference} the records that verify.", err=True)
    return EXIT[found.outcome]


@statement.command(epilog=example("sledger statement days IAD-4 --month 2026-09 --bundles bundles"))
@click.argument("site", type=ID)
@range_options
@_options
def days(site: str, form: str, as_json: bool, **options: Any) -> int:
    """Show each day's rent, what was received for it, and what is still unpaid.

    The exit status is that of the audit.
    """
    with _audited(site, **options) as (audit, heading):
        rows = [{name: row[name] for name in _DAY_COLUMNS} for row in audit.day_statement()]
    if not rows:
        click.echo(f"No day in that range has terms. See `sledger settlement terms {site}`.", err=True)
    _print(heading, "days", _DAY_COLUMNS, rows, {}, "json" if as_json else form)
    return EXIT[audit.outcome]


@statement.command(epilog=example("sledger statement owner 0xOWNER --month 2026-09 --bundles bundles"))
@click.argument("address", type=ADDRESS)
@evidence_option
@range_options
@_options
def owner(
    address: str, evidence: Path | None, since: int, until: int, form: str, as_json: bool, **options: Any
) -> int:
    """Show an owner's share of each of its machines, at every site that is paid by invoice.

    It fetches only those machines' files. The exit status is that of the audits.
    """
    contracts, rows = Contracts.open(options["deployment"], options["rpc"]), list[Row]()
    outcomes, periods = [Outcome.VALID], list[StatedPeriod]()
    with recording(evidence, options) as (options, save):
        for site, held in sites_of(contracts, address, since, until):
            names, *span = extent(held)
            with open_audit(site, **options) as auditor:
                auditor.narrow(names)
                audit = run_audit(auditor, span[0], span[1])
                _say_what_is_left_out(audit)
                outcomes.append(audit.outcome)
                rows += owner_statement(auditor.books(audit.state), auditor.source, address, *span)
                periods += [_stated(audit, *each) for each in held.items() if evidence]
        outcome = min(outcomes, key=[Outcome.INVALID, Outcome.UNKNOWN, Outcome.VALID].index)
        if periods:
            save(outcome, STATEMENT_FILE, lambda: encode(Statement(address, tuple(periods)), indent=2))
    if outcome in _CAVEATS:
        click.echo(_CAVEATS[outcome], err=True)
    if not rows:
        click.echo(
            "This address owns no invoiced machine in that range. For a site that is paid by the day, use "
            "`sledger statement machines`.",
            err=True,
        )
    totals = {
        name: dollars(int(sum(row[name] for row in rows) * 10**6))
        for name in OWNER_COLUMNS
        if name.endswith("Usd")
    }
    heading = {"owner": address, "audit": outcome.value, "wholeSite": bool(options["index"])}
    _print(heading, "machines", OWNER_COLUMNS, rows, totals, "json" if as_json else form)
    return EXIT[outcome]


def _print(heading: Row, name: str, columns: Sequence[str], rows: list[Row], total: Row, form: str) -> None:
    if form == "json":
        print_json(heading | {name: rows} | ({"total": total} if total else {}))
    elif form == "csv":
        click.echo(to_csv(columns, rows), nl=False)
    else:
        print_fields(heading, as_json=False)
        click.echo()
        print_table(
            [*rows, dict.fromkeys(columns, "") | {columns[0]: "Total"} | total] if rows and total else rows
        )


@contextmanager
def _audited(
    site: str, only: Sequence[str] = (), /, *, since: int, until: int, **options: Any
) -> Iterator[tuple[SiteAudit, dict[str, Any]]]:
    """With the heading of a statement."""
    with open_audit(site, **options) as auditor:
        if only:
            auditor.narrow(only)
        audit = run_audit(auditor, since, until)
        _say_what_is_left_out(audit)
        if audit.outcome in _CAVEATS:
            click.echo(_CAVEATS[audit.outcome], err=True)
        if audit.is_unfinished:
            click.echo(f"The hours from {format_time(audit.until)} on are not posted yet.", err=True)
        span = {"from": format_time(audit.since), "until": format_time(audit.until)}
        yield audit, {"site": site, **span, "audit": audit.outcome.value, "wholeSite": auditor.only is None}


def _say_what_is_left_out(audit: SiteAudit) -> None:
    if audit.auditor.only is not None:
        click.echo(NOT_CHECKED, err=True)
        for latest, *_ in audit.groups():
            if latest.cause == PARTIAL or (
                latest.level in (Level.FAILED, Level.UNKNOWN) and latest.cause != LOGS
            ):
                warn(str(latest))


def _stated(audit: SiteAudit, span: tuple[int, int], shares: Mapping[str, int | None]) -> StatedPeriod:
    with audit.auditor.index.reading() as db:
        return stated_period(db, audit.auditor.contracts.domain, audit.state, span, shares)
