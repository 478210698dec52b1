"""A provider's signed quote for a lease."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from sledger.protocol.fields import (
    Address,
    Amount,
    Hash,
    Id,
    Signature,
    Time,
    Uint32,
    Uint64,
    json_object,
    keccak,
    pack_id,
)
from sledger.protocol.records import charge_down
from sledger.protocol.signing import Domain
from sledger.protocol.units import MAX_GPUS

MAX_IMAGE_LENGTH = 1000

_TYPEHASH = keccak(
    b"Quote(address renter,bytes32 machineId,uint64 gpus,string image,uint64 rate,uint32 duration,"
    b"uint64 maxCost,uint40 issuedAt,bytes32 salt)"
)

Position = Annotated[int, Field(strict=True, ge=0, lt=MAX_GPUS)]
Image = Annotated[str, Field(max_length=MAX_IMAGE_LENGTH)]


@json_object
@dataclass(frozen=True)
class Quote:
    """A quote file. `gpus` are positions in the machine's samples."""

    version: Literal[1]
    chain_id: Uint64
    leases: Address
    renter: Address
    machine_id: Id
    gpus: Annotated[tuple[Position, ...], Field(min_length=1, max_length=MAX_GPUS)]
    image: Image
    rate_usdc_per_gpu_hour: Amount
    seconds: Uint32
    max_cost_usdc: Amount
    issued_at: Time
    salt: Hash
    signature: Signature

    @property
    def escrow(self) -> int:
        return charge_down(self.seconds * len(self.gpus), self.rate_usdc_per_gpu_hour)

    def signed_values(self) -> tuple[int | bytes, ...]:
        """All but the renter, which comes before them."""
        return (
            pack_id(self.machine_id),
            mask_of(self.gpus),
            keccak(self.image.encode()),
            self.rate_usdc_per_gpu_hour,
            self.seconds,
            self.max_cost_usdc,
            self.issued_at,
            self.salt,
        )

    def digest(self) -> bytes:
        domain = Domain(self.chain_id, self.leases, "Sledger Leases")
        return domain.digest(_TYPEHASH, int(self.renter, 16), *self.signed_values())


def mask_of(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))


def positions_of(mask: int) -> tuple[int, ...]:
    return tuple(position for position in range(MAX_GPUS) if mask >> position & 1)
