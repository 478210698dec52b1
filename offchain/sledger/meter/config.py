"""The meter's TOML file."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from sledger.meter.source_config import SourceConfig
from sledger.protocol.fields import Id
from sledger.system.config import RelativePath, Section, Urls, host_and_port
from sledger.system.typed import parse_hour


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
