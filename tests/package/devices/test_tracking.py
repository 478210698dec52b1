import csv
from statistics import median

import pytest

from sledger.devices.gpus import GpuReading, GpuTracker
from sledger.protocol.samples import GpuSample
from tests.support.shared import shared

UUID = "GPU-a"
UNSEEN = GpuSample(None, None, None, None, None)
MISSING = GpuSample(None, None, None, "missing", None)
GAUGE = 90


def watts(*steps):
    """The watts after each (seconds, joules) step of a GPU whose gauge never changes."""
    tracker = GpuTracker([UUID])
    return [
        tracker.sample([GpuReading(UUID, GAUGE, None if joules is None else joules * 1000)], now)[0].watts
        for now, joules in steps
    ]


def healths(*steps, counters=None):
    """The health after each (XID, energy counter) step, a minute apart."""
    tracker = GpuTracker([UUID])
    return [
        tracker.sample([GpuReading(UUID, millijoules=energy, xid=xid, health=counters)], 60 * minute)[
            0
        ].health
        for minute, (xid, energy) in enumerate(steps)
    ]


def test_sample__any_order_and_case__follows_the_configuration():
    readings = [
        GpuReading("GPU-stranger", watts=1),
        GpuReading("gpu-bb", watts=70.6, activity=3, celsius=40, ecc_errors=0, health="ok"),
        GpuReading("GPU-AA"),
    ]

    samples = GpuTracker(["GPU-aa", "GPU-cc", "GPU-BB"]).sample(readings, 0)

    assert samples == (UNSEEN, MISSING, GpuSample(3, 71, 40, "ok", 0))
    assert type(samples[2].watts) is int


def test_sample__no_answer__is_null_and_not_missing():
    tracker = GpuTracker([UUID, "GPU-b"])

    assert tracker.sample(None, 0) == (UNSEEN, UNSEEN)
    assert tracker.sample([], 60) == (MISSING, MISSING)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        pytest.param([(0, 0), (60, 18_000), (90, 21_000)], [GAUGE, 300, 100], id="steady"),
        pytest.param([(0, 0), (3600, 900_000), (3660, 906_000)], [GAUGE, GAUGE, 100], id="long gap"),
        pytest.param([(0, 50_000), (60, 1000), (120, 7000)], [GAUGE, GAUGE, 100], id="restart"),
        pytest.param([(0, 1000), (60, 1000), (120, 13_000)], [GAUGE, GAUGE, 100], id="stood still"),
        pytest.param([(0, 0), (60, 10**7), (120, 10**7 + 6000)], [GAUGE, GAUGE, 100], id="out of range"),
        pytest.param([(0, 0), (60, None), (120, 12_000)], [GAUGE, GAUGE, 100], id="one reading lost"),
        pytest.param(
            [(60, 0), (60, 10), (0, 20), (60, 6020)], [GAUGE, GAUGE, GAUGE, 100], id="clock set back"
        ),
    ],
)
def test_sample__energy_counter__gives_watts_unless_it_misleads(steps, expected):
    assert watts(*steps) == expected


def test_sample__counter_and_no_gauge__is_null_until_there_is_a_difference():
    tracker = GpuTracker([UUID])

    assert tracker.sample([GpuReading(UUID, millijoules=0)], 0)[0].watts is None
    assert tracker.sample([GpuReading(UUID, millijoules=6_000_000)], 60)[0].watts == 100


def test_sample__recorded_bursts__give_the_mean_and_not_the_gauge():
    trace = csv.DictReader(shared("devices/nvml/h200-trace.csv").read_text().splitlines())
    bursty = [row for row in trace if row["phase"] == "bursty"]
    tracker = GpuTracker([UUID])

    for row in (bursty[0], bursty[-1]):
        reading = GpuReading(UUID, int(row["power_mw"]) / 1000, int(row["energy_mj"]))
        [sample] = tracker.sample([reading], float(row["t_s"]))

    assert sample.watts == 277
    assert median(int(row["power_mw"]) for row in bursty) < 150_000


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        pytest.param([(None, 1), (None, 0)], [None, None], id="nothing known"),
        pytest.param([(0, 1), (13, 2), (43, 3)], ["ok", "ok", "ok"], id="application errors"),
        pytest.param([(94, 1), (94, 2), (45, 3)], ["warning", "warning", "ok"], id="warning"),
        pytest.param([(79, 1), (45, 2), (0, 3), (None, None)], ["fault"] * 4, id="fault hidden later"),
        pytest.param([(48, 9), (48, 1), (48, 2)], ["fault", "ok", "ok"], id="code lingers after restart"),
        pytest.param([(48, 9), (48, None), (48, 1)], ["fault", "fault", "ok"], id="restart during a gap"),
        pytest.param([(48, 9), (48, 1), (79, 2)], ["fault", "ok", "fault"], id="new code after restart"),
        pytest.param([(48, 9), (119, 1)], ["fault", "fault"], id="new code with the restart"),
        pytest.param([(48, 9), (0, 1), (48, 2)], ["fault", "ok", "fault"], id="same code raised again"),
        pytest.param([(48, 9), (None, 1), (48, 2)], ["fault", None, "fault"], id="series comes back"),
    ],
)
def test_sample__xids__are_judged_with_their_past(steps, expected):
    assert healths(*steps) == expected


def test_sample__restart__does_not_clear_faulty_counters():
    assert healths((64, 9), (64, 1), counters="fault") == ["fault", "fault"]


def test_sample__outage_and_absence__do_not_clear_a_fault():
    tracker = GpuTracker([UUID, "GPU-b"])
    tracker.sample([GpuReading(UUID, millijoules=1, xid=79)], 0)
    tracker.sample(None, 60)
    tracker.sample([], 120)

    samples = tracker.sample([GpuReading(uuid, millijoules=2, xid=45) for uuid in (UUID, "GPU-b")], 180)

    assert [sample.health for sample in samples] == ["fault", "ok"]
