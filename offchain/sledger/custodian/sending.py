"""Getting one call mined. Each try is on disk before it is sent, and nothing here waits for a block."""

from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from eth_utils.address import to_checksum_address
from hexbytes import HexBytes
from sqlalchemy import Connection, select
from web3.contract.contract import ContractFunction
from web3.exceptions import TransactionNotFound, Web3RPCError

from sledger.chain.abi import calldata
from sledger.chain.node import Node, NodeError
from sledger.chain.signers import Signer
from sledger.custodian import metrics
from sledger.custodian.database import Database
from sledger.custodian.schema import transactions
from sledger.errors import InputError
from sledger.protocol.fields import keccak, to_hex
from sledger.protocol.units import DAY
from sledger.system import log

GWEI = 10**9
# What nodes say when this nonce is mined, or taken by a transaction that a later try will outbid.
_RIVALS = ("already", "underpriced", "nonce too low", "oldnonce")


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


class FeeCapError(NodeError):
    """A node error, since the fault may be a node that does not relay."""


def next_nonce(node: Node, address: str) -> int:
    """By the last block, and not the pool, so that a dropped transaction leaves no gap."""
    with node.talking() as web3:
        return web3.eth.get_transaction_count(to_checksum_address(address), "latest")


def market_fees(node: Node) -> tuple[int, int]:
    """The base fee and the tip."""
    with node.talking() as web3:
        return web3.eth.get_block("latest")["baseFeePerGas"], web3.eth.max_priority_fee


def last_attempt(db: Connection, address: str, nonce: int) -> Attempt | None:
    query = (
        select(transactions).filter_by(sender=address, nonce=nonce).order_by(transactions.c.max_fee.desc())
    )
    row = db.execute(query).first()
    return Attempt(*row) if row else None


@dataclass(frozen=True)
class Sender:
    database: Database
    chain_id: int
    fee_cap: int
    bump_seconds: int

    def push(self, node: Node, signer: Signer, call: ContractFunction, now: float) -> bool:
        """Call this for as long as the chain lacks the call's effect. True if a new transaction was sent."""
        nonce = next_nonce(node, signer.address)
        with self.database.reading() as db:
            last = last_attempt(db, signer.address, nonce)
        if last and 0 <= now - last.signed_at < self.bump_seconds:
            _broadcast(node, last)
            return False

        data = calldata(call)
        gas = last.gas if last and last.data == data else node.gas_limit(call, signer.address)
        max_fee, tip = self._fees(node, last)
        try:
            node.require_funds(signer.address, gas * max_fee)
        except InputError:
            if last:
                _broadcast(node, last)
            raise
        raw = signer.sign_transaction(
            {
                "type": 2,
                "chainId": self.chain_id,
                "nonce": nonce,
                "to": call.address,
                "value": 0,
                "data": data,
                "gas": gas,
                "maxFeePerGas": max_fee,
                "maxPriorityFeePerGas": tip,
            }
        )
        attempt = Attempt(signer.address, nonce, max_fee, tip, gas, data, raw, int(now))
        with self.database.writing() as db:
            db.execute(transactions.insert(), attempt._asdict())
            mined = (transactions.c.sender == signer.address, transactions.c.nonce < nonce)
            db.execute(transactions.delete().where(*mined, transactions.c.signed_at < int(now) - DAY))
        metrics.TRANSACTIONS.inc()
        _broadcast(node, attempt)
        event, verb = ("bumped", "Outbid the last try of") if last else ("sent", "Sent")
        message = (
            f"{verb} {call.fn_name} as {attempt.hash}, with nonce {nonce}, at up to {gwei(max_fee)} gwei."
        )
        log.info(event, message, transaction=attempt.hash)
        return True

    def _fees(self, node: Node, last: Attempt | None) -> tuple[int, int]:
        base, tip = market_fees(node)
        max_fee = 2 * base + tip
        if last:
            max_fee, tip = max(max_fee, last.max_fee * 5 // 4 + 1), max(tip, last.tip * 5 // 4 + 1)
        max_fee = min(max_fee, self.fee_cap)
        # Nodes take a replacement only if it pays a tenth more.
        capped = max_fee < base or (last is not None and max_fee * 10 <= last.max_fee * 11)
        metrics.FEE_CAPPED.set(capped)
        if capped:
            if last and last.max_fee >= base:
                _broadcast(node, last)
            raise FeeCapError(
                f"A transaction is held back by max_fee_gwei = {gwei(self.fee_cap)}. "
                "Wait for fees to fall, or raise it and restart."
            )
        return max_fee, min(tip, max_fee)


def gwei(wei: int) -> str:
    return f"{(Decimal(wei) / GWEI).normalize():f}"


def _broadcast(node: Node, attempt: Attempt) -> None:
    with node.talking() as web3:
        try:
            web3.eth.get_transaction(HexBytes(attempt.hash))
        except TransactionNotFound:
            try:
                web3.eth.send_raw_transaction(attempt.raw)
            except Web3RPCError as error:
                if not any(words in error.message.lower() for words in _RIVALS):
                    raise
