"""`sledger allocations reconcile`."""

from fractions import Fraction
from typing import Any

import click

from sledger.allocations import Allocations, Query, reconciling
from sledger.allocations.facts import SECOND, format_time, hour_after, rounded
from sledger.cli.allocations import pairs, period_option, with_database
from sledger.cli.audit import audit_options, open_audit, run_audit
from sledger.cli.options import ID, example, json_option
from sledger.cli.output import EXIT, print_json, print_table, warn
from sledger.protocol.units import YEAR_10000

_FIGURES = ("allocated", "sampling", "missed", "unverified", "unexplained", "signed")


@click.command(
    epilog=example(
        "sledger allocations reconcile IAD-4 --period 2026-09 --bundles bundles --db allocations.db"
    )
)
@click.argument("site", type=ID)
@period_option
@click.option("--from", "since", help="The first hour to include.")
@click.option("--until", help="The first hour to leave out.")
@click.option(
    "--machine",
    "names",
    multiple=True,
    metavar="NAME=ID",
    help="Treat the machine NAME in the allocations as the machine ID in the Registry. Repeatable.",
)
@click.option(
    "--tolerance",
    type=click.IntRange(0),
    default=0,
    metavar="MINUTES",
    help="How many unexplained GPU-minutes each machine may have.",
)
@audit_options(log_calls=0)
@json_option
@with_database()
def reconcile(
    allocations: Allocations,
    site: str,
    period: str | None,
    since: str | None,
    until: str | None,
    names: tuple[str, ...],
    tolerance: int,
    as_json: bool,
    **options: Any,
) -> int:
    """Audit a site, and compare the GPU-hours that were allocated with those that its records bill.

    Exits with 1 if something is unexplained or the audit fails, and with 2 if something could not be checked.
    """
    with allocations.database.snapshot() as db:
        asked = Query(period=period, since=since, until=until).resolve(db)
    # An hour that a period's end cuts in two goes with the period that it starts in.
    first, end = (min(max(hour_after(time) // SECOND, 0), YEAR_10000) for time in (asked.since, asked.until))
    with open_audit(site, **options) as auditor:
        audited = run_audit(auditor, first, end)
        first, end, audit = audited.since, audited.until, audited.outcome
        with allocations.database.snapshot() as db, auditor.index.reading() as index:
            found = reconciling.reconcile(
                db, index, site, first * SECOND, end * SECOND, pairs("--machine", names)
            )

    rows = [
        {"machine": name, **{figure: rounded(getattr(each, figure)) for figure in _FIGURES}}
        | {"unexplained_hours": list(map(format_time, each.hours))}
        for name, each in found.machines.items()
    ]
    elsewhere = {name: rounded(hours) for name, hours in found.elsewhere.items()}
    span = {"from": format_time(first * SECOND), "until": format_time(end * SECOND)}
    if as_json:
        print_json({"site": site, **span, "audit": audit, "machines": rows, "elsewhere": elsewhere})
    else:
        click.secho(
            f"{site}, {span['from']} to {span['until']}, in GPU-hours. The audit's outcome: {audit}.",
            bold=True,
        )
        print_table(
            [
                row | {"unexplained_hours": len(each.hours)}
                for row, each in zip(rows, found.machines.values(), strict=True)
            ]
        )
        if elsewhere:
            places = ", ".join(name or "(none)" for name in list(elsewhere)[:10])
            warn(
                f"{rounded(sum(found.elsewhere.values(), Fraction()))} GPU-hours are "
                f"on no machine of {site}: {places}. "
                "If a machine has another id there, give --machine NAME=ID."
            )
    balances = found.machines.values()
    if audit == "invalid" or any(each.gross * 60 > tolerance for each in balances):
        return 1
    return 2 if any(each.unverified for each in balances) else EXIT[audit]
