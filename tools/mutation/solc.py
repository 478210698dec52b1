"""Runs the compiler on sources in memory, and remembers its answers."""

import hashlib
import json
import subprocess
from pathlib import Path
from typing import Any

CACHE = Path(".cache/mutation")

Sources = dict[str, bytes]
Json = dict[str, Any]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_sources() -> Sources:
    paths = sorted(Path("contracts").rglob("*.sol"))
    return {path.as_posix(): path.read_bytes() for path in paths if ".cache" not in path.parts}


def analyse(sources: Sources) -> Json:
    return _run(sources, {"outputSelection": {"*": {"": ["ast"]}}})


def build(sources: Sources) -> Json:
    # With the switches in, the full optimiser would take many minutes.
    optimizer = {"enabled": True, "details": {"yulDetails": {"optimizerSteps": "u:"}}}
    wanted = ["abi", "evm.bytecode.object", "evm.deployedBytecode.object"]
    return _run(sources, {"viaIR": True, "optimizer": optimizer, "outputSelection": {"*": {"*": wanted}}})


def errors(output: Json) -> list[Json]:
    return [error for error in output.get("errors", []) if error["severity"] == "error"]


def checked(output: Json) -> Json:
    if found := errors(output):
        raise SystemExit("\n".join(error["formattedMessage"] for error in found))
    return output


def _run(sources: Sources, settings: Json) -> Json:
    request = json.dumps(
        {
            "language": "Solidity",
            "sources": {name: {"content": text.decode()} for name, text in sources.items()},
            "settings": {"evmVersion": "cancun", **settings},
        }
    )
    saved = CACHE / "solc" / f"{digest(request + Path('package-lock.json').read_text())}.json"
    if not saved.exists():
        command = ["tools/solc.js", "--standard-json", "--base-path", "node_modules"]
        answer = subprocess.run(command, input=request, stdout=subprocess.PIPE, text=True, check=True)
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_text(answer.stdout)
    output: Json = json.loads(saved.read_text())
    return output
