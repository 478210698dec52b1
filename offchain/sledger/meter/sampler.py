"""Turns what was seen in a minute into a signed sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sledger.devices.gpus import GpuReading, GpuTracker
from sledger.meter.buffer import Buffer
from sledger.protocol.samples import PowerSource, Sample, SampleChain
from sledger.protocol.signing import Domain, Key
from sledger.protocol.units import HOUR, MAX_WATTS, MINUTE, format_time, hour_of
from sledger.system import log
from sledger.system.health import Complaint
from sledger.wire.uplink import SignedSample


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
        """None if the holders are unknown. Call it every minute, since `tracker` keeps the GPUs' past."""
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


class Sampler:
    def __init__(
        self,
        buffer: Buffer,
        domain: Domain,
        machine_id: str,
        uuids: Sequence[str],
        key_at: Callable[[int], Key],
    ) -> None:
        self._buffer = buffer
        self._domain = domain
        self._machine_id = machine_id
        self._uuids = uuids
        self._key_at = key_at
        self._tracker = GpuTracker(uuids)
        self._repeat = Complaint(log.warning, "minute_repeated")

    def record(self, now: float, seen: Observation) -> bool:
        """Store the sample of the minute that `now` is in, and end every hour that has no minute left.

        False if there was no sample to store, or the minute can no longer be signed.
        """
        hour_start, minute = hour_of(now), int(now % HOUR // MINUTE)
        chain = self._chain(hour_start)
        hour = self._buffer.open_hour(hour_start, chain.start())
        sample = seen.sample(now, self._tracker)

        taken = hour.ended or minute <= hour.head.minute
        if taken:
            self._repeat.make(
                f"The minute of {format_time(int(now))} is signed or past. Has the clock stepped back?"
            )
        elif sample is not None:
            head = chain.extend(hour.head, sample)
            signature = self._key_at(hour_start).sign(chain.checkpoint(head, ended=False))
            self._buffer.append(hour_start, SignedSample(sample, signature), head)
            self._repeat.settle("Minutes are signed again.")
        self.end_hours(now + MINUTE)
        return sample is not None and not taken

    def end_hours(self, now: float) -> None:
        for hour_start, head in self._buffer.unended_hours(before=hour_of(now)).items():
            checkpoint = self._chain(hour_start).checkpoint(head, ended=True)
            self._buffer.end_hour(hour_start, self._key_at(hour_start).sign(checkpoint))

    def _chain(self, hour_start: int) -> SampleChain:
        return SampleChain(self._domain, self._machine_id, hour_start, len(self._uuids))
