"""Writing a bundle's folder."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sledger.bundles.layout import (
    Bundle,
    Original,
    ProofFile,
    SupplementProofFile,
    entry_name,
    folder_cid,
    proof_file,
    record_file,
    samples_file,
)
from sledger.protocol.billing import Evidence, lease_lines
from sledger.protocol.codec import encode
from sledger.protocol.listings import Summary, summarise
from sledger.protocol.records import LeaseLine, SignedRecord, record_hash
from sledger.protocol.signing import Domain
from sledger.protocol.tree import Tree
from sledger.system.files import make_folder, replace_folder, reporting


class Companions(NamedTuple):
    """What lies beside a record. `samples` is the whole of its samples file."""

    leases: tuple[LeaseLine, ...]
    samples: bytes
    original: Original | None = None

    @classmethod
    def of(cls, evidence: Evidence, original: Original | None = None) -> "Companions":
        return cls(lease_lines(evidence), encode(evidence), original)


def write_bundle(
    folder: Path,
    bundle: Bundle,
    domain: Domain,
    records: Sequence[SignedRecord],
    companions: Iterable[Companions],
) -> Summary:
    """Write the folder, in place of any earlier one. Both lists are sorted by machine id, then by hour."""
    draft = folder.with_name(f".{folder.name}")
    tree = Tree([record_hash(record, domain) for record in records])
    summary = summarise(records, tree.root, cid=b"")

    def write(name: str, content: bytes) -> None:
        # Exclusive, so that ids that differ only in case fail on a disk that cannot tell them apart.
        with open(f"{draft}/{name}", "xb") as file:  # noqa: PTH123 (a Path costs as much as the write)
            file.write(content)

    with reporting(folder, "write"):
        shutil.rmtree(draft, ignore_errors=True)
        make_folder(folder.parent)
        draft.mkdir()
        for subfolder in ("proofs", "samples") if records else ():
            (draft / subfolder).mkdir()
        write(bundle.cover_file, encode(bundle.cover(domain, summary), indent=2))
        for index, (record, (leases, samples, original)) in enumerate(zip(records, companions, strict=True)):
            entry, proof = entry_name(record), (index, tree.proof(index), leases)
            write(record_file(entry), encode(record, indent=2))
            write(
                proof_file(entry),
                encode(SupplementProofFile(*proof, original) if original else ProofFile(*proof), indent=2),
            )
            write(samples_file(entry), samples)
        replace_folder(draft, folder)
        return summary._replace(cid=folder_cid(folder))
