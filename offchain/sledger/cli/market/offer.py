"""`sledger offer`."""

import click

from sledger.audit.prices import prices_in
from sledger.chain.contracts import Contracts
from sledger.cli.chain import reads
from sledger.cli.market.shared import (
    Result,
    acts_as,
    index_option,
    site_argument,
    whole_hours,
)
from sledger.cli.options import DURATION, ID, PERCENT, RATE, example, group_with_example
from sledger.cli.output import print_list
from sledger.market import Policy, Provider
from sledger.protocol.units import micro_dollars


@group_with_example("sledger offer list")
def offer() -> None:
    """Offer GPUs at a price, and see what is on offer."""


@offer.command(
    "set",
    epilog=example(
        "sledger offer set IAD-4 'NVIDIA L40S' --capacity 64 --rate 0.7992 --keystore operator.json",
        "sledger offer set IAD-4 H100 --capacity 64 --floor 1.60 --ceiling 3.20 --keystore operator.json",
    ),
)
@site_argument
@click.argument("model")
@click.option(
    "--capacity",
    type=click.IntRange(0, 2**32 - 1),
    required=True,
    help="GPUs pledged. Zero stops new bookings.",
)
@click.option("--rate", type=RATE, help="Dollars per GPU-hour: fixed, or with --floor where it starts.")
@click.option("--floor", type=RATE, help="With --ceiling, the rate follows utilisation between the two.")
@click.option("--ceiling", type=RATE)
@click.option(
    "--target",
    type=click.IntRange(1, 99),
    default=70,
    show_default=True,
    help="The percent of capacity at which it rests.",
)
@click.option("--max-term", type=DURATION, default="4w", show_default=True, help="The longest rental.")
@click.option("--leases-only", is_flag=True, help="Take no rentals.")
@click.option("--day-discount", type=PERCENT, default="0", help="Percent off a rental of a day or more.")
@click.option(
    "--week-discount", type=PERCENT, help="Percent off one of a week or more. By default the day's."
)
@acts_as("Provider")
def set_offer(
    provider: Provider,
    site: str,
    model: str,
    capacity: int,
    rate: int | None,
    floor: int | None,
    ceiling: int | None,
    target: int,
    max_term: int,
    leases_only: bool,
    day_discount: int,
    week_discount: int | None,
) -> Result:
    """Pledge the site's machines of MODEL, in place of its whole earlier offer. Bookings keep their rates."""
    if floor is None and ceiling is None:
        floor = ceiling = rate
    if floor is None or ceiling is None:
        raise click.UsageError("Give --rate for a fixed price, or both --floor and --ceiling.")
    hours, discounts = (
        0 if leases_only else whole_hours(max_term),
        (day_discount, day_discount if week_discount is None else week_discount),
    )
    provider.set_offer(site, model, Policy(capacity, floor, ceiling, target, hours, *discounts), rate or 0)
    this = (site, model, provider.address)
    return lambda _: next(
        each for each in provider.market.offers() if (each.site, each.model, each.provider) == this
    ).fields()


@offer.command("list", epilog=example("sledger offer list --site IAD-4"))
@click.option("--site", type=ID, help="Only this site's.")
@index_option
@reads
def list_offers(contracts: Contracts, site: str | None, index: str | None, as_json: bool) -> None:
    """Show each class, with its rate now. `sledger machine list` shows a site's machines."""
    prices = prices_in(index, contracts) if index else {}
    rows = [
        each.fields() | {"indexUsd": micro_dollars(prices[each.model].rate) if each.model in prices else None}
        for each in contracts.market.standing_offers()
        if site in (None, each.site)
    ]
    print_list("offers", rows, as_json)
