"""Slurm's host lists and GRES strings. Both raise ValueError for what they cannot read."""

import re
from typing import NamedTuple

_MOST_NAMES = 100_000
_SHARING = ("shard", "mps")


class Gres(NamedTuple):
    """The GPUs in a GRES string. `indexes` is None if it only counts them."""

    gpus: int
    indexes: frozenset[int] | None
    shared: bool


def expand_hosts(hostlist: str) -> list[str]:
    """In Slurm's order: `a[08-09],b` is a08, a09 and b."""
    hosts: list[str] = []
    for pattern in _split(hostlist):
        names = [""]
        for position, part in enumerate(re.split(r"\[([^\]]*)\]", pattern)):
            endings = _numbers(part) if position % 2 else [part]
            if "[" in part or len(hosts) + len(names) * len(endings) > _MOST_NAMES:
                raise ValueError("a host list is malformed or too long")
            names = [name + ending for name in names for ending in endings]
        hosts += names
    return hosts


def parse_gres(text: str) -> Gres:
    count, shared = 0, False
    indexes: set[int] = set()
    for item in _split(text):
        head, _, detail = item.removesuffix(")").partition("(")
        name, *rest = head.split(":")
        stated = int(rest[-1]) if rest and rest[-1].isdecimal() else None
        if name in _SHARING:
            shared |= stated != 0
        elif name == "gpu":
            listed = _numbers(detail[4:]) if detail.startswith("IDX:") and detail != "IDX:N/A" else []
            indexes.update(map(int, listed))
            if stated is None:
                stated = int(detail[4:]) if detail.startswith("CNT:") else len(listed) or 1
            count += stated
    return Gres(count, frozenset(indexes) if len(indexes) == count else None, shared)


def _split(text: str) -> list[str]:
    """At the commas outside brackets."""
    return re.findall(r"(?:\([^()]*\)|\[[^\[\]]*\]|[^,])+", text.strip())


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span)
        values = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not match or not values or len(numbers) + len(values) > _MOST_NAMES:
            raise ValueError("a range of numbers is malformed or too long")
        numbers += (str(value).zfill(len(match[1])) for value in values)
    return numbers
