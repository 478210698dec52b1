"""The node's TOML file."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from sledger.protocol.fields import Id
from sledger.system.config import RelativePath, Section, Url, Urls, host_and_port
from sledger.system.http import parse_node_url
from sledger.system.tls import Tls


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
    requests_per_second: int = Field(default=20, ge=1, strict=True)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if [self.bundles, self.gateway, self.kubo].count(None) != 2:
            raise ValueError("give one of bundles, gateway and kubo, from which the keeper reads records")
        if len({machine.id for machine in self.machine}) < len(self.machine):
            raise ValueError("machine: two have the same id; keep one")
        if self.agent_keystore == self.keeper_keystore:
            raise ValueError("keeper_keystore: it is the agent's too; give the keeper a key of its own")
        return self
