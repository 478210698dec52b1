"""A verdict as a checklist. The deciding is `protocol.verdicts`'s; this only puts it in words."""

from collections.abc import Iterator, Mapping, Sequence

from sledger.audit.report import Check, Status
from sledger.audit.words import noun
from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.protocol.fields import to_hex
from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import SignedRecord, SignedSupplement, charge_down
from sledger.protocol.units import HOUR, MAX_RATE, MINUTE, count, format_time, money
from sledger.protocol.verdicts import Verdict, energy_ceiling, usage_ceiling

# The line of the checklist that each verdict fails. The others fail `rules`.
_LINES = {
    Verdict.MachineNotListed: "machine",
    Verdict.AboveCeiling: "ceiling",
    Verdict.NothingAdded: "adds",
    Verdict.HourNotPosted: "posted",
    Verdict.HourVoid: "posted",
    Verdict.BatchNotPosted: "posted",
    Verdict.BatchVoid: "posted",
    Verdict.MalformedSignature: "signature",
    Verdict.WrongSigner: "signature",
    Verdict.BadProof: "proof",
    Verdict.WrongOriginal: "original",
    Verdict.OriginalInvalid: "original",
    Verdict.TooManyTogether: "together",
}
_OF_A_RECORD = ("rules", "machine", "ceiling", "posted", "signature", "proof")
_OF_A_SUPPLEMENT = (
    "rules",
    "machine",
    "ceiling",
    "adds",
    "posted",
    "signature",
    "proof",
    "original",
    "together",
)


def bundle_of(record: SignedRecord) -> Bundle:
    if isinstance(record, SignedSupplement):
        return Batch(record.site, record.batch)
    return Hour(record.site, record.hour_start)


def record_checklist(
    verdict: Verdict, record: SignedRecord, machine: Machine | None, hour: PostedHour | None
) -> Iterator[Check]:
    return _checklist(_OF_A_RECORD, verdict, record, machine, hour, {})


def supplement_checklist(
    verdict: Verdict,
    supplement: SignedSupplement,
    machine: Machine | None,
    batch: PostedHour | None,
    original: SignedRecord,
    of_original: Verdict,
    hour: PostedHour | None,
) -> Iterator[Check]:
    if verdict is Verdict.WrongOriginal:
        about = "the record in its proof file is of another machine or hour, or its hash is not prevHash"
    elif verdict is Verdict.OriginalInvalid:
        why = failure_words(of_original, original, machine, hour)
        about = f"the original fails with {of_original.name}: {why}"
    else:
        about = "prevHash is the hash of this machine's record of the hour, which verifies"
    total = original.samples + supplement.samples
    words = {
        "adds": f"it adds {count(supplement.samples, 'sample')}",
        "original": about,
        "together": f"the two have {count(total, 'sample')}, and an hour has 60",
    }
    return _checklist(_OF_A_SUPPLEMENT, verdict, supplement, machine, batch, words)


def posted_check(bundle: Bundle, post: PostedHour | None) -> Check:
    what = noun(bundle)
    if post is None:
        return Check("posted", Status.FAILED, f"the Ledger has no root for this site and {what}, or none yet")
    when = format_time(post.posted_at)
    if post.voided:
        return Check(
            "posted", Status.FAILED, f"the {what} is void: {post.key} posted it at {when} and was revoked"
        )
    if post.late and isinstance(bundle, Hour):
        delay = count((post.posted_at - bundle.start - HOUR) // MINUTE, "minute")
        return Check("posted", Status.WARNING, f"posted late, at {when}, {delay} after the hour")
    return Check("posted", Status.PASSED, f"posted at {when} and not void")


def _checklist(
    names: Sequence[str],
    verdict: Verdict,
    record: SignedRecord,
    machine: Machine | None,
    post: PostedHour | None,
    words: Mapping[str, str],
) -> Iterator[Check]:
    """`words` has the details of those lines that only a supplement has, passed or failed."""
    failing = len(names) if verdict is Verdict.Valid else names.index(_LINES.get(verdict, "rules"))
    for place, name in enumerate(names):
        if place > failing:
            yield Check(name, Status.SKIPPED, "not reached")
        elif place == failing:
            yield Check(name, Status.FAILED, words.get(name) or failure_words(verdict, record, machine, post))
        elif name == "posted":
            yield posted_check(bundle_of(record), post)
        else:
            yield Check(name, Status.PASSED, words.get(name) or _success(name, record, machine, post))


def _success(name: str, record: SignedRecord, machine: Machine | None, post: PostedHour | None) -> str:
    if name == "rules":
        return "the fields are within their limits, and the gross follows from time and rate"
    assert machine is not None
    if name == "machine":
        return f"listed at {record.site} in this hour, with {count(machine.gpus, 'GPU')}"
    if name == "ceiling":
        return _ceiling(record, machine, "within")
    assert post is not None
    if name == "signature":
        return f"signed by {post.key}, which posted the {noun(bundle_of(record))}"
    root, records = to_hex(post.summary.root)[:18], count(post.summary.record_count, record.TYPE.lower())
    return f"leads to the root {root}... of {records}"


def failure_words(
    verdict: Verdict, record: SignedRecord, machine: Machine | None, post: PostedHour | None
) -> str:
    if verdict is Verdict.AboveCeiling and machine:
        return _ceiling(record, machine, "above")
    if _LINES.get(verdict) == "posted":
        return posted_check(bundle_of(record), post).detail
    if verdict is Verdict.WrongSigner and post:
        poster = f"{post.key} posted the {noun(bundle_of(record))}"
        return f"{poster} and did not sign this: a field was changed, or another key signed"
    due = charge_down(record.gpu_seconds, record.rate_usdc_per_gpu_hour)
    return {
        Verdict.WrongVersion: f"version is {record.version}, and this Ledger knows only 1",
        Verdict.PartialHour: "hourStart is not on a whole hour",
        Verdict.TooManySamples: f"it claims {record.samples} samples, and an hour has 60",
        Verdict.PartialMinute: f"{record.gpu_seconds:,} GPU-seconds are not whole minutes",
        Verdict.RateAboveLimit: f"the rate is above the limit of {money(MAX_RATE)}",
        Verdict.EnergyAboveLimit: f"the energy is above the {energy_ceiling(record.samples):,} Wh possible",
        Verdict.WrongGross: f"the gross is {money(record.gross_usdc)}, and time and rate make {money(due)}",
        Verdict.MachineNotListed: f"the Registry does not list it at {record.site} in this hour",
        Verdict.MalformedSignature: "it is not a signature of 65 bytes with a low s and a v of 27 or 28",
        Verdict.BadProof: "it does not lead to the root: this file or its proof is not the one posted",
    }[verdict]


def _ceiling(record: SignedRecord, machine: Machine, relation: str) -> str:
    ceiling, samples = usage_ceiling(record.samples, machine.gpus), count(record.samples, "sample")
    return f"{record.gpu_seconds:,} GPU-seconds are {relation} the ceiling of {ceiling:,} for {samples}"
