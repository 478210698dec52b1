"""The files of a bundle, and writing one."""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from sledger.bundles.cids import folder_cid
from sledger.protocol.billing import Evidence, lease_lines
from sledger.protocol.codec import encode
from sledger.protocol.fields import Address, Amount, Hash, Id, Time, Uint32, Uint64, json_object
from sledger.protocol.leases import LeaseLine
from sledger.protocol.listings import Summary, summarise
from sledger.protocol.records import SignedRecord, record_hash
from sledger.protocol.signing import Domain
from sledger.protocol.tree import Tree
from sledger.protocol.units import hour_name
from sledger.system.files import MIB, reporting

HOUR_FILE = "_hour.json"
# 64 GPUs that each change holder every minute need about 1 MiB.
MAX_FILE_BYTES = 2 * MIB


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
    proof: Annotated[tuple[Hash, ...], Field(max_length=64)]
    leases: tuple[LeaseLine, ...]


def hour_folder(bundles: Path, site: str, hour_start: int) -> Path:
    return bundles / site / hour_name(hour_start)


def record_file(machine_id: str) -> str:
    return f"{machine_id}.json"


def proof_file(machine_id: str) -> str:
    return f"proofs/{machine_id}.json"


def samples_file(machine_id: str) -> str:
    return f"samples/{machine_id}.json"


def describe_hour(domain: Domain, site: str, hour_start: int, summary: Summary) -> HourFile:
    totals = Totals(summary.gpu_seconds, summary.energy_wh, summary.gross_usdc)
    return HourFile(
        1, domain.chain_id, domain.ledger, site, hour_start, summary.root, summary.record_count, totals
    )


def write_bundle(
    bundles: Path,
    domain: Domain,
    site: str,
    hour_start: int,
    records: Sequence[SignedRecord],
    evidence: Iterable[Evidence],
) -> Summary:
    """Write the hour's folder, in place of any earlier one. Both lists are sorted by machine id."""
    folder = hour_folder(bundles, site, hour_start)
    draft = folder.with_name(f".{folder.name}")
    tree = Tree([record_hash(record, domain) for record in records])
    summary = summarise(records, tree.root, cid=b"")

    def write(name: str, content: object, indent: int | None = 2) -> None:
        path = draft / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Exclusive, so that ids that differ only in case fail on a disk that cannot tell them apart.
        with path.open("xb") as file:
            file.write(encode(content, indent=indent))

    with reporting(folder, "write"):
        shutil.rmtree(draft, ignore_errors=True)
        write(HOUR_FILE, describe_hour(domain, site, hour_start, summary))
        for index, (record, samples) in enumerate(zip(records, evidence, strict=True)):
            write(record_file(record.machine_id), record)
            write(proof_file(record.machine_id), ProofFile(index, tree.proof(index), lease_lines(samples)))
            write(samples_file(record.machine_id), samples, indent=None)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
        # The root is about to be public, so its files must outlive a power cut.
        os.sync()
        return summary._replace(cid=folder_cid(folder))
