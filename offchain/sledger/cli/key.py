"""`sledger key`: a site's custodian keys."""

import click

from sledger.chain.contracts import Contracts
from sledger.chain.registry import CustodianKey, Registry, Site
from sledger.cli.chain import Plan, plan_one, reads, sends
from sledger.cli.options import ADDRESS, ID, TIME, example, group_with_example
from sledger.cli.output import print_list
from sledger.errors import InputError
from sledger.governance.enrolling import meter_keys_in_use
from sledger.protocol.fields import pack_id
from sledger.protocol.units import FINALITY, format_time

_CLOCK_SLACK = 300

_site = click.argument("site", type=ID)


@group_with_example("sledger key list IAD-4")
def key() -> None:
    """List, rotate, suspend and revoke custodian keys."""


@key.command("list", epilog=example("sledger key list IAD-4 --json"))
@_site
@reads
def list_keys(contracts: Contracts, site: str, as_json: bool) -> None:
    """Show every key that the site has had, and one that is named and has yet to accept."""
    registry = contracts.registry
    listed = registry.site(site)
    rows = [
        {
            "key": past.address,
            "state": _state(past, listed),
            "acceptedAt": format_time(past.accepted_at),
            "voidSince": past.void_since and format_time(past.void_since),
        }
        for past in registry.keys(site)
    ]
    if listed.next_key:
        rows.append({"key": listed.next_key, "state": "named", "acceptedAt": None, "voidSince": None})
    print_list("keys", rows, as_json)


def _state(custodian: CustodianKey, site: Site) -> str:
    if custodian.address == site.key:
        return "suspended" if site.suspended else "current"
    return "revoked" if custodian.void_since else "replaced"


@key.command(epilog=example("sledger key rotate IAD-4 0xNEWKEY --safe-file rotate.json"))
@_site
@click.argument("address", type=ADDRESS)
@sends
def rotate(registry: Registry, site: str, address: str) -> Plan:
    """Name the next key, which takes over when it accepts. For governance."""
    if machine_id := meter_keys_in_use(registry, site).get(address):
        raise InputError(f"{address} is a meter key of {machine_id}. Use `sledger keygen keystore`.")
    call = registry.functions.nameKey(pack_id(site), address)
    return plan_one(f"Name {address} as the next key of {site}", call, registry.owner())


@key.command(epilog=example("sledger key accept IAD-4 --keystore new-key.json"))
@_site
@sends
def accept(registry: Registry, site: str) -> Plan:
    """Take over as the named key. A custodian that holds the key does this by itself."""
    named = registry.site(site).next_key
    if named is None:
        raise InputError(f"No key is named for {site}. Governance must run `sledger key rotate` first.")
    return plan_one(f"Take over {site}", registry.functions.acceptKey(pack_id(site)), named)


@key.command(epilog=example("sledger key suspend IAD-4 --keystore operator.json"))
@_site
@sends
def suspend(registry: Registry, site: str) -> Plan:
    """Stop the site's key from posting, at once. For the operator, or governance."""
    call = registry.functions.suspendKey(pack_id(site))
    return plan_one(f"Suspend the key of {site}", call, registry.site(site).operator)


@key.command(epilog=example("sledger key resume IAD-4 --safe-file resume.json"))
@_site
@sends
def resume(registry: Registry, site: str) -> Plan:
    """Let a suspended key post again. For governance."""
    suspended = registry.site(site).key
    if suspended is None:
        raise InputError(f"{site} has no key to resume. Name one with `sledger key rotate`.")
    call = registry.functions.resumeKey(pack_id(site), suspended)
    return plan_one(f"Resume the key {suspended} of {site}", call, registry.owner())


@key.command(epilog=example("sledger key revoke 0xKEY --since 2026-09-27T14:20Z --safe-file revoke.json"))
@click.argument("address", type=ADDRESS)
@click.option(
    "--since", type=TIME, required=True, help="Void what it posted from then on, up to seven days back."
)
@sends
def revoke(registry: Registry, address: str, since: int) -> Plan:
    """End a key for good, and void its recent posts. Void hours are never billed. For governance."""
    # The Registry would move such a time, and a mistyped year would void a week for good.
    now = registry.node.time()
    if not now - FINALITY <= since <= now + _CLOCK_SLACK:
        raise InputError(f"--since must be from {format_time(now - FINALITY)} to now. Check its date.")
    call = registry.functions.revokeKey(address, since)
    return plan_one(f"Revoke {address} and void its posts since {format_time(since)}", call, registry.owner())
