"""One RPC endpoint: calls, transactions, and its failures as errors in words."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from eth_account import Account
from eth_utils.address import to_checksum_address
from hexbytes import HexBytes
from web3 import Web3
from web3.contract.contract import ContractConstructor, ContractFunction
from web3.exceptions import BlockNotFound, ContractLogicError, TimeExhausted, Web3Exception, Web3RPCError
from web3.method import Method
from web3.middleware import ExtraDataToPOAMiddleware
from web3.providers import JSONBaseProvider
from web3.types import BlockIdentifier, RPCEndpoint, RPCResponse, TxParams, TxReceipt

from sledger.chain.abi import calldata, returned
from sledger.chain.refusals import refusal
from sledger.errors import InputError, RefusedError, UnreachableError
from sledger.protocol.signing import Key
from sledger.system.files import MIB
from sledger.system.http import Client, fetch_object, origin, parse_url

_REQUEST_SECONDS = 20
_RECEIPT_SECONDS = 180
_IDLE_SECONDS = 30
_MAX_ANSWER_BYTES = 128 * MIB
# Sends its parameters as they are given, so they must already be in hex.
_PLAIN_CALL = Method[Any](RPCEndpoint("eth_call"), request_formatters=lambda _: list)


class NodeError(UnreachableError):
    """Another RPC endpoint may do better."""


class _Provider(JSONBaseProvider):
    """web3's own would read an answer of any size and depth."""

    def __init__(self, url: str, seconds: float) -> None:
        super().__init__()
        self._fetch = partial(fetch_object, url, limit=_MAX_ANSWER_BYTES, seconds=seconds, client=Client())

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        try:
            return cast(RPCResponse, self._fetch(body=self.encode_rpc_request(method, params)))
        except UnreachableError as error:
            raise NodeError(f"The RPC endpoint {error}") from None


class Node:
    def __init__(self, web3: Web3, name: str) -> None:
        self.web3 = web3
        self.name = name

    @classmethod
    def at(cls, url: str, seconds: float = _REQUEST_SECONDS) -> "Node":
        try:
            parse_url(url)
        except ValueError as error:
            raise InputError(f"The RPC address is wrong: {error}.") from None
        provider = _Provider(url, seconds)
        # The middleware only lets block headers carry the long extraData of some chains.
        web3 = Web3(provider, middleware=[ExtraDataToPOAMiddleware])
        provider.global_ccip_read_enabled = False
        return cls(web3, origin(url))

    @contextmanager
    def talking(self) -> Iterator[Web3]:
        try:
            yield self.web3
        except ContractLogicError as error:
            is_hex = isinstance(error.data, str) and error.data.startswith("0x")
            raise refusal(bytes.fromhex(str(error.data)[2:]) if is_hex else b"") from None
        except Web3RPCError as error:
            raise NodeError(f"The RPC endpoint {self.name} said: {error.message[:300]!r}") from None
        except (OSError, Web3Exception, ValueError) as error:
            # The error's own text may hold the URL, and so an API key.
            raise NodeError(
                f"The RPC endpoint {self.name} gave no usable answer ({type(error).__name__}). "
                "Check the RPC address and that it is up."
            ) from None

    def call(
        self, function: ContractFunction, sender: str | None = None, block: BlockIdentifier | None = None
    ) -> Any:
        """As `function.call` does, but without the validation that takes most of its time."""
        with self.talking() as web3:
            params: TxParams = {"to": function.address, "data": calldata(function)}
            if sender:
                params["from"] = to_checksum_address(sender)
            block = web3.eth.default_block if block is None else block
            at = block if isinstance(block, str) else Web3.to_hex(block)
            return returned(function, web3.eth.retrieve_caller_fn(_PLAIN_CALL)(params, at))

    def height(self) -> int:
        with self.talking() as web3:
            return web3.eth.block_number

    def time(self) -> int:
        """The time that the next block will have, or if that is not told, that of the last."""
        with self.talking() as web3:
            try:
                return web3.eth.get_block("pending")["timestamp"]
            except (BlockNotFound, Web3RPCError):
                return web3.eth.get_block("latest")["timestamp"]

    def last_block_time(self) -> int:
        with self.talking() as web3:
            return web3.eth.get_block("latest")["timestamp"]

    def present(self) -> tuple[BlockIdentifier, int]:
        """The block that stands for now, and its time. A chain that mines on demand may be idle."""
        last, coming = self.last_block_time(), self.time()
        return ("pending", coming) if coming > last + _IDLE_SECONDS else ("latest", last)

    def balance(self, address: str) -> int:
        with self.talking() as web3:
            return web3.eth.get_balance(to_checksum_address(address))

    def gas_limit(
        self, action: ContractFunction | ContractConstructor, sender: str, block: BlockIdentifier = "latest"
    ) -> int:
        def estimate(block: BlockIdentifier) -> int:
            with self.talking():
                # What a call costs can change at the top of the hour, between the estimate and the block.
                return action.estimate_gas({"from": to_checksum_address(sender)}, block) * 5 // 4

        try:
            return estimate(block)
        except RefusedError as error:
            if error.reason != "HourNotOver":
                raise
            # A chain that mines only on demand may have no block from after the hour's end.
            return estimate("pending")

    def require_funds(self, address: str, wei: int) -> None:
        if self.balance(address) < wei:
            raise InputError(f"{address} cannot pay for gas. Fund it to at least {wei:,} wei.")

    def send(self, action: ContractFunction | ContractConstructor, key: Key) -> TxReceipt:
        """Send once, and wait for the receipt."""
        gas = self.gas_limit(action, key.address, self.present()[0])
        with self.talking() as web3:
            sender = to_checksum_address(key.address)
            params: TxParams = {
                "from": sender,
                "gas": gas,
                "nonce": web3.eth.get_transaction_count(sender, "pending"),
            }
            transaction: dict[str, Any] = dict(action.build_transaction(params))
            self.require_funds(sender, gas * transaction["maxFeePerGas"])
            sent = web3.eth.send_raw_transaction(
                Account.sign_transaction(transaction, key.secret).raw_transaction
            )
            return self._receipt(sent)

    def _receipt(self, sent: HexBytes) -> TxReceipt:
        try:
            receipt = self.web3.eth.wait_for_transaction_receipt(sent, _RECEIPT_SECONDS, poll_latency=0.2)
        except TimeExhausted:
            raise UnreachableError(
                f"Transaction {sent.to_0x_hex()} was not mined in {_RECEIPT_SECONDS} s. It may still be."
            ) from None
        if not receipt["status"]:
            raise UnreachableError(
                f"Transaction {sent.to_0x_hex()} was mined and reverted. Try again to see why."
            )
        return receipt
