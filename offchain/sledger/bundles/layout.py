"""The files of a bundle, and its CID."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from aleph_cid import hash_folder
from pydantic import Field

from sledger.errors import InputError
from sledger.protocol.fields import Address, Amount, Hash, Id, Time, Uint32, Uint64, json_object, parse_cid
from sledger.protocol.listings import Summary
from sledger.protocol.records import (
    Batched,
    LeaseLine,
    Record,
    SignedCorrection,
    SignedRecord,
    SignedSupplement,
)
from sledger.protocol.signing import Domain
from sledger.protocol.units import hour_name
from sledger.system.files import MIB

HOUR_FILE = "_hour.json"
BATCH_FILE = "_batch.json"
# 64 GPUs that each change holder every minute need about 1 MiB, and their tallies under 2 MiB more.
MAX_FILE_BYTES = 3 * MIB
# The most that a custodian puts in one samples file. A GPU has at most 60 an hour, so a backlog drains.
TALLIES_PER_GPU = 64

_Proof = Annotated[tuple[Hash, ...], Field(max_length=64)]


@json_object
@dataclass(frozen=True)
class Totals:
    gpu_seconds: Uint64
    energy_wh: Uint64
    gross_usdc: Amount


@json_object
@dataclass(frozen=True)
class HourFile:
    """`version` is that of the whole bundle."""

    version: Literal[1]
    chain_id: Uint64
    ledger: Address
    site: Id
    hour_start: Time
    root: Hash
    record_count: Uint32
    totals: Totals


@json_object
@dataclass(frozen=True)
class ProofFile:
    index: Uint32
    proof: _Proof
    leases: tuple[LeaseLine, ...]


@json_object
@dataclass(frozen=True)
class BatchFile:
    version: Literal[1]
    chain_id: Uint64
    ledger: Address
    site: Id
    batch: Uint32
    root: Hash
    record_count: Uint32
    totals: Totals


@json_object
@dataclass(frozen=True)
class Original:
    """The record that a supplement adds to, with its proof in its own hour."""

    record: SignedRecord
    index: Uint32
    proof: _Proof


@dataclass(frozen=True)
class SupplementProofFile(ProofFile):
    original: Original


class Hour(NamedTuple):
    """The bundle of one hour's records."""

    site: str
    start: int

    @property
    def name(self) -> str:
        return hour_name(self.start)

    @property
    def cover_file(self) -> str:
        return HOUR_FILE

    def cover(self, domain: Domain, summary: Summary) -> HourFile:
        return HourFile(1, domain.chain_id, domain.ledger, self.site, self.start, *_contents(summary))


class Batch(NamedTuple):
    """The bundle of one batch of supplements or corrections. A site's batches are numbered from one."""

    site: str
    number: int

    @property
    def name(self) -> str:
        return f"supplements-{self.number:06}"

    @property
    def cover_file(self) -> str:
        return BATCH_FILE

    def cover(self, domain: Domain, summary: Summary) -> BatchFile:
        return BatchFile(1, domain.chain_id, domain.ledger, self.site, self.number, *_contents(summary))


Bundle = Hour | Batch


class Attachment(NamedTuple):
    """A folder of photos, or an invoice's public part. Among a site's bundles, it is named by its CID."""

    site: str
    name: str


def _contents(summary: Summary) -> tuple[bytes, int, Totals]:
    return (
        summary.root,
        summary.record_count,
        Totals(summary.gpu_seconds, summary.energy_wh, summary.gross_usdc),
    )


def bundle_folder(bundles: Path, bundle: Bundle | Attachment) -> Path:
    return bundles / bundle.site / bundle.name


def hour_folder(bundles: Path, site: str, hour_start: int) -> Path:
    return bundle_folder(bundles, Hour(site, hour_start))


def tallies_file(bundles: Path, site: str) -> Path:
    """Where a custodian leaves the tallies that it could not publish."""
    return bundles / site / "tallies.json"


def bundle_of(record: SignedRecord) -> Bundle:
    if isinstance(record, Batched):
        return Batch(record.site, record.batch)
    return Hour(record.site, record.hour_start)


def batched_shape(data: bytes) -> type[SignedSupplement | SignedCorrection]:
    """Which of the two a batch's file is. No value of a supplement can hold this text."""
    return SignedCorrection if re.search(rb'"reason"\s*:', data) else SignedSupplement


def entry_name(record: Record) -> str:
    """What a record's three files are called. A batch can hold several hours of one machine."""
    return (
        record.machine_id
        if record.TYPE == Record.TYPE
        else f"{record.machine_id}@{hour_name(record.hour_start)}"
    )


def record_file(entry: str) -> str:
    return f"{entry}.json"


def proof_file(entry: str) -> str:
    return f"proofs/{entry}.json"


def samples_file(entry: str) -> str:
    return f"samples/{entry}.json"


def folder_cid(folder: Path) -> bytes:
    """Equals `ipfs add -r --cid-version 1` for a folder with no hidden file and no empty subfolder."""
    try:
        return parse_cid(hash_folder(folder, cid_version=1))
    except ValueError:
        raise InputError(
            "A file in the bundle has a name that is not UTF-8, so its CID cannot be checked."
        ) from None
