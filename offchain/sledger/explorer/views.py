"""What the index says of sites and machines. Each answer is both a page's data and the API's JSON."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from itertools import groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, func, select

from sledger.audit import schema
from sledger.audit.events import site_events
from sledger.audit.findings import count_levels, in_range, of_machine, read_findings, read_overview
from sledger.audit.index import Indexed, SiteState, read_bundles, read_entries, read_machines, read_site
from sledger.audit.periods import read_takings
from sledger.audit.report import LOGS, Entry, Finding, Level, Outcome, Standing
from sledger.audit.serials import MOVED_FROM, former_id, serials_of
from sledger.audit.statements import Period, day_statement, gpu_hours, machine_statement
from sledger.audit.usage import counted
from sledger.errors import SledgerError
from sledger.protocol.listings import Machine
from sledger.protocol.units import HOUR, YEAR_10000, day_name, dollars, format_time, month_of

Fields = dict[str, Any]
# Those of a machine's entries that failed or were replaced, by batch and hour.
_States = dict[tuple[int, int], str]

_MACHINES_ON_A_PAGE = 50
_MOST_FINDINGS = 200
_HISTORY = ("MachineEnrolled", "MachineRetired", "MeterKeySet", "StatusLogged", "SealInspected", "OwnersSet")
_USAGE = ("samples", "gpuHours", "utilisation", "energyKwh", "grossUsd")


class NotFoundError(SledgerError):
    pass


def sites(db: Connection) -> Fields:
    def brief(site: str) -> Fields:
        machines = db.scalar(select(func.count()).select_from(schema.machines).filter_by(site=site))
        return _site_header(require_site(db, site)) | {
            "machines": machines,
            "levels": count_levels(db, *in_range(site, 0, YEAR_10000)),
        }

    return {"sites": [brief(site) for site in db.scalars(select(schema.sites.c.site).order_by("site")).all()]}


def site(db: Connection, name: str, month: tuple[int, int] | None, after: str) -> Fields:
    state = require_site(db, name)
    since, until = month or _latest_month(db, state, YEAR_10000)
    period, overview = Period(db, state, since, until), read_overview(db, name, since, until)
    listed = read_machines(
        db, schema.machines.c.site == name, schema.machines.c.machine_id > after, most=_MACHINES_ON_A_PAGE + 1
    )
    shown, days = listed[:_MACHINES_ON_A_PAGE], day_statement(db, period)
    standing = [each.posted for each in period.hours.values() if not each.posted.voided]
    unaudited = len(range(period.since, period.until, HOUR)) - len(period.hours)
    added = sum(day["supplementUsd"] + day["correctionUsd"] for day in days)
    return {
        **_site_header(state),
        **_months(state.first_hour, state.next_hour, since),
        "audit": _outcome(db, overview.outcome, unaudited, period),
        "hoursNotAudited": unaudited,
        "records": overview.records,
        "supplements": overview.supplements,
        "corrections": overview.corrections,
        "levels": overview.levels,
        "postedGrossUsd": dollars(sum(each.summary.gross_usdc for each in standing)),
        "postedGpuHours": gpu_hours(sum(each.summary.gpu_seconds for each in standing)),
        "receivedUsd": sum(day["receivedUsd"] for day in days) if days else None,
        "gapUsd": sum(day["gapUsd"] + day["uncountedUsd"] for day in days) if days else None,
        "addedUsd": added if days else None,
        "invoices": [each for takings in read_takings(db, name, since, until) for each in takings.invoices],
        "hours": [_post(start, each) for start, each in period.hours.items()],
        "days": days,
        "keys": [
            {
                "address": key.address,
                "acceptedAt": format_time(key.accepted_at),
                "voidSince": key.void_since and format_time(key.void_since),
            }
            for key in state.keys
        ],
        "findings": [
            each.fields() for each in read_findings(db, *in_range(name, since, until), most=_MOST_FINDINGS)
        ],
        "machines": machine_statement(db, period, shown).rows,
        "moreAfter": shown[-1].machine_id if len(listed) > len(shown) else None,
    }


def machine(db: Connection, machine_id: str, month: tuple[int, int] | None) -> Fields:
    listed = require_machine(db, machine_id)
    state = require_site(db, listed.site)
    end = state.next_hour if listed.last_hour is None else min(state.next_hour, listed.last_hour + HOUR)
    since, until = month or _latest_month(db, state, end)
    period, columns = Period(db, state, since, until), schema.entries.c
    own = list(read_findings(db, *of_machine(machine_id, since, until)))
    of_bundles = read_findings(
        db,
        schema.findings.c.machine_id == "",
        *in_range(listed.site, since, until),
        schema.findings.c.level.in_(("failed", "unknown")),
    )
    found = sorted([*own, *of_bundles], key=lambda finding: list(Level).index(Level(finding.level)))
    entries = read_entries(
        db,
        columns.site == listed.site,
        columns.machine_id == machine_id,
        columns.hour_start.between(since, until - 1),
    )
    history = site_events(db, schema.events.c.machine_id == machine_id, schema.events.c.name.in_(_HISTORY))
    served = period.hours_served(listed)
    states = {(each.batch, each.hour_start): "failed" for each in own if each.level == Level.FAILED}
    for _, same_hour in groupby(
        sorted(each for each in entries if each.standing == Standing.GOOD), itemgetter(1)
    ):
        good = list(same_hour)
        states |= {(each.batch, each.hour_start): "replaced" for each in good if each not in counted(good)}
    batched = [
        _usage(each, listed)
        | {"batch": each.batch, "state": _state(each, period, states), "reason": each.reason}
        for each in sorted(entries)
        if each.batch
    ]
    levels = {level.value: sum(each.level == level for each in found) for level in Level}
    return {
        "machineId": machine_id,
        "site": listed.site,
        "checkedAt": format_time(state.checked_at),
        **_months(listed.first_hour, end, since),
        "audit": _outcome(
            db,
            Outcome.of(each.level for each in found if each.cause != LOGS),
            sum(start not in period.hours for start in served),
            period,
        ),
        "gpus": listed.gpus,
        "model": listed.model,
        "serials": serials_of(history).get(machine_id),
        "movedFrom": former_id(history),
        "movedTo": _later_id(db, machine_id),
        "status": listed.status,
        "history": history,
        "statement": next(iter(machine_statement(db, period, [listed]).rows), None),
        "levels": levels,
        "findings": [each.fields() for each in found[:_MOST_FINDINGS]],
        "hours": list(_hours(listed, served, period, entries, own, states)),
        "supplements": [row for row in batched if not row["reason"]],
        "corrections": [row for row in batched if row["reason"]],
    }


def _later_id(db: Connection, machine_id: str) -> str | None:
    columns = schema.events.c
    names_it = columns.body.contains(f'"{MOVED_FROM}{machine_id}"', autoescape=True)
    found = site_events(db, columns.name == "MachineEnrolled", names_it)
    return next((each["machineId"] for each in found if former_id([each]) == machine_id), None)


def require_site(db: Connection, name: str) -> SiteState:
    if state := read_site(db, name):
        return state
    raise NotFoundError(f"This index has no site {name}. Ids are case-sensitive.")


def require_machine(db: Connection, machine_id: str) -> Machine:
    for found in read_machines(db, schema.machines.c.machine_id == machine_id):
        return found
    raise NotFoundError(f"This index has no machine {machine_id}. Ids are case-sensitive.")


def _outcome(db: Connection, outcome: Outcome, unaudited: int, period: Period) -> str:
    columns = schema.bundles.c
    batches = read_bundles(db, period.state.site, columns.batch > 0, columns.posted_at >= period.since)
    standing = [each for each in (*period.hours.values(), *batches) if not each.posted.voided]
    if outcome is Outcome.VALID and (
        unaudited or not period.hours or any(each.lacks_checks for each in standing)
    ):
        outcome = Outcome.UNKNOWN
    is_quick = outcome is Outcome.VALID and any(each.is_quick for each in standing)
    return "valid without samples" if is_quick else outcome


def _site_header(state: SiteState) -> Fields:
    return {
        "site": state.site,
        "checkedAt": format_time(state.checked_at),
        "lastHourPosted": format_time(state.next_hour - HOUR) if state.next_hour > state.first_hour else None,
        "operator": state.operator,
        "key": state.key,
        "suspended": state.suspended,
    }


def _latest_month(db: Connection, state: SiteState, before: int) -> tuple[int, int]:
    hour = schema.bundles.c.hour_start
    latest = db.scalar(select(func.max(hour)).filter_by(site=state.site, batch=0).where(hour < before))
    return month_of(latest or state.checked_at)


def _months(first_hour: int, end: int, since: int) -> Fields:
    until = month_of(since)[1]
    return {
        "month": day_name(since)[:7],
        "earlierMonth": day_name(since - 1)[:7] if first_hour < since else None,
        "laterMonth": day_name(until)[:7] if end > until else None,
    }


def _post(start: int, indexed: Indexed) -> Fields:
    posted = indexed.posted
    return {
        "hourStart": format_time(start),
        "delaySeconds": posted.posted_at - start - HOUR,
        "late": posted.late,
        "void": posted.voided,
        "outcome": indexed.outcome,
    }


def _hours(
    machine: Machine,
    served: range,
    period: Period,
    entries: list[Entry],
    findings: list[Finding],
    states: _States,
) -> Iterator[Fields]:
    records, causes = {each.hour_start: each for each in entries if not each.batch}, defaultdict(list)
    for finding in findings:
        if not finding.batch:
            causes[finding.hour_start].append(finding.cause)
    for start in served:
        if record := records.get(start):
            row = _usage(record, machine) | {"state": _state(record, period, states)}
        else:
            void = start in period.hours and period.hours[start].posted.voided
            state = "void" if void else states.get((0, start), "unverified")
            row = {"hourStart": format_time(start), **dict.fromkeys(_USAGE), "state": state}
        yield row | {"causes": causes.get(start, [])}


def _usage(entry: Entry, machine: Machine) -> Fields:
    share = round(Decimal(100 * entry.gpu_seconds) / (machine.gpus * HOUR), 1)
    figures = (
        entry.samples,
        gpu_hours(entry.gpu_seconds),
        share,
        Decimal(entry.energy_wh).scaleb(-3),
        dollars(entry.gross),
    )
    return {"hourStart": format_time(entry.hour_start), **dict(zip(_USAGE, figures, strict=True))}


def _state(entry: Entry, period: Period, states: _States) -> str:
    state = states.get((entry.batch, entry.hour_start))
    if entry.standing == Standing.DISPUTED:
        return state or "unverified"
    return "replaced" if state == "replaced" else period.part_of(entry)
