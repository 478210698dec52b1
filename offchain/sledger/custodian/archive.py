"""The custodian's own copies of its bundles, in a folder and on Kubo, and reading them back."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import RLock
from typing import TypeVar

from sledger.bundles.copies import Limits
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import (
    MAX_FILE_BYTES,
    Batch,
    BatchFile,
    Bundle,
    Hour,
    HourFile,
    Original,
    ProofFile,
    batched_shape,
    bundle_folder,
    entry_name,
    folder_cid,
    proof_file,
    record_file,
    samples_file,
)
from sledger.bundles.sources import Folder, Location, bundle_limits
from sledger.custodian.frozen import Entry
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.billing import Evidence, LateEvidence, build_record
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import format_cid
from sledger.protocol.listings import Machine, PostedHour, Summary
from sledger.protocol.records import SignedRecord, SignedSupplement, record_hash
from sledger.protocol.signing import Domain
from sledger.protocol.tree import root_of
from sledger.protocol.verdicts import Verdict, check_record
from sledger.system import log
from sledger.system.files import make_folder, read_bytes, replace_folder, reporting

_MOST_RECORDS = 1_000_000


@dataclass
class Archive:
    """Only the custodian writes to these, so what they hold is its own work, whatever the database knows."""

    bundles: Path
    domain: Domain
    nodes: Sequence[Kubo] = ()
    # The operator's word that every post made before then is the site's own, even if its bundle is lost.
    vouched_before: int = 0
    _replacing: RLock = field(default_factory=RLock)

    def folder(self, bundle: Bundle) -> Path:
        return bundle_folder(self.bundles, bundle)

    def unbilled_samples(self, hour: Hour, machine_id: str) -> Path:
        """Where late samples of a void hour wait for a correction."""
        return self.bundles / hour.site / "unbilled" / hour.name / f"{machine_id}.json"

    def is_in_folder(self, bundle: Bundle, summary: Summary) -> bool:
        folder = self.folder(bundle)
        with reporting(folder, "read"):
            return folder.is_dir() and folder_cid(folder) == summary.cid

    def holds(self, bundle: Bundle, summary: Summary) -> bool:
        """Whether a bundle with this CID is here, and has this root, count and totals."""
        location, cover = Location(bundle, summary.cid), encode(bundle.cover(self.domain, summary), indent=2)
        with suppress(SledgerError):
            has_the_cover = Folder(self.bundles).read(location, bundle.cover_file) == cover
            if has_the_cover and self.is_in_folder(bundle, summary):
                return True
        for node in self.nodes:
            with suppress(SledgerError):
                if summary.cid in node.pins(self.pin_name(bundle)):
                    return node.read(location, bundle.cover_file) == cover
        return False

    def is_written_off(self, bundle: Bundle, posted: PostedHour) -> bool:
        return posted.posted_at < self.vouched_before and not self.holds(bundle, posted.summary)

    def pin(self, node: Kubo, bundle: Bundle, summary: Summary) -> None:
        folder = self.folder(bundle)
        if node.publish(folder, bundle_limits(summary.record_count), self.pin_name(bundle)) != summary.cid:
            raise UnreachableError(
                f"{folder}: it changed while it was being published. Let no other program write there."
            )

    def publish(self, bundle: Bundle, summary: Summary) -> None:
        """Pin it on the first node that works. The others get it once it is posted."""
        for node in self.nodes:
            try:
                self.pin(node, bundle, summary)
                return
            except UnreachableError:
                if node is self.nodes[-1]:
                    raise

    def restore(self, bundle: Bundle, summary: Summary) -> Path:
        """The bundle's folder, checked against its CID, and fetched again if it is missing or damaged."""
        with self._replacing:
            if self.is_in_folder(bundle, summary):
                return self.folder(bundle)
            for node in self.nodes:
                with suppress(UnreachableError):
                    # Only by its own name: what someone else pinned there may be a thief's bundle.
                    if summary.cid in node.pins(self.pin_name(bundle)):
                        return self._fetch(
                            node, Location(bundle, summary.cid), bundle_limits(summary.record_count)
                        )
        raise UnreachableError(
            f"{self.folder(bundle)}: it is missing or damaged, and Kubo did not give it. "
            f"Copy {format_cid(summary.cid)} there from a backup or from IPFS."
        )

    def find_unposted(self, bundle: Bundle, *, ask_every_node: bool) -> Path | None:
        """The bundle, if it was signed before the database was lost. Its content must then stand."""
        if self.folder(bundle).is_dir():
            return self.folder(bundle)
        failures = []
        for node in self.nodes:
            try:
                for cid in node.pins(self.pin_name(bundle)):
                    return self._fetch(node, Location(bundle, cid), bundle_limits(_MOST_RECORDS))
            except UnreachableError as error:
                failures.append(error)
        if failures and (ask_every_node or len(failures) == len(self.nodes)):
            raise UnreachableError(f"{bundle.name} waits for Kubo, which may hold it already. {failures[0]}")
        return None

    def _fetch(self, node: Kubo, location: Location, limits: Limits) -> Path:
        folder = bundle_folder(self.bundles, location.bundle)
        with reporting(folder, "write"):
            make_folder(folder.parent)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
                copy = Path(scratch, "copy")
                copy.mkdir()
                node.download(location, copy, limits)
                if folder_cid(copy) != location.cid:
                    raise UnreachableError(f"Kubo gave other bytes for {format_cid(location.cid)}.")
                replace_folder(copy, folder)
        log.info("restored", f"Restored {folder.name} from Kubo.", bundle=folder.name)
        return folder

    def pin_name(self, bundle: Bundle) -> str:
        return f"sledger/{self.domain.chain_id}/{self.domain.ledger}/{bundle.site}/{bundle.name}"


T = TypeVar("T")


def load(shape: type[T], path: Path) -> T:
    return decode(shape, read_bytes(path, MAX_FILE_BYTES), str(path))


def read_signed(folder: Path, bundle: Bundle, domain: Domain) -> list[SignedRecord]:
    """The folder's records in the order of the tree, checked against its cover."""
    path = folder / bundle.cover_file
    cover = load(BatchFile, path) if isinstance(bundle, Batch) else load(HourFile, path)
    if (cover.chain_id, cover.ledger) != (domain.chain_id, domain.ledger):
        raise InputError(f"{folder}: it belongs to another deployment. Set `bundles` to a new folder.")
    records: list[SignedRecord] = []
    for file in folder.glob("[!._]*.json"):
        data = read_bytes(file, MAX_FILE_BYTES)
        records.append(
            decode(batched_shape(data) if isinstance(bundle, Batch) else SignedRecord, data, str(file))
        )
    records.sort(key=lambda record: (record.machine_id, record.hour_start))
    if root_of([record_hash(record, domain) for record in records]) != cover.root:
        raise _damaged(folder)
    return records


def read_entries(folder: Path, bundle: Bundle, domain: Domain) -> Iterator[Entry]:
    for signed in read_signed(folder, bundle, domain):
        shape = LateEvidence if isinstance(signed, SignedSupplement) else Evidence
        evidence = load(shape, folder / samples_file(entry_name(signed)))
        record = build_record(evidence, bundle.site, signed.prev_hash, getattr(signed, "reason", None))
        if record_hash(record, domain) != record_hash(signed, domain):
            raise _damaged(folder)
        yield Entry.of(record, evidence)


def read_original(
    archive: Archive, hour: Hour, posted: PostedHour, machine: Machine
) -> tuple[Original, Evidence]:
    """A posted record and its samples. Only if those files fail is the whole bundle checked and restored."""

    def read() -> tuple[Original, Evidence]:
        folder, name = archive.folder(hour), machine.machine_id
        record = load(SignedRecord, folder / record_file(name))
        proof = load(ProofFile, folder / proof_file(name))
        evidence = load(Evidence, folder / samples_file(name))
        verdict = check_record(
            record, proof.index, proof.proof, archive.domain, machine, posted._replace(voided=False)
        )
        rebuilt = build_record(evidence, hour.site, record.prev_hash)
        samples_give_it = record_hash(rebuilt, archive.domain) == record_hash(record, archive.domain)
        if verdict is not Verdict.Valid or not samples_give_it:
            raise InputError(f"{folder}: it does not hold the posted record of {name}. Restore the bundle.")
        return Original(record, proof.index, proof.proof), evidence

    try:
        return read()
    except InputError:
        archive.restore(hour, posted.summary)
        return read()


def _damaged(folder: Path) -> InputError:
    return InputError(f"{folder}: its files do not give its root. Restore it, or remove it if Kubo holds it.")
