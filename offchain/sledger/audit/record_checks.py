"""Checks one record: first as the contract does, then against the files that the contract never sees."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from sledger.audit.report import Check, Report, Status, judge
from sledger.audit.verdict_checks import verdict_checks
from sledger.audit.words import count, line_owed, record_arithmetic
from sledger.bundles.layout import ProofFile, proof_file, record_file, samples_file
from sledger.chain.contracts import Contracts
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.billing import Evidence, build_record, lease_lines, require_meter_signature
from sledger.protocol.codec import decode_file
from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.leases import lines_match
from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import SignedRecord, record_hash
from sledger.protocol.samples import InvalidSampleError
from sledger.protocol.tree import includes, leaf_hash
from sledger.protocol.units import HOUR, hour_name
from sledger.protocol.verdicts import Verdict, check_record

T = TypeVar("T")

# Gives a bundle's file by name, or raises.
Reader = Callable[[str], bytes]


def load(shape: type[T], read: Reader, name: str) -> T:
    return decode_file(shape, read(name), name)


@dataclass(frozen=True)
class HourContext:
    """What the chain says of an hour and the one before, and how to read their bundles."""

    contracts: Contracts
    posted: PostedHour | None
    read: Reader
    # Whether `read` should have the whole bundle, and not only what came with one record.
    whole: bool
    posted_before: PostedHour | None
    read_before: Reader


def check(
    record: SignedRecord, machine: Machine | None, hour: HourContext, *, ask_contract: bool = True
) -> Report:
    ledger = hour.contracts.ledger
    try:
        proof, no_proof = load(ProofFile, hour.read, proof_file(record.machine_id)), None
    except SledgerError as error:
        # Every check before the proof's can still fail the record.
        proof, no_proof = ProofFile(2**32 - 1, (), ()), str(error)

    verdict = check_record(record, proof.index, proof.proof, hour.contracts.domain, machine, hour.posted)
    if ask_contract and (theirs := ledger.check_record(record, proof.index, proof.proof)) != verdict:
        raise UnreachableError(
            f"The contract's verdict is {theirs.name} and the local one {verdict.name}. "
            "The chain may have just changed: try again, then try another node."
        )

    checks = list(verdict_checks(verdict, record, machine, hour.posted))
    undecided = no_proof is not None and verdict is Verdict.BadProof
    if undecided:
        checks[-1] = Check("proof", Status.UNKNOWN, f"{no_proof} Keep the record beside its proofs/ folder.")
    elif ask_contract:
        checks.append(Check("contract", Status.PASSED, f"checkRecord gives the same verdict, {verdict.name}"))
    if verdict is Verdict.Valid and machine:
        checks.extend(_beyond_the_contract(record, proof, machine, hour))

    return Report(
        site=record.site,
        hour_start=record.hour_start,
        machine_id=record.machine_id,
        checks=tuple(checks),
        arithmetic=record_arithmetic(record, machine.gpus if machine else None),
        verdict=None if undecided else verdict,
        calldata=None if no_proof else ledger.verify_calldata(record, proof.index, proof.proof),
    )


def _beyond_the_contract(
    record: SignedRecord, proof: ProofFile, machine: Machine, hour: HourContext
) -> Iterator[Check]:
    named_rightly = hour.posted is not None and record.custodian == hour.posted.key
    yield judge(
        "custodian",
        named_rightly,
        "the file names its signer",
        f"it names {record.custodian}, who did not sign",
    )
    owed = ", ".join(map(line_owed, proof.leases))
    matching = lines_match(proof.leases, record)
    yield judge("leases", matching, owed or "none", "the lease lines do not add up to the record")
    yield _samples(record, proof, machine, hour)
    yield _link(record, machine, hour)


def _samples(record: SignedRecord, proof: ProofFile, machine: Machine, hour: HourContext) -> Check:
    name, domain = samples_file(record.machine_id), hour.contracts.domain
    try:
        data = hour.read(name)
    except SledgerError as error:
        if hour.whole:
            return Check("samples", Status.UNKNOWN, str(error))
        return Check("samples", Status.SKIPPED, f"not recomputed: {name} is not at hand")
    try:
        evidence = decode_file(Evidence, data, name)
    except InputError as error:
        return Check("samples", Status.UNKNOWN, str(error))

    try:
        require_meter_signature(evidence, domain, machine)
    except InvalidSampleError as error:
        return Check("samples", Status.FAILED, f"the samples are not genuine: {error}")
    if record_hash(build_record(evidence, record.site, record.prev_hash), domain) != record_hash(
        record, domain
    ):
        return Check("samples", Status.FAILED, "the samples and their contracts do not give this record")
    if lease_lines(evidence) != proof.leases:
        return Check("samples", Status.FAILED, "the samples and their contracts give other lease lines")

    if evidence.signature is None:
        return Check("samples", Status.WARNING, "the meter sent nothing, and nothing is billed")
    found = f"the meter signed {count(record.samples, 'sample')}, which give this record"
    if not evidence.ended:
        return Check("samples", Status.WARNING, f"{found}, but not the hour's end: minutes may be withheld")
    return Check("samples", Status.PASSED, found)


def _link(record: SignedRecord, machine: Machine, hour: HourContext) -> Check:
    if record.hour_start == machine.first_hour:
        first = "this is the machine's first hour"
        return judge("link", record.prev_hash == ZERO_HASH, first, f"{first}, and prevHash is not zero")
    before, earlier = hour.posted_before, hour_name(record.hour_start - HOUR)
    if before is None or before.voided:
        return Check("link", Status.SKIPPED, f"{earlier} is void, so prevHash is not checked")
    try:
        previous = load(SignedRecord, hour.read_before, record_file(record.machine_id))
        proof = load(ProofFile, hour.read_before, proof_file(record.machine_id))
    except SledgerError:
        return Check(
            "link", Status.SKIPPED, f"prevHash is not checked: the record of {earlier} is not at hand"
        )

    # Only the record that the chain holds for the hour before may count against this one.
    digest = record_hash(previous, hour.contracts.domain)
    anchored = includes(
        before.summary.root, before.summary.record_count, proof.index, leaf_hash(digest), proof.proof
    )
    if not anchored or previous.machine_id != record.machine_id:
        return Check(
            "link", Status.SKIPPED, f"prevHash is not checked: the copy of {earlier} is not the one posted"
        )
    linked = f"the hash of the record of {earlier}"
    return judge("link", record.prev_hash == digest, f"prevHash is {linked}", f"prevHash is not {linked}")
