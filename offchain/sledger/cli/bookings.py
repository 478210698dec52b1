"""`sledger lease` and `sledger rental`."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import click
from web3.types import TxReceipt

from sledger.audit.statements import prices_in
from sledger.chain.contracts import Contracts
from sledger.chain.market import Fields
from sledger.cli.chain import acts_as, reads
from sledger.cli.keystores import unlock
from sledger.cli.options import (
    ADDRESS,
    DOLLARS,
    DURATION,
    ID,
    PATH,
    POSITIONS,
    RATE,
    TERM,
    example,
    group_with_example,
    password_option,
    price_index_option,
    stack,
)
from sledger.cli.output import print_fields, print_json, print_list, print_table
from sledger.market import Provider, Renter
from sledger.market.parties import Party
from sledger.market.quotes import expiry, quote_state, read_quote, write_quote
from sledger.protocol.quotes import Quote
from sledger.protocol.units import MAX_GPUS, format_time, hour_name, micro_dollars, money, percent

_WAIT_SECONDS = 2

_quote_file = click.argument("quote_file", metavar="QUOTE", type=PATH)
_machine = click.argument("machine", type=ID)
_term = click.option("--term", type=TERM, required=True, help="Whole hours, like 12h, 3d or 2w.")
_max_total = click.option(
    "--max-total", type=DOLLARS, required=True, help="The most dollars that you will pay for the term."
)
_BOOKING_ID = click.IntRange(1, 2**64 - 1)
_id_argument = click.argument("booking_id", metavar="ID", type=_BOOKING_ID)


def _gpu_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command `gpus`: a number, or positions."""

    @wraps(command)
    def with_gpus(
        *arguments: Any, gpus: int | None, positions: tuple[int, ...] | None, **options: Any
    ) -> Any:
        if gpus and positions:
            raise click.UsageError("Give either --gpus or --positions.")
        return command(*arguments, gpus=positions or gpus or 1, **options)

    return stack(
        click.option("--gpus", type=click.IntRange(1, MAX_GPUS), help="How many GPUs. By default, one."),
        click.option("--positions", type=POSITIONS, help="Which GPUs, counted from zero, like 0,1."),
    )(with_gpus)


_list_options = stack(
    click.option("--renter", type=ADDRESS, help="Show only this account's bookings."),
    click.option("--site", type=ID, help="Show only this site's bookings."),
    click.option("--most", type=click.IntRange(1), default=50, show_default=True, help="How many to show."),
)


def _print_newest(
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


def _beside_the_index(contracts: Contracts, machine_id: str, index: str | None) -> dict[str, object]:
    model = contracts.registry.machine(machine_id).model
    price = prices_in(index, contracts).get(model) if index else None
    return {
        "model": model,
        "indexUsd": price and price.fields()["rateUsd"],
        "indexSites": price and price.sites,
    }


def _lease(party: Party, receipt: TxReceipt, options: Mapping[str, Any]) -> Fields:
    return party.market.lease(options.get("booking_id") or party.market.booked_in(receipt)).fields()


def _rental(party: Party, receipt: TxReceipt, options: Mapping[str, Any]) -> Fields:
    return party.market.rental(options.get("booking_id") or party.market.booked_in(receipt)).fields()


_LEASE_COLUMNS = (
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
    "quote",
    epilog=example(
        "sledger lease quote CR-IAD4-07-04 --renter 0xRENTER --image pytorch:2.5 --for 20m"
        " --out quote.json --keystore agent.json"
    ),
)
@click.argument("machine", type=ID)
@click.option("--renter", type=ADDRESS, required=True, help="The account that may accept the quote.")
@_gpu_options
@click.option("--image", required=True, help="The image to run. Only its hash goes on the chain.")
@click.option("--for", "seconds", type=DURATION, required=True, help="The lease's time limit, like 20m.")
@click.option("--rate", type=RATE, help="Dollars per GPU-hour. By default, the offer's rate.")
@click.option(
    "--extend",
    type=_BOOKING_ID,
    metavar="ID",
    help="Quote more time for this running lease, on its own GPUs.",
)
@click.option("--out", type=PATH, required=True, help="The file to hand to the renter.")
@click.option("--keystore", type=PATH, required=True, help="The key of the provider or its agent.")
@password_option
@price_index_option
@reads
def quote_lease(
    contracts: Contracts,
    machine: str,
    renter: str,
    gpus: int | tuple[int, ...],
    image: str,
    seconds: int,
    rate: int | None,
    extend: int | None,
    out: Path,
    keystore: Path,
    password_file: Path | None,
    index: str | None,
    as_json: bool,
) -> None:
    """Sign a quote for a lease. For the provider or its agent.

    It sends no transaction, and does not reserve the GPUs.
    """
    provider = Provider(contracts, unlock(keystore, password_file))
    signed = provider.quote_lease(renter, machine, gpus, image, seconds, rate, extending=extend)
    shown = _quote_fields(contracts, signed, index)
    write_quote(out, signed)
    print_fields(shown, as_json)


@lease.command(epilog=example("sledger lease inspect quote.json --index index.db"))
@_quote_file
@price_index_option
@reads
def inspect(contracts: Contracts, quote_file: Path, index: str | None, as_json: bool) -> None:
    """Check that the provider signed a quote, and show it."""
    print_fields(_quote_fields(contracts, read_quote(contracts, quote_file), index), as_json)


@lease.command("open", epilog=example("sledger lease open quote.json --keystore renter.json"))
@_quote_file
@acts_as(Renter, _lease)
def open_lease(renter: Renter, quote_file: Path) -> None:
    """Accept a quote, and lock the lease's highest possible cost in the vault."""
    renter.open_lease(read_quote(renter.contracts, quote_file))


@lease.command(epilog=example("sledger lease ready 7 --keystore agent.json"))
@_id_argument
@acts_as(Provider, _lease)
def ready(provider: Provider, booking_id: int) -> None:
    """Start a lease's billing. For the provider or its agent.

    Send it once you have checked the GPUs, the price and the renter's access.
    """
    provider.report_ready(booking_id)


@lease.command("extend", epilog=example("sledger lease extend 7 quote.json --keystore renter.json"))
@_id_argument
@_quote_file
@acts_as(Renter, _lease)
def extend_lease(renter: Renter, booking_id: int, quote_file: Path) -> None:
    """Add a quote's time to a running lease, and lock its highest possible cost.

    The provider makes the quote with `sledger lease quote --extend`. A lease can run for a day in all.
    """
    renter.extend_lease(booking_id, read_quote(renter.contracts, quote_file))


@lease.command(epilog=example("sledger lease end 7 --keystore renter.json"))
@_id_argument
@acts_as(Party, _lease)
def end(party: Party, booking_id: int) -> None:
    """Stop a lease's billing and free its GPUs. For the renter or the provider."""
    party.end_lease(booking_id)


@lease.command(epilog=example("sledger lease expire 7 --keystore anyone.json"))
@_id_argument
@acts_as(Party, _lease)
def expire(party: Party, booking_id: int) -> None:
    """Refund a lease that was not ready in time. Anyone may send this."""
    party.expire_lease(booking_id)


@lease.command("show", epilog=example("sledger lease show 7"))
@_id_argument
@click.option("--wait", is_flag=True, help="Wait until it is settled, and show its receipt.")
@reads
def show_lease(contracts: Contracts, booking_id: int, wait: bool, as_json: bool) -> None:
    """Show a lease, and how much of its locked money was charged or refunded."""
    while wait and contracts.market.lease(booking_id).booking.is_open:
        time.sleep(_WAIT_SECONDS)
    print_fields(contracts.market.lease(booking_id).fields(), as_json)


@lease.command("list", epilog=example("sledger lease list --site IAD-4"))
@_list_options
@reads
def list_leases(contracts: Contracts, **options: Any) -> None:
    """Show the newest leases."""
    _print_newest(contracts, "leases", _LEASE_COLUMNS, **options)


def _quote_fields(contracts: Contracts, signed: Quote, index: str | None) -> dict[str, object]:
    return {
        "renter": signed.renter,
        "machineId": signed.machine_id,
        "positions": signed.gpus,
        "image": signed.image,
        "seconds": signed.seconds,
        "rateUsd": micro_dollars(signed.rate_usdc_per_gpu_hour),
        **_beside_the_index(contracts, signed.machine_id, index),
        "escrowUsd": micro_dollars(signed.escrow),
        "maxCostUsd": micro_dollars(signed.max_cost_usdc),
        "expiresAt": format_time(expiry(contracts, signed)),
        "state": quote_state(contracts, signed),
    }


_RENTAL_COLUMNS = (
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
    "penaltyUsd",
    "heldUsd",
)


@group_with_example("sledger rental quote CR-IAD4-07-04 --gpus 8 --term 3d")
def rental() -> None:
    """Rent GPUs for a term, and pay hour by hour."""


@rental.command(
    "quote", epilog=example("sledger rental quote CR-IAD4-07-04 --gpus 8 --term 3d --index index.db")
)
@_machine
@_gpu_options
@_term
@price_index_option
@reads
def quote_rental(
    contracts: Contracts,
    machine: str,
    gpus: int | tuple[int, ...],
    term: int,
    index: str | None,
    as_json: bool,
) -> None:
    """Show what a rental would cost, and which GPUs are free.

    A rental starts at the next whole hour. If you cancel it, it keeps running for the notice period. For
    each hour that the provider fails to serve, you get back its price and a penalty.
    """
    number = gpus if isinstance(gpus, int) else len(gpus)
    if number > (listed := contracts.registry.machine(machine).gpus):
        raise click.UsageError(f"{machine} has only {listed} GPUs.")
    market = contracts.market
    market.require_current()
    price = market.quote_rental(machine, number, term)
    notice_hours, _ = market.details(market.availability(machine, price.end)[0])
    promises = {"noticeHours": notice_hours, "penaltyPercent": percent(market.terms.penalty_bps)}
    fields = {"gpus": number, **price.fields(), **promises, **_beside_the_index(contracts, machine, index)}
    print_fields(fields, as_json)


@rental.command(
    epilog=example(
        "sledger rental book CR-IAD4-07-04 --gpus 8 --term 3d --max-total 520 --keystore renter.json"
    )
)
@_machine
@_gpu_options
@_term
@_max_total
@acts_as(Renter, _rental)
def book(renter: Renter, machine: str, gpus: int | tuple[int, ...], term: int, max_total: int) -> None:
    """Book a rental, and lock its whole price in the vault.

    You can cancel it, with the notice that `sledger rental quote` shows.
    """
    renter.book(machine, gpus, term, max_total)


@rental.command(
    "extend", epilog=example("sledger rental extend 8 --term 1d --max-total 160 --keystore renter.json")
)
@_id_argument
@_term
@_max_total
@acts_as(Renter, _rental)
def extend_rental(renter: Renter, booking_id: int, term: int, max_total: int) -> None:
    """Add a term to a rental with no gap, and lock that term's price.

    It costs what `sledger rental quote` shows today for the same machine, GPUs and term.
    """
    renter.extend_rental(booking_id, term, max_total)


@rental.command(epilog=example("sledger rental cancel 8 --keystore renter.json"))
@_id_argument
@click.option("--yes", is_flag=True, help="Cancel without being asked.")
@acts_as(Renter, _rental)
def cancel(renter: Renter, booking_id: int, yes: bool) -> None:
    """Cancel a rental, so that it ends after its notice period. For the renter.

    It first says what that will cost, and on a terminal asks you to confirm. You pay for the hours that are
    served until the end, and you repay the term's discount on them unless an hour is missed.
    """
    cost = renter.market.quote_cancel(booking_id, renter.address)
    say = partial(click.echo, err=True)
    say(f"If you cancel now, rental {booking_id} ends at {format_time(cost.end)}.")
    say(f"You get {money(cost.released)} back at once.")
    say(f"You pay at most {money(cost.held)} more, for the hours until then that are not yet paid.")
    if cost.discount:
        say(f"You also repay {money(cost.discount)} of the term's discount, unless an hour is missed.")
    if sys.stdin.isatty() and not yes:
        click.confirm("Cancel it?", abort=True, err=True)
    renter.cancel_rental(booking_id)


@rental.command("end", epilog=example("sledger rental end 8 --keystore operator.json"))
@_id_argument
@acts_as(Provider, _rental)
def end_rental(provider: Provider, booking_id: int) -> None:
    """End a rental now. For the provider or its agent.

    The renter gets back the price of the remaining time. Your bond also pays the renter a penalty, which is a
    percentage of the notice period's price.
    """
    provider.end_rental(booking_id)


@rental.command("show", epilog=example("sledger rental show 8"))
@_id_argument
@reads
def show_rental(contracts: Contracts, booking_id: int, as_json: bool) -> None:
    """Show a rental, and whether each of its hours was paid."""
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
@_list_options
@reads
def list_rentals(contracts: Contracts, **options: Any) -> None:
    """Show the newest rentals."""
    _print_newest(contracts, "rentals", _RENTAL_COLUMNS, **options)
