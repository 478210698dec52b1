"""Prints a benchmark's figures beside their targets."""

from collections.abc import Iterable
from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    at_most: float | None = None
    at_least: float | None = None


def report(figures: Iterable[Figure]) -> int:
    """The exit status: 1 if a target is missed."""
    status = 0
    for what, value, at_most, at_least in figures:
        missed = (at_most is not None and value > at_most) or (at_least is not None and value < at_least)
        target = at_most or at_least
        verdict = f"  {'MISSES' if missed else 'meets'} {target:,}" if target else ""
        print(f"{what:<70}{value:>11,.{0 if value >= 100 else 1}f}{verdict}", flush=True)
        status |= missed
    return status
