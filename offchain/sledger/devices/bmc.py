"""What a BMC says of its server: power, health, intrusion, GPUs, and who holds them."""

import time
from collections.abc import Collection, Sequence
from threading import Lock
from typing import NamedTuple

from sledger.devices.bmc_layout import Layout, discover
from sledger.devices.gpus import GpuReading
from sledger.devices.redfish import Bmc, Resource, Session, dig, links
from sledger.errors import UnreachableError
from sledger.protocol.samples import MAX_CELSIUS, MAX_GPU_WATTS, Health
from sledger.protocol.units import HOUR, MAX_WATTS

_HEALTHS: dict[str, Health] = {"OK": "ok", "Warning": "warning", "Critical": "fault"}
_INTRUSIONS = {"Normal": False, "HardwareIntrusion": True, "TamperingDetected": True}
# Other entries of PowerControl are for the processors or the memory alone.
_WHOLE_SERVER = (None, "Chassis", "Intake")


class ChassisReading(NamedTuple):
    """`health` is Redfish's own word, and `power` the resource that gave the watts."""

    watts: float | None
    power: str | None
    health: str | None
    intrusion: bool | None


class BmcReader:
    def __init__(self, bmc: Bmc) -> None:
        self._session = Session(bmc)
        self._lock = Lock()
        self._found: tuple[Layout, float] | None = None

    def layout(self) -> Layout:
        with self._lock:
            # Not for ever, since a BMC lists no GPUs until its host has booted.
            if self._found is None or time.monotonic() - self._found[1] > HOUR:
                self._found = discover(self._session), time.monotonic()
            return self._found[0]

    def chassis(self, *, with_power: bool = True) -> ChassisReading:
        chassis = self._chassis()
        watts, power = self._power(chassis) if with_power else (None, None)
        health = str(dig(chassis, "Status", "Health"))
        intrusion = _INTRUSIONS.get(str(dig(chassis, "PhysicalSecurity", "IntrusionSensor")))
        return ChassisReading(watts, power, health if health in _HEALTHS else None, intrusion)

    def celsius(self) -> float | None:
        """The chassis's own temperature, which is that of the air coming in."""
        chassis = self._chassis()
        sensors = _entries(self._follow(chassis, "Thermal"), "Temperatures")
        readings = [
            dig(self._follow(chassis, "EnvironmentMetrics"), "TemperatureCelsius", "Reading"),
            *(
                sensor.get("ReadingCelsius")
                for sensor in sensors
                if sensor.get("PhysicalContext") == "Intake"
            ),
        ]
        return next(filter(None, (_measured(reading, MAX_CELSIUS) for reading in readings)), None)

    def gpu(self, path: str, uuid: str) -> GpuReading:
        gpu = self._session.get(path)
        metrics = self._follow(gpu, "EnvironmentMetrics")
        celsius = _measured(dig(metrics, "TemperatureCelsius", "Reading"), MAX_CELSIUS)
        absent = dig(gpu, "Status", "State") == "Absent"
        return GpuReading(
            uuid,
            watts=_measured(dig(metrics, "PowerWatts", "Reading"), MAX_GPU_WATTS),
            celsius=None if celsius is None else round(celsius),
            health="missing" if absent else _HEALTHS.get(str(dig(gpu, "Status", "Health"))),
        )

    def gpus(self, uuids: Collection[str]) -> list[GpuReading]:
        """Those of these GPUs that the BMC is known to have."""
        return [self.gpu(path, uuid) for path, uuid in self.layout().gpus.items() if uuid and uuid in uuids]

    def accounts(self, uuids: Sequence[str], keys: Sequence[str], resource: str | None) -> dict[str, str]:
        """Each GPU's property at `keys`: that of `resource` for them all, or else that of its own."""
        if resource:
            return dict.fromkeys(uuids, self._account(resource, keys))
        paths = {uuid: path for path, uuid in self.layout().gpus.items()}
        if unmatched := [uuid for uuid in uuids if uuid not in paths]:
            raise UnreachableError(
                f"{self._session.name} has no GPU with the UUID {unmatched[0]}. Give its resource in "
                "[bmc.gpus], or set holders.resource if the machine is let whole."
            )
        return {uuid: self._account(paths[uuid], keys) for uuid in uuids}

    def close(self) -> None:
        self._session.close()

    def _account(self, path: str, keys: Sequence[str]) -> str:
        account = dig(self._session.get(path), *keys)
        # In Redfish, null means that the value could not be read.
        if not isinstance(account, str):
            raise UnreachableError(
                f"{self._session.name}: {path!r} has no text at {'/'.join(keys)}. "
                'Check holders.property, and have it hold the account, or "" when free.'
            )
        return account.strip()

    def _chassis(self) -> Resource:
        path = self._session.bmc.chassis or self.layout().chassis
        if path is None or (chassis := self._session.get(path)) is None:
            raise UnreachableError(
                f"{self._session.name}: the server's chassis was not found. "
                "Set `chassis` to the right member of /redfish/v1/Chassis."
            )
        return chassis

    def _power(self, chassis: Resource) -> tuple[float | None, str | None]:
        # A DGX gives its total only as a sensor.
        sensors = [f"{path}/PWR_SYSTEM" for path in links(chassis, "Sensors")]
        usual = [*links(chassis, "Power"), *links(chassis, "EnvironmentMetrics"), *sensors]
        for path in [self._session.bmc.power] if self._session.bmc.power else usual:
            if watts := _watts(self._session.get(path)):
                return watts, path
        return None, None

    def _follow(self, resource: Resource | None, name: str) -> Resource | None:
        return next(map(self._session.get, links(resource, name)), None)


def _watts(resource: Resource | None) -> float | None:
    """From a Power, an EnvironmentMetrics or a Sensor."""
    controls = [
        one for one in _entries(resource, "PowerControl") if one.get("PhysicalContext") in _WHOLE_SERVER
    ]
    meter = controls[0] if controls else dig(resource, "PowerWatts") or resource
    if dig(meter, "Status", "State") not in (None, "Enabled") or dig(meter, "ReadingUnits") not in (
        None,
        "W",
    ):
        return None
    return _measured(dig(meter, "PowerConsumedWatts" if controls else "Reading"), MAX_WATTS)


def _entries(resource: Resource | None, name: str) -> list[Resource]:
    entries = dig(resource, name)
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _measured(value: object, highest: int) -> float | None:
    # BMCs write 0 for a sensor that they cannot read.
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= highest:
        return value
    return None
