"""Samples, and the hash chain that a meter signs over an hour of them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import chain, count, groupby, repeat
from operator import attrgetter, iadd, is_, lt
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import Field, PlainSerializer, PlainValidator, StrictBool
from sha3 import keccak_256

from sledger.protocol.fields import ZERO_HASH, id_hash, json_object, keccak, parse_hash, to_hex
from sledger.protocol.signing import Domain
from sledger.protocol.units import MAX_GPUS, MAX_WATTS, SAMPLES_PER_HOUR

MAX_ACTIVITY = 100
MAX_GPU_WATTS = 10_000
MAX_CELSIUS = 150
MAX_ECC_ERRORS = 65_534

Health = Literal["ok", "warning", "fault", "missing"]
PowerSource = Literal["pdu", "bmc"]

_CHECKPOINT_TYPEHASH = keccak(
    b"Checkpoint(string machineId,uint64 hourStart,bytes32 head,uint8 count,bool ended)"
)
_MACHINE = struct.Struct(">BIBB")
_GPU = struct.Struct(">32sBHBBH")
_NULL_8, _NULL_16, _NULL_32 = 0xFF, 0xFFFF, 0xFFFFFFFF
_CODES: dict[object, int] = {
    None: _NULL_8,
    **{value: code for values in (Health, PowerSource) for code, value in enumerate(get_args(values))},
}


# Every sample spells its holders again, and a site has few.
_Holder = Annotated[
    bytes,
    PlainValidator(lru_cache(4096)(parse_hash)),
    PlainSerializer(lru_cache(4096)(to_hex), return_type=str),
]
_Activity = Annotated[int, Field(strict=True, ge=0, le=MAX_ACTIVITY)] | None
_GpuWatts = Annotated[int, Field(strict=True, ge=0, le=MAX_GPU_WATTS)] | None
_Celsius = Annotated[int, Field(strict=True, ge=0, le=MAX_CELSIUS)] | None
_EccErrors = Annotated[int, Field(strict=True, ge=0, le=MAX_ECC_ERRORS)] | None
# For each holder, the positions of its GPUs.
Holders = dict[_Holder, tuple[Annotated[int, Field(strict=True, ge=0, lt=MAX_GPUS)], ...]]


class GpuSample(NamedTuple):
    """One GPU's readings. None means that it was not seen."""

    activity: _Activity
    watts: _GpuWatts
    celsius: _Celsius
    health: Health | None
    ecc_errors: _EccErrors


@json_object
@dataclass(frozen=True, slots=True)
class Sample:
    """One minute of one machine."""

    minute: Annotated[int, Field(strict=True, ge=0, lt=SAMPLES_PER_HOUR)]
    watts: Annotated[int, Field(strict=True, ge=0, le=MAX_WATTS)] | None
    power_source: PowerSource | None
    intrusion: StrictBool | None
    holders: Holders
    # The fields of GpuSample. Plain tuples parse several times faster.
    gpus: tuple[tuple[_Activity, _GpuWatts, _Celsius, Health | None, _EccErrors], ...]


class Readings(NamedTuple):
    """Some samples, field by field, which is many times as fast to work through."""

    minutes: Sequence[int]
    outlet_watts: Sequence[Any]
    power_sources: Sequence[Any]
    intrusions: Sequence[Any]
    # Holders seldom change, so they are given once for each run of samples, with its length.
    holders: list[tuple[Holders, int]]
    gpu_counts: set[int]
    # The GPUs' fields go sample by sample, then GPU by GPU.
    activity: list[Any]
    watts: list[Any]
    celsius: list[Any]
    health: list[Any]
    ecc_errors: list[Any]

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Readings":
        *machine, holders, gpus = zip(*map(_FIELDS, samples), strict=True) if samples else [()] * 6
        runs = [(held, len(list(run))) for held, run in groupby(holders)]
        flat: list[Any] = reduce(iadd, chain.from_iterable(gpus), [])
        return cls._make((*machine, runs, {*map(len, gpus)}, *[flat[field::5] for field in range(5)]))


_FIELDS = attrgetter(*Sample.__slots__)


class Head(NamedTuple):
    """Where an hour's chain stands after `length` samples, the last of them taken in `minute`."""

    hash: bytes
    length: int
    minute: int


_BEFORE_THE_START = Head(ZERO_HASH, length=0, minute=-1)


class InvalidSampleError(ValueError):
    pass


@dataclass(frozen=True)
class SampleChain:
    """The chain of one machine, with this many GPUs, in one hour."""

    domain: Domain
    machine_id: str
    hour_start: int
    gpus: int

    def start(self) -> Head:
        return Head(self.checkpoint(_BEFORE_THE_START, ended=False), length=0, minute=-1)

    def extend(self, head: Head, sample: Sample) -> Head:
        if sample.minute <= head.minute:
            raise InvalidSampleError(f"minute {sample.minute} does not come after minute {head.minute}")
        if len(sample.gpus) != self.gpus:
            raise InvalidSampleError(f"it has {len(sample.gpus)} GPUs and the Registry lists {self.gpus}")
        return Head(keccak(head.hash + _pack(sample)), head.length + 1, sample.minute)

    def extend_all(self, head: Head, samples: Sequence[Sample], readings: Readings) -> Head:
        """What `extend` gives one sample at a time, three times as fast."""
        minutes, watts, sources, intrusions = readings[:4]
        if (
            readings.gpu_counts != {self.gpus}
            or not all(map(lt, (head.minute, *minutes), minutes))
            or [*map(is_, watts, repeat(None))] != [*map(is_, sources, repeat(None))]
        ):
            # There are none, or one is wrong and this says how.
            return reduce(self.extend, samples, head)
        machines = map(
            _MACHINE.pack,
            minutes,
            map({None: _NULL_32}.get, watts, watts),
            map(_CODES.get, sources),
            map(_CODES.get, intrusions, intrusions),
        )
        digest, gpus, size = head.hash, _pack_all_gpus(readings, self.gpus), self.gpus * _GPU.size
        for start, machine in zip(count(0, size), machines):
            digest = keccak_256(digest + machine + gpus[start : start + size]).digest()
        return Head(digest, head.length + len(minutes), minutes[-1])

    def checkpoint(self, head: Head, *, ended: bool) -> bytes:
        """The digest that the meter signs after each sample, and again at the hour's end."""
        machine = id_hash(self.machine_id)
        return self.domain.digest(
            _CHECKPOINT_TYPEHASH, machine, self.hour_start, head.hash, head.length, ended
        )


def _pack(sample: Sample) -> bytes:
    if (sample.watts is None) != (sample.power_source is None):
        raise InvalidSampleError("it has watts without their source, or a source without watts")
    machine = _MACHINE.pack(
        sample.minute,
        _NULL_32 if sample.watts is None else sample.watts,
        _CODES[sample.power_source],
        _NULL_8 if sample.intrusion is None else sample.intrusion,
    )
    holders = _holder_of_each_gpu(tuple(sample.holders.items()), len(sample.gpus))
    gpus = [
        _GPU.pack(
            holder,
            _NULL_8 if activity is None else activity,
            _NULL_16 if watts is None else watts,
            _NULL_8 if celsius is None else celsius,
            _CODES[health],
            _NULL_16 if ecc_errors is None else ecc_errors,
        )
        for holder, (activity, watts, celsius, health, ecc_errors) in zip(holders, sample.gpus, strict=True)
    ]
    return machine + b"".join(gpus)


def _pack_all_gpus(readings: Readings, gpus: int) -> bytes:
    """Lays out the holders, and then fills in each field for all the GPUs at once."""
    packed, offset = bytearray(), len(ZERO_HASH)
    for held, length in readings.holders:
        holders = _holder_of_each_gpu(tuple(held.items()), gpus)
        packed += b"".join([holder.ljust(_GPU.size) for holder in holders]) * length
    for values, code in zip(readings[-5:], "BHBBH", strict=True):
        width = struct.calcsize(code)
        # Health and errors seldom change.
        if values and values[0] is values[-1] and values.count(values[0]) == len(values):
            field = _pack_field(values[:1], code) * len(values)
        else:
            field = _pack_field(values, code)
        for byte in range(width):
            packed[offset + byte :: _GPU.size] = field[byte::width]
        offset += width
    return bytes(packed)


def _pack_field(values: list[Any], code: str) -> bytes | bytearray:
    try:
        return bytearray(values) if code == "B" else struct.pack(f">{len(values)}H", *values)
    except (TypeError, struct.error):
        codes = _CODES | {None: _NULL_8 if code == "B" else _NULL_16}
        return struct.pack(f">{len(values)}{code}", *map(codes.get, values, values))


@lru_cache(1024)
def _holder_of_each_gpu(held: tuple[tuple[bytes, tuple[int, ...]], ...], gpus: int) -> tuple[bytes, ...]:
    holders = [ZERO_HASH] * gpus
    for holder, positions in held:
        if holder == ZERO_HASH or not positions:
            raise InvalidSampleError("it names a holder that is zero or holds nothing")
        for position in positions:
            if position >= len(holders) or holders[position] != ZERO_HASH:
                raise InvalidSampleError(f"GPU {position} does not exist or is held twice")
            holders[position] = holder
    return tuple(holders)
