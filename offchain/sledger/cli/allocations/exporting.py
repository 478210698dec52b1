"""Rows, totals, and what is behind them."""

import sys
from dataclasses import replace

import click

from sledger.allocations import Allocations, Query
from sledger.cli.allocations.shared import query_options, warn, with_ledger
from sledger.cli.options import example, json_option
from sledger.cli.output import print_json, print_table


@click.command(
    epilog=example(
        "sledger allocations export --period 2026-09 --tenant research --db ledger.db",
        "sledger allocations export --format json --group-by tenant,meter,profile --db ledger.db",
    )
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "json", "ndjson"], case_sensitive=False),
    default="csv",
    show_default=True,
)
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
@click.option(
    "--group-by",
    metavar="COLUMNS",
    help="Give totals by these. Meter, profile, unit and basis are always kept apart.",
)
@click.option(
    "--adjustments", is_flag=True, help="Give the adjustments to closed periods instead of the rows."
)
@with_ledger()
@query_options
def export(
    ledger: Allocations, query: Query, form: str, as_json: bool, group_by: str | None, adjustments: bool
) -> None:
    """Write the hourly rows, or their totals, to standard output."""
    form = "json" if as_json else form
    if not adjustments:
        _warn_if_unfinished(ledger, query)
        chunks = ledger.export(form, query, None if group_by is None else group_by.split(","))
    elif group_by is None and replace(query, period=None, tenant=None) == type(query)():
        chunks = ledger.export_adjustments(form, query.period, query.tenant)
    else:
        raise click.UsageError("With --adjustments, give only --period and --tenant.")
    sys.stdout.buffer.writelines(chunks)
    sys.stdout.buffer.flush()


@click.command(
    epilog=example(
        "sledger allocations explain --resource vm-7 --hour 2026-09-27T14:00Z --meter gpu --db ledger.db"
    )
)
@json_option
@with_ledger()
@query_options
def explain(ledger: Allocations, query: Query, as_json: bool) -> None:
    """Show the sum, and the events, behind the rows that an export with these options gives."""
    _warn_if_unfinished(ledger, query)
    found = ledger.explain(query)
    if as_json:
        print_json(found._asdict())
        return
    for event in found.events:
        event["says"] = " ".join(f"{key}={_spelled(value)}" for key, value in event["says"].items())
    for title, rows in found._asdict().items():
        click.secho(title.capitalize(), bold=True)
        print_table(rows)
        click.echo()


def _spelled(value: object) -> str:
    if isinstance(value, dict):
        return (
            "+".join(f"{amount}({profile})" if profile else amount for profile, amount in value.items())
            or "0"
        )
    return str(value)


def _warn_if_unfinished(ledger: Allocations, query: Query) -> None:
    if since := ledger.unfinished_from(query):
        warn(f"Hours from {since} are unfinished, so rows may be missing or old. See `allocations run`.")


COMMANDS = (export, explain)
