"""The compiled contracts that the package ships, and how values cross their ABI."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from web3.contract.contract import ContractFunction
from web3.types import Wei

from sledger.protocol.fields import to_address
from sledger.protocol.ids import unpack_id
from sledger.protocol.units import YEAR_10000, format_time


@cache
def artifact(name: str) -> dict[str, Any]:
    """`abi` and `bytecode`."""
    compiled: dict[str, Any] = json.loads(
        files("sledger.chain").joinpath(f"artifacts/{name}.json").read_bytes()
    )
    return compiled


def calldata(call: ContractFunction) -> str:
    return str(call.build_transaction({"chainId": 0, "gas": 0, "gasPrice": Wei(0)})["data"])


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
