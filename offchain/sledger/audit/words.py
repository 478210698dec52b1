"""What the checks say, in words."""

from collections.abc import Sequence
from decimal import ROUND_DOWN, Decimal

from sledger.bundles.layout import Bundle, Hour, bundle_of
from sledger.protocol.fields import to_hex
from sledger.protocol.listings import Machine, PostedHour, Summary, summarise
from sledger.protocol.records import LeaseLine, Record, SignedRecord, charge_down
from sledger.protocol.units import HOUR, MAX_RATE, MINUTE, count, format_time, hour_name, money
from sledger.protocol.verdicts import Verdict, energy_ceiling, usage_ceiling


def noun(bundle: Bundle) -> str:
    return "hour" if isinstance(bundle, Hour) else "batch"


def some(problems: Sequence[str]) -> str:
    return "; ".join(problems[:5]) + (f"; and {len(problems) - 5:,} more" if len(problems) > 5 else "")


def unread_since(first: int) -> str:
    return (
        f"batch {first} was posted later and could not be read, "
        "so a correction may have changed these hours since"
    )


def posted(site: str, first_hour: int, next_hour: int) -> str:
    if first_hour >= next_hour:
        return f"{site} has posted no hour yet."
    return f"{site} has posted {hour_name(first_hour)} to {hour_name(next_hour - HOUR)}, in UTC."


def post(bundle: Bundle, posted: PostedHour | None) -> str:
    if posted is None:
        return f"the Ledger has no such {noun(bundle)}: it is not posted yet, or the RPC endpoint is behind"
    when = format_time(posted.posted_at)
    if posted.voided:
        return f"the {noun(bundle)} is void: {posted.key} posted it at {when} and was revoked"
    if posted.late and isinstance(bundle, Hour):
        delay = count((posted.posted_at - bundle.start - HOUR) // MINUTE, "minute")
        return f"posted late, at {when}, {delay} after the hour"
    return f"posted at {when} and not void"


def refusal(
    verdict: Verdict, record: SignedRecord, machine: Machine | None, posted: PostedHour | None
) -> str:
    if verdict is Verdict.AboveCeiling:
        return ceiling(record, machine, "above")
    if verdict in (Verdict.HourNotPosted, Verdict.HourVoid):
        return post(bundle_of(record), posted)
    if verdict is Verdict.WrongSigner and posted:
        poster = f"{posted.key} posted the {noun(bundle_of(record))}"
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
        Verdict.NothingAdded: "a supplement needs a sample, and it adds none",
        Verdict.WrongOriginal: "the record in its proof file is of another machine or hour, "
        "or its hash is not prevHash",
    }[verdict]


def ceiling(record: Record, machine: Machine | None, relation: str) -> str:
    most, samples = (
        usage_ceiling(record.samples, machine.gpus if machine else 0),
        count(record.samples, "sample"),
    )
    return f"{record.gpu_seconds:,} GPU-seconds are {relation} the ceiling of {most:,} for {samples}"


def claim(record: Record) -> str:
    usage = f"{record.gpu_seconds:,} GPU-seconds for {money(record.gross_usdc)} and {record.energy_wh:,} Wh"
    return f"{usage} in {count(record.samples, 'sample')}"


def arithmetic(record: Record, gpus: int | None) -> str:
    seconds, rate = record.gpu_seconds, record.rate_usdc_per_gpu_hour
    share = f"{_quotient(100 * seconds, gpus * HOUR, 1)}% of {count(gpus, 'GPU')}, " if gpus else ""
    due = charge_down(seconds, rate)
    claim = "" if due == record.gross_usdc else f", not the {money(record.gross_usdc)} claimed"
    return (
        f"{seconds:,} GPU-seconds are {_quotient(seconds, HOUR, 4)} GPU-hours, {share}"
        f"which at {money(rate)} make {money(due)}{claim}. {_energy(record.energy_wh)}"
    )


def line_rent(line: LeaseLine) -> str:
    charge = charge_down(line.gpu_seconds, line.rate_usdc_per_gpu_hour)
    return f"tenant {to_hex(line.tenant_ref)[:10]}... has {money(charge)} of rent"


def part(opening: str, record: Record, gpus: int | None) -> str:
    """Of a supplement, a correction or their original."""
    return f"{opening} {count(record.samples, 'sample')}: {arithmetic(record, gpus)}"


def together(original: Record, supplement: Record) -> str:
    both = summarise([original, supplement], b"", b"")
    return f"Together: {_totals(both, 'in ' + count(original.samples + supplement.samples, 'sample'))}"


def totals(summary: Summary, noun: str) -> str:
    if noun == "record":
        return _totals(summary, f"on {count(summary.record_count, 'machine')}")
    return _totals(summary, f"in {count(summary.record_count, noun)}")


def _totals(summary: Summary, where: str) -> str:
    return (
        f"{summary.gpu_seconds:,} GPU-seconds {where} are "
        f"{_quotient(summary.gpu_seconds, HOUR, 4)} GPU-hours, and make {money(summary.gross_usdc)}. "
        f"{_energy(summary.energy_wh)}"
    )


def _energy(watt_hours: int) -> str:
    # A record has 0 for a machine whose power is not measured.
    return f"Energy: {_quotient(watt_hours, 1000, 3)} kWh." if watt_hours else "No energy was recorded."


def _quotient(dividend: int, divisor: int, places: int) -> str:
    shown = (Decimal(dividend) / divisor).quantize(Decimal(10) ** -places, ROUND_DOWN)
    return f"{'' if shown * divisor == dividend else 'about '}{shown.normalize():,f}"
