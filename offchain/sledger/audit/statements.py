"""What each machine earned and what a tenant owes, from the index."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from sqlalchemy import Connection, case, func, select

from sledger.audit.history import site_events
from sledger.audit.index import Indexed, SiteState, read_hours
from sledger.audit.results import Entry, Standing
from sledger.audit.schema import days, entries, events
from sledger.chain.settlement import Day
from sledger.protocol.listings import Machine
from sledger.protocol.records import charge_down
from sledger.protocol.units import DAY, HOUR, day_of, dollars

Row = dict[str, Any]

MACHINE_COLUMNS = {
    "machine": ("machineId", "model", "serials"),
    "rent": ("hours", "gpuHours", "utilisation", "energyKwh", "grossUsd"),
    "apart": (
        "notFinalUsd",
        "supplementGpuHours",
        "supplementUsd",
        "voidHours",
        "voidUsd",
        "unverifiedHours",
    ),
    "receipts": ("receivedUsd", "powerUsd", "feeUsd", "ownerUsd"),
}
TENANT_COLUMNS = ("machineId", "part", "rateUsd", "hours", "gpuHours", "owedUsd")

_HALF_A_CENT = 5000
_MACHINES_IN_A_QUERY = 500


class Period:
    """The posted hours of a range, and the settled days that it holds whole."""

    def __init__(self, db: Connection, state: SiteState, since: int, until: int) -> None:
        self.state = state
        self.since, self.until = max(since, state.first_hour), min(until, state.next_hour)
        self.hours: Mapping[int, Indexed] = read_hours(db, state.site, self.since, self.until)
        self.void = [start for start, each in self.hours.items() if each.posted.voided]
        recent = (
            start
            for start, each in self.hours.items()
            if not (state.is_final(each.posted) or each.posted.voided)
        )
        self.final_before = next(recent, self.until)
        # A day's receipts belong to all its hours, so a range that cuts it gets none.
        self.days = [
            day
            for day in read_days(db, state.site, self.since, self.until)
            if since <= max(day.start, state.first_hour) and min(day.start + DAY, state.next_hour) <= until
        ]

    def hours_served(self, machine: Machine) -> range:
        end = self.until if machine.last_hour is None else min(self.until, machine.last_hour + HOUR)
        return range(max(self.since, machine.first_hour), end, HOUR)

    def part_of(self, entry: Entry) -> str:
        """Where a statement counts an entry that is not disputed."""
        if entry.standing == Standing.VOID:
            return "void"
        if entry.batch:
            return "supplement"
        return "final" if entry.hour_start < self.final_before else "not final"


def read_days(db: Connection, site: str, since: int, until: int) -> list[Day]:
    query = select(days.c.body).where(days.c.site == site, days.c.start.between(day_of(since), until - 1))
    return [Day(*json.loads(body)) for body in db.scalars(query.order_by(days.c.start))]


def machine_statement(db: Connection, period: Period, machines: Sequence[Machine]) -> tuple[list[Row], Row]:
    """A row for each of these machines that served in the period, and their total."""
    serving = [each for each in machines if period.hours_served(each)]
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    serials: dict[str, list[str]] = {}
    posted = posted_by_day(period.hours.values())
    settled = {day.start: day for day in period.days}
    for offset in range(0, len(serving), _MACHINES_IN_A_QUERY):
        ids = [each.machine_id for each in serving[offset : offset + _MACHINES_IN_A_QUERY]]
        for event in site_events(db, events.c.machine_id.in_(ids), events.c.name == "MachineEnrolled"):
            serials[event["machineId"]] = event["serials"]
        for machine_id, by_day in _add_up(db, period, ids, sums).items():
            for day in by_day.keys() & settled.keys():
                sums[machine_id].update(_share(settled[day], by_day[day], posted[day]))

    rows, total = [], Counter[str]()
    for machine in serving:
        own, served = sums[machine.machine_id], period.hours_served(machine)
        own["void_hours"] = sum(start in served for start in period.void)
        own["unverified_hours"] = len(served) - own["void_hours"] - own["hours"]
        own["capacity"] = own["hours"] * machine.gpus * HOUR
        total.update(own)
        named = {
            "machineId": machine.machine_id,
            "model": machine.model,
            "serials": serials.get(machine.machine_id, []),
        }
        rows.append(named | _figures(own, bool(settled)))
    return rows, _figures(total, bool(settled))


def unattributed(period: Period, total: Row) -> Decimal:
    """Of a whole site's receipts: rounding, and what belongs to no verified record."""
    return dollars(sum(day.received for day in period.days)) - (total["receivedUsd"] or Decimal(0))


def posted_by_day(hours: Iterable[Indexed]) -> Mapping[int, Counter[str]]:
    by_day: dict[int, Counter[str]] = defaultdict(Counter)
    for bundle, posted, *_ in hours:
        if not posted.voided:
            by_day[day_of(bundle[1])].update(gross=posted.summary.gross_usdc, energy=posted.summary.energy_wh)
    return by_day


def _add_up(
    db: Connection, period: Period, ids: Sequence[str], sums: Mapping[str, Counter[str]]
) -> Mapping[str, Mapping[int, Counter[str]]]:
    """Adds to `sums`, and returns each machine's gross and energy by day."""
    column = entries.c
    part = case(
        (column.standing == Standing.VOID.value, "void"),
        (column.batch > 0, "supplement"),
        (column.hour_start >= period.final_before, "not_final"),
        else_="final",
    ).label("part")
    groups = (column.machine_id, (column.hour_start - column.hour_start % DAY).label("day"), part)
    query = (
        select(*groups, func.count(), *map(func.sum, (column.gpu_seconds, column.energy_wh, column.gross)))
        .where(column.machine_id.in_(ids), column.hour_start.between(period.since, period.until - 1))
        .where(column.site == period.state.site, column.standing != Standing.DISPUTED.value)
        .group_by(*groups)
    )
    by_day: dict[str, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for machine_id, day, kind, *numbers in db.execute(query):
        hours, seconds, energy, gross = map(int, numbers)
        sums[machine_id].update({f"{kind}_gross": gross, f"{kind}_seconds": seconds})
        if kind in ("final", "not_final"):
            sums[machine_id].update(hours=hours, seconds=seconds, energy=energy, gross=gross)
            by_day[machine_id][day].update(gross=gross, energy=energy)
    return by_day


def _share(day: Day, own: Counter[str], posted: Counter[str]) -> dict[str, int]:
    """The power line goes by energy, and the rest by gross. Each part is rounded down."""

    def part(amount: int, by: str) -> int:
        # A day with no rent gives no way to share out what was paid for it.
        return amount * own[by] // max(posted[by], own[by], 1) if posted["gross"] else 0

    received, power, fee = part(day.received, "gross"), part(day.power, "energy"), part(day.fee, "gross")
    return {
        "received": received,
        "power": power,
        "fee": fee,
        "owner": received - power - fee if day.closed else 0,
    }


def _figures(sums: Counter[str], is_settled: bool) -> Row:
    return {
        "hours": sums["hours"],
        "gpuHours": gpu_hours(sums["seconds"]),
        "utilisation": round(Decimal(100 * sums["seconds"]) / sums["capacity"], 1)
        if sums["capacity"]
        else None,
        "energyKwh": Decimal(sums["energy"]).scaleb(-3),
        "grossUsd": dollars(sums["gross"]),
        "notFinalUsd": dollars(sums["not_final_gross"]),
        "supplementGpuHours": gpu_hours(sums["supplement_seconds"]),
        "supplementUsd": dollars(sums["supplement_gross"]),
        "voidHours": sums["void_hours"],
        "voidUsd": dollars(sums["void_gross"]),
        "unverifiedHours": sums["unverified_hours"],
        **{
            f"{name}Usd": dollars(sums[name]) if is_settled else None
            for name in ("received", "power", "fee", "owner")
        },
    }


def gpu_hours(seconds: int) -> Decimal:
    return round(Decimal(seconds) / HOUR, 2)


class TenantStatement(NamedTuple):
    rows: list[Row]
    # In base units, by part: final, not final, supplement and void.
    owed: Mapping[str, int]
    lines: int

    @property
    def total(self) -> int:
        return sum(amount for part, amount in self.owed.items() if part != "void")

    def excess(self, invoice: int) -> int:
        """By how much the invoice is above the records, or zero if rounding explains it."""
        # An invoice is rounded to cents, and may not round each line down as the records do.
        agrees = -_HALF_A_CENT <= invoice - self.total <= _HALF_A_CENT + self.lines
        return 0 if agrees else invoice - self.total


def tenant_statement(db: Connection, period: Period, tenant_ref: bytes) -> TenantStatement:
    column = entries.c
    query = select(entries).where(
        column.site == period.state.site,
        column.hour_start.between(period.since, period.until - 1),
        column.standing != Standing.DISPUTED.value,
        column.gpu_seconds > 0,
    )
    sums: dict[tuple[str, str, int], Counter[str]] = defaultdict(Counter)
    for entry in map(Entry._make, db.execute(query.execution_options(yield_per=1000))):
        # Most records are other tenants', and are passed over without unpacking their lines.
        if tenant_ref not in (entry.packed_lines or b""):
            continue
        for line in entry.lines():
            if line.tenant_ref == tenant_ref:
                rate = line.rate_usdc_per_gpu_hour
                sums[entry.machine_id, period.part_of(entry), rate].update(
                    hours=1, seconds=line.gpu_seconds, owed=charge_down(line.gpu_seconds, rate)
                )

    rows, owed = [], dict.fromkeys(("final", "not final", "supplement", "void"), 0)
    for (machine_id, part, rate), own in sorted(sums.items()):
        owed[part] += own["owed"]
        cells = (
            machine_id,
            part,
            dollars(rate),
            own["hours"],
            gpu_hours(own["seconds"]),
            dollars(own["owed"]),
        )
        rows.append(dict(zip(TENANT_COLUMNS, cells, strict=True)))
    return TenantStatement(rows, owed, sum(own["hours"] for own in sums.values()))
