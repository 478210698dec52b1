"""The custodian's TOML file."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from sledger.protocol.fields import Id
from sledger.system.config import RelativePath, Section, Url
from sledger.system.typed import parse_host_port

_DEFAULT_PORT = 8710


class Keystore(Section):
    keystore: RelativePath
    password_file: RelativePath


class CustodianConfig(Section):
    version: Literal[1]
    site: Id
    deployment: RelativePath
    rpc: Url = Field(repr=False)
    listen: Annotated[
        tuple[str, int], BeforeValidator(lambda text: parse_host_port(str(text), _DEFAULT_PORT))
    ] = "127.0.0.1"  # type: ignore[assignment]
    data: RelativePath
    bundles: RelativePath
    kubo: Url | None = Field(default=None, repr=False)
    contracts: RelativePath
    holder_key_file: RelativePath
    # The limit leaves time to post within the Ledger's ten minutes.
    grace_seconds: int = Field(default=120, ge=0, le=480, strict=True)
    drain_seconds: int = Field(default=300, ge=0, le=86_400, strict=True)
    key: tuple[Keystore, ...] = Field(min_length=1)
