"""What the checks work on, and the one rule that decides whether a fault makes something invalid."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeVar

from sledger.audit.files import Reader, load, load_entry
from sledger.audit.report import Entry, Standing, Status, pack_lines
from sledger.bundles.layout import Bundle, Original, ProofFile, SupplementProofFile, proof_file
from sledger.errors import SledgerError
from sledger.protocol.billing import Evidence, LateEvidence
from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import (
    Batched,
    Correction,
    SignedRecord,
    SignedSupplement,
    record_hash,
    signed_values,
)
from sledger.protocol.samples import Head
from sledger.protocol.signing import Domain
from sledger.protocol.verdicts import Verdict, check_proof

T = TypeVar("T")

# A check that passes gives its words as a function, since an audit has no use for them.
Said = Callable[[], str] | tuple[Status, str]
# An index that no tree has. It stands in for a missing proof when the contract is asked.
NO_INDEX = 2**32 - 1


class Known(IntEnum):
    """How much of what is at hand is surely the thing that was asked about, and not a source's doing."""

    NOTHING = 0
    # The record's signed fields: its hash is in the posted tree.
    FIELDS = 1
    # The record's whole file: it was handed over.
    FILE = 2
    # Also the files that were handed over beside it.
    BESIDE = 3
    # The whole bundle, and so what it lacks: it was handed over, or it has the posted CID.
    BUNDLE = 4
    # More than can be known now, such as what will be posted later.
    EVERYTHING = 5


def blame(needs: Known, known: Known) -> Status:
    """The one rule: a fault is evidence only if all that it rests on is the thing that was asked about."""
    return Status.FAILED if known >= needs else Status.UNKNOWN


class Fault(Exception):  # noqa: N818
    """`cause` is what an audit calls it, and `verdict` what the contract does."""

    def __init__(self, needs: Known, cause: str, detail: str, verdict: Verdict | None = None) -> None:
        self.needs, self.cause, self.detail, self.verdict = needs, cause, detail, verdict


@dataclass(frozen=True)
class Context:
    """One bundle: what the chain says of it, and where its files are read from."""

    domain: Domain
    bundle: Bundle
    posted: PostedHour | None
    machines: Mapping[str, Machine]
    read: Reader
    known: Known = Known.NOTHING
    # Another hour of the site, by its start.
    other_hour: "Callable[[int], Context] | None" = None
    ask_contract: "Callable[[Case], Verdict] | None" = None
    # Without a source, the files that a check needs from another hour may be left out.
    has_source: bool = True
    # The checks that the caller makes later, or has chosen not to make.
    leave_out: frozenset[str] = frozenset()


@dataclass(slots=True)
class Case:
    """An entry of a bundle, as `context` holds it under `name`, and what its checks have found."""

    record: SignedRecord
    name: str
    context: Context
    digest: bytes = b""
    # Whether its hash is known to be in the posted tree.
    in_tree: bool = False
    machine: Machine | None = None
    proof: ProofFile | None = None
    # Set once the meter's signature is checked and they give the record.
    evidence: Evidence | None = None
    head: Head | None = None
    ruling: Verdict = Verdict.Valid
    # The fault of the contract's checks, after which most others are not made.
    stop: Fault | None = None
    results: dict[str, Said | Fault | None] = field(default_factory=dict)
    faults: dict[str, Fault] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.digest = self.digest or record_hash(self.record, self.context.domain)
        self.machine = self.context.machines.get(self.record.machine_id)

    def is_in_tree(self) -> bool:
        if not self.in_tree and (posted := self.context.posted):
            try:
                proof = self.load_proof()
            except Fault:
                return False
            self.in_tree = not check_proof(self.digest, proof.index, proof.proof, posted)
        return self.in_tree

    def load_proof(self) -> ProofFile:
        shape = SupplementProofFile if isinstance(self.record, SignedSupplement) else ProofFile
        self.proof = self.proof or require(shape, self.context, proof_file(self.name), "proof")
        return self.proof

    def claim(self) -> tuple[int, tuple[bytes, ...], Original]:
        """What the contract is given beside the record. Only a supplement's call uses the original."""
        proof = self.proof or ProofFile(NO_INDEX, (), ())
        stand_in = Original(self.record, NO_INDEX, ())
        return (
            proof.index,
            proof.proof,
            proof.original if isinstance(proof, SupplementProofFile) else stand_in,
        )

    def status(self, fault: Fault) -> Status:
        return blame(
            fault.needs, self.context.known or (Known.FIELDS if self.is_in_tree() else Known.NOTHING)
        )

    @property
    def verdict(self) -> Verdict:
        """What the contract says of these very bytes."""
        return (self.stop.verdict or Verdict.BadProof) if self.stop else Verdict.Valid

    def entry(self) -> Entry:
        """What is kept of it, to be linked to other bundles and added up."""
        record, evidence, head = self.record, self.evidence, self.head
        _, machine_id, site, hour_start, *figures = signed_values(record)
        batch = record.batch if isinstance(record, Batched) else 0
        reason = record.reason if isinstance(record, Correction) else None
        signed = (machine_id, hour_start, batch, site, *figures, self.digest, Standing.GOOD.value)
        if not (evidence and head and self.proof):
            return Entry._make((*signed, None, None, None, None, reason, None))
        if isinstance(evidence, LateEvidence):
            head = Head(evidence.after_head, evidence.after_count, evidence.samples[0].minute)
        edge = head.hash + bytes([head.length]), head.minute
        held = {holder for holders, _ in evidence.readings.holders for holder in holders}
        unbilled = b"".join(sorted(held - evidence.contracts.keys())) or None
        return Entry._make((*signed, pack_lines(self.proof.leases), evidence.ended, *edge, reason, unbilled))


def require(shape: type[T], context: Context, name: str, cause: str) -> T:
    try:
        return load(shape, context.read, name)
    except SledgerError as error:
        raise Fault(Known.BUNDLE, cause, str(error).partition("\n")[0]) from None


def require_entry(context: Context, name: str, cause: str) -> Case:
    try:
        return Case(load_entry(context.bundle, context.read, name), name, context)
    except SledgerError as error:
        raise Fault(Known.BUNDLE, cause, str(error).partition("\n")[0]) from None
