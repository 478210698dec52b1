"""The compiled contracts that the package ships, and how values cross their ABI."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from eth_abi.abi import decode
from eth_abi.exceptions import DecodingError
from web3.contract.contract import ContractFunction
from web3.types import Wei

from sledger.errors import RefusedError
from sledger.protocol.fields import keccak, to_address
from sledger.protocol.ids import unpack_id
from sledger.protocol.units import YEAR_10000, format_time

_REFUSALS = {
    "AlreadyRetired": "Machine {machineId} ended with the hour from {lastHour}, which cannot be changed now.",
    "AlreadyRevoked": "{key} is already revoked from {voidSince}. Only an earlier time changes anything.",
    "BatchOutOfOrder": "The next batch of supplements to post is number {expected}, not {given}.",
    "DayNotBegun": "The day from {day} has not begun, so it cannot be paid for yet.",
    "DayNotPosted": "The day from {day} still lacks hours. It can be closed without them from {timeout}.",
    "EmptyBatch": "Batch {batch} has no supplements, and a batch needs at least one.",
    "HourNotOver": "The hour from {hourStart} has not ended by the chain's clock. Wait for it.",
    "HourOutOfOrder": "The next hour to post starts at {expected}, not {given}.",
    "IdTaken": "The id {id} has been used, and ids are never reused. Choose another.",
    "InvalidPayee": "Money for {payee} would be lost. Give another address.",
    "KeyAlreadyUsed": "{key} has served as a custodian key before. Make a new key.",
    "NoKeyToSuspend": "Site {site} has no key, or it is already suspended.",
    "NoTerms": "{site} has no terms for the day from {day}. `sledger settlement show` lists its days.",
    "NotGovernance": "{caller} is not governance. Use that account.",
    "NotNamedKey": "Governance has not named {caller} as the next key of {site}.",
    "NotOperator": "{caller} is not the operator of {site}. Send this from the operator's account.",
    "NotPostingKey": "{caller} is not the key of {site}, or it is suspended.",
    "NotSuspended": "{key} is not the suspended key of {site}. See `sledger key list`.",
    "OwnableUnauthorizedAccount": "{account} is not governance, or was not offered it. Use that account.",
    "RoleConflict": "{account} cannot be a custodian key and also governance or an operator. Use another.",
    "TermsAboveLimit": "The tariff can be $100 at most, the cap 100,000 Wh and the fee 100%.",
    "UnknownKey": "{key} never served as a custodian key. `sledger key list` shows those that did.",
    "UnknownMachine": "The Registry lists no machine {machineId}. Ids are case-sensitive.",
    "UnknownSite": "The Registry lists no site {site}. Ids are case-sensitive.",
    "WrongCount": "The hour has {given} records and the Registry lists {expected} machines.",
    "ZeroAddress": "The zero address cannot be an operator or a meter key.",
}


@cache
def artifact(name: str) -> dict[str, Any]:
    """`abi`, `bytecode` and `deployedBytecode`."""
    compiled: dict[str, Any] = json.loads(
        files("sledger.chain").joinpath(f"artifacts/{name}.json").read_bytes()
    )
    return compiled


def calldata(call: ContractFunction) -> str:
    return str(call.build_transaction({"chainId": 0, "gas": 0, "gasPrice": Wei(0)})["data"])


def refusal(revert_data: bytes) -> RefusedError:
    """A contract's custom error, in words."""
    for error in (entry for name in ("Registry", "Ledger", "Settlement") for entry in artifact(name)["abi"]):
        types = [field["type"] for field in error.get("inputs", ())]
        if (
            error["type"] != "error"
            or keccak(f"{error['name']}({','.join(types)})".encode())[:4] != revert_data[:4]
        ):
            continue
        try:
            values = map(spell, types, decode(types, revert_data[4:]))
            fields = dict(zip((field["name"] for field in error["inputs"]), values, strict=True))
        except (DecodingError, ValueError, OverflowError):
            break
        words = _REFUSALS.get(error["name"])
        message = words.format(**fields) if words else f"The contract refused: {error['name']} {fields}"
        return RefusedError(message, error["name"])
    return RefusedError(f"The contract refused, with the data 0x{revert_data[:100].hex()}.", "")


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
