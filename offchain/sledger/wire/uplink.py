"""What a meter sends to its custodian, and the answer."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, PlainValidator, StrictBool, with_config
from pydantic.alias_generators import to_camel

from sledger.protocol.fields import Id, Signature, Time, json_object
from sledger.protocol.samples import Sample
from sledger.protocol.tallies import Tallies
from sledger.protocol.units import SAMPLES_PER_HOUR

UPLOAD_PATH = "/v1/samples"
# A refusal that only needs waiting out.
TOO_EARLY = "the Registry does not list this machine yet, since its first hour has not begun"
# 64 GPUs that each change booking every minute need 1.7 MiB for an hour's samples and tallies.
MAX_UPLOAD_BYTES = 2 * 1024 * 1024

UnixTime = Annotated[float, Field(ge=0, lt=1e11)]
Count = Annotated[int, Field(strict=True, ge=0, le=SAMPLES_PER_HOUR)]


@json_object
@dataclass(frozen=True, slots=True)
class SignedSample:
    """A sample, and the meter's signature of the checkpoint after it."""

    sample: Sample
    signature: Signature


_Malformed = Annotated[None, PlainValidator(lambda _: None)]


@json_object
@dataclass(frozen=True)
class Upload:
    """One hour's samples from number `offset` on. `end` signs the checkpoint that ends the hour after them.

    A malformed sample reads as None, so that those before it can still be kept.
    """

    version: Literal[1]
    machine_id: Id
    hour_start: Time
    offset: Count
    samples: Annotated[
        tuple[Annotated[SignedSample | _Malformed, Field(union_mode="left_to_right")], ...],
        Field(max_length=SAMPLES_PER_HOUR),
    ]
    end: Signature | None
    # The meter's clock, in Unix seconds. It is not signed, and serves only to report skew.
    sent_at: UnixTime | None = None
    # With `end`: one for each booking on the market that held a GPU in the hour.
    tallies: Tallies = ()


# A meter ignores keys that it does not know, so that the custodian can be upgraded first.
@with_config(ConfigDict(alias_generator=to_camel, extra="ignore"))
@dataclass(frozen=True)
class Receipt:
    """How much of the hour the custodian has on disk. `refused` says why it did not take the next sample."""

    count: Count
    ended: StrictBool
    refused: str | None
    # The custodian's clock.
    time: UnixTime
    # Differs after each start. Its database may then be new or restored, and lack what it acknowledged.
    run: Annotated[str, Field(max_length=64)]
    # This machine's samples of earlier hours are anchored, or were never taken. Null if none wait.
    oldest_held: Time | None
