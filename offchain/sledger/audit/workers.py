"""Audits one bundle by itself. It needs no node and no index, so any process can do it."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Thread
from typing import NamedTuple, TypeVar

from sledger.audit.flags import GpuModels, raise_flags
from sledger.audit.report import Outcome
from sledger.audit.results import Audited, Entry, Finding, Level, Standing, pack_lines, place
from sledger.audit.verdict_checks import failure_words, posted_check
from sledger.audit.words import bundle_arithmetic
from sledger.bundles.layout import (
    BATCH_FILE,
    MAX_FILE_BYTES,
    Bundle,
    Hour,
    ProofFile,
    SupplementProofFile,
    entry_name,
    folder_cid,
    proof_file,
    record_file,
    samples_file,
)
from sledger.bundles.sources import Folder, Location, Source, bundle_limits, on_disk
from sledger.errors import InputError, SledgerError
from sledger.protocol.billing import Evidence, LateEvidence, Tally, bill, require_meter_signature
from sledger.protocol.codec import decode_file
from sledger.protocol.fields import format_cid
from sledger.protocol.listings import Machine, PostedHour, summarise
from sledger.protocol.records import (
    LeaseLine,
    Record,
    SignedRecord,
    SignedSupplement,
    lines_match,
    record_hash,
    signed_values,
)
from sledger.protocol.samples import Head, InvalidSampleError, Sample, SampleChain
from sledger.protocol.signing import Domain
from sledger.protocol.tree import root_of
from sledger.protocol.units import count, hour_name, money
from sledger.protocol.verdicts import Verdict, check_proof, check_rules, check_signer, machine_hour
from sledger.system.processes import collect_rarely

T = TypeVar("T")

# More than an entry's three files can need, even if every GPU changes holder every minute.
_ENTRY_BYTES, _GPU_BYTES = 64 * 1024, 32 * 1024


@dataclass(frozen=True)
class Setting:
    """Without `models`, the audit is a quick one, which reads only the records."""

    domain: Domain
    machines: Mapping[str, Machine]
    source: Source
    models: GpuModels | None


class _FromSamples(NamedTuple):
    """The fields of `Entry` that a quick audit leaves empty."""

    packed_lines: bytes | None = None
    ended: bool | None = None
    edge_head: bytes | None = None
    edge_minute: int | None = None


class _FaultError(Exception):
    """Its arguments are the cause and the detail."""


def audit_bundle(setting: Setting, bundle: Bundle, posted: PostedHour) -> Audited:
    records = posted.summary.record_count
    gpus = max((each.gpus for each in setting.machines.values()), default=0)
    limits = bundle_limits(records)._replace(
        total_bytes=MAX_FILE_BYTES + records * (_ENTRY_BYTES + gpus * _GPU_BYTES)
    )
    audit = _Audit(setting, bundle, posted)
    try:
        with on_disk(setting.source, Location(bundle, posted.summary.cid), limits) as folder:
            audit.run(folder)
        failed = any(finding.level == Level.FAILED for finding in audit.findings)
        outcome = Outcome.INVALID if failed else Outcome.VALID
        entries, findings = audit.entries, audit.findings
    except SledgerError as error:
        detail = (
            f"its bundle {format_cid(posted.summary.cid)} could not be fetched: {ascii(str(error))[1:-1]}"
        )
        outcome = Outcome.UNKNOWN
        entries, findings = [], [Finding.of_bundle(bundle, Level.UNKNOWN, "missing", detail)]

    if posted.voided or posted.late:
        cause, detail = "void" if posted.voided else "late", posted_check(bundle, posted).detail
        # Nothing in a void bundle is billed, so nothing in it can fail the site.
        findings = [
            Finding.of_bundle(bundle, Level.WARNING, cause, detail),
            *([] if posted.voided else findings),
        ]
    return Audited(bundle, posted, outcome, entries, findings)


class _Audit:
    def __init__(self, setting: Setting, bundle: Bundle, posted: PostedHour) -> None:
        self._setting, self._bundle, self._posted = setting, bundle, posted
        self._batch, self._folder = place(bundle)[0], ""
        self.entries: list[Entry] = []
        self.findings: list[Finding] = []

    def run(self, folder: Path) -> None:
        if not any(folder.iterdir()):
            raise InputError("it is an empty folder")
        self._folder, summary = str(folder), self._posted.summary
        is_local = isinstance(self._setting.source, Folder)
        if (self._setting.models or not is_local) and (cid := folder_cid(folder)) != summary.cid:
            # Wrong bytes for a CID are the source's fault, and say nothing of the custodian.
            if not is_local:
                raise InputError(f"the source swapped or cut it, and gave {format_cid(cid)}. Try another")
            held = format_cid(summary.cid)
            self._fail("swapped", f"these files are {format_cid(cid)}, and the Ledger holds {held}")

        bundle = self._bundle
        records = list(self._of_hour(bundle) if isinstance(bundle, Hour) else self._of_batch(folder))
        hashes = [record_hash(record, self._setting.domain) for record in records]
        own = summarise(records, root_of(hashes), summary.cid)
        anchored = (own.root, own.record_count) == (summary.root, summary.record_count)
        if not anchored:
            posted = count(summary.record_count, "record")
            self._fail("root", f"these {len(records):,} do not give the posted root of {posted}")
        elif own != summary:
            said = (
                f"posted: {bundle_arithmetic(bundle, summary)} The records: {bundle_arithmetic(bundle, own)}"
            )
            self._fail("totals", said)
        self._check_cover()

        for record, digest in zip(records, hashes, strict=True):
            try:
                self.entries.append(self._check(record, digest, anchored))
            except _FaultError as fault:
                self._note(record.machine_id, record.hour_start, Level.FAILED, *fault.args)

    def _of_hour(self, hour: Hour) -> Iterator[SignedRecord]:
        for name in sorted(name for name, machine in self._setting.machines.items() if machine.serves(*hour)):
            try:
                record = self._load(SignedRecord, record_file(name), "machines")
                if machine_hour(record) != (name, *hour):
                    other = f"{record.machine_id} at {record.site} in {hour_name(record.hour_start)}"
                    raise _FaultError("machines", f"it has no record: its file holds that of {other}")
                yield record
            except _FaultError as fault:
                self._note(name, hour.start, Level.FAILED, *fault.args)

    def _of_batch(self, folder: Path) -> list[SignedSupplement]:
        found = []
        for name in sorted(path.name for path in folder.glob("*.json") if path.name != BATCH_FILE):
            try:
                each = self._load(SignedSupplement, name, "files")
                if record_file(entry_name(each)) != name or (each.site, each.batch) != self._bundle:
                    raise _FaultError(
                        "files", f"{name!a} holds the supplement of another machine, hour or batch"
                    )
                found.append(each)
            except _FaultError as fault:
                self._fail(*fault.args)
        return sorted(found, key=machine_hour)

    def _check_cover(self) -> None:
        name = self._bundle.cover_file
        expected = self._bundle.cover(self._setting.domain, self._posted.summary)
        try:
            if self._load(type(expected), name, "cover") != expected:
                self._fail("cover", f"{name} differs from the Ledger")
        except _FaultError as fault:
            self._fail(*fault.args)

    def _check(self, record: SignedRecord, digest: bytes, anchored: bool) -> Entry:
        machine = self._setting.machines.get(record.machine_id)
        posted, models = self._posted, self._setting.models

        def require(cause: str, verdict: Verdict) -> None:
            if verdict:
                raise _FaultError(cause, f"{verdict.name}: {failure_words(verdict, record, machine, posted)}")

        require("rules", check_rules(record, machine))
        if self._batch and not record.samples:
            raise _FaultError("rules", "NothingAdded: a supplement needs a sample")
        require("signature", check_signer(digest, record.signature, posted))
        from_samples = _FromSamples()
        if models or not anchored:
            shape = SupplementProofFile if self._batch else ProofFile
            proof = self._load(shape, proof_file(entry_name(record)), "proof")
            require("proof", check_proof(digest, proof.index, proof.proof, posted))
            if record.custodian != posted.key:
                raise _FaultError("signature", f"the file names {record.custodian}, who did not sign it")
            if models and machine:
                from_samples = self._recompute(record, machine, proof.leases, models)
        _, machine_id, site, hour_start, *figures = signed_values(record)
        return Entry._make(
            (machine_id, hour_start, self._batch, site, *figures, digest, Standing.GOOD.value, *from_samples)
        )

    def _recompute(
        self, record: SignedRecord, machine: Machine, leases: Sequence[LeaseLine], models: GpuModels
    ) -> _FromSamples:
        shape = LateEvidence if self._batch else Evidence
        evidence = self._load(shape, samples_file(entry_name(record)), "samples")
        if (evidence.machine_id, evidence.hour_start) != (record.machine_id, record.hour_start):
            raise _FaultError("samples", "its samples are those of another machine or hour")
        try:
            head = require_meter_signature(evidence, self._setting.domain, machine)
        except InvalidSampleError as error:
            raise _FaultError("samples", f"a sample is altered or invented: {error}") from None

        tally = Tally().plus(evidence.samples)
        lines = tally.lines(evidence.contracts)
        due = bill(record.machine_id, record.site, record.hour_start, tally, lines, record.prev_hash)
        if signed_values(due) != signed_values(record):
            inflated = any(mine > its for mine, its in zip(_amounts(record), _amounts(due), strict=True))
            detail = f"it claims {_claim(record)}, and its samples and contracts give {_claim(due)}"
            raise _FaultError("inflated" if inflated else "misstated", detail)
        if lines != leases or not lines_match(lines, record):
            raise _FaultError("leases", "its lease lines are not those that its samples and contracts give")

        if not evidence.ended:
            sent = f"{count(record.samples, 'sample')} and not the hour's end" if head else "nothing here"
            detail = f"the meter signed {sent}: minutes are withheld, were lost, or are still to come"
            self._note(record.machine_id, record.hour_start, Level.WARNING, "unfinished", detail)
        for cause, detail in raise_flags(evidence, machine, models):
            self._note(record.machine_id, record.hour_start, Level.FLAG, cause, detail)
        if isinstance(evidence, LateEvidence):
            edge = Head(evidence.after_head, evidence.after_count, evidence.samples[0].minute)
        else:
            chain = SampleChain(self._setting.domain, machine.machine_id, record.hour_start, machine.gpus)
            edge = head or chain.start()
        return _FromSamples(pack_lines(lines), evidence.ended, edge.hash + bytes([edge.length]), edge.minute)

    def _load(self, shape: type[T], name: str, cause: str) -> T:
        try:
            with open(f"{self._folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (a Path is slow)
                data = file.readall()
            return decode_file(shape, data, ascii(name)[1:-1], _count_keys)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise _FaultError(cause, f"the bundle lacks {name!a}") from None
        except InputError as error:
            raise _FaultError(cause, str(error).partition("\n")[0]) from None
        except OSError as error:
            raise InputError(f"{name!a}: {error.strerror}") from None

    def _fail(self, cause: str, detail: str) -> None:
        self.findings.append(Finding.of_bundle(self._bundle, Level.FAILED, cause, detail))

    def _note(self, machine_id: str, hour_start: int, level: Level, cause: str, detail: str) -> None:
        self.findings.append(Finding(self._batch, hour_start, machine_id, level, cause, detail))


def _count_keys(value: object) -> int | None:
    """Spares `decode_file` a second parse of the two kinds of file that take most of an audit's time."""
    if isinstance(value, SignedRecord):
        return len(vars(value))
    if isinstance(value, Evidence):
        in_samples = sum([len(Sample.__slots__) + len(sample.holders) for sample in value.samples])
        return len(vars(value)) + 3 * len(value.contracts) + in_samples
    return None


def _amounts(record: Record) -> tuple[int, ...]:
    return record.samples, record.gpu_seconds, record.energy_wh, record.gross_usdc


def _claim(record: Record) -> str:
    usage = f"{record.gpu_seconds:,} GPU-seconds for {money(record.gross_usdc)} and {record.energy_wh:,} Wh"
    return f"{usage} in {count(record.samples, 'sample')}"


# Begins a bundle's audit, and gives a function that waits for it.
Begin = Callable[[Bundle, PostedHour], Callable[[], Audited]]

_setting: Setting


@contextmanager
def workers(setting: Setting, jobs: int) -> Iterator[Begin]:
    if jobs == 1:
        yield lambda bundle, posted: partial(audit_bundle, setting, bundle, posted)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start, (setting,))
    try:
        yield lambda bundle, posted: pool.submit(_audit, bundle, posted).result
    except BrokenProcessPool:
        raise SledgerError("A worker was killed, perhaps for memory. Try fewer --jobs.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(setting: Setting) -> None:
    global _setting
    _setting = setting
    collect_rarely()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _audit(bundle: Bundle, posted: PostedHour) -> Audited:
    return audit_bundle(_setting, bundle, posted)
