"""`sledger allocations adjust`."""

import re
from decimal import Decimal
from typing import Any

import click

from sledger.allocations import Allocations
from sledger.cli.allocations.shared import period_option, tenant_option, with_ledger
from sledger.cli.options import F, example, group_with_example, json_option, stack
from sledger.cli.output import print_list


def _signed(command: F) -> F:
    return stack(
        click.argument("period"),
        click.option("--author", required=True, help="Who decides this."),
        click.option("--reason", required=True, help="Why. The tenant can read it."),
        json_option,
    )(command)


_resource = click.option("--resource", "resource_id", help="Only this resource, by its id.")


@group_with_example("sledger allocations adjust list --db ledger.db")
def adjust() -> None:
    """Correct a closed period, apart from its rows."""


@adjust.command("list", epilog=example("sledger allocations adjust list --period 2026-09 --db ledger.db"))
@period_option
@tenant_option
@json_option
@with_ledger()
def list_adjustments(ledger: Allocations, period: str | None, tenant: str | None, as_json: bool) -> None:
    """Show what has been decided, and what late events propose."""
    found = [*ledger.adjustments(period, tenant), *ledger.proposals(period, tenant)]
    print_list("adjustments", [each._asdict() for each in found], as_json)


@adjust.command(
    epilog=example(
        "sledger allocations adjust accept 2026-09 --author finance --reason 'Late delete' --db ledger.db"
    )
)
@_signed
@tenant_option
@_resource
@with_ledger()
def accept(ledger: Allocations, as_json: bool, **options: Any) -> None:
    """Turn a period's proposals into adjustments."""
    print_list("adjustments", [each._asdict() for each in ledger.decide(accept=True, **options)], as_json)


@adjust.command(
    epilog=example(
        "sledger allocations adjust decline 2026-09 --author finance --reason Waived --db ledger.db"
    )
)
@_signed
@tenant_option
@_resource
@with_ledger()
def decline(ledger: Allocations, as_json: bool, **options: Any) -> None:
    """Set a period's proposals aside, on the record."""
    print_list("adjustments", [each._asdict() for each in ledger.decide(accept=False, **options)], as_json)


@adjust.command(
    epilog=example(
        "sledger allocations adjust add 2026-09 --tenant research --meter gpu --quantity -2.5"
        " --author finance --reason Outage --db ledger.db"
    )
)
@_signed
@click.option("--tenant", required=True)
@click.option("--resource", "resource_id", default="", help="The resource that it concerns, if one does.")
@click.option(
    "--meter",
    type=click.Choice(["gpu", "vcpu", "memory", "storage", "public_ip"], case_sensitive=False),
    required=True,
)
@click.option("--profile", default="", help="For gpu. By default whole.")
@click.option("--quantity", required=True, help="In the meter's unit, and below zero for a credit.")
@with_ledger()
def add(ledger: Allocations, quantity: str, as_json: bool, **options: Any) -> None:
    """Make an adjustment that no event proposes."""
    if not re.fullmatch(r"[+-]?[0-9]{1,18}(\.[0-9]{1,6})?", quantity):
        raise click.BadParameter(
            "write it with a point and at most six decimals, like -2.5", param_hint="--quantity"
        )
    print_list("adjustments", [ledger.adjust(quantity=Decimal(quantity), **options)._asdict()], as_json)


COMMANDS = (adjust,)
