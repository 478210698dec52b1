"""Sites, their custodian keys and their services' first keystores, and the handing over of governance."""

import os
from pathlib import Path

from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.chain.deployment import read_deployment
from sledger.chain.registry import CustodianKey, Registry, Site
from sledger.chain.signers import create_keystore, open_keystore
from sledger.errors import InputError
from sledger.governance.machines import meter_keys_in_use, require_near
from sledger.governance.sending import Plan, plan_one, require_absent
from sledger.protocol.fields import pack_id
from sledger.protocol.units import FINALITY, format_time
from sledger.system.secrets import create_token, read_password

_CLOCK_SLACK = 300


def add_site(registry: Registry, site: str, operator: str, key: str, first_hour: int | None) -> Plan:
    require_near(registry, first_hour or 0)
    call = registry.functions.addSite(pack_id(site), first_hour or 0, operator, key)
    return plan_one(f"Add the site {site}, with operator {operator} and key {key}", call, registry.owner())


def set_operator(contracts: Contracts, site: str, operator: str) -> Plan:
    registry = contracts.registry
    call = registry.functions.setOperator(pack_id(site), operator)
    actions = [Action(f"Make {operator} the operator of {site}", call)]
    # The Registry does not keep the time of the change, so the market must be told of it now.
    bond = contracts.market.bond(site) if contracts.has_market and contracts.market.is_current else None
    if bond and bond.since and not bond.until and bond.provider != operator:
        evict = contracts.market.functions.evictBond(pack_id(site), bond.provider)
        actions.append(Action(f"End the bookings of {bond.provider}", evict, builds_on_the_last=True))
    return Plan(actions, registry.owner())


def key_state(key: CustodianKey, site: Site) -> str:
    if key.address == site.key:
        return "suspended" if site.suspended else "current"
    return "revoked" if key.void_since else "replaced"


def rotate_key(registry: Registry, site: str, address: str) -> Plan:
    if machine_id := meter_keys_in_use(registry, site).get(address):
        raise InputError(f"{address} is a meter key of {machine_id}. Use `sledger keygen keystore`.")
    call = registry.functions.nameKey(pack_id(site), address)
    return plan_one(f"Name {address} as the next key of {site}", call, registry.owner())


def accept_key(registry: Registry, site: str) -> Plan:
    named = registry.site(site).next_key
    if named is None:
        raise InputError(f"No key is named for {site}. Governance must run `sledger key rotate` first.")
    return plan_one(f"Take over {site}", registry.functions.acceptKey(pack_id(site)), named)


def suspend_key(registry: Registry, site: str) -> Plan:
    call = registry.functions.suspendKey(pack_id(site))
    return plan_one(f"Suspend the key of {site}", call, registry.site(site).operator)


def resume_key(registry: Registry, site: str) -> Plan:
    suspended = registry.site(site).key
    if suspended is None:
        raise InputError(f"{site} has no key to resume. Name one with `sledger key rotate`.")
    call = registry.functions.resumeKey(pack_id(site), suspended)
    return plan_one(f"Resume the key {suspended} of {site}", call, registry.owner())


def revoke_key(registry: Registry, address: str, since: int) -> Plan:
    # The Registry would move such a time, and a mistyped year would void a week for good.
    now = registry.node.time()
    if not now - FINALITY <= since <= now + _CLOCK_SLACK:
        raise InputError(f"--since must be from {format_time(now - FINALITY)} to now. Check its date.")
    call = registry.functions.revokeKey(address, since)
    return plan_one(f"Revoke {address} and void its posts since {format_time(since)}", call, registry.owner())


def offer_governance(registry: Registry, account: str) -> Plan:
    call = registry.functions.transferOwnership(account)
    return plan_one(f"Offer governance to {account}", call, registry.owner())


def accept_governance(registry: Registry) -> Plan:
    offered_to = registry.pending_owner()
    if offered_to is None:
        raise InputError("Governance is not on offer. Its holder must run `sledger ownership offer` first.")
    return plan_one("Accept governance of the Registry", registry.functions.acceptOwnership(), offered_to)


def prepare_service(config: Path, deployment: Path, *keystores: str) -> tuple[str, list[str]]:
    """What a custodian or a node needs before its configuration is written. Nothing is overwritten.

    Gives the deployment's path from the configuration's folder, and the addresses of the keystores in it,
    which are made if they are absent.
    """
    read_deployment(deployment)
    require_absent(config)
    password_file, paths = config.with_name("password.txt"), [config.with_name(name) for name in keystores]
    if not any(path.exists() for path in (password_file, *paths)):
        create_token(password_file)
    password = read_password(password_file)
    keys = [(open_keystore if path.exists() else create_keystore)(path, password) for path in paths]
    return os.path.relpath(deployment.resolve(), config.resolve().parent), [key.address for key in keys]
