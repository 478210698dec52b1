"""`sledger books`."""

from collections.abc import Sequence
from pathlib import Path

import click

from sledger.audit.auditor import LOG_CALLS
from sledger.audit.site import open_index
from sledger.billing.accounting import COLUMNS, Accounts, as_beancount, journal_rows
from sledger.billing.agreements import DUE_DAYS, read_agreements
from sledger.chain.contracts import Contracts
from sledger.cli.audit import index_options, log_calls_option
from sledger.cli.chain import site_argument
from sledger.cli.options import PATH, chain_options, example, json_option, one_of, range_options
from sledger.cli.output import print_list, warn
from sledger.system.tables import to_csv


@click.command(
    epilog=example(
        "sledger books receivables IAD-4 --contracts contracts.toml --format csv",
        "sledger books journal IAD-4 --month 2026-09 --format beancount",
    )
)
@click.argument("report", type=one_of(*COLUMNS))
@site_argument
@range_options
@click.option("--contracts", "agreements", type=PATH, help="The file of agreements, for names and due dates.")
@click.option(
    "--format",
    "form",
    type=one_of("table", "csv", "json", "beancount"),
    default="table",
    show_default=True,
    help="The format of the output. Only the journal has beancount.",
)
@chain_options
@index_options
@log_calls_option(LOG_CALLS)
@json_option
def books(
    report: str,
    site: str,
    since: int,
    until: int,
    agreements: Path | None,
    form: str,
    deployment: Path,
    rpc: Sequence[str],
    index: str | None,
    index_key: Path | None,
    log_calls: int,
    as_json: bool,
) -> None:
    """Export receivables, payments, payouts or the journal.

    A range selects receivables by the period that they bill. It selects everything else by the time of its
    transaction.
    """
    if form == "beancount" and report != "journal":
        raise click.UsageError("Only the journal has the format beancount. Choose table, csv or json.")
    if report == "receivables" and not agreements:
        warn(f"Without --contracts, each invoice is taken to be due {DUE_DAYS} days after its issue.")
    entered = read_agreements(agreements).contract if agreements else ()
    contracts = Contracts.open(deployment, rpc)
    with open_index(contracts, index, index_key) as opened:
        accounts = Accounts(contracts, site, *opened, log_calls, entered)
    found = list(getattr(accounts, report)(since, until))
    if form == "beancount" and not as_json:
        click.echo(as_beancount(found), nl=False)
        return
    rows = journal_rows(found) if report == "journal" else found
    if form == "csv" and not as_json:
        click.echo(to_csv(COLUMNS[report], rows), nl=False)
    else:
        print_list(report, rows, as_json or form == "json")
