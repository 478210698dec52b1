"""What the simulated machines do. Every number here is made up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sledger.devices.gpus import GpuReading
from sledger.holders.simulated import simulated_watts
from sledger.meter.sampler import Observation

GPUS = 8
MODEL = "L40S (simulated)"
# Each account's rate, in base units.
RATES = {"tenant-a": 900_000, "tenant-b": 799_200}

_BUSY_WATTS, _IDLE_WATTS = 342, 36
_IDLE_GPU = 2


def machine_id(number: int) -> str:
    return f"SIM-{number + 1:04}"


def gpu_uuids(number: int) -> list[str]:
    return [f"gpu-simulated-{number}-{position}" for position in range(GPUS)]


def gpu_readings(number: int, minute: int, working: Sequence[bool]) -> list[GpuReading]:
    ripple = (7 * minute + 3 * number) % 9
    watts = [(_BUSY_WATTS if works else _IDLE_WATTS) + ripple for works in working]
    return [
        GpuReading(uuid, draw, None, 91 + ripple if works else 0, 30 + draw // 10, 0, "ok")
        for uuid, works, draw in zip(gpu_uuids(number), working, watts, strict=True)
    ]


@dataclass(frozen=True)
class Workload:
    """Machines and hours count from zero. In a small site, several things befall one machine or hour."""

    machines: int
    hours: int

    def is_mixed(self, number: int, hour: int) -> bool:
        return self._is(number, hour, 1, 1)

    def loses_minutes(self, number: int, hour: int) -> bool:
        return self._is(number, hour, 2, 1)

    def is_offline(self, number: int, hour: int) -> bool:
        return self._is(number, hour, 3, 2) and (number, hour) != (0, 0)

    def has_idle_gpu(self, number: int, hour: int) -> bool:
        return self._is(number, hour, 2, self.hours - 1)

    @property
    def rotation_hour(self) -> int:
        """The first hour that the second key signs."""
        return self.hours // 2

    def observe(self, number: int, hour: int, minute: int, holder_ids: Mapping[str, bytes]) -> Observation:
        uuids = gpu_uuids(number)
        accounts = [self._account(number, hour, minute, position) for position in range(GPUS)]
        idle = _IDLE_GPU if self.has_idle_gpu(number, hour) else None
        working = [bool(account) and position != idle for position, account in enumerate(accounts)]
        gpus = gpu_readings(number, minute, working)
        holders = {
            uuid: holder_ids[account] for uuid, account in zip(uuids, accounts, strict=True) if account
        }
        scheduler_silent = self.loses_minutes(number, hour) and 20 <= minute < 23
        return Observation(None if scheduler_silent else holders, gpus, simulated_watts(gpus))

    def _account(self, number: int, hour: int, minute: int, position: int) -> str | None:
        if self.is_mixed(number, hour) and position >= 4:
            return "tenant-b" if minute >= 30 else None
        return None if position == GPUS - 1 and minute >= 36 else "tenant-a"

    def _is(self, number: int, hour: int, wanted_number: int, wanted_hour: int) -> bool:
        return (number, hour) == (wanted_number % self.machines, wanted_hour % self.hours)
