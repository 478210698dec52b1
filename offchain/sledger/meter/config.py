"""The meter's TOML file."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StringConstraints, model_validator

from sledger.devices.gpus import Uuid
from sledger.devices.pdu import Pdu, outlet_ids
from sledger.devices.redfish import Bmc, ResourcePath
from sledger.protocol.fields import Id
from sledger.protocol.signing import Key
from sledger.protocol.units import MAX_GPUS
from sledger.system.config import RelativePath, Section, Url, Urls, host_and_port, one_of
from sledger.system.secrets import read_secret
from sledger.system.typed import parse_hour

# For each lease source, the keys of [holders] that it needs, and those that it may have.
_HOLDER_KEYS = {
    "file": ({"key_file", "file"}, {"max_age_seconds"}),
    "slurm": ({"key_file", "url"}, {"node", "gpu_order"}),
    "kubernetes": ({"key_file"}, {"url", "trust_idle", "skip_shared"}),
    "bmc": ({"key_file", "property"}, {"resource", "free"}),
    "market": ({"rpc"}, {"max_age_seconds"}),
}

_Text = Annotated[str, StringConstraints(strip_whitespace=True)]


def _each_gpu_once(uuids: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(uuids)) != len(uuids):
        raise ValueError("it lists one GPU twice; list each once")
    return uuids


def _gpu_order(order: tuple[str, ...]) -> tuple[str, ...]:
    if order not in (("minor",), ("pci",)) and not (order and all(uuid.startswith("gpu-") for uuid in order)):
        raise ValueError('write "minor", "pci", or a list of UUIDs that start with GPU-')
    return order


def _oem_keys(text: object) -> list[str]:
    # A name may have dots in it, so they separate only where there is no slash.
    keys = re.split("/" if "/" in str(text) else r"\.", str(text).strip().strip("/"))
    if not isinstance(text, str) or "Oem" not in keys[:-1] or not all(keys):
        raise ValueError('write the way to a property under Oem, like "Oem/Acme/Tenant"')
    return keys


_Uuids = Annotated[tuple[Uuid, ...], Field(max_length=MAX_GPUS), AfterValidator(_each_gpu_once)]
_one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Gpus(Section):
    source: Annotated[str, one_of("nvml", "dcgm", "none")]
    url: Url = "http://127.0.0.1:9400/metrics"
    # Their order gives each GPU its position in a sample.
    uuids: Annotated[_Uuids, Field(min_length=1)]
    passed_through: Annotated[_Uuids, _one_or_more] = ()

    @property
    def may_be_hidden(self) -> tuple[str, ...]:
        """The GPUs that are not missing if the source lacks them."""
        return self.uuids if self.source == "none" else self.passed_through


class Holders(Section):
    source: Annotated[str, one_of(*_HOLDER_KEYS)] = "file"
    key_file: RelativePath | None = None
    file: RelativePath | None = None
    max_age_seconds: int = Field(default=180, ge=1, strict=True)
    url: Url | None = None
    rpc: Urls | None = None
    node: Annotated[_Text, Field(min_length=1)] | None = None
    gpu_order: Annotated[_Uuids, _one_or_more, AfterValidator(_gpu_order)] | None = None
    trust_idle: StrictBool = False
    skip_shared: StrictBool = False
    property: Annotated[tuple[str, ...], BeforeValidator(_oem_keys)] | None = None
    resource: ResourcePath | None = None
    free: Annotated[tuple[_Text, ...], _one_or_more] = ()

    @model_validator(mode="after")
    def _keys_fit_the_source(self) -> Self:
        needed, optional = _HOLDER_KEYS[self.source]
        for key in sorted(self.model_fields_set - needed - optional - {"source", "key_file"}):
            raise ValueError(
                f'`{key}` has no effect with source = "{self.source}"; remove it, or set `source`'
            )
        for key in sorted(needed - self.model_fields_set):
            raise ValueError(f'`{key}` is missing, and source = "{self.source}" needs it; add it')
        return self


class SourceConfig(Section):
    gpus: Gpus
    holders: Holders
    pdu: tuple[Pdu, ...] = Field(default=(), max_length=16)
    bmc: Bmc | None = None

    @property
    def has_power_source(self) -> bool:
        return bool(self.pdu or self.bmc)

    @model_validator(mode="after")
    def _each_outlet_once(self) -> Self:
        outlets = [outlet for pdu in self.pdu for outlet in outlet_ids(pdu)]
        if len(set(outlets)) != len(outlets):
            raise ValueError("pdu: one outlet is listed twice and would count twice; list each once")
        return self

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        named = {
            "gpus.passed_through": self.gpus.passed_through,
            "bmc.gpus": self.bmc.gpus if self.bmc else (),
        }
        for key, uuids in named.items():
            if not set(uuids) <= set(self.gpus.uuids):
                raise ValueError(f"{key}: it names a GPU that is not in gpus.uuids; check its spelling")
        if self.holders.source == "bmc" and not self.bmc:
            raise ValueError('holders.source: "bmc" needs a [bmc] table; add one')
        if self.holders.source == "kubernetes" and self.gpus.passed_through:
            raise ValueError(
                "gpus.passed_through: dcgm-exporter cannot say who holds such a GPU; use another lease source"
            )
        return self


class NextKey(Section):
    key_file: RelativePath
    from_hour: Annotated[int, BeforeValidator(parse_hour)]


class MeterConfig(SourceConfig):
    version: Literal[1]
    machine: Id
    deployment: RelativePath
    custodian: Urls
    ca_file: RelativePath | None = None
    key_file: RelativePath
    next_key: NextKey | None = None
    data: RelativePath
    monitor: Annotated[tuple[str, int], host_and_port(8712)] | None = None

    @property
    def database(self) -> Path:
        return self.data / "meter.db"

    @model_validator(mode="after")
    def _tls_if_asked_for(self) -> Self:
        if self.ca_file and not all(url.lower().startswith("https:") for url in self.custodian):
            raise ValueError("ca_file: it does nothing for http://; write each custodian with https://")
        return self


def read_keys(config: MeterConfig) -> Callable[[int], Key]:
    """Gives the key for the hour that starts at a time."""
    key = Key(read_secret(config.key_file))
    if config.next_key is None:
        return lambda _: key
    next_key, from_hour = Key(read_secret(config.next_key.key_file)), config.next_key.from_hour
    return lambda hour_start: next_key if hour_start >= from_hour else key
