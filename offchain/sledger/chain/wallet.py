"""Sends from a key and waits for the receipt, so that a run which ends in doubt can safely be repeated."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal, NamedTuple

from click import get_app_dir
from web3.contract.contract import ContractConstructor, ContractFunction
from web3.types import TxReceipt

from sledger.chain.deployment import MAX_BLOCK_AGE
from sledger.chain.fees import MAX_FEE_GWEI, gwei, wei
from sledger.chain.node import Block, Node
from sledger.chain.rpc import NodeError
from sledger.chain.sending import Attempt, Request, Sender, next_nonce
from sledger.chain.signers import LocalSigner, TransactionSigner
from sledger.errors import RefusedError, SledgerError, UnreachableError
from sledger.protocol.codec import encode
from sledger.protocol.fields import json_object, parse_hex, to_hex
from sledger.protocol.signing import Key
from sledger.protocol.units import MINUTE
from sledger.system import log
from sledger.system.files import MIB, make_folder, read_json, reporting, waiting_for, write_atomically

WAIT_SECONDS = 5 * MINUTE
_FIRST_POLL, _LONGEST_POLL = 0.02, 4
# A nonce is used, and none of its tries has a receipt.
_RECEIPT_SECONDS = MINUTE


class PendingError(UnreachableError):
    """A transaction was sent, and whether it is mined is not known."""


@json_object
@dataclass(frozen=True)
class _Try:
    description: str
    # What names the whole task that this finishes. Empty if doing it twice would cost only gas.
    purpose: str
    to: str | None
    data: str
    nonce: int
    max_fee: int
    tip: int
    gas: int
    raw: str
    signed_at: int

    def attempt(self, sender: str) -> Attempt:
        figures = self.nonce, self.max_fee, self.tip, self.gas
        return Attempt(sender, *figures, self.data, parse_hex(self.raw), self.signed_at)

    @property
    def hash(self) -> str:
        return self.attempt("").hash


@json_object
@dataclass(frozen=True)
class _LastMined:
    hash: str
    block: int
    seen_at: int


@json_object
@dataclass(frozen=True)
class _Pending:
    """Every try that is not yet accounted for, the newest last."""

    version: Literal[1] = 1
    tries: tuple[_Try, ...] = ()
    mined: _LastMined | None = None


class _Journal:
    """`request` and `purpose` are those of whatever is being sent now."""

    request: Request
    purpose: str

    def __init__(self, folder: Path) -> None:
        self.path = folder / "pending.json"
        saved = read_json(_Pending, self.path, 64 * MIB) if self.path.exists() else _Pending()
        self.tries, self.mined = list(saved.tries), saved.mined
        # Tries that wait behind a nonce which a reorg has freed.
        self.later: list[_Try] = []

    def focus(self, unused: int) -> None:
        every = self.tries + self.later
        self.tries = [each for each in every if each.nonce <= unused]
        self.later = [each for each in every if each.nonce > unused]

    def holds(self, request: Request) -> bool:
        return any(each.data == request.data for each in self.tries)

    def last(self, sender: str, nonce: int) -> Attempt | None:
        return self.tries[-1].attempt(sender) if self.tries and self.tries[-1].nonce == nonce else None

    def add(self, attempt: Attempt) -> None:
        name, to, data = self.request
        figures = attempt.nonce, attempt.max_fee, attempt.tip, attempt.gas
        self._save(
            [
                *self.tries,
                _Try(name, self.purpose, to, data, *figures, to_hex(attempt.raw), attempt.signed_at),
            ]
        )

    def clear(self, receipt: TxReceipt | None = None) -> None:
        if receipt:
            self.mined = _LastMined(hash_of(receipt), receipt["blockNumber"], int(time.time()))
        self._save([])

    def _save(self, tries: list[_Try]) -> None:
        write_atomically(
            self.path, encode(_Pending(1, (*self.later, *tries), self.mined), indent=2), mode=0o600
        )
        self.tries = tries


class Mined(NamedTuple):
    description: str
    purpose: str
    receipt: TxReceipt


class Wallet:
    """A key that can send. Each key's unfinished transaction is kept under `folder`.

    `tell` is given a sentence about each transaction as it leaves. Two threads or processes take turns.
    """

    def __init__(
        self,
        node: Node,
        key: Key | TransactionSigner,
        *,
        max_fee_gwei: Decimal = MAX_FEE_GWEI,
        cap_setting: str = "max_fee_gwei",
        folder: Path | None = None,
        tell: Callable[[str], None] = lambda words: log.info("sent", words),
    ) -> None:
        self.node, self._key, self.address, self._tell = node, key, key.address, tell
        self._signer = LocalSigner(key) if isinstance(key, Key) else key
        self._folder = folder or Path(get_app_dir("sledger"), "transactions")
        self._sender = Sender(wei(max_fee_gwei), cap_setting, self._tell_sent)

    @property
    def key(self) -> Key:
        """For what else its holder signs, such as quotes."""
        assert isinstance(self._key, Key)
        return self._key

    def resume(self, purpose: str = "") -> Mined | None:
        """Finishes what an earlier run left in doubt, and gives it if it served this purpose.

        Call it before reading the state from which the next transaction is worked out, and then `forget` it.
        """
        with self._journal() as journal:
            return self._resume(journal, purpose)

    def send(
        self,
        action: ContractFunction | ContractConstructor,
        description: str = "",
        purpose: str = "",
        *,
        part_of: str = "",
        is_reported: bool = True,
    ) -> TxReceipt:
        """With a `purpose`, it is not sent if an earlier run that ended in doubt has served that purpose.

        A step that only prepares for a purpose is `part_of` it. Unless it `is_reported`, it stays in doubt
        until `forget` is called.
        """
        request = Request.of(action)
        request = request._replace(name=description or request.name)
        with self._journal() as journal:
            while True:
                earlier = self._resume(journal, purpose or part_of)
                mined = earlier or self._wait(journal, request, purpose, self._free_nonce(journal))
                if mined and part_of and mined.purpose == part_of and mined.receipt["status"]:
                    raise PendingError(
                        f"{mined.description}: an earlier run has done it, in {hash_of(mined.receipt)}. "
                        "Run the same command again to see the result."
                    )
                if mined and (mined.purpose or mined.description) == (purpose or request.name):
                    break
                # A try that was given up has been mined after all.
                if mined:
                    self._report_earlier(journal, mined)
            if is_reported or not mined.receipt["status"]:
                journal.clear(mined.receipt)
        if not mined.receipt["status"]:
            raise UnreachableError(
                f"Transaction {hash_of(mined.receipt)} was mined and reverted. Try again to see why."
            )
        return mined.receipt

    def forget(self, receipt: TxReceipt) -> None:
        """Its outcome has been reported, so the same purpose may be served again."""
        with self._journal() as journal:
            if reported := [each for each in journal.tries if each.hash == hash_of(receipt)]:
                journal.focus(reported[0].nonce)
                journal.clear(receipt)

    @contextmanager
    def _journal(self) -> Iterator[_Journal]:
        folder = self._folder / f"{self.node.chain_id}-{self.address}"
        with reporting(folder, "write"):
            make_folder(folder)
        with waiting_for(folder):
            journal = _Journal(folder)
            # Another process may have sent it, and this one may have reached an endpoint that lags.
            if (mined := journal.mined) and 0 <= (age := time.time() - mined.seen_at) < MAX_BLOCK_AGE:
                self.node.note_mined(mined.hash, mined.block, age)
            yield journal

    def _resume(self, journal: _Journal, purpose: str) -> Mined | None:
        if not (journal.tries or journal.later):
            return None
        # First, so that no state from before its block is read.
        for each in journal.tries + journal.later:
            self.node.receipt(each.hash)
        head = self.node.head()
        journal.focus(unused := next_nonce(self.node, self.address, head))
        if journal.later and self.node.is_development:
            # The chain was started afresh.
            journal.later = []
        if stranded := [each for each in journal.later if purpose and each.purpose == purpose]:
            raise PendingError(
                f"{stranded[-1].description}: {stranded[-1].hash} waits for an earlier transaction, "
                "which the chain has dropped or the RPC endpoint has not seen. Run the same command again "
                f"later. If this stays, first send any other transaction from {self.address}."
            )
        if not journal.tries:
            return None
        last = journal.tries[-1]
        is_same = bool(purpose) and last.purpose == purpose
        if unused == last.nonce:
            is_alive = is_same or isinstance(self.node.attempt("eth_getTransactionByHash", last.hash), dict)
            if not (is_alive and self._would_succeed(last, head)):
                # The next transaction takes its nonce, so only one of the two can be mined.
                return None
        self._tell(f"{last.description}: an earlier run sent {last.hash}. Waiting for it.")
        mined = self._wait(
            journal,
            Request(last.description, last.to, last.data),
            last.purpose,
            last.nonce,
            is_wanted=is_same,
        )
        if mined and purpose and mined.purpose == purpose and mined.receipt["status"]:
            return mined
        if mined:
            self._report_earlier(journal, mined)
        return None

    def _would_succeed(self, sent: _Try, head: Block) -> bool:
        try:
            self.node.read("eth_call", {"from": self.address, "to": sent.to, "data": sent.data}, head.number)
        except RefusedError:
            return False
        return True

    def _free_nonce(self, journal: _Journal) -> int:
        if journal.tries:
            return journal.tries[-1].nonce
        unused = next_nonce(self.node, self.address)
        if self.node.quantity("eth_getTransactionCount", self.address, "pending") > unused:
            raise UnreachableError(
                f"A transaction of {self.address} from another program is not mined yet, so none was sent. "
                "Wait for it and check what it did, and give a service a key of its own."
            )
        return unused

    def _wait(
        self, journal: _Journal, request: Request, purpose: str, nonce: int, *, is_wanted: bool = True
    ) -> Mined | None:
        """Until a try of this nonce is mined. None if something else took it harmlessly."""
        journal.request, journal.purpose = request, purpose
        started, trouble, used_at = time.monotonic(), "", None
        while (waited := time.monotonic() - started) < WAIT_SECONDS:
            is_sent = journal.holds(request)
            try:
                if mined := self._mined(journal):
                    return mined
                if journal.tries and next_nonce(self.node, self.address) > nonce:
                    used_at = waited if used_at is None else used_at
                    if waited >= used_at + _RECEIPT_SECONDS:
                        break
                elif self._sender.push(
                    self.node, journal, self._signer, request, time.time(), nonce, replace=not is_sent
                ):
                    if not journal.tries:
                        return None
                    if not is_sent:
                        continue
            except SledgerError as error:
                # Before anything has left, a failure is a plain failure.
                if not journal.holds(request):
                    raise
                if trouble != (trouble := f" {error}"):
                    self._tell(f"{request.name}: still waiting.{trouble}")
            time.sleep(min(_FIRST_POLL + waited / 4, _LONGEST_POLL))
        hashes = " or ".join(each.hash for each in journal.tries)
        if used_at is None:
            raise PendingError(
                f"{request.name}: {hashes} is not known to be mined yet.{trouble} "
                "Run the same command again: it goes on waiting, and does not send a second one."
            )
        if purpose and is_wanted:
            raise PendingError(
                f"{request.name}: it may be mined, but the RPC endpoint has no receipt of {hashes}. "
                "Run the same command with another endpoint. "
                f"If a block explorer does not know it either, remove {journal.path}."
            )
        self._tell(f"{request.name}: a transaction was mined, but it is not known if that was {hashes}.")
        journal.clear()
        return None

    def _mined(self, journal: _Journal) -> Mined | None:
        for each in reversed(journal.tries):
            if receipt := self.node.receipt(each.hash):
                # So that the next command sees its effect too.
                with suppress(NodeError):
                    self.node.head()
                return Mined(each.description, each.purpose, receipt)
        return None

    def _tell_sent(self, request: Request, attempt: Attempt, last: Attempt | None) -> None:
        replaced = f" It takes the place of {last.hash}, which is not mined." if last else ""
        self._tell(
            f"{request.name}: sending {attempt.hash}, at up to {gwei(attempt.max_fee)} gwei.{replaced}"
        )

    def _report_earlier(self, journal: _Journal, mined: Mined) -> None:
        outcome = "done" if mined.receipt["status"] else "reverted"
        self._tell(f"{mined.description}, from an earlier run: {outcome} in {hash_of(mined.receipt)}.")
        journal.clear(mined.receipt)


def as_wallet(node: Node, key: Key | Wallet) -> Wallet:
    return key if isinstance(key, Wallet) else Wallet(node, key)


def hash_of(receipt: TxReceipt) -> str:
    return receipt["transactionHash"].to_0x_hex()
