"""Finds a record, an hour, a batch or one of its entries, on disk or on IPFS, has it checked, and reports."""

import re
import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from pathlib import Path

from sledger.audit import words
from sledger.audit.bundle_checks import Whole, fetched, limits_of
from sledger.audit.cases import Case, Fault, Known, blame
from sledger.audit.checks import check_posted, checklist, run_checks
from sledger.audit.files import Reader, folder_reader, load
from sledger.audit.own_files import check_fetched
from sledger.audit.reading import PathLike, argument, files_in, open_bundle, open_source, require_source
from sledger.audit.report import Check, Outcome, Report, Status
from sledger.bundles.copies import copy_folder
from sledger.bundles.layout import (
    BATCH_FILE,
    HOUR_FILE,
    Batch,
    BatchFile,
    Bundle,
    Hour,
    HourFile,
    batched_shape,
    bundle_of,
    entry_name,
    folder_cid,
    proof_file,
    record_file,
)
from sledger.bundles.sources import Folder, Location, Source
from sledger.chain.contracts import Chain, Contracts
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.codec import as_published, decode, decode_file
from sledger.protocol.fields import format_cid, is_cid, parse_cid, parse_id
from sledger.protocol.listings import PostedHour
from sledger.protocol.records import SignedCorrection, SignedRecord, SignedSupplement
from sledger.protocol.units import SAMPLES_PER_HOUR, hour_name
from sledger.protocol.verdicts import Claim, Verdict
from sledger.system.files import read_json, read_text, reporting
from sledger.system.typed import parse_hour

_HOUR_NAME = "[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}"
# Each comparison is a call to the RPC endpoint, so a large bundle has evenly spaced records compared.
_MOST_COMPARED = 100
# Each costs a call and two reads. Batches posted hourly reach past a meter's seven days.
_MOST_BATCHES = 200


class Verifier:
    """Checks records against one deployment. Every method raises SledgerError if it cannot start.

    `rpc` is an RPC endpoint's URL, several, or your own Web3. `bundles` is a folder of SITE/HOUR folders or a
    gateway's URL, and `kubo` Kubo's API. Either says where to fetch from, and neither is trusted.
    """

    def __init__(
        self, deployment: PathLike, rpc: Chain, *, bundles: PathLike | None = None, kubo: str | None = None
    ) -> None:
        self._source = open_source(bundles, kubo)
        self._contracts = Contracts.open(Path(deployment), rpc)

    def target(self, target: PathLike) -> Report:
        """A file, a folder or a CID, whichever this names."""
        if Path(target).is_dir():
            return self.folder(target)
        cid = str(target).removeprefix("ipfs://").removeprefix("/ipfs/").rstrip("/")
        return self.cid(cid) if is_cid(cid) else self.record(target)

    def record(self, path: PathLike) -> Report:
        """A record's, a supplement's or a correction's file. Its proof lies beside it, or is fetched.

        A record's corrections are looked for, and reported apart in `corrections`.
        """
        file = Path(path)
        if file.name in (HOUR_FILE, BATCH_FILE) or file.parent.name in ("proofs", "samples"):
            raise InputError(
                f"{file}: it is not a record. Give the bundle's folder, or a machine's file in it."
            )
        record, folder = parse_entry(read_text(file), file), file.parent
        name, bundle = entry_name(record), bundle_of(record)
        context = open_bundle(self._contracts, self._source, bundle, record.machine_id, beside=folder)
        if self._source and not (folder / proof_file(name)).is_file():
            found = check_fetched(self._source, context, name, record)
        else:
            found = run_checks(
                Case(record, name, replace(context, read=files_in(folder), known=Known.BESIDE))
            )
        assert isinstance(found, Case)
        report = _in_its_place(report_of(found, self._contracts), bundle, folder, file.stem)
        source = self._source or Folder(folder.resolve().parent.parent)
        return self._with_later(report, found, source, wants_supplement=False)

    def folder(self, path: PathLike) -> Report:
        """An hour's or a batch's folder."""
        folder = Path(path)
        cover = folder / (HOUR_FILE if (folder / HOUR_FILE).is_file() else BATCH_FILE)
        if not cover.is_file():
            raise InputError(
                f"{folder}: it has no {HOUR_FILE} or {BATCH_FILE}. Give the folder of one hour or batch, "
                "like bundles/SITE/HOUR or bundles/SITE/supplements-000001."
            )
        with as_published(cover):
            bundle = _covered(
                read_json(HourFile, cover) if cover.name == HOUR_FILE else read_json(BatchFile, cover)
            )
        context = open_bundle(self._contracts, self._source, bundle, beside=folder)
        if context.posted is None:
            return _bundle_report(bundle, _posted(bundle, None))
        with tempfile.TemporaryDirectory() as scratch, reporting(folder, "read"):
            copy_folder(folder, copy := Path(scratch), limits_of(context))
            context = replace(context, read=folder_reader(copy), known=Known.BUNDLE)
            report = self._report(Whole(context, copy, folder_cid(copy)))
        return _in_its_place(report, bundle, folder, None)

    def machine_hour(self, machine_id: str, hour: datetime | str | int) -> Report:
        """One machine's record, fetched. `hour` is its start, and UTC if it has no zone.

        The batches are searched for it too. What they hold is in `supplements` and `corrections`.
        """
        source = require_source(self._source)
        machine = self._contracts.registry.machine(argument(parse_id, machine_id))
        asked = self._posted_hour(machine.site, hour)
        if not machine.serves(*asked):
            raise InputError(f"{machine_id} was not in service in {asked.name}, so it has no record.")
        found = check_fetched(source, open_bundle(self._contracts, source, asked, machine_id), machine_id)
        if isinstance(found, Check):
            return replace(_bundle_report(asked, found), machine_id=machine_id)
        report = report_of(found, self._contracts)
        unfinished = found.evidence and not found.evidence.ended and found.record.samples < SAMPLES_PER_HOUR
        return self._with_later(report, found, source, wants_supplement=bool(report.valid and unfinished))

    def site_hour(self, site: str, hour: datetime | str | int) -> Report:
        """A whole hour, fetched by the CID that the Ledger holds."""
        require_source(self._source)
        return self._fetch(self._posted_hour(argument(parse_id, site), hour))

    def site_batch(self, site: str, batch: int) -> Report:
        """A whole batch of supplements or corrections, fetched by the CID that the Ledger holds."""
        require_source(self._source)
        following = self._contracts.ledger.next_batch(argument(parse_id, site))
        if not 1 <= batch < following:
            posted = f"batches 1 to {following - 1}" if following > 1 else "no batch yet"
            raise InputError(f"Batch {batch} is not posted. {site} has posted {posted}.")
        return self._fetch(Batch(site, batch))

    def cid(self, cid: str) -> Report:
        """A whole hour or batch, fetched by its CID."""
        source = require_source(self._source)
        if not is_cid(cid):
            raise InputError(f"{cid!r} is not a bundle's CID, which is 59 characters starting with bafybei.")
        if isinstance(source, Folder):
            raise InputError("A folder cannot be searched by CID. Give a gateway's URL or Kubo's.")
        asked = Location(Hour("", 0), parse_cid(cid))
        return self._fetch(_covered(_fetch_cover(partial(source.read, asked))), asked.cid)

    def _posted_hour(self, site: str, hour: datetime | str | int) -> Hour:
        hour_start = argument(parse_hour, hour)
        first = self._contracts.registry.site(site).first_hour
        following = self._contracts.ledger.next_hour(site)
        if not first <= hour_start < following:
            raise InputError(f"{hour_name(hour_start)} is not posted. {words.posted(site, first, following)}")
        return Hour(site, hour_start)

    def _fetch(self, bundle: Bundle, asked: bytes | None = None) -> Report:
        source, context = require_source(self._source), open_bundle(self._contracts, self._source, bundle)
        if context.posted is None:
            return _bundle_report(bundle, _posted(bundle, None))
        held = context.posted.summary.cid
        with fetched(source, context, limits_of(context), asked or held) as (context, folder, cid):
            if asked in (None, held):
                return self._report(Whole(context, folder, cid))
        detail = f"the Ledger holds {format_cid(held)} for this {words.noun(bundle)}"
        doubt = "" if context.known else ", but the source gave other files than were asked for"
        return _bundle_report(bundle, Check("cid", blame(Known.BUNDLE, context.known), detail + doubt))

    def _report(self, whole: Whole) -> Report:
        context, bundle = whole.context, whole.context.bundle
        stride, unasked = (
            len(whole.cases) // _MOST_COMPARED + 1,
            replace(context, leave_out=frozenset({"contract"})),
        )
        # Copies, so that each record's samples are let go.
        reports = tuple(
            report_of(
                run_checks(
                    Case(
                        case.record, case.name, unasked if n % stride else context, case.digest, case.in_tree
                    )
                ),
                self._contracts,
            )
            for n, case in enumerate(whole.cases)
        )
        entry = whole.noun
        compared = f"the Ledger gives the same verdict on {len(reports[::stride]):,} of them"
        return replace(
            _bundle_report(
                bundle,
                _posted(bundle, context.posted),
                *whole.checklist(),
                _all_of(f"{entry}s", reports),
                *([] if entry == "correction" else [Check("contract", Status.PASSED, compared)]),
            ),
            arithmetic=words.totals(whole.own, entry),
            records=tuple(each for each in reports if each.kind == "record"),
            supplements=tuple(each for each in reports if each.kind == "supplement"),
            corrections=tuple(each for each in reports if each.kind == "correction"),
        )

    def _with_later(self, report: Report, case: Case, source: Source, *, wants_supplement: bool) -> Report:
        """What is found in the batches never changes the record's own outcome."""
        if report.kind != "record" or not (report.valid or report.verdict is Verdict.HourVoid):
            return report
        found, doubt = list[Report](), ""
        try:
            for each in self._search_batches(case, source):
                found.append(each)
        except SledgerError as error:
            doubt = f"the search stopped: {error}"
        supplements = tuple(each for each in found if each.kind == "supplement" and wants_supplement)[:1]
        corrections = tuple(each for each in found if each.kind == "correction")
        checks = list(report.checks)
        for each in supplements:
            status = Status.PASSED if each.valid else Status.WARNING
            checks.append(
                Check(
                    "supplement",
                    status,
                    f"batch {each.batch} has one, which is checked separately: {each.outcome}",
                )
            )
        if wants_supplement and not supplements:
            why = doubt or "no batch that was posted since the hour has one"
            checks.append(Check("supplement", Status.WARNING, f"one may exist or be still to come; {why}"))
        for each in corrections[-1:]:
            detail = (
                f"batch {each.batch} replaces this record with one that is checked separately: {each.outcome}"
            )
            checks.append(Check("correction", Status.WARNING, detail))
        if doubt and not wants_supplement:
            checks.append(Check("correction", Status.WARNING, f"one may exist; {doubt}"))
        return replace(report, checks=tuple(checks), supplements=supplements, corrections=corrections)

    def _search_batches(self, case: Case, source: Source) -> Iterator[Report]:
        """The chain does not say which hours a batch holds, so each since the hour is tried in order."""
        contracts, site, hour = self._contracts, case.record.site, case.context.posted
        name = f"{case.name}@{case.context.bundle.name}"
        post_of = cache(partial(contracts.ledger.batch, site))

        def since_the_hour(number: int) -> bool:
            return bool(hour and (posted := post_of(number)) and posted.posted_at >= hour.posted_at)

        numbers = range(1, contracts.ledger.next_batch(site))
        numbers = numbers[bisect_left(numbers, True, key=since_the_hour) :]
        for number in numbers[:_MOST_BATCHES]:
            batch, posted = Batch(site, number), post_of(number)
            if posted is None or posted.voided:
                continue
            # A source fails alike for a file that a batch lacks and for a batch that the source lacks.
            source.read(Location(batch, posted.summary.cid), BATCH_FILE)
            try:
                source.read(Location(batch, posted.summary.cid), record_file(name))
            except SledgerError:
                continue
            found = check_fetched(source, open_bundle(contracts, source, batch, case.name), name)
            if isinstance(found, Check):
                raise UnreachableError(f"{found.detail}, so verify batch {number}")
            yield report_of(found, contracts)
        if later := numbers[_MOST_BATCHES:]:
            raise UnreachableError(f"the batches from {later[0]} on were not searched")


def parse_entry(text: str, file: Path) -> SignedRecord:
    """A record's file, a supplement's or a correction's."""
    with as_published(file):
        late = "batch" in decode(dict[str, object], text, "") or re.search(f"@{_HOUR_NAME}$", file.stem)
        return decode_file(batched_shape(text.encode()) if late else SignedRecord, text, "")


def report_of(case: Case, contracts: Contracts) -> Report:
    record, ledger, gpus = case.record, contracts.ledger, case.machine.gpus if case.machine else None
    checks, (index, proof, original) = tuple(checklist(case)), case.claim()
    verdict: Verdict | None = case.verdict
    stop = case.stop
    # The contract's verdict on a source's damage, or on a missing proof, says nothing of the record.
    if stop and not (stop.verdict and (stop.needs is Known.EVERYTHING or case.status(stop) is Status.FAILED)):
        verdict, checks = None, tuple(check for check in checks if check.name != "contract")
    report = Report(
        site=record.site,
        hour_start=record.hour_start,
        machine_id=record.machine_id,
        checks=checks,
        arithmetic=words.arithmetic(record, gpus),
        verdict=verdict,
    )
    if isinstance(record, SignedCorrection):
        arithmetic = words.part("This correction has", record, gpus)
        return replace(report, batch=record.batch, reason=record.reason, arithmetic=arithmetic, verdict=None)
    if not isinstance(record, SignedSupplement):
        return replace(report, calldata=ledger.verify_calldata(record, index, proof) if case.proof else None)
    claim, proved = Claim(original.record, original.index, original.proof), verdict is Verdict.Valid
    return replace(
        report,
        batch=record.batch,
        arithmetic=words.part("This supplement adds", record, gpus),
        original=words.part("The original has", claim.record, gpus) if proved else None,
        together=words.together(claim.record, record) if proved else None,
        calldata=ledger.supplement_calldata(record, index, proof, claim) if case.proof else None,
    )


def _posted(bundle: Bundle, posted: PostedHour | None) -> Check:
    try:
        said = check_posted(bundle, posted)
    except Fault as fault:
        return Check("posted", blame(fault.needs, Known.NOTHING), fault.detail)
    return Check("posted", Status.PASSED, said()) if callable(said) else Check("posted", *said)


def _all_of(name: str, reports: tuple[Report, ...]) -> Check:
    for outcome, status, said in (
        (Outcome.INVALID, Status.FAILED, "do not verify"),
        (Outcome.UNKNOWN, Status.UNKNOWN, "could not be checked"),
    ):
        if entries := [str(report.entry) for report in reports if report.outcome is outcome]:
            return Check(name, status, f"{len(entries):,} {said}: {words.some(entries)}")
    return Check(name, Status.PASSED, f"all {len(reports):,} verify")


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


def _bundle_report(bundle: Bundle, *checks: Check) -> Report:
    if isinstance(bundle, Hour):
        return Report(site=bundle.site, hour_start=bundle.start, checks=checks, arithmetic="")
    return Report(site=bundle.site, batch=bundle.number, checks=checks, arithmetic="")


def _in_its_place(report: Report, bundle: Bundle, folder: Path, file_stem: str | None) -> Report:
    """A valid file or folder, copied over another, must not pass for that one."""
    named = folder.resolve().name
    if not report.valid or not re.fullmatch(f"{_HOUR_NAME}|supplements-[0-9]+", named):
        return report
    displaces = file_stem not in (None, report.entry) and (folder / proof_file(str(file_stem))).exists()
    if named == bundle.name and not displaces:
        return report
    wrong = Check(
        "path", Status.FAILED, "it is genuine, but of another machine, hour or batch than its path says"
    )
    return replace(report, checks=(*report.checks, wrong))
