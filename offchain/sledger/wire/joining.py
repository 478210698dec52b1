"""How a new meter joins its site: its one-time token, what it asks the custodian, and the answer."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from sledger.protocol.fields import Hash, Id, Signature, Time, json_object, keccak
from sledger.protocol.units import MAX_GPUS

JOIN_PATH = "/v1/join"

GpuCount = Annotated[int, Field(strict=True, ge=1, le=MAX_GPUS)]


@json_object
@dataclass(frozen=True)
class Token:
    """The file that is carried to the machine."""

    version: Literal[1]
    machine_id: Id
    custodian: str
    # The PEM that the custodian's certificate is checked against. Null if its issuer is a public one.
    ca: str | None
    secret: Hash = field(repr=False)

    @property
    def digest(self) -> bytes:
        return join_digest(self.secret)


def join_digest(secret: bytes) -> bytes:
    return keccak(b"Sledger: a meter joins" + secret)


@json_object
@dataclass(frozen=True)
class Join:
    version: Literal[1]
    machine_id: Id
    secret: Hash = field(repr=False)
    # By the meter's key, of the token's digest. The first key that signs is the only one that ever can.
    signature: Signature
    # How many GPUs it has found. Null until it has looked.
    gpus: GpuCount | None


@json_object
@dataclass(frozen=True)
class Welcome:
    site: Id
    # As the machines file has it.
    gpus: GpuCount
    # The keys of the meter's `[holders]` table, but for `key_file`.
    holders: dict[str, str]
    # The text of the deployment file, and that of the holder key, which a meter on the market does not get.
    deployment: str
    holder_key: str | None = field(repr=False)
    # Null until governance has enrolled the machine with this key.
    first_hour: Time | None
