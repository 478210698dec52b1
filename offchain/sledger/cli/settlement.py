"""`sledger settlement`."""

from typing import Any

import click

from sledger.audit.reading import open_source
from sledger.billing import collecting
from sledger.billing import settlement as billing
from sledger.chain.contracts import Contracts
from sledger.chain.settlement import Terms
from sledger.cli.chain import reads, sends, sends_as_anyone, site_argument
from sledger.cli.options import (
    ADDRESS,
    DAY,
    DOLLARS,
    ID_OR_ADDRESS,
    PERCENT,
    example,
    fetch_options,
    group_with_example,
    range_options,
)
from sledger.cli.output import print_fields, print_list, warn
from sledger.governance.sending import Plan, in_order
from sledger.protocol.units import MAX_WATTS, day_name, day_of, dollars, percent


@group_with_example("sledger settlement show IAD-4 --month 2026-09")
def settlement() -> None:
    """Set a site's terms, pay for its days, and withdraw."""


@settlement.command(epilog=example("sledger settlement show IAD-4 --month 2026-09"))
@site_argument
@range_options
@reads
def show(contracts: Contracts, site: str, since: int, until: int, as_json: bool) -> None:
    """Show each day's rent, what was paid for it, and how that was split.

    It counts only posted hours and payments by the day. `sledger statement days` also counts supplements,
    corrections and invoices.
    """
    days = billing.days_with_terms(contracts, site, since, until)
    print_list("days", [day.fields() for day in days], as_json)


@settlement.command(epilog=example("sledger settlement terms IAD-4 --day 2026-09-27"))
@site_argument
@click.option("--day", type=DAY, help="By default today, or the first day that has terms if that is later.")
@reads
def terms(contracts: Contracts, site: str, day: int | None, as_json: bool) -> None:
    """Show a site's terms: who is paid for power, who gets the fee, and who gets the rest."""
    contracts.registry.site(site)
    day = day or max(day_of(contracts.node.time()), contracts.settlement.first_day(site) or 0)
    found = contracts.settlement.terms(site, day)
    fields: dict[str, object] = {
        "day": day_name(day),
        "owner": found.owner,
        "powerPayee": found.power_payee,
        "tariffUsdPerKwh": dollars(found.tariff),
        "maxWhPerMachineHour": found.max_wh_per_machine_hour,
        "feePayee": found.fee_payee,
        "feePercent": percent(found.fee_bps),
    }
    if contracts.has_invoices:
        issuer, tax_payee, _ = contracts.invoicing.site(site)
        fields |= {"issuer": issuer, "taxPayee": tax_payee}
    print_fields(fields, as_json)


@settlement.command(
    epilog=example(
        "sledger settlement set-terms IAD-4 --owner 0xOWNER --power-payee 0xHOST --tariff 0.11 --max-wh 4000"
        " --fee-payee 0xMANAGER --fee 15 --keystore governance.json"
    )
)
@site_argument
@click.option("--owner", type=ADDRESS, required=True, help="Who gets what power and the fee leave.")
@click.option("--power-payee", type=ADDRESS, required=True, help="Who is paid for power, which comes first.")
@click.option("--tariff", type=DOLLARS, required=True, help="The price of power, in dollars per kWh.")
@click.option(
    "--max-wh",
    type=click.IntRange(0, MAX_WATTS),
    required=True,
    help="The most watt-hours that are paid for, per machine and hour.",
)
@click.option("--fee-payee", type=ADDRESS, required=True, help="Who gets the manager's fee.")
@click.option(
    "--fee", "fee_bps", type=PERCENT, required=True, help="The fee, as a percentage of what power leaves."
)
@click.option("--from", "day", type=DAY, help="The first day. By default, the earliest that is allowed.")
@click.option(
    "--issuer", type=ADDRESS, help="Also name who issues invoices. The site is then paid by invoice."
)
@sends
def set_terms(
    contracts: Contracts, site: str, day: int | None, issuer: str | None, max_wh: int, **terms: Any
) -> Plan:
    """Set how a site's income is split between power, a fee and its owner. For governance.

    A site's first terms apply from its first day. Later terms need 30 days' notice, and replace any that are
    still waiting to begin.
    """
    return billing.set_terms(
        contracts, site, Terms(max_wh_per_machine_hour=max_wh, **terms), day, issuer, warn
    )


@settlement.command(epilog=example("sledger settlement set-issuer IAD-4 0xISSUER --safe-file issuer.json"))
@site_argument
@click.argument("issuer", type=ADDRESS)
@sends
def set_issuer(contracts: Contracts, site: str, issuer: str) -> Plan:
    """Name who issues a site's invoices. For governance.

    The site is then paid by invoice, starting after the last day that was paid with `sledger settlement pay`.
    """
    return billing.set_issuer(contracts, site, issuer, warn)


@settlement.command(epilog=example("sledger settlement set-tax-payee IAD-4 0xTAX --safe-file tax.json"))
@site_argument
@click.argument("payee", type=ADDRESS)
@sends
def set_tax_payee(contracts: Contracts, site: str, payee: str) -> Plan:
    """Name who gets the tax on a site's invoices. A change needs 30 days' notice. For governance."""
    return billing.set_tax_payee(contracts, site, payee)


@settlement.command(
    epilog=example("sledger settlement pay IAD-4 4,924.80 --month 2026-09 --keystore tenant.json")
)
@site_argument
@click.argument("amount", type=DOLLARS)
@range_options
@click.option("--overpay", is_flag=True, help="Allow more than is unpaid, and put the rest on the last day.")
@sends_as_anyone
def pay(contracts: Contracts, sender: str, **payment: Any) -> Plan:
    """Pay AMOUNT dollars to a site that is paid by the day. The oldest unpaid day comes first."""
    return billing.pay(contracts, sender, **payment)


@settlement.command(epilog=example("sledger settlement close IAD-4 --keystore anyone.json"))
@site_argument
@range_options
@sends_as_anyone
def close(contracts: Contracts, sender: str, site: str, since: int, until: int) -> Plan:
    """Close finished days, and credit what was paid for them to the payees. Anyone can."""
    return billing.close_days(contracts, sender, site, since, until)


@settlement.command(epilog=example("sledger settlement credit 0xOWNER"))
@click.argument("payee", type=ADDRESS)
@reads
def credit(contracts: Contracts, payee: str, as_json: bool) -> None:
    """Show what has been credited to a payee. `sledger statement owner` adds what it can still collect."""
    print_fields({"payee": payee, "creditUsd": dollars(contracts.settlement.credit(payee))}, as_json)


@settlement.command(epilog=example("sledger settlement withdraw --bundles bundles --keystore owner.json"))
@click.option("--to", type=ADDRESS, help="Where the money goes. By default, the payee's own address.")
@fetch_options
@sends_as_anyone
def withdraw(
    contracts: Contracts, sender: str, to: str | None, bundles: str | None, kubo: str | None
) -> Plan:
    """Withdraw all of your money, from every site.

    It first collects your machines' parts of paid invoices, for which it needs --bundles or --kubo.
    """
    return collecting.withdraw(contracts, sender, sender, to, open_source(bundles, kubo), warn)


@settlement.command(
    epilog=example("sledger settlement push 0xOWNER --bundles bundles --keystore anyone.json")
)
@click.argument("payee", type=ADDRESS)
@fetch_options
@sends_as_anyone
def push(contracts: Contracts, sender: str, payee: str, bundles: str | None, kubo: str | None) -> Plan:
    """Withdraw for a payee, to its own address. Anyone can, so a payee can be an exchange or a contract."""
    return collecting.withdraw(contracts, sender, payee, None, open_source(bundles, kubo), warn)


@settlement.command(
    epilog=example("sledger settlement collect IAD-4 --bundles bundles --keystore anyone.json")
)
@site_argument
@fetch_options
@sends_as_anyone
def collect(contracts: Contracts, sender: str, site: str, bundles: str | None, kubo: str | None) -> Plan:
    """Credit a site's payees with what tenants have paid on invoices, and apply credit notes. Anyone can."""
    contracts.registry.site(site)
    return in_order(collecting.Collector(contracts, open_source(bundles, kubo), site).actions(), sender)


@settlement.command(
    epilog=example("sledger settlement pay-debts CR-IAD4-07-04 --bundles bundles --keystore owner.json")
)
@click.argument("debtor", metavar="MACHINE|ADDRESS", type=ID_OR_ADDRESS)
@fetch_options
@sends_as_anyone
def pay_debts(contracts: Contracts, sender: str, debtor: str, bundles: str | None, kubo: str | None) -> Plan:
    """Pay a machine's debts: its unpaid power, and what it must give back after credit notes. Anyone can.

    To pay back the tax on credit notes, give the tax payee's address instead of a machine.
    """
    return collecting.pay_debts(contracts, sender, open_source(bundles, kubo), debtor)
