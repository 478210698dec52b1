import re

import pytest

from sledger.devices.dcgm import read_dcgm
from sledger.devices.gpus import GpuReading
from sledger.errors import InputError, UnreachableError
from sledger.protocol.samples import MAX_ECC_ERRORS
from tests.support.devices import serve_folder
from tests.support.shared import shared

FIELDS = {
    "power": "watts",
    "energy": "millijoules",
    "utilisation": "activity",
    "last XID": "xid",
    # Memory temperature is not read. Its sentinel must not turn up as the board's temperature.
    "memory temperature": "celsius",
}
GOOD = {
    "POWER_USAGE": 300.5,
    "TOTAL_ENERGY_CONSUMPTION": 9000,
    "GPU_UTIL": 97,
    "GPU_TEMP": 61,
    "XID_ERRORS": 0,
}
GOOD_FIELDS = {"watts": 300.5, "millijoules": 9000, "activity": 97, "celsius": 61, "xid": 0}


@pytest.fixture(scope="module")
def recordings():
    with serve_folder(shared("devices")) as url:
        yield url


@pytest.fixture
def exporter(tmp_path):
    with serve_folder(tmp_path) as url:
        yield url


@pytest.fixture
def scrape(exporter, tmp_path):
    def read(*lines):
        (tmp_path / "metrics").write_text("\n".join(lines), errors="surrogateescape")
        return read_dcgm(exporter)

    return read


def series(field, value, gpu=0, **labels):
    name = field if field.startswith("DCGM_") else f"DCGM_FI_DEV_{field}"
    more = "".join(f',{key}="{text}"' for key, text in labels.items())
    return f'{name}{{gpu="{gpu}",UUID="GPU-{gpu}"{more}}} {value}'


def board(values, **labels):
    return [series(field, value, **labels) for field, value in values.items()]


def test_read_dcgm__recording__gives_the_right_reading(recordings, gpu_row):
    readings = read_dcgm(f"{recordings}/{gpu_row['file']}")

    if gpu_row["quantity"] == "physical GPUs":
        assert len(readings) == int(gpu_row["value"])
        return
    value = getattr(readings[int(gpu_row["selector"].removeprefix("gpu "))], FIELDS[gpu_row["quantity"]])
    if gpu_row["value"] == "unavailable":
        assert value is None
    else:
        bounds = [float(number) for number in re.findall(r"[0-9.]+", gpu_row["value"])]
        assert bounds[0] <= value <= bounds[-1]


@pytest.mark.parametrize("path", ["", "/", "/metrics", "?format=text"])
def test_read_dcgm__no_path__asks_for_metrics(exporter, tmp_path, path):
    (tmp_path / "metrics").write_text(series("GPU_UTIL", 5))

    assert read_dcgm(exporter + path) == [GpuReading("GPU-0", activity=5)]


def test_read_dcgm__shuffled_gpus__come_in_numeric_order(scrape):
    readings = scrape(*(series("GPU_UTIL", 1, gpu=gpu) for gpu in ("x", 10, 2, 0)))

    assert [reading.uuid for reading in readings] == ["GPU-0", "GPU-2", "GPU-10", "GPU-x"]


@pytest.mark.parametrize("label", ["GPU_I_ID", "pod", "hpc_job"])
def test_read_dcgm__copies_of_a_board__count_once(scrape, label):
    values = {**GOOD, "ECC_DBE_VOL_TOTAL": 2}

    readings = scrape(*board(values, **{label: 1}), *board(values, **{label: 2}))

    assert readings == [GpuReading("GPU-0", **GOOD_FIELDS, ecc_errors=2, health="fault")]


def test_read_dcgm__one_copy_is_blank__uses_another(scrape):
    [reading] = scrape(series("POWER_USAGE", "NaN", pod="a"), series("POWER_USAGE", 80, pod="b"))

    assert reading.watts == 80


def test_read_dcgm__copies_with_different_xids__keeps_the_fatal_one(scrape):
    [reading] = scrape(*(series("XID_ERRORS", xid, err_msg="a, {b}", err_code=xid) for xid in (45, 48, 94)))

    assert reading.xid == 48


@pytest.mark.parametrize(
    "bad",
    [
        *("2147483634", "9223372036854775794", "9.223372036854776e+18", "140737488355328.000000"),
        *("NaN", "+Inf", "-1", "9" * 400, "ERROR - FAILED TO CONVERT TO STRING", "", "\udcff"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_read_dcgm__bad_value__costs_only_that_reading(scrape, bad):
    lines = [line for gpu, field in enumerate(GOOD) for line in board({**GOOD, field: bad}, gpu=gpu)]

    assert scrape(*lines) == [
        GpuReading(f"GPU-{gpu}", **{**GOOD_FIELDS, field: None}) for gpu, field in enumerate(GOOD_FIELDS)
    ]


def test_read_dcgm__out_of_range__is_none(scrape):
    assert scrape(*board({"POWER_USAGE": 10_001, "GPU_UTIL": 101, "GPU_TEMP": 151})) == [GpuReading("GPU-0")]


def test_read_dcgm__energy_beyond_the_32_bit_sentinel__is_kept(scrape):
    [reading] = scrape(series("TOTAL_ENERGY_CONSUMPTION", "5e+12"))

    assert reading.millijoules == 5 * 10**12


def test_read_dcgm__only_garbage_values__still_lists_the_gpu(scrape):
    assert scrape(series("POWER_USAGE", "N/A")) == [GpuReading("GPU-0")]


def test_read_dcgm__broken_lines__are_skipped(scrape):
    broken = ["# TYPE ???", "DCGM_", "DCGM_X{", 'DCGM_X{UUID="GPU-9', "DCGM_X{,,} 1", "DCGM_X{=} 1", "<p>"]

    assert scrape(*broken, *board(GOOD), *broken) == [GpuReading("GPU-0", **GOOD_FIELDS)]


def test_read_dcgm__only_profiling_activity__is_not_utilisation(scrape):
    assert scrape(series("DCGM_FI_PROF_GR_ENGINE_ACTIVE", 0.9)) == [GpuReading("GPU-0")]


@pytest.mark.parametrize(
    ("values", "health"),
    [
        (GOOD, None),
        ({"XID_ERRORS": 79}, None),
        ({"ROW_REMAP_FAILURE": 9223372036854775794, "ECC_DBE_VOL_TOTAL": 2147483634}, None),
        ({"ROW_REMAP_FAILURE": 0}, "ok"),
        ({"ROW_REMAP_FAILURE": 0, "UNCORRECTABLE_REMAPPED_ROWS": 2, "ECC_DBE_AGG_TOTAL": 2}, "ok"),
        ({"ECC_DBE_VOL_TOTAL": 0, "ECC_SBE_VOL_TOTAL": 40}, "ok"),
        ({"ROW_REMAP_PENDING": 1, "ROW_REMAP_FAILURE": 0}, "warning"),
        ({"RETIRED_PENDING": 1}, "warning"),
        ({"ROW_REMAP_PENDING": 1, "ROW_REMAP_FAILURE": 1}, "fault"),
        ({"ECC_DBE_VOL_TOTAL": 1, "DCGM_EXP_GPU_HEALTH_STATUS": 0}, "fault"),
    ],
)
def test_read_dcgm__counters__give_health(scrape, values, health):
    [reading] = scrape(*board(values))

    assert reading.health == health


@pytest.mark.parametrize(("status", "health"), [(0, "ok"), (10, "warning"), (20, "fault")])
def test_read_dcgm__several_health_watches__takes_the_worst(scrape, status, health):
    watches = {"PCIE": 0, "MEM": status, "ALL": 0}

    [reading] = scrape(
        *(series("DCGM_EXP_GPU_HEALTH_STATUS", value, health_watch=name) for name, value in watches.items())
    )

    assert reading.health == health


def test_read_dcgm__very_many_ecc_errors__are_capped(scrape):
    [reading] = scrape(series("ECC_DBE_VOL_TOTAL", 1_000_000))

    assert (reading.ecc_errors, reading.health) == (MAX_ECC_ERRORS, "fault")


@pytest.mark.parametrize("page", ["", "<html></html>", "node_load1 0.5", 'DCGM_FI_X{nvswitch="0"} 1'])
def test_read_dcgm__no_gpu_series__says_so(scrape, page):
    with pytest.raises(UnreachableError, match="no DCGM GPU series"):
        scrape(page)


def test_read_dcgm__huge_page__is_refused(scrape):
    with pytest.raises(UnreachableError, match="more than the limit"):
        scrape(*board(GOOD), "#" * 5_000_000)


def test_read_dcgm__http_error__hides_the_password(exporter):
    with pytest.raises(UnreachableError, match="HTTP 404") as caught:
        read_dcgm(exporter.replace("//", "//meter:hunter2@"))

    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("url", ["127.0.0.1:9400", "http://[::1", "http://127.0.0.1:port"])
def test_read_dcgm__not_a_url__shows_the_form(url):
    with pytest.raises(InputError, match="http://HOST:9400"):
        read_dcgm(url)
