from dataclasses import replace
from functools import reduce

from sledger.audit import Verifier
from sledger.bundles.layout import Batch, Hour, Original, bundle_folder
from sledger.bundles.writing import Companions, write_bundle
from sledger.demo.site import SITE
from sledger.protocol.billing import Evidence, LateEvidence, Terms, build_record
from sledger.protocol.fields import ZERO_HASH, keccak, pack_id
from sledger.protocol.listings import summarise
from sledger.protocol.records import record_hash, sign_record
from sledger.protocol.samples import GpuSample, Sample, SampleChain
from sledger.protocol.tree import Tree

MACHINES = ("SIM-0001", "SIM-0002")
HOUR, BATCH = "2026-09-27T12", "supplements-000001"
ENTRY = f"SIM-0001@{HOUR}.json"
HOLDER = keccak(b"holder")
CONTRACTS = {HOLDER: Terms(keccak(b"tenant"), 900_000)}


class Books:
    """Posts hours and batches straight to the Ledger, as a custodian that may be dishonest."""

    def __init__(self, site):
        self.site, self.key = site, site.keys[0]
        self.ledger, self.domain = site.contracts.ledger, site.contracts.domain
        self.originals = {}

    def samples(self, machine, hour, count, *, after=None, ended=False, watts=3000):
        """The hour's first `count` samples, or those of them that come `after` so many."""
        chain = SampleChain(self.domain, MACHINES[machine], self.site.hour_start(hour), 8)
        gpus = (GpuSample(90, 300, 60, "ok", 0),) * 8
        taken = tuple(Sample(n, watts, "pdu", None, {HOLDER: tuple(range(8))}, gpus) for n in range(count))
        checkpoint = chain.checkpoint(reduce(chain.extend, taken, chain.start()), ended=ended)
        signature = self.site.meter_keys[machine].sign(checkpoint) if count else None
        fields = (1, chain.machine_id, chain.hour_start, ended, signature, CONTRACTS)
        if after is None:
            return Evidence(*fields, taken)
        return LateEvidence(
            *fields, taken[after:], after, reduce(chain.extend, taken[:after], chain.start()).hash
        )

    def post_hour(self, hour, counts, *, ended=(False, False)):
        bundle, records = Hour(SITE, self.site.hour_start(hour)), []
        evidence = [self.samples(n, hour, count, ended=ended[n]) for n, count in enumerate(counts)]
        for machine, each in enumerate(evidence):
            before = self.originals.get((machine, hour - 1))
            prev_hash = record_hash(before.record, self.domain) if before else ZERO_HASH
            records.append(sign_record(build_record(each, SITE, prev_hash), self.domain, self.key))
        summary = write_bundle(
            self.folder(bundle), bundle, self.domain, records, map(Companions.of, evidence)
        )
        self.site.advance_to(bundle.start + 3600)
        self.ledger.post_hour(SITE, bundle.start, summary, self.key)
        tree = self.tree(records)
        self.originals |= {(n, hour): Original(each, n, tree.proof(n)) for n, each in enumerate(records)}

    def late(self, machine, hour, *, count=60, after=None, ended=True, watts=3000, **lies):
        """A supplement, and what lies beside it."""
        original = self.originals[machine, hour]
        after = original.record.samples if after is None else after
        evidence = self.samples(machine, hour, count, after=after, ended=ended, watts=watts)
        supplement = build_record(evidence, SITE, record_hash(original.record, self.domain))
        return replace(supplement, **lies), Companions.of(evidence, original)

    def post_batch(self, *entries, unwritten=(), **lies):
        """`unwritten` supplements are counted in the tree, and have no files."""
        bundle = Batch(SITE, self.ledger.next_batch(SITE))
        signed = [sign_record(each, self.domain, self.key, bundle.number) for each, _ in entries]
        folder = self.folder(bundle)
        cid = write_bundle(folder, bundle, self.domain, signed, [beside for _, beside in entries]).cid
        counted = [*signed, *unwritten]
        summary = summarise(counted, self.tree(counted).root, cid)._replace(**lies)
        self.site.chain.node.send(
            self.ledger.functions.postSupplements(pack_id(SITE), bundle.number, summary), self.key
        )
        return folder

    def rotate(self):
        functions, self.key = self.site.contracts.registry.functions, self.site.keys[1]
        self.site.chain.node.send(functions.nameKey(pack_id(SITE), self.key.address), self.site.governance)
        self.site.chain.node.send(functions.acceptKey(pack_id(SITE)), self.key)

    def revoke(self, key):
        revocation = self.site.contracts.registry.functions.revokeKey(key.address, 0)
        self.site.chain.node.send(revocation, self.site.governance)

    def folder(self, bundle):
        return bundle_folder(self.site.bundles, bundle)

    def tree(self, records):
        return Tree([record_hash(record, self.domain) for record in records])

    def verifier(self, **source):
        return Verifier(self.site.deployment, self.site.rpc, **source)
