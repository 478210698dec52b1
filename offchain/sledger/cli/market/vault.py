"""`sledger vault`."""

import click

from sledger.chain.contracts import Contracts
from sledger.cli.chain import Plan, plan_one, reads, sends_as_anyone
from sledger.cli.market.shared import Result, acts_as
from sledger.cli.options import ADDRESS, DOLLARS, example, group_with_example
from sledger.cli.output import print_fields
from sledger.errors import InputError
from sledger.market import Renter
from sledger.protocol.units import dollars
from sledger.system.clock import DEVELOPMENT_CHAINS


@group_with_example("sledger vault deposit 100 --keystore renter.json")
def vault() -> None:
    """Put money into the market, and take it out."""


@vault.command(epilog=example("sledger vault show 0xACCOUNT"))
@click.argument("account", type=ADDRESS)
@reads
def show(contracts: Contracts, account: str, as_json: bool) -> None:
    """Show what an account has free, and what is locked in its bookings and bonds."""
    print_fields(contracts.market.balance(account).fields(), as_json)


@vault.command(epilog=example("sledger vault deposit 100 --keystore renter.json"))
@click.argument("amount", type=DOLLARS)
@click.option("--permit", is_flag=True, help="Sign a permit in place of an approval, and save a transaction.")
@acts_as("Renter")
def deposit(party: Renter, amount: int, permit: bool) -> Result:
    """Deposit AMOUNT dollars of the stablecoin."""
    party.deposit(amount, permit=permit)
    return lambda _: party.market.balance(party.address).fields()


@vault.command(epilog=example("sledger vault withdraw --keystore provider.json"))
@click.argument("amount", type=DOLLARS, required=False)
@click.option("--to", type=ADDRESS, help="By default, your own address.")
@acts_as("Renter")
def withdraw(party: Renter, amount: int | None, to: str | None) -> Result:
    """Withdraw AMOUNT dollars, or all that is not locked."""
    party.withdraw(amount, to)
    return lambda _: party.market.balance(party.address).fields()


@vault.command(epilog=example("sledger vault mint 100 --keystore renter.json"))
@click.argument("amount", type=DOLLARS)
@sends_as_anyone
def mint(contracts: Contracts, sender: str, amount: int) -> Plan:
    """On a development chain, give yourself AMOUNT of the test token to deposit."""
    if contracts.deployment.chain_id not in DEVELOPMENT_CHAINS:
        raise InputError("This is not a development chain, so it has no test token.")
    call = contracts.settlement.token().functions.mint(sender, amount)
    return plan_one(f"Mint {dollars(amount):,} test dollars", call, sender)
