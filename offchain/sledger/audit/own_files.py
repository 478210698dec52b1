"""Checks some machines' entries without fetching anyone else's files."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from threading import Lock
from typing import NamedTuple

from sledger.audit.bundle_checks import limits_of, misplaced
from sledger.audit.cases import Case, Context, Fault, Known, blame, require_entry
from sledger.audit.checks import run_checks
from sledger.audit.files import Reader
from sledger.audit.report import Check, Status
from sledger.bundles.layout import Hour, bundle_folder, proof_file, record_file, samples_file
from sledger.bundles.sources import Folder, IncompleteError, Location, Source
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.records import SignedRecord
from sledger.protocol.units import hour_name

NOT_CHECKED = (
    "Only these machines were checked. `sledger audit` also checks the other machines and the site's totals."
)


class Scope(NamedTuple):
    """Some machines, in some hours. `read` fetches no file twice, though tallies need the hour before."""

    machines: Collection[str]
    hours: Mapping[str, int]
    read: Callable[[Location, str], bytes]

    @classmethod
    def of(cls, source: Source, machines: Collection[str], hours: range) -> "Scope":
        remembering = lru_cache(64 * len(machines))
        turn, read = remembering(lambda *_: Lock()), remembering(source.read)

        def read_once(location: Location, name: str) -> bytes:
            with turn(location, name):
                return read(location, name)

        return cls(machines, {hour_name(start): start for start in hours}, read_once)

    def entries_in(self, source: Source, context: Context) -> tuple[dict[str, int], bool]:
        """Their names and hours, and whether it is proved that the bundle has no others of these machines."""
        assert context.posted
        if isinstance(bundle := context.bundle, Hour):
            listed = (context.machines[name] for name in self.machines if name in context.machines)
            return {each.machine_id: bundle.start for each in listed if each.serves(*bundle)}, True
        try:
            location = Location(bundle, context.posted.summary.cid)
            files, is_proved = [*source.listing(location, "", limits_of(context)).names], True
        except IncompleteError:
            if not isinstance(source, Folder):
                raise
            files, is_proved = [path.name for path in bundle_folder(source.bundles, bundle).iterdir()], False
        names = (file.removesuffix(".json").partition("@") for file in files if file.endswith(".json"))
        own = ((name, hour) for name, _, hour in names if name in self.machines and hour in self.hours)
        return {f"{name}@{hour}": self.hours[hour] for name, hour in own}, is_proved


def check_fetched(
    source: Source, context: Context, name: str, given: SignedRecord | None = None
) -> Case | Check:
    """The entry `name`, or a record that was given in its place. A lone check says why there is none.

    If one of its files has a fault, the bundle's CID shows whether that is the site's or the source's.
    """

    def attempt(context: Context) -> tuple[Case | Check, Iterable[Fault]]:
        try:
            case = Case(given, name, context) if given else require_entry(context, name, "source")
            if fault := misplaced(case):
                raise fault
        except Fault as fault:
            known = max(context.known, Known.FIELDS)
            return Check("source", blame(fault.needs, known), fault.detail), [fault] * (known < fault.needs)
        faults = run_checks(case).faults.values()
        return case, [] if any(case.status(each) is Status.FAILED for each in faults) else faults

    found, doubts = attempt(replace(context, known=Known.FILE) if given else context)
    if context.posted and any(fault.needs <= Known.BUNDLE for fault in doubts):
        with suppress(SledgerError):
            found = attempt(replace(context, read=_as_posted(source, context, name), known=Known.BUNDLE))[0]
    return found


def _as_posted(source: Source, context: Context, name: str) -> Reader:
    """Reads an entry's files. Raises unless the posted CID proves each of them, or its absence."""
    assert context.posted
    location, files = Location(context.bundle, context.posted.summary.cid), {}
    for file in (record_file(name), proof_file(name), samples_file(name)):
        subfolder, _, base = file.rpartition("/")
        listing = source.listing(location, subfolder, limits_of(context))
        if base in listing.names:
            files[file] = context.read(file)
            if not listing.holds(base, files[file]):
                raise UnreachableError(f"The source changed {file}.")

    def read(file: str) -> bytes:
        if file not in files:
            raise InputError(f"the bundle lacks {file!a}")
        return files[file]

    return read
