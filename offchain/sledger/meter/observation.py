"""What the meter saw in one minute, and the sample that this makes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sledger.devices.gpus import GpuReading
from sledger.devices.tracking import GpuTracker
from sledger.protocol.samples import PowerSource, Sample
from sledger.protocol.units import HOUR, MAX_WATTS, MINUTE


class Observation(NamedTuple):
    """None means that the source did not answer. `holders` gives the holder id of each held GPU, by UUID."""

    holders: Mapping[str, bytes] | None
    gpus: Sequence[GpuReading] | None
    watts: float | None
    power_source: PowerSource = "pdu"
    intrusion: bool | None = None
    # One for each GPU that may be in a VM, with whatever the BMC says of it.
    passed_through: Sequence[GpuReading] = ()

    def sample(self, now: float, tracker: GpuTracker) -> Sample | None:
        """None without the lease state. Call it every minute, since `tracker` keeps the GPUs' past."""
        gpus = tracker.sample(self.gpus, now, self.passed_through)
        if self.holders is None:
            return None
        watts = round(self.watts) if self.watts is not None and 0 <= self.watts <= MAX_WATTS else None
        source = None if watts is None else self.power_source
        holders = _positions(self.holders, tracker.uuids)
        return Sample(int(now % HOUR // MINUTE), watts, source, self.intrusion, holders, gpus)


def _positions(holders: Mapping[str, bytes], uuids: Sequence[str]) -> dict[bytes, tuple[int, ...]]:
    positions: dict[bytes, tuple[int, ...]] = {}
    for position, uuid in enumerate(uuids):
        if holder := holders.get(uuid):
            positions[holder] = (*positions.get(holder, ()), position)
    return positions
