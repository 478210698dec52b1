"""`sledger bond`."""

import click

from sledger.chain.contracts import Contracts
from sledger.cli.chain import reads
from sledger.cli.market.shared import Result, acts_as, site_argument
from sledger.cli.options import ADDRESS, DOLLARS, example, group_with_example
from sledger.cli.output import print_fields
from sledger.market import Provider


@group_with_example("sledger bond add IAD-4 5000 --keystore operator.json")
def bond() -> None:
    """Put up or take back the bond for a site's bookings."""


@bond.command(epilog=example("sledger bond show IAD-4"))
@site_argument
@reads
def show(contracts: Contracts, site: str, as_json: bool) -> None:
    """Show a site's bond, what its bookings reserve, and what is leaving."""
    contracts.registry.site(site)
    print_fields(contracts.market.bond(site).fields(), as_json)


@bond.command(epilog=example("sledger bond add IAD-4 5000 --keystore operator.json"))
@site_argument
@click.argument("amount", type=DOLLARS)
@acts_as("Provider")
def add(provider: Provider, site: str, amount: int) -> Result:
    """Bond AMOUNT dollars of your balance in the vault. For the site's operator."""
    provider.add_bond(site, amount)
    return _bond_of(provider, site)


@bond.command(epilog=example("sledger bond unbond IAD-4 --keystore operator.json"))
@site_argument
@click.argument("amount", type=DOLLARS, required=False)
@acts_as("Provider")
def unbond(provider: Provider, site: str, amount: int | None) -> Result:
    """Start the cool-down of AMOUNT dollars, or of all that is free. What was leaving starts again too."""
    provider.unbond(site, amount)
    return _bond_of(provider, site)


@bond.command(epilog=example("sledger bond collect IAD-4 --keystore operator.json"))
@site_argument
@acts_as("Provider")
def collect(provider: Provider, site: str) -> Result:
    """Move what has cooled down to the provider's free balance. Anyone may."""
    provider.collect_bond(site)
    return _bond_of(provider, site)


@bond.command(epilog=example("sledger bond evict IAD-4 --keystore operator.json"))
@site_argument
@acts_as("Provider")
def evict(provider: Provider, site: str) -> Result:
    """Start a former operator's bond on its way back to them. Once it is collected, the new one can bond."""
    provider.evict_bond(site)
    return _bond_of(provider, site)


@bond.command(epilog=example("sledger bond agent IAD-4 0xAGENT --keystore operator.json"))
@site_argument
@click.argument("address", type=ADDRESS, required=False)
@click.option("--dismiss", is_flag=True, help="Have no agent.")
@acts_as("Provider")
def agent(provider: Provider, site: str, address: str | None, dismiss: bool) -> Result:
    """Name a key that quotes, reports readiness and ends leases for you. It cannot move your money."""
    if bool(address) == dismiss:
        raise click.UsageError("Give either the agent's address or --dismiss.")
    provider.set_agent(site, address)
    return _bond_of(provider, site)


def _bond_of(provider: Provider, site: str) -> Result:
    return lambda _: provider.market.bond(site).fields()
