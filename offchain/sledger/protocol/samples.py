"""Samples, and the hash chain that a meter signs over an hour of them."""

from dataclasses import dataclass
from functools import lru_cache
from struct import Struct
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field, PlainSerializer, PlainValidator, StrictBool

from sledger.protocol.fields import ZERO_HASH, json_object, keccak, parse_hash, to_hex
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
_SLED = Struct(">BIBB")
_pack_gpu = Struct(">32sBHBBH").pack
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
    """One minute of one machine. `holders` gives, for each holder, the positions of its GPUs."""

    minute: Annotated[int, Field(strict=True, ge=0, lt=SAMPLES_PER_HOUR)]
    watts: Annotated[int, Field(strict=True, ge=0, le=MAX_WATTS)] | None
    power_source: PowerSource | None
    intrusion: StrictBool | None
    holders: dict[_Holder, tuple[Annotated[int, Field(strict=True, ge=0, lt=MAX_GPUS)], ...]]
    # The fields of GpuSample. Plain tuples parse several times faster.
    gpus: tuple[tuple[_Activity, _GpuWatts, _Celsius, Health | None, _EccErrors], ...]


class Head(NamedTuple):
    """Where an hour's chain stands after `length` samples, the last of them taken in `minute`."""

    hash: bytes
    length: int
    minute: int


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
        before = Head(ZERO_HASH, length=0, minute=-1)
        return before._replace(hash=self.checkpoint(before, ended=False))

    def extend(self, head: Head, sample: Sample) -> Head:
        if sample.minute <= head.minute:
            raise InvalidSampleError(f"minute {sample.minute} does not come after minute {head.minute}")
        if len(sample.gpus) != self.gpus:
            raise InvalidSampleError(f"it has {len(sample.gpus)} GPUs and the Registry lists {self.gpus}")
        return Head(keccak(head.hash + _pack(sample)), head.length + 1, sample.minute)

    def checkpoint(self, head: Head, *, ended: bool) -> bytes:
        """The digest that the meter signs after each sample, and again at the hour's end."""
        machine = keccak(self.machine_id.encode())
        return self.domain.digest(
            _CHECKPOINT_TYPEHASH, machine, self.hour_start, head.hash, head.length, ended
        )


def _pack(sample: Sample) -> bytes:
    if (sample.watts is None) != (sample.power_source is None):
        raise InvalidSampleError("it has watts without their source, or a source without watts")
    sled = _SLED.pack(
        sample.minute,
        _NULL_32 if sample.watts is None else sample.watts,
        _CODES[sample.power_source],
        _NULL_8 if sample.intrusion is None else sample.intrusion,
    )
    gpus = [
        _pack_gpu(
            holder,
            _NULL_8 if activity is None else activity,
            _NULL_16 if watts is None else watts,
            _NULL_8 if celsius is None else celsius,
            _CODES[health],
            _NULL_16 if ecc_errors is None else ecc_errors,
        )
        for holder, (activity, watts, celsius, health, ecc_errors) in zip(
            _holder_of_each_gpu(tuple(sample.holders.items()), len(sample.gpus)), sample.gpus, strict=True
        )
    ]
    return sled + b"".join(gpus)


@lru_cache(64)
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
