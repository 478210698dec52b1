"""The node's TOML file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from sledger.chain.fees import KEEPER_MAX_FEE_GWEI, MAX_FEE_GWEI, FeeCap
from sledger.governance.sites import prepare_service
from sledger.protocol.fields import Id
from sledger.system.config import RelativePath, Section, Url, Urls, filled, host_and_port
from sledger.system.files import write_atomically
from sledger.system.secrets import create_token
from sledger.system.typed import parse_node_url
from sledger.system.web import Tls


class MachineConfig(Section):
    """One `[[machine]]`."""

    id: Id
    gpu_memory_gib: int = Field(ge=1, le=10_000, strict=True)
    cores_per_gpu: int = Field(ge=1, le=1024, strict=True)
    memory_mib_per_gpu: int = Field(ge=128, le=2**24, strict=True)
    launcher: tuple[str, ...] | None = Field(default=None, min_length=1)
    internet: bool = Field(default=False, strict=True)
    trusted_execution: bool = Field(default=False, strict=True)


class NodeConfig(Section):
    version: Literal[1]
    site: Id
    deployment: RelativePath
    rpc: Urls = Field(repr=False)
    url: Annotated[str, AfterValidator(parse_node_url)]
    listen: Annotated[tuple[str, int], host_and_port(8750)] = "127.0.0.1"  # type: ignore[assignment]
    monitor: Annotated[tuple[str, int], host_and_port(8751)] | None = None
    behind_proxy: bool = Field(default=False, strict=True)
    tls: Tls | None = None
    ca_file: RelativePath | None = None
    data: RelativePath
    agent_keystore: RelativePath
    keeper_keystore: RelativePath
    password_file: RelativePath
    admin_token_file: RelativePath
    bundles: RelativePath | None = None
    gateway: Url | None = Field(default=None, repr=False)
    kubo: Url | None = Field(default=None, repr=False)
    index: str | None = Field(default=None, repr=False)
    machine: tuple[MachineConfig, ...] = Field(min_length=1, max_length=256)

    poll_seconds: float = Field(default=1, ge=0.05, le=30)
    keeper_seconds: float = Field(default=60, ge=0.1, le=3600)
    recovery_seconds: float = Field(default=300, ge=0.1, le=1800)
    max_fee_gwei: FeeCap = MAX_FEE_GWEI
    keeper_max_fee_gwei: FeeCap = KEEPER_MAX_FEE_GWEI
    requests_per_second: int = Field(default=20, ge=1, strict=True)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if [self.bundles, self.gateway, self.kubo].count(None) != 2:
            raise ValueError("give one of bundles, gateway and kubo, from which the keeper reads tallies")
        if len({machine.id for machine in self.machine}) < len(self.machine):
            raise ValueError("machine: two have the same id; keep one")
        if self.agent_keystore == self.keeper_keystore:
            raise ValueError("keeper_keystore: it is the agent's too; give the keeper a key of its own")
        return self


_TEMPLATE = """\
# A Sledger provider's node. Paths are relative to this file.
version = 1
# The site's id, as the Registry lists it.
site = {site}
# The deployment file, which gives the chain's id and the contracts' addresses.
deployment = {deployment}
# One RPC endpoint, or a list to fail over through. If it holds an API key, keep this file private.
rpc = {rpc}

# Where renters reach the node. Passkeys are tied to this address, and all must be made again if it changes.
url = {url}
# Where the node listens. Put a proxy that does TLS in front of this, or listen publicly with [tls] below.
listen = {listen}
# Set this if a proxy adds X-Forwarded-For, so that each renter has a rate limit of its own.
behind_proxy = false
# Where /metrics and /health are served.
monitor = "127.0.0.1:8751"
# The issuer of the certificate at `url`, unless it is a public one.
# ca_file = "ca.pem"

# The folder that holds the SQLite database, and any transaction that is not yet mined.
data = "node-data"

# The key that signs quotes, reports that workspaces are ready and ends bookings. It cannot withdraw money.
agent_keystore = "agent.json"
# The key that submits tallies, so that bookings are paid. It cannot withdraw money.
keeper_keystore = "keeper.json"
# A file that holds the password of both keystores.
password_file = "password.txt"
# The operator's token. Whoever has it can open access to every workspace, and end every booking.
admin_token_file = "admin-token.txt"

# The Kubo API from which the keeper reads the site's tallies. Give one of kubo, gateway and bundles.
kubo = "http://127.0.0.1:5001"
# An IPFS gateway, in place of kubo.
# gateway = "http://127.0.0.1:8080"
# The custodian's folder of bundles, in place of kubo.
# bundles = "bundles"

# The database that `sledger audit` keeps. With it, each offer also shows the price index.
# index = "index.db"

# How often the chain is read while a lease runs, and so how soon its end closes its shells.
# poll_seconds = 1
# How often the keeper looks for work.
# keeper_seconds = 60
# How long a launcher or a workspace may fail before the node ends the bookings that it cannot serve.
# recovery_seconds = 300
# The most that the agent pays for a unit of gas.
# max_fee_gwei = 100
# The most that the keeper pays for a unit of gas.
# keeper_max_fee_gwei = 5
# The most requests a second from each network address.
# requests_per_second = 20

# Add this table to serve renters over HTTPS, with no proxy.
# [tls]
# certificate = "node.pem"
# key_file = "node-key.pem"

# One table for each machine that you rent out.
[[machine]]
# The machine's id, as the Registry lists it.
id = {machine}
# Each GPU's memory, as renters are shown it.
gpu_memory_gib = 48
# The cores that a workspace gets for each of its GPUs. Leave some for the host.
cores_per_gpu = 8
# The host's memory that a workspace gets for each of its GPUs. Leave some for the host.
memory_mib_per_gpu = 65536
# The command that starts and stops workspaces. Without it, the machine gives no quotes and no shells.
# launcher = ["sudo", "-n", "/usr/local/bin/sledger", "qemu"]
# Whether the machine's workspaces can reach the internet.
internet = false
# Set this if the machine also serves an enclave. It then gives no shells.
trusted_execution = false
"""


def create_node(path: Path, deployment: Path, url: str, **values: str | Sequence[str]) -> dict[str, str]:
    """Write the file, and make the keys and the token unless they exist. Gives each key's address."""
    relative, (agent, keeper) = prepare_service(path, deployment, "agent.json", "keeper.json")
    if not (token := path.with_name("admin-token.txt")).exists():
        create_token(token)
    port = urlsplit(url).port if url.startswith("http://") else None
    values |= {"deployment": relative, "url": url, "listen": f"127.0.0.1:{port or 8750}"}
    text = filled(_TEMPLATE, **values)
    write_atomically(path, text.encode(), mode=0o600, replace=False)
    return {"agent": agent, "keeper": keeper}
