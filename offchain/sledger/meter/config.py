"""The meter's TOML file."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from sledger.meter.source_config import SourceConfig
from sledger.protocol.fields import Id
from sledger.system.config import RelativePath, Section, Urls
from sledger.system.typed import parse_hour


class NextKey(Section):
    key_file: RelativePath
    from_hour: Annotated[int, BeforeValidator(parse_hour)]


class MeterConfig(SourceConfig):
    version: Literal[1]
    machine: Id
    deployment: RelativePath
    custodian: Urls
    key_file: RelativePath
    next_key: NextKey | None = None
    data: RelativePath
