"""`sledger owner`."""

from collections.abc import Sequence

import click

from sledger.chain.contracts import Contracts
from sledger.cli.chain import reads, sends, sends_as_anyone, site_argument
from sledger.cli.options import ADDRESS, ID, OWNER, SHARE, example, group_with_example
from sledger.cli.output import print_list
from sledger.governance import owners
from sledger.governance.sending import Plan
from sledger.protocol.invoices import share_percent
from sledger.protocol.units import YEAR_10000


@group_with_example("sledger owner list IAD-4")
def owner() -> None:
    """List who owns each machine, and sell a share."""


@owner.command(
    "set", epilog=example("sledger owner set CR-IAD4-07-04 0xFIRST=60 0xSECOND=40 --safe-file owners.json")
)
@click.argument("machine_id", metavar="MACHINE", type=ID)
@click.argument("shares", metavar="ADDRESS[=PERCENT]...", type=OWNER, nargs=-1, required=True)
@sends
def set_owners(contracts: Contracts, machine_id: str, shares: Sequence[tuple[str, int | None]]) -> Plan:
    """List a machine's owners on the chain. For governance.

    This can be done once. After that, only an owner can transfer its share. If the machine is already in
    service and its site has had terms for over a day, the owners are paid only for periods that start at
    least 30 days from now. A site with listed owners is paid by invoice.
    """
    try:
        whole = owners.whole_machine(list(shares))
    except ValueError as error:
        raise click.UsageError(f"The shares are wrong: {error}.") from None
    site = contracts.registry.machine(machine_id).site
    return Plan(owners.listing_actions(contracts, site, {machine_id: whole}), contracts.registry.owner())


@owner.command(epilog=example("sledger owner sell CR-IAD4-07-04 0xBUYER --share 25 --keystore owner.json"))
@click.argument("machine_id", metavar="MACHINE", type=ID)
@click.argument("buyer", type=ADDRESS)
@click.option(
    "--share", "parts", type=SHARE, help="A percentage of the whole machine. By default, all of yours."
)
@sends_as_anyone
def sell(contracts: Contracts, sender: str, machine_id: str, buyer: str, parts: int | None) -> Plan:
    """Transfer your share of a machine, from the next period on. Sledger does not handle its price."""
    if parts == 0:
        raise click.UsageError("--share must be above zero. Leave it out to transfer all of yours.")
    return owners.sell(contracts, sender, machine_id, buyer, parts)


@owner.command("list", epilog=example("sledger owner list IAD-4 --json"))
@site_argument
@reads
def list_owners(contracts: Contracts, site: str, as_json: bool) -> None:
    """Show who owns each machine.

    sharePercent applies to the next period that is invoiced. laterPercent is the share after every pending
    sale or listing has taken effect.
    """
    invoicing, machines = contracts.invoicing, sorted(contracts.registry.machines(site))
    latest = invoicing.standings(machines, YEAR_10000)
    present = invoicing.standings(machines, invoicing.site(site).next_start or contracts.node.time())
    rows = [
        {
            "machineId": name,
            "owner": address,
            "sharePercent": share_percent(present[name].owners.get(address, 0)),
            "laterPercent": share_percent(latest[name].owners.get(address, 0)),
        }
        for name in machines
        for address in present[name].owners | latest[name].owners
    ]
    print_list("owners", rows, as_json)
