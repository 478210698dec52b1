"""`sledger settlement`."""

import click

from sledger.chain.contracts import Contracts
from sledger.cli.chain import Plan, plan_one, reads, sends_as_anyone, sends_in_a_role
from sledger.cli.options import ADDRESS, DAY, DOLLARS, ID, PERCENT, example, group_with_example, range_options
from sledger.cli.output import print_fields, print_list
from sledger.errors import InputError
from sledger.governance.settling import closing_actions, invoiced_days, payment_actions, spread
from sledger.protocol.fields import pack_id
from sledger.protocol.units import MAX_WATTS, YEAR_10000, day_name, day_of, dollars, money, percent

_site = click.argument("site", type=ID)


@group_with_example("sledger settlement show IAD-4 --month 2026-09")
def settlement() -> None:
    """Pay for a site's days, and see where the money went."""


@settlement.command(epilog=example("sledger settlement show IAD-4 --month 2026-09"))
@_site
@range_options
@reads
def show(contracts: Contracts, site: str, since: int, until: int, as_json: bool) -> None:
    """Show each day's gross, what was received, the gap, and the split."""
    days = invoiced_days(contracts, site, since, until)
    print_list("days", [day.fields() for day in days], as_json)


@settlement.command(epilog=example("sledger settlement terms IAD-4 --day 2026-09-27"))
@_site
@click.option("--day", type=DAY, help="By default today, or the first with terms.")
@reads
def terms(contracts: Contracts, site: str, day: int | None, as_json: bool) -> None:
    """Show the terms of a day."""
    day = day or max(day_of(contracts.node.time()), contracts.settlement.first_day(site) or 0)
    found = contracts.settlement.terms(site, day)
    fields = {
        "day": day_name(day),
        "owner": found.owner,
        "powerPayee": found.power_payee,
        "tariffUsdPerKwh": dollars(found.tariff),
        "maxWhPerMachineHour": found.max_wh_per_machine_hour,
        "feePayee": found.fee_payee,
        "feePercent": percent(found.fee_bps),
    }
    print_fields(fields, as_json)


@settlement.command(
    epilog=example(
        "sledger settlement set-terms IAD-4 --owner 0xOWNER --power-payee 0xHOST --tariff 0.11 --max-wh 4000"
        " --fee-payee 0xMANAGER --fee 15 --keystore governance.json"
    )
)
@_site
@click.option("--owner", type=ADDRESS, required=True, help="Gets what is left.")
@click.option("--power-payee", type=ADDRESS, required=True, help="Gets the power line, first.")
@click.option("--tariff", type=DOLLARS, required=True, help="Dollars per kWh.")
@click.option(
    "--max-wh", type=click.IntRange(0, MAX_WATTS), required=True, help="The most for a machine and hour."
)
@click.option("--fee-payee", type=ADDRESS, required=True)
@click.option("--fee", type=PERCENT, required=True, help="Percent of what is left after the power line.")
@click.option("--from", "day", type=DAY, help="The first day. At the earliest, and by default, tomorrow.")
@sends_in_a_role
def set_terms(
    contracts: Contracts,
    site: str,
    owner: str,
    power_payee: str,
    tariff: int,
    max_wh: int,
    fee_payee: str,
    fee: int,
    day: int | None,
) -> Plan:
    """Say how a site's receipts are split, in place of any terms that have not begun. For governance."""
    if tariff > 100 * 10**6:
        raise InputError("--tariff is above the limit of $100. Give dollars per kWh, like 0.11.")
    bond = contracts.market.bond(site) if contracts.has_market else None
    if bond and (bond.amount or bond.newest_booking):
        raise InputError(f"{site} is on the market, and would be paid twice. Its provider must unbond first.")
    call = contracts.settlement.functions.setTerms(
        pack_id(site), day or 0, (owner, tariff, max_wh, fee, power_payee, fee_payee)
    )
    first = f"{money(tariff)} a kWh to {power_payee}, {percent(fee)}% to {fee_payee}"
    return plan_one(
        f"Set the terms of {site}: {first}, the rest to {owner}", call, contracts.registry.owner()
    )


@settlement.command(
    epilog=example("sledger settlement pay IAD-4 4,924.80 --month 2026-09 --keystore tenant.json")
)
@_site
@click.argument("amount", type=DOLLARS)
@range_options
@click.option(
    "--overpay", is_flag=True, help="Put what the gaps do not need on the last day, as for supplements."
)
@sends_as_anyone
def pay(
    contracts: Contracts, sender: str, site: str, amount: int, since: int, until: int, overpay: bool
) -> Plan:
    """Pay AMOUNT dollars in the stablecoin. It fills the days' gaps, oldest first."""
    if (since, until) == (0, YEAR_10000):
        raise click.UsageError("Say which days it is for, with --month, --day, or --from and --until.")
    payments = spread(amount, invoiced_days(contracts, site, since, until), overpay=overpay)
    return Plan(payment_actions(contracts, site, sender, payments), sender)


@settlement.command(epilog=example("sledger settlement close IAD-4 --keystore anyone.json"))
@_site
@range_options
@sends_as_anyone
def close(contracts: Contracts, sender: str, site: str, since: int, until: int) -> Plan:
    """Close every day that can be, so that its receipts are credited. Also takes out hours voided since."""
    days = invoiced_days(contracts, site, since, until)
    actions = list(closing_actions(contracts, site, days))
    if not actions and len(days) == 1 and not days[0].closed:
        # The contract's refusal says when it can be.
        contracts.node.call(contracts.settlement.functions.closeDay(pack_id(site), days[0].start))
    return Plan(actions, sender)


@settlement.command(epilog=example("sledger settlement credit 0xOWNER"))
@click.argument("payee", type=ADDRESS)
@reads
def credit(contracts: Contracts, payee: str, as_json: bool) -> None:
    """Show what a payee can withdraw."""
    amount = contracts.settlement.credit(payee)
    print_fields({"payee": payee, "creditUsd": dollars(amount)}, as_json)


@settlement.command(epilog=example("sledger settlement withdraw --keystore owner.json"))
@click.option("--to", type=ADDRESS, help="By default, the payee's own address.")
@sends_as_anyone
def withdraw(contracts: Contracts, sender: str, to: str | None) -> Plan:
    """Take all of your credit, from every site."""
    amount = contracts.settlement.credit(sender)
    if not amount:
        raise InputError(
            f"{sender} has no credit. A day's receipts are credited by `sledger settlement close`."
        )
    call = contracts.settlement.functions.withdraw(to or sender)
    return plan_one(f"Withdraw {money(amount)} to {to or sender}", call, sender)
