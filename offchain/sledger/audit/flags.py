"""Warnings about what the samples show, each with its evidence. None changes a bill."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, compress, groupby
from pathlib import Path
from statistics import median_low
from typing import Annotated, Literal

from pydantic import Field

from sledger.protocol.billing import Evidence, LateEvidence
from sledger.protocol.listings import Machine
from sledger.protocol.samples import Readings
from sledger.protocol.units import SAMPLES_PER_HOUR, count
from sledger.system.config import Section, read_toml

_Positive = Annotated[int, Field(strict=True, gt=0)]


class GpuModel(Section):
    names: tuple[Annotated[str, Field(min_length=1)], ...]
    limit_watts: _Positive
    idle_watts: _Positive
    least_watts: _Positive
    host_watts: _Positive
    hot_celsius: _Positive
    reason: str


class GpuModels(Section):
    version: Literal[1]
    model: tuple[GpuModel, ...]

    def find(self, listed: str) -> GpuModel | None:
        return next((model for model in self.model if _is_named(listed, model.names)), None)


@lru_cache(4096)
def _is_named(listed: str, names: tuple[str, ...]) -> bool:
    return any(
        re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", listed, re.IGNORECASE) for name in names
    )


def read_models(path: Path | None = None) -> GpuModels:
    return read_toml(GpuModels, path or Path(__file__).with_name("gpu_models.toml"))


# Loading a model or saving a checkpoint leaves a GPU idle for less.
_LASTING_MINUTES = 15
_IDLE_ACTIVITY, _FULL_ACTIVITY = 5, 90
# An outlet and a GPU are read at different instants, and neither is exact.
_TOLERANCE_PERCENT = 10

Flag = tuple[str, str]

_MEANINGS = {
    "idle": "billed and idle, though an idle GPU may still be reserved",
    "spinning": "full activity at idle power, as from a kernel that only spins",
    "unbilled": "working, but not billed",
    "unobserved": "billed with too little telemetry to tell work from idling",
    "fault": "reported as faulty or missing",
    "ecc": "uncorrected memory errors",
    "heat": "running hot",
}


def raise_flags(evidence: Evidence, machine: Machine, models: GpuModels) -> Iterator[Flag]:
    samples, readings, model = evidence.samples, evidence.readings, models.find(machine.model)
    taken = len(samples) + (evidence.after_count if isinstance(evidence, LateEvidence) else 0)
    if evidence.ended and taken < SAMPLES_PER_HOUR:
        yield "missed", f"the meter took {count(taken, 'sample')} of 60, and the rest are not billed"
    if opened := list(compress(readings.minutes, readings.intrusions)):
        yield "intrusion", f"the chassis was open in {count(len(opened), 'sample')}, from minute {opened[0]}"
    if not samples:
        return

    billed = billed_gpus(evidence, machine.gpus)
    found: dict[str, list[str]] = {}
    for position, cause, seen in chain(
        _of_health(readings, machine.gpus, model), _of_work(billed, readings, machine.gpus, model)
    ):
        found.setdefault(cause, []).append(f"GPU {position} {seen}")
    for cause, each in found.items():
        more = f"; and {count(len(each) - 3, 'more GPU')}" if len(each) > 3 else ""
        yield cause, f"{_MEANINGS[cause]}: {'; '.join(each[:3])}{more}"
    yield from _of_outlet(billed, readings, machine, model)


def billed_gpus(evidence: Evidence, gpus: int) -> list[bool]:
    """Sample by sample, then GPU by GPU."""
    billed: list[bool] = []
    for holders, length in evidence.readings.holders:
        paying = {gpu for holder, held in holders.items() if holder in evidence.contracts for gpu in held}
        billed += [position in paying for position in range(gpus)] * length
    return billed


def _of_health(readings: Readings, gpus: int, model: GpuModel | None) -> Iterator[tuple[int, str, str]]:
    """Each GPU is looked at only if the whole machine's readings show something."""
    for position in range(gpus) if readings.health.count("ok") < len(readings.health) else ():
        health = readings.health[position::gpus]
        if bad := health.count("fault") + health.count("missing"):
            yield position, "fault", f"in {count(bad, 'sample')}"
    for position in range(gpus) if any(readings.ecc_errors) else ():
        if errors := _highest(readings.ecc_errors[position::gpus]):
            yield position, "ecc", f"has had {errors:,} since its driver started"
    if model and _highest(readings.celsius) >= model.hot_celsius:
        for position in range(gpus):
            if (hottest := _highest(readings.celsius[position::gpus])) >= model.hot_celsius:
                yield position, "heat", f"reached {hottest} °C"


def _highest(values: Iterable[int | None]) -> int:
    return max(filter(None, set(values)), default=0)


def _of_work(
    billed: list[bool], readings: Readings, gpus: int, model: GpuModel | None
) -> Iterator[tuple[int, str, str]]:
    if model is None:
        return
    activity, watts = readings.activity, readings.watts

    def state_at(place: int) -> str | None:
        return _state(billed[place], activity[place], watts[place], model)

    # Any 15 samples in a row include a 15th one and the 7th before or after it, so most need no look.
    step, reach, suspects = _LASTING_MINUTES * gpus, _LASTING_MINUTES // 2 * gpus, set()
    for start in range(step - gpus, len(billed), step):
        for place in range(start, start + gpus):
            if (state := state_at(place)) and (
                state == state_at(place - reach)
                or (place + reach < len(billed) and state == state_at(place + reach))
            ):
                suspects.add(place - start)
    for position in sorted(suspects):
        places = range(position, len(billed), gpus)
        longest: dict[str, list[int]] = {}
        for state, group in groupby(places, state_at):
            if state and len(run := list(group)) >= max(_LASTING_MINUTES, len(longest.get(state, ()))):
                longest[state] = run
        for state, run in longest.items():
            typical = [_typical(values[place] for place in run) for values in (activity, watts)]
            seen = "" if state == "unobserved" else " at {}% and {} W".format(*typical)
            yield position, state, f"for {len(run)} minutes{seen}"


def _state(billed: bool, activity: int | None, watts: int | None, model: GpuModel) -> str | None:
    """Power decides, since one reading of activity misses bursty work and costs nothing to fake."""
    if watts is not None and watts > model.idle_watts:
        return None if billed else "unbilled"
    if not billed:
        return None
    if watts is None or activity is None:
        return "unobserved"
    return "idle" if activity <= _IDLE_ACTIVITY else "spinning" if activity >= _FULL_ACTIVITY else None


def _typical(values: Iterable[int | None]) -> int | str:
    seen = [value for value in values if value is not None]
    return median_low(seen) if seen else "?"


def _of_outlet(
    billed: list[bool], readings: Readings, machine: Machine, model: GpuModel | None
) -> Iterator[Flag]:
    samples = readings.outlet_watts
    metered = [watts for watts in samples if watts is not None]
    if len(samples) - len(metered) >= _LASTING_MINUTES:
        yield (
            "unmetered",
            f"{len(samples) - len(metered)} samples have no watts, so the energy is understated",
        )
    if len(metered) < _LASTING_MINUTES:
        return

    gpu_watts = readings.watts
    if len(metered) < len(samples):
        is_metered = [watts is not None for watts in samples for _ in range(machine.gpus)]
        billed, gpu_watts = list(compress(billed, is_metered)), list(compress(gpu_watts, is_metered))
    outlet, gpu_minutes, own = sum(metered), billed.count(True), sum(filter(None, gpu_watts))
    mean = outlet // len(metered)
    if 100 * outlet < (100 - _TOLERANCE_PERCENT) * own:
        yield "outlet", f"the outlet gave {mean:,} W, and the GPUs alone drew {own // len(metered):,} W"
    if model is None:
        return
    usage = f"{outlet // 60:,} Wh for {gpu_minutes / 60:.1f} GPU-hours"
    peak = machine.gpus * model.limit_watts + model.host_watts
    if outlet < gpu_minutes * model.least_watts:
        yield (
            "energy",
            f"{usage} is too little: work on this model takes {model.least_watts} Wh a GPU-hour or more",
        )
    elif 100 * mean > (100 + _TOLERANCE_PERCENT) * peak:
        yield "energy", f"{usage} is too much: that is {mean:,} W, and such a machine peaks near {peak:,} W"
