"""The custodian's TOML file."""

from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator
from sqlalchemy import URL

from sledger.protocol.fields import Address, Id
from sledger.system.config import RelativePath, Section, Url, Urls, host_and_port
from sledger.system.sql import parse_postgresql
from sledger.system.tls import Tls
from sledger.system.typed import parse_time


class KeySource(Section):
    """One `[[key]]`: a keystore, or a remote signer."""

    keystore: RelativePath | None = None
    password_file: RelativePath | None = None
    signer: Url | None = Field(default=None, repr=False)
    address: Address | None = None
    token_file: RelativePath | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if self.model_fields_set not in (
            {"keystore", "password_file"},
            {"signer", "address"},
            {"signer", "address", "token_file"},
        ):
            raise ValueError("give either keystore and password_file, or signer and address")
        return self


class CustodianConfig(Section):
    version: Literal[1]
    site: Id
    deployment: RelativePath
    rpc: Urls = Field(repr=False)
    listen: Annotated[tuple[str, int], host_and_port(8710)] = "127.0.0.1"  # type: ignore[assignment]
    monitor: Annotated[tuple[str, int], host_and_port(8711)] | None = None
    data: RelativePath
    database: Annotated[URL, PlainValidator(lambda url: parse_postgresql(str(url)))] | None = Field(
        default=None, repr=False
    )
    bundles: RelativePath
    kubo: Urls | None = Field(default=None, repr=False)
    contracts: RelativePath
    holder_key_file: RelativePath
    tls: Tls | None = None
    key: tuple[KeySource, ...] = Field(min_length=1)

    # The limit leaves time to post within the Ledger's ten minutes.
    grace_seconds: int = Field(default=120, ge=0, le=480, strict=True)
    drain_seconds: int = Field(default=300, ge=0, le=86_400, strict=True)
    supplement_seconds: int = Field(default=600, ge=0, le=86_400, strict=True)
    max_fee_gwei: Decimal = Field(default=Decimal(100), gt=0, le=10**6, decimal_places=9)
    bump_seconds: int = Field(default=45, ge=1, le=3600, strict=True)
    rpc_seconds: int = Field(default=20, ge=1, le=120, strict=True)
    takeover_seconds: int = Field(default=30, ge=1, le=3600, strict=True)
    uploads_per_second: int = Field(default=500, ge=1, strict=True)
    own_posts_before: Annotated[int, BeforeValidator(parse_time)] | None = None

    @property
    def database_url(self) -> URL:
        return self.database or URL.create("sqlite", database=str(self.data / "custodian.db"))

    @property
    def lacks_database_file(self) -> bool:
        """Connecting would create it, which only the service should do."""
        return self.database is None and not Path(str(self.database_url.database)).exists()

    @property
    def fee_cap(self) -> int:
        return int(self.max_fee_gwei * 10**9)
