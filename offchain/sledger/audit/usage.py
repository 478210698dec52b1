"""What counts once corrections are applied, and what that adds up to in a period."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby
from operator import itemgetter, or_
from struct import iter_unpack
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, exists, select

from sledger.audit.report import Entry, Standing
from sledger.audit.schema import entries
from sledger.chain.settlement import Terms
from sledger.protocol.invoices import LONGEST_PERIOD, Line, Span
from sledger.protocol.listings import Machine
from sledger.protocol.records import charge_down
from sledger.protocol.units import DAY, HOUR


def is_corrected() -> ColumnElement[bool]:
    """This entry's machine-hour has a correction that counts."""
    other = entries.alias()
    return exists().where(
        other.c.machine_id == entries.c.machine_id,
        other.c.hour_start == entries.c.hour_start,
        other.c.batch > 0,
        other.c.reason.is_not(None),
        other.c.standing == Standing.GOOD.value,
    )


def machine_hours(
    db: Connection, site: str, since: int, until: int, *conditions: ColumnElement[bool]
) -> Iterator[list[Entry]]:
    """Each one's verified entries that are not void, oldest first."""
    column = entries.c
    query = (
        select(entries)
        .where(column.site == site, column.hour_start.between(since, until - 1), *conditions)
        .where(column.standing == Standing.GOOD.value)
        .order_by(column.machine_id, column.hour_start, column.batch)
    )
    for _, rows in groupby(db.execute(query.execution_options(yield_per=1000)), itemgetter(0, 1)):
        yield list(map(Entry._make, rows))


def counted(history: list[Entry]) -> list[Entry]:
    """The latest correction replaces all else, but for a supplement that came too late to be in it."""
    latest = next((each for each in reversed(history) if each.reason), None)
    if latest is None:
        return history
    lacks_supplement = not history[0].batch and latest.samples == history[0].samples
    return [latest, *(each for each in history if lacks_supplement and each.batch and not each.reason)]


class Mispriced(NamedTuple):
    machine_id: str
    rate: int
    hour: int


@dataclass
class Usage:
    """A set of hours is a number whose bit n stands for hour n from `since`."""

    since: int
    # Those of each tenantRef's line, by machine and rate, and those in which a holder was not billed.
    hours: dict[bytes, dict[tuple[str, int], int]] = field(default_factory=lambda: defaultdict(dict))
    unbilled: dict[bytes, int] = field(default_factory=lambda: defaultdict(int))
    # By tenantRef.
    lines: dict[bytes, list[Line]] = field(default_factory=lambda: defaultdict(list))
    rent_by_day: dict[bytes, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    # By machine. Each that served has a cost, even of zero.
    power: dict[str, int] = field(default_factory=dict)
    earned: Counter[str] = field(default_factory=Counter)
    # The numbers of those that hold any of its hours.
    batches: set[int] = field(default_factory=set)

    def off_the_terms(self, ref: bytes, spans: Sequence[Span]) -> Mispriced | None:
        """An hour that the records bill a tenant at a rate that these terms do not give."""
        for (name, rate), hours in self.hours[ref].items():
            if wrong := hours & ~self._within(each for each in spans if each.rate_usdc_per_gpu_hour == rate):
                return Mispriced(name, rate, self._first(wrong))
        return None

    def first_unbilled(self, holders: Iterable[bytes], spans: Iterable[Span]) -> int | None:
        """An hour that these terms charge for, in which one of the holders had GPUs and was not billed."""
        hours = reduce(or_, (self.unbilled.get(holder, 0) for holder in holders), 0)
        hours &= self._within(each for each in spans if each.rate_usdc_per_gpu_hour)
        return self._first(hours) if hours else None

    def uncovered(self, spans_of: Mapping[bytes, Iterable[Span]]) -> dict[bytes, int]:
        """For each holder that had GPUs unbilled outside its terms, the first such hour."""
        left = {
            holder: hours & ~self._within(spans_of.get(holder, ())) for holder, hours in self.unbilled.items()
        }
        return {holder: self._first(hours) for holder, hours in left.items() if hours}

    def _within(self, spans: Iterable[Span]) -> int:
        # No period is longer, and the terms may come from a stranger's file.
        ends = [
            [1 << min(max(0, edge - self.since), LONGEST_PERIOD) // HOUR for edge in (it.start, it.end)]
            for it in spans
        ]
        return reduce(or_, (max(0, end - start) for start, end in ends), 0)

    def _first(self, hours: int) -> int:
        return self.since + ((hours & -hours).bit_length() - 1) * HOUR


def read_usage(
    db: Connection,
    site: str,
    machines: Mapping[str, Machine],
    terms: Terms,
    since: int,
    until: int,
    last_batch: int,
    only: Collection[str] | None = None,
) -> Usage:
    usage, energy = Usage(since), Counter[str]()
    machines = {name: each for name, each in machines.items() if only is None or name in only}
    chosen = (
        []
        if only is None
        else [entries.c.machine_id.in_(bindparam("only", [*machines], literal_execute=True))]
    )
    # The first hour, the last hour, the GPU-seconds, and the set of hours.
    spans: dict[tuple[bytes, str, int], list[int]] = {}
    for history in machine_hours(db, site, since, until, entries.c.batch <= last_batch, *chosen):
        name, hour, watt_hours = history[0].machine_id, history[0].hour_start, 0
        bit = 1 << (hour - since) // HOUR
        if history[-1].batch:
            usage.batches.update(each.batch for each in history if each.batch)
            history = counted(history)
        for entry in history:
            watt_hours += entry.energy_wh
            if entry.unbilled:
                for (holder,) in iter_unpack("32s", entry.unbilled):
                    usage.unbilled[holder] |= bit
            for ref, seconds, rate in entry.plain_lines():
                span = spans.setdefault((ref, name, rate), [hour, hour, 0, 0])
                span[1], span[2], span[3] = hour, span[2] + seconds, span[3] | bit
                rent = charge_down(seconds, rate)
                usage.rent_by_day[ref][hour - hour % DAY] += rent
                usage.earned[name] += rent
        energy[name] += min(watt_hours, terms.max_wh_per_machine_hour)
    for (ref, name, rate), span in sorted(spans.items()):
        usage.lines[ref].append(Line(name, rate, *span[:3]))
        usage.hours[ref][name, rate] = span[3]
    for name, machine in sorted(machines.items()):
        if (first := max(since, machine.first_hour)) < until and machine.serves(site, first):
            usage.power[name] = energy[name] * terms.tariff // 1000
    return usage
