"""The checks that a record and a supplement share."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from sledger.audit.reading import Context, load
from sledger.audit.report import Check, Status, judge
from sledger.audit.words import line_owed
from sledger.bundles.layout import ProofFile, entry_name, proof_file, samples_file
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.billing import Evidence, build_record, lease_lines, require_meter_signature
from sledger.protocol.codec import decode_file
from sledger.protocol.listings import Machine
from sledger.protocol.records import SignedRecord, SignedSupplement, lines_match, record_hash
from sledger.protocol.samples import InvalidSampleError
from sledger.protocol.signing import Domain
from sledger.protocol.units import count
from sledger.protocol.verdicts import Verdict

P = TypeVar("P", bound=ProofFile)
E = TypeVar("E", bound=Evidence)

# An index that no tree has. It stands in for a missing proof, so that the earlier checks still run.
NO_INDEX = 2**32 - 1


def load_proof(record: SignedRecord, context: Context, stand_in: P) -> tuple[P, str | None]:
    """The proof file, or else the stand-in and what is wrong with the file."""
    try:
        return load(type(stand_in), context.read, proof_file(entry_name(record))), None
    except SledgerError as error:
        return stand_in, str(error)


def settle(
    record: SignedRecord, checks: Iterable[Check], ours: Verdict, theirs: Verdict | None, no_proof: str | None
) -> tuple[Verdict | None, list[Check]]:
    """Compare our verdict with the contract's, if it was asked. A missing proof alone gives no verdict."""
    if theirs is not None and theirs != ours:
        raise UnreachableError(
            f"The contract's verdict is {theirs.name} and the local one {ours.name}. "
            "The chain may have just changed: try again, then try another node."
        )
    if no_proof is not None and ours is Verdict.BadProof:
        cure = f"Keep the {record.TYPE.lower()} beside its proofs/ folder."
        unknown = Check("proof", Status.UNKNOWN, f"{no_proof} {cure}")
        return None, [unknown if check.name == "proof" else check for check in checks]
    agreed = Check("contract", Status.PASSED, f"check{record.TYPE} gives the same verdict, {ours.name}")
    return ours, [*checks] if theirs is None else [*checks, agreed]


def unsigned_checks(record: SignedRecord, proof: ProofFile, context: Context) -> Iterator[Check]:
    """What the files say that the contract never sees."""
    named_rightly = context.posted is not None and record.custodian == context.posted.key
    yield judge(
        "custodian",
        named_rightly,
        "the file names its signer",
        f"it names {record.custodian}, who did not sign",
    )
    owed = ", ".join(map(line_owed, proof.leases))
    mismatch = f"the lease lines do not add up to the {record.TYPE.lower()}"
    yield judge("leases", lines_match(proof.leases, record), owed or "none", mismatch)


def load_samples(shape: type[E], record: SignedRecord, context: Context) -> E | Check:
    """The samples file, or else the check that says why there is none."""
    name = samples_file(entry_name(record))
    try:
        data = context.read(name)
    except SledgerError as error:
        if context.whole:
            return Check("samples", Status.UNKNOWN, str(error))
        return Check("samples", Status.SKIPPED, f"not recomputed: {name} is not at hand")
    try:
        return decode_file(shape, data, name)
    except InputError as error:
        return Check("samples", Status.UNKNOWN, str(error))


def samples_fault(evidence: Evidence, record: SignedRecord, machine: Machine, domain: Domain) -> str | None:
    """Why these are not the meter-signed samples that give the record."""
    try:
        require_meter_signature(evidence, domain, machine)
    except InvalidSampleError as error:
        return f"the samples are not genuine: {error}"
    rebuilt = build_record(evidence, record.site, record.prev_hash)
    if record_hash(rebuilt, domain) != record_hash(record, domain):
        return f"the samples and their contracts do not give this {record.TYPE.lower()}"
    return None


def samples_check(
    evidence: Evidence | Check, record: SignedRecord, proof: ProofFile, machine: Machine, domain: Domain
) -> Check:
    if isinstance(evidence, Check):
        return evidence
    if fault := samples_fault(evidence, record, machine, domain):
        return Check("samples", Status.FAILED, fault)
    if lease_lines(evidence) != proof.leases:
        return Check("samples", Status.FAILED, "the samples and their contracts give other lease lines")

    if evidence.signature is None:
        return Check("samples", Status.WARNING, "the meter sent nothing, and nothing is billed")
    found = f"the meter signed {count(record.samples, 'sample')}, which give this {record.TYPE.lower()}"
    if not evidence.ended:
        rest = "withheld" if isinstance(record, SignedSupplement) else "withheld, or in a supplement"
        return Check("samples", Status.WARNING, f"{found}, but not the hour's end: minutes may be {rest}")
    return Check("samples", Status.PASSED, found)
