"""`sledger rent`."""

import sys
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import click

from sledger.audit.statements import prices_in
from sledger.chain.fees import MAX_FEE_GWEI
from sledger.cli.access import at_node, command_argument, invite, say
from sledger.cli.chain import open_wallet
from sledger.cli.options import (
    DURATION,
    GIBIBYTES,
    PATH,
    RATE,
    chain_options,
    example,
    fee_option,
    json_option,
    password_option,
    price_index_option,
)
from sledger.cli.output import print_fields
from sledger.errors import InputError
from sledger.market import Contracts
from sledger.market.quotes import expiry
from sledger.protocol.units import MAX_GPUS, count, format_time, money
from sledger.renter.client import NodeClient
from sledger.renter.leasing import Leasing, get_quote
from sledger.wire.node_api import Quoted, QuoteRequest


@click.command(
    epilog=example(
        "sledger rent --node https://gpus.example.com --memory 48GB --image pytorch:2.5 --for 20m"
        " --keystore renter.json"
    )
)
@at_node
@click.option(
    "--memory", type=GIBIBYTES, default="0", help="The least memory that each GPU must have, like 48GB."
)
@click.option("--gpus", type=click.IntRange(1, MAX_GPUS), default=1, show_default=True, help="How many GPUs.")
@click.option("--image", required=True, help="The image to run. `sledger gpus` lists them.")
@click.option("--for", "seconds", type=DURATION, required=True, help="The lease's time limit, like 20m.")
@click.option("--max-rate", type=RATE, help="Refuse a quote above this many dollars per GPU-hour.")
@click.option("--yes", is_flag=True, help="Take the quote without being asked.")
@click.option("--keep", is_flag=True, help="Leave the lease running when the shell exits.")
@click.option("--no-shell", is_flag=True, help="Print the lease once it is ready, and leave it running.")
@click.option("--keystore", type=PATH, required=True, help="The wallet that pays.")
@password_option
@fee_option(MAX_FEE_GWEI)
@price_index_option
@chain_options
@json_option
@command_argument
def rent(
    node: NodeClient,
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
    words: tuple[str, ...],
) -> int:
    """Lease GPUs from a provider, and open a shell on them.

    Give a command to run it in place of a shell. When the shell exits, the lease ends, the workspace is
    destroyed, and this command exits with the shell's status.
    """
    if (no_shell and words) or (as_json and not no_shell):
        raise click.UsageError("--no-shell takes no command, and --json needs --no-shell.")
    if not (yes or sys.stdin.isatty()):
        raise click.UsageError("There is no terminal to confirm the price on. Give --yes, with --max-rate.")
    contracts = Contracts.open(deployment, rpc)
    wallet = open_wallet(contracts, keystore, password_file, max_fee_gwei)
    asked = QuoteRequest(wallet.address, image, seconds, gpus, memory)
    quoted = get_quote(node, contracts, asked)
    _show(quoted, contracts, index)
    if max_rate is not None and quoted.quote.rate_usdc_per_gpu_hour > max_rate:
        raise InputError(f"The rate is above --max-rate, {money(max_rate)}. Nothing was spent.")
    if not yes:
        click.confirm("Take it?", abort=True, err=True)

    lease = Leasing(node, contracts, wallet, say, invite)
    grant = lease.start(asked, quoted, for_shell=not no_shell)
    if grant is None:
        print_fields(contracts.market.lease(lease.id).fields(), as_json)
        lease.leave_running()
        return 0
    status = lease.use(grant, words, keep=keep)
    return 2 if status is None else status


def _show(quoted: Quoted, contracts: Contracts, index: str | None) -> None:
    quote, offer, gpus = quoted.quote, quoted.offer, len(quoted.quote.gpus)
    model = contracts.registry.machine(quote.machine_id).model
    if index:
        price = prices_in(index, contracts).get(model)
        beside = f"{money(price.rate)} by your own audit" if price else "none in your own audit"
    else:
        rate = offer.index_usdc_per_gpu_hour
        beside = "none known" if rate is None else f"{money(rate)}, by the provider's word"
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
