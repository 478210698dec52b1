"""`sledger statement`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from sqlalchemy import Connection

from sledger.audit import schema
from sledger.audit.findings import read_tally
from sledger.audit.index import read_machines
from sledger.audit.statements import (
    MACHINE_COLUMNS,
    TENANT_COLUMNS,
    Period,
    machine_statement,
    tenant_statement,
    unattributed,
)
from sledger.cli.auditing import audit_options, open_audit, require_hours, run_audit
from sledger.cli.options import DOLLARS, ID, PATH, F, example, group_with_example, range_options, stack
from sledger.cli.output import EXIT, print_fields, print_json, print_table
from sledger.custodian.agreements import agreement_ref
from sledger.errors import InputError
from sledger.protocol.fields import to_hex
from sledger.protocol.units import YEAR_10000, dollars, format_time, money
from sledger.system.secrets import read_secret
from sledger.system.tables import to_csv

_CAVEATS = {
    "invalid": "The audit FAILED, and only records that verify are counted. `sledger audit` says why.",
    "could not check": "Some hours could not be checked, and are not counted. `sledger audit` names them.",
}


def _options(command: F) -> F:
    formats = click.Choice(["table", "csv", "json"], case_sensitive=False)
    return stack(
        audit_options,
        click.option(
            "--format",
            "form",
            type=formats,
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
@range_options
@_options
def machines(site: str, ids: tuple[str, ...], form: str, as_json: bool, **options: Any) -> int:
    """What each machine earned, and its part of what was received. For owners.

    The exit status is that of the audit.
    """
    with _audited(site, **options) as (db, period, heading):
        listed = [
            each
            for each in read_machines(db, schema.machines.c.site == site)
            if not ids or each.machine_id in ids
        ]
        if strangers := set(ids) - {each.machine_id for each in listed}:
            raise InputError(
                f"{site} has no machine {min(strangers)}. `sledger machine list {site}` shows its ids."
            )
        rows, total = machine_statement(db, period, listed)
    rest = {} if ids or not period.days else {"unattributedUsd": unattributed(period, total)}

    if as_json or form == "json":
        print_json(heading | {"machines": rows, "total": total} | rest)
    elif form == "csv":
        click.echo(to_csv([name for names in MACHINE_COLUMNS.values() for name in names], rows), nl=False)
    else:
        print_fields(heading | rest, as_json=False)
        titles = {"rent": "Rent", "apart": "Shown apart. Only notFinalUsd is part of the rent above"}
        for section, title in (
            titles | ({"receipts": "Its part of the receipts"} if period.days else {})
        ).items():
            click.secho(f"\n{title}", bold=True)
            columns = ("machineId", *MACHINE_COLUMNS[section])
            print_table(
                [{name: row[name] for name in columns} for row in (*rows, {"machineId": "Total", **total})]
            )
    return EXIT[heading["audit"]]


@statement.command(
    epilog=example(
        "sledger statement tenant IAD-4 lease.pdf --salt-file salt.txt --month 2026-09 --invoice 4,924.80"
        " --bundles http://127.0.0.1:8080"
    )
)
@click.argument("site", type=ID)
@click.argument("document", type=PATH)
@click.option("--salt-file", type=PATH, required=True, help="Holds the salt that the custodian gave you.")
@click.option("--invoice", type=DOLLARS, help="Compare with this total, in dollars and before tax.")
@range_options
@_options
def tenant(
    site: str, document: Path, salt_file: Path, invoice: int | None, form: str, as_json: bool, **options: Any
) -> int:
    """What you owe under the rental contract DOCUMENT. For tenants.

    Exits with 1 if the audit fails or the invoice is above the records, and 2 if that could not be checked.
    """
    ref = agreement_ref(document, read_secret(salt_file))
    with _audited(site, **options) as (db, period, heading):
        found = tenant_statement(db, period, ref)
    names = {
        "final": "finalUsd",
        "not final": "notFinalUsd",
        "supplement": "supplementUsd",
        "void": "voidUsd",
    }
    totals: dict[str, object] = {names[part]: dollars(amount) for part, amount in found.owed.items()}
    totals["owedUsd"] = dollars(found.total)
    excess = None if invoice is None else found.excess(invoice)
    if invoice is not None and excess is not None:
        totals |= {"invoiceUsd": dollars(invoice), "invoiceAboveRecordsUsd": dollars(excess)}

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
            "No record bills this contract. The document must be the custodian's, byte for byte.", err=True
        )
    if excess is not None:
        difference = (
            f"is {money(abs(excess))} {'above' if excess > 0 else 'below'}" if excess else "agrees with"
        )
        click.echo(f"The invoice {difference} the records that verify.", err=True)
    if heading["audit"] == "valid" and (excess or 0) > 0:
        # The rest may be in the hours that are still to be posted.
        return 2 if period.until < options["until"] < YEAR_10000 else 1
    return EXIT[heading["audit"]]


@contextmanager
def _audited(
    site: str, since: int, until: int, **options: Any
) -> Iterator[tuple[Connection, Period, dict[str, Any]]]:
    with open_audit(site, **options) as auditor:
        state = run_audit(auditor, since, until)
        first, end = require_hours(state, since, until)
        with auditor.index.reading() as db:
            outcome = read_tally(db, site, since, until).outcome
            if outcome in _CAVEATS:
                click.echo(_CAVEATS[outcome], err=True)
            if end < until < YEAR_10000:
                click.echo(f"The hours from {format_time(end)} on are not posted yet.", err=True)
            heading = {
                "site": site,
                "from": format_time(first),
                "until": format_time(end),
                "audit": outcome.value,
            }
            yield db, Period(db, state, since, until), heading
