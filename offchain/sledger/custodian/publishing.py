"""From frozen content to a signed bundle that others can fetch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.bundles.writing import Companions, write_bundle
from sledger.chain.signers import Signer
from sledger.custodian import frozen
from sledger.custodian.archive import Archive, read_original
from sledger.custodian.database import Database
from sledger.custodian.intake import Roster
from sledger.custodian.posts import View
from sledger.protocol.listings import Summary
from sledger.protocol.records import Correction, Record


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
        machines = self.roster.machines or {}
        for supplement, beside in zip(supplements, companions, strict=True):
            if isinstance(supplement, Correction):
                yield beside
                continue
            hour = Hour(supplement.site, supplement.hour_start)
            original, _ = read_original(self.archive, hour, view.post(hour), machines[supplement.machine_id])
            yield beside._replace(original=original)
