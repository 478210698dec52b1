"""Works out corrections: what the agreements now give for closed hours, if that is not what was posted."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from sledger.audit.files import folder_reader, load
from sledger.audit.reading import read_post
from sledger.billing.agreements import Agreements
from sledger.bundles.layout import Batch, Bundle, Hour, entry_name, samples_file
from sledger.chain.contracts import Contracts
from sledger.custodian.archive import Archive, read_signed
from sledger.custodian.frozen import Entry
from sledger.errors import InputError, SledgerError
from sledger.protocol.billing import (
    Evidence,
    LateEvidence,
    Terms,
    build_record,
    lease_lines,
    require_meter_signature,
)
from sledger.protocol.fields import ZERO_HASH, to_hex
from sledger.protocol.listings import Machine
from sledger.protocol.records import (
    MAX_REASON_LENGTH,
    Correction,
    LeaseLine,
    SignedRecord,
    charge_down,
    record_hash,
)
from sledger.protocol.samples import InvalidSampleError, Sample
from sledger.protocol.units import HOUR, dollars, format_time

USUAL_REASON = "Billed again under the agreements as they were entered later"


def public_reason(reason: str | None, agreements: Agreements) -> str:
    if reason is None:
        return USUAL_REASON
    if not (0 < len(reason := reason.strip()) <= MAX_REASON_LENGTH and reason.isprintable()):
        raise InputError(f"--reason: write 1 to {MAX_REASON_LENGTH} printable characters, on one line.")
    parties = (re.split(r"[,\n]", each.party)[0].strip() for each in agreements.contract)
    if named := next((party for party in parties if party and party.casefold() in reason.casefold()), None):
        raise InputError(f"--reason is public forever, and it names {named}. Leave the name out.")
    return reason


class Restatement(NamedTuple):
    """One machine-hour's correction, and the lines that count until it is posted."""

    entry: Entry
    before: list[LeaseLine]


@dataclass
class Difference:
    """What some restatements change. Amounts and hours are by tenantRef."""

    corrections: int = 0
    before: Counter[bytes] = field(default_factory=Counter)
    after: Counter[bytes] = field(default_factory=Counter)
    hours: dict[bytes, set[int]] = field(default_factory=lambda: defaultdict(set))

    @classmethod
    def of(cls, restatements: Iterable[Restatement]) -> "Difference":
        difference = cls()
        for entry, before in restatements:
            difference.corrections += 1
            for lines, others, owed in (
                (before, entry.leases, difference.before),
                (entry.leases, before, difference.after),
            ):
                for line in lines:
                    if line not in others:
                        owed[line.tenant_ref] += charge_down(line.gpu_seconds, line.rate_usdc_per_gpu_hour)
                        difference.hours[line.tenant_ref].add(entry.record.hour_start)
        return difference

    def rows(self, agreements: Agreements) -> list[dict[str, object]]:
        """For each tenant, what it owes for the lines that change."""
        names = {each.tenant_ref: each.name for each in agreements.contract}
        return [
            {
                "tenant": names.get(ref) or to_hex(ref),
                "hours": len(hours),
                "firstHour": format_time(min(hours)),
                "lastHour": format_time(max(hours)),
                "beforeUsd": dollars(self.before[ref]),
                "afterUsd": dollars(self.after[ref]),
                "changeUsd": dollars(self.after[ref] - self.before[ref]),
            }
            for ref, hours in sorted(self.hours.items(), key=lambda each: names.get(each[0], ""))
        ]


class _Held(NamedTuple):
    """A posted record, supplement or correction, in the custodian's own copy of its bundle."""

    record: SignedRecord
    folder: Path
    is_void: bool

    def evidence(self) -> Evidence:
        shape = LateEvidence if self.record.TYPE == "Supplement" else Evidence
        return load(shape, folder_reader(self.folder), samples_file(entry_name(self.record)))


class Restater:
    """Reads the posted hours from `since` up to `until`, and the batches that may add to them."""

    def __init__(self, contracts: Contracts, archive: Archive, site: str, since: int, until: int) -> None:
        self._contracts, self._archive, self._site = contracts, archive, site
        self._machines = contracts.registry.machines(site)
        first, following = contracts.registry.site(site).first_hour, contracts.ledger.next_hour(site)
        self.hours = range(max(since, first), min(until, following), HOUR)
        # The void machine-hours of which the custodian has no samples.
        self.unseen: set[tuple[str, int]] = set()

        numbers = range(1, contracts.ledger.next_batch(site))
        oldest = bisect_left(numbers, since, key=lambda n: read_post(contracts, Batch(site, n)).posted_at)
        self._batched: dict[tuple[str, int], list[_Held]] = defaultdict(list)
        for number in numbers[oldest:]:
            for held in self._read(Batch(site, number))[1]:
                if held.record.hour_start in self.hours:
                    self._batched[held.record.machine_id, held.record.hour_start].append(held)

    def restate(self, agreements: Agreements, reason: str) -> Iterator[Restatement]:
        for start in self.hours:
            hour, terms = Hour(self._site, start), agreements.terms_at(start)
            is_void, found = self._read(hour)
            records = {held.record.machine_id: held for held in found}
            for name, machine in self._machines.items():
                if machine.serves(*hour):
                    history = [*filter(None, [records.get(name)]), *self._batched.get((name, start), ())]
                    if restated := self._restate(hour, machine, history, is_void, terms, reason):
                        yield restated

    def _read(self, bundle: Bundle) -> tuple[bool, list[_Held]]:
        """Whether it is void, and what it holds. A void one may be a thief's, and then is not at hand."""
        posted, folder = read_post(self._contracts, bundle), self._archive.folder(bundle)
        try:
            self._archive.restore(bundle, posted.summary)
        except SledgerError:
            if not posted.voided:
                raise
        records = read_signed(folder, bundle, self._archive.domain) if folder.is_dir() else []
        return posted.voided, [_Held(record, folder, posted.voided) for record in records]

    def _restate(
        self,
        hour: Hour,
        machine: Machine,
        history: list[_Held],
        is_void: bool,
        terms: Mapping[bytes, Terms],
        reason: str,
    ) -> Restatement | None:
        read = [(held, held.evidence()) for held in history]
        counted = _counted(read, is_void)
        whole = self._longest(hour, machine, [evidence for _, evidence in read])
        if whole is None:
            self.unseen.add((machine.machine_id, hour.start))
            return None
        holders = sorted({holder for held, _ in whole.readings.holders for holder in held})
        # A booking on the market is its own holder, and no agreement changes it.
        booked = {ref: each for _, it in read for ref, each in it.contracts.items() if each.tenant_ref == ref}
        contracts = {holder: each for holder in holders if (each := terms.get(holder) or booked.get(holder))}
        is_whole = counted and sum(len(each.samples) for each in counted) == len(whole.samples)
        if is_whole and all(
            lease_lines(it) == lease_lines(replace(it, contracts=contracts)) for it in counted
        ):
            return None
        # The fast reader's samples cannot be written.
        samples = tuple(Sample(*(getattr(each, name) for name in Sample.__slots__)) for each in whole.samples)
        evidence = replace(whole, contracts=contracts, samples=samples, tallies=())
        replaced = ZERO_HASH if is_void else record_hash(history[0].record, self._archive.domain)
        entry = Entry.of(build_record(evidence, hour.site, replaced, reason), evidence)
        return Restatement(entry, [line for each in counted for line in lease_lines(each)])

    def _longest(self, hour: Hour, machine: Machine, found: list[Evidence]) -> Evidence | None:
        """All the samples of the hour that the custodian has, under the meter's signature."""
        if (aside := self._archive.unbilled_samples(hour, machine.machine_id)).is_file():
            found = [*found, load(Evidence, folder_reader(aside.parent), aside.name)]
        wholes = [each for each in found if not isinstance(each, LateEvidence)]
        wholes += [
            Evidence(
                1,
                late.machine_id,
                late.hour_start,
                late.ended,
                late.signature,
                {},
                (*each.samples, *late.samples),
            )
            for late in found
            if isinstance(late, LateEvidence)
            for each in wholes
            if len(each.samples) == late.after_count
        ]
        for whole in sorted(wholes, key=lambda each: -len(each.samples)):
            with suppress(InvalidSampleError):
                require_meter_signature(whole, self._archive.domain, machine)
                return whole
        return None


def _counted(history: list[tuple[_Held, Evidence]], is_void: bool) -> list[Evidence]:
    """The latest correction or else the record, and a supplement whose minutes that one lacks."""
    standing = [
        evidence
        for held, evidence in history
        if not held.is_void and (isinstance(held.record, Correction) or not is_void)
    ]
    latest = [each for each in standing if not isinstance(each, LateEvidence)][-1:]
    return latest + [
        each
        for each in standing
        if isinstance(each, LateEvidence) and latest and each.after_count == len(latest[0].samples)
    ]
