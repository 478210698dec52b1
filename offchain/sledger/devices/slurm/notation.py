"""Slurm's host lists and GRES strings. Both raise ValueError for what they cannot read."""

import re
from typing import NamedTuple

# A few characters can stand for many names, and a user can put any in a job's comment.
_MOST_NAMES = 100_000
_MOST_RANGES_IN_A_NAME = 8
_LONGEST_NAME = 253
_MOST_INDEXES = 1024
_SHARING = ("shard", "mps")


class Gres(NamedTuple):
    """The GPUs in a GRES string. `indexes` is None if it only counts them."""

    gpus: int
    indexes: frozenset[int] | None
    shared: bool


def expand_hosts(hostlist: str, most: int = _MOST_NAMES) -> list[str]:
    """In Slurm's order: `a[08-09],b` is a08, a09 and b."""
    hosts: list[str] = []
    for pattern in _split(hostlist):
        names = [""]
        for position, part in enumerate(re.split(r"\[([^\[\]]*)\]", pattern)):
            endings = _numbers(part, most) if position % 2 else [part]
            if (
                "[" in part
                or position > 2 * _MOST_RANGES_IN_A_NAME
                or len(names[-1]) + len(endings[-1]) > _LONGEST_NAME
                or len(hosts) + len(names) * len(endings) > most
            ):
                raise ValueError("a host list is malformed or too long")
            names = [name + ending for name in names for ending in endings]
        hosts += names
    return hosts


def parse_gres(text: str) -> Gres:
    count, shared = 0, False
    indexes: list[int] = []
    for item in _split(text):
        head, _, detail = item.removesuffix(")").partition("(")
        name, *rest = head.split(":")
        stated = int(rest[-1]) if rest and rest[-1].isdecimal() else None
        if name in _SHARING:
            shared |= stated != 0
        elif name == "gpu":
            is_listed = detail.startswith("IDX:") and detail != "IDX:N/A"
            listed = _numbers(detail[4:], _MOST_INDEXES - len(indexes)) if is_listed else []
            indexes += map(int, listed)
            if stated is None:
                stated = int(detail[4:]) if detail.startswith("CNT:") else len(listed) or 1
            if stated < 0:
                raise ValueError("a count of GPUs is negative")
            count += stated
    distinct = frozenset(indexes)
    return Gres(count, distinct if len(distinct) == count else None, shared)


def _split(text: str) -> list[str]:
    """At the commas outside brackets."""
    return re.findall(r"(?:\([^()]*\)|\[[^\[\]]*\]|[^,])+", text.strip())


def _numbers(ranges: str, most: int) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span)
        values = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not match or not values or len(numbers) + len(values) > most:
            raise ValueError("a range of numbers is malformed or too long")
        numbers += (str(value).zfill(len(match[1])) for value in values)
    return numbers
