"""JSON files that hold many values."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from sledger.allocations.history import refusal

_MOST_NESTED = 100


def documents_in(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """JSON values one after another, or in one list, each with the line that it starts on."""
    _require_shallow(text, path)
    # Numbers stay text, so that none passes through a float.
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_without_repeats
    )
    in_list = text.lstrip().startswith("[")
    between = re.compile(r"[\s,\[\]]*" if in_list else r"\s*")
    line, counted, position = 1, 0, 0
    while (gap := between.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise refusal(
                [f"{path}: line {error.lineno}: it is not JSON ({error.msg}). Mend or remove it."]
            ) from None
        except ValueError as error:
            raise refusal([f"{path}: line {line}: {error}. Mend or remove it."]) from None
        yield line, document
    if in_list and not text.rstrip().endswith("]"):
        raise refusal([f"{path}: its list has no closing ]. Check that the file is whole."])


def _require_shallow(text: str, path: Path) -> None:
    """Python's own limit is no guard, since some libraries raise it beyond the stack."""
    brackets = re.sub(r'"(?:[^"\\\n]++|\\.)*+"?|[^][{}"]++', "", text)
    if max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0) > _MOST_NESTED:
        raise refusal([f"{path}: it is nested too deeply, past {_MOST_NESTED} levels. Check the file."])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(document := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice in one object")
    return document
