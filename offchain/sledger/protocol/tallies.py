"""A tally: what a meter signs so that a booking on the market is paid."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from sledger.protocol.fields import Address, Hash, Id, Signature, Time, Uint64, json_object, keccak, pack_id
from sledger.protocol.listings import Machine
from sledger.protocol.signing import Domain, abi_words, recover
from sledger.protocol.units import DAY, HOUR, MAX_GPUS, SAMPLES_PER_HOUR

# How long after an hour's end the market takes a tally of it.
TALLY_WINDOW = 7 * DAY
# A meter's tally reaches this far back, so that one signature claims a day.
TALLY_HOURS = 24

_TYPEHASH = keccak(b"Tally(bytes32 machineId,bytes32 holder,uint64 firstHour,uint16[] gpuMinutes)")

_GpuMinutes = Annotated[int, Field(strict=True, ge=0, le=MAX_GPUS * SAMPLES_PER_HOUR)]


@json_object
@dataclass(frozen=True)
class Tally:
    """The GPU-minutes that one booking had of one machine, in each hour from `first_hour` on."""

    machine_id: Id
    holder: Hash
    first_hour: Time
    gpu_minutes: Annotated[tuple[_GpuMinutes, ...], Field(min_length=1, max_length=TALLY_WINDOW // HOUR)]
    signature: Signature

    @property
    def hours(self) -> range:
        return range(self.first_hour, self.first_hour + len(self.gpu_minutes) * HOUR, HOUR)

    @property
    def last_hour(self) -> int:
        return self.hours[-1]

    def digest(self, domain: Domain) -> bytes:
        minutes = keccak(abi_words(*self.gpu_minutes))
        return domain.digest(_TYPEHASH, pack_id(self.machine_id), self.holder, self.first_hour, minutes)

    def signer(self, domain: Domain) -> str | None:
        return recover(self.digest(domain), self.signature)

    def is_of(self, machine: Machine, domain: Domain) -> bool:
        """Whether it is of whole hours, and the meter that is listed for the last of them signed it."""
        meter = machine.meter_in(self.last_hour)
        fits = self.machine_id == machine.machine_id and not self.first_hour % HOUR
        return fits and meter is not None and self.signer(domain) == meter


# The key is left out when there are none, so that a site off the market writes none.
Tallies = Annotated[tuple[Tally, ...], Field(exclude_if=lambda tallies: not tallies)]


@json_object
@dataclass(frozen=True)
class TallyFile:
    """What a meter exports, for a keeper that cannot get it from the custodian."""

    version: Literal[1]
    chain_id: Uint64
    ledger: Address
    tallies: tuple[Tally, ...]
