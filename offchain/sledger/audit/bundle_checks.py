"""The checks of a whole hour or batch, beside those that `checks` makes of each record in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from sledger.audit import words
from sledger.audit.cases import Case, Context, Fault, Known, blame, require, require_entry
from sledger.audit.files import folder_reader, read_ahead
from sledger.audit.report import Check, Status
from sledger.bundles.copies import Limits
from sledger.bundles.layout import MAX_FILE_BYTES, Hour, bundle_of, entry_name, folder_cid, record_file
from sledger.bundles.sources import Location, Source, bundle_limits, on_disk
from sledger.errors import InputError
from sledger.protocol.fields import format_cid
from sledger.protocol.listings import summarise
from sledger.protocol.records import Batched
from sledger.protocol.tree import root_of
from sledger.protocol.units import MAX_GPUS, count, hour_name
from sledger.system.files import reporting

# More than an entry's three files can need, even if every GPU changes holder every minute, with tallies.
ENTRY_BYTES, _GPU_BYTES = 64 * 1024, 64 * 1024


class Problem(NamedTuple):
    """A fault of the bundle. `machine_id` is empty unless it is about one machine's place in an hour."""

    check: str
    status: Status
    cause: str
    detail: str
    machine_id: str = ""


def limits_of(context: Context, gpus: int = MAX_GPUS) -> Limits:
    assert context.posted
    records = context.posted.summary.record_count
    total = MAX_FILE_BYTES + records * (ENTRY_BYTES + gpus * _GPU_BYTES)
    return bundle_limits(records)._replace(total_bytes=total)


@contextmanager
def fetched(
    source: Source, context: Context, limits: Limits, cid: bytes
) -> Iterator[tuple[Context, Path, bytes]]:
    """The bundle on disk, with the CID that its files have. Only the right one makes them known."""
    with on_disk(source, Location(context.bundle, cid), limits) as folder, reporting(folder, "read"):
        if not any(folder.iterdir()):
            raise InputError(f"The source gave an empty folder for {context.bundle.name}. Try another.")
        for part in (folder, folder / "proofs", folder / "samples"):
            read_ahead(part, limits.files)
        given = folder_cid(folder)
        known = Known.BUNDLE if given == cid else Known.NOTHING
        yield replace(context, read=folder_reader(folder), known=known), folder, given


def misplaced(case: Case) -> Fault | None:
    """A file must hold the record that its name and its bundle promise."""
    record = case.record
    late = isinstance(record, Batched)
    if entry_name(record) == case.name and bundle_of(record) == case.context.bundle:
        return None
    held = f"that of {record.machine_id} at {record.site} in {hour_name(record.hour_start)}"
    if late:
        return Fault(
            Known.BUNDLE, "files", f"{record_file(case.name)!a} is not in its place: it holds {held}"
        )
    # Wherever a source may have put it, another hour's record has no place in this hour's tree.
    foreign = bundle_of(record) != case.context.bundle and case.is_in_tree()
    detail = f"{case.name!a} has no record: its file holds {held}"
    return Fault(Known.FIELDS if foreign else Known.BUNDLE, "machines", detail)


class Whole:
    """Reads a bundle's records, and makes the checks that need them all. `cid` is that of its files.

    1. `machines`, `files`: each listed machine has its record, or each supplement is in its own file.
    2. `cid`: the files have the posted CID.
    3. `root`: the records, in their proper order, give the posted root.
    4. `totals`: they add up to the posted totals.
    5. `hour file`, `batch file`: the bundle's own summary agrees with the Ledger.
    """

    def __init__(self, context: Context, folder: Path, cid: bytes | None) -> None:
        assert context.posted
        self.context, self._posted, self._cid = context, context.posted.summary, cid
        self._is_hour = isinstance(context.bundle, Hour)
        self._listing, self._cover = ("machines", "hour file") if self._is_hour else ("files", "batch file")
        self._faults: list[tuple[str, Fault, str]] = []
        # A fault of the bundle is said to need only signed fields if its records are in the posted tree.
        self._known = max(context.known, Known.FIELDS)

        # Every record that could be read, in the order of the tree, and those that are in their place.
        self.found = self._read(folder)
        self.cases = self._place()
        self.own = summarise([case.record for case in self.cases], self._root, cid or self._posted.cid)
        self._compare()

    @property
    def noun(self) -> str:
        """What it holds. A custodian does not mix supplements and corrections."""
        return (
            self.cases[0].record.TYPE.lower() if self.cases else "record" if self._is_hour else "supplement"
        )

    def problems(self) -> Iterator[Problem]:
        for check, fault, machine_id in self._faults:
            yield Problem(check, blame(fault.needs, self._known), fault.cause, fault.detail, machine_id)

    def checklist(self) -> Iterator[Check]:
        entry, size = self.noun, len(self.cases)
        each = count(size, "machine" if self._is_hour else "machine-hour")
        passed = {
            self._listing: f"there is one {entry} each for {each}",
            "cid": format_cid(self._posted.cid),
            "root": f"the {entry}s give the posted root",
            "totals": f"the {entry}s add up to the posted totals",
            self._cover: f"{self.context.bundle.cover_file} agrees with the Ledger",
        }
        for name, detail in passed.items():
            if problems := [each for each in self.problems() if each.check == name]:
                worst = Status.FAILED if any(p.status is Status.FAILED for p in problems) else Status.UNKNOWN
                yield Check(name, worst, words.some([each.detail for each in problems]))
            else:
                yield Check(name, Status.PASSED, detail)

    def twins(self) -> Iterator[tuple[Case, Case]]:
        """Pairs of one machine's records that are both in an hour's posted tree, at two places."""
        by_machine = sorted(self.found, key=lambda case: case.record.machine_id)
        for one, other in pairwise(by_machine):
            if one.record.machine_id == other.record.machine_id and (
                self.gives_root
                or (one.is_in_tree() and other.is_in_tree() and one.claim()[0] != other.claim()[0])
            ):
                yield one, other

    def _read(self, folder: Path) -> list[Case]:
        bundle = self.context.bundle
        if not isinstance(bundle, Hour):
            return self._load(self._on_disk(folder), required=True)
        listed = sorted(name for name, machine in self.context.machines.items() if machine.serves(*bundle))
        cases = self._load(listed, required=True)
        if not self.gives_root:
            # The tree may hold a record that is filed under a name of its own.
            cases += self._load(sorted({*self._on_disk(folder)} - {*listed}), required=False)
            cases.sort(key=lambda case: case.name)
            self._take_root(cases)
        return cases

    def _on_disk(self, folder: Path) -> list[str]:
        names = (name for name in os.listdir(folder) if name != self.context.bundle.cover_file)  # noqa: PTH208
        stems = (name.removesuffix(".json") for name in names if name.endswith(".json"))
        return sorted(stems, key=lambda stem: stem.split("@"))

    def _load(self, names: list[str], *, required: bool) -> list[Case]:
        cases = []
        for name in names:
            try:
                cases.append(require_entry(self.context, name, self._listing))
            except Fault as fault:
                if required:
                    self._faults.append((self._listing, fault, name if self._is_hour else ""))
        self._take_root(cases)
        return cases

    def _take_root(self, cases: list[Case]) -> None:
        self._root = root_of([case.digest for case in cases])
        self.gives_root = (self._root, len(cases)) == (self._posted.root, self._posted.record_count)

    def _place(self) -> list[Case]:
        placed, strays = [], []
        for case in self.found:
            case.in_tree = self.gives_root
            if fault := misplaced(case):
                strays.append((case, fault))
            else:
                placed.append(case)
        twins = {id(case) for pair in self.twins() for case in pair} if strays and self._is_hour else set()
        for case, fault in strays:
            fault.needs = Known.FIELDS if id(case) in twins else fault.needs
            is_listed = case.name in self.context.machines
            self._faults.append((self._listing, fault, case.name if is_listed else ""))
        return placed

    def _compare(self) -> None:
        def fail(check: str, cause: str, detail: str, needs: Known = Known.BUNDLE) -> None:
            self._faults.append((check, Fault(needs, cause, detail), ""))

        context, bundle, posted, own = self.context, self.context.bundle, self._posted, self.own
        if not self._is_hour and len(self.cases) != posted.record_count:
            # A machine-hour has one file name, so a tree that holds it twice counts more than the files.
            held = count(len(self.cases), "different machine-hour")
            fail("files", "files", f"the Ledger counts {posted.record_count:,}, and the files are of {held}")
        if own.cid != posted.cid:
            detail = f"these files are {format_cid(own.cid)}, and the Ledger holds {format_cid(posted.cid)}"
            doubt = "" if context.known else ": the source swapped or cut it. Try another"
            fail("cid", "swapped", detail + doubt)
        if not self.gives_root:
            detail = f"in their proper order, these {len(self.found):,} do not give the posted root"
            fail("root", "root", f"{detail} of {count(posted.record_count, 'record')}")
        if own[2:] != posted[2:]:
            detail = f"posted: {words.totals(posted, self.noun)} The records: {words.totals(own, self.noun)}"
            is_whole = self.gives_root and len(self.cases) == len(self.found)
            fail("totals", "totals", detail, Known.FIELDS if is_whole else Known.BUNDLE)
        expected = bundle.cover(context.domain, posted)
        try:
            if require(type(expected), context, bundle.cover_file, "cover") != expected:
                fail(self._cover, "cover", f"{bundle.cover_file} differs from the Ledger")
        except Fault as fault:
            fail(self._cover, "cover", fault.detail)
