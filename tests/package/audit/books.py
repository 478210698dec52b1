"""Posts hours and batches straight to the Ledger, as a custodian that holds the real key and may cheat."""

import json
from dataclasses import replace
from functools import reduce

from sledger.audit import Verifier
from sledger.audit.cases import Case, Context, Known
from sledger.audit.checks import run_checks
from sledger.bundles.layout import (
    Batch,
    Hour,
    Original,
    SupplementProofFile,
    bundle_folder,
    bundle_of,
    folder_cid,
)
from sledger.bundles.writing import Companions, write_bundle
from sledger.demo.site import SITE
from sledger.demo.workload import machine_id
from sledger.protocol.billing import Evidence, LateEvidence, Terms, build_record
from sledger.protocol.codec import encode
from sledger.protocol.fields import ZERO_HASH, keccak, pack_id
from sledger.protocol.listings import summarise
from sledger.protocol.records import record_hash, sign_record
from sledger.protocol.samples import GpuSample, Sample, SampleChain
from sledger.protocol.tallies import Tally
from sledger.protocol.tree import Tree

HOUR, BATCH = "2026-09-27T12", "supplements-000001"
ENTRY = f"SIM-0001@{HOUR}.json"
HOLDER, SECOND_HOLDER = keccak(b"holder"), keccak(b"second holder")
CONTRACTS = {HOLDER: Terms(keccak(b"tenant"), 900_000), SECOND_HOLDER: Terms(keccak(b"second"), 900_000)}


def tally(first, *minutes, machine=0, key=None, holder=HOLDER):
    """Given the books, a tally from that hour on, which the machine's meter signs unless `key` says who."""

    def sign(books):
        unsigned = Tally(machine_id(machine), holder, books.site.hour_start(first), minutes, b"")
        signer = key(books) if key else books.site.meter_keys[machine]
        return replace(unsigned, signature=signer.sign(unsigned.digest(books.domain)))

    return sign


def change_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def statuses(report):
    """Of what `sledger verify --json` prints."""
    return {check["name"]: check["status"] for check in report["checks"]}


def failures(report):
    return {name for name, status in statuses(report).items() if status == "failed"}


def listed_verdict(supplement, index, proof, original, domain, machine, hour, batch):
    """What the list of checks makes of a supplement's call to the contract, given what the chain holds."""
    machines = {supplement.machine_id: machine} if machine else {}
    context = Context(domain, bundle_of(supplement), batch, machines, {}.get, Known.BUNDLE)
    later = frozenset({"contract", "custodian", "leases", "samples", "link"})
    context = replace(context, other_hour=lambda _: replace(context, posted=hour), leave_out=later)
    file = SupplementProofFile(index, proof, (), Original(*original))
    return run_checks(Case(supplement, "", context, proof=file)).verdict


class Books:
    """Machines and hours count from zero. An entry is a record or a supplement, and what lies beside it."""

    def __init__(self, site):
        self.site, self.key, self.bundles = site, site.keys[0], site.bundles
        self.ledger, self.domain = site.contracts.ledger, site.contracts.domain
        self.originals = {}

    def samples(self, machine, hour, count, *, after=None, ended=False, watts=3000):
        """The hour's first `count` samples, or those of them that come `after` so many."""
        chain = SampleChain(self.domain, machine_id(machine), self.site.hour_start(hour), 8)
        gpus, holders = (GpuSample(90, 300, 60, "ok", 0),) * 8, {HOLDER: (*range(6),), SECOND_HOLDER: (6, 7)}
        taken = tuple(Sample(n, watts, "pdu", None, holders, gpus) for n in range(count))
        checkpoint = chain.checkpoint(reduce(chain.extend, taken, chain.start()), ended=ended)
        signature = self.site.meter_keys[machine].sign(checkpoint) if count else None
        fields = (1, chain.machine_id, chain.hour_start, ended, signature, CONTRACTS)
        if after is None:
            return Evidence(*fields, taken)
        return LateEvidence(
            *fields, taken[after:], after, reduce(chain.extend, taken[:after], chain.start()).hash
        )

    def record(
        self, machine, hour, /, count=10, *, ended=True, forge=lambda samples: samples, tallies=(), **lies
    ):
        """It is true to the samples that `forge` gives, but for the lies."""
        evidence = self.samples(machine, hour, count, ended=ended)
        evidence = replace(
            evidence, samples=forge(evidence.samples), tallies=tuple(each(self) for each in tallies)
        )
        before = self.originals.get((machine, hour - 1))
        prev_hash = record_hash(before.record, self.domain) if before else ZERO_HASH
        return replace(build_record(evidence, SITE, prev_hash), **lies), Companions.of(evidence)

    def late(self, machine, hour, /, *, count=60, after=None, ended=True, watts=3000, original=None, **lies):
        own = self.originals[machine, hour]
        after = own.record.samples if after is None else after
        evidence = self.samples(machine, hour, count, after=after, ended=ended, watts=watts)
        supplement = build_record(evidence, SITE, record_hash(own.record, self.domain))
        return replace(supplement, **lies), Companions.of(evidence, original or own)

    def post_hour(self, hour, counts, *, ended=(False, False)):
        entries = [self.record(n, hour, count, ended=ended[n]) for n, count in enumerate(counts)]
        return self.post_records(hour, *entries)

    def post_records(self, hour, *entries, **options):
        self.site.advance_to(self.site.hour_start(hour + 1))
        return self._post(Hour(SITE, self.site.hour_start(hour)), entries, **options)

    def post_batch(self, *entries, **options):
        return self._post(Batch(SITE, self.ledger.next_batch(SITE)), entries, **options)

    def _post(self, bundle, entries, spoil=lambda folder: None, tree=None, sent=True, **lies):
        """`spoil` changes the files before their CID is taken. `tree` has the records that are counted."""
        batch, folder = bundle.number if isinstance(bundle, Batch) else None, self.folder(bundle)
        signed = [sign_record(each, self.domain, self.key, batch) for each, _ in entries]
        write_bundle(folder, bundle, self.domain, signed, [beside for _, beside in entries])
        counted = tree or signed
        hashes = Tree([record_hash(record, self.domain) for record in counted])
        summary = summarise(counted, hashes.root, b"")._replace(**lies)
        (folder / bundle.cover_file).write_bytes(encode(bundle.cover(self.domain, summary), indent=2))
        spoil(folder)
        post = self.ledger.post_supplements if batch else self.ledger.post_hour
        if sent:
            post(*bundle, summary._replace(cid=folder_cid(folder)), self.key)
        for n, each in enumerate(() if batch else signed):
            hour = (bundle.start - self.site.first_hour) // 3600
            self.originals[n, hour] = Original(each, n, hashes.proof(n))
        return folder

    def govern(self, name, *arguments):
        self.site.chain.send(self.site.contracts.registry.functions[name](*arguments), self.site.governance)

    def rotate(self):
        self.key = self.site.keys[1]
        self.govern("nameKey", pack_id(SITE), self.key.address)
        self.site.chain.send(self.site.contracts.registry.functions.acceptKey(pack_id(SITE)), self.key)

    def folder(self, bundle):
        return bundle_folder(self.bundles, bundle)

    def verifier(self, **source):
        return Verifier(self.site.deployment, self.site.rpc, **source)
