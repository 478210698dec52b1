"""The tables of a meter's TOML file that say where its readings and holders come from."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from sledger.devices.pdu import Pdu, outlet_ids
from sledger.protocol.units import MAX_GPUS
from sledger.system.config import RelativePath, Section, Url

_Uuid = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]


class Gpus(Section):
    source: Annotated[Literal["nvml", "dcgm"], BeforeValidator(lambda text: str(text).lower())]
    url: Url = "http://127.0.0.1:9400/metrics"
    # Their order gives each GPU its position in a sample.
    uuids: tuple[_Uuid, ...] = Field(min_length=1, max_length=MAX_GPUS)

    @model_validator(mode="after")
    def _each_gpu_once(self) -> Self:
        if len(set(self.uuids)) != len(self.uuids):
            raise ValueError("uuids lists one GPU twice; list each once")
        return self


class Holders(Section):
    file: RelativePath
    key_file: RelativePath
    max_age_seconds: int = Field(default=180, ge=1, strict=True)


class SourceConfig(Section):
    gpus: Gpus
    holders: Holders
    pdu: tuple[Pdu, ...] = Field(default=(), max_length=16)

    @model_validator(mode="after")
    def _each_outlet_once(self) -> Self:
        outlets = [outlet for pdu in self.pdu for outlet in outlet_ids(pdu)]
        if len(set(outlets)) != len(outlets):
            raise ValueError("pdu: one outlet is listed twice and would count twice; list each once")
        return self
