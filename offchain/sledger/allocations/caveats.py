"""What an export leaves out. It is said beside the export, whose own bytes never change for it."""

import json
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from sledger.allocations import schema
from sledger.allocations.adjustments import proposals, read_parts
from sledger.allocations.closing import unpriced
from sledger.allocations.declared import not_counted_among, read_declarations
from sledger.allocations.history import count_waiting
from sledger.allocations.periods import closed_periods
from sledger.allocations.rates import Card, frozen_cards
from sledger.allocations.selection import Level, Selection

_MOST_NAMED = 30


class Caveats(NamedTuple):
    """`adjustments` and `proposals` count those that are left out. `unfrozen` has closed periods."""

    adjustments: int = 0
    proposals: int = 0
    unpriced: Sequence[str] = ()
    unfrozen: Sequence[str] = ()
    not_counted: Sequence[str] = ()
    waiting: int = 0

    def sentences(self) -> Iterator[str]:
        if self.adjustments:
            yield (
                f"This leaves out {self.adjustments:,} adjustments. "
                "To include them, give --net and a range of whole days."
            )
        if self.proposals:
            yield (
                f"{self.proposals:,} proposed adjustments are undecided. "
                "`sledger allocations adjust list` shows them."
            )
        if self.unpriced:
            yield f"These have no rate, so they have no cost and no FOCUS row: {_named(self.unpriced)}."
        if self.unfrozen:
            yield (
                f"{_named(self.unfrozen)} was closed with no rate card, so today's card prices it. "
                "Close it again to freeze its prices."
            )
        if self.not_counted:
            yield (
                f"These resources are not counted: {_named(self.not_counted)}. "
                "Say what each is with `sledger allocations declare`."
            )
        if self.waiting:
            yield (
                f"{self.waiting:,} resources have events and no create event. "
                "They are not counted until you import it."
            )


def read_caveats(db: Connection, selection: Selection, *, priced: bool, net: bool) -> Caveats:
    closed = [
        period
        for period in closed_periods(db).values()
        if selection.since < period.until and period.since < selection.until
    ]
    proposed = [
        subject
        for period in closed
        for subject in proposals(db, period, selection.tenant, selection.resource_id)
        if selection.takes(Level(*subject[3:6], "")) and selection.basis in (None, subject.basis)
    ]
    cards = frozen_cards(db)
    return Caveats(
        len(
            {
                part.adjustment.id
                for part in read_parts(db, selection)
                if not (net and selection.holds(part.day))
            }
        ),
        len(proposed),
        unpriced(db, selection) if priced else (),
        [period.name for period in closed if priced and not cards[period.name]],
        not_counted_among(read_declarations(db)),
        count_waiting(db),
    )


def unmatched(db: Connection, card: Card) -> list[str]:
    spans = schema.spans.c
    if not db.scalar(select(spans.id).limit(1)):
        return []
    tenants = {rate.tenant for rate in card.rates} - {"", *db.scalars(select(spans.tenant).distinct())}

    def is_used(profile: str) -> bool:
        mentions = func.lower(spans.shape).contains(json.dumps(profile).lower(), autoescape=True)
        return bool(db.scalar(select(spans.id).where(mentions).limit(1)))

    return sorted({*tenants, *filterfalse(is_used, {rate.profile for rate in card.rates} - {""})})


def _named(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (" and more" if names[_MOST_NAMED:] else "")
