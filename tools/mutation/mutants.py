"""Lists every mutant of the contracts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath

from .operators import STATEMENTS, Change, Operators
from .solc import Json, Sources
from .syntax import Span, span_of, walk

FOLDERS = ("contracts", "contracts/billing", "contracts/libraries", "contracts/market")
# These cannot be copied whole: they hold other statements, or declare a name.
_HEADED = ("IfStatement", "ForStatement", "WhileStatement", "VariableDeclarationStatement")


@dataclass(frozen=True)
class Mutant:
    number: int
    # Free of line numbers, so that it outlives changes elsewhere in the file.
    name: str
    file: str
    line: int
    function: str
    span: Span
    text: str
    # What is switched as a whole: a "statement", an "expression" or a "modifier".
    form: str
    host: Span
    witness: tuple[Span, str] | None


def find_mutants(sources: Sources, analysis: Json) -> list[Mutant]:
    trees = {file: each["ast"] for file, each in analysis["sources"].items()}
    nodes = (node for tree in trees.values() for node, _ in walk(tree))
    declarations = {node["id"]: node for node in nodes if "id" in node}
    mutants: list[Mutant] = []
    names: Counter[str] = Counter()
    for file in (file for file in sources if str(PurePosixPath(file).parent) in FOLDERS):
        source = sources[file]
        for function, change, line in _changes(trees[file], Operators(source, declarations)):
            place = f"{PurePosixPath(file).stem}.{function}"
            name = f"{place}: {_describe(source, change, line)}"
            names[name] += 1
            span = span_of(change.node)
            form, host = _host(source, line)
            mutants.append(
                Mutant(
                    number=len(mutants) + 1,
                    name=name if names[name] == 1 else f"{name} ({names[name]})",
                    file=file,
                    line=source.count(b"\n", 0, span.start) + 1,
                    function=place,
                    span=host if change.node["nodeType"] in STATEMENTS else span,
                    text=change.text,
                    form=form,
                    host=host,
                    witness=change.witness and (span_of(change.witness[0]), change.witness[1]),
                )
            )
    return mutants


def _changes(tree: Json, operators: Operators) -> Iterator[tuple[str, Change, tuple[Json, ...]]]:
    """Each change, with its function's name and the line of nodes from the changed one to the body."""
    for function, _ in walk(tree):
        if function["nodeType"] != "FunctionDefinition" or not function.get("body"):
            continue
        name = function["name"] or "constructor"
        for modifier in function["modifiers"]:
            if modifier["kind"] == "modifierInvocation":
                yield name, Change(modifier, ""), (modifier,)
        nodes = sorted(walk(function["body"]), key=lambda each: span_of(each[0]).start)
        for node, above in nodes:
            if not above or any(each["nodeType"].endswith("TypeName") for each in above):
                continue
            for change in operators.changes(node, above[0]):
                yield name, change, (node, *above) if change.node is node else (change.node, node, *above)


def _host(source: bytes, line: tuple[Json, ...]) -> tuple[str, Span]:
    if line[0]["nodeType"] == "ModifierInvocation":
        return "modifier", span_of(line[0])
    for node, parent in pairwise(line):
        span = span_of(node)
        if node["nodeType"] == "InlineAssembly":
            return "statement", span
        if node["nodeType"] in STATEMENTS and parent.get("loopExpression") is not node:
            return "statement", Span(span.start, source.index(b";", span.end - 1) + 1)
        # In a loop's header, an assignment to a tuple has no value to switch, but its right side has.
        in_header = any(each.get("loopExpression", {}).get("expression") is parent for each in line)
        # `try` needs a bare call, so only the call's arguments and options can be switched.
        is_tried = any(each.get("externalCall") is parent for each in line)
        if is_tried or parent["nodeType"] == "FunctionCallOptions":
            return "expression", span
        if parent["nodeType"] in _HEADED or (in_header and node["nodeType"] == "TupleExpression"):
            return "expression", span
    raise AssertionError(f"no statement holds {line[0]['src']}")


def _describe(source: bytes, change: Change, line: tuple[Json, ...]) -> str:
    start, end = span_of(change.node)
    old = source[start:end].decode()
    if not change.text:
        return f"remove {_squeezed(old)[:70].rstrip('; ')}"
    # A lone value means little without what is around it.
    is_leaf = change.node["nodeType"] in ("Literal", "YulLiteral", "Identifier", "MemberAccess")
    around = span_of(line[1]) if is_leaf and line[1]["nodeType"] != "IfStatement" else Span(start, end)
    before, after = source[around.start : start].decode(), source[end : around.end].decode()
    return _squeezed(f"{_squeezed(before + '[')[-40:]}{old} => {change.text}]{after}")[:150].rstrip()


def _squeezed(text: str) -> str:
    return " ".join(text.split())
