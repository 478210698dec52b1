"""Reads back from a bundle's folder what the database has lost, or has pruned."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from sledger.bundles.layout import (
    MAX_FILE_BYTES,
    Batch,
    BatchFile,
    Bundle,
    Hour,
    HourFile,
    Original,
    ProofFile,
    entry_name,
    proof_file,
    record_file,
    samples_file,
)
from sledger.custodian.archive import Archive
from sledger.custodian.frozen import Entry
from sledger.errors import InputError
from sledger.protocol.billing import Evidence, LateEvidence, build_record
from sledger.protocol.codec import decode
from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import SignedRecord, SignedSupplement, record_hash
from sledger.protocol.signing import Domain
from sledger.protocol.tree import root_of
from sledger.protocol.verdicts import Verdict, check_record
from sledger.system.files import read_bytes

T = TypeVar("T")


def load(shape: type[T], path: Path) -> T:
    return decode(shape, read_bytes(path, MAX_FILE_BYTES), str(path))


def read_signed(folder: Path, bundle: Bundle, domain: Domain) -> list[SignedRecord]:
    """The folder's records in the order of the tree, checked against its cover."""
    path = folder / bundle.cover_file
    cover = load(BatchFile, path) if isinstance(bundle, Batch) else load(HourFile, path)
    if (cover.chain_id, cover.ledger) != (domain.chain_id, domain.ledger):
        raise InputError(f"{folder}: it belongs to another deployment. Set `bundles` to a new folder.")
    shape = SignedSupplement if isinstance(bundle, Batch) else SignedRecord
    records = [load(shape, file) for file in folder.glob("[!._]*.json")]
    records.sort(key=lambda record: (record.machine_id, record.hour_start))
    if root_of([record_hash(record, domain) for record in records]) != cover.root:
        raise _damaged(folder)
    return records


def read_entries(folder: Path, bundle: Bundle, domain: Domain) -> Iterator[Entry]:
    shape = LateEvidence if isinstance(bundle, Batch) else Evidence
    for signed in read_signed(folder, bundle, domain):
        evidence = load(shape, folder / samples_file(entry_name(signed)))
        record = build_record(evidence, bundle.site, signed.prev_hash)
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
