"""Checks one supplement: as a record is checked, and then against the record that it adds to."""

from functools import reduce

from sledger.audit.entry_checks import (
    NO_INDEX,
    load_proof,
    load_samples,
    samples_check,
    samples_fault,
    settle,
    unsigned_checks,
)
from sledger.audit.reading import Context, load
from sledger.audit.report import Check, Report, Status, judge
from sledger.audit.verdict_checks import supplement_checklist
from sledger.audit.words import original_arithmetic, supplement_arithmetic, together_arithmetic
from sledger.bundles.layout import Original, SupplementProofFile, samples_file
from sledger.errors import SledgerError
from sledger.protocol.billing import Evidence, LateEvidence
from sledger.protocol.listings import Machine
from sledger.protocol.records import SignedRecord, SignedSupplement
from sledger.protocol.samples import SampleChain
from sledger.protocol.units import count
from sledger.protocol.verdicts import Claim, Verdict, check_record, check_supplement


def check(
    supplement: SignedSupplement, machine: Machine | None, batch: Context, ask_contract: bool = True
) -> Report:
    ledger, domain = batch.contracts.ledger, batch.contracts.domain
    stand_in = SupplementProofFile(NO_INDEX, (), (), Original(supplement, NO_INDEX, ()))
    proof, no_proof = load_proof(supplement, batch, stand_in)
    original = Claim(proof.original.record, proof.original.index, proof.original.proof)
    claim, hour = (supplement, proof.index, proof.proof, original), batch.other_hour(supplement.hour_start)

    ours = check_supplement(*claim, domain, machine, hour.posted, batch.posted)
    theirs = ledger.check_supplement(*claim) if ask_contract else None
    of_original = (
        check_record(*original, domain, machine, hour.posted)
        if ours is Verdict.OriginalInvalid
        else Verdict.Valid
    )
    checklist = supplement_checklist(
        ours, supplement, machine, batch.posted, original.record, of_original, hour.posted
    )
    verdict, checks = settle(supplement, checklist, ours, theirs, no_proof)
    gpus, proved = machine.gpus if machine else None, verdict is Verdict.Valid
    if proved and machine:
        evidence = load_samples(LateEvidence, supplement, batch)
        samples = samples_check(evidence, supplement, proof, machine, domain)
        checks += [*unsigned_checks(supplement, proof, batch), samples]
        if isinstance(evidence, LateEvidence) and samples.status is not Status.FAILED:
            checks.append(_link(evidence, original.record, machine, batch))
        else:
            checks.append(Check("link", Status.SKIPPED, "not reached"))

    return Report(
        site=supplement.site,
        hour_start=supplement.hour_start,
        machine_id=supplement.machine_id,
        batch=supplement.batch,
        checks=tuple(checks),
        arithmetic=supplement_arithmetic(supplement, gpus),
        original=original_arithmetic(original.record, gpus) if proved else None,
        together=together_arithmetic(original.record, supplement) if proved else None,
        verdict=verdict,
        calldata=None if no_proof else ledger.supplement_calldata(*claim),
    )


def _link(late: LateEvidence, original: SignedRecord, machine: Machine, batch: Context) -> Check:
    """No minute may be billed twice, nor one be left out between the two."""
    billed, domain = count(original.samples, "sample"), batch.contracts.domain
    if late.after_count != original.samples:
        detail = f"it goes on after {count(late.after_count, 'sample')}, and the original has {billed}"
        return Check("link", Status.FAILED, detail)
    follows = f"its samples go on from the original's {billed}"
    if original.samples == 0:
        return Check("link", Status.PASSED, follows)

    unchecked = "afterCount is right, but afterHead is not checked"
    try:
        early = load(Evidence, batch.other_hour(original.hour_start).read, samples_file(original.machine_id))
    except SledgerError:
        return Check("link", Status.SKIPPED, f"{unchecked}: the original's samples are not at hand")
    # Only the samples that give the original may count against the supplement.
    if samples_fault(early, original, machine, domain):
        return Check("link", Status.SKIPPED, f"{unchecked}: the samples at hand do not give the original")

    chain = SampleChain(domain, machine.machine_id, original.hour_start, machine.gpus)
    head = reduce(chain.extend, early.samples, chain.start())
    joined = head.hash == late.after_head and head.minute < late.samples[0].minute and not early.ended
    return judge(
        "link", joined, follows, "its samples do not go on from the original's: the meter signed both"
    )
