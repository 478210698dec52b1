"""`sledger allocations adjust`."""

from typing import Any

import click

from sledger.allocations import Allocations
from sledger.cli.allocations import period_option, resource_option, tenant_option, with_database
from sledger.cli.options import F, example, group_with_example, json_option, one_of, stack
from sledger.cli.output import print_list


def _signed(command: F) -> F:
    return stack(
        click.argument("period"),
        click.option("--author", required=True, help="Who makes this decision."),
        click.option("--reason", required=True, help="The reason for this decision. The tenant can read it."),
        json_option,
    )(command)


@group_with_example("sledger allocations adjust list --db allocations.db")
def adjust() -> None:
    """Correct a closed period without changing its rows."""


@adjust.command(
    "list", epilog=example("sledger allocations adjust list --period 2026-09 --db allocations.db")
)
@period_option
@tenant_option
@json_option
@with_database()
def list_adjustments(allocations: Allocations, period: str | None, tenant: str | None, as_json: bool) -> None:
    """List the adjustments, and the proposals that wait for a decision."""
    found = [*allocations.adjustments(period, tenant), *allocations.proposals(period, tenant)]
    print_list("adjustments", [each._asdict() for each in found], as_json)


@adjust.command(
    epilog=example(
        "sledger allocations adjust accept 2026-09 --author finance --reason Overrun --db allocations.db"
    )
)
@_signed
@tenant_option
@resource_option
@with_database()
def accept(allocations: Allocations, as_json: bool, **options: Any) -> None:
    """Accept the adjustments that are proposed for a closed period."""
    print_list(
        "adjustments", [each._asdict() for each in allocations.decide(accept=True, **options)], as_json
    )


@adjust.command(
    epilog=example(
        "sledger allocations adjust decline 2026-09 --author finance --reason Waived --db allocations.db"
    )
)
@_signed
@tenant_option
@resource_option
@with_database()
def decline(allocations: Allocations, as_json: bool, **options: Any) -> None:
    """Decline the adjustments that are proposed for a closed period, and record why."""
    print_list(
        "adjustments", [each._asdict() for each in allocations.decide(accept=False, **options)], as_json
    )


@adjust.command(
    epilog=example(
        "sledger allocations adjust add 2026-09 --tenant research --meter gpu --quantity -2.5"
        " --author finance --reason Outage --db allocations.db"
    )
)
@_signed
@click.option("--tenant", required=True, help="The tenant's id.")
@click.option("--resource", "resource_id", default="", help="The resource that it concerns, if one does.")
@click.option(
    "--meter",
    type=one_of("gpu", "vcpu", "memory", "storage", "public_ip", "network"),
    required=True,
    help="The kind of quantity to adjust.",
)
@click.option("--profile", default="", help="The GPU profile, like 1g.10gb. By default, whole.")
@click.option(
    "--quantity", required=True, help="How much to add, such as GPU-hours. Below zero, it is a credit."
)
@with_database()
def add(allocations: Allocations, as_json: bool, **options: Any) -> None:
    """Adjust a closed period by hand, such as to credit an outage."""
    print_list("adjustments", [allocations.adjust(**options)._asdict()], as_json)
