"""A record's numbers in words."""

from decimal import ROUND_DOWN, Decimal

from sledger.bundles.layout import Bundle, Hour
from sledger.protocol.fields import to_hex
from sledger.protocol.listings import Summary, summarise
from sledger.protocol.records import LeaseLine, Record, charge_down
from sledger.protocol.units import HOUR, count, money


def noun(bundle: Bundle) -> str:
    return "hour" if isinstance(bundle, Hour) else "batch"


def record_arithmetic(record: Record, gpus: int | None) -> str:
    seconds, rate = record.gpu_seconds, record.rate_usdc_per_gpu_hour
    share = f"{_quotient(100 * seconds, gpus * HOUR, 1)}% of {count(gpus, 'GPU')}, " if gpus else ""
    due = charge_down(seconds, rate)
    claim = "" if due == record.gross_usdc else f", not the {money(record.gross_usdc)} claimed"
    return (
        f"{seconds:,} GPU-seconds are {_quotient(seconds, HOUR, 4)} GPU-hours, {share}"
        f"which at {money(rate)} make {money(due)}{claim}. {_energy(record.energy_wh)}"
    )


def line_owed(line: LeaseLine) -> str:
    charge = charge_down(line.gpu_seconds, line.rate_usdc_per_gpu_hour)
    return f"{to_hex(line.tenant_ref)[:10]}... owes {money(charge)}"


def supplement_arithmetic(supplement: Record, gpus: int | None) -> str:
    return (
        f"This supplement adds {count(supplement.samples, 'sample')}: {record_arithmetic(supplement, gpus)}"
    )


def original_arithmetic(original: Record, gpus: int | None) -> str:
    return f"The original has {count(original.samples, 'sample')}: {record_arithmetic(original, gpus)}"


def together_arithmetic(original: Record, supplement: Record) -> str:
    both = summarise([original, supplement], b"", b"")
    return f"Together: {_totals(both, 'in ' + count(original.samples + supplement.samples, 'sample'))}"


def bundle_arithmetic(bundle: Bundle, summary: Summary) -> str:
    if isinstance(bundle, Hour):
        return _totals(summary, f"on {count(summary.record_count, 'machine')}")
    return _totals(summary, f"in {count(summary.record_count, 'supplement')}")


def _totals(summary: Summary, where: str) -> str:
    return (
        f"{summary.gpu_seconds:,} GPU-seconds {where} are "
        f"{_quotient(summary.gpu_seconds, HOUR, 4)} GPU-hours, and make {money(summary.gross_usdc)}. "
        f"{_energy(summary.energy_wh)}"
    )


def _energy(watt_hours: int) -> str:
    return f"Energy: {_quotient(watt_hours, 1000, 3)} kWh."


def _quotient(dividend: int, divisor: int, places: int) -> str:
    shown = (Decimal(dividend) / divisor).quantize(Decimal(10) ** -places, ROUND_DOWN)
    return f"{'' if shown * divisor == dividend else 'about '}{shown.normalize():,f}"
