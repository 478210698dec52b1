"""Warnings about what the samples show, each with its evidence. None changes a bill."""

import re
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, groupby
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from sledger.protocol.billing import Evidence, LateEvidence
from sledger.protocol.listings import Machine
from sledger.protocol.samples import Sample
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
        def is_named(name: str) -> bool:
            return bool(re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", listed, re.IGNORECASE))

        return next((model for model in self.model if any(map(is_named, model.names))), None)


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
    "unbilled": "at work and not billed",
    "unobserved": "billed with too little telemetry to tell work from idling",
    "fault": "reported as faulty or missing",
    "ecc": "uncorrected memory errors",
    "heat": "running hot",
}


class _Gpu(NamedTuple):
    """One GPU's readings, minute by minute."""

    billed: Sequence[bool]
    activity: Sequence[Any]
    watts: Sequence[Any]
    celsius: Sequence[Any]
    health: Sequence[Any]
    ecc_errors: Sequence[Any]


def raise_flags(evidence: Evidence, machine: Machine, models: GpuModels) -> Iterator[Flag]:
    samples, model = evidence.samples, models.find(machine.model)
    taken = len(samples) + (evidence.after_count if isinstance(evidence, LateEvidence) else 0)
    if evidence.ended and taken < SAMPLES_PER_HOUR:
        yield "missed", f"the meter took {count(taken, 'sample')} of 60, and the rest are not billed"
    if opened := [sample.minute for sample in samples if sample.intrusion]:
        yield "intrusion", f"the chassis was open in {count(len(opened), 'sample')}, from minute {opened[0]}"
    if not samples:
        return

    billed = list(billed_gpus(evidence, machine.gpus))
    by_gpu = zip(zip(*billed, strict=True), zip(*[each.gpus for each in samples], strict=True), strict=True)
    gpus = [_Gpu(mask, *zip(*readings, strict=True)) for mask, readings in by_gpu]
    found: dict[str, list[str]] = {}
    for position, gpu in enumerate(gpus):
        for cause, evidence_of_it in _of_gpu(gpu, model):
            found.setdefault(cause, []).append(f"GPU {position} {evidence_of_it}")
    for cause, each in found.items():
        more = f"; and {count(len(each) - 3, 'more GPU')}" if len(each) > 3 else ""
        yield cause, f"{_MEANINGS[cause]}: {'; '.join(each[:3])}{more}"
    yield from _of_outlet(samples, gpus, machine, model)


def billed_gpus(evidence: Evidence, gpus: int) -> Iterator[list[bool]]:
    for holders, run in groupby(sample.holders for sample in evidence.samples):
        paying = {gpu for holder, held in holders.items() if holder in evidence.contracts for gpu in held}
        yield from [[position in paying for position in range(gpus)]] * len(list(run))


def _of_gpu(gpu: _Gpu, model: GpuModel | None) -> Iterator[Flag]:
    if bad := gpu.health.count("fault") + gpu.health.count("missing"):
        yield "fault", f"in {count(bad, 'sample')}"
    if any(gpu.ecc_errors):
        yield "ecc", f"has had {max(filter(None, gpu.ecc_errors)):,} since its driver started"
    if model is None:
        return
    if (hottest := max(filter(None, gpu.celsius), default=0)) >= model.hot_celsius:
        yield "heat", f"reached {hottest} °C"
    # The usual GPU is billed and at work all hour, and needs no look at each minute.
    if (
        all(gpu.billed)
        and None not in gpu.watts
        and bisect(sorted(gpu.watts), model.idle_watts) < _LASTING_MINUTES
    ):
        return

    states = [_state(*minute, model) for minute in zip(gpu.billed, gpu.activity, gpu.watts, strict=True)]
    longest: dict[str, list[int]] = {}
    for state, run in groupby(range(len(states)), states.__getitem__):
        if state and len(places := list(run)) >= max(_LASTING_MINUTES, len(longest.get(state, ()))):
            longest[state] = places
    for state, places in longest.items():
        typical = [_typical(values[place] for place in places) for values in (gpu.activity, gpu.watts)]
        readings = "" if state == "unobserved" else " at {}% and {} W".format(*typical)
        yield state, f"for {len(places)} minutes{readings}"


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
    samples: Sequence[Sample], gpus: Sequence[_Gpu], machine: Machine, model: GpuModel | None
) -> Iterator[Flag]:
    is_metered = [sample.watts is not None for sample in samples]
    metered = [sample.watts for sample in samples if sample.watts is not None]
    if len(samples) - len(metered) >= _LASTING_MINUTES:
        yield (
            "unmetered",
            f"{len(samples) - len(metered)} samples have no watts, so the energy is understated",
        )
    if len(metered) < _LASTING_MINUTES:
        return

    outlet, gpu_minutes = sum(metered), sum(sum(compress(gpu.billed, is_metered)) for gpu in gpus)
    own = sum(sum(filter(None, compress(gpu.watts, is_metered))) for gpu in gpus)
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
