"""`sledger allocations rates` and `report`."""

from pathlib import Path

import click

from sledger.allocations import Allocations, Query
from sledger.allocations.periods import find_period
from sledger.allocations.rates import Card
from sledger.allocations.report import reports
from sledger.cli.allocations import period_option, tenant_option, warn_of_caveats, with_database
from sledger.cli.options import PATH, example, group_with_example, json_option
from sledger.cli.output import print_list, warn
from sledger.system.files import write_atomically


@group_with_example("sledger allocations rates set rates.csv --db allocations.db")
def rates() -> None:
    """Set or show the rate card."""


@rates.command("set", epilog=example("sledger allocations rates set rates.csv --db allocations.db"))
@click.argument("file", type=PATH)
@json_option
@with_database(create=True)
def set_rates(allocations: Allocations, file: Path, as_json: bool) -> None:
    """Replace the whole rate card with a CSV file's rates. Closed periods keep their prices."""
    _print_card(allocations.set_rates(file), as_json)
    if names := allocations.unmatched_rates():
        warn(f"Nothing imported has the tenant or profile {', '.join(names[:30])}. Check the spelling.")


@rates.command(epilog=example("sledger allocations rates show --period 2026-09 --db allocations.db"))
@period_option
@json_option
@with_database()
def show(allocations: Allocations, period: str | None, as_json: bool) -> None:
    """Show the rate card. With --period, show the one that prices that period."""
    _print_card(allocations.rates(period), as_json)


def _print_card(card: Card, as_json: bool) -> None:
    rows = ({name: value or None for name, value in rate._asdict().items()} for rate in card.rates)
    print_list("rates", [row | {"currency": card.currency} for row in rows], as_json)


@click.command(epilog=example("sledger allocations report 2026-09 --out reports --db allocations.db"))
@click.argument("period")
@click.option("--out", type=PATH, required=True, help="The folder to write the reports in.")
@tenant_option
@click.option(
    "--label",
    "labels",
    multiple=True,
    default=["cost_centre", "project"],
    show_default=True,
    help="Break the total down by this label. Repeatable.",
)
@json_option
@with_database()
def report(
    allocations: Allocations,
    period: str,
    out: Path,
    tenant: str | None,
    labels: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write a web page for each tenant, with its quantities and costs in a period."""
    warn_of_caveats(allocations, Query(period=period, tenant=tenant), net=True)
    written = []
    with allocations.database.snapshot() as db:
        for each in reports(db, find_period(db, period), tenant, labels):
            write_atomically(out / each.file_name, each.page.encode(), mode=0o600)
            written.append(
                dict(
                    zip(
                        ("tenant", "total", "currency", "unpriced", "file"),
                        (*each[:4], str(out / each.file_name)),
                        strict=True,
                    )
                )
            )
    print_list("reports", written, as_json)
