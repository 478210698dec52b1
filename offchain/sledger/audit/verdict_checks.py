"""A verdict as a checklist. The deciding is `protocol.verdicts`'s; this only puts it in words."""

from collections.abc import Iterator

from sledger.audit.report import Check, Status
from sledger.audit.words import count, money
from sledger.protocol.fields import to_hex
from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import SignedRecord, charge_down
from sledger.protocol.units import HOUR, MAX_RATE, MINUTE, format_time
from sledger.protocol.verdicts import Verdict, energy_ceiling, usage_ceiling

# Each line of the checklist, and the last verdict that it stands for.
_LINES = {
    "rules": Verdict.WrongGross,
    "machine": Verdict.MachineNotListed,
    "ceiling": Verdict.AboveCeiling,
    "posted": Verdict.HourVoid,
    "signature": Verdict.WrongSigner,
    "proof": Verdict.BadProof,
}


def verdict_checks(
    verdict: Verdict, record: SignedRecord, machine: Machine | None, hour: PostedHour | None
) -> Iterator[Check]:
    failed = False
    for name, last in _LINES.items():
        if failed:
            yield Check(name, Status.SKIPPED, "not reached")
        elif Verdict.Valid < verdict <= last:
            failed = True
            yield Check(name, Status.FAILED, _failure(verdict, record, machine, hour))
        elif name == "posted":
            yield posted_check(record.hour_start, hour)
        else:
            yield Check(name, Status.PASSED, _success(name, record, machine, hour))


def posted_check(hour_start: int, hour: PostedHour | None) -> Check:
    if hour is None:
        return Check("posted", Status.FAILED, "the Ledger has no root for this site and hour, or none yet")
    when = format_time(hour.posted_at)
    if hour.voided:
        return Check(
            "posted", Status.FAILED, f"the hour is void: {hour.key} posted it at {when} and was revoked"
        )
    if hour.late:
        delay = count((hour.posted_at - hour_start - HOUR) // MINUTE, "minute")
        return Check("posted", Status.WARNING, f"posted late, at {when}, {delay} after the hour")
    return Check("posted", Status.PASSED, f"posted at {when} and not void")


def _success(name: str, record: SignedRecord, machine: Machine | None, hour: PostedHour | None) -> str:
    if name == "rules":
        return "the fields are within their limits, and the gross follows from time and rate"
    assert machine is not None
    if name == "machine":
        return f"listed at {record.site} in this hour, with {count(machine.gpus, 'GPU')}"
    if name == "ceiling":
        return _ceiling(record, machine, "within")
    assert hour is not None
    if name == "signature":
        return f"signed by {hour.key}, which posted the hour"
    root, records = to_hex(hour.summary.root)[:18], count(hour.summary.record_count, "record")
    return f"leads to the root {root}... of {records}"


def _failure(verdict: Verdict, record: SignedRecord, machine: Machine | None, hour: PostedHour | None) -> str:
    if verdict is Verdict.AboveCeiling and machine:
        return _ceiling(record, machine, "above")
    if verdict in (Verdict.HourNotPosted, Verdict.HourVoid):
        return posted_check(record.hour_start, hour).detail
    if verdict is Verdict.WrongSigner and hour:
        return f"{hour.key} posted the hour and did not sign this: a field was changed, or another key signed"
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
        Verdict.BadProof: "it does not lead to the root: the record or its proof is not the one posted",
    }[verdict]


def _ceiling(record: SignedRecord, machine: Machine, relation: str) -> str:
    ceiling, samples = usage_ceiling(record.samples, machine.gpus), count(record.samples, "sample")
    return f"{record.gpu_seconds:,} GPU-seconds are {relation} the ceiling of {ceiling:,} for {samples}"
