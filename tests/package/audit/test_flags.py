"""The H200's trace is a recording. Every other reading here is made up."""

import csv
from dataclasses import replace
from itertools import accumulate

import pytest

from sledger.audit.flags import raise_flags, read_models
from sledger.devices.gpus import GpuReading, GpuTracker
from sledger.protocol.billing import Evidence, Terms
from sledger.protocol.listings import Machine
from sledger.protocol.samples import GpuSample, Sample
from tests.support.shared import shared

HOLDER = b"\1" * 32
BUSY, IDLE = GpuSample(97, 340, 61, "ok", 0), GpuSample(0, 36, 33, "ok", 0)


def hour(gpus=(BUSY,) * 8, watts=3412, billed=range(8), minutes=range(60)):
    holders = {HOLDER: tuple(billed)} if billed else {}
    return [Sample(minute, watts, watts and "pdu", False, holders, tuple(gpus)) for minute in minutes]


def flags(samples, model="NVIDIA L40S"):
    machine = Machine("sled", "IAD-4", len(samples[0].gpus), 0, None, "in-service", model, ())
    evidence = Evidence(1, "sled", 0, True, None, {HOLDER: Terms(HOLDER, 1)}, tuple(samples))
    return dict(raise_flags(evidence, machine, read_models()))


def with_first(gpu, **options):
    return hour((gpu, *[BUSY] * 7), **options)


@pytest.mark.parametrize(
    ("phase", "expected"),
    [("idle", ["idle"]), ("resident", ["idle"]), ("spin", ["spinning"]), ("matmul", []), ("bursty", [])],
)
@pytest.mark.parametrize("offset", range(5))
def test_flags__an_hour_of_one_recorded_phase__mark_idling_and_spinning_and_not_work(phase, expected, offset):
    with shared("devices/nvml/h200-trace.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["phase"] == phase][1:]
    # The phase in a loop, read once a minute as the meter reads it.
    rises = [int(b["energy_mj"]) - int(a["energy_mj"]) for a, b in zip(rows, rows[1:], strict=False)]  # noqa: RUF007
    counter, tracker = list(accumulate(rises[n % len(rises)] for n in range(3700))), GpuTracker(["gpu"])
    samples = []
    for minute in range(60):
        second = 60 * minute + offset
        row = rows[second % len(rises)]
        watts, activity = int(row["power_mw"]) / 1000, int(row["util_gpu_pct"])
        reading = GpuReading("gpu", watts, counter[second], activity, int(row["temp_c"]), 0, "ok")
        (gpu,) = tracker.sample([reading], second)
        samples.append(Sample(minute, gpu.watts + 400, "pdu", False, {HOLDER: (0,)}, (gpu,)))

    assert list(flags(samples, "NVIDIA H200")) == expected


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (hour(minutes=range(36)) + hour((*[BUSY] * 7, IDLE), billed=range(7), minutes=range(36, 60)), []),
        (hour([IDLE] * 8, 800, billed=()), []),
        (hour([IDLE] * 8, 800), ["idle", "energy"]),
        (with_first(IDLE, minutes=range(14)) + hour(minutes=range(14, 60)), []),
        (with_first(IDLE, minutes=range(15)) + hour(minutes=range(15, 60)), ["idle"]),
        (with_first(IDLE._replace(activity=100)), ["spinning"]),
        (with_first(GpuSample(None, None, None, None, None)), ["unobserved"]),
        (with_first(IDLE._replace(activity=None)), ["unobserved"]),
        (with_first(BUSY._replace(activity=None)), []),
        (hour(billed=range(7)), ["unbilled"]),
        (hour(watts=2000), ["outlet"]),
        (hour(watts=4300), ["energy"]),
        (hour(watts=None), ["unmetered"]),
        (with_first(BUSY._replace(ecc_errors=2, health="fault")), ["fault", "ecc"]),
        (with_first(BUSY._replace(celsius=90)), ["heat"]),
        ([replace(sample, intrusion=sample.minute == 7) for sample in hour()], ["intrusion"]),
        (hour(minutes=range(57)), ["missed"]),
    ],
)
def test_flags__each_condition__raises_its_own(samples, expected):
    assert list(flags(samples)) == expected


def test_flags__give_their_evidence():
    found = flags(hour([IDLE] * 8, 800))

    assert "GPU 0 for 60 minutes at 0% and 36 W; " in found["idle"]
    assert found["energy"].startswith("800 Wh for 8.0 GPU-hours is too little")


@pytest.mark.parametrize(
    ("listed", "limit"),
    [
        ("NVIDIA H100 80GB HBM3", 700),
        ("nvidia h100 pcie", 400),
        ("NVIDIA A100-SXM4-80GB", 400),
        ("L4", 72),
        ("GH200", None),
    ],
)
def test_models__listed_name__finds_its_own_or_none(listed, limit):
    assert getattr(read_models().find(listed), "limit_watts", None) == limit


@pytest.mark.parametrize("minutes", [14, 15])
def test_flags__idle_minutes_anywhere_in_the_hour__count_from_15_in_a_row(minutes):
    busy, idle = hour(), hour((*[BUSY] * 7, IDLE))

    raised = {
        "idle" in flags(busy[:n] + idle[n : n + minutes] + busy[n + minutes :]) for n in range(61 - minutes)
    }

    assert raised == {minutes == 15}
