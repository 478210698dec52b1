"""GPU readings from the NVIDIA driver of the machine that this runs on."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from sledger.devices.gpus import GpuReading, counter_health
from sledger.errors import UnreachableError
from sledger.protocol.samples import MAX_ACTIVITY, MAX_CELSIUS, MAX_ECC_ERRORS, MAX_GPU_WATTS

_OUT_OF_SERVICE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


def read_nvml() -> list[GpuReading]:
    """One reading for each board that the driver can name, in the driver's order."""
    try:
        pynvml.nvmlInit()
        try:
            return [reading for index in range(pynvml.nvmlDeviceGetCount()) if (reading := _board(index))]
        finally:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise UnreachableError(
            f"The NVIDIA driver did not answer ({error}). Check that `nvidia-smi` works on this machine, "
            "or read the GPUs through dcgm-exporter."
        ) from None


def _board(index: int) -> GpuReading | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
    except pynvml.NVMLError:
        return None
    try:
        return _reading(uuid, handle)
    except pynvml.NVMLError:
        return GpuReading(uuid, health="fault")


def _reading(uuid: str, handle: object) -> GpuReading:
    def ask(call: Callable[..., Any], *arguments: int) -> Any:
        try:
            return call(handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value in _OUT_OF_SERVICE:
                raise
            return None

    milliwatts = _within(ask(pynvml.nvmlDeviceGetPowerUsage), MAX_GPU_WATTS * 1000)
    utilisation = ask(pynvml.nvmlDeviceGetUtilizationRates)
    ecc_errors = ask(
        pynvml.nvmlDeviceGetTotalEccErrors,
        pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        pynvml.NVML_VOLATILE_ECC,
    )
    *_, remap_pending, remap_failed = ask(pynvml.nvmlDeviceGetRemappedRows) or (None, None)
    retirement_pending = ask(pynvml.nvmlDeviceGetRetiredPagesPendingStatus)
    return GpuReading(
        uuid,
        watts=None if milliwatts is None else milliwatts / 1000,
        millijoules=ask(pynvml.nvmlDeviceGetTotalEnergyConsumption),
        activity=None if utilisation is None else _within(utilisation.gpu, MAX_ACTIVITY),
        celsius=_within(ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU), MAX_CELSIUS),
        ecc_errors=None if ecc_errors is None else min(ecc_errors, MAX_ECC_ERRORS),
        health=counter_health(
            faults=(ecc_errors, remap_failed), warnings=(remap_pending, retirement_pending)
        ),
    )


def _within(value: int | None, highest: int) -> int | None:
    return value if value is not None and 0 <= value <= highest else None
