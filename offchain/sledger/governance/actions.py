"""A change to the Registry, and what came of it."""

from typing import Any, NamedTuple

from web3.contract.contract import ContractFunction
from web3.logs import DISCARD
from web3.types import TxReceipt

from sledger.bundles.cids import format_cid
from sledger.chain.abi import spell
from sledger.chain.contracts import Contracts
from sledger.protocol.statuses import STATUSES


class Action(NamedTuple):
    description: str
    call: ContractFunction


def describe_events(contracts: Contracts, receipt: TxReceipt) -> list[dict[str, Any]]:
    """What the Registry did, which may differ from what was asked: times are moved up."""
    events = []
    for event in contracts.registry.contract.all_events():
        types = {field["name"]: field["type"] for field in event.abi["inputs"]}
        for log in event.process_receipt(receipt, errors=DISCARD):
            fields = {name: _spell(name, types[name], value) for name, value in log["args"].items()}
            events.append((log["logIndex"], {"event": log["event"], **fields}))
    return [event for _, event in sorted(events, key=lambda pair: pair[0])]


def _spell(name: str, abi_type: str, value: Any) -> Any:
    if name == "photos":
        return format_cid(value) if any(value) else None
    return STATUSES[value] if name == "status" else spell(abi_type, value)
