"""Finds a record or an hour, on disk or on IPFS, and has it checked."""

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

from sledger.audit import hour_checks, record_checks
from sledger.audit.record_checks import HourContext, Reader, load
from sledger.audit.report import Check, Report, Status
from sledger.bundles.cids import format_cid, is_cid, parse_cid
from sledger.bundles.copies import Limits, copy_folder
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import HOUR_FILE, MAX_FILE_BYTES, Hour, HourFile, proof_file, record_file
from sledger.bundles.sources import Folder, Gateway, Location, Source, bundle_limits
from sledger.chain.contracts import Contracts
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.fields import parse_id
from sledger.protocol.records import SignedRecord
from sledger.protocol.units import HOUR, hour_name
from sledger.system.files import read_bytes, read_json
from sledger.system.http import parse_url
from sledger.system.typed import parse_hour

T = TypeVar("T")
V = TypeVar("V")

_Path = str | os.PathLike[str]


class Verifier:
    """Checks records against one deployment. Every method raises SledgerError if it cannot start.

    `rpc` is a node's URL or your own Web3. `bundles` is a folder of SITE/HOUR folders or a gateway's URL,
    and `kubo` a Kubo node's API. Either says where to fetch from, and neither is trusted.
    """

    def __init__(
        self, deployment: _Path, rpc: str | Web3, *, bundles: _Path | None = None, kubo: str | None = None
    ) -> None:
        self._source = _open_source(bundles, kubo)
        self._contracts = Contracts.open(Path(deployment), rpc)

    def record(self, path: _Path) -> Report:
        """A record file. Its proof lies beside it as in a bundle, or is fetched if there is a source."""
        file = Path(path)
        if file.name == HOUR_FILE or file.parent.name in ("proofs", "samples"):
            raise InputError(
                f"{file}: it is not a record. Give the hour's folder, or a machine's file in it."
            )
        record, folder = read_json(SignedRecord, file), file.parent
        local = self._source is None or (folder / proof_file(record.machine_id)).is_file()
        hour = self._context(record.site, record.hour_start, folder if local else None, beside=folder)
        hour = replace(hour, whole=not local)
        report = record_checks.check(record, self._contracts.registry.find_machine(record.machine_id), hour)
        return _in_its_place(report, folder, file.stem)

    def folder(self, path: _Path) -> Report:
        """An hour's folder."""
        folder = Path(path)
        if not (folder / HOUR_FILE).is_file():
            raise InputError(
                f"{folder}: it has no {HOUR_FILE}. Give one hour's folder, like bundles/SITE/HOUR."
            )
        claimed = read_json(HourFile, folder / HOUR_FILE)
        report = self._whole(
            claimed.site, claimed.hour_start, lambda _, *copy: copy_folder(folder, *copy), folder
        )
        return _in_its_place(report, folder, None)

    def machine_hour(self, machine_id: str, hour: datetime | str | int) -> Report:
        """One machine's record, fetched. `hour` is its start, and UTC if it has no zone."""
        self._require_source()
        machine = self._contracts.registry.machine(_typed(parse_id, machine_id))
        hour_start = self._posted_hour(machine.site, hour)
        context = self._context(machine.site, hour_start, None, beside=None)
        if not machine.serves(machine.site, hour_start):
            raise InputError(
                f"{machine_id} was not in service in {hour_name(hour_start)}, so it has no record."
            )

        record = load(SignedRecord, context.read, record_file(machine_id))
        if (record.machine_id, record.site, record.hour_start) != (machine_id, machine.site, hour_start):
            other = Check("source", Status.FAILED, "it gave the record of another machine or hour")
            return Report(
                site=machine.site,
                hour_start=hour_start,
                machine_id=machine_id,
                checks=(other,),
                arithmetic="",
            )
        return record_checks.check(record, machine, context)

    def site_hour(self, site: str, hour: datetime | str | int) -> Report:
        """A whole hour, fetched by the CID that the Ledger holds."""
        source = self._require_source()
        return self._whole(
            site, self._posted_hour(_typed(parse_id, site), hour), source.download, beside=None
        )

    def cid(self, cid: str) -> Report:
        """A whole hour, fetched by its CID."""
        source = self._require_source()
        if not is_cid(cid):
            raise InputError(f"{cid!r} is not a bundle's CID, which is 59 characters starting with bafybei.")
        if isinstance(source, Folder):
            raise InputError("A folder cannot be searched by CID. Give a gateway's or a Kubo node's URL.")
        asked = Location(Hour("", 0), parse_cid(cid))
        claimed = load(HourFile, partial(source.read, asked), HOUR_FILE)
        posted = self._contracts.ledger.hour(claimed.site, claimed.hour_start)
        if posted and posted.summary.cid != asked.cid:
            other = Check(
                "cid", Status.FAILED, f"the Ledger holds {format_cid(posted.summary.cid)} for this hour"
            )
            return Report(site=claimed.site, hour_start=claimed.hour_start, checks=(other,), arithmetic="")
        return self._whole(claimed.site, claimed.hour_start, source.download, beside=None)

    def _posted_hour(self, site: str, hour: datetime | str | int) -> int:
        """Asking for an hour that is not posted proves nothing false, so it is an error and not a verdict."""
        hour_start = _typed(parse_hour, hour)
        first, following = (
            self._contracts.registry.site(site).first_hour,
            self._contracts.ledger.next_hour(site),
        )
        if not first <= hour_start < following:
            posted = (
                f"{hour_name(first)} to {hour_name(following - HOUR)}" if first < following else "no hour yet"
            )
            raise InputError(f"{hour_name(hour_start)} is not posted. {site} has posted {posted}, in UTC.")
        return hour_start

    def _whole(
        self,
        site: str,
        hour_start: int,
        download: Callable[[Location, Path, Limits], None],
        beside: Path | None,
    ) -> Report:
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch)
            hour = self._context(site, hour_start, copy, beside)
            if hour.posted:
                summary = hour.posted.summary
                download(
                    Location(Hour(site, hour_start), summary.cid), copy, bundle_limits(summary.record_count)
                )
            return hour_checks.check(copy, site, hour_start, hour)

    def _context(self, site: str, hour_start: int, folder: Path | None, beside: Path | None) -> HourContext:
        """Read the hour from `folder` or the source, and the one before from the source or `beside`."""
        ledger, earlier = self._contracts.ledger, max(0, hour_start - HOUR)
        posted, before = ledger.hour(site, hour_start), ledger.hour(site, earlier)
        neighbour = beside.resolve().parent / hour_name(earlier) if beside and not self._source else None
        return HourContext(
            self._contracts,
            posted,
            self._reader(folder, Location(Hour(site, hour_start), posted.summary.cid) if posted else None),
            True,
            before,
            _giving_up(
                self._reader(neighbour, Location(Hour(site, earlier), before.summary.cid) if before else None)
            ),
        )

    def _reader(self, folder: Path | None, bundle: Location | None) -> Reader:
        def read(name: str) -> bytes:
            if folder:
                return read_bytes(folder / name, MAX_FILE_BYTES)
            if bundle is None:
                raise InputError("The hour is not posted, so it has no bundle.")
            return self._require_source().read(bundle, name)

        return read

    def _require_source(self) -> Source:
        if self._source is None:
            raise InputError("Say where to fetch from, with --bundles DIR|URL or --kubo URL.")
        return self._source


def _in_its_place(report: Report, folder: Path, file_stem: str | None) -> Report:
    """A valid record, copied over another in a bundle, must not pass for that one."""
    named = folder.resolve().name
    if not report.valid or not re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}", named):
        return report
    displaces = file_stem not in (None, report.machine_id) and (folder / proof_file(str(file_stem))).exists()
    if named == hour_name(report.hour_start) and not displaces:
        return report
    misplaced = Check(
        "path", Status.FAILED, "it is genuine, but of another machine or hour than its path says"
    )
    return replace(report, checks=(*report.checks, misplaced))


def _giving_up(read: Reader) -> Reader:
    """After one failure, fail at once: a gateway takes a minute to find that it lacks a bundle."""
    failures: list[SledgerError] = []

    def patient_once(name: str) -> bytes:
        if failures:
            raise failures[0]
        try:
            return read(name)
        except UnreachableError as error:
            failures.append(error)
            raise

    return patient_once


def _open_source(bundles: _Path | None, kubo: str | None) -> Source | None:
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
