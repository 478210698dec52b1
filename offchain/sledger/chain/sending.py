"""The one way to send. Each try is on disk before it is sent, and nothing here waits for a block."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from web3.contract.contract import ContractConstructor, ContractFunction

from sledger.chain.abi import calldata
from sledger.chain.fees import Prices, gwei, read_prices
from sledger.chain.node import Block, Node, number
from sledger.chain.rpc import DeclinedError, NodeError
from sledger.chain.signers import TransactionSigner
from sledger.errors import InputError, RefusedError, UnreachableError
from sledger.protocol.fields import keccak, to_hex

BUMP_SECONDS = 45
_BLOCKS_PASSING = 2

# What endpoints say when they have this transaction, or another with its nonce that must be outbid.
_HELD = re.compile(r"already.?(known|imported|exists)|known transaction|replace", re.IGNORECASE)
_CHEAP = re.compile(r"underpriced|fee|\btip|price", re.IGNORECASE)
_NONCE_USED = re.compile(r"nonce.?too.?low|oldnonce", re.IGNORECASE)


class Request(NamedTuple):
    """A call, or with no `to` a contract's creation."""

    name: str
    to: str | None
    data: str

    @classmethod
    def of(cls, action: ContractFunction | ContractConstructor) -> "Request":
        if isinstance(action, ContractConstructor):
            return cls("Create a contract", None, action.data_in_transaction)
        return cls(action.fn_name, action.address, calldata(action))

    @property
    def fields(self) -> dict[str, str]:
        return {"data": self.data, **({"to": self.to} if self.to else {})}


class Attempt(NamedTuple):
    sender: str
    nonce: int
    max_fee: int
    tip: int
    gas: int
    data: str
    raw: bytes
    signed_at: int

    @property
    def hash(self) -> str:
        return to_hex(keccak(self.raw))


class Journal(Protocol):
    def last(self, sender: str, nonce: int) -> Attempt | None:
        """The newest try of that nonce."""

    def add(self, attempt: Attempt) -> None: ...


class FeeCapError(UnreachableError):
    """Nothing is signed above the cap."""


def next_nonce(node: Node, address: str, head: Block | None = None) -> int:
    """By the last block, and not the pool, so that a dropped transaction leaves no gap."""
    return node.quantity("eth_getTransactionCount", address, head.number if head else None)


def gas_limit(node: Node, request: Request, sender: str, head: Block) -> int:
    """Raises RefusedError if the contract would refuse it."""
    call, (block, _) = {"from": sender, **request.fields}, node.present(head)
    try:
        estimate = node.quantity("eth_estimateGas", call, block)
    except RefusedError as error:
        if error.reason != "HourNotOver":
            raise
        # A chain that mines only on demand may have no block from after the hour's end.
        estimate = node.quantity("eth_estimateGas", call, "pending")
    # What a call costs can change at the top of the hour, between the estimate and the block.
    return estimate * 5 // 4


@dataclass
class Sender:
    """`cap_setting` is what a person calls the cap, and `tell` is told of each new try before it leaves."""

    fee_cap: int
    cap_setting: str
    tell: Callable[[Request, Attempt, Attempt | None], None]
    bump_seconds: float = BUMP_SECONDS
    # For each sender: a try, and the time and the block at which an endpoint was first seen to hold it.
    _held: dict[str, tuple[str, float, int]] = field(default_factory=dict)

    def push(
        self,
        node: Node,
        journal: Journal,
        signer: TransactionSigner,
        request: Request,
        now: float,
        nonce: int | None = None,
        *,
        replace: bool = False,
    ) -> bool:
        """Call this for as long as the chain lacks the request's effect. True if there is news to look for.

        With `nonce`, nothing is signed once that has been used. `replace` gives the last try up at once.
        """
        # The nonce and the estimate are of one block, so what was just mined is refused and not repeated.
        head = node.head()
        if nonce not in (None, unused := next_nonce(node, signer.address, head)):
            return True
        last, is_passed_by, declined = journal.last(signer.address, unused), False, None
        if last and replace:
            is_passed_by = bool(_find(node, last))
        elif last:
            if not (found := _find(node, last)):
                # An endpoint that takes it as new did not hold it.
                if not (declined := self._send(node, last)):
                    self._held.pop(last.sender, None)
                found = _find(node, last)
            if block := found.get("blockNumber"):
                node.note_mined(last.hash, number(block))
                return number(block) > head.number
            if found or _HELD.search(str(declined)):
                if not (is_passed_by := self._is_passed_by(last, head, now)):
                    return False
            else:
                self._held.pop(last.sender, None)
                if _NONCE_USED.search(str(declined)) or (
                    not declined and _within(now, last.signed_at, self.bump_seconds)
                ):
                    return False

        gas = gas_limit(node, request, signer.address, head)
        prices = read_prices(node, len(request.data) // 2, head)
        max_fee, tip = self._fees(prices, gas, last, outbid=is_passed_by)
        is_cheap = last and (last.max_fee < prices.base or (_CHEAP.search(str(declined)) and last.tip < tip))
        if last and last.data == request.data and gas * 9 <= last.gas * 10 and not (is_cheap or is_passed_by):
            # A higher fee would not make an endpoint take it.
            name = node.move_on()
            raise declined or NodeError(
                f"The RPC endpoint {name} does not hold the transaction {last.hash}. It will be sent again."
            )
        most = gas * max_fee + prices.l1_fee
        if node.quantity("eth_getBalance", signer.address, head.number) < most:
            raise InputError(f"{signer.address} cannot pay for gas. Fund it to at least {most:,} wei.")
        raw = signer.sign_transaction(
            {
                "type": 2,
                "chainId": node.chain_id,
                "nonce": unused,
                **request.fields,
                "value": 0,
                "gas": gas,
                "maxFeePerGas": max_fee,
                "maxPriorityFeePerGas": tip,
            }
        )
        attempt = Attempt(signer.address, unused, max_fee, tip, gas, request.data, raw, int(now))
        journal.add(attempt)
        self.tell(request, attempt, last)
        declined = self._send(node, attempt)
        if declined and not (_HELD.search(str(declined)) or _NONCE_USED.search(str(declined))):
            raise declined
        self._held[attempt.sender] = attempt.hash, now, head.number
        return True

    def _is_passed_by(self, attempt: Attempt, head: Block, now: float) -> bool:
        if self._held.get(attempt.sender, ("",))[0] != attempt.hash:
            self._held[attempt.sender] = attempt.hash, now, head.number
        _, since, block = self._held[attempt.sender]
        return head.number >= block + _BLOCKS_PASSING and not _within(now, since, self.bump_seconds)

    def _fees(self, prices: Prices, gas: int, last: Attempt | None, *, outbid: bool) -> tuple[int, int]:
        max_fee, tip, least = 2 * prices.base + prices.tip, prices.tip, prices.base
        if last and outbid:
            max_fee, tip = max(max_fee, last.max_fee * 5 // 4 + 1), max(tip, last.tip * 5 // 4 + 1)
            # Endpoints take a replacement only if it pays a tenth more.
            least = max(least, last.max_fee * 11 // 10 + 1)
        max_fee = min(max_fee, self.fee_cap - prices.l1_fee // gas)
        if max_fee < least:
            raise FeeCapError(
                f"A transaction needs {gwei(least + prices.l1_fee // gas)} gwei for a unit of gas, and is "
                f"held back by {self.cap_setting} = {gwei(self.fee_cap)}. Wait for fees to fall, or raise it."
            )
        return max_fee, min(tip, max_fee)

    def _send(self, node: Node, attempt: Attempt) -> DeclinedError | None:
        answer = node.attempt("eth_sendRawTransaction", to_hex(attempt.raw))
        return answer if isinstance(answer, DeclinedError) else None


def _find(node: Node, attempt: Attempt) -> dict[str, Any]:
    """Empty if the endpoint lacks it, or cannot say."""
    found = node.attempt("eth_getTransactionByHash", attempt.hash)
    return found if isinstance(found, dict) else {}


def _within(now: float, since: float, seconds: float) -> bool:
    return 0 <= now - since < seconds
