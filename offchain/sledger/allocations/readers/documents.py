"""JSON files that hold many values. Only one value is in memory at a time, and its size is limited."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sledger.allocations.history import refusal

_MOST_NESTED = 100
# Counted by their brackets and commas. A pod with its managed fields has a few thousand.
_MOST_PARTS = 100_000

_UP_TO_A_BRACKET = re.compile(r'(?:[^][{}"]++|"(?:[^"\\\n]++|\\.)*+"?)*+([][{}]|\Z)')
_START_OF_ITEMS = re.compile(r'"items"\s*:\s*\[\Z')
_NEXT_VALUE, _NEXT_ITEM, _NEXT_IN_LISTS = map(re.compile, (r"\S|\Z", r"[^\s,]|\Z", r"[^][\s,]|\Z"))


def documents_in(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """JSON values one after another, or in one list, each with the line that it starts on.

    A Kubernetes listing comes as one listing for each of its items, and then as an empty one.
    """
    in_list = re.match(r"\s*\[", text)
    values, line, counted = _Values(text), 1, 0
    try:
        for document in values.read(_NEXT_IN_LISTS if in_list else _NEXT_VALUE):
            line, counted = line + text.count("\n", counted, values.start), values.start
            yield line, document
    except ValueError as error:
        place, cause = values.start, str(error)
        if isinstance(error, json.JSONDecodeError):
            place, cause = error.pos if error.doc is text else place, f"it is not JSON ({error.msg})"
        line += text.count("\n", counted, place)
        raise refusal([f"{path}: line {line}: {cause}. Mend or remove it."]) from None
    if in_list and not text.rstrip().endswith("]"):
        raise refusal([f"{path}: its list has no closing ]. Check that the file is whole."])


class _Values:
    """`start` is where the value at hand starts."""

    def __init__(self, text: str) -> None:
        self._text, self.start = text, 0
        # Numbers stay text, so that none passes through a float.
        self._decode = json.JSONDecoder(
            parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_without_repeats
        ).raw_decode

    def read(self, next_value: re.Pattern[str]) -> Iterator[Any]:
        text, end = self._text, 0
        while self._move_to(next_value, end) < len(text):
            end, is_listing = self._measure(0, stop_at_items=True)
            if is_listing:
                head = text[self.start : end]
                while not text.startswith("]", self._move_to(_NEXT_ITEM, end)):
                    self._measure(0)
                    item, end = self._decode(text, self.start)
                    yield {"items": [item]}
                end, _ = self._measure(2)
                document, _ = self._decode(head + text[self.start : end])
            else:
                document, end = self._decode(text, self.start)
            yield document

    def _move_to(self, pattern: re.Pattern[str], position: int) -> int:
        self.start = next(pattern.finditer(self._text, position)).start()
        return self.start

    def _measure(self, depth: int, *, stop_at_items: bool = False) -> tuple[int, bool]:
        """Where the value ends, or its items begin. Some libraries raise Python's own limit on nesting."""
        text, end, parts = self._text, self.start, 0
        if not depth and not text.startswith(("[", "{"), end):
            return end, False
        for found in _UP_TO_A_BRACKET.finditer(text, end):
            bracket, (start, end) = found[1], found.span()
            depth += 1 if bracket in ("[", "{") else -1
            parts += 1 + text.count(",", start, end)
            if depth > _MOST_NESTED:
                raise ValueError(f"it is nested too deeply, past {_MOST_NESTED} levels")
            if parts > _MOST_PARTS:
                raise ValueError(f"it has over {_MOST_PARTS:,} parts, which no event or pod has")
            if stop_at_items and (depth, bracket) == (2, "[") and _START_OF_ITEMS.search(text, start, end):
                return end, True
            if not depth:
                break
        return end, False


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(document := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice in one object")
    return document
