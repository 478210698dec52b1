"""What is fetched and checked afresh for a page: a record's files, an uploaded file, and photos."""

import json
import mimetypes
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from threading import Lock

from sledger.audit.cases import Case, Context
from sledger.audit.flags import billed_gpus
from sledger.audit.reading import open_bundle
from sledger.audit.report import Check, Entry, Outcome, Report
from sledger.audit.verifier import check_fetched, parse_entry, report_of
from sledger.bundles.copies import Limits
from sledger.bundles.layout import (
    Attachment,
    Batch,
    Hour,
    bundle_of,
    entry_name,
    folder_cid,
    proof_file,
    record_file,
    samples_file,
)
from sledger.bundles.sources import Location, Source
from sledger.chain.contracts import Contracts
from sledger.chain.rpc import NodeError
from sledger.errors import SledgerError, UnreachableError
from sledger.explorer.views import Fields, NotFoundError
from sledger.protocol.billing import Evidence
from sledger.protocol.codec import encode
from sledger.protocol.fields import format_cid, parse_cid, to_hex
from sledger.protocol.listings import Machine
from sledger.protocol.records import LeaseLine, charge_down, record_hash
from sledger.protocol.units import dollars, format_time, hour_name
from sledger.protocol.verdicts import Verdict
from sledger.system import log
from sledger.system.files import MIB, as_text

_FILES = {"record": record_file, "proof": proof_file, "samples": samples_file}

_PHOTO_LIMITS = Limits(files=100, file_bytes=64 * MIB, total_bytes=256 * MIB)
_PHOTO_FOLDERS_KEPT = 16
# None of these can run a script.
_SHOWN_TYPES = ("image/jpeg", "image/png", "image/webp", "image/gif")


class Live:
    def __init__(self, contracts: Contracts, source: Source) -> None:
        self._contracts, self._source = contracts, source
        self._photos, self._photos_lock = tempfile.TemporaryDirectory(), Lock()

    def close(self) -> None:
        self._photos.cleanup()

    def file(self, machine: Machine, hour_start: int, batch: int, kind: str) -> bytes:
        context, name = self._open(machine, hour_start, batch)
        return context.read(_FILES[kind](name))

    def record(self, machine: Machine, hour_start: int, batch: int, indexed: Entry | None) -> Fields:
        """`indexed` is what the other pages show of it."""
        named: Fields = {
            "machineId": machine.machine_id,
            "site": machine.site,
            "hourStart": format_time(hour_start),
        }
        named |= {"batch": batch or None, "gpus": machine.gpus}
        unknown: Fields = {"agreement": {"pageAndIpfs": None, "ipfsAndChain": None}}
        try:
            case = check_fetched(self._source, *self._open(machine, hour_start, batch))
        except NotFoundError:
            raise
        except SledgerError as error:
            return named | unknown | {"outcome": Outcome.UNKNOWN, "problem": for_visitors(error)}
        if isinstance(case, Check):
            return named | unknown | {"outcome": Outcome.of([case.status]), "problem": case.detail}

        report = report_of(case, self._contracts)
        agreement = {
            "pageAndIpfs": record_hash(indexed.record(), case.context.domain) == case.digest
            if indexed
            else None,
            "ipfsAndChain": None if report.verdict is None else report.verdict is Verdict.Valid,
        }
        if report.reason and case.verdict is Verdict.Valid:
            # The Ledger gives no verdict on a correction, but holds its root.
            agreement["ipfsAndChain"] = True
        assert case.context.posted
        has_lines = "leases" in case.results and "leases" not in case.faults
        return {
            **named,
            **_verdict(report),
            "agreement": agreement,
            "cid": format_cid(case.context.posted.summary.cid),
            "recordHash": to_hex(case.digest),
            "record": json.loads(encode(case.record)),
            "leases": _leases(case.load_proof().leases) if has_lines else None,
            "minutes": _minutes(case.evidence, machine.gpus) if case.evidence else None,
        }

    def upload(self, data: bytes) -> Fields:
        name = Path("The file")
        record = parse_entry(as_text(data, name), name)
        context = open_bundle(self._contracts, self._source, bundle_of(record), record.machine_id)
        case = check_fetched(self._source, context, entry_name(record), record)
        assert isinstance(case, Case)
        report = report_of(case, self._contracts)
        named = {
            "machineId": record.machine_id,
            "site": record.site,
            "hourStart": format_time(record.hour_start),
        }
        return named | {"batch": report.batch} | _verdict(report)

    def photos(self, site: str, cid: str) -> list[Path]:
        folder = Path(self._photos.name, cid)
        with self._photos_lock:
            if not folder.exists():
                for old in sorted(folder.parent.iterdir(), key=os.path.getmtime)[:-_PHOTO_FOLDERS_KEPT]:
                    shutil.rmtree(old)
                with tempfile.TemporaryDirectory() as scratch:
                    copy = Path(scratch, "copy")
                    copy.mkdir()
                    self._source.download(
                        Location(Attachment(site, cid), parse_cid(cid)), copy, _PHOTO_LIMITS
                    )
                    if folder_cid(copy) != parse_cid(cid):
                        raise UnreachableError(
                            f"The source gave other bytes for {cid}, so they are not shown."
                        )
                    shutil.move(copy, folder)
            return sorted(path for path in folder.iterdir() if path.is_file())

    def _open(self, machine: Machine, hour_start: int, batch: int) -> tuple[Context, str]:
        bundle = Batch(machine.site, batch) if batch else Hour(machine.site, hour_start)
        context = open_bundle(self._contracts, self._source, bundle, machine.machine_id)
        if context.posted is None or not machine.serves(machine.site, hour_start):
            raise NotFoundError(f"{machine.machine_id} has no posted record for {hour_name(hour_start)}.")
        name = f"{machine.machine_id}@{hour_name(hour_start)}" if batch else machine.machine_id
        return context, name


def for_visitors(error: SledgerError) -> str:
    """What an RPC endpoint said, and which one it is, goes only to the log."""
    if not isinstance(error, NodeError):
        return str(error)
    log.warning("unavailable", f"A request failed: {error}")
    return "The explorer cannot read the chain now. This says nothing about the records. Try again later."


def image_type(path: Path) -> str | None:
    kind, _ = mimetypes.guess_type(path.name)
    return kind if kind in _SHOWN_TYPES else None


def _verdict(report: Report) -> Fields:
    return {
        "outcome": report.outcome,
        "reason": report.reason,
        "verdict": None if report.verdict is None else report.verdict.name,
        "checks": [check._asdict() for check in report.checks],
        "arithmetic": [words for words in (report.arithmetic, report.original, report.together) if words],
    }


def _leases(lines: Sequence[LeaseLine]) -> list[Fields]:
    return [
        {
            "tenantRef": to_hex(line.tenant_ref),
            "gpuSeconds": line.gpu_seconds,
            "rateUsd": dollars(line.rate_usdc_per_gpu_hour),
            "owedUsd": dollars(charge_down(line.gpu_seconds, line.rate_usdc_per_gpu_hour)),
        }
        for line in lines
    ]


def _minutes(evidence: Evidence, gpus: int) -> list[Fields]:
    billed = iter(billed_gpus(evidence, gpus))
    fields = ("activity", "watts", "celsius", "health", "eccErrors")
    return [
        {
            "minute": sample.minute,
            "watts": sample.watts,
            "gpus": [{"billed": next(billed), **dict(zip(fields, gpu, strict=True))} for gpu in sample.gpus],
        }
        for sample in evidence.samples
    ]
