"""`sledger rent`."""

import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click

from sledger.audit.prices import prices_in
from sledger.cli.keystores import unlock
from sledger.cli.market.shared import index_option
from sledger.cli.options import (
    DURATION,
    GIBIBYTES,
    PATH,
    RATE,
    chain_options,
    example,
    json_option,
    password_option,
)
from sledger.cli.output import print_fields
from sledger.cli.renting.shared import (
    ENDINGS,
    at_node,
    command_argument,
    command_line,
    invite,
    save_service_key,
    say,
    usual_key_file,
)
from sledger.errors import InputError, SledgerError
from sledger.market import Contracts, Renter
from sledger.protocol.quotes import Quote
from sledger.protocol.signing import Key
from sledger.protocol.units import MAX_GPUS, count, format_time, money
from sledger.renter.ceremonies import add_passkey, passkeys_of, sign_in
from sledger.renter.client import NodeClient
from sledger.renter.leasing import end, fund, get_quote, open_access, renewed, wait_until_ready
from sledger.renter.terminal import run_shell
from sledger.wire.node_api import Quoted, QuoteRequest

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@click.command(
    epilog=example(
        "sledger rent --node https://gpus.example.com --memory 48GB --image pytorch:2.5 --for 20m"
        " --keystore renter.json"
    )
)
@at_node
@click.option("--memory", type=GIBIBYTES, default="0", help="The least that each GPU has, like 48GB.")
@click.option("--gpus", type=click.IntRange(1, MAX_GPUS), default=1, show_default=True)
@click.option("--image", required=True, help="One that `sledger gpus` shows.")
@click.option("--for", "seconds", type=DURATION, required=True, help="The longest that it runs, like 20m.")
@click.option("--max-rate", type=RATE, help="Refuse a quote above this many dollars per GPU-hour.")
@click.option("--yes", is_flag=True, help="Take the quote without being asked.")
@click.option("--keep", is_flag=True, help="Leave the lease running when the shell exits.")
@click.option("--no-shell", is_flag=True, help="Print the lease once it is ready, and leave it running.")
@click.option("--keystore", type=PATH, required=True, help="The wallet that pays.")
@password_option
@index_option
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
    index: str | None,
    deployment: Path,
    rpc: str,
    as_json: bool,
    words: tuple[str, ...],
) -> int:
    """Lease GPUs from a provider, and open a shell on them.

    Give a command to run that in place of a shell. When the shell exits, the lease ends and the workspace is
    destroyed. The exit status is then the shell's.
    """
    if (no_shell and words) or (as_json and not no_shell):
        raise click.UsageError("--no-shell takes no command, and --json needs --no-shell.")
    if not (yes or sys.stdin.isatty()):
        raise click.UsageError("There is no terminal to confirm the price on. Give --yes, with --max-rate.")
    contracts, key = Contracts.open(deployment, rpc), unlock(keystore, password_file)
    renter, asked = Renter(contracts, key), QuoteRequest(key.address, image, seconds, gpus, memory)
    quoted = get_quote(node, contracts, asked)
    _show(quoted, contracts, index)
    if max_rate is not None and quoted.quote.rate_usdc_per_gpu_hour > max_rate:
        raise InputError(f"The rate is above --max-rate, {money(max_rate)}. Nothing was spent.")
    if not yes:
        click.confirm("Take it?", abort=True, err=True)

    quote = _prepare(node, renter, key, asked, quoted)
    # A signal waits until there is a lease to end.
    _on_signals(_stop_once)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    lease_id = renter.open_lease(quote)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        say(f"Lease {lease_id} is funded. Nothing is charged until its workspace is ready.")
        service_key = _get_ready(node, contracts, key, lease_id, quote)
        grant = None if no_shell else _sign_in(node, key, lease_id, service_key)
    except BaseException:
        _end(node, renter, lease_id)
        raise
    if grant is None:
        print_fields(contracts.market.lease(lease_id).fields(), as_json)
        _leave_running(node, renter, lease_id)
        return 0
    return _use(node, renter, lease_id, grant, command_line(words), keep)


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
        "Expires": format_time(quote.issued_at + contracts.market.terms.quote_life),
    }
    for name, text in lines.items():
        say(f"{name:<12} {text}")


def _prepare(node: NodeClient, renter: Renter, key: Key, asked: QuoteRequest, quoted: Quoted) -> Quote:
    if deposited := fund(renter, quoted.quote):
        say(f"Deposited {money(deposited)} in the vault. `sledger vault withdraw` returns what is not spent.")
    # Before anything is locked, in case this person has no way to make one.
    if not passkeys_of(node, key):
        add_passkey(node, key, invite("make a passkey for this node"))
    return renewed(node, renter.contracts, asked, quoted)


def _stop_once(*_: object) -> None:
    """A terminal that closes can send two, and the second must not cut short the ending of the lease."""
    _on_signals(signal.SIG_IGN)
    raise KeyboardInterrupt


def _on_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in _SIGNALS:
        signal.signal(number, handler)


def _get_ready(node: NodeClient, contracts: Contracts, key: Key, lease_id: int, quote: Quote) -> str:
    service_key = open_access(node, key, lease_id, quote)
    save_service_key(usual_key_file(node, lease_id), service_key, replace=True)
    wait_until_ready(node, contracts, lease_id)
    say("The workspace is ready, and the charge has started.")
    return service_key


def _sign_in(node: NodeClient, key: Key, lease_id: int, service_key: str) -> str:
    return sign_in(node, lease_id, key.address, service_key, invite("sign in"))


def _use(node: NodeClient, renter: Renter, lease_id: int, grant: str, command: str | None, keep: bool) -> int:
    finish = _leave_running if keep else _end
    try:
        closed = run_shell(node, grant, command)
        # The renter's work is in it, and the way back is open.
        if closed.ending in ("disconnected", "node stopped", "replaced", "passkey removed"):
            finish = _leave_running
        if closed.ending != "exited":
            say(ENDINGS[closed.ending])
    finally:
        finish(node, renter, lease_id)
    return 2 if closed.status is None else closed.status


def _leave_running(node: NodeClient, renter: Renter, lease_id: int) -> None:
    say(f"Lease {lease_id} is charged for until its time is up, or you run `sledger lease end`.")
    say(f"For a shell: sledger shell {lease_id} --node {node.url} --wallet {renter.address}")


def _end(node: NodeClient, renter: Renter, lease_id: int) -> None:
    _on_signals(signal.SIG_IGN)
    try:
        lease = end(renter, lease_id)
    except SledgerError as error:
        raise InputError(
            f"Lease {lease_id} may still be running: {error} Run `sledger lease end {lease_id}`."
        ) from None
    usual_key_file(node, lease_id).unlink(missing_ok=True)
    # The terminal may be gone.
    with suppress(OSError):
        if not lease.booking.is_open:
            say(f"Lease {lease_id} is {lease.state}, and was charged {money(lease.charged)}.")
            return
        say(f"Lease {lease_id} has ended, and costs at most {money(lease.charged + lease.booking.locked)}.")
        say(f"Its receipt follows when the hour is posted: sledger lease show {lease_id} --wait")
