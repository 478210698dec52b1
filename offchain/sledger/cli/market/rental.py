"""`sledger rental`."""

from typing import Any

import click

from sledger.chain.contracts import Contracts
from sledger.cli.chain import reads
from sledger.cli.market.shared import (
    Result,
    acts_as,
    beside_the_index,
    gpu_options,
    id_argument,
    index_option,
    list_options,
    print_newest,
    whole_hours,
)
from sledger.cli.options import DOLLARS, DURATION, ID, example, group_with_example
from sledger.cli.output import print_fields, print_json, print_table
from sledger.market import Renter
from sledger.protocol.units import hour_name

_machine = click.argument("machine", type=ID)
_term = click.option("--term", type=DURATION, required=True, help="Whole hours, like 12h, 3d or 2w.")
_LISTED = (
    "id",
    "machineId",
    "gpus",
    "start",
    "hours",
    "settled",
    "missed",
    "closure",
    "paidUsd",
    "refundedUsd",
    "heldUsd",
)


@group_with_example("sledger rental quote CR-IAD4-07-04 --gpus 8 --term 3d")
def rental() -> None:
    """Rent GPUs for a term, and pay hour by hour."""


@rental.command(epilog=example("sledger rental quote CR-IAD4-07-04 --gpus 8 --term 3d --index index.db"))
@_machine
@gpu_options
@_term
@index_option
@reads
def quote(
    contracts: Contracts,
    machine: str,
    gpus: int | tuple[int, ...],
    term: int,
    index: str | None,
    as_json: bool,
) -> None:
    """Show what a term from the next whole hour would cost, and which GPUs are free."""
    number = gpus if isinstance(gpus, int) else len(gpus)
    if number > (listed := contracts.registry.machine(machine).gpus):
        raise click.UsageError(f"{machine} has only {listed} GPUs.")
    price = contracts.market.quote_rental(machine, number, whole_hours(term))
    print_fields({"gpus": number, **price.fields(), **beside_the_index(contracts, machine, index)}, as_json)


@rental.command(
    epilog=example(
        "sledger rental book CR-IAD4-07-04 --gpus 8 --term 3d --max-total 520 --keystore renter.json"
    )
)
@_machine
@gpu_options
@_term
@click.option("--max-total", type=DOLLARS, required=True, help="Fail if the whole term costs more dollars.")
@acts_as("Renter")
def book(renter: Renter, machine: str, gpus: int | tuple[int, ...], term: int, max_total: int) -> Result:
    """Lock the whole term's price from your balance in the vault. It cannot be cancelled."""
    renter.book(machine, gpus, whole_hours(term), max_total)
    return lambda receipt: renter.market.rental(renter.market.booked_in(receipt)).fields()


@rental.command(epilog=example("sledger rental show 8"))
@id_argument
@reads
def show(contracts: Contracts, booking_id: int, as_json: bool) -> None:
    """Show a rental, with each epoch's verdict."""
    found = contracts.market.rental(booking_id)
    verdicts = contracts.market.verdicts(found)
    if as_json:
        print_json(found.fields() | {"verdicts": verdicts})
        return
    print_fields(found.fields(), as_json=False)
    click.echo()
    print_table(
        [
            {"from": hour_name(start), "hours": hours, "verdict": verdict}
            for start, hours, verdict in found.runs(verdicts)
        ]
    )


@rental.command("list", epilog=example("sledger rental list --renter 0xRENTER"))
@list_options
@reads
def list_rentals(contracts: Contracts, **options: Any) -> None:
    """Show the newest rentals."""
    print_newest(contracts, "rentals", _LISTED, **options)
