"""What a node's configuration names, opened and checked."""

from pathlib import Path

from sledger.audit.reading import open_source, require_source
from sledger.bundles.sources import Source
from sledger.chain.contracts import Contracts
from sledger.chain.fees import read_prices
from sledger.chain.node import Node
from sledger.chain.signers import open_keystore
from sledger.errors import InputError
from sledger.protocol.codec import decode
from sledger.protocol.signing import Key
from sledger.provider.config import NodeConfig
from sledger.provider.machines import Machine
from sledger.system.clock import DEVELOPMENT_CHAINS
from sledger.system.http import Client, fetch
from sledger.system.secrets import read_password, read_token
from sledger.wire.node_api import NodeStatus

ROLES = ("agent", "keeper")
_SHORTEST_TOKEN = 32


def open_keys(config: NodeConfig) -> tuple[Key, Key]:
    """In the order of ROLES."""
    password = read_password(config.password_file)
    return open_keystore(config.agent_keystore, password), open_keystore(config.keeper_keystore, password)


def read_admin_token(config: NodeConfig) -> str:
    if len(token := read_token(config.admin_token_file)) < _SHORTEST_TOKEN:
        raise InputError(
            f"{config.admin_token_file}: it could be guessed. Use {_SHORTEST_TOKEN} random characters."
        )
    return token


def bundle_source(config: NodeConfig) -> Source:
    return require_source(open_source(config.bundles or config.gateway, config.kubo))


def open_machines(path: Path, config: NodeConfig, chain_id: int) -> dict[str, Machine]:
    folder, is_development = path.absolute().parent, chain_id in DEVELOPMENT_CHAINS
    return {each.id: Machine(each, folder, may_be_simulated=is_development) for each in config.machine}


def require_ours(contracts: Contracts, config: NodeConfig, path: Path) -> None:
    contracts.market.require_current()
    listed = contracts.registry.machines(config.site)
    for number, machine in enumerate(config.machine):
        if machine.id not in listed:
            raise InputError(
                f"{path}: machine[{number}].id: {config.site} has no {machine.id}; "
                f"see `sledger machine list {config.site}`"
            )


def status_at(config: NodeConfig) -> NodeStatus:
    """Asked the way that a renter would."""
    with Client(config.ca_file) as client:
        answer = fetch(f"{config.url}/v1/status", limit=4096, seconds=10, client=client)
    return decode(NodeStatus, answer, config.url)


# The dearest thing that either key sends for one booking, at twice the present price, as a wallet would bid.
_GAS, _BYTES = 2 * 250_000, 1500
_IN_HAND = 20


def can_pay(node: Node, address: str, transactions: int) -> bool:
    return node.balance(address) >= transactions * read_prices(node, _BYTES).cost(_GAS)


def require_gas(node: Node, role: str, address: str) -> str:
    if not can_pay(node, address, _IN_HAND):
        raise InputError(f"The {role}, {address}, lacks the gas for {_IN_HAND} transactions. Fund it.")
    return f"the {role} has the gas for {_IN_HAND} transactions"
