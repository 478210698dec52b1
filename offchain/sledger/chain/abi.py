"""The compiled contracts that the package ships, and how calls, events and values cross their ABI."""

import json
from collections.abc import Mapping
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, NamedTuple

from eth_abi.abi import decode
from eth_abi.exceptions import DecodingError
from eth_typing import HexStr
from eth_utils.abi import collapse_if_tuple, event_abi_to_log_topic, get_abi_input_types, get_abi_output_types
from eth_utils.address import to_checksum_address
from web3 import Web3
from web3.contract.contract import Contract, ContractEvents, ContractFunction, ContractFunctions
from web3.exceptions import BadFunctionCallOutput
from web3.types import LogReceipt

from sledger.protocol.fields import format_cid, to_address, to_hex, unpack_id
from sledger.protocol.listings import STATUSES
from sledger.protocol.units import YEAR_10000, format_time


@cache
def artifact(name: str) -> dict[str, Any]:
    """`abi` and `bytecode`."""
    compiled: dict[str, Any] = json.loads(
        files("sledger.chain").joinpath(f"artifacts/{name}.json").read_bytes()
    )
    return compiled


class Deployed(Contract):
    """web3's own way builds every function and event twice, which costs a command a tenth of a second."""

    def __init__(self, w3: Web3, address: str, abi: Any) -> None:
        self.w3, self.address, self.abi = w3, to_checksum_address(address), abi

    @cached_property
    def functions(self) -> ContractFunctions:  # type: ignore[override]
        return ContractFunctions(self.abi, self.w3, self.address)

    @cached_property
    def events(self) -> ContractEvents:  # type: ignore[override]
        return ContractEvents(self.abi, self.w3, self.address)


def calldata(call: ContractFunction) -> HexStr:
    return HexStr(call.selector + call.w3.codec.encode(get_abi_input_types(call.abi), call.arguments).hex())


def returned(call: ContractFunction, answer: bytes) -> Any:
    """The call's one value, or a list of its several."""
    try:
        decoded = decode(get_abi_output_types(call.abi), answer)
    except DecodingError as error:
        raise BadFunctionCallOutput from error
    values = list(map(_tidy, call.abi["outputs"], decoded))
    return values[0] if len(values) == 1 else values


def _tidy(field: Mapping[str, Any], value: Any) -> Any:
    """An array becomes a list, and an address gets its checksum."""
    element, is_array, _ = field["type"].rpartition("[")
    if is_array:
        return [_tidy({**field, "type": element}, each) for each in value]
    if field["type"] == "tuple":
        return tuple(map(_tidy, field["components"], value))
    return to_address(bytes.fromhex(value[2:])) if field["type"] == "address" else value


def spell(abi_type: str, value: Any) -> Any:
    """An error's or an event's field, in which a `bytes32` is an id and these integers are times."""
    match abi_type:
        case "bytes32":
            return unpack_id(value)
        case "address":
            return to_address(bytes.fromhex(value[2:]))
        case "uint40" | "uint64" if value < YEAR_10000:
            return format_time(value)
    return value


class Action(NamedTuple):
    description: str
    call: ContractFunction
    # It would fail until the action before it is mined, so it cannot be tried ahead.
    builds_on_the_last: bool = False


DESCRIBED = ("Registry", "Settlement", "Payouts", "Invoices")


@cache
def _events() -> dict[bytes, Any]:
    entries = (entry for name in DESCRIBED for entry in artifact(name)["abi"])
    return {event_abi_to_log_topic(entry): entry for entry in entries if entry["type"] == "event"}


def describe(log: LogReceipt) -> dict[str, Any] | None:
    """`event` and then its fields, or None if it is not of one of those contracts."""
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
    if name == "tenantRef":
        return to_hex(value)
    if name == "owners":
        return [[spell("address", owner), parts] for owner, parts in value]
    if name in ("photos", "cid"):
        return format_cid(value) if any(value) else None
    if abi_type == "bytes[]":
        return [_spell(name, "bytes", item) for item in value]
    if abi_type == "bytes":
        return value.decode(errors="replace")
    return STATUSES[value] if name == "status" else spell(abi_type, value)
