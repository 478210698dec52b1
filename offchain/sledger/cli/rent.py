"""`sledger gpus`, `rent` and `extend`."""

import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache
from itertools import islice
from pathlib import Path

import click

from sledger.audit.statements import prices_in
from sledger.chain.fees import MAX_FEE_GWEI
from sledger.chain.market import Booking
from sledger.cli.access import booking_argument, invite, node_options, say
from sledger.cli.chain import open_wallet, reads
from sledger.cli.options import (
    DURATION,
    GIBIBYTES,
    PATH,
    RATE,
    chain_options,
    example,
    fee_option,
    from_environment,
    json_option,
    password_option,
    price_index_option,
    rpc_option,
    stack,
)
from sledger.cli.output import print_fields, print_list
from sledger.cli.workspace import job_options
from sledger.errors import InputError
from sledger.market import Contracts
from sledger.market.quotes import expiry
from sledger.protocol.quotes import Quote
from sledger.protocol.units import MAX_GPUS, count, format_time, micro_dollars, money
from sledger.renter.access import saved_nodes
from sledger.renter.client import NodeClient
from sledger.renter.finding import Nodes
from sledger.renter.jobs import Job
from sledger.renter.leasing import Leasing, OfferFailedError, cheapest_first, extend_lease, get_quote
from sledger.wire.node_api import MachineOffer, Offers, Quoted, QuoteRequest

_agreeing = stack(
    click.option("--max-rate", type=RATE, help="Refuse a quote above this many dollars per GPU-hour."),
    click.option("--yes", is_flag=True, help="Take the quote without being asked."),
)
_reaching = stack(
    node_options("By default, the nodes that the market's offers name."),
    click.option(
        "--allow-private", is_flag=True, help="Also use nodes that the market names at private addresses."
    ),
)
_paying = stack(
    click.option("--keystore", type=PATH, required=True, help="The wallet that pays."),
    password_option,
    fee_option(MAX_FEE_GWEI),
)


_MOST_TRIES = 5
_OF_THE_PROVIDER = ("dayDiscountPercent", "weekDiscountPercent", "settledHours", "missedHours", "nodeUrl")


@click.command(epilog=example("sledger gpus"))
@_reaching
@from_environment("--deployment", PATH, "The deployment file, unless you give --node.")
@rpc_option("The chain's RPC endpoint, unless you give --node.")
@json_option
def gpus(
    node: str | None,
    ca_file: Path | None,
    allow_private: bool,
    deployment: Path | None,
    rpc: Sequence[str],
    as_json: bool,
) -> None:
    """Show the GPUs that can be booked now, cheapest first.

    The discounts apply to rentals of at least a day and at least a week. settledHours and missedHours count
    the rental hours that the provider has served and failed to serve. With --node, this shows only what that
    node reports.
    """
    if node:
        rows = [*map(_fields, NodeClient(node, ca_file).ask(Offers, "GET", "/v1/offers").offers)]
    elif deployment and rpc:
        nodes = Nodes(Contracts.open(deployment, rpc), ca_file, allow_private)
        terms = cache(nodes.contracts.market.offer_fields)
        rows = [
            _fields(each.machine) | {name: terms(each.offer)[name] for name in _OF_THE_PROVIDER}
            for each in nodes.find(say)
        ]
    else:
        raise click.UsageError("Give --deployment and --rpc for the whole market, or one provider's --node.")
    print_list("offers", rows, as_json)


def _fields(offer: MachineOffer) -> dict[str, object]:
    return {
        "machineId": offer.machine_id,
        "model": offer.model,
        "gpuMemoryGib": offer.gpu_memory_gib,
        "freeGpus": offer.free_gpus,
        "rateUsd": micro_dollars(offer.rate_usdc_per_gpu_hour),
        "indexUsd": offer.index_usdc_per_gpu_hour and micro_dollars(offer.index_usdc_per_gpu_hour),
        "internet": offer.internet,
        "simulated": offer.simulated,
        "images": offer.images,
    }


@click.command(
    epilog=example("sledger rent --memory 48GB --image pytorch:2.5 --for 20m --keystore renter.json")
)
@_reaching
@click.option(
    "--memory", type=GIBIBYTES, default="0", help="The least memory that each GPU must have, like 48GB."
)
@click.option("--gpus", type=click.IntRange(1, MAX_GPUS), default=1, show_default=True, help="How many GPUs.")
@click.option("--image", required=True, help="The image to run. `sledger gpus` lists them.")
@click.option("--for", "seconds", type=DURATION, required=True, help="The lease's time limit, like 20m.")
@_agreeing
@click.option("--keep", is_flag=True, help="Leave the lease running when the shell exits.")
@click.option("--no-shell", is_flag=True, help="Print the lease once it is ready, and leave it running.")
@_paying
@price_index_option
@chain_options
@json_option
@job_options
def rent(
    node: str | None,
    ca_file: Path | None,
    allow_private: bool,
    memory: int,
    gpus: int,
    image: str,
    seconds: int,
    max_rate: int | None,
    yes: bool,
    keep: bool,
    no_shell: bool,
    keystore: Path,
    password_file: Path | None,
    max_fee_gwei: Decimal,
    index: str | None,
    deployment: Path,
    rpc: Sequence[str],
    as_json: bool,
    job: Job,
) -> int:
    """Lease GPUs from a provider, and open a shell on them.

    It takes the cheapest offer that fits, and the next if that one fails. Give a command to run it in place
    of a shell. When the shell exits, the lease ends, the workspace is destroyed, and this command exits with
    the shell's status.
    """
    if (no_shell and (job.words or job.inputs or job.outputs)) or (as_json and not no_shell):
        raise click.UsageError("--no-shell takes no command or copy, and --json needs --no-shell.")
    _require_a_way_to_agree(yes)
    contracts = Contracts.open(deployment, rpc)
    wallet = open_wallet(contracts, keystore, password_file, max_fee_gwei)
    asked = QuoteRequest(wallet.address, image, seconds, gpus, memory)
    if node:
        client = NodeClient(node, ca_file)
        offers: Iterable[tuple[NodeClient, Quoted]] = [(client, get_quote(client, contracts, asked))]
    else:
        offers = cheapest_first(Nodes(contracts, ca_file, allow_private), asked, max_rate, say)
    for client, quoted in islice(offers, _MOST_TRIES):
        _show(quoted, contracts, index)
        _agree(quoted.quote, max_rate, yes)
        lease = Leasing(client, contracts, wallet, say, invite)
        try:
            token = lease.start(asked, quoted, for_shell=not no_shell)
        except OfferFailedError as error:
            if node:
                raise
            say(f"The offer of {client.url} failed: {error}")
            continue
        if token is None:
            print_fields(contracts.market.lease(lease.id).fields() | {"nodeUrl": client.url}, as_json)
            lease.leave_running()
            return 0
        status = lease.use(token, job, keep=keep)
        return 2 if status is None else status
    raise InputError("No provider could supply what you asked for. `sledger gpus` shows what is on offer.")


@click.command(epilog=example("sledger extend 7 --for 30m --keystore renter.json"))
@booking_argument
@_reaching
@click.option("--for", "seconds", type=DURATION, required=True, help="The time to add, like 30m.")
@_agreeing
@_paying
@reads
def extend(
    contracts: Contracts,
    node: str | None,
    ca_file: Path | None,
    allow_private: bool,
    booking_id: int,
    seconds: int,
    max_rate: int | None,
    yes: bool,
    keystore: Path,
    password_file: Path | None,
    max_fee_gwei: Decimal,
    as_json: bool,
) -> None:
    """Add time to a running lease, and keep its workspace.

    The provider's node quotes the added time at its present rate. Your balance in the vault is topped up if
    it is too low. For a rental, use `sledger rental extend`.
    """

    def agree(lease: Booking, quote: Quote) -> None:
        say(f"Rate         {money(quote.rate_usdc_per_gpu_hour)} per GPU-hour, by the second")
        say(f"Maximum      {money(quote.escrow)} more, for {count(quote.seconds, 'second')}")
        say(f"New end      {format_time(lease.end + quote.seconds)}")
        _agree(quote, max_rate, yes)

    _require_a_way_to_agree(yes)
    wallet = open_wallet(contracts, keystore, password_file, max_fee_gwei)
    offer = contracts.market.offer(contracts.market.lease(booking_id).booking.offer_id)
    known = [node] if node else saved_nodes(booking_id)
    client = (
        NodeClient(known[0], ca_file)
        if len(known) == 1
        else Nodes(contracts, ca_file, allow_private).node_of(offer)
    )
    extend_lease(client, contracts, wallet, booking_id, seconds, agree)
    print_fields(contracts.market.lease(booking_id).fields(), as_json)


def _require_a_way_to_agree(yes: bool) -> None:
    if not (yes or sys.stdin.isatty()):
        raise click.UsageError("There is no terminal to confirm the price on. Give --yes, with --max-rate.")


def _agree(quote: Quote, max_rate: int | None, yes: bool) -> None:
    if max_rate is not None and quote.rate_usdc_per_gpu_hour > max_rate:
        raise InputError(f"The rate is above --max-rate, {money(max_rate)}. Nothing was spent.")
    if not yes:
        click.confirm("Take it?", abort=True, err=True)


def _show(quoted: Quoted, contracts: Contracts, index: str | None) -> None:
    quote, offer, gpus = quoted.quote, quoted.offer, len(quoted.quote.gpus)
    model = contracts.registry.machine(quote.machine_id).model
    if index:
        price = prices_in(index, contracts).get(model)
        beside = f"{money(price.rate)} by your own audit" if price else "none in your own audit"
    else:
        rate = offer.index_usdc_per_gpu_hour
        beside = "none known" if rate is None else f"{money(rate)}, according to the provider"
    lines = {
        "GPUs": f"{gpus} x {model} of {offer.gpu_memory_gib} GB, in {quote.machine_id}"
        + (" (simulated)" if offer.simulated else ""),
        "Workspace": f"{quote.image}, {count(gpus * offer.cores_per_gpu, 'core')}, "
        f"{gpus * offer.memory_mib_per_gpu:,} MiB, {'with' if offer.internet else 'no'} internet",
        "Rate": f"{money(quote.rate_usdc_per_gpu_hour)} per GPU-hour, by the second",
        "Price index": beside,
        "Maximum": f"{money(quote.escrow)}, for {count(quote.seconds, 'second')}",
        "Expires": format_time(expiry(contracts, quote)),
    }
    for name, text in lines.items():
        say(f"{name:<12} {text}")
