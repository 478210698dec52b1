"""The meter's TOML file, and the keys that it names."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from sledger.devices.gpus import Uuid, Uuids
from sledger.devices.pci import PciAddress
from sledger.devices.pdu import Pdu, outlet_ids
from sledger.devices.redfish import Bmc
from sledger.holders import Source
from sledger.holders.bmc import BmcSource
from sledger.holders.file import FileSource
from sledger.holders.kubernetes import KubernetesSource
from sledger.holders.market import MarketSource
from sledger.holders.simulated import SimulatedSource
from sledger.holders.slurm import SlurmSource
from sledger.protocol.fields import Id
from sledger.protocol.signing import Key
from sledger.system.config import ONE_OR_MORE, RelativePath, Section, Url, Urls, host_and_port, one_of
from sledger.system.secrets import read_secret
from sledger.system.typed import parse_hour


class Gpus(Section):
    source: Annotated[str, one_of("nvml", "dcgm", "amd", "none", "simulated")]
    url: Url = "http://127.0.0.1:9400/metrics"
    # Their order gives each GPU its position in a sample.
    uuids: Annotated[Uuids, Field(min_length=1)]
    passed_through: Annotated[Uuids, ONE_OR_MORE] = ()
    # Where each of those is on the bus, so that one which falls off does not cast doubt on the others.
    pci: dict[Uuid, PciAddress] = Field(default_factory=dict)

    @property
    def exporter_url(self) -> str:
        is_amds_default = self.source == "amd" and "url" not in self.model_fields_set
        return "http://127.0.0.1:5000/metrics" if is_amds_default else self.url

    @property
    def may_be_hidden(self) -> tuple[str, ...]:
        """The GPUs that are not missing if the source lacks them."""
        return self.uuids if self.source == "none" else self.passed_through


_SOURCES: dict[str, type[Source]] = {
    "file": FileSource,
    "slurm": SlurmSource,
    "kubernetes": KubernetesSource,
    "bmc": BmcSource,
    "market": MarketSource,
    "simulated": SimulatedSource,
}


class _Choice(Section, extra="allow"):
    source: Annotated[str, one_of(*_SOURCES)] = "file"


def _by_source(table: object, info: ValidationInfo) -> Source:
    given = _Choice.model_validate(table).model_dump()
    kind, chosen = _SOURCES[given["source"]], f'source = "{given["source"]}"'
    for key in sorted(given.keys() - kind.model_fields.keys()):
        if any(key in other.model_fields for other in _SOURCES.values()):
            raise ValueError(f"`{key}` has no effect with {chosen}; remove it, or set `source`")
    for key, field in kind.model_fields.items():
        if field.is_required() and key not in given:
            raise ValueError(f"`{key}` is missing, and {chosen} needs it; add it")
    return kind.model_validate(given, context=info.context)


class NextKey(Section):
    key_file: RelativePath
    from_hour: Annotated[int, BeforeValidator(parse_hour)]


class MeterConfig(Section):
    version: Literal[1]
    machine: Id
    deployment: RelativePath
    custodian: Urls
    ca_file: RelativePath | None = None
    key_file: RelativePath
    next_key: NextKey | None = None
    data: RelativePath
    monitor: Annotated[tuple[str, int], host_and_port(8712)] | None = None
    gpus: Gpus
    holders: Annotated[
        FileSource | SlurmSource | KubernetesSource | BmcSource | MarketSource | SimulatedSource,
        PlainValidator(_by_source),
    ]
    pdu: tuple[Pdu, ...] = Field(default=(), max_length=16)
    bmc: Bmc | None = None

    @property
    def database(self) -> Path:
        return self.data / "meter.db"

    @property
    def on_market(self) -> bool:
        return self.holders.source == "market"

    @property
    def has_power_source(self) -> bool:
        return bool(self.pdu or self.bmc) or self.gpus.source == "simulated"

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
        if not self.gpus.pci.keys() <= set(self.gpus.may_be_hidden):
            raise ValueError(
                "gpus.pci: it names a GPU that is not in gpus.passed_through; check its spelling"
            )
        if len({*self.gpus.pci.values()}) < len(self.gpus.pci):
            raise ValueError("gpus.pci: it gives two GPUs one address; look them up with `lspci -D`")
        if self.holders.source == "bmc" and not self.bmc:
            raise ValueError('holders.source: "bmc" needs a [bmc] table; add one')
        if self.holders.source == "kubernetes" and self.gpus.passed_through:
            raise ValueError(
                "gpus.passed_through: an exporter cannot say who holds such a GPU; change holders.source"
            )
        return self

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
