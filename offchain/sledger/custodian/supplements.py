"""Turns samples that came after their hour had closed into the next batch of supplements."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from sqlalchemy import select

from sledger.billing.agreements import Agreements
from sledger.bundles.layout import Batch, Hour
from sledger.custodian import frozen, inbox
from sledger.custodian.archive import Archive, read_original
from sledger.custodian.closing import terms_of
from sledger.custodian.database import Database, Mark, read_mark
from sledger.custodian.frozen import Entry
from sledger.custodian.inbox import Chain
from sledger.custodian.posts import View
from sledger.custodian.schema import chains, is_late, is_over
from sledger.errors import SledgerError
from sledger.protocol.billing import Evidence, LateEvidence, Terms, build_record
from sledger.protocol.codec import encode
from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import record_hash
from sledger.protocol.samples import SampleChain
from sledger.protocol.units import SAMPLES_PER_HOUR
from sledger.system import log
from sledger.system.files import write_atomically


@dataclass(frozen=True)
class Supplements:
    database: Database
    archive: Archive

    def hours_waiting(self, view: View) -> list[int]:
        query = select(chains.c.hour_start).where(is_late(view.next_hour), is_over(view.now))
        with self.database.reading() as db:
            return list(db.scalars(query.distinct().order_by(chains.c.hour_start)))

    def freeze_batch(self, view: View, machines: Mapping[str, Machine], agreements: Agreements) -> bool:
        """False if the late chains turn out to add nothing. An hour that fails holds up no other."""
        content: list[Entry] = []
        failure = None
        for hour_start in self.hours_waiting(view):
            if len(content) == frozen.MOST_IN_A_BATCH:
                break
            try:
                content += self._of_hour(
                    view,
                    Hour(view.site_id, hour_start),
                    machines,
                    agreements,
                    frozen.MOST_IN_A_BATCH - len(content),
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
        self, view: View, hour: Hour, machines: Mapping[str, Machine], agreements: Agreements, most: int
    ) -> list[Entry]:
        posted = view.post(hour)
        lost = posted.voided or self.archive.is_written_off(hour, posted)
        with self.database.reading() as db:
            billable = not lost and hour.start >= read_mark(db, Mark.SUPPLEMENTS_FROM)
            waiting = (chains.c.hour_start == hour.start, is_late(view.next_hour), is_over(view.now))
            late = list(inbox.find_chains(db, *waiting))[:most]
        if not billable:
            log.warning(
                "unbilled",
                f"Late samples of {hour.name} are not billed: it is void, or a bundle is lost. "
                "`sledger correct` can restate a void hour.",
                hour=hour.name,
            )
        for chain in late if posted.voided else ():
            self._set_aside(hour, chain)
        holders = {holder for chain in late for holder in chain.sums.gpu_minutes}
        terms = terms_of(view, agreements, hour.start, holders)
        made, nothing_to_add = [], []
        for chain in late:
            if billable and (entry := self._of_chain(hour, posted, machines[chain.machine_id], chain, terms)):
                made.append(entry)
            else:
                nothing_to_add.append(chain)
        # Marked as billed, so that they stop waiting and are pruned.
        with self.database.writing() as db:
            for chain in nothing_to_add:
                row = chains.update().filter_by(machine_id=chain.machine_id, hour_start=hour.start)
                db.execute(row.values(billed=chain.head.length if billable else SAMPLES_PER_HOUR))
        return made

    def _set_aside(self, hour: Hour, chain: Chain) -> None:
        with self.database.reading() as db:
            samples = inbox.read_samples(db, chain)
        path = self.archive.unbilled_samples(hour, chain.machine_id)
        evidence = Evidence(1, chain.machine_id, hour.start, chain.ended, chain.signature, {}, samples)
        write_atomically(path, encode(evidence))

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
            message = f"{chain.machine_id} signed two versions of {hour.name}. Only the first is billed."
            log.error("two_versions", message, machine=chain.machine_id, hour=hour.name)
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
