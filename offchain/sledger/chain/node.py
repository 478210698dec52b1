"""The chain as a healthy RPC endpoint would show it, with failures and reverts as errors in words."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import inf
from typing import Any, NamedTuple, TypeVar, cast

from hexbytes import HexBytes
from web3 import Web3
from web3._utils.method_formatters import receipt_formatter
from web3.contract.contract import ContractFunction
from web3.exceptions import Web3Exception
from web3.middleware import ExtraDataToPOAMiddleware
from web3.providers import JSONBaseProvider
from web3.types import BlockIdentifier, RPCEndpoint, RPCResponse, TxReceipt

from sledger.chain import rpc
from sledger.chain.abi import calldata, returned
from sledger.chain.deployment import MAX_BLOCK_AGE
from sledger.chain.refusals import refusal
from sledger.chain.rpc import BRIEFLY, Call, DeclinedError, Endpoint, NodeError, RevertError, Rpc
from sledger.errors import InputError
from sledger.protocol.units import MINUTE
from sledger.system.clock import DEVELOPMENT_CHAINS

T = TypeVar("T")

_IDLE_SECONDS = 30
_LATEST = ("eth_getBlockByNumber", "latest", False)


class WrongChainError(NodeError, InputError):
    """If no endpoint is on the right chain, that is a mistake and no outage."""


class Block(NamedTuple):
    number: int
    time: int
    hash: bytes
    # None on a chain without EIP-1559.
    base_fee: int | None


class _Mined(NamedTuple):
    """The newest transaction that was seen in a block. By `until`, every fresh endpoint has it."""

    block: int
    hash: str
    until: float


class _Provider(JSONBaseProvider):
    def __init__(self, node: "Node") -> None:
        super().__init__()
        self._node = node

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        return {"jsonrpc": "2.0", "id": 0, "result": self._node.ask(method, *_plain(params))}


class Node:
    """It uses no endpoint that is on another chain or stalled, and reads no state older than a receipt."""

    def __init__(self, endpoints: Sequence[Endpoint], patience: float | None = None) -> None:
        self._rpc = Rpc(endpoints, rpc.COMMAND_PATIENCE if patience is None else patience)
        # The middleware only lets block headers carry the long extraData of some chains.
        self.web3 = Web3(_Provider(self), middleware=[ExtraDataToPOAMiddleware])
        self._chain_id: int | None = None
        self._max_block_age = MAX_BLOCK_AGE
        self._chain_ids: dict[Endpoint, int] = {}
        self._fresh_until: dict[Endpoint, float] = {}
        self._mined = _Mined(0, "", 0)

    @classmethod
    def at(
        cls, urls: str | Sequence[str], seconds: float = rpc.REQUEST_SECONDS, patience: float | None = None
    ) -> "Node":
        return cls([Endpoint(url, seconds) for url in ([urls] if isinstance(urls, str) else urls)], patience)

    @classmethod
    def over(cls, web3: Web3) -> "Node":
        """Through a caller's own provider and middleware, and at its default block."""
        ask = web3.provider.request_func(web3, cast(Any, web3.middleware_onion))

        def carry(asked: Any) -> Any:
            try:
                return _plain(ask(asked["method"], list(asked["params"])))
            except (OSError, Web3Exception, ValueError) as error:
                response = getattr(error, "response", None)
                endpoint.heed(getattr(response, "headers", {}))
                status = getattr(response, "status_code", 0)
                # The error's own text may hold the URL, and so an API key.
                failed = f"The RPC endpoint {endpoint.name} gave no usable answer ({type(error).__name__})."
                raise NodeError(failed, inf if status == 429 or status >= 500 else BRIEFLY) from None

        endpoint = Endpoint(str(getattr(web3.provider, "endpoint_uri", "")), carry=carry)
        node = cls([endpoint])
        node.web3.eth.default_block = web3.eth.default_block
        return node

    def expect(self, chain_id: int, max_block_age: int) -> None:
        self._chain_id, self._max_block_age = chain_id, max_block_age
        self._fresh_until.clear()

    @property
    def name(self) -> str:
        """The endpoint in use, without its secrets."""
        return self.endpoint.name

    @property
    def endpoint(self) -> Endpoint:
        return self._rpc.endpoints[0]

    @property
    def endpoint_count(self) -> int:
        return len(self._rpc.endpoints)

    @property
    def chain_id(self) -> int:
        if self._chain_id is None:
            self.head()
        return cast(int, self._chain_id)

    @property
    def is_development(self) -> bool:
        return self.chain_id in DEVELOPMENT_CHAINS

    def be_brief(self) -> None:
        """For a command that goes on as a service."""
        self._rpc.patience = rpc.SERVICE_PATIENCE

    def move_on(self) -> str:
        """For a fault that only the caller can see. Gives the name of the endpoint that it leaves."""
        left = self.name
        self._rpc.move_on()
        return left

    @contextmanager
    def talking(self) -> Iterator[Web3]:
        try:
            yield self.web3
        except RevertError as error:
            raise refusal(error.data) from None
        except (Web3Exception, ValueError, TypeError, LookupError) as error:
            name = self.move_on()
            raise NodeError(
                f"The RPC endpoint {name} gave no usable answer ({type(error).__name__}). "
                "Check the RPC address and that it is up."
            ) from None

    def ask(self, method: str, *params: Any) -> Any:
        return self.ask_all([(method, params)])[0]

    def ask_all(self, calls: Sequence[Call]) -> list[Any]:
        """In batches. Only the calls that failed are asked again."""
        results: dict[int, Any] = {}

        def ask_some(endpoint: Endpoint) -> None:
            answers = endpoint.ask_some([calls[number] for number in waiting[:100]])
            failures = [each for each in answers if isinstance(each, NodeError)]
            results.update(
                (n, each) for n, each in zip(waiting, answers, strict=False) if each not in failures
            )
            if len(failures) == len(answers):
                raise failures[0]

        while waiting := [number for number in range(len(calls)) if number not in results]:
            self._run(ask_some)
        return [results[number] for number in range(len(calls))]

    def attempt(self, method: str, *params: Any, patience: float | None = None) -> Any:
        """For a call that an endpoint may rightly decline. Its DeclinedError is returned, not raised."""
        declined = []

        def ask(endpoint: Endpoint) -> Any:
            try:
                return endpoint.ask(method, *params)
            except DeclinedError as error:
                declined.append(error)
                if error.is_unexplained and len(declined) < BRIEFLY:
                    raise
                return error

        return self._run(ask, patience)

    def _run(self, work: Callable[[Endpoint], T], patience: float | None = None) -> T:
        def if_fresh(endpoint: Endpoint) -> T:
            if time.monotonic() > self._fresh_until.get(endpoint, -inf):
                self._head_of(endpoint)
            return work(endpoint)

        return self._rpc.run(if_fresh, patience)

    def head(self, at_least: int = 0) -> Block:
        return self._rpc.run(lambda endpoint: self._head_of(endpoint, at_least))

    def _head_of(self, endpoint: Endpoint, at_least: int = 0) -> Block:
        try:
            if endpoint not in self._chain_ids:
                self._chain_ids[endpoint] = number(endpoint.ask("eth_chainId"))
            self._chain_id = self._chain_id or self._chain_ids[endpoint]
            if (chain_id := self._chain_ids[endpoint]) != self._chain_id:
                del self._chain_ids[endpoint]
                raise WrongChainError(
                    f"The RPC endpoint {endpoint.name} does not hold this deployment: "
                    f"it is on chain {chain_id}, not {self._chain_id}. "
                    "Check the RPC address and the deployment file.",
                    rounds=1,
                )
            head = _block(endpoint.ask(*_LATEST))
        except (ValueError, TypeError, LookupError):
            raise NodeError(
                f"The RPC endpoint {endpoint.name} gave no usable answer for its last block.", BRIEFLY
            ) from None
        if not self.is_development and (age := time.time() - head.time) > self._max_block_age:
            self._fresh_until.pop(endpoint, None)
            raise NodeError(
                f"The RPC endpoint {endpoint.name} is behind: by this clock, its last block is "
                f"{age:,.0f} s old. Check this clock, and let the endpoint catch up or use another.",
                BRIEFLY,
            )
        if head.number < self._floor() and self.is_development:
            # Only a development chain is rolled back for good.
            with self.talking():
                receipt = endpoint.ask("eth_getTransactionReceipt", self._mined.hash)
                self._mined = self._mined._replace(block=number(receipt["blockNumber"]) if receipt else 0)
        if head.number < max(self._floor(), at_least):
            raise NodeError(
                f"The RPC endpoint {endpoint.name} is behind: it lacks a recent block. Let it catch up."
            )
        self._fresh_until[endpoint] = time.monotonic() + MINUTE
        return head

    def _floor(self) -> int:
        return self._mined.block if time.monotonic() < self._mined.until else 0

    def _at(self, block: BlockIdentifier | None) -> str:
        block = self.web3.eth.default_block if block is None else block
        # By number, since the next call may reach another of a provider's machines.
        if block == "latest" and self._floor():
            block = self.head().number
        return block if isinstance(block, str) else Web3.to_hex(block)

    def note_mined(self, transaction: str, block: int, age: float = 0) -> None:
        if block >= self._floor() or (self.is_development and not age):
            self._mined = _Mined(block, transaction, time.monotonic() + MAX_BLOCK_AGE - age)

    def receipt(self, transaction: str) -> TxReceipt | None:
        """None if it is not mined, or if the endpoint cannot say."""
        with self.talking():
            if not isinstance(found := self.attempt("eth_getTransactionReceipt", transaction), dict):
                return None
            receipt: TxReceipt = receipt_formatter(found)
            self.note_mined(transaction, receipt["blockNumber"])
            return receipt

    def call(
        self, function: ContractFunction, sender: str | None = None, block: BlockIdentifier | None = None
    ) -> Any:
        """As `function.call` does, but without the validation that takes most of its time."""
        return self.call_all([function], sender, block)[0]

    def call_all(
        self,
        functions: Sequence[ContractFunction],
        sender: str | None = None,
        block: BlockIdentifier | None = None,
    ) -> list[Any]:
        at, caller = self._at(block) if functions else "", {"from": sender} if sender else {}
        calls = [
            ("eth_call", ({"to": each.address, "data": calldata(each), **caller}, at)) for each in functions
        ]
        with self.talking():
            return list(map(returned, functions, map(HexBytes, self.ask_all(calls))))

    def read(self, method: str, subject: object, block: BlockIdentifier | None = None) -> Any:
        """A call whose parameters are an account or a transaction, and a block."""
        with self.talking():
            return self.ask(method, subject, self._at(block))

    def quantity(self, method: str, subject: object, block: BlockIdentifier | None = None) -> int:
        with self.talking():
            return number(self.read(method, subject, block))

    def code(self, address: str) -> bytes:
        with self.talking():
            return bytes(HexBytes(self.read("eth_getCode", address)))

    def balance(self, address: str) -> int:
        return self.quantity("eth_getBalance", address)

    def block(self, height: int) -> Block | None:
        """None if the endpoint lacks it."""
        with self.talking():
            found = self.attempt("eth_getBlockByNumber", hex(height), False)
            return _block(found) if found and not isinstance(found, DeclinedError) else None

    def time(self, head: Block | None = None) -> int:
        """That of the last block. On a chain that is idle, that of the next, if it is told."""
        head = head or self.head()
        if self.is_development or time.time() > head.time + _IDLE_SECONDS:
            with self.talking():
                coming = self.attempt("eth_getBlockByNumber", "pending", False)
                if coming and not isinstance(coming, DeclinedError):
                    return max(head.time, number(coming["timestamp"]))
        return head.time

    def present(self, head: Block | None = None) -> tuple[BlockIdentifier, int]:
        """The block that stands for now, and its time. A chain that mines on demand may be idle."""
        head = head or self.head()
        coming = self.time(head)
        return ("pending", coming) if coming > head.time + _IDLE_SECONDS else (head.number, head.time)


def number(value: Any) -> int:
    """A caller's own Web3 may have decoded it already."""
    return value if isinstance(value, int) else int(value, 16)


def _plain(value: Any) -> Any:
    """As JSON's own values, in place of web3's kinds of bytes and mappings."""
    return json.loads(Web3.to_json(value))


def _block(fields: Any) -> Block:
    height, seconds, base_fee = (
        number(fields["number"]),
        number(fields["timestamp"]),
        fields.get("baseFeePerGas"),
    )
    return Block(
        height, seconds, bytes(HexBytes(fields["hash"])), None if base_fee is None else number(base_fee)
    )
