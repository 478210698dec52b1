"""Checks one record: first as the contract does, then against the files that the contract never sees."""

from sledger.audit.entry_checks import (
    NO_INDEX,
    load_proof,
    load_samples,
    samples_check,
    settle,
    unsigned_checks,
)
from sledger.audit.reading import Context, load
from sledger.audit.report import Check, Report, Status, judge
from sledger.audit.verdict_checks import record_checklist
from sledger.audit.words import record_arithmetic
from sledger.bundles.layout import ProofFile, proof_file, record_file
from sledger.errors import SledgerError
from sledger.protocol.billing import Evidence
from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.listings import Machine
from sledger.protocol.records import SignedRecord, record_hash
from sledger.protocol.tree import includes, leaf_hash
from sledger.protocol.units import HOUR, hour_name
from sledger.protocol.verdicts import Claim, Verdict, check_record


def check(record: SignedRecord, machine: Machine | None, hour: Context, ask_contract: bool = True) -> Report:
    ledger, domain = hour.contracts.ledger, hour.contracts.domain
    proof, no_proof = load_proof(record, hour, ProofFile(NO_INDEX, (), ()))
    claim = Claim(record, proof.index, proof.proof)

    ours = check_record(*claim, domain, machine, hour.posted)
    theirs = ledger.check_record(*claim) if ask_contract else None
    checklist = record_checklist(ours, record, machine, hour.posted)
    verdict, checks = settle(record, checklist, ours, theirs, no_proof)
    if verdict is Verdict.Valid and machine:
        checks += unsigned_checks(record, proof, hour)
        checks.append(samples_check(load_samples(Evidence, record, hour), record, proof, machine, domain))
        checks.append(_link(record, machine, hour))

    return Report(
        site=record.site,
        hour_start=record.hour_start,
        machine_id=record.machine_id,
        checks=tuple(checks),
        arithmetic=record_arithmetic(record, machine.gpus if machine else None),
        verdict=verdict,
        calldata=None if no_proof else ledger.verify_calldata(*claim),
    )


def _link(record: SignedRecord, machine: Machine, hour: Context) -> Check:
    if record.hour_start == machine.first_hour:
        first = "this is the machine's first hour"
        return judge("link", record.prev_hash == ZERO_HASH, first, f"{first}, and prevHash is not zero")
    before, read = hour.other_hour(record.hour_start - HOUR)
    earlier = hour_name(record.hour_start - HOUR)
    if before is None or before.voided:
        return Check("link", Status.SKIPPED, f"{earlier} is void, so prevHash is not checked")
    try:
        previous = load(SignedRecord, read, record_file(record.machine_id))
        proof = load(ProofFile, read, proof_file(record.machine_id))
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
