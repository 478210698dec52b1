"""From frozen content to a signed bundle that others can fetch, for as long as they need it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from threading import Event

from sledger.audit.reading import read_post
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.bundles.writing import Companions, write_bundle
from sledger.chain.contracts import Contracts
from sledger.chain.node import NodeError
from sledger.chain.signers import Signer
from sledger.custodian import frozen, metrics
from sledger.custodian.archive import Archive, read_original
from sledger.custodian.database import Database
from sledger.custodian.intake import Roster
from sledger.custodian.posts import View
from sledger.errors import SledgerError
from sledger.protocol.listings import PostedHour, Summary
from sledger.protocol.records import Record
from sledger.protocol.units import DAY, HOUR
from sledger.system import log
from sledger.system.http import origin


@dataclass
class Publisher:
    database: Database
    archive: Archive
    roster: Roster
    # Spares a post that keeps failing from publishing its bundle each time.
    _published: dict[str, tuple[str, Summary]] = field(default_factory=dict)

    def published(self, bundle: Bundle, signer: Signer) -> Summary | None:
        key, summary = self._published.get(bundle.name, (None, None))
        return summary if key == signer.address else None

    def publish(self, view: View, bundle: Bundle, signer: Signer) -> None:
        with self.database.reading() as db:
            builds = frozen.read_builds(db, bundle)
        # A remote signer may not sign the same bytes twice, and a transaction may already name this CID.
        intact = (
            built
            for built, key in builds.items()
            if key == signer.address and self.archive.is_in_folder(bundle, built)
        )
        summary = next(intact, None) or self.write(view, bundle, signer)
        self.archive.publish(bundle, summary)
        self._published[bundle.name] = (signer.address, summary)

    def write(self, view: View, bundle: Bundle, signer: Signer) -> Summary:
        # An empty write, which fails unless this process still leads.
        with self.database.writing():
            pass
        domain, batch = self.archive.domain, bundle.number if isinstance(bundle, Batch) else None
        records = [
            signer.sign_record(record, domain, batch) for record in frozen.read_records(self.database, bundle)
        ]
        companions = frozen.read_companions(self.database, bundle)
        if batch:
            companions = self._with_originals(view, records, companions)
        summary = write_bundle(self.archive.folder(bundle), bundle, domain, records, companions)
        with self.database.writing() as db:
            frozen.note_build(db, bundle, summary, signer.address)
        return summary

    def forget(self, bundle: Bundle) -> None:
        self._published.pop(bundle.name, None)

    def _with_originals(
        self, view: View, supplements: Sequence[Record], companions: Iterator[Companions]
    ) -> Iterator[Companions]:
        post, machines = cache(view.post), self.roster.machines or {}
        for supplement, beside in zip(supplements, companions, strict=True):
            hour = Hour(supplement.site, supplement.hour_start)
            original, _ = read_original(self.archive, hour, post(hour), machines[supplement.machine_id])
            yield beside._replace(original=original)


# An older folder may be moved away once Kubo holds it.
_IN_FOLDER = 7 * DAY


@dataclass
class Pinning:
    """Keeps every posted bundle pinned on every Kubo, and the recent ones in the folder."""

    site: str
    archive: Archive
    _posts: dict[str, PostedHour] = field(default_factory=dict)

    def keep(self, contracts: Contracts, now: float, stop: Event) -> None:
        """One pass, newest first. It raises the first failure only when it has done all that it can."""
        failures: list[SledgerError] = []
        pins: dict[Kubo, set[bytes]] = {}
        for node in self.archive.nodes:
            try:
                pins[node] = node.pins()
            except SledgerError as error:
                failures.append(error)

        unkept = 0
        for bundle in self._posted(contracts):
            if stop.is_set():
                return
            try:
                known = self._posts.get(bundle.name)
                if known is None or self._lacks(bundle, known, pins, now):
                    # Read again, since it may have been replaced or voided.
                    posted = self._posts[bundle.name] = read_post(contracts, bundle)
                    if self._lacks(bundle, posted, pins, now):
                        self._mend(bundle, posted, pins)
            except NodeError:
                raise
            except SledgerError as error:
                unkept += 1
                failures.append(error)
        metrics.UNKEPT_BUNDLES.set(unkept)
        if failures:
            raise failures[0]

    def _posted(self, contracts: Contracts) -> Iterator[Bundle]:
        hours = range(
            contracts.registry.site(self.site).first_hour, contracts.ledger.next_hour(self.site), HOUR
        )
        yield from (Hour(self.site, start) for start in reversed(hours))
        yield from (
            Batch(self.site, number) for number in reversed(range(1, contracts.ledger.next_batch(self.site)))
        )

    def _lacks(self, bundle: Bundle, posted: PostedHour, pins: dict[Kubo, set[bytes]], now: float) -> bool:
        belongs_in_folder = not self.archive.nodes or now < posted.posted_at + _IN_FOLDER
        in_folder = self.archive.folder(bundle).is_dir()
        on_nodes = [posted.summary.cid in pinned for pinned in pins.values()]
        written_off = posted.posted_at < self.archive.vouched_before and not (in_folder or any(on_nodes))
        whole = all(on_nodes) and (in_folder or not belongs_in_folder)
        return not (whole or posted.voided or written_off)

    def _mend(self, bundle: Bundle, posted: PostedHour, pins: dict[Kubo, set[bytes]]) -> None:
        self.archive.restore(bundle, posted.summary)
        for node, pinned in pins.items():
            if posted.summary.cid not in pinned:
                self.archive.pin(node, bundle, posted.summary)
                log.info("pinned", f"Pinned {bundle.name} on {origin(node.url)}.", bundle=bundle.name)
