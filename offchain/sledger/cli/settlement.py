"""`sledger settlement`."""

from typing import Any

import click

from sledger.billing import settlement as billing
from sledger.chain.contracts import Contracts
from sledger.chain.settlement import Terms
from sledger.cli.chain import reads, sends, sends_as_anyone, site_argument
from sledger.cli.options import ADDRESS, DAY, DOLLARS, PERCENT, example, group_with_example, range_options
from sledger.cli.output import print_fields, print_list
from sledger.governance.sending import Plan
from sledger.protocol.units import MAX_WATTS, day_name, day_of, dollars, percent


@group_with_example("sledger settlement show IAD-4 --month 2026-09")
def settlement() -> None:
    """Pay for a site's days, and see where the money went."""


@settlement.command(epilog=example("sledger settlement show IAD-4 --month 2026-09"))
@site_argument
@range_options
@reads
def show(contracts: Contracts, site: str, since: int, until: int, as_json: bool) -> None:
    """Show what each day billed, received and paid out."""
    days = billing.invoiced_days(contracts, site, since, until)
    print_list("days", [day.fields() for day in days], as_json)


@settlement.command(epilog=example("sledger settlement terms IAD-4 --day 2026-09-27"))
@site_argument
@click.option("--day", type=DAY, help="By default today, or the first day that has terms if that is later.")
@reads
def terms(contracts: Contracts, site: str, day: int | None, as_json: bool) -> None:
    """Show how a day's receipts are split."""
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
@site_argument
@click.option("--owner", type=ADDRESS, required=True, help="Gets what is left after power and the fee.")
@click.option("--power-payee", type=ADDRESS, required=True, help="Is paid for power, before anyone else.")
@click.option("--tariff", type=DOLLARS, required=True, help="The price of power, in dollars per kWh.")
@click.option(
    "--max-wh",
    type=click.IntRange(0, MAX_WATTS),
    required=True,
    help="The most watt-hours that are paid for, per machine and hour.",
)
@click.option("--fee-payee", type=ADDRESS, required=True, help="Gets the fee.")
@click.option(
    "--fee", "fee_bps", type=PERCENT, required=True, help="A percentage of what is left after power."
)
@click.option("--from", "day", type=DAY, help="The first day. The default is the earliest: tomorrow.")
@sends
def set_terms(contracts: Contracts, site: str, day: int | None, max_wh: int, **terms: Any) -> Plan:
    """Set how a site's receipts are split. For governance.

    The new terms replace any that have not begun.
    """
    return billing.set_terms(contracts, site, Terms(max_wh_per_machine_hour=max_wh, **terms), day)


@settlement.command(
    epilog=example("sledger settlement pay IAD-4 4,924.80 --month 2026-09 --keystore tenant.json")
)
@site_argument
@click.argument("amount", type=DOLLARS)
@range_options
@click.option("--overpay", is_flag=True, help="Allow more than is unpaid, and put the rest on the last day.")
@sends_as_anyone
def pay(contracts: Contracts, sender: str, **payment: Any) -> Plan:
    """Pay AMOUNT dollars in the stablecoin. The oldest unpaid day is paid first."""
    return billing.pay(contracts, sender, **payment)


@settlement.command(epilog=example("sledger settlement close IAD-4 --keystore anyone.json"))
@site_argument
@range_options
@sends_as_anyone
def close(contracts: Contracts, sender: str, site: str, since: int, until: int) -> Plan:
    """Close finished days, and credit their receipts to the payees.

    It also recounts each closed day that has had an hour voided since.
    """
    return billing.close_days(contracts, sender, site, since, until)


@settlement.command(epilog=example("sledger settlement credit 0xOWNER"))
@click.argument("payee", type=ADDRESS)
@reads
def credit(contracts: Contracts, payee: str, as_json: bool) -> None:
    """Show what a payee can withdraw."""
    print_fields({"payee": payee, "creditUsd": dollars(contracts.settlement.credit(payee))}, as_json)


@settlement.command(epilog=example("sledger settlement withdraw --keystore owner.json"))
@click.option("--to", type=ADDRESS, help="Where the money goes. By default, the payee's own address.")
@sends_as_anyone
def withdraw(contracts: Contracts, sender: str, to: str | None) -> Plan:
    """Withdraw all of your credit, from every site."""
    return billing.withdraw(contracts, sender, to)
