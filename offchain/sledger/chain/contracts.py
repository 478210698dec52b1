"""A deployment's contracts, on an RPC endpoint that is checked to hold them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from eth_utils.address import to_checksum_address
from web3 import Web3
from web3.contract.contract import Contract

from sledger.chain.abi import Deployed, artifact
from sledger.chain.deployment import Deployment, read_deployment
from sledger.chain.invoicing import Invoicing
from sledger.chain.ledger import Ledger
from sledger.chain.market import PARTS, Market
from sledger.chain.node import Block, Node, WrongChainError
from sledger.chain.registry import Registry, Site
from sledger.chain.rpc import SERVICE_PATIENCE
from sledger.chain.settlement import FORMER_SETTLEMENT, Settlement
from sledger.errors import InputError, UnreachableError
from sledger.protocol.fields import pack_id

Chain = str | Sequence[str] | Web3


class Position(NamedTuple):
    """Where a site stands in a block."""

    head: Block
    site: Site
    next_hour: int
    next_batch: int


class Contracts:
    def __init__(self, node: Node, deployment: Deployment) -> None:
        self.node = node
        self.deployment = deployment
        self.domain = deployment.domain
        node.expect(deployment.chain_id, deployment.max_block_age_seconds)
        self.registry = Registry(node, self._contract("Registry"))
        self.ledger = Ledger(node, self._contract("Ledger"))
        if node.call(self.ledger.functions.registry()) != self.registry.contract.address:
            raise self._elsewhere("its Ledger follows another Registry")

    @classmethod
    def open(cls, deployment: Path, rpc: Chain) -> "Contracts":
        """`rpc` is an RPC endpoint's URL, several to fail over through, or your own Web3."""
        node = Node.over(rpc) if isinstance(rpc, Web3) else Node.at(rpc)
        return cls(node, read_deployment(deployment))

    @cached_property
    def settlement(self) -> Settlement:
        if "Settlement" not in self.deployment.contracts:
            raise InputError("The deployment has no Settlement. `ape run deploy --stablecoin` adds one.")
        known, former = self.deployment.contracts, None
        if FORMER_SETTLEMENT in known:
            former = Settlement(self.node, self._contract(FORMER_SETTLEMENT, "Settlement"))
        payouts = self._contract("Payouts") if self.has_invoices else None
        settlement = Settlement(self.node, self._contract("Settlement"), payouts, former)
        if self.node.call(settlement.functions.ledger()) != self.ledger.contract.address:
            raise self._elsewhere("its Settlement follows another Ledger")
        return settlement

    @property
    def has_invoices(self) -> bool:
        return self.deployment.contracts.keys() >= {"Settlement", "Payouts", "Invoices"}

    @cached_property
    def invoicing(self) -> Invoicing:
        settlement = self.settlement
        if settlement.payouts is None:
            raise InputError(
                "The deployment's Settlement is that of release 0.1.0, which has no invoices or owners. "
                "The changelog says how to replace it."
            )
        invoices = self._contract("Invoices")
        if self.node.call(settlement.functions.parts()) != [settlement.payouts.address, invoices.address]:
            raise self._elsewhere("its Settlement works with other contracts")
        return Invoicing(settlement, settlement.payouts, invoices)

    @property
    def has_market(self) -> bool:
        return self.deployment.contracts.keys() >= {*PARTS[1:]}

    @cached_property
    def market(self) -> Market:
        if not self.has_market:
            raise InputError("The deployment has no market. `ape run deploy --market` adds one.")
        parts = {name: self._contract(name) for name in PARTS if name in self.deployment.contracts}
        wired = [self.settlement.contract.address, *(parts[name].address for name in PARTS[1:-1])]
        if self.node.call(parts["Market"].functions.parts()) != wired:
            raise self._elsewhere("its Market works with other contracts")
        return Market(self.node, parts)

    def position(self, site: str, head: Block) -> Position:
        """All of one block, so that no post is judged by a listing from before it."""
        name, ledger = pack_id(site), self.ledger.functions
        calls = [self.registry.functions.getSite(name), ledger.nextHour(name), ledger.nextBatch(name)]
        listed, next_hour, next_batch = self.node.call_all(calls, block=head.number)
        return Position(head, Site.of(listed), next_hour, next_batch)

    def _contract(self, name: str, kind: str = "") -> Contract:
        address = to_checksum_address(self.deployment.contracts[name])
        if not self.node.code(address):
            raise self._elsewhere(f"it has no {name} at {address}")
        return Deployed(self.node.web3, address, artifact(kind or name)["abi"])

    def _elsewhere(self, why: str) -> WrongChainError:
        name = self.node.move_on()
        return WrongChainError(
            f"The RPC endpoint {name} does not hold this deployment: {why}. "
            "Check the RPC address and the deployment file."
        )


@contextmanager
def unless_down() -> Iterator[None]:
    """For a service's first look: a chain that is down is waited for, and the wrong one is a mistake."""
    try:
        yield
    except UnreachableError as error:
        if isinstance(error, InputError):
            raise


class Connection:
    """For a service, which starts even while the chain cannot be reached."""

    def __init__(self, deployment: Deployment, urls: Sequence[str], seconds: float) -> None:
        self._deployment, self.node = deployment, Node.at(urls, seconds, SERVICE_PATIENCE)
        self.node.expect(deployment.chain_id, deployment.max_block_age_seconds)

    @cached_property
    def contracts(self) -> Contracts:
        return Contracts(self.node, self._deployment)
