"""The Ledger, read and written as Python values."""

from collections.abc import Sequence
from dataclasses import fields

from web3.contract.contract import Contract
from web3.types import TxReceipt

from sledger.chain.node import Node
from sledger.protocol.ids import pack_id
from sledger.protocol.listings import PostedHour, Summary
from sledger.protocol.records import Record, SignedRecord
from sledger.protocol.signing import Key
from sledger.protocol.verdicts import Verdict


class Ledger:
    def __init__(self, node: Node, contract: Contract) -> None:
        self._node = node
        self.contract = contract
        self.functions = contract.functions

    def next_hour(self, site: str) -> int:
        return int(self._node.call(self.functions.nextHour(pack_id(site))))

    def hour(self, site: str, hour_start: int) -> PostedHour | None:
        summary, posted_at, *rest = self._node.call(self.functions.getHour(pack_id(site), hour_start))
        return PostedHour(Summary(*summary), posted_at, *rest) if posted_at else None

    def is_final(self, site: str, hour_start: int) -> bool:
        return bool(self._node.call(self.functions.isFinal(pack_id(site), hour_start)))

    def check_record(self, record: SignedRecord, index: int, proof: Sequence[bytes]) -> Verdict:
        return Verdict(self._node.call(self.functions.checkRecord(*_arguments(record, index, proof))))

    def verify_calldata(self, record: SignedRecord, index: int, proof: Sequence[bytes]) -> str:
        return str(self.contract.encode_abi("verifyRecord", _arguments(record, index, proof)))

    def post_hour(self, site: str, hour_start: int, summary: Summary, key: Key) -> TxReceipt:
        return self._node.send(
            self.functions.postHour(pack_id(site), hour_start, summary), key, after="latest"
        )


def _arguments(record: SignedRecord, index: int, proof: Sequence[bytes]) -> list[object]:
    struct = tuple(getattr(record, field.name) for field in fields(Record))
    return [struct, record.signature, index, list(proof)]
