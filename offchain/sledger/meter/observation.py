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
    # The market pays without a person's review, so there a GPU that is faulty or gone has no holder.
    bills_faults: bool = True

    def sample(self, now: float, tracker: GpuTracker) -> Sample | None:
        """None without the lease state. Call it every minute, since `tracker` keeps the GPUs' past."""
        gpus = tracker.sample(self.gpus, now, self.passed_through)
        if self.holders is None:
            return None
        watts = round(self.watts) if self.watts is not None and 0 <= self.watts <= MAX_WATTS else None
        source = None if watts is None else self.power_source
        unfit = () if self.bills_faults else ("fault", "missing")
        held = [
            None if gpu.health in unfit else self.holders.get(uuid)
            for uuid, gpu in zip(tracker.uuids, gpus, strict=True)
        ]
        holders = _positions(held)
        return Sample(int(now % HOUR // MINUTE), watts, source, self.intrusion, holders, gpus)


def _positions(holders: Sequence[bytes | None]) -> dict[bytes, tuple[int, ...]]:
    positions: dict[bytes, tuple[int, ...]] = {}
    for position, holder in enumerate(holders):
        if holder:
            positions[holder] = (*positions.get(holder, ()), position)
    return positions
