"""Finds a record, an hour, a supplement or a batch, on disk or on IPFS, and has it checked."""

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

from web3 import Web3

from sledger.audit import batch_checks, hour_checks, record_checks, supplement_checks
from sledger.audit.reading import Context, Reader, find_post, load, open_bundle, require_source
from sledger.audit.report import Check, Report, Status
from sledger.audit.supplement_search import with_supplement
from sledger.audit.verdict_checks import bundle_of, posted_check
from sledger.audit.words import noun
from sledger.bundles.copies import Limits, copy_folder
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import (
    BATCH_FILE,
    HOUR_FILE,
    Batch,
    BatchFile,
    Bundle,
    Hour,
    HourFile,
    entry_name,
    proof_file,
    record_file,
)
from sledger.bundles.sources import Folder, Gateway, Location, Source, bundle_limits
from sledger.chain.contracts import Contracts
from sledger.errors import InputError, UnreachableError
from sledger.protocol.codec import decode, decode_file
from sledger.protocol.fields import format_cid, is_cid, parse_cid, parse_id
from sledger.protocol.records import SignedRecord, SignedSupplement
from sledger.protocol.units import HOUR, hour_name
from sledger.protocol.verdicts import machine_hour
from sledger.system.files import read_json, read_text
from sledger.system.http import parse_url
from sledger.system.typed import parse_hour

T = TypeVar("T")
V = TypeVar("V")

_Path = str | os.PathLike[str]

_HOUR_NAME = "[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}"


class Verifier:
    """Checks records against one deployment. Every method raises SledgerError if it cannot start.

    `rpc` is a node's URL or your own Web3. `bundles` is a folder of SITE/HOUR folders or a gateway's URL,
    and `kubo` a Kubo node's API. Either says where to fetch from, and neither is trusted.
    """

    def __init__(
        self, deployment: _Path, rpc: str | Web3, *, bundles: _Path | None = None, kubo: str | None = None
    ) -> None:
        self._source = open_source(bundles, kubo)
        self._contracts = Contracts.open(Path(deployment), rpc)

    def record(self, path: _Path) -> Report:
        """A record's or a supplement's file. Its proof lies beside it as in a bundle, or is fetched."""
        file = Path(path)
        if file.name in (HOUR_FILE, BATCH_FILE) or file.parent.name in ("proofs", "samples"):
            raise InputError(
                f"{file}: it is not a record. Give the bundle's folder, or a machine's file in it."
            )
        record, folder = parse_entry(read_text(file), file), file.parent
        local = self._source is None or (folder / proof_file(entry_name(record))).is_file()
        bundle = bundle_of(record)
        context = open_bundle(self._contracts, self._source, bundle, folder if local else None, beside=folder)
        context = replace(context, whole=not local)
        return _in_its_place(check_entry(record, context), bundle, folder, file.stem)

    def folder(self, path: _Path) -> Report:
        """An hour's or a batch's folder."""
        folder = Path(path)
        if (folder / HOUR_FILE).is_file():
            bundle = _covered(read_json(HourFile, folder / HOUR_FILE))
        elif (folder / BATCH_FILE).is_file():
            bundle = _covered(read_json(BatchFile, folder / BATCH_FILE))
        else:
            raise InputError(
                f"{folder}: it has no {HOUR_FILE} or {BATCH_FILE}. Give the folder of one hour or batch, "
                "like bundles/SITE/HOUR or bundles/SITE/supplements-000001."
            )
        report = self._whole(bundle, lambda _, *copy: copy_folder(folder, *copy), folder)
        return _in_its_place(report, bundle, folder, None)

    def machine_hour(self, machine_id: str, hour: datetime | str | int) -> Report:
        """One machine's record, fetched. `hour` is its start, and UTC if it has no zone.

        If the record is unfinished, its supplement is looked for, and reported apart in `supplements`.
        """
        source = require_source(self._source)
        machine = self._contracts.registry.machine(_typed(parse_id, machine_id))
        asked = self._posted_hour(machine.site, hour)
        context = open_bundle(self._contracts, source, asked)
        if not machine.serves(*asked):
            raise InputError(f"{machine_id} was not in service in {asked.name}, so it has no record.")

        record = load(SignedRecord, context.read, record_file(machine_id))
        if machine_hour(record) != (machine_id, *asked):
            other = Check("source", Status.FAILED, "it gave the record of another machine or hour")
            return replace(_stopped(asked, other), machine_id=machine_id)
        return with_supplement(
            record_checks.check(record, machine, context), record, machine, context, source
        )

    def site_hour(self, site: str, hour: datetime | str | int) -> Report:
        """A whole hour, fetched by the CID that the Ledger holds."""
        source = require_source(self._source)
        return self._whole(self._posted_hour(_typed(parse_id, site), hour), source.download, beside=None)

    def site_batch(self, site: str, batch: int) -> Report:
        """A whole batch of supplements, fetched by the CID that the Ledger holds."""
        source = require_source(self._source)
        following = self._contracts.ledger.next_batch(_typed(parse_id, site))
        if not 1 <= batch < following:
            posted = f"batches 1 to {following - 1}" if following > 1 else "no batch yet"
            raise InputError(f"Batch {batch} is not posted. {site} has posted {posted}.")
        return self._whole(Batch(site, batch), source.download, beside=None)

    def cid(self, cid: str) -> Report:
        """A whole hour or batch, fetched by its CID."""
        source = require_source(self._source)
        if not is_cid(cid):
            raise InputError(f"{cid!r} is not a bundle's CID, which is 59 characters starting with bafybei.")
        if isinstance(source, Folder):
            raise InputError("A folder cannot be searched by CID. Give a gateway's or a Kubo node's URL.")
        asked = Location(Hour("", 0), parse_cid(cid))
        bundle = _covered(_fetch_cover(partial(source.read, asked)))
        posted = find_post(self._contracts, bundle)
        if posted and posted.summary.cid != asked.cid:
            held = f"the Ledger holds {format_cid(posted.summary.cid)} for this {noun(bundle)}"
            return _stopped(bundle, Check("cid", Status.FAILED, held))
        return self._whole(bundle, source.download, beside=None)

    def _posted_hour(self, site: str, hour: datetime | str | int) -> Hour:
        """Asking for an hour that is not posted proves nothing false, so it is an error and not a verdict."""
        hour_start = _typed(parse_hour, hour)
        first = self._contracts.registry.site(site).first_hour
        following = self._contracts.ledger.next_hour(site)
        if not first <= hour_start < following:
            posted = (
                f"{hour_name(first)} to {hour_name(following - HOUR)}" if first < following else "no hour yet"
            )
            raise InputError(f"{hour_name(hour_start)} is not posted. {site} has posted {posted}, in UTC.")
        return Hour(site, hour_start)

    def _whole(
        self, bundle: Bundle, download: Callable[[Location, Path, Limits], None], beside: Path | None
    ) -> Report:
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch)
            context = open_bundle(self._contracts, self._source, bundle, copy, beside)
            if context.posted is None:
                return _stopped(bundle, posted_check(bundle, None))
            summary = context.posted.summary
            download(Location(bundle, summary.cid), copy, bundle_limits(summary.record_count))
            if isinstance(bundle, Hour):
                return hour_checks.check(copy, bundle, summary, context)
            return batch_checks.check(copy, bundle, summary, context)


def parse_entry(text: str, file: Path) -> SignedRecord:
    """A record's file or a supplement's."""
    late = "batch" in decode(dict[str, object], text, str(file)) or re.search(f"@{_HOUR_NAME}$", file.stem)
    return decode_file(SignedSupplement if late else SignedRecord, text, str(file))


def check_entry(record: SignedRecord, context: Context) -> Report:
    machine = context.contracts.registry.find_machine(record.machine_id)
    if isinstance(record, SignedSupplement):
        return supplement_checks.check(record, machine, context)
    return record_checks.check(record, machine, context)


def _fetch_cover(read: Reader) -> HourFile | BatchFile:
    try:
        return load(HourFile, read, HOUR_FILE)
    except UnreachableError:
        try:
            return load(BatchFile, read, BATCH_FILE)
        except UnreachableError as error:
            raise UnreachableError(f"That CID gave neither {HOUR_FILE} nor {BATCH_FILE}. {error}") from None


def _covered(cover: HourFile | BatchFile) -> Bundle:
    return (
        Hour(cover.site, cover.hour_start) if isinstance(cover, HourFile) else Batch(cover.site, cover.batch)
    )


def _stopped(bundle: Bundle, failure: Check) -> Report:
    if isinstance(bundle, Hour):
        return Report(site=bundle.site, hour_start=bundle.start, checks=(failure,), arithmetic="")
    return Report(site=bundle.site, batch=bundle.number, checks=(failure,), arithmetic="")


def _in_its_place(report: Report, bundle: Bundle, folder: Path, file_stem: str | None) -> Report:
    """A valid file or folder, copied over another, must not pass for that one."""
    named = folder.resolve().name
    if not report.valid or not re.fullmatch(f"{_HOUR_NAME}|supplements-[0-9]+", named):
        return report
    displaces = file_stem not in (None, report.entry) and (folder / proof_file(str(file_stem))).exists()
    if named == bundle.name and not displaces:
        return report
    misplaced = Check(
        "path", Status.FAILED, "it is genuine, but of another machine, hour or batch than its path says"
    )
    return replace(report, checks=(*report.checks, misplaced))


def open_source(bundles: _Path | None, kubo: str | None) -> Source | None:
    if bundles and kubo:
        raise InputError("Give --bundles or --kubo, not both.")
    if kubo:
        return Kubo(_typed(parse_url, kubo))
    if bundles and "://" in str(bundles):
        return Gateway(_typed(parse_url, str(bundles)))
    if bundles and not Path(bundles).is_dir():
        raise InputError(f"{bundles}: there is no such folder. Give the one that holds SITE/HOUR, or a URL.")
    return Folder(Path(bundles)) if bundles else None


def _typed(parse: Callable[[V], T], value: V) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"An argument is wrong: {error}.") from None
