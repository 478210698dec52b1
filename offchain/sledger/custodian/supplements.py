"""Turns samples that came after their hour had closed into the next batch of supplements."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from sqlalchemy import ColumnElement, exists, select

from sledger.bundles.layout import Batch, Hour, Original, ProofFile, proof_file, record_file, samples_file
from sledger.custodian import frozen, inbox
from sledger.custodian.archive import Archive
from sledger.custodian.database import Database, Mark, read_mark
from sledger.custodian.frozen import Entry
from sledger.custodian.inbox import Chain
from sledger.custodian.posts import View
from sledger.custodian.rates import terms_of
from sledger.custodian.recovery import load
from sledger.custodian.schema import chains, supplemented
from sledger.custodian.tenancies import Tenancies
from sledger.errors import InputError, SledgerError
from sledger.protocol.billing import Evidence, LateEvidence, Terms, build_record
from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import SignedRecord, record_hash
from sledger.protocol.samples import SampleChain
from sledger.protocol.units import DAY, HOUR, SAMPLES_PER_HOUR, hour_name
from sledger.protocol.verdicts import Verdict, check_record

log = logging.getLogger(__name__)

# How long an hour that its meter has not ended is waited for.
_PATIENCE = 7 * DAY
# A batch is built in memory, with its samples.
_MOST_IN_A_BATCH = 2000

_ITS_SUPPLEMENT = (supplemented.c.machine_id == chains.c.machine_id) & (
    supplemented.c.hour_start == chains.c.hour_start
)


def is_over(now: float) -> ColumnElement[bool]:
    """No more samples are expected for this chain."""
    return chains.c.ended | (chains.c.hour_start <= int(now) - HOUR - _PATIENCE)


def is_supplemented(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return exists().where(_ITS_SUPPLEMENT, *conditions)


def is_late(next_hour: int) -> ColumnElement[bool]:
    """This chain of a posted hour may hold samples that nothing bills yet."""
    beyond_the_record = chains.c.billed.is_(None) | (chains.c.length > chains.c.billed)
    return (chains.c.hour_start < next_hour) & beyond_the_record & ~is_supplemented()


def read_original(
    archive: Archive, hour: Hour, posted: PostedHour, machine: Machine
) -> tuple[Original, Evidence]:
    """A posted record and its samples. Only if those files fail is the whole bundle checked and restored."""

    def read() -> tuple[Original, Evidence]:
        folder, name = archive.folder(hour), machine.machine_id
        record, proof = (
            load(SignedRecord, folder / record_file(name)),
            load(ProofFile, folder / proof_file(name)),
        )
        evidence = load(Evidence, folder / samples_file(name))
        verdict = check_record(
            record, proof.index, proof.proof, archive.domain, machine, posted._replace(voided=False)
        )
        rebuilt = build_record(evidence, hour.site, record.prev_hash)
        if verdict is not Verdict.Valid or record_hash(rebuilt, archive.domain) != record_hash(
            record, archive.domain
        ):
            raise InputError(f"{folder}: it does not hold the posted record of {name}. Restore the bundle.")
        return Original(record, proof.index, proof.proof), evidence

    try:
        return read()
    except InputError:
        archive.restore(hour, posted.summary)
        return read()


@dataclass(frozen=True)
class Supplements:
    database: Database
    archive: Archive

    def hours_waiting(self, view: View) -> list[int]:
        query = select(chains.c.hour_start).where(is_late(view.next_hour), is_over(view.now))
        with self.database.reading() as db:
            return list(db.scalars(query.distinct().order_by(chains.c.hour_start)))

    def freeze_batch(self, view: View, machines: Mapping[str, Machine], tenancies: Tenancies) -> bool:
        """False if the late chains turn out to add nothing. An hour that fails holds up no other."""
        content: list[Entry] = []
        failure = None
        for hour_start in self.hours_waiting(view):
            if len(content) == _MOST_IN_A_BATCH:
                break
            try:
                content += self._of_hour(
                    view, Hour(view.site_id, hour_start), machines, tenancies, _MOST_IN_A_BATCH - len(content)
                )
            except SledgerError as error:
                failure = error
        if not content:
            if failure:
                raise failure
            return False
        content.sort(key=lambda entry: (entry.record.machine_id, entry.record.hour_start))
        with self.database.writing() as db:
            frozen.freeze(db, Batch(view.site_id, view.next_batch), self.archive.domain, content)
        return True

    def _of_hour(
        self, view: View, hour: Hour, machines: Mapping[str, Machine], tenancies: Tenancies, most: int
    ) -> list[Entry]:
        posted = view.post(hour)
        lost = posted.voided or self.archive.is_written_off(hour, posted)
        with self.database.reading() as db:
            billable = not lost and hour.start >= read_mark(db, Mark.SUPPLEMENTS_FROM)
            late = list(
                inbox.find_chains(
                    db, chains.c.hour_start == hour.start, is_late(view.next_hour), is_over(view.now)
                )
            )
        if not billable:
            log.warning(
                "Late samples of %s cannot be billed: it is void, or a bundle is lost.",
                hour.name,
                extra={"event": "unbilled", "hour": hour.name},
            )
        holders = {holder for chain in late[:most] for holder in chain.tally.gpu_minutes}
        terms = terms_of(view, tenancies, hour.start, holders)
        made = {
            chain.machine_id: self._of_chain(hour, posted, machines[chain.machine_id], chain, terms)
            if billable
            else None
            for chain in late[:most]
        }
        with self.database.writing() as db:
            for chain in late[:most]:
                if made[chain.machine_id] is None:
                    this = (chains.c.machine_id == chain.machine_id, chains.c.hour_start == hour.start)
                    db.execute(
                        chains.update()
                        .where(*this)
                        .values(billed=chain.head.length if billable else SAMPLES_PER_HOUR)
                    )
        return [entry for entry in made.values() if entry]

    def _of_chain(
        self, hour: Hour, posted: PostedHour, machine: Machine, chain: Chain, terms: Mapping[bytes, Terms]
    ) -> Entry | None:
        original, before = read_original(self.archive, hour, posted, machine)
        billed = len(before.samples)
        if chain.head.length <= billed or chain.meter != machine.meter_key_at(hour.start):
            return None
        with self.database.reading() as db:
            samples = inbox.read_samples(db, chain)
        if samples[:billed] != before.samples or before.ended:
            extra = {"event": "two_versions", "machine": chain.machine_id, "hour": hour.name}
            log.error(
                "The meter of %s signed two versions of %s. The first stands.",
                chain.machine_id,
                hour_name(hour.start),
                extra=extra,
            )
            return None

        rules = SampleChain(self.archive.domain, chain.machine_id, hour.start, machine.gpus)
        after = reduce(rules.extend, before.samples, rules.start())
        # The hour keeps the terms that its record used, even if the contracts file has changed since.
        used = {each.tenant_ref: each for each in before.contracts.values()}
        contracts = {}
        for holder in sorted({holder for sample in samples[billed:] for holder in sample.holders}):
            if found := before.contracts.get(holder) or terms.get(holder):
                contracts[holder] = used.get(found.tenant_ref, found)
        evidence = LateEvidence(
            1,
            chain.machine_id,
            hour.start,
            chain.ended,
            chain.signature,
            contracts,
            samples[billed:],
            billed,
            after.hash,
        )
        return Entry.of(
            build_record(evidence, hour.site, record_hash(original.record, self.archive.domain)), evidence
        )
