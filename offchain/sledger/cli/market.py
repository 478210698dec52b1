"""`sledger market`, `vault`, `bond` and `offer`."""

from pathlib import Path

import click

from sledger.audit.prices import prices_in
from sledger.audit.reading import require_source
from sledger.audit.verifier import open_source
from sledger.cli.chain import Result, acts_as, print_steps, reads, sends_as_anyone, site_argument
from sledger.cli.keystores import unlock
from sledger.cli.options import (
    ADDRESS,
    DOLLARS,
    DURATION,
    ID,
    PATH,
    PERCENT,
    RATE,
    example,
    from_environment,
    group_with_example,
    password_option,
    price_index_option,
    source_options,
    whole_hours,
)
from sledger.cli.output import print_fields, print_list, printable
from sledger.cli.services import start_service
from sledger.errors import SledgerError
from sledger.governance.sending import Plan
from sledger.market import Contracts, Policy, Provider, Renter
from sledger.market.keeper import Keeper
from sledger.market.parties import plan_mint
from sledger.protocol.units import micro_dollars, percent


@group_with_example("sledger market terms")
def market() -> None:
    """Show the market's terms and prices, or run its keeper."""


@market.command(epilog=example("sledger market terms"))
@reads
def terms(contracts: Contracts, as_json: bool) -> None:
    """Show what was fixed at deployment."""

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
    """Show the price index of the sites that you have audited. Nothing settles on it."""
    print_list("prices", [price.fields() for price in prices_in(index, contracts).values()], as_json)


@market.command(epilog=example("sledger market keep IAD-4 --bundles bundles --keystore keeper.json --follow"))
@site_argument
@source_options
@click.option("--keystore", type=PATH, required=True, help="A key of its own, which needs only gas.")
@password_option
@click.option("--renter", type=ADDRESS, help="Look after only this account's bookings.")
@click.option("--follow", is_flag=True, help="Go on until stopped.")
@click.option(
    "--every", type=click.FloatRange(0.1, 3600), default=60, metavar="SECONDS", help="For --follow."
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each step.")
def keep(
    site: str,
    bundles: str | None,
    kubo: str | None,
    deployment: Path,
    rpc: str,
    keystore: Path,
    password_file: Path | None,
    renter: str | None,
    follow: bool,
    every: float,
    as_json: bool,
) -> int:
    """Submit a site's evidence, and trigger its timeouts. An hour that is not proved in a day is not paid."""
    source, contracts = require_source(open_source(bundles, kubo)), Contracts.open(deployment, rpc)
    contracts.registry.site(site)
    keeper = Keeper(contracts, unlock(keystore, password_file), site, source, renter)
    if not follow:
        steps = print_steps(keeper.round(), as_json)
        if not (steps or as_json):
            click.echo("Nothing to do.")
        return 2 if any(step.error for step in steps) else 0
    stop = start_service("text")
    click.echo(f"Keeping {site} until stopped.", err=True)
    while True:
        try:
            print_steps(keeper.round(), as_json)
        except SledgerError as error:
            click.echo(f"Error: {printable(str(error))} It will be tried again.", err=True)
        if stop.wait(every):
            return 0


@group_with_example("sledger vault deposit 100 --keystore renter.json")
def vault() -> None:
    """Put money into the market, and take it out."""


@vault.command("show", epilog=example("sledger vault show 0xACCOUNT"))
@click.argument("account", type=ADDRESS)
@reads
def show_balance(contracts: Contracts, account: str, as_json: bool) -> None:
    """Show what an account has free, and what is locked in its bookings and bonds."""
    print_fields(contracts.market.balance(account).fields(), as_json)


@vault.command(epilog=example("sledger vault deposit 100 --keystore renter.json"))
@click.argument("amount", type=DOLLARS)
@click.option("--permit", is_flag=True, help="Sign a permit in place of an approval, and save a transaction.")
@acts_as(Renter)
def deposit(party: Renter, amount: int, permit: bool) -> Result:
    """Deposit AMOUNT dollars of the stablecoin."""
    party.deposit(amount, permit=permit)
    return lambda _: party.market.balance(party.address).fields()


@vault.command(epilog=example("sledger vault withdraw --keystore provider.json"))
@click.argument("amount", type=DOLLARS, required=False)
@click.option("--to", type=ADDRESS, help="By default, your own address.")
@acts_as(Renter)
def withdraw(party: Renter, amount: int | None, to: str | None) -> Result:
    """Withdraw AMOUNT dollars, or all that is not locked."""
    party.withdraw(amount, to)
    return lambda _: party.market.balance(party.address).fields()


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
    """Show a site's bond, what its bookings reserve, and what is leaving."""
    contracts.registry.site(site)
    print_fields(contracts.market.bond(site).fields(), as_json)


@bond.command(epilog=example("sledger bond add IAD-4 5000 --keystore operator.json"))
@site_argument
@click.argument("amount", type=DOLLARS)
@acts_as(Provider)
def add(provider: Provider, site: str, amount: int) -> Result:
    """Bond AMOUNT dollars of your balance in the vault. For the site's operator."""
    provider.add_bond(site, amount)
    return _bond_of(provider, site)


@bond.command(epilog=example("sledger bond unbond IAD-4 --keystore operator.json"))
@site_argument
@click.argument("amount", type=DOLLARS, required=False)
@acts_as(Provider)
def unbond(provider: Provider, site: str, amount: int | None) -> Result:
    """Start the cool-down of AMOUNT dollars, or of all that is free. What was leaving starts again too."""
    provider.unbond(site, amount)
    return _bond_of(provider, site)


@bond.command(epilog=example("sledger bond collect IAD-4 --keystore operator.json"))
@site_argument
@acts_as(Provider)
def collect(provider: Provider, site: str) -> Result:
    """Move what has cooled down to the provider's free balance. Anyone may."""
    provider.collect_bond(site)
    return _bond_of(provider, site)


@bond.command(epilog=example("sledger bond evict IAD-4 --keystore operator.json"))
@site_argument
@acts_as(Provider)
def evict(provider: Provider, site: str) -> Result:
    """Start a former operator's bond on its way back to them. Once it is collected, the new one can bond."""
    provider.evict_bond(site)
    return _bond_of(provider, site)


@bond.command(epilog=example("sledger bond agent IAD-4 0xAGENT --keystore operator.json"))
@site_argument
@click.argument("address", type=ADDRESS, required=False)
@click.option("--dismiss", is_flag=True, help="Have no agent.")
@acts_as(Provider)
def agent(provider: Provider, site: str, address: str | None, dismiss: bool) -> Result:
    """Name a key that quotes, reports readiness and ends leases for you. It cannot move your money."""
    if bool(address) == dismiss:
        raise click.UsageError("Give either the agent's address or --dismiss.")
    provider.set_agent(site, address)
    return _bond_of(provider, site)


def _bond_of(provider: Provider, site: str) -> Result:
    return lambda _: provider.market.bond(site).fields()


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
@acts_as(Provider)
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
@price_index_option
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
