"""A plan of transactions is either sent now, or written to files for the Safe Transaction Builder."""

import json
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from web3.contract.contract import ContractFunction
from web3.types import TxReceipt

from sledger.chain.abi import DESCRIBED, Action, calldata, describe
from sledger.chain.contracts import Contracts
from sledger.chain.settlement import FORMER_SETTLEMENT
from sledger.chain.wallet import Wallet
from sledger.errors import InputError
from sledger.protocol.fields import keccak, to_hex
from sledger.system.files import read_bytes, write_atomically


class Plan(NamedTuple):
    actions: Sequence[Action]
    # The account that the contract expects these from, and so by default the Safe's address.
    sender: str


class Sent(NamedTuple):
    description: str
    receipt: TxReceipt
    # What was done may differ from what was asked, since the contracts move times up.
    events: list[dict[str, Any]]


def plan_one(description: str, call: ContractFunction, sender: str) -> Plan:
    return Plan([Action(description, call)], sender)


def in_order(actions: Sequence[Action], sender: str) -> Plan:
    """Each builds on those before it."""
    return Plan([each._replace(builds_on_the_last=bool(n)) for n, each in enumerate(actions)], sender)


def send_plan(contracts: Contracts, plan: Plan, wallet: Wallet, purpose: str) -> Iterator[Sent]:
    """Each is mined before the next is sent. The last serves the purpose, and the caller must `forget` it."""
    for number, (description, call, _) in enumerate(plan.actions, 1):
        if number < len(plan.actions):
            receipt = wallet.send(call, description, part_of=purpose)
        else:
            receipt = wallet.send(call, description, purpose, is_reported=False)
        yield sent_in(contracts, description, receipt)


def sent_in(contracts: Contracts, description: str, receipt: TxReceipt) -> Sent:
    described = {contracts.deployment.contracts.get(name) for name in (*DESCRIBED, FORMER_SETTLEMENT)}
    events = (describe(log) for log in receipt["logs"] if log["address"] in described)
    return Sent(description, receipt, list(filter(None, events)))


def write_safe_files(contracts: Contracts, plan: Plan, path: Path) -> list[Path]:
    """One Transaction Builder file an action, since a Safe runs a whole file in one transaction."""
    actions, safe = plan
    # Owners should not gather signatures for a call that would fail.
    for action in actions:
        if not action.builds_on_the_last:
            contracts.node.call(action.call, sender=safe)
    paths = (
        [path] if len(actions) == 1 else [path.with_stem(f"{path.stem}-{n + 1}") for n in range(len(actions))]
    )
    # A command that is run again finds its own files. Any other file is in the way.
    new = [
        (target, action)
        for target, action in zip(paths, actions, strict=True)
        if not (target.is_file() and _is_file_of(action, safe, read_bytes(target)))
    ]
    require_absent(*(target for target, _ in new))
    for target, action in new:
        meta = {"name": None, "description": action.description, "createdFromSafeAddress": safe}
        batch = {
            "version": "1.0",
            "chainId": str(contracts.deployment.chain_id),
            "createdAt": int(time.time()) * 1000,
            "meta": meta,
            "transactions": [{"to": action.call.address, "value": "0", "data": calldata(action.call)}],
        }
        meta |= {"checksum": to_hex(keccak(_checksum_text(batch).encode())), "name": action.description}
        write_atomically(target, json.dumps(batch, indent=2).encode() + b"\n", replace=False)
    return paths


def _is_file_of(action: Action, safe: str, content: bytes) -> bool:
    return all(f'"{part}"'.encode() in content for part in (safe, action.call.address, calldata(action.call)))


def require_absent(*paths: Path) -> None:
    """Call it before a step that cannot be taken back, and whose result goes to these files."""
    if taken := next((path for path in paths if path.exists()), None):
        raise InputError(f"{taken}: it exists and is left as it is. Choose another name.")


def _checksum_text(value: object) -> str:
    """What the Transaction Builder hashes, with the name as null. It warns if the checksum differs."""
    compact = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)
    if isinstance(value, list):
        return f"[{','.join(map(_checksum_text, value))}]"
    if isinstance(value, dict):
        keys = sorted(value)
        return "{" + compact(keys) + "".join(f"{_checksum_text(value[key])}," for key in keys) + "}"
    return compact(value)
