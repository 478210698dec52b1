"""A rehearsal's machine: its GPUs are made up, and one account keeps them all busy."""

from collections.abc import Callable, Mapping, Sequence

from sledger.devices.gpus import GpuReading
from sledger.holders import AccountSource, Host

_ACCOUNT = "research"
_CHASSIS_WATTS = 800


class SimulatedSource(AccountSource):
    def accounts(self, host: Host) -> Callable[[float], Mapping[str, str]]:
        return lambda _: dict.fromkeys(host.uuids, _ACCOUNT)


def simulated_uuids(machine_id: str, gpus: int) -> list[str]:
    return [f"simulated-{machine_id}-{position}" for position in range(gpus)]


def simulated_readings(uuids: Sequence[str], now: float) -> list[GpuReading]:
    ripple = int(now // 60) % 7
    return [GpuReading(uuid, 340 + ripple, None, 91 + ripple, 64, 0, "ok") for uuid in uuids]


def simulated_watts(gpus: Sequence[GpuReading]) -> float:
    return _CHASSIS_WATTS + sum(gpu.watts or 0 for gpu in gpus)
