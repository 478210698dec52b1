"""Turns what was seen in a minute into a signed sample, and a booking's hours into signed tallies."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sledger.devices.gpus import UNSEEN, GpuReading, GpuTracker
from sledger.meter.buffer import Buffer
from sledger.protocol.samples import GpuSample, PowerSource, Sample, SampleChain
from sledger.protocol.signing import Domain, Key
from sledger.protocol.tallies import Tally
from sledger.protocol.units import HOUR, MAX_WATTS, MINUTE, count, format_time, hour_of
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
    # Whether the holders are bookings on the market, which are paid on tallies.
    on_market: bool = False
    # The passed-through GPUs that answered on the PCI bus.
    on_bus: Collection[str] = ()

    def sample(self, now: float, tracker: GpuTracker) -> Sample | None:
        """None if the holders are unknown. Call it every minute, since `tracker` keeps the GPUs' past."""
        gpus = tracker.sample(self.gpus, now, self.passed_through)
        if self.holders is None:
            return None
        watts = round(self.watts) if self.watts is not None and 0 <= self.watts <= MAX_WATTS else None
        source = None if watts is None else self.power_source
        held = [
            self.holders.get(uuid) if self.counts(uuid, gpu) else None
            for uuid, gpu in zip(tracker.uuids, gpus, strict=True)
        ]
        holders = _positions(held)
        return Sample(int(now % HOUR // MINUTE), watts, source, self.intrusion, holders, gpus)

    def counts(self, uuid: str, gpu: GpuSample) -> bool:
        """The market pays without a person's review, so there a GPU counts only if it is seen, and is fit."""
        is_seen = gpu != UNSEEN or uuid in self.on_bus
        return not self.on_market or (is_seen and gpu.health not in ("fault", "missing"))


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
        self.unseen = Complaint(log.error, "gpus_unseen")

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
            bookings = {*seen.holders.values()} if seen.on_market and seen.holders else ()
            self._buffer.append(hour_start, SignedSample(sample, signature), head, bookings)
            self._repeat.settle("Minutes are signed again.")
            if lost := len({*self._tracker.uuids} & {*(seen.holders or ())}) - sum(
                map(len, sample.holders.values())
            ):
                unpaid = f"It does not see {count(lost, 'booked GPU')} working, so that time is not paid."
                self.unseen.make(f"{unpaid} Run `sledger meter doctor`.")
            else:
                self.unseen.settle("Every booked GPU is seen again.")
        self.end_hours(now + MINUTE)
        return sample is not None and not taken

    def end_hours(self, now: float) -> None:
        for hour_start, head in sorted(self._buffer.unended_hours(before=hour_of(now)).items()):
            key, checkpoint = self._key_at(hour_start), self._chain(hour_start).checkpoint(head, ended=True)
            self._buffer.end_hour(hour_start, key.sign(checkpoint), [*self._tallies(hour_start, key)])

    def _tallies(self, hour_start: int, key: Key) -> Iterator[Tally]:
        """Each goes on from what this key signed an hour before, so that no hour gets a second value."""
        reach = self._buffer.reach(hour_start)
        for holder, minutes in self._buffer.booked_minutes(hour_start).items():
            before = self._buffer.tally(hour_start - HOUR, holder)
            earlier = before.gpu_minutes if before and before.signer(self._domain) == key.address else ()
            hours = (*earlier, minutes)[-reach:]
            tally = Tally(self._machine_id, holder, hour_start - (len(hours) - 1) * HOUR, hours, b"")
            yield replace(tally, signature=key.sign(tally.digest(self._domain)))

    def _chain(self, hour_start: int) -> SampleChain:
        return SampleChain(self._domain, self._machine_id, hour_start, len(self._uuids))
