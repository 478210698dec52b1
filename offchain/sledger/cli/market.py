"""`sledger market`, `vault`, `bond` and `offer`."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import click
from web3.types import TxReceipt

from sledger.audit.reading import open_source, require_source
from sledger.audit.statements import prices_in
from sledger.chain.fees import KEEPER_MAX_FEE_GWEI
from sledger.chain.market import Fields
from sledger.cli.chain import acts_as, open_wallet, print_steps, reads, sends_as_anyone, site_argument
from sledger.cli.options import (
    ADDRESS,
    DOLLARS,
    ID,
    PATH,
    PERCENT,
    RATE,
    TERM,
    example,
    fee_option,
    from_environment,
    group_with_example,
    password_option,
    price_index_option,
    source_options,
)
from sledger.cli.output import print_fields, print_list
from sledger.cli.services import start_service
from sledger.governance.sending import Plan
from sledger.market import Contracts, Policy, Provider
from sledger.market.keeper import Keeper
from sledger.market.parties import Party, plan_mint
from sledger.protocol.units import micro_dollars, percent
from sledger.system.health import Health
from sledger.system.service import Tasks


def _balance(party: Party, *_: object) -> Fields:
    return party.market.balance(party.address).fields()


def _bond(party: Party, _: TxReceipt, options: Mapping[str, Any]) -> Fields:
    return party.market.bond(options["site"]).fields()


def _offer(party: Party, _: TxReceipt, options: Mapping[str, Any]) -> Fields:
    this = options["site"], options["model"], party.address
    return next(
        each for each in party.market.offers() if (each.site, each.model, each.provider) == this
    ).fields()


@group_with_example("sledger market terms")
def market() -> None:
    """Show the market's terms and prices, or run its keeper."""


@market.command(epilog=example("sledger market terms"))
@reads
def terms(contracts: Contracts, as_json: bool) -> None:
    """Show the terms that were fixed when the market was deployed."""
    fixed = contracts.market.terms
    fields = {
        "stablecoin": contracts.settlement.token().address,
        "treasury": fixed.treasury,
        "maxEscrowUsd": micro_dollars(fixed.max_escrow),
        "maxLeaseSeconds": fixed.max_duration,
        "quoteSeconds": fixed.quote_life,
        "readySeconds": fixed.ready_timeout,
        "feePercent": percent(fixed.fee_bps),
        "slaMinutes": fixed.sla_minutes,
        "maxMisses": fixed.max_misses,
        "coolDownSeconds": fixed.cool_down,
        "slashPercent": percent(fixed.slash_bps),
        "rewardPercent": percent(fixed.reward_bps),
        "maxStepPercent": percent(fixed.max_step_bps),
    }
    print_fields(fields, as_json)


@market.command(epilog=example("sledger market prices --index index.db"))
@from_environment("--index", click.STRING, "The index that `sledger audit` keeps.", required=True)
@reads
def prices(contracts: Contracts, index: str, as_json: bool) -> None:
    """Show the price index of the sites that you have audited.

    The index is for information. No payment depends on it.
    """
    print_list("prices", [price.fields() for price in prices_in(index, contracts).values()], as_json)


@market.command(epilog=example("sledger market keep IAD-4 --bundles bundles --keystore keeper.json --follow"))
@site_argument
@source_options
@click.option("--keystore", type=PATH, required=True, help="A key that nothing else uses. It needs only gas.")
@password_option
@fee_option(KEEPER_MAX_FEE_GWEI)
@click.option("--renter", type=ADDRESS, help="Look after only this account's bookings.")
@click.option("--follow", is_flag=True, help="Keep running until stopped.")
@click.option(
    "--every",
    type=click.FloatRange(0.1, 3600),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="The time between rounds, with --follow.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each step.")
def keep(
    site: str,
    bundles: str | None,
    kubo: str | None,
    deployment: Path,
    rpc: Sequence[str],
    keystore: Path,
    password_file: Path | None,
    max_fee_gwei: Decimal,
    renter: str | None,
    follow: bool,
    every: float,
    as_json: bool,
) -> int:
    """Run the keeper, which gets a site's bookings paid or refunded.

    It submits each posted hour's records to the market, and ends what has timed out. An hour whose record is
    not submitted within a day is never paid.
    """
    source = require_source(open_source(bundles, kubo))
    contracts = Contracts.open(deployment, rpc)
    contracts.registry.site(site)
    keeper = Keeper(
        contracts, open_wallet(contracts, keystore, password_file, max_fee_gwei), site, source, renter
    )
    if not follow:
        steps = print_steps(keeper.round(), as_json)
        if not (steps or as_json):
            click.echo("Nothing to do.")
        return 2 if any(step.error for step in steps) else 0

    def one_round() -> None:
        print_steps(keeper.round(thorough=False), as_json)

    contracts.node.be_brief()
    # It ends when nothing reads its output any more.
    tasks = Tasks(start_service("text"), Health(passes=(BrokenPipeError,)))
    click.echo(f"Keeping {site} until stopped.", err=True)
    tasks.repeat("keeper", one_round, every)
    return 0


@group_with_example("sledger vault deposit 100 --keystore renter.json")
def vault() -> None:
    """Put money into the market, and take it out."""


@vault.command("show", epilog=example("sledger vault show 0xACCOUNT"))
@click.argument("account", type=ADDRESS)
@reads
def show_balance(contracts: Contracts, account: str, as_json: bool) -> None:
    """Show an account's free and locked money."""
    print_fields(contracts.market.balance(account).fields(), as_json)


@vault.command(epilog=example("sledger vault deposit 100 --keystore renter.json"))
@click.argument("amount", type=DOLLARS)
@click.option("--permit", is_flag=True, help="Sign a permit in place of an approval, and save a transaction.")
@acts_as(Party, _balance)
def deposit(party: Party, amount: int, permit: bool) -> None:
    """Deposit AMOUNT dollars of the stablecoin."""
    party.deposit(amount, permit=permit)


@vault.command(epilog=example("sledger vault withdraw --keystore provider.json"))
@click.argument("amount", type=DOLLARS, required=False)
@click.option("--to", type=ADDRESS, help="Where the money goes. By default, your own address.")
@acts_as(Party, _balance)
def withdraw(party: Party, amount: int | None, to: str | None) -> None:
    """Withdraw AMOUNT dollars, or all that is not locked."""
    party.withdraw(amount, to)


@vault.command(epilog=example("sledger vault mint 100 --keystore renter.json"))
@click.argument("amount", type=DOLLARS)
@sends_as_anyone
def mint(contracts: Contracts, sender: str, amount: int) -> Plan:
    """On a development chain, give yourself AMOUNT of the test token to deposit."""
    return plan_mint(contracts, sender, amount)


@group_with_example("sledger bond add IAD-4 5000 --keystore operator.json")
def bond() -> None:
    """Put up or take back the bond for a site's bookings."""


@bond.command("show", epilog=example("sledger bond show IAD-4"))
@site_argument
@reads
def show_bond(contracts: Contracts, site: str, as_json: bool) -> None:
    """Show a site's bond, and how much of it is reserved or leaving."""
    contracts.registry.site(site)
    print_fields(contracts.market.bond(site).fields(), as_json)


@bond.command(epilog=example("sledger bond add IAD-4 5000 --keystore operator.json"))
@site_argument
@click.argument("amount", type=DOLLARS)
@acts_as(Provider, _bond)
def add(provider: Provider, site: str, amount: int) -> None:
    """Move AMOUNT dollars from your vault balance to the bond. For the operator."""
    provider.add_bond(site, amount)


@bond.command(epilog=example("sledger bond unbond IAD-4 --keystore operator.json"))
@site_argument
@click.argument("amount", type=DOLLARS, required=False)
@acts_as(Provider, _bond)
def unbond(provider: Provider, site: str, amount: int | None) -> None:
    """Start taking AMOUNT dollars out of the bond, or all that no booking reserves.

    The money can be collected after the cool-down. This restarts the cool-down of any that was already
    leaving.
    """
    provider.unbond(site, amount)


@bond.command(epilog=example("sledger bond collect IAD-4 --keystore operator.json"))
@site_argument
@acts_as(Provider, _bond)
def collect(provider: Provider, site: str) -> None:
    """Move money whose cool-down is over to the provider's vault balance.

    Anyone may send this.
    """
    provider.collect_bond(site)


@bond.command(epilog=example("sledger bond evict IAD-4 --keystore operator.json"))
@site_argument
@acts_as(Provider, _bond)
def evict(provider: Provider, site: str) -> None:
    """Start returning a former operator's bond to them.

    The new operator can put up a bond once the former one has been collected.
    """
    provider.evict_bond(site)


@bond.command(epilog=example("sledger bond agent IAD-4 0xAGENT --keystore operator.json"))
@site_argument
@click.argument("address", type=ADDRESS, required=False)
@click.option("--dismiss", is_flag=True, help="Remove the agent.")
@acts_as(Provider, _bond)
def agent(provider: Provider, site: str, address: str | None, dismiss: bool) -> None:
    """Name an agent: a key that quotes, starts and ends leases for you.

    The agent cannot move your money.
    """
    if bool(address) == dismiss:
        raise click.UsageError("Give either the agent's address or --dismiss.")
    provider.set_agent(site, address)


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
    help="How many GPUs you offer. Zero stops new bookings.",
)
@click.option("--rate", type=RATE, help="Dollars per GPU-hour. With --floor, it is the starting rate.")
@click.option("--floor", type=RATE, help="The lowest rate, if the rate is to follow demand.")
@click.option("--ceiling", type=RATE, help="The highest rate, if the rate is to follow demand.")
@click.option(
    "--target",
    type=click.IntRange(1, 99),
    default=70,
    show_default=True,
    help="The rate rises when more than this percentage of the capacity is booked, and falls when less is.",
)
@click.option("--max-term", type=TERM, default="4w", show_default=True, help="The longest rental.")
@click.option("--leases-only", is_flag=True, help="Take no rentals.")
@click.option("--day-discount", type=PERCENT, default="0", help="Percent off a rental of a day or more.")
@click.option(
    "--week-discount",
    type=PERCENT,
    help="Percent off a rental of a week or more. By default, --day-discount.",
)
@acts_as(Provider, _offer)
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
) -> None:
    """Offer the site's machines of MODEL for rent.

    This replaces the whole earlier offer for that model. Existing bookings keep their rates.
    """
    if floor is None and ceiling is None:
        floor = ceiling = rate
    if floor is None or ceiling is None:
        raise click.UsageError("Give --rate for a fixed price, or both --floor and --ceiling.")
    discounts = day_discount, day_discount if week_discount is None else week_discount
    policy = Policy(capacity, floor, ceiling, target, 0 if leases_only else max_term, *discounts)
    provider.set_offer(site, model, policy, rate or 0)


@offer.command("list", epilog=example("sledger offer list --site IAD-4"))
@click.option("--site", type=ID, help="Show only this site's offers.")
@price_index_option
@reads
def list_offers(contracts: Contracts, site: str | None, index: str | None, as_json: bool) -> None:
    """Show the offers and their current rates.

    `sledger machine list` shows a site's machines.
    """
    prices = prices_in(index, contracts) if index else {}
    rows = [
        each.fields() | {"indexUsd": micro_dollars(prices[each.model].rate) if each.model in prices else None}
        for each in contracts.market.standing_offers()
        if site in (None, each.site)
    ]
    print_list("offers", rows, as_json)
