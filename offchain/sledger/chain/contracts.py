"""A deployment's contracts, on an RPC endpoint that is checked to hold them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from eth_utils.address import to_checksum_address
from web3 import Web3
from web3.contract.contract import Contract

from sledger.chain.abi import artifact
from sledger.chain.deployment import Deployment, read_deployment
from sledger.chain.ledger import Ledger
from sledger.chain.market import PARTS, Market
from sledger.chain.node import Node, NodeError
from sledger.chain.registry import Registry
from sledger.chain.settlement import Settlement
from sledger.errors import InputError, SledgerError


class Contracts:
    def __init__(self, node: Node, deployment: Deployment) -> None:
        self.node = node
        self.deployment = deployment
        self.domain = deployment.domain
        with node.talking() as web3:
            chain_id = web3.eth.chain_id
        if chain_id != deployment.chain_id:
            raise self._elsewhere(f"it is on chain {chain_id}, not {deployment.chain_id}")
        self.registry = Registry(node, self._contract("Registry"))
        self.ledger = Ledger(node, self._contract("Ledger"))
        if node.call(self.ledger.functions.registry()) != self.registry.contract.address:
            raise self._elsewhere("its Ledger follows another Registry")

    @classmethod
    def open(cls, deployment: Path, rpc: str | Web3) -> "Contracts":
        node = Node(rpc, "your provider") if isinstance(rpc, Web3) else Node.at(rpc)
        return cls(node, read_deployment(deployment))

    @cached_property
    def settlement(self) -> Settlement:
        if "Settlement" not in self.deployment.contracts:
            raise InputError("The deployment has no Settlement. `ape run deploy --stablecoin` adds one.")
        settlement = Settlement(self.node, self._contract("Settlement"))
        if self.node.call(settlement.functions.ledger()) != self.ledger.contract.address:
            raise self._elsewhere("its Settlement follows another Ledger")
        return settlement

    @property
    def has_market(self) -> bool:
        return self.deployment.contracts.keys() >= {*PARTS}

    @cached_property
    def market(self) -> Market:
        if not self.has_market:
            raise InputError("The deployment has no market. `ape run deploy --market` adds one.")
        parts = {name: self._contract(name) for name in PARTS}
        wired = [self.settlement.contract.address, *(parts[name].address for name in PARTS[:3])]
        if self.node.call(parts["Market"].functions.parts()) != wired:
            raise self._elsewhere("its Market works with other contracts")
        return Market(self.node, parts)

    def _contract(self, name: str) -> Contract:
        with self.node.talking() as web3:
            address = to_checksum_address(self.deployment.contracts[name])
            if not web3.eth.get_code(address):
                raise self._elsewhere(f"it has no {name} at {address}")
            return web3.eth.contract(address, abi=artifact(name)["abi"])

    def _elsewhere(self, why: str) -> InputError:
        return InputError(
            f"The RPC endpoint {self.node.name} does not hold this deployment: {why}. "
            "Check the RPC address and the deployment file."
        )


class Endpoints:
    """A whole piece of work runs on one endpoint, so that it never mixes two views of the chain."""

    def __init__(self, deployment: Deployment, urls: Sequence[str], seconds: float) -> None:
        self._deployment = deployment
        self._nodes = [Node.at(url, seconds) for url in urls]
        self._opened: dict[int, Contracts] = {}
        self._current = 0

    def __len__(self) -> int:
        return len(self._nodes)

    def move_on(self) -> None:
        self._current = (self._current + 1) % len(self._nodes)

    @contextmanager
    def connected(self) -> Iterator[Contracts]:
        try:
            if self._current not in self._opened:
                self._opened[self._current] = Contracts(self._nodes[self._current], self._deployment)
        except SledgerError:
            self.move_on()
            raise
        try:
            yield self._opened[self._current]
        except NodeError:
            self.move_on()
            raise
