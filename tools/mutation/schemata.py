"""Writes all the mutants into one build. The balance of `SWITCH` says which one is on."""

import re
from collections import defaultdict
from pathlib import Path

from . import solc
from .mutants import Mutant
from .solc import Sources
from .syntax import Span

SWITCH = "0x0000000000000000000000000000000000005117"
# With this balance none is on, and the code logs which would have mattered.
PROBING = 10**9

# Anvil prints a call to this address, even from a view or a transaction that reverts.
_HELPERS = f"""
pragma solidity ^0.8.24;
function _on(uint256 number) view returns (bool) {{ return address({SWITCH}).balance == number; }}
function _seen(string memory numbers, bool matters) view returns (bool) {{
    if (matters && _on({PROBING})) {{
        address console = 0x000000000000000000636F6e736F6c652e6c6f67;
        (matters,) = console.staticcall(abi.encodeWithSignature("log(string)", numbers));
    }}
    return false;
}}
""".encode()
_IMPORT = b'\nimport {_on, _seen} from "Switch.sol";\n'

# Where each modifier is defined, and when it refuses a call.
_MODIFIERS = {
    "onlyOwner": ("@openzeppelin/contracts/access/Ownable.sol", "msg.sender != owner()"),
    "onlyParts": ("contracts/Settlement.sol", "msg.sender != address(PAYOUTS) && msg.sender != INVOICES"),
    "nonReentrant": (
        "@openzeppelin/contracts/utils/ReentrancyGuardTransient.sol",
        "_reentrancyGuardEntered()",
    ),
}


def compilable(sources: Sources, mutants: list[Mutant]) -> list[Mutant]:
    """Those that are valid Solidity."""
    while True:
        woven = weave(sources, mutants)
        output = solc.analyse(woven)
        invalid = {_number_at(woven, error) for error in solc.errors(output)} - {None}
        if not invalid:
            solc.checked(output)
            return mutants
        mutants = [mutant for mutant in mutants if mutant.number not in invalid]


def weave(sources: Sources, mutants: list[Mutant]) -> Sources:
    woven = {"Switch.sol": _HELPERS}
    for file, source in sources.items():
        text = _weave_file(source, [mutant for mutant in mutants if mutant.file == file])
        woven[file] = re.sub(rb"\bpure\b", b"view", text) + _IMPORT
    for name, (file, refuses) in _MODIFIERS.items():
        source = woven.get(file) or Path("node_modules", file).read_bytes() + _IMPORT
        woven[file] = _with_twin(source, name, refuses)
    return woven


def _weave_file(source: bytes, mutants: list[Mutant]) -> bytes:
    hosted: dict[Span, list[Mutant]] = defaultdict(list)
    for mutant in mutants:
        hosted[mutant.host].append(mutant)
    for host in sorted(hosted, reverse=True):
        source = source[: host.start] + _switch(source, host, hosted[host]).encode() + source[host.end :]
    return source


def _switch(source: bytes, host: Span, mutants: list[Mutant]) -> str:
    """Each branch is the host's own text with one change, so it means what that edit of the file would."""
    original, form = _probed(source, host, mutants), mutants[0].form
    if form == "modifier":
        return f'{original}Unless({mutants[0].number}, "mutants {mutants[0].number}")'
    branches = []
    for mutant in mutants:
        before, after = source[host.start : mutant.span.start], source[mutant.span.end : host.end]
        text = before.decode() + mutant.text + after.decode()
        body = f"{{ {text} }}" if form == "statement" else f"({text})"
        branches.append((f"_on({mutant.number})", f"/*<{mutant.number}*/{body}/*>*/"))
    numbers = " ".join(str(mutant.number) for mutant in mutants if not mutant.witness)
    if numbers:
        branches[0] = (f'_seen("mutants {numbers}", true) || {branches[0][0]}', branches[0][1])
    if form == "statement":
        return "{ " + "".join(f"if ({on}) {body} else " for on, body in branches) + f"{{ {original} }} }}"
    return "(" + "".join(f"{on} ? {body} : " for on, body in branches) + f"({original}))"


def _probed(source: bytes, host: Span, mutants: list[Mutant]) -> str:
    insertions = []
    for mutant in mutants:
        if mutant.witness:
            (start, end), condition = mutant.witness
            seen = f'/*<{mutant.number}*/_seen("mutants {mutant.number}", {condition})/*>*/'
            insertions += [(start, -end, f"((_on({PROBING}) && {seen}) || "), (end, -len(source), ")")]
    pieces, position = [], host.start
    for at, _, text in sorted(insertions):
        pieces += [source[position:at].decode(), text]
        position = at
    return "".join(pieces) + source[position : host.end].decode()


def _with_twin(source: bytes, name: str, refuses: str) -> bytes:
    found = re.search(rf"modifier {name}\(\) (\{{.*?\}})".encode(), source, re.DOTALL)
    assert found, name
    twin = f"""
        modifier {name}Unless(uint256 number, string memory label) {{
            _seen(label, {refuses});
            if (_on(number)) {{ _; }} else {found[1].decode()}
        }}"""
    return source[: found.end()] + twin.encode() + source[found.end() :]


def _number_at(woven: Sources, error: solc.Json) -> int | None:
    place = error["sourceLocation"]
    found = re.search(rb"/\*<(\d+)\*/(?:(?!/\*[<>]).)*\Z", woven[place["file"]][: place["start"]], re.DOTALL)
    return int(found[1]) if found else None
