"""The contracts' events, with their fields spelled for people."""

from functools import cache
from typing import Any

from eth_abi.abi import decode
from eth_utils.abi import collapse_if_tuple, event_abi_to_log_topic
from web3.types import LogReceipt

from sledger.chain.abi import artifact, spell
from sledger.protocol.cids import format_cid
from sledger.protocol.statuses import STATUSES

DESCRIBED = ("Registry", "Settlement")


@cache
def _events() -> dict[bytes, Any]:
    entries = (entry for name in DESCRIBED for entry in artifact(name)["abi"])
    return {event_abi_to_log_topic(entry): entry for entry in entries if entry["type"] == "event"}


def describe(log: LogReceipt) -> dict[str, Any] | None:
    """`event` and then its fields, or None if it is not the Registry's or the Settlement's."""
    event = _events().get(log["topics"][0]) if log["topics"] else None
    if event is None:
        return None
    # As bytes, since a contract does not check that text is UTF-8.
    types = {field["name"]: collapse_if_tuple(field).replace("string", "bytes") for field in event["inputs"]}
    values: dict[str, Any] = {}
    for indexed, data in ((True, b"".join(log["topics"][1:])), (False, log["data"])):
        names = [field["name"] for field in event["inputs"] if field["indexed"] is indexed]
        values |= dict(zip(names, decode([types[name] for name in names], data), strict=True))
    return {
        "event": event["name"],
        **{name: _spell(name, types[name], value) for name, value in values.items()},
    }


def _spell(name: str, abi_type: str, value: Any) -> Any:
    if name == "photos":
        return format_cid(value) if any(value) else None
    if abi_type == "bytes[]":
        return [_spell(name, "bytes", item) for item in value]
    if abi_type == "bytes":
        return value.decode(errors="replace")
    return STATUSES[value] if name == "status" else spell(abi_type, value)
