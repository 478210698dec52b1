"""`sledger lease`."""

import time
from pathlib import Path
from typing import Any

import click

from sledger.chain.contracts import Contracts
from sledger.cli.chain import reads
from sledger.cli.keystores import unlock
from sledger.cli.market.shared import (
    Result,
    acts_as,
    beside_the_index,
    gpu_options,
    id_argument,
    index_option,
    list_options,
    print_newest,
)
from sledger.cli.options import (
    ADDRESS,
    DURATION,
    ID,
    PATH,
    RATE,
    example,
    group_with_example,
    password_option,
)
from sledger.cli.output import print_fields
from sledger.errors import InputError
from sledger.market import Provider, Renter
from sledger.market.renter import require_genuine
from sledger.protocol.codec import encode
from sledger.protocol.quotes import Quote
from sledger.protocol.units import format_time, micro_dollars
from sledger.system.files import read_json, write_atomically

_quote_file = click.argument("quote_file", metavar="QUOTE", type=PATH)
_WAIT_SECONDS = 2
_LISTED = (
    "id",
    "machineId",
    "gpus",
    "state",
    "start",
    "end",
    "confirmedSeconds",
    "chargedUsd",
    "refundedUsd",
    "heldUsd",
)


@group_with_example("sledger lease open quote.json --keystore renter.json")
def lease() -> None:
    """Lease GPUs by the second."""


@lease.command(
    epilog=example(
        "sledger lease quote CR-IAD4-07-04 --renter 0xRENTER --image pytorch:2.5 --for 20m"
        " --out quote.json --keystore agent.json"
    )
)
@click.argument("machine", type=ID)
@click.option("--renter", type=ADDRESS, required=True, help="Who may open it.")
@gpu_options
@click.option("--image", required=True, help="What will run. Only its hash goes on the chain.")
@click.option("--for", "seconds", type=DURATION, required=True, help="The longest that it runs, like 20m.")
@click.option("--rate", type=RATE, help="Dollars per GPU-hour. By default the offer's.")
@click.option("--out", type=PATH, required=True, help="The file to hand to the renter.")
@click.option("--keystore", type=PATH, required=True, help="The provider's or its agent's.")
@password_option
@index_option
@reads
def quote(
    contracts: Contracts,
    machine: str,
    renter: str,
    gpus: int | tuple[int, ...],
    image: str,
    seconds: int,
    rate: int | None,
    out: Path,
    keystore: Path,
    password_file: Path | None,
    index: str | None,
    as_json: bool,
) -> None:
    """Sign a quote, as the provider. It sends nothing and reserves nothing."""
    provider = Provider(contracts, unlock(keystore, password_file))
    signed = provider.quote_lease(renter, machine, gpus, image, seconds, rate)
    shown = _quote_fields(contracts, signed, index)
    write_atomically(out, encode(signed, indent=2), replace=_holds_a_quote(out))
    print_fields(shown, as_json)


@lease.command(epilog=example("sledger lease inspect quote.json --index index.db"))
@_quote_file
@index_option
@reads
def inspect(contracts: Contracts, quote_file: Path, index: str | None, as_json: bool) -> None:
    """Check that the provider signed a quote, and show it."""
    print_fields(_quote_fields(contracts, _read_quote(contracts, quote_file), index), as_json)


@lease.command("open", epilog=example("sledger lease open quote.json --keystore renter.json"))
@_quote_file
@acts_as("Renter")
def open_lease(renter: Renter, quote_file: Path) -> Result:
    """Take a quote, and escrow its greatest cost from your balance in the vault."""
    renter.open_lease(_read_quote(renter.contracts, quote_file))
    return lambda receipt: renter.market.lease(renter.market.booked_in(receipt)).fields()


@lease.command(epilog=example("sledger lease ready 7 --keystore agent.json"))
@id_argument
@acts_as("Provider")
def ready(provider: Provider, booking_id: int) -> Result:
    """Say that you have checked the GPUs, the price and the renter's access. This starts the billing."""
    provider.report_ready(booking_id)
    return lambda _: provider.market.lease(booking_id).fields()


@lease.command(epilog=example("sledger lease end 7 --keystore renter.json"))
@id_argument
@acts_as("Renter")
def end(party: Renter, booking_id: int) -> Result:
    """Stop the billing and free the GPUs. Either side may."""
    party.end_lease(booking_id)
    return lambda _: party.market.lease(booking_id).fields()


@lease.command(epilog=example("sledger lease expire 7 --keystore anyone.json"))
@id_argument
@acts_as("Renter")
def expire(party: Renter, booking_id: int) -> Result:
    """Refund a lease that was not ready in time. Anyone may."""
    party.expire_lease(booking_id)
    return lambda _: party.market.lease(booking_id).fields()


@lease.command(epilog=example("sledger lease show 7"))
@id_argument
@click.option("--wait", is_flag=True, help="Wait until it is finished, and so show its receipt.")
@reads
def show(contracts: Contracts, booking_id: int, wait: bool, as_json: bool) -> None:
    """Show a lease, and where its escrow has gone."""
    while wait and contracts.market.lease(booking_id).booking.is_open:
        time.sleep(_WAIT_SECONDS)
    print_fields(contracts.market.lease(booking_id).fields(), as_json)


@lease.command("list", epilog=example("sledger lease list --site IAD-4"))
@list_options
@reads
def list_leases(contracts: Contracts, **options: Any) -> None:
    """Show the newest leases."""
    print_newest(contracts, "leases", _LISTED, **options)


def _read_quote(contracts: Contracts, path: Path) -> Quote:
    found = read_json(Quote, path)
    try:
        require_genuine(contracts, found)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return found


def _holds_a_quote(path: Path) -> bool:
    """No other file is ever written over."""
    try:
        return bool(read_json(Quote, path))
    except InputError:
        return False


def _quote_fields(contracts: Contracts, signed: Quote, index: str | None) -> dict[str, object]:
    market = contracts.market
    expires = signed.issued_at + market.terms.quote_life
    used = contracts.node.call(market.leases.functions.leaseOf(signed.digest()))
    return {
        "renter": signed.renter,
        "machineId": signed.machine_id,
        "positions": signed.gpus,
        "image": signed.image,
        "seconds": signed.seconds,
        "rateUsd": micro_dollars(signed.rate_usdc_per_gpu_hour),
        **beside_the_index(contracts, signed.machine_id, index),
        "escrowUsd": micro_dollars(signed.escrow),
        "maxCostUsd": micro_dollars(signed.max_cost_usdc),
        "expiresAt": format_time(expires),
        "state": "used" if used else "expired" if contracts.node.time() >= expires else "current",
    }
