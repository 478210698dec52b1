"""What the market's commands share."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import islice
from typing import Any, Literal

import click
from web3.types import TxReceipt

from sledger import market
from sledger.audit.prices import prices_in
from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.cli.chain import Plan, sends_with_key
from sledger.cli.options import ADDRESS, ID, POSITIONS, F, from_environment, stack
from sledger.cli.output import print_list
from sledger.protocol.signing import Key
from sledger.protocol.units import HOUR, MAX_GPUS

# Reads what stands on the chain after a command's last transaction.
Result = Callable[[TxReceipt], Mapping[str, object]]

site_argument = click.argument("site", type=ID)
id_argument = click.argument("booking_id", metavar="ID", type=click.IntRange(1, 2**64 - 1))


def acts_as(role: Literal["Renter", "Provider"]) -> Callable[[Callable[..., Result]], Callable[..., None]]:
    """Make a command of a function that takes that client, and calls its steps."""

    def decorate(act: Callable[..., Result]) -> Callable[..., None]:
        @wraps(act)
        def make_plan(contracts: Contracts, sender: Key | str, **options: Any) -> Plan:
            actions: list[Action] = []
            party = getattr(market, role)(contracts, sender, plan=actions)
            return Plan(actions, party.address, act(party, **options))

        return sends_with_key(make_plan)

    return decorate


def gpu_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command `gpus`: a number, or positions."""

    @wraps(command)
    def with_gpus(
        *arguments: Any, gpus: int | None, positions: tuple[int, ...] | None, **options: Any
    ) -> Any:
        if gpus and positions:
            raise click.UsageError("Give either --gpus or --positions.")
        return command(*arguments, gpus=positions or gpus or 1, **options)

    return stack(
        click.option(
            "--gpus", type=click.IntRange(1, MAX_GPUS), help="How many of the free GPUs. By default one."
        ),
        click.option("--positions", type=POSITIONS, help="Or which ones, counted from zero, like 0,1."),
    )(with_gpus)


def list_options(command: F) -> F:
    return stack(
        click.option("--renter", type=ADDRESS, help="Only this account's."),
        click.option("--site", type=ID, help="Only this site's."),
        click.option("--most", type=click.IntRange(1), default=50, show_default=True),
    )(command)


def print_newest(
    contracts: Contracts,
    kind: Literal["leases", "rentals"],
    columns: Sequence[str],
    *,
    renter: str | None,
    site: str | None,
    most: int,
    as_json: bool,
) -> None:
    """A table has only these columns, and JSON has every field."""
    market, is_lease = contracts.market, kind == "leases"
    wanted = (
        each
        for each in market.newest_first()
        if each.is_lease == is_lease and renter in (None, each.renter) and site in (None, each.site)
    )
    read = market.lease if is_lease else market.rental
    rows = [read(each).fields() for each in islice(wanted, most)]
    print_list(kind, rows if as_json else [{name: row[name] for name in columns} for row in rows], as_json)


def index_option(command: F) -> F:
    return from_environment("--index", click.STRING, "An audit's index, from which to show the price index.")(
        command
    )


def beside_the_index(contracts: Contracts, machine_id: str, index: str | None) -> dict[str, object]:
    model = contracts.registry.machine(machine_id).model
    price = prices_in(index, contracts).get(model) if index else None
    return {
        "model": model,
        "indexUsd": price and price.fields()["rateUsd"],
        "indexSites": price and price.sites,
    }


def whole_hours(seconds: int) -> int:
    if seconds % HOUR or seconds // HOUR >= 2**16:
        raise click.UsageError("A term is from 1 to 65,535 whole hours, like 12h, 3d or 2w.")
    return seconds // HOUR
