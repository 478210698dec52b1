"""A dishonest custodian that holds the site's real key."""

from dataclasses import replace

from sledger.bundles.layout import Batch, SupplementProofFile, entry_name, proof_file, samples_file
from sledger.bundles.writing import Companions, write_bundle
from sledger.custodian.archive import load, read_signed
from sledger.protocol.billing import Evidence, LateEvidence, build_record
from sledger.protocol.records import sign_record


class Draft:
    """A bundle that the honest custodian wrote, to be changed, signed again and posted."""

    def __init__(self, rig, bundle):
        self.rig, self.bundle, self.folder = rig, bundle, rig.path(bundle)
        self.domain, self.batch = (
            rig.site.contracts.domain,
            bundle.number if isinstance(bundle, Batch) else None,
        )
        self.records = read_signed(self.folder, bundle, self.domain)
        names = [entry_name(record) for record in self.records]
        self.evidence = [
            load(LateEvidence if self.batch else Evidence, self.folder / samples_file(name)) for name in names
        ]
        self.originals = [
            self.batch and load(SupplementProofFile, self.folder / proof_file(name)).original
            for name in names
        ]

    @classmethod
    def of_hour(cls, rig, hour):
        rig.meter(hour)
        rig.site.advance_to(rig.site.hour_start(hour + 1))
        rig.custodian.post(rig.custodian.look(rig.site.contracts, rig.site.now))
        return cls(rig, rig.hour(hour))

    def change_record(self, **changes):
        self.records[-1] = replace(self.records[-1], **changes)

    def change_evidence(self, **changes):
        """The record follows, so that it is true to these samples."""
        self.evidence[-1] = replace(self.evidence[-1], **changes)
        self.records[-1] = build_record(self.evidence[-1], self.bundle.site, self.records[-1].prev_hash)

    def write(self):
        batch = self.batch and self.bundle.number
        signed = [sign_record(record, self.domain, self.rig.site.keys[0], batch) for record in self.records]
        companions = map(Companions.of, self.evidence, self.originals)
        return write_bundle(self.rig.path(self.bundle), self.bundle, self.domain, signed, companions)

    def post(self, summary=None):
        post = self.rig.ledger.post_supplements if self.batch else self.rig.ledger.post_hour
        post(*self.bundle, summary or self.write(), self.rig.site.keys[0])


def findings(result, *levels):
    """Of an audit's JSON: the machine, the hour of the day and the cause."""
    return {
        (each["machineId"], each["hourStart"] and int(each["hourStart"][11:13]), each["cause"])
        for each in result.json["findings"]
        if each["level"] in levels
    }
