"""Works out a period's invoices, its power, and the notes that earlier invoices need."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from sqlalchemy import select

from sledger.audit.auditor import Auditor
from sledger.audit.index import read_hours
from sledger.audit.invoices import Books
from sledger.audit.report import OF_THE_INVOICES, Level
from sledger.audit.schema import entries, findings
from sledger.audit.usage import Usage
from sledger.billing.agreements import Agreement, Agreements
from sledger.billing.documents import CarriedNote, Document, Payment
from sledger.bundles.attachments import MAX_BYTES, WrongFileError
from sledger.chain.invoicing import Invoice
from sledger.errors import InputError
from sledger.protocol.codec import encode
from sledger.protocol.fields import Uint32, json_object, keccak, to_hex
from sledger.protocol.invoices import (
    LONGEST_PERIOD,
    Bill,
    Power,
    Published,
    Span,
    parts_of,
    power_totals,
    tax,
    true_up,
)
from sledger.protocol.units import DAY, FINALITY, HOUR, YEAR_10000, count, day_name, day_of, hour_name, money
from sledger.system.files import read_bytes, read_json, write_atomically

MAX_DRAFT_BYTES = 4 * MAX_BYTES

_DRAFT_FILE, _EARLIER = "draft.json", "earlier-drafts"

# Audits a range, and gives the site's books.
Audit = Callable[[int, int], Books]


@json_object
@dataclass(frozen=True)
class Draft:
    """`power` is None if the chain's is right. Notes come before invoices."""

    version: Literal[1]
    period: Published
    revoked_keys: Uint32
    power: Power | None
    documents: tuple[Document, ...]

    @property
    def published(self) -> list[Published]:
        return [*filter(None, [self.power]), *(each.bill for each in self.documents)]


def save_draft(draft: Draft, folder: Path) -> None:
    """An earlier draft is kept. If it was issued, it may hold the only copy of its documents."""
    if (path := folder / _DRAFT_FILE).exists():
        earlier = read_bytes(path, MAX_DRAFT_BYTES)
        write_atomically(folder / _EARLIER / f"{keccak(earlier).hex()[:16]}.json", earlier, mode=0o600)
    write_atomically(path, encode(draft), mode=0o600)


def read_drafts(folder: Path) -> list[Draft]:
    """The latest, and then the earlier ones of its site, newest first."""
    earlier = sorted((folder / _EARLIER).glob("*.json"), key=lambda path: -path.stat().st_mtime)
    drafts = [read_json(Draft, path, MAX_DRAFT_BYTES) for path in (folder / _DRAFT_FILE, *earlier)]
    return [each for each in drafts if each.period.site == drafts[0].period.site]


def draft_period(
    auditor: Auditor,
    audit: Audit,
    agreements: Agreements,
    seller: str,
    since: int,
    until: int,
    warn: Callable[[str], None],
    *,
    without_unchecked: bool = False,
) -> Draft:
    """A period that is closed already gets only what it lacks."""
    start = _period_start(auditor, since, until)
    books = audit(start, until)
    if earlier := _changed_periods(auditor, books, start):
        books = audit(earlier[0][0], until)
    spans, closed = [], {each.start for each in books.periods}
    for first, end in (*earlier, (start, until)):
        is_unchecked = Level.UNKNOWN in books.record_levels(first, end)
        if is_unchecked and not without_unchecked:
            raise InputError(
                f"Some records from {day_name(first)} on could not be checked. `sledger audit` names them. "
                "Mend that, or pass --without-unchecked to leave them unbilled."
            )
        if is_unchecked and first in closed:
            # A note would credit the hours that are only missing.
            warn(
                f"The period from {day_name(first)} has unchecked records, so it is left as it was invoiced."
            )
        else:
            spans.append((first, end))
    with auditor.index.reading() as db:
        hours = read_hours(db, books.site, spans[0][0], until) if spans else {}
    if void := sum(each.posted.voided for each in hours.values()):
        warn(f"The records of {count(void, 'hour')} are void. To bill them, run `sledger correct` first.")

    _warn_of_uncovered(books.usage(start, until), agreements, start, until, warn)
    drafter = _Drafter(books, agreements, seller)
    documents = [
        each for draft in (drafter.notes, drafter.invoices) for span in spans for each in draft(*span)
    ]
    power = drafter.power(spans) if (start, until) in spans else None
    revoked = sum(bool(key.void_since) for key in books.state.keys)
    return Draft(1, drafter.heading(start, until), revoked, power, tuple(documents))


def _warn_of_uncovered(
    usage: Usage, agreements: Agreements, start: int, end: int, warn: Callable[[str], None]
) -> None:
    spans_of, names = defaultdict[bytes, list[Span]](list), {}
    for agreement in agreements.contract:
        for holder in agreement.holders:
            spans_of[holder] += agreement.spans(start, end)
            names[holder] = agreement.name
    for holder, hour in usage.uncovered(spans_of).items():
        when = hour_name(hour)
        if name := names.get(holder):
            change = f"sledger contract change {shlex.quote(name)} --start {when}"
            cure = f"If {name} should cover it, move its start with `{change}`, or its end."
        else:
            cure = f"To bill it, enter its agreement with `sledger contract add --from {when}`."
        warn(f"No agreement covers the GPUs that {name or to_hex(holder)} held in {when}. {cure}")


def _period_start(auditor: Auditor, since: int, until: int) -> int:
    contracts, site = auditor.contracts, auditor.site
    billed, periods = contracts.invoicing.site(site), contracts.invoicing.periods(site)
    if not (billed.issuer and billed.next_start):
        raise InputError(f"{site} needs terms and an issuer. See `sledger settlement set-terms --help`.")
    if since % DAY or until % DAY or not 0 < until - since <= LONGEST_PERIOD:
        raise InputError(
            "A period is 1 to 31 whole UTC days. Give --month, --day, or --from and --until as dates."
        )
    for period in periods:
        if since <= period.start and period.end == until:
            return period.start
    # A site's first period may start in the middle of a month.
    if not since <= billed.next_start < until:
        raise InputError(
            f"The next period of {site} starts on {day_name(billed.next_start)}. Draft that one."
        )
    if (posted := contracts.ledger.next_hour(site)) < until and contracts.node.time() < until + 2 * FINALITY:
        raise InputError(
            f"The hours from {hour_name(posted)} on are not posted yet. Draft the period when they are."
        )
    return billed.next_start


def _changed_periods(auditor: Auditor, books: Books, start: int) -> list[tuple[int, int]]:
    """The earlier ones that a batch or a revocation may have changed, or that an audit found fault with."""
    earlier = [each for each in books.periods if each.start < start]
    if not earlier:
        return []
    column, last = entries.c, earlier[-1]
    query = select(column.hour_start - column.hour_start % DAY).filter_by(site=books.site)
    with auditor.index.reading() as db:
        days = {*db.scalars(query.where(column.batch > books.power(last.cid).last_batch).distinct())}
        days |= {*db.scalars(select(findings.c.hour_start).filter_by(site=books.site, batch=OF_THE_INVOICES))}
    voided = [
        each.void_since for each in books.state.keys if (each.void_since or 0) + FINALITY >= last.committed_at
    ]
    # A void post can be a batch, of any earlier period's hours.
    return [
        (each.start, each.end)
        for each in earlier
        if voided or any(each.start <= day < each.end for day in days)
    ]


class _Drafter:
    def __init__(self, books: Books, agreements: Agreements, seller: str) -> None:
        self._books, self._seller, self._today = books, seller, day_of(books.state.checked_at)
        self._agreements: dict[bytes, list[Agreement]] = defaultdict(list)
        for agreement in sorted(agreements.contract, key=lambda each: each.start):
            self._agreements[agreement.tenant_ref].append(agreement)
        invoicing = books.contracts.invoicing
        refs = [*self._agreements, *(each.tenant_ref for each in books.invoices)]
        self._accounts, self._token = (
            invoicing.accounts(books.site, refs),
            invoicing.settlement.token().address,
        )
        self._has_tax_payee = bool(invoicing.site(books.site).tax_payee)
        self._made: list[Document] = []

    def heading(self, start: int, end: int) -> Published:
        domain = self._books.contracts.domain
        return Published(
            1, domain.chain_id, domain.ledger, self._books.site, start, end, self._books.last_batch
        )

    def notes(self, start: int, end: int) -> Iterator[Document]:
        seen = set()
        for invoice in self._books.of_period(start):
            before, ref = self._books.bill(invoice.current.cid), invoice.tenant_ref
            bill = self._bill(ref, start, end)
            if ref in seen:
                bill = replace(bill, lines=(), true_up_usdc=0, tax_usdc=0, parts={})
            seen.add(ref)
            # A machine that the note leaves nothing must still be in it, to give back what it collected.
            bill = replace(
                bill, parts=dict(sorted((dict.fromkeys(before.parts, 0) | {**bill.parts}).items()))
            )
            if bill.amounts != before.amounts or bill.total != invoice.current.total:
                yield self._document(invoice.number, len(invoice.versions), bill, before)

    def invoices(self, start: int, end: int) -> Iterator[Document]:
        invoiced = {each.tenant_ref for each in self._books.of_period(start)}
        refs = {*self._agreements, *self._books.usage(start, end).lines} - invoiced
        for ref in sorted(refs, key=lambda ref: (self._agreement(ref, end).name, ref)):
            if (bill := self._bill(ref, start, end)).total:
                number = len(self._books.invoices) + sum(not each.note for each in self._made) + 1
                yield self._document(number, 0, bill, None)

    def power(self, spans: Sequence[tuple[int, int]]) -> Power | None:
        books, (start, end) = self._books, spans[-1]
        own, kept = next((each for each in books.periods if each.start == start), None), {}
        if own and own.machines:
            remark = books.check_power(own)
            # Later totals build on these, so a change to an earlier period waits for the next to be closed.
            if not remark or (remark.level is not Level.FAILED and own != books.periods[-1]):
                return None
            with suppress(WrongFileError):
                kept = {first: each for first, each in books.power(own.cid).costs.items() if first < start}
        stated = [books.power(each.cid).costs for each in books.periods if each.start < start]
        costs = {**kept, **{span[0]: books.usage(*span).power for span in spans}}
        return Power(**vars(self.heading(start, end)), costs=costs, totals=power_totals([*stated, costs]))

    def _spans(self, ref: bytes, start: int, end: int) -> list[Span]:
        since = max(start, self._books.state.first_hour)
        return [span for each in self._agreements.get(ref, ()) for span in each.spans(since, end)]

    def _agreement(self, ref: bytes, end: int) -> Agreement:
        """The latest of those with that ref that had begun."""
        if not (agreements := self._agreements.get(ref)):
            raise InputError(
                f"The records bill {to_hex(ref)}, and no agreement has that ref. Put it back in the file, "
                "or take its hours off the records with `sledger correct`."
            )
        return next((each for each in reversed(agreements) if each.start < end), agreements[0])

    def _tax_rate(self, ref: bytes, end: int) -> int:
        agreement = self._agreement(ref, end)
        return agreement.at(min(end, agreement.end or end) - HOUR, "tax_ppm")

    @cached_property
    def _moved_to(self) -> dict[str, str]:
        standings = self._books.contracts.invoicing.standings(list(self._books.machines), YEAR_10000)
        return {each.former_id: name for name, each in standings.items() if each.former_id}

    def _serving(self, names: Sequence[str], in_service: Container[str]) -> Iterator[str]:
        """A machine that was moved within the site counts under its new id."""
        for name in names:
            while name not in in_service and name in self._moved_to:
                name = self._moved_to[name]
            if name in in_service:
                yield name

    def _bill(self, ref: bytes, start: int, end: int) -> Bill:
        usage, agreement, spans = (
            self._books.usage(start, end),
            self._agreement(ref, end),
            self._spans(ref, start, end),
        )
        lines = tuple(usage.lines.get(ref, ()))
        cure = f"Run `sledger correct --from {day_name(start)} --until {day_name(end)}` first."
        if wrong := usage.off_the_terms(ref, spans):
            raise InputError(
                f"The records bill {agreement.name} {money(wrong.rate)} a GPU-hour for {wrong.machine_id} in "
                f"{hour_name(wrong.hour)}, which is not what the agreement says. {cure}"
            )
        for each in self._agreements[ref]:
            if hour := usage.first_unbilled(each.holders, each.spans(start, end)):
                raise InputError(
                    f"{each.name} held GPUs in {hour_name(hour)}, and the records do not bill them. {cure}"
                )
        shortfall = true_up(spans, lines)
        parts = parts_of(lines, shortfall, [*self._serving(agreement.machines, usage.power)])
        if shortfall and not parts:
            raise InputError(
                f"{agreement.name} used nothing and owes its minimum. Say which machines get it, with "
                f"`sledger contract change {agreement.name} --machine ID`."
            )
        taxed = tax(sum(parts.values()), self._tax_rate(ref, end))
        if taxed and not self._has_tax_payee:
            raise InputError(
                f"{agreement.name} is taxed. Name the payee with `sledger settlement set-tax-payee`."
            )
        heading = vars(self.heading(start, end))
        return Bill(
            **heading, tenant_ref=ref, lines=lines, true_up_usdc=shortfall, tax_usdc=taxed, parts=parts
        )

    def _document(self, number: int, note: int, bill: Bill, before: Bill | None) -> Document:
        ref, agreement = bill.tenant_ref, self._agreement(bill.tenant_ref, bill.end)
        refund_to = self._accounts[ref].refund_to or agreement.refund_to
        if not (agreement.party and refund_to):
            raise InputError(
                f"An invoice needs the name and the refund address of {agreement.name}. Give them with "
                f"`sledger contract change {agreement.name} --party NAME --refund-to ADDRESS`."
            )
        own = [each for each in self._books.invoices if each.tenant_ref == ref]
        drafted = [each for each in self._made if each.bill.tenant_ref == ref]
        document = Document(
            number=number,
            note=note,
            seller=self._seller,
            buyer=agreement.party,
            issued_on=self._today,
            due_on=self._today + agreement.due_days * DAY,
            total_usdc=bill.total,
            notes_carried_in=() if note else tuple(_notes_since_the_last(own, drafted)),
            terms=tuple(self._spans(ref, bill.start, bill.end)),
            tax_parts_per_million=self._tax_rate(ref, bill.end),
            payment=Payment(self._token, self._accounts[ref].deposit, refund_to),
            bill=bill,
            before=before,
        )
        self._made.append(document)
        return document


def _notes_since_the_last(invoices: Sequence[Invoice], drafted: Sequence[Document]) -> Iterator[CarriedNote]:
    live = [each for each in invoices if not each.cancelled]
    for invoice in live:
        for note in invoice.standing_notes:
            if (version := invoice.versions[note]).issued_at > live[-1].versions[0].issued_at:
                yield CarriedNote(
                    invoice.number, note, invoice.versions[version.follows].total, version.total
                )
    yield from (
        CarriedNote(each.number, each.note, each.before.total, each.bill.total)
        for each in drafted
        if each.before
    )
