"""GPU readings from the metrics page of NVIDIA's dcgm-exporter."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from sledger.devices.gpus import GpuReading, counter_health, severity, worst, xid_health
from sledger.errors import InputError, UnreachableError
from sledger.protocol.samples import MAX_ACTIVITY, MAX_CELSIUS, MAX_ECC_ERRORS, MAX_GPU_WATTS, Health
from sledger.system.files import MIB
from sledger.system.http import fetch, origin, parse_url

_PAGE_LIMIT = 4 * MIB
_LINE_LIMIT = 16 * 1024
_SECONDS = 10

# Old exporters print "no value" as one of these, plus up to 3. The 64-bit integer's is higher still.
_BLANK_INT32 = 0x7FFFFFF0
_BLANK_FLOAT = 2**47
_MAX_COUNT = _BLANK_INT32 - 1
_MAX_XID = 999
_STATUSES: dict[float, Health] = {0: "ok", 10: "warning", 20: "fault"}

# One board's metrics by name. Each is repeated for every MIG instance, pod or job on the board.
_Metrics = dict[str, list[float]]


def read_dcgm(url: str) -> list[GpuReading]:
    return gpu_readings(scrape(url))


def scrape(url: str) -> list[Sample]:
    """The page's GPU series, in the exporter's order of GPUs."""
    series = _gpu_series(fetch(metrics_url(url), limit=_PAGE_LIMIT, seconds=_SECONDS))
    if not series:
        raise UnreachableError(
            f"{origin(url)} answered with no DCGM GPU series. "
            "Check that it is dcgm-exporter (port 9400 by default) and that the exporter sees the GPUs."
        )
    return sorted(series, key=_gpu_number)


def gpu_readings(page: Iterable[Sample]) -> list[GpuReading]:
    """One reading for each physical board."""
    boards: dict[str, _Metrics] = defaultdict(lambda: defaultdict(list))
    for series in page:
        boards[series.labels["UUID"]][series.name].append(series.value)
    return [_reading(uuid, metrics) for uuid, metrics in boards.items()]


def metrics_url(url: str) -> str:
    try:
        parts = urlsplit(parse_url(url))
    except ValueError:
        raise InputError("That is not a URL for dcgm-exporter. Write it like http://HOST:9400.") from None
    return parts._replace(path="/metrics").geturl() if parts.path in ("", "/") else url


def _gpu_series(page: bytes) -> list[Sample]:
    # The parser gives up at its first bad line, so it gets one line at a time.
    lines = map(str.strip, page.decode("utf-8-sig", errors="replace").split("\n"))
    parsed = (_parse(line) for line in lines if line.startswith("DCGM_") and len(line) <= _LINE_LIMIT)
    return [series for series in parsed if series and series.labels.get("UUID")]


def _parse(line: str) -> Sample | None:
    # Where only the value is unreadable, the labels still show that the GPU is there.
    for text in (line, line.rpartition("}")[0] + "} NaN"):
        with suppress(ValueError, IndexError, OverflowError):
            return next(iter(text_string_to_metric_families(text))).samples[0]
    return None


def _gpu_number(series: Sample) -> float:
    label = series.labels.get("gpu", "")
    return float(label) if label.isdecimal() else math.inf


def _reading(uuid: str, metrics: _Metrics) -> GpuReading:
    def copies(field: str, highest: int) -> list[float]:
        values = metrics[f"DCGM_FI_DEV_{field}"]
        return [value for value in values if 0 <= value <= highest and not 0 <= value - _BLANK_INT32 <= 3]

    def whole(field: str, highest: int) -> int | None:
        return max(map(round, copies(field, highest)), default=None)

    ecc_errors = whole("ECC_DBE_VOL_TOTAL", _MAX_COUNT)
    counters = counter_health(
        faults=(ecc_errors, whole("ROW_REMAP_FAILURE", 1)),
        warnings=(whole("ROW_REMAP_PENDING", _MAX_COUNT), whole("RETIRED_PENDING", _MAX_COUNT)),
    )
    xids = map(round, copies("XID_ERRORS", _MAX_XID))
    return GpuReading(
        uuid,
        watts=next(map(float, copies("POWER_USAGE", MAX_GPU_WATTS)), None),
        millijoules=whole("TOTAL_ENERGY_CONSUMPTION", _BLANK_FLOAT - 1),
        activity=whole("GPU_UTIL", MAX_ACTIVITY),
        celsius=whole("GPU_TEMP", MAX_CELSIUS),
        ecc_errors=None if ecc_errors is None else min(ecc_errors, MAX_ECC_ERRORS),
        health=worst(counters, *map(_STATUSES.get, metrics["DCGM_EXP_GPU_HEALTH_STATUS"])),
        xid=max(xids, key=lambda xid: (severity(xid_health(xid)), xid), default=None),
    )
