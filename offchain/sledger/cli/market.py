"""`sledger market`, `vault`, `bond` and `offer`."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from web3.types import TxReceipt

from sledger.audit.reading import open_source
from sledger.audit.statements import prices_in
from sledger.chain.fees import KEEPER_MAX_FEE_GWEI
from sledger.chain.market import Bond, Fields
from sledger.cli.chain import acts_as, open_wallet, print_steps, reads, sends_as_anyone, site_argument
from sledger.cli.options import (
    ADDRESS,
    DOLLARS,
    ID,
    MONITOR,
    NODE_URL_OR_NONE,
    NOTICE,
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
from sledger.cli.output import confirm, print_fields, print_list, print_table
from sledger.cli.services import start_service
from sledger.governance.sending import Plan
from sledger.market import Contracts, Policy, Provider
from sledger.market.keeper import Keeper, keep_until
from sledger.market.parties import Party, Step, plan_mint
from sledger.market.vouching import unvouched
from sledger.protocol.units import micro_dollars, percent

_POLICY_OPTIONS = (
    "rate",
    "floor",
    "ceiling",
    "target",
    "max_term",
    "leases_only",
    "day_discount",
    "week_discount",
)


def _balance(party: Party, *_: object) -> Fields:
    return party.market.balance(party.address).fields()


def _bond(party: Party, _: TxReceipt, options: Mapping[str, Any]) -> Fields:
    """The party's own, if it has one."""
    market, site = party.market, options["site"]
    own = market.bond(site, party.address) if market.is_current else None
    return _bond_fields(party.contracts, site, own if own and own.since else market.bond(site))


def _bond_fields(contracts: Contracts, site: str, bond: Bond) -> Fields:
    if not (contracts.market.is_current and bond.since) or bond.until:
        return bond.fields() | {"keysVouched": None, "unvouchedKeys": None}
    keys = unvouched(contracts, site, bond.provider).keys
    return bond.fields() | {"keysVouched": not keys, "unvouchedKeys": list(keys)}


def _offer(party: Party, _: TxReceipt, options: Mapping[str, Any]) -> Fields:
    offered = party.market.offer_of(options["site"], party.address, options["model"])
    return party.market.offer_fields(offered) if offered else {}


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
        "penaltyPercent": percent(fixed.penalty_bps),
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

    The price index is the median rate of each GPU model over the last 24 hours. No payment depends on it.
    """
    print_list("prices", [price.fields() for price in prices_in(index, contracts).values()], as_json)


@market.command(
    epilog=example(
        "sledger market keep IAD-4 --bundles bundles --keystore keeper.json --follow",
        "sledger market keep IAD-4 --tallies tallies.json --now --keystore keeper.json",
    )
)
@site_argument
@source_options
@click.option(
    "--tallies",
    type=PATH,
    multiple=True,
    help="A file from `sledger meter tallies`. Repeat it for several. With one, no bundles are needed.",
)
@click.option("--keystore", type=PATH, required=True, help="A key that nothing else uses. It needs only gas.")
@password_option
@fee_option(KEEPER_MAX_FEE_GWEI)
@click.option("--renter", type=ADDRESS, help="Look after only this account's bookings.")
@click.option(
    "--now", "at_once", is_flag=True, help="Claim every hour that has ended, without waiting a day."
)
@click.option("--follow", is_flag=True, help="Keep running until stopped.")
@click.option(
    "--every",
    type=click.FloatRange(0.1, 3600),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How often to look for work, with --follow.",
)
@click.option("--monitor", type=MONITOR, help="Where to serve /health and /metrics, with --follow.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each step.")
def keep(
    site: str,
    bundles: str | None,
    kubo: str | None,
    deployment: Path,
    rpc: Sequence[str],
    tallies: Sequence[Path],
    keystore: Path,
    password_file: Path | None,
    max_fee_gwei: Decimal,
    renter: str | None,
    at_once: bool,
    follow: bool,
    every: float,
    monitor: tuple[str, int] | None,
    as_json: bool,
) -> int:
    """Run the keeper, which gets a site's bookings paid or refunded.

    It submits the meters' signed tallies to the market, and ends what has timed out. It claims a running
    booking once a day, and a finished one as soon as its last hour is published. An hour that is not claimed
    within seven days is never paid.
    """
    if monitor and not follow:
        raise click.UsageError("--monitor goes with --follow.")
    if not (source := open_source(bundles, kubo)) and not tallies:
        raise click.UsageError("Say where the tallies are: give --bundles, --kubo or --tallies.")
    contracts = Contracts.open(deployment, rpc)
    contracts.registry.site(site)
    wallet = open_wallet(contracts, keystore, password_file, max_fee_gwei)
    keeper = Keeper(contracts, wallet, site, source, renter, tallies)

    def one_round() -> list[Step]:
        return print_steps(keeper.round(thorough=not follow, at_once=at_once), as_json)

    if follow:
        contracts.node.be_brief()
        stop = start_service("text")
        click.echo(f"Keeping {site} until stopped.", err=True)
        keep_until(stop, keeper, one_round, every, monitor)
        return 0
    try:
        steps = one_round()
    finally:
        for problem in keeper.problems():
            click.echo(f"Warning: {problem}", err=True)
    if not (steps or as_json):
        click.echo("Nothing to do.")
    return 2 if any(step.error for step in steps) else 0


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
    """Manage the bond for a site's bookings, and vouch for its keys."""


@bond.command("show", epilog=example("sledger bond show IAD-4"))
@site_argument
@reads
def show_bond(contracts: Contracts, site: str, as_json: bool) -> None:
    """Show a site's bond, and whether its provider vouches for the listed keys.

    The bonds of any former providers follow.
    """
    contracts.registry.site(site)
    market, latest = contracts.market, contracts.market.bond(site)
    others = [each for each in market.providers(site) if each != latest.provider] if market.is_current else []
    former = [bond.fields() for each in others if (bond := market.bond(site, each)).since]
    fields = _bond_fields(contracts, site, latest)
    print_fields(fields | {"formerBonds": former} if as_json else fields, as_json)
    if former and not as_json:
        click.echo("\nFormer providers:")
        print_table(former)


@bond.command(epilog=example("sledger bond add IAD-4 5000 --keystore operator.json"))
@site_argument
@click.argument("amount", type=DOLLARS)
@acts_as(Provider, _bond)
def add(provider: Provider, site: str, amount: int) -> None:
    """Move AMOUNT dollars from your vault balance to the bond. For the operator.

    Your first bond at a site also vouches for the keys that it has then. For later keys, there is
    `sledger bond vouch`.
    """
    provider.add_bond(site, amount)


@bond.command(epilog=example("sledger bond vouch IAD-4 --keystore operator.json"))
@site_argument
@click.option("--yes", is_flag=True, help="Vouch without being asked.")
@acts_as(Provider, _bond)
def vouch(provider: Provider, site: str, yes: bool) -> None:
    """Accept the site's new custodian key and meter keys. For the operator.

    A machine takes no bookings until you vouch for its meter key and for the custodian key. Those keys can
    cost you your bond, so check that each key in the list is your own.
    """
    if not (new := unvouched(provider.contracts, site, provider.address)).keys:
        return
    click.echo(f"{provider.address} has not vouched for these keys of {site}:", err=True)
    for address, role in new.keys.items():
        click.echo(f"  {address}  {role}", err=True)
    confirm("Are they all yours?", yes)
    provider.vouch(site, new)


@bond.command(epilog=example("sledger bond disown IAD-4 0xKEY --keystore operator.json"))
@site_argument
@click.argument("key", type=ADDRESS)
@acts_as(Provider, _bond)
def disown(provider: Provider, site: str, key: str) -> None:
    """Stop new posts by a custodian KEY from slashing your bond, for example after its theft.

    What it has already posted can still be challenged. While it is the site's key, there are no new bookings.
    """
    provider.disown(site, key)


@bond.command(epilog=example("sledger bond unbond IAD-4 --keystore operator.json"))
@site_argument
@click.argument("amount", type=DOLLARS, required=False)
@acts_as(Provider, _bond)
def unbond(provider: Provider, site: str, amount: int | None) -> None:
    """Start taking AMOUNT dollars out of the bond, or all that no booking reserves.

    `sledger bond collect` frees the money after a cool-down, which is eight days by default. If other money
    is already waiting, its cool-down starts again.
    """
    provider.unbond(site, amount)


@bond.command(epilog=example("sledger bond collect IAD-4 --keystore operator.json"))
@site_argument
@acts_as(Provider, _bond)
def collect(provider: Provider, site: str) -> None:
    """Move unbonded money to the provider's vault balance, once its cool-down is over.

    Anyone may send this.
    """
    provider.collect_bond(site)


@bond.command(epilog=example("sledger bond evict IAD-4 --keystore operator.json"))
@site_argument
@acts_as(Provider, _bond)
def evict(provider: Provider, site: str) -> None:
    """End a former operator's bookings, and start returning their bond to them.

    Anyone may send this, and the keeper does so by itself. The new operator can put up a bond at any time.
    """
    provider.evict_bond(site)


@bond.command(epilog=example("sledger bond agent IAD-4 0xAGENT --keystore operator.json"))
@site_argument
@click.argument("address", type=ADDRESS, required=False)
@click.option("--dismiss", is_flag=True, help="Remove the agent.")
@acts_as(Provider, _bond)
def agent(provider: Provider, site: str, address: str | None, dismiss: bool) -> None:
    """Name an agent: a key that quotes and starts leases, and ends bookings, for you.

    The agent cannot withdraw your money. A rental that it ends costs your bond the penalty.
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
        "sledger offer set IAD-4 H100 --node-url https://gpus.example.com --keystore operator.json",
    ),
)
@site_argument
@click.argument("model")
@click.option(
    "--capacity", type=click.IntRange(0, 2**32 - 1), help="How many GPUs you offer. Zero stops new bookings."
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
@click.option(
    "--notice",
    type=NOTICE,
    help="How long a rental runs on after its renter cancels, from 0h to 72h. For a new offer, 24h.",
)
@click.option(
    "--node-url", type=NODE_URL_OR_NONE, help="Where renters reach your node. Give '' to remove it."
)
@acts_as(Provider, _offer)
def set_offer(
    provider: Provider,
    site: str,
    model: str,
    capacity: int | None,
    rate: int | None,
    floor: int | None,
    ceiling: int | None,
    target: int,
    max_term: int,
    leases_only: bool,
    day_discount: int,
    week_discount: int | None,
    notice: int | None,
    node_url: str | None,
) -> None:
    """Offer the site's machines of MODEL for rent.

    With --capacity, this replaces the earlier offer's capacity, prices, terms and discounts. The notice and
    the node's URL stay until you change them, and you can change those two alone. Existing bookings keep
    their rates and their notice.
    """
    if capacity is None:
        source = click.get_current_context().get_parameter_source
        earlier = provider.market.offer_of(site, provider.address, model)
        is_priced = any(source(name) is not ParameterSource.DEFAULT for name in _POLICY_OPTIONS)
        if not earlier or is_priced or (notice, node_url) == (None, None):
            raise click.UsageError(
                "Give --capacity, unless you change only an earlier offer's --notice or --node-url."
            )
        policy = earlier.policy
    else:
        if floor is None and ceiling is None:
            floor = ceiling = rate
        if floor is None or ceiling is None:
            raise click.UsageError("Give --rate for a fixed price, or both --floor and --ceiling.")
        discounts = day_discount, day_discount if week_discount is None else week_discount
        policy = Policy(capacity, floor, ceiling, target, 0 if leases_only else max_term, *discounts)
    provider.set_offer(site, model, policy, rate or 0, notice_hours=notice, node_url=node_url)


@offer.command("list", epilog=example("sledger offer list --site IAD-4"))
@click.option("--site", type=ID, help="Show only this site's offers.")
@price_index_option
@reads
def list_offers(contracts: Contracts, site: str | None, index: str | None, as_json: bool) -> None:
    """Show the offers, with their current rates and their providers' records.

    A record counts the rental hours that were settled and missed, at all of the provider's sites. A provider
    can rent to itself, so a high count of settled hours proves little.

    `sledger machine list` shows a site's machines.
    """
    prices = prices_in(index, contracts) if index else {}
    rows = [
        contracts.market.offer_fields(each)
        | {"indexUsd": micro_dollars(prices[each.model].rate) if each.model in prices else None}
        for each in contracts.market.standing_offers()
        if site in (None, each.site)
    ]
    print_list("offers", rows, as_json)
