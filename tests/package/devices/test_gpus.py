import pytest

from sledger.devices.gpus import GpuReading, health_of


@pytest.mark.parametrize(
    ("xids", "health"),
    [
        ([None], None),
        ([0, 13, 31, 43, 45, 68], "ok"),
        ([63, 92, 94, 109, 154, 998], "warning"),
        ([48, 62, 64, 74, 79, 95, 119, 120, 140], "fault"),
    ],
)
def test_health_of__xid_alone__gives_its_class(xids, health):
    assert {health_of(GpuReading("GPU-a", xid=xid)) for xid in xids} == {health}


@pytest.mark.parametrize(
    ("counters", "xid", "health"), [("ok", None, "ok"), ("ok", 79, "fault"), ("fault", 0, "fault")]
)
def test_health_of__counters_and_xid__takes_the_worse(counters, xid, health):
    assert health_of(GpuReading("GPU-a", health=counters, xid=xid)) == health
