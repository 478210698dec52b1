"""Checks all that a node depends on. It changes nothing, and can run beside the service."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from sledger.chain.contracts import Contracts
from sledger.chain.deployment import read_deployment
from sledger.chain.node import Node
from sledger.chain.rpc import SERVICE_PATIENCE
from sledger.errors import InputError, SledgerError
from sledger.market.vouching import unvouched
from sledger.protocol.signing import Key
from sledger.protocol.units import count
from sledger.provider.config import NodeConfig
from sledger.provider.machines import Machine
from sledger.provider.parts import (
    ROLES,
    bundle_source,
    open_keys,
    open_machines,
    read_admin_token,
    require_gas,
    require_ours,
    status_at,
)
from sledger.system.health import Caution, Finding, examine
from sledger.system.http import TlsError, client_context, origin

_HOSTS_MIB = 1024


def examine_node(path: Path, config: NodeConfig) -> Iterator[Finding]:
    deployment = read_deployment(config.deployment)
    chains: list[Contracts] = []
    keys: list[Key] = []

    def chain(url: str) -> str:
        contracts = Contracts(Node.at(url, patience=SERVICE_PATIENCE), deployment)
        require_ours(contracts, config, path)
        contracts.market.booking_count()
        chains.append(contracts)
        return f"{origin(url)} holds the market, and lists every machine"

    def files() -> str:
        keys.extend(open_keys(config))
        read_admin_token(config)
        bundle_source(config)
        if config.ca_file:
            client_context(config.ca_file)
        return f"the agent is {keys[0].address}, and the keeper {keys[1].address}"

    yield from (examine("rpc", partial(chain, url)) for url in config.rpc)
    yield examine("files", files)
    if chains and keys:
        yield from (
            examine("gas", partial(require_gas, chains[0].node, role, key.address))
            for role, key in zip(ROLES, keys, strict=True)
        )
        yield examine("vouching", partial(_vouching, chains[0], config.site))
        yield from (
            examine("offer", partial(_offer, chains[0], each.id, keys[0], config.url))
            for each in config.machine
        )
    else:
        yield Finding("offer", "skipped", "the offers, the vouching and the gas need the chain and the keys")
    for machine in open_machines(path, config, deployment.chain_id).values():
        yield examine("launcher", partial(_launcher, machine))
    yield examine("url", partial(_url, config))


def _vouching(contracts: Contracts, site: str) -> str:
    if keys := unvouched(contracts, site, contracts.registry.site(site).operator).keys:
        named = ", ".join(f"{address} ({purpose})" for address, purpose in islice(keys.items(), 5))
        raise InputError(
            f"The provider has not vouched for {count(len(keys), 'key')}, such as {named}. "
            "A machine takes no bookings until you vouch for its keys. "
            f"Check that each is yours, and run `sledger bond vouch {site}`."
        )
    return "the provider vouches for the site's custodian key and meter keys"


def _offer(contracts: Contracts, machine_id: str, agent: Key, url: str) -> str:
    offer, _, slots = contracts.market.availability(machine_id, 0)
    if not contracts.node.call(contracts.market.functions.speaksFor(offer.id, agent.address)):
        raise InputError(f"The agent cannot quote. Run `sledger bond agent {offer.site} {agent.address}`.")
    if (offered := contracts.market.details(offer)[1]) != url:
        named = f"the node {offered!r}, and not this one" if offered else "no node"
        raise Caution(
            f"The offer of {machine_id} names {named}. "
            f"Run `sledger offer set` with `--node-url {url}`, so that renters find this node."
        )
    return f"{machine_id} has {count(slots, 'GPU')} on offer"


def _launcher(machine: Machine) -> str:
    inventory = machine.look() if machine.config.launcher else None
    if machine.refusal or not inventory:
        raise Caution(str(machine.refusal))
    if inventory.problems:
        raise InputError(f"{machine.id}: {' '.join(inventory.problems)}")
    gpus = count(len(inventory.gpus), "simulated GPU" if inventory.simulated else "GPU")
    able = f"{machine.id} can give {gpus} to guests of {', '.join(inventory.images)}"
    for setting, unit, held, error in (
        ("memory_mib_per_gpu", "MiB", inventory.memory_mib, InputError),
        ("cores_per_gpu", "cores", inventory.cores, Caution),
    ):
        if held is None:
            return f"{able}. Its launcher does not give the host's size, so that was not checked"
        # Guests can share cores, slowly. Memory is pinned, and the host needs some of it.
        most = (held - _HOSTS_MIB * (unit == "MiB")) // max(1, len(inventory.gpus))
        if getattr(machine.config, setting) > most:
            raise error(f"{machine.id} has {held:,} {unit} for {gpus}. Set `{setting}` to at most {most}.")
    return able


def _url(config: NodeConfig) -> str:
    try:
        status = status_at(config)
    except TlsError:
        raise
    except SledgerError as error:
        raise Caution(f"{error} No lease is reported ready until the node can reach itself there.") from None
    if (status.url, status.site) != (config.url, config.site):
        raise InputError(f"{config.url} leads to another node. Check `url` and the proxy.")
    return f"{config.url} leads to this site's node"
