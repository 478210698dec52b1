"""Files for the Safe Transaction Builder."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sledger.chain.abi import Action, calldata
from sledger.chain.contracts import Contracts
from sledger.errors import InputError
from sledger.protocol.fields import keccak, to_hex
from sledger.system.files import write_atomically


def write_safe_files(
    contracts: Contracts, actions: Sequence[Action], path: Path, safe: str, now: int
) -> list[Path]:
    """One Transaction Builder file an action, since a Safe runs a whole file in one transaction."""
    paths = (
        [path] if len(actions) == 1 else [path.with_stem(f"{path.stem}-{n + 1}") for n in range(len(actions))]
    )
    if taken := next((path for path in paths if path.exists()), None):
        raise InputError(f"{taken}: it exists and is left as it is. Choose another name.")
    for target, action in zip(paths, actions, strict=True):
        meta = {"name": None, "description": action.description, "createdFromSafeAddress": safe}
        data = calldata(action.call)
        batch = {
            "version": "1.0",
            "chainId": str(contracts.deployment.chain_id),
            "createdAt": now * 1000,
            "meta": meta,
            "transactions": [{"to": action.call.address, "value": "0", "data": data}],
        }
        meta |= {"checksum": to_hex(keccak(_checksum_text(batch).encode())), "name": action.description}
        write_atomically(target, json.dumps(batch, indent=2).encode() + b"\n", replace=False)
    return paths


def _checksum_text(value: object) -> str:
    """What the Transaction Builder hashes, with the name as null. It warns if the checksum differs."""
    compact = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)
    if isinstance(value, list):
        return f"[{','.join(map(_checksum_text, value))}]"
    if isinstance(value, dict):
        keys = sorted(value)
        return "{" + compact(keys) + "".join(f"{_checksum_text(value[key])}," for key in keys) + "}"
    return compact(value)
