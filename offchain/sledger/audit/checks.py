"""The checks of a bundle's entry. `verify`, `audit`, the explorer and the challenger all run these.

They are numbered as in docs/guides/verifying.md. The first nine are the contract's, in its order, and
stop at the first fault. `cases.blame` alone decides whether a fault makes something invalid.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from sledger.audit import words
from sledger.audit.cases import NO_INDEX, Case, Context, Fault, Known, Said, require, require_entry
from sledger.audit.report import Check, Entry, Status
from sledger.bundles.layout import Bundle, Hour, ProofFile, samples_file
from sledger.errors import SledgerError, UnreachableError
from sledger.protocol.billing import Evidence, LateEvidence, Sums, bill, require_meter_signature
from sledger.protocol.fields import ZERO_HASH, to_hex
from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import Correction, SignedSupplement, lines_match, record_hash, signed_values
from sledger.protocol.samples import InvalidSampleError, SampleChain
from sledger.protocol.tallies import Tally
from sledger.protocol.units import HOUR, SAMPLES_PER_HOUR, count, hour_name
from sledger.protocol.verdicts import (
    Verdict,
    check_proof,
    check_record,
    check_rules,
    check_signer,
    machine_hour,
)


def _refusal(case: Case, verdict: Verdict, needs: Known, cause: str) -> Fault:
    return Fault(
        needs, cause, words.refusal(verdict, case.record, case.machine, case.context.posted), verdict
    )


def _rules(case: Case) -> Said:
    """1. The fields are within their limits, and the gross follows from time and rate."""
    case.ruling = check_rules(case.record, case.machine)
    if Verdict.Valid < case.ruling < Verdict.MachineNotListed:
        raise _refusal(case, case.ruling, Known.FIELDS, "rules")
    return lambda: "the fields are within their limits, and the rent is the GPU time times the rate"


def _machine(case: Case) -> Said:
    """2. The Registry lists the machine at that site in that hour."""
    machine, record = case.machine, case.record
    if machine is None or case.ruling is Verdict.MachineNotListed:
        # An RPC endpoint that lacks the post may also lack the latest enrolments and retirements.
        settled = case.context.posted or (
            machine and (machine.site != record.site or machine.first_hour > record.hour_start)
        )
        raise _refusal(case, case.ruling, Known.FIELDS if settled else Known.EVERYTHING, "rules")
    return lambda: f"the Registry lists it at {record.site} in this hour, with {count(machine.gpus, 'GPU')}"


def _ceiling(case: Case) -> Said:
    """3. The machine's GPUs could have given that much time in that many samples."""
    if case.ruling is Verdict.AboveCeiling:
        raise _refusal(case, case.ruling, Known.FIELDS, "rules")
    return lambda: words.ceiling(case.record, case.machine, "within")


def _adds(case: Case) -> Said:
    """4. A supplement has at least one sample."""
    if not case.record.samples:
        raise _refusal(case, Verdict.NothingAdded, Known.FIELDS, "rules")
    return lambda: f"it adds {count(case.record.samples, 'sample')}"


def _posted(case: Case) -> Said:
    return check_posted(case.context.bundle, case.context.posted)


def check_posted(bundle: Bundle, posted: PostedHour | None) -> Said:
    """5. The hour or the batch is posted, and is not void."""
    is_hour = isinstance(bundle, Hour)
    if posted is None:
        verdict = Verdict.HourNotPosted if is_hour else Verdict.BatchNotPosted
        raise Fault(Known.EVERYTHING, "posted", words.post(bundle, posted), verdict)
    if posted.voided:
        verdict = Verdict.HourVoid if is_hour else Verdict.BatchVoid
        raise Fault(Known.NOTHING, "void", words.post(bundle, posted), verdict)
    if posted.late and is_hour:
        return Status.WARNING, words.post(bundle, posted)
    return lambda: words.post(bundle, posted)


def _signature(case: Case) -> Said:
    """6. The key that posted the hour or the batch signed the record."""
    posted = case.context.posted
    assert posted is not None
    if verdict := check_signer(case.digest, case.record.signature, posted):
        raise _refusal(case, verdict, Known.FILE, "signature")
    return lambda: f"signed by {posted.key}, which posted the {words.noun(case.context.bundle)}"


def _proof(case: Case) -> Said:
    """7. The proof leads to the posted root."""
    proof, posted = case.load_proof(), case.context.posted
    assert posted is not None
    if verdict := check_proof(case.digest, proof.index, proof.proof, posted):
        raise _refusal(case, verdict, Known.BESIDE, "proof")
    case.in_tree, (root, _, size, *_) = True, posted.summary
    return lambda: (
        f"leads to the posted Merkle root {to_hex(root)[:18]}... of {count(size, case.record.TYPE.lower())}"
    )


def _original(case: Case) -> Said:
    """8. A supplement's proof file holds the record that it adds to, and that record verifies."""
    context, original = case.context, case.claim()[2]
    record = original.record
    named = machine_hour(record) == machine_hour(case.record)
    if not named or case.record.prev_hash != record_hash(record, context.domain):
        raise _refusal(case, Verdict.WrongOriginal, Known.BESIDE, "original")
    assert context.other_hour
    hour = context.other_hour(record.hour_start).posted
    if verdict := check_record(record, original.index, original.proof, context.domain, case.machine, hour):
        needs = {Verdict.HourNotPosted: Known.EVERYTHING, Verdict.HourVoid: Known.FIELDS}
        why = f"the original fails with {verdict.name}: {words.refusal(verdict, record, case.machine, hour)}"
        raise Fault(needs.get(verdict, Known.BESIDE), "original", why, Verdict.OriginalInvalid)
    return lambda: "prevHash is the hash of this machine's record of the hour, which verifies"


def _together(case: Case) -> Said:
    """9. A supplement and its original have at most 60 samples."""
    total = case.claim()[2].record.samples + case.record.samples
    detail = f"the two have {count(total, 'sample')}, and an hour has 60"
    if total > SAMPLES_PER_HOUR:
        raise Fault(Known.FIELDS, "original", detail, Verdict.TooManyTogether)
    return lambda: detail


def _contract(case: Case) -> Said:
    """10. The contract gives the same verdict. If it does not, neither can be relied on."""
    assert case.context.ask_contract
    if not case.proof:
        case.is_in_tree()
    if (theirs := case.context.ask_contract(case)) != case.verdict:
        raise UnreachableError(
            f"The contract's verdict is {theirs.name} and the local one {case.verdict.name}. "
            "The chain may have just changed: try again, then try another RPC endpoint."
        )
    return lambda: f"the Ledger's check{case.record.TYPE} gives the same verdict, {theirs.name}"


def _custodian(case: Case) -> Said:
    """11. The file's unsigned `custodian` field names the signer."""
    assert case.context.posted is not None
    if case.record.custodian != case.context.posted.key:
        raise Fault(Known.FILE, "signature", f"the file names {case.record.custodian}, who did not sign it")
    return lambda: "the file names the key that signed it"


def _leases(case: Case) -> Said:
    """12. The tenants' lines add up to the record."""
    lines = case.load_proof().leases
    if not lines_match(lines, case.record):
        raise Fault(
            Known.BESIDE, "leases", f"the tenants' lines do not add up to the {case.record.TYPE.lower()}"
        )
    return lambda: ", ".join(map(words.line_rent, lines)) or "none"


def _samples(case: Case) -> Said:
    """13. The listed meter signed the samples, and they give this record and its lines."""
    record, context, name = case.record, case.context, samples_file(case.name)
    is_late = isinstance(record, SignedSupplement)
    assert case.machine
    if context.known is Known.BESIDE:
        try:
            context.read(name)
        except SledgerError:
            return Status.SKIPPED, f"not recomputed: {name} is not at hand"
    evidence = require(LateEvidence if is_late else Evidence, context, name, "samples")
    if (evidence.machine_id, evidence.hour_start) != (record.machine_id, record.hour_start):
        raise Fault(Known.BESIDE, "samples", "its samples are those of another machine or hour")
    try:
        head = require_meter_signature(evidence, context.domain, case.machine)
    except InvalidSampleError as error:
        raise Fault(Known.BESIDE, "samples", f"a sample is altered or invented: {error}") from None

    sums = Sums().plus(evidence.readings)
    lines = sums.lines(evidence.contracts)
    due = bill(record.machine_id, record.site, record.hour_start, sums, lines, record.prev_hash)
    if signed_values(due) != signed_values(record):
        amounts = ("samples", "gpu_seconds", "energy_wh", "gross_usdc")
        cause = "inflated" if any(getattr(record, it) > getattr(due, it) for it in amounts) else "misstated"
        detail = f"it claims {words.claim(record)}, and its samples and agreements give {words.claim(due)}"
        raise Fault(Known.BESIDE, cause, detail)
    if case.proof and lines != case.proof.leases:
        raise Fault(
            Known.BESIDE, "leases", "its tenants' lines are not those that its samples and agreements give"
        )

    case.evidence = evidence
    case.head = head or SampleChain(context.domain, record.machine_id, record.hour_start, 0).start()
    if not evidence.ended:
        signed = f"{count(record.samples, 'sample')} but not the hour's end" if head else "nothing here"
        return (Status.WARNING, f"the meter signed {signed}: the other minutes are late, lost or withheld")
    return lambda: (
        f"the meter signed {count(record.samples, 'sample')}, which add up to this {record.TYPE.lower()}"
    )


def link_record(record: Entry, machine: Machine, before: bytes | None) -> None:
    """14. `prevHash` is `before`, the hash of the posted record of the hour before, or at first zero."""
    if record.hour_start == machine.first_hour:
        if record.prev_hash != ZERO_HASH:
            raise Fault(Known.FIELDS, "chain", "prevHash is not zero in the machine's first hour")
    elif record.prev_hash != before:
        earlier = hour_name(record.hour_start - HOUR)
        if before is None:
            raise Fault(Known.EVERYTHING, "chain", f"prevHash is not checked: {earlier} is not at hand")
        raise Fault(Known.FIELDS, "chain", f"prevHash is not the hash of the machine's record of {earlier}")


def link_supplement(added: Entry, original: Entry | None) -> None:
    """14. A supplement's samples go on from its original's, so that no minute is billed twice or left out."""
    broken = "its samples do not go on from its original's, so a minute is billed twice or left out"
    if original and added.edge_head and added.edge_head[-1] != original.samples:
        raise Fault(Known.FIELDS, "chain", broken)
    if original is None or original.hash != added.prev_hash:
        raise Fault(Known.EVERYTHING, "chain", "the record that it adds to is not verified")
    # A quick audit reads no samples, and so has no edges.
    if added.edge_minute is None or original.edge_minute is None:
        return
    if original.ended or added.edge_head != original.edge_head or added.edge_minute <= original.edge_minute:
        raise Fault(Known.FIELDS, "chain", broken)


def link_correction(correction: Entry, original: Entry | None) -> None:
    """14. A correction replaces the posted record of its hour, and carries all of that record's samples."""
    if original is None:
        raise Fault(Known.EVERYTHING, "chain", "the record that it replaces is not at hand")
    if correction.prev_hash != original.hash:
        raise Fault(Known.FIELDS, "chain", "prevHash is not the hash of the record that it replaces")
    heads = {correction.edge_head, original.edge_head} - {None}
    if correction.samples < original.samples or (correction.samples == original.samples and len(heads) > 1):
        raise Fault(Known.FIELDS, "chain", "it does not carry the samples of the record that it replaces")


def _link(case: Case) -> Said:
    """Finds what check 14 needs in the other hour's own files. An audit finds it in its index instead."""
    links = {"Record": _link_hour_before, "Supplement": _link_original, "Correction": _link_replaced}
    try:
        return links[case.record.TYPE](case)
    except Fault as fault:
        if fault.needs is Known.EVERYTHING and not case.context.has_source:
            return Status.SKIPPED, fault.detail
        raise


def _link_hour_before(case: Case) -> Said:
    assert case.machine
    assert case.context.other_hour
    record, name = case.record, case.record.machine_id
    if record.hour_start == case.machine.first_hour:
        link_record(case.entry(), case.machine, None)
        return lambda: "this is the machine's first hour"
    hour = case.context.other_hour(record.hour_start - HOUR)
    if hour.posted and hour.posted.voided:
        return Status.SKIPPED, f"{hour.bundle.name} is void, so prevHash is not checked"
    before = _posted_record(hour, name)
    link_record(case.entry(), case.machine, before.digest if before else None)
    return lambda: f"prevHash is the hash of the record of {hour.bundle.name}"


def _link_replaced(case: Case) -> Said:
    assert case.context.other_hour
    hour = replace(case.context.other_hour(case.record.hour_start), machines=case.context.machines)
    if hour.posted and hour.posted.voided:
        return lambda: f"{hour.bundle.name} is void, and this restates it"
    if original := _posted_record(hour, case.record.machine_id):
        # Without its samples, only their number is compared.
        with suppress(Fault):
            _samples(original)
    link_correction(case.entry(), original.entry() if original else None)
    assert original
    return lambda: f"it replaces the record of {hour.bundle.name}, which has {words.claim(original.record)}"


def _posted_record(hour: Context, machine_id: str) -> Case | None:
    """Only the record that the chain holds for that hour may count against another."""
    try:
        found = require_entry(hour, machine_id, "chain")
    except Fault:
        return None
    return found if found.record.machine_id == machine_id and found.is_in_tree() else None


def _link_original(case: Case) -> Said:
    assert case.context.other_hour
    if case.evidence is None:
        return Status.SKIPPED, "not reached"
    record = case.claim()[2].record
    hour = replace(case.context.other_hour(record.hour_start), machines=case.context.machines)
    original = Case(record, record.machine_id, hour)
    try:
        _samples(original)
    except Fault:
        # Only the samples that give the original may count against the supplement.
        link_supplement(case.entry(), original.entry())
        raise Fault(Known.EVERYTHING, "chain", "the samples that give the original are not at hand") from None
    original.proof = ProofFile(NO_INDEX, (), ())
    link_supplement(case.entry(), original.entry())
    return lambda: f"its samples go on from the original's {count(record.samples, 'sample')}"


def _tallies(case: Case) -> Said | None:
    """15. The listed meter signed each tally, and gives no hour of a booking two values.

    Each hour's tallies are held against the hour before, so a site's hours together check a whole range.
    """
    if not (case.evidence and (tallies := case.evidence.tallies)):
        return None
    assert case.machine
    context, machine, hour_start = case.context, case.machine, case.record.hour_start
    for number, tally in enumerate(tallies):
        if tally.last_hour > hour_start or not tally.is_of(machine, context.domain):
            detail = f"tally {number} is not one that the listed meter signed for this hour or an earlier one"
            raise Fault(Known.BESIDE, "tallies", detail)

    reaches_back = any(tally.first_hour < hour_start for tally in tallies)
    before = _signed_samples(case, hour_start - HOUR) if reaches_back else None
    # More samples of an unfinished hour may have come late, or been lost.
    whole = {
        each.hour_start: Sums().plus(each.readings).gpu_minutes
        for each in (before, case.evidence)
        if type(each) is Evidence and each.ended
    }
    said: dict[tuple[bytes, int], int] = {}
    for tally in before.tallies if before else ():
        if tally.is_of(machine, context.domain):
            said |= _by_hour(tally)
    for tally in tallies:
        for (holder, hour), minutes in _by_hour(tally).items():
            other = whole[hour].get(holder, 0) if hour in whole else said.setdefault((holder, hour), minutes)
            if other != minutes:
                claim = f"a tally gives {to_hex(holder)[:18]}... {minutes:,} GPU-minutes in {hour_name(hour)}"
                witness = "the samples give" if hour in whole else "another tally gives"
                raise Fault(Known.BESIDE, "tallies", f"{claim}, and {witness} {other:,}")
    if reaches_back and before is None:
        lacking = f"the samples of {hour_name(hour_start - HOUR)} are not at hand"
        return Status.WARNING, f"the tallies' earlier hours are not compared: {lacking}"
    return lambda: "the meter signed each, and none differs from the samples or from another"


def _by_hour(tally: Tally) -> dict[tuple[bytes, int], int]:
    return {(tally.holder, hour): n for hour, n in zip(tally.hours, tally.gpu_minutes, strict=True)}


def _signed_samples(case: Case, hour_start: int) -> Evidence | None:
    """The machine's file of another hour. Its signatures vouch for it, whichever source gave it."""
    assert case.machine
    assert case.context.other_hour
    name = case.record.machine_id
    try:
        evidence = require(Evidence, case.context.other_hour(hour_start), samples_file(name), "tallies")
        require_meter_signature(evidence, case.context.domain, case.machine)
    except (Fault, InvalidSampleError):
        return None
    return evidence if (evidence.machine_id, evidence.hour_start) == (name, hour_start) else None


class _Step(NamedTuple):
    name: str
    # None if the check does not apply.
    run: Callable[[Case], Said | None]


_OF_A_SUPPLEMENT = tuple(
    _Step(run.__name__.lstrip("_"), run)
    for run in (
        *(_rules, _machine, _ceiling, _adds, _posted, _signature, _proof, _original, _together),
        *(_contract, _custodian, _leases, _samples, _link, _tallies),
    )
)
_OF_A_RECORD = tuple(step for step in _OF_A_SUPPLEMENT if step.name not in ("adds", "original", "together"))
# The Ledger does not know corrections.
_OF_A_CORRECTION = tuple(step for step in _OF_A_RECORD if step.name not in ("contract", "tallies"))
_STOPS = frozenset(step.name for step in _OF_A_SUPPLEMENT[:9])


def _steps(case: Case) -> tuple[_Step, ...]:
    if isinstance(case.record, Correction):
        return _OF_A_CORRECTION
    return _OF_A_SUPPLEMENT if isinstance(case.record, SignedSupplement) else _OF_A_RECORD


def run_checks(case: Case) -> Case:
    """Makes those that are neither left out nor made already."""
    leave_out, results = case.context.leave_out, case.results
    for name, run in _steps(case):
        if name in leave_out or name in results or (case.stop and not _goes_on(case, name, case.stop)):
            continue
        try:
            results[name] = run(case)
        except Fault as fault:
            results[name] = case.faults[name] = fault.with_traceback(None)
            case.stop = fault if name in _STOPS else case.stop
    return case


def _goes_on(case: Case, name: str, stop: Fault) -> bool:
    """Withholding a posted record's other files does not hide a broken link."""
    if name == "link" and stop.needs < Known.EVERYTHING and case.status(stop) is Status.UNKNOWN:
        return case.in_tree
    return name == "contract"


def checklist(case: Case) -> Iterator[Check]:
    """What `run_checks` found, in words."""
    for name, _ in _steps(case):
        match case.results.get(name):
            case Fault() as fault:
                yield Check(name, case.status(fault), fault.detail)
            case (status, detail):
                yield Check(name, status, detail)
            case None if name in _STOPS:
                yield Check(name, Status.SKIPPED, "not reached")
            case said if callable(said):
                yield Check(name, Status.PASSED, said())
