"""Reads solc's syntax tree."""

from collections.abc import Iterator
from typing import NamedTuple

from .solc import Json


class Span(NamedTuple):
    start: int
    end: int


def span_of(node: Json) -> Span:
    start, length, _ = map(int, node["src"].split(":"))
    return Span(start, start + length)


def walk(node: Json, above: tuple[Json, ...] = ()) -> Iterator[tuple[Json, tuple[Json, ...]]]:
    """Each node with its ancestors, nearest first."""
    yield node, above
    for value in node.values():
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, dict) and "nodeType" in child:
                yield from walk(child, (node, *above))


def type_of(node: Json) -> str:
    return str(node.get("typeDescriptions", {}).get("typeIdentifier"))


def has_effects(expression: Json) -> bool:
    return any(_is_effect(node) for node, _ in walk(expression))


def _is_effect(node: Json) -> bool:
    if node.get("kind") == "functionCall":
        called = type_of(node["expression"])
        # Even a pure function can change a struct in memory that it is handed.
        shares_memory = called.startswith("t_function_internal") and "_memory_ptr" in called
        return shares_memory or not any(word in called for word in ("_view$", "_pure$"))
    return node["nodeType"] == "Assignment" or node.get("operator") in ("++", "--", "delete")
