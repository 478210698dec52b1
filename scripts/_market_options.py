"""The options that change a market's terms."""

from collections.abc import Mapping
from typing import NamedTuple

import click

from sledger.cli.options import DOLLARS, DURATION, PERCENT, F, stack
from sledger.protocol.units import DAY, FINALITY


class _Term(NamedTuple):
    flag: str
    kind: click.ParamType
    lowest: int
    highest: int
    range_in_words: str
    default_in_words: str


_TERMS = {
    "max_escrow": _Term(
        "--max-escrow", DOLLARS, 1, 10**14, "The most that one quote locks, up to $100,000,000", "50"
    ),
    "max_duration": _Term("--max-lease", DURATION, 1, DAY, "The most time in one quote, up to a day", "6h"),
    "quote_life": _Term("--quote-life", DURATION, 1, DAY, "How long a quote lasts, up to a day", "5m"),
    "ready_timeout": _Term(
        "--ready-timeout", DURATION, 1, DAY, "How long a provider has to get ready, up to a day", "10m"
    ),
    "fee_bps": _Term("--fee", PERCENT, 0, 10_000, "The treasury's percentage of a lease's charge", "10"),
    "sla_minutes": _Term(
        "--sla-minutes",
        click.INT,
        1,
        60,
        "The minutes per GPU that a rental's hour needs to be paid, from 1 to 60",
        "57",
    ),
    "max_misses": _Term(
        "--max-misses",
        click.INT,
        1,
        255,
        "The missed hours in a row after which a renter needs no notice, from 1 to 255",
        "3",
    ),
    "penalty_bps": _Term(
        "--penalty",
        PERCENT,
        0,
        10_000,
        "The percentage of a missed hour's price that the bond pays the renter",
        "10",
    ),
    "cool_down": _Term(
        "--cool-down",
        DURATION,
        FINALITY + 1,
        365 * DAY,
        "How long a bond takes to leave, above 7 days and up to a year",
        "8d",
    ),
    "slash_bps": _Term(
        "--slash",
        PERCENT,
        1,
        10_000,
        "The percentage of the bond that a day of faulty posts costs, above zero",
        "10",
    ),
    "reward_bps": _Term(
        "--reward", PERCENT, 0, 9999, "The challenger's percentage of a slash, below 100", "20"
    ),
    "max_step_bps": _Term(
        "--max-step", PERCENT, 0, 10_000, "The percentage by which a rate can move in an hour", "12.5"
    ),
}


def term_options(command: F) -> F:
    return stack(
        *(
            click.option(
                term.flag,
                name,
                type=term.kind,
                help=f"{term.range_in_words}. By default {term.default_in_words}.",
            )
            for name, term in _TERMS.items()
        )
    )(command)


def changed_terms(options: Mapping[str, int | None]) -> dict[str, int]:
    changed = {name: value for name, value in options.items() if value is not None}
    for name, value in changed.items():
        term = _TERMS[name]
        if not term.lowest <= value <= term.highest:
            raise click.BadParameter(f"It is out of range. {term.range_in_words}.", param_hint=term.flag)
    return changed
