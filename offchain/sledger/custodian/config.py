"""The custodian's TOML file, and the keys that it lists."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import tomlkit
from pydantic import BeforeValidator, Field, PlainValidator, model_validator
from sqlalchemy import URL

from sledger.bundles.kubo import Kubo
from sledger.bundles.pinning import PinningService
from sledger.chain.fees import MAX_FEE_GWEI, FeeCap, wei
from sledger.chain.sending import BUMP_SECONDS
from sledger.chain.signers import LocalSigner, RemoteSigner, Signer, open_keystore
from sledger.custodian.archive import Archive
from sledger.governance.sites import prepare_service
from sledger.protocol.fields import Address, Id
from sledger.protocol.signing import Domain
from sledger.system.config import RelativePath, Section, Url, Urls, filled, host_and_port
from sledger.system.files import write_atomically
from sledger.system.http import Client
from sledger.system.secrets import create_secret, read_password, read_token
from sledger.system.sql import parse_postgresql, sqlite_url
from sledger.system.typed import parse_time
from sledger.system.web import Tls


class KeySource(Section):
    """One `[[key]]`: a keystore, or a remote signer."""

    keystore: RelativePath | None = None
    password_file: RelativePath | None = None
    signer: Url | None = Field(default=None, repr=False)
    address: Address | None = None
    token_file: RelativePath | None = None
    ca_file: RelativePath | None = None
    certificate: RelativePath | None = None
    key_file: RelativePath | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        given = self.model_fields_set
        is_remote = given >= {"signer", "address"} and not given & {"keystore", "password_file"}
        if not is_remote and given != {"keystore", "password_file"}:
            raise ValueError("give either keystore and password_file, or signer and address")
        if bool(self.certificate) != bool(self.key_file):
            raise ValueError("give certificate and key_file together")
        if (self.certificate or self.ca_file) and not str(self.signer).lower().startswith("https:"):
            raise ValueError("a certificate is used only over TLS; start signer with https://")
        return self


class PinningSource(Section):
    """One `[[pinning]]`."""

    url: Url = Field(repr=False)
    token_file: RelativePath

    def open(self) -> PinningService:
        return PinningService(self.url, read_token(self.token_file))


class Rules(Section):
    """The settings that shape a custodian's work."""

    # The limit leaves time to post within the Ledger's ten minutes.
    grace_seconds: int = Field(default=120, ge=0, le=480, strict=True)
    drain_seconds: int = Field(default=300, ge=0, le=86_400, strict=True)
    supplement_seconds: int = Field(default=600, ge=0, le=86_400, strict=True)
    max_fee_gwei: FeeCap = MAX_FEE_GWEI
    bump_seconds: int = Field(default=BUMP_SECONDS, ge=1, le=3600, strict=True)

    @property
    def fee_cap(self) -> int:
        return wei(self.max_fee_gwei)


class CustodianConfig(Rules):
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
    pinning: tuple[PinningSource, ...] = Field(default=(), max_length=16)
    contracts: RelativePath
    holder_key_file: RelativePath
    tls: Tls | None = None
    key: tuple[KeySource, ...] = Field(min_length=1)

    rpc_seconds: int = Field(default=20, ge=1, le=120, strict=True)
    takeover_seconds: int = Field(default=30, ge=1, le=3600, strict=True)
    uploads_per_second: int = Field(default=500, ge=1, strict=True)
    #: Only after bundles are lost for good: the time before which you are sure that every post is your own.
    own_posts_before: Annotated[int, BeforeValidator(parse_time)] | None = None

    @model_validator(mode="after")
    def _can_serve_its_pins(self) -> Self:
        if self.pinning and not self.kubo:
            raise ValueError("pinning: a service fetches the bundles from your Kubo; set kubo too")
        return self

    def archive(self, domain: Domain) -> Archive:
        return Archive(
            self.bundles, domain, [Kubo(url) for url in self.kubo or ()], self.own_posts_before or 0
        )

    @property
    def database_url(self) -> URL:
        return self.database or sqlite_url(self.data / "custodian.db")

    @property
    def lacks_database_file(self) -> bool:
        """Connecting would create it, which only the service should do."""
        return self.database is None and not Path(str(self.database_url.database)).exists()


class Keyring:
    def __init__(self, read_sources: Callable[[], Iterable[KeySource]]) -> None:
        self._read_sources = read_sources
        self._opened: dict[KeySource, Signer] = {}
        self._open_new()

    @property
    def signers(self) -> list[Signer]:
        return list(self._opened.values())

    def find(self, address: str) -> Signer | None:
        if all(signer.address != address for signer in self.signers):
            self._open_new()
        return next((signer for signer in self.signers if signer.address == address), None)

    def _open_new(self) -> None:
        for source in self._read_sources():
            if source not in self._opened:
                self._opened[source] = _open(source)


def _open(source: KeySource) -> Signer:
    if source.keystore and source.password_file:
        return LocalSigner(open_keystore(source.keystore, read_password(source.password_file)))
    identity = (source.certificate, source.key_file) if source.certificate and source.key_file else None
    token = read_token(source.token_file) if source.token_file else None
    return RemoteSigner(
        str(source.signer), str(source.address), token, Client(source.ca_file, identity=identity)
    )


_TEMPLATE = """\
# A Sledger custodian. Paths are relative to this file.
version = 1
# The site's id, as the Registry lists it.
site = {site}
# The deployment file, which gives the chain's id and the contracts' addresses.
deployment = {deployment}
# One RPC endpoint, or a list to fail over through. If it holds an API key, keep this file private.
rpc = {rpc}

# Where meters send their samples. Meters on other hosts need a management address here, and [tls] below.
listen = "127.0.0.1:8710"
# Where /metrics and /health are served.
monitor = "127.0.0.1:8711"

# The folder that holds the SQLite database.
data = "custodian-data"
# A PostgreSQL database to use in place of SQLite, which allows a standby. Put its password in ~/.pgpass.
# database = "postgresql://sledger@127.0.0.1/sledger"

# The folder that each hour's bundle of records is written to.
bundles = "bundles"
# Kubo's API, or a list of several. Without it, bundles are only in the folder.
# kubo = "http://127.0.0.1:5001"

# The file of agreements, which says who is billed at what rate. `sledger contract add` writes it.
contracts = "contracts.toml"
# The secret that hides the names of accounts. Every meter of the site needs a copy of this file.
holder_key_file = "holders.key"

# How long after the hour to wait for the last samples of a meter that was working.
# grace_seconds = 120
# How long to wait for the meters after the custodian's own outage. It is extended while backlogs arrive.
# drain_seconds = 300
# The least time between two batches of supplements, which bill samples that arrived late.
# supplement_seconds = 600
# The most to pay for a unit of gas.
# max_fee_gwei = 100
# How long a transaction may wait before it is sent again with a higher fee.
# bump_seconds = 45
# How long an RPC endpoint may take to answer before the next is tried.
# rpc_seconds = 20
# How long a standby waits for a leader that has gone quiet.
# takeover_seconds = 30
# The most uploads a second from each network address. Raise it if all meters come through one proxy.
# uploads_per_second = 500

# Add this table to serve the meters over HTTPS.
# [tls]
# certificate = "custodian.pem"
# key_file = "custodian-key.pem"

# A key that signs the site's hours. To rotate, add another [[key]]. The custodian starts to use it when
# governance names it, with no restart.
[[key]]
# The encrypted key.
keystore = "custodian.json"
# A file that holds the keystore's password.
password_file = "password.txt"

# Or use a remote signer. Only signer and address are always needed.
# [[key]]
# The address of a remote signer, such as Web3Signer, in place of a keystore.
# signer = "https://signer.example.com:9000"
# The Ethereum address of the key that the signer holds.
# address = "0x70997970C51812dc3A010C7d01b50e0d17dc79C8"
# A file that holds a bearer token, if the signer asks for one.
# token_file = "signer-token.txt"
# The authority that issued the signer's certificate, unless that is a public one.
# ca_file = "signer-ca.pem"
# The custodian's client certificate, if the signer asks for one.
# certificate = "client.pem"
# That certificate's private key.
# key_file = "client-key.pem"

# A hosted service that keeps a copy of each bundle. It needs kubo above.
# [[pinning]]
# The address of the service's IPFS Pinning Service API.
# url = "https://pinning.example.com/psa"
# A file that holds the service's access token.
# token_file = "pinning-token.txt"
"""


def configuration(site: str, deployment: str, rpc: Sequence[str], settings: Mapping[str, object] = {}) -> str:
    """`settings` replace the template's own, each in its place among the comments."""
    text = filled(_TEMPLATE, site=site, deployment=deployment, rpc=rpc)
    for key, starts in {"kubo": ["kubo ="], "tls": ["[tls]", "certificate =", "key_file ="]}.items():
        for start in starts if key in settings else ():
            text = text.replace(f"\n# {start}", f"\n{start}", 1)
    document = tomlkit.parse(text)
    document.update({key: value for key, value in settings.items() if document[key] != value})
    return tomlkit.dumps(document)


def create_custodian(
    path: Path, site: str, deployment: Path, rpc: Sequence[str], settings: Mapping[str, object] = {}
) -> str:
    """Write the file, and make those that it names unless they exist. Gives the key's address."""
    relative, (address,) = prepare_service(path, deployment, "custodian.json")
    if not (holders := path.with_name("holders.key")).exists():
        create_secret(holders)
    if not (agreements := path.with_name("contracts.toml")).exists():
        write_atomically(agreements, b"version = 1\n", mode=0o600, replace=False)
    write_atomically(path, configuration(site, relative, rpc, settings).encode(), mode=0o600, replace=False)
    return address
