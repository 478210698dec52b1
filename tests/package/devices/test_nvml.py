"""All but the last test are a replay: one H200's recorded answers stand in for pynvml's functions."""

import json
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pynvml
import pytest

from sledger.devices.gpus import GpuReading
from sledger.devices.nvml import read_nvml
from sledger.errors import UnreachableError
from sledger.protocol.samples import MAX_ECC_ERRORS
from tests.support.shared import shared

UUID = "GPU-00000000-0000-4000-8000-000000000001"
H200 = GpuReading(UUID, watts=79.004, millijoules=2464519, activity=0, celsius=39, ecc_errors=0, health="ok")
UNSUPPORTED = {"error": "NVMLError_NotSupported"}
LOST = {"error": "NVMLError_GpuIsLost"}


@pytest.fixture
def replay(monkeypatch):
    """Reads one GPU for each dict given. A dict holds the answers that differ from the recording."""
    calls = json.loads(shared("devices/nvml/h200-calls.json").read_text())
    del calls["driver"]
    calls["nvmlDeviceGetHandleByIndex"] = {"args": []}

    def read(*gpus):
        def answer(name, index, *arguments):
            assert list(arguments) == calls[name]["args"]
            value = gpus[index].get(name.removeprefix("nvmlDeviceGet"), calls[name].get("value", index))
            if isinstance(value, dict) and "error" in value:
                raise getattr(pynvml, value["error"])()
            return SimpleNamespace(**value) if isinstance(value, dict) else value

        for name in calls:
            monkeypatch.setattr(pynvml, name, partial(answer, name))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(gpus))
        monkeypatch.setattr(pynvml, "nvmlInit", Mock())
        monkeypatch.setattr(pynvml, "nvmlShutdown", Mock())
        return read_nvml()

    return read


def test_read_nvml__replayed_h200__gives_its_readings(replay):
    assert replay({}) == [H200]
    pynvml.nvmlShutdown.assert_called_once()


def test_read_nvml__unsupported_calls__are_none(replay):
    calls = "PowerUsage TotalEnergyConsumption UtilizationRates Temperature TotalEccErrors RemappedRows"

    assert replay(dict.fromkeys(calls.split(), UNSUPPORTED)) == [GpuReading(UUID)]


def test_read_nvml__out_of_range__is_none(replay):
    [gpu] = replay({"PowerUsage": 2**32 - 1, "Temperature": 255, "UtilizationRates": {"gpu": 101}})

    assert (gpu.watts, gpu.celsius, gpu.activity, gpu.millijoules) == (None, None, None, H200.millijoules)


@pytest.mark.parametrize(
    ("answers", "health"),
    [
        ({"RemappedRows": [3, 1, 0, 0]}, "ok"),
        ({"RemappedRows": [0, 1, 1, 0]}, "warning"),
        ({"RemappedRows": UNSUPPORTED, "RetiredPagesPendingStatus": 1}, "warning"),
        ({"RemappedRows": [0, 8, 0, 1]}, "fault"),
        ({"TotalEccErrors": 1}, "fault"),
        ({"Temperature": {"error": "NVMLError_ResetRequired"}}, "fault"),
    ],
)
def test_read_nvml__counters__give_health(replay, answers, health):
    assert replay(answers)[0].health == health


def test_read_nvml__very_many_ecc_errors__are_capped(replay):
    assert replay({"TotalEccErrors": 10**9})[0].ecc_errors == MAX_ECC_ERRORS


def test_read_nvml__lost_gpus__keep_the_others(replay):
    readings = replay({"HandleByIndex": LOST}, {"UUID": LOST}, {"UUID": "GPU-b", "PowerUsage": LOST}, {})

    assert readings == [GpuReading("GPU-b", health="fault"), H200]


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED])
def test_read_nvml__no_driver__names_the_cure(monkeypatch, code):
    monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(code)))

    with pytest.raises(UnreachableError, match=r"NVIDIA driver.*nvidia-smi"):
        read_nvml()


def test_read_nvml__real_gpu__gives_plausible_readings():
    try:
        readings = read_nvml()
    except UnreachableError:
        readings = []
    if not readings:
        pytest.skip("needs a real NVIDIA GPU")

    assert len({reading.uuid for reading in readings}) == len(readings)
    for reading in readings:
        assert reading.uuid.startswith("GPU-")
        assert reading.watts > 0
        assert reading.celsius > 0
