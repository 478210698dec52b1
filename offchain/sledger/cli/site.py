"""`sledger site` and `sledger ownership`."""

import click

from sledger.chain.contracts import Contracts
from sledger.chain.registry import Registry
from sledger.cli.chain import Plan, plan_one, reads, sends
from sledger.cli.options import ADDRESS, HOUR, ID, example, group_with_example
from sledger.cli.output import print_fields
from sledger.errors import InputError
from sledger.governance.enrolling import require_near
from sledger.protocol.fields import pack_id
from sledger.protocol.units import format_time


@group_with_example("sledger site show IAD-4")
def site() -> None:
    """Add a site, show it, or replace its operator."""


@site.command(epilog=example("sledger site add IAD-4 --operator 0xOPERATOR --key 0xKEY --safe-file add.json"))
@click.argument("site_id", metavar="SITE", type=ID)
@click.option("--operator", type=ADDRESS, required=True, help="Who logs status and may suspend the key.")
@click.option("--key", type=ADDRESS, required=True, help="The first custodian key.")
@click.option(
    "--first-hour", type=HOUR, help="The first hour to post. At the earliest, and by default, the next."
)
@sends
def add(registry: Registry, site_id: str, operator: str, key: str, first_hour: int | None) -> Plan:
    """List a site and name its first custodian key. For governance."""
    require_near(registry, first_hour or 0)
    call = registry.functions.addSite(pack_id(site_id), first_hour or 0, operator, key)
    return plan_one(f"Add the site {site_id}, with operator {operator} and key {key}", call, registry.owner())


@site.command(epilog=example("sledger site set-operator IAD-4 0xOPERATOR --keystore governance.json"))
@click.argument("site_id", metavar="SITE", type=ID)
@click.argument("operator", type=ADDRESS)
@sends
def set_operator(registry: Registry, site_id: str, operator: str) -> Plan:
    """Replace a site's operator. For governance."""
    call = registry.functions.setOperator(pack_id(site_id), operator)
    return plan_one(f"Make {operator} the operator of {site_id}", call, registry.owner())


@site.command(epilog=example("sledger site show IAD-4 --json"))
@click.argument("site_id", metavar="SITE", type=ID)
@reads
def show(contracts: Contracts, site_id: str, as_json: bool) -> None:
    """Show a site's accounts, and the next hour that it must post."""
    listed = contracts.registry.site(site_id)
    fields = {
        "site": site_id,
        "governance": contracts.registry.owner(),
        "operator": listed.operator,
        "key": listed.key,
        "suspended": listed.suspended,
        "nextKey": listed.next_key,
        "machinesEnrolled": listed.machine_count,
        "firstHour": format_time(listed.first_hour),
        "nextHour": format_time(contracts.ledger.next_hour(site_id)),
    }
    print_fields(fields, as_json)


@group_with_example("sledger ownership accept --safe-file accept.json")
def ownership() -> None:
    """Hand governance to another account, in two steps."""


@ownership.command(epilog=example("sledger ownership offer 0xSAFE --keystore governance.json"))
@click.argument("account", type=ADDRESS)
@sends
def offer(registry: Registry, account: str) -> Plan:
    """Offer governance to an account. Nothing changes until it accepts."""
    return plan_one(
        f"Offer governance to {account}", registry.functions.transferOwnership(account), registry.owner()
    )


@ownership.command(epilog=example("sledger ownership accept --safe-file accept.json"))
@sends
def accept(registry: Registry) -> Plan:
    """Become governance. For the account that it was offered to."""
    offered_to = registry.pending_owner()
    if offered_to is None:
        raise InputError("Governance is not on offer. Its holder must run `sledger ownership offer` first.")
    return plan_one("Accept governance of the Registry", registry.functions.acceptOwnership(), offered_to)
