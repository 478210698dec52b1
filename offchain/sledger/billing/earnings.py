"""A statement as a file: what some machines earned, in a form that anyone can check again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated

from pydantic import Field
from sqlalchemy import Connection

from sledger.audit import schema, words
from sledger.audit.auditor import Auditor
from sledger.audit.findings import in_range, is_unread, read_findings
from sledger.audit.index import SiteState, read_bundles
from sledger.audit.own_files import NOT_CHECKED
from sledger.audit.report import Check, Level, Status
from sledger.audit.usage import counted, machine_hours
from sledger.billing.checking import require_deployment
from sledger.billing.owners import shares_of
from sledger.bundles.layout import Batch
from sledger.chain.contracts import Contracts
from sledger.protocol.fields import Address, Amount, Id, Uint32, Uint64, json_object
from sledger.protocol.invoices import Published
from sledger.protocol.signing import Domain
from sledger.protocol.units import HOUR, count, hour_name, money


@json_object
@dataclass(frozen=True)
class Earnings:
    """Of the whole machine, with supplements and corrections. `share` is the owner's, in millionths."""

    machine_id: Id
    hours: Uint32
    gpu_seconds: Uint64
    energy_wh: Uint64
    earned_usdc: Amount
    share: Uint32 | None

    def __str__(self) -> str:
        usage = f"{count(self.hours, 'hour')}, {self.gpu_seconds:,} GPU-seconds and {self.energy_wh:,} Wh"
        return f"{money(self.earned_usdc)} for {usage}"


@dataclass(frozen=True)
class StatedPeriod(Published):
    machines: Annotated[tuple[Earnings, ...], Field(min_length=1)]


@json_object
@dataclass(frozen=True)
class Statement:
    owner: Address | None
    periods: Annotated[tuple[StatedPeriod, ...], Field(min_length=1, max_length=1000)]


def stated_period(
    db: Connection, domain: Domain, state: SiteState, span: tuple[int, int], shares: Mapping[str, int | None]
) -> StatedPeriod:
    """Of the posted hours in `span`, for the machines in `shares`."""
    start, end, last_batch = span[0], min(span[1], state.next_hour), state.next_batch - 1
    period = StatedPeriod(1, domain.chain_id, domain.ledger, state.site, start, end, last_batch, ())
    return replace(period, machines=tuple(_earned(db, period, *each, last_batch) for each in shares.items()))


def _earned(
    db: Connection, period: Published, machine_id: str, share: int | None, last_batch: int
) -> Earnings:
    chosen = schema.entries.c.machine_id == machine_id, schema.entries.c.batch <= last_batch
    hours = list(map(counted, machine_hours(db, period.site, period.start, period.end, *chosen)))
    seconds, energy, gross = (
        sum(getattr(entry, figure) for hour in hours for entry in hour)
        for figure in ("gpu_seconds", "energy_wh", "gross")
    )
    return Earnings(machine_id, len(hours), seconds, energy, gross, share)


def check_statement(
    statement: Statement, open_auditor: Callable[[str], AbstractContextManager[Auditor]]
) -> Iterator[Check]:
    if fault := _contradiction(statement):
        yield Check("form", Status.FAILED, fault)
        return
    for period in statement.periods:
        with open_auditor(period.site) as auditor:
            require_deployment(period, auditor.contracts.domain)
            auditor.narrow(names := [each.machine_id for each in period.machines], with_invoices=False)
            state = auditor.audit(period.start, period.end)
            where = f"{period.site} from {hour_name(period.start)} until {hour_name(period.end)}"
            if period.end > state.next_hour or period.last_batch >= state.next_batch:
                yield Check(
                    "posted", Status.UNKNOWN, f"{where}: the Ledger lacks an hour or a batch that it counts"
                )
                continue
            if strangers := sorted({*names} - auditor.machines.keys()):
                yield Check("machines", Status.FAILED, f"{period.site} has no machine {strangers[0]}")
                continue
            with auditor.index.reading() as db:
                checks = list(_check_period(db, period, state))
            if statement.owner:
                is_right = _has_shares(auditor.contracts, statement.owner, period)
                said = f"the chain {'gives' if is_right else 'does not give'} {statement.owner} these shares"
                checks.append(Check("shares", Status.PASSED if is_right else Status.FAILED, said))
            yield from (check._replace(detail=f"{where}: {check.detail}") for check in checks)
    yield Check("scope", Status.SKIPPED, f"{NOT_CHECKED} Payments are not checked.")


def _contradiction(statement: Statement) -> str | None:
    """Each figure may be true, and their sum still mislead."""
    periods = statement.periods
    if any(it.start % HOUR or it.end % HOUR or it.start >= it.end for it in periods):
        return "one of its periods does not consist of whole hours"
    if any((each.share is None) != (statement.owner is None) for it in periods for each in it.machines):
        return "it gives a share without an owner, or an owner without a share"
    spans = sorted((each.machine_id, it.start, it.end) for it in periods for each in it.machines)
    for (name, _, end), (other, start, _) in pairwise(spans):
        if name == other and start < end:
            return f"it counts {hour_name(start)} of {name} twice"
    return None


def _has_shares(contracts: Contracts, owner: str, stated: StatedPeriod) -> bool:
    """An owner is paid by the site's periods, and the stated hours may since have become several."""
    site, shares = stated.site, {each.machine_id: each.share for each in stated.machines}
    every = [
        *(it.start for it in contracts.invoicing.periods(site)),
        contracts.invoicing.site(site).next_start,
    ]
    starts = [start for start in every if start and stated.start <= start < stated.end]
    return stated.start in starts and all(
        shares_of(contracts, owner, site, start, [*shares]) == shares for start in starts
    )


def _check_period(db: Connection, period: StatedPeriod, state: SiteState) -> Iterator[Check]:
    found, site = schema.findings.c, period.site
    is_fault = (found.level == Level.FAILED.value) | is_unread()
    faults = list(read_findings(db, *in_range(site, period.start, period.end), found.batch >= 0, is_fault))
    own = [each for each in faults if each.batch <= period.last_batch]
    statuses = [Status.FAILED if each.level == Level.FAILED else Status.UNKNOWN for each in own]
    if own:
        yield Check("records", statuses[0], words.some([str(each) for each in own]))
    else:
        yield Check("records", Status.PASSED, "each record, supplement and correction verifies")
    is_voided = any(
        it.posted.voided and (isinstance(it.bundle, Batch) or period.start <= it.bundle.start < period.end)
        for it in read_bundles(db, site, schema.bundles.c.posted_at >= period.start)
    )
    for stated in period.machines:
        then, now = (
            _earned(db, period, stated.machine_id, stated.share, last)
            for last in (period.last_batch, state.next_batch)
        )
        if stated != then:
            status = Status.UNKNOWN if is_voided or Status.UNKNOWN in statuses else Status.FAILED
            doubt = ". Posts may have been voided since it was made" * is_voided
            detail = f"it gives {stated.machine_id} {stated}, and the records give {then}{doubt}"
            yield Check("figures", status, detail)
        elif now != then:
            yield Check("figures", Status.WARNING, f"later batches have changed {stated.machine_id} to {now}")
        else:
            yield Check("figures", Status.PASSED, f"{stated.machine_id} earned {stated}")
    if later := [each.batch for each in faults if each.batch > period.last_batch]:
        yield Check("later", Status.WARNING, words.unread_since(min(later)))
