"""What each machine earned, what a tenant owes, and what each model of GPU rents for, from the index."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from decimal import Decimal
from operator import attrgetter
from statistics import median_high, median_low
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, case, func, select

from sledger.audit import schema
from sledger.audit.events import site_events
from sledger.audit.index import Index, Indexed, SiteState, read_days, read_hours, read_machines
from sledger.audit.periods import read_takings
from sledger.audit.report import Entry, Outcome, Standing
from sledger.audit.schema import entries, events
from sledger.audit.serials import SERIAL_EVENTS, serials_of
from sledger.audit.usage import counted, is_corrected, machine_hours
from sledger.chain.contracts import Contracts
from sledger.chain.settlement import Day
from sledger.protocol.listings import Machine
from sledger.protocol.records import charge_down
from sledger.protocol.units import DAY, HOUR, YEAR_10000, day_of, dollars, format_time, hour_of, micro_dollars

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
    "corrected": ("correctedHours", "correctionGpuHours", "correctionUsd", "earnedUsd", "invoicedUsd"),
    "unpaid": ("trueUpUsd", "unpaidUsd"),
}
TENANT_COLUMNS = ("machineId", "part", "rateUsd", "hours", "gpuHours", "owedUsd")

_COUNTED = (Standing.GOOD.value, Standing.VOID.value)
_HALF_A_CENT = 5000
_MACHINES_IN_A_QUERY = 500


class Period:
    """The posted hours of a range, and the settled days and invoiced periods that it holds whole."""

    def __init__(self, db: Connection, state: SiteState, since: int, until: int) -> None:
        self.state, self.asked = state, (since, until)
        self.since, self.until = max(since, state.first_hour), min(until, state.next_hour)
        self.is_unfinished = self.until < until < YEAR_10000
        self.hours: Mapping[int, Indexed] = read_hours(db, state.site, self.since, self.until)
        self.void = [start for start, each in self.hours.items() if each.posted.voided]
        recent = (
            start
            for start, each in self.hours.items()
            if not (state.is_final(each.posted) or each.posted.voided)
        )
        self.final_before = next(recent, self.until)

        # Receipts belong to all the hours of their day or period, so a range that cuts it gets none.
        def holds(start: int, end: int) -> bool:
            return since <= max(start, state.first_hour) and min(end, state.next_hour) <= until

        days = read_days(db, state.site, self.since, self.until)
        self.days = [day for day in days if holds(day.start, day.start + DAY) and not day.invoiced]
        takings = read_takings(db, state.site, self.since, self.until)
        self.takings = [each for each in takings if holds(each.start, each.end)]

    def hours_served(self, machine: Machine) -> range:
        end = self.until if machine.last_hour is None else min(self.until, machine.last_hour + HOUR)
        return range(max(self.since, machine.first_hour), end, HOUR)

    def part_of(self, entry: Entry) -> str:
        """Where a statement counts an entry that is not disputed."""
        if entry.standing == Standing.VOID:
            return "void"
        if entry.batch:
            return "correction" if entry.reason else "supplement"
        return "final" if entry.hour_start < self.final_before else "not final"


class MachineStatement(NamedTuple):
    """Each row has the keys of MACHINE_COLUMNS. Only a whole, settled site has `unattributed`."""

    rows: list[Row]
    total: Row
    unattributed: Decimal | None


def machine_statement(
    db: Connection, period: Period, machines: Sequence[Machine], *, whole_site: bool = False
) -> MachineStatement:
    """A row for each of these machines that served in the period, and their total."""
    serving = [each for each in machines if period.hours_served(each)]
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    serials: dict[str, list[str]] = {}
    posted = posted_by_day(period.hours.values())
    settled = {day.start: day for day in period.days}
    for offset in range(0, len(serving), _MACHINES_IN_A_QUERY):
        ids = [each.machine_id for each in serving[offset : offset + _MACHINES_IN_A_QUERY]]
        serials |= serials_of(site_events(db, events.c.machine_id.in_(ids), events.c.name.in_(SERIAL_EVENTS)))
        for history in corrected_hours(db, period, entries.c.machine_id.in_(ids)):
            sums[history[0].machine_id].update(
                corrected_hours=1,
                correction=net_correction(history, "gross"),
                correction_seconds=net_correction(history, "gpu_seconds"),
                restated_hours=bool(history[0].batch),
            )
        for machine_id, by_day in _add_up(db, period, ids, sums).items():
            for day in by_day.keys() & settled.keys():
                sums[machine_id].update(_share(settled[day], by_day[day], posted[day]))

    rows, total, is_settled = [], Counter[str](), bool(settled or period.takings)
    for machine in serving:
        own, served = sums[machine.machine_id], period.hours_served(machine)
        for each in period.takings:
            own.update(each.machines.get(machine.machine_id, {}))
        own["void_hours"] = sum(start in served for start in period.void)
        own["unverified_hours"] = len(served) - own["void_hours"] - own["hours"]
        own["capacity"] = (own["hours"] + own["restated_hours"]) * machine.gpus * HOUR
        total.update(own)
        named = {
            "machineId": machine.machine_id,
            "model": machine.model,
            "serials": serials.get(machine.machine_id),
        }
        rows.append(named | _figures(own, is_settled))
    # Rounding, and what belongs to no verified record.
    invoiced = (each["received"] for takings in period.takings for each in takings.machines.values())
    rest = dollars(sum(day.received for day in period.days) + sum(invoiced) - total["received"])
    return MachineStatement(rows, _figures(total, is_settled), rest if whole_site and is_settled else None)


def corrected_hours(
    db: Connection, period: Period, *conditions: ColumnElement[bool]
) -> Iterator[list[Entry]]:
    site, column = period.state.site, entries.c
    any_correction = (
        select(column.batch).filter_by(site=site).where(column.batch > 0, column.reason.is_not(None))
    )
    # Asked first, since most sites have none and the search is slow.
    if db.scalar(any_correction.limit(1)):
        yield from machine_hours(db, site, period.since, period.until, is_corrected(), *conditions)


def net_correction(history: list[Entry], figure: str) -> int:
    """By how much a machine-hour's corrections change that field."""
    recorded = (each for each in history if not each.reason)
    return int(sum(map(attrgetter(figure), counted(history))) - sum(map(attrgetter(figure), recorded)))


def day_statement(db: Connection, period: Period) -> list[Row]:
    """Each day as the chain shows it, with its supplements, its corrections and its part of the invoices."""
    site, column = period.state.site, entries.c
    added, corrected = Counter[int](), Counter[int]()
    supplements = select(column.hour_start, column.gross).filter_by(
        site=site, reason=None, standing=Standing.GOOD.value
    )
    for hour, gross in db.execute(
        supplements.where(column.batch > 0, column.hour_start.between(period.since, period.until - 1))
    ):
        added[day_of(hour)] += gross
    for history in corrected_hours(db, period):
        corrected[day_of(history[0].hour_start)] += net_correction(history, "gross")
    takings = read_takings(db, site, period.since, period.until)
    invoiced = {day: amount for each in takings for day, amount in each.days}
    posted, rows = posted_by_day(period.hours.values()), []
    for day in read_days(db, site, *period.asked):
        received, own = day.received + invoiced.get(day.start, 0), posted[day.start]
        # A Settlement that release 0.1.0 deployed may count void hours, and misses any posted after closing.
        hours = range(
            max(day.start, period.state.first_hour), min(day.start + DAY, period.state.next_hour), HOUR
        )
        gross = min(day.gross, own["gross"]) if own["hours"] == len(hours) else day.gross
        uncounted, later = max(0, own["gross"] - gross), added[day.start] + corrected[day.start]
        amounts = {
            "grossUsd": gross,
            "receivedUsd": received,
            "gapUsd": gross + later - received,
            "supplementUsd": added[day.start],
            "correctionUsd": corrected[day.start],
            "uncountedUsd": uncounted,
            "earnedUsd": gross + uncounted + later,
        }
        rows.append(
            day.fields()
            | {name: dollars(each) for name, each in amounts.items()}
            | {"invoiced": day.invoiced}
        )
    return rows


def posted_by_day(hours: Iterable[Indexed]) -> Mapping[int, Counter[str]]:
    by_day: dict[int, Counter[str]] = defaultdict(Counter)
    for bundle, posted, *_ in hours:
        void, day = "void_" * posted.voided, by_day[day_of(bundle[1])]
        day.update(
            {f"{void}gross": posted.summary.gross_usdc, f"{void}energy": posted.summary.energy_wh, "hours": 1}
        )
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
        .where(column.site == period.state.site, column.standing.in_(_COUNTED), column.reason.is_(None))
        .group_by(*groups)
    )
    by_day: dict[str, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for machine_id, day, kind, *numbers in db.execute(query):
        hours, seconds, energy, gross = map(int, numbers)
        sums[machine_id].update({f"{kind}_gross": gross, f"{kind}_seconds": seconds})
        if kind == "void":
            by_day[machine_id][day].update(void_gross=gross, void_energy=energy)
        if kind in ("final", "not_final"):
            sums[machine_id].update(hours=hours, seconds=seconds, energy=energy, gross=gross)
            by_day[machine_id][day].update(gross=gross, energy=energy)
    return by_day


def _share(day: Day, own: Counter[str], posted: Counter[str]) -> dict[str, int]:
    """The power line goes by energy, and the rest by gross. Each part is rounded down."""
    if day.received > posted["gross"]:
        # What was paid before a revocation stays with the machines whose hours it was paid for.
        own, posted = (
            Counter({by: each[by] + each[f"void_{by}"] for by in ("gross", "energy")})
            for each in (own, posted)
        )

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
    earned = sums["gross"] + sums["supplement_gross"] + sums["correction"]
    return {
        "hours": sums["hours"],
        "gpuHours": gpu_hours(sums["seconds"]),
        "utilisation": round(
            Decimal(100 * (sums["seconds"] + sums["correction_seconds"])) / sums["capacity"], 1
        )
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
        "correctedHours": sums["corrected_hours"],
        "correctionGpuHours": gpu_hours(sums["correction_seconds"]),
        "correctionUsd": dollars(sums["correction"]),
        "earnedUsd": dollars(earned),
        "invoicedUsd": dollars(sums["invoiced"]),
        "trueUpUsd": dollars(sums["true_up"]),
        "unpaidUsd": dollars(earned + sums["true_up"] - sums["received"]) if is_settled else None,
    }


def gpu_hours(seconds: int) -> Decimal:
    return round(Decimal(seconds) / HOUR, 2)


class TenantStatement(NamedTuple):
    """Each row has the keys of TENANT_COLUMNS. Amounts are in dollars."""

    rows: list[Row]
    # By part: final, not final, supplement, correction, replaced and void.
    parts: Mapping[str, Decimal]
    # All but the replaced and the void parts.
    owed: Decimal
    # By how much an invoice is above that, or zero if rounding explains it. None with no invoice.
    excess: Decimal | None
    # The audit's outcome, unless the invoice is above the records.
    outcome: Outcome


def tenant_statement(
    db: Connection, period: Period, tenant_ref: bytes, invoice: int | None, audit: Outcome
) -> TenantStatement:
    column = entries.c
    query = select(entries).where(
        column.site == period.state.site,
        column.hour_start.between(period.since, period.until - 1),
        column.standing.in_(_COUNTED),
        column.gpu_seconds > 0,
    )
    sums: dict[tuple[str, str, int], Counter[str]] = defaultdict(Counter)
    replaced = {
        each[:3] for history in corrected_hours(db, period) for each in {*history} - {*counted(history)}
    }
    for entry in map(Entry._make, db.execute(query.execution_options(yield_per=1000))):
        # Most records are other tenants', and are passed over without unpacking their lines.
        if tenant_ref not in (entry.packed_lines or b""):
            continue
        for line in entry.lines():
            if line.tenant_ref == tenant_ref:
                rate = line.rate_usdc_per_gpu_hour
                part = "replaced" if entry[:3] in replaced else period.part_of(entry)
                sums[entry.machine_id, part, rate].update(
                    hours=1, seconds=line.gpu_seconds, owed=charge_down(line.gpu_seconds, rate)
                )

    rows, owed = [], dict.fromkeys(("final", "not final", "supplement", "correction", "replaced", "void"), 0)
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
    total, excess, outcome = sum(owed.values()) - owed["replaced"] - owed["void"], None, audit
    if invoice is not None:
        # An invoice is rounded to cents, and may not round each line down as the records do.
        lines = sum(own["hours"] for own in sums.values())
        excess = 0 if -_HALF_A_CENT <= invoice - total <= _HALF_A_CENT + lines else invoice - total
        if excess > 0 and audit is Outcome.VALID:
            # The rest may be in the hours that are still to be posted.
            outcome = Outcome.UNKNOWN if period.is_unfinished else Outcome.INVALID
    parts = {part: dollars(amount) for part, amount in owed.items()}
    return TenantStatement(rows, parts, dollars(total), None if excess is None else dollars(excess), outcome)


class Price(NamedTuple):
    model: str
    rate: int
    sites: int
    records: int
    until: int

    def fields(self) -> dict[str, object]:
        return {
            "model": self.model,
            "rateUsd": micro_dollars(self.rate),
            "sites": self.sites,
            "records": self.records,
            "until": format_time(self.until),
        }


def prices_in(index: str, contracts: Contracts) -> dict[str, Price]:
    with closing(Index.open(index, contracts.domain, create=False)) as opened, opened.reading() as db:
        return read_prices(db, contracts.node.time())


def read_prices(db: Connection, now: int) -> dict[str, Price]:
    """By model, the median of the sites' median rates, of the last 24 hours' billed, uncorrected records."""
    until, column = hour_of(now), entries.c
    by_site: dict[str, list[list[int]]] = defaultdict(list)
    for site in db.scalars(select(schema.sites.c.site)).all():
        models = {each.machine_id: each.model for each in read_machines(db, schema.machines.c.site == site)}
        query = (
            select(column.machine_id, column.rate, func.count())
            .filter_by(site=site, batch=0, standing=Standing.GOOD.value)
            .where(column.hour_start.between(until - DAY, until - 1), column.gpu_seconds > 0, ~is_corrected())
            .group_by(column.machine_id, column.rate)
        )
        rates: dict[str, Counter[int]] = defaultdict(Counter)
        for machine_id, rate, records in db.execute(query):
            rates[models[machine_id]][rate] += records
        for model, found in rates.items():
            by_site[model].append(list(found.elements()))
    return {
        model: Price(
            model, _median_down(list(map(_median_down, sites))), len(sites), sum(map(len, sites)), until
        )
        for model, sites in sorted(by_site.items())
    }


def _median_down(rates: list[int]) -> int:
    return (median_low(rates) + median_high(rates)) // 2
