"""The Ledger, read and written as Python values."""

from collections.abc import Sequence
from typing import Any

from web3.contract.contract import Contract
from web3.types import TxReceipt

from sledger.chain.abi import calldata
from sledger.chain.node import Node
from sledger.chain.wallet import Wallet, as_wallet
from sledger.protocol.fields import pack_id
from sledger.protocol.listings import PostedHour, Summary
from sledger.protocol.records import SignedRecord, SignedSupplement, signed_values
from sledger.protocol.signing import Key
from sledger.protocol.verdicts import Claim, Verdict


class Ledger:
    def __init__(self, node: Node, contract: Contract) -> None:
        self._node = node
        self.contract = contract
        self.functions = contract.functions

    def next_hour(self, site: str, block: int | None = None) -> int:
        return int(self._node.call(self.functions.nextHour(pack_id(site)), block=block))

    def hour(self, site: str, hour_start: int, block: int | None = None) -> PostedHour | None:
        return _posted(*self._node.call(self.functions.getHour(pack_id(site), hour_start), block=block))

    def posts(self, site: str, hours: Sequence[int], batches: Sequence[int] = ()) -> list[PostedHour | None]:
        """Of the hours and then of the batches."""
        calls = [self.functions.getHour(pack_id(site), start) for start in hours]
        calls += [self.functions.getBatch(pack_id(site), number) for number in batches]
        return [_posted(*each) for each in self._node.call_all(calls)]

    def is_final(self, site: str, hour_start: int) -> bool:
        return bool(self._node.call(self.functions.isFinal(pack_id(site), hour_start)))

    def check_record(self, record: SignedRecord, index: int, proof: Sequence[bytes]) -> Verdict:
        return Verdict(self._node.call(self.functions.checkRecord(*_arguments(record, index, proof))))

    def verify_calldata(self, record: SignedRecord, index: int, proof: Sequence[bytes]) -> str:
        return calldata(self.functions.verifyRecord(*_arguments(record, index, proof)))

    def post_hour(self, site: str, hour_start: int, summary: Summary, key: Key | Wallet) -> TxReceipt:
        return as_wallet(self._node, key).send(self.functions.postHour(pack_id(site), hour_start, summary))

    def next_batch(self, site: str, block: int | None = None) -> int:
        return int(self._node.call(self.functions.nextBatch(pack_id(site)), block=block))

    def batch(self, site: str, number: int, block: int | None = None) -> PostedHour | None:
        return _posted(*self._node.call(self.functions.getBatch(pack_id(site), number), block=block))

    def check_supplement(
        self, supplement: SignedSupplement, index: int, proof: Sequence[bytes], original: Claim
    ) -> Verdict:
        arguments = _supplement_arguments(supplement, index, proof, original)
        return Verdict(self._node.call(self.functions.checkSupplement(*arguments)))

    def supplement_calldata(
        self, supplement: SignedSupplement, index: int, proof: Sequence[bytes], original: Claim
    ) -> str:
        arguments = _supplement_arguments(supplement, index, proof, original)
        return calldata(self.functions.verifySupplement(*arguments))

    def post_supplements(self, site: str, number: int, summary: Summary, key: Key | Wallet) -> TxReceipt:
        return as_wallet(self._node, key).send(self.functions.postSupplements(pack_id(site), number, summary))


def _posted(summary: Any, posted_at: int, *rest: Any) -> PostedHour | None:
    return PostedHour(Summary(*summary), posted_at, *rest) if posted_at else None


def _arguments(record: SignedRecord, index: int, proof: Sequence[bytes]) -> tuple[object, ...]:
    return signed_values(record), record.signature, index, list(proof)


def _supplement_arguments(
    supplement: SignedSupplement, index: int, proof: Sequence[bytes], original: Claim
) -> tuple[object, ...]:
    return supplement.batch, _arguments(supplement, index, proof), _arguments(*original)
