"""The deployment file: which contracts, on which chain."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, with_config
from pydantic.alias_generators import to_camel

from sledger.errors import InputError
from sledger.protocol.codec import encode
from sledger.protocol.fields import Address, Uint64
from sledger.protocol.signing import Domain
from sledger.system.files import read_json, write_atomically

MAX_BLOCK_AGE = 180


@with_config(ConfigDict(alias_generator=to_camel, extra="ignore"))
@dataclass(frozen=True, kw_only=True)
class Deployment:
    version: Literal[1] = 1
    chain_id: Uint64
    # No event of the contracts is older.
    block: Uint64
    contracts: dict[str, Address]
    # An RPC endpoint whose last block is older has stalled. A chain that mines only on demand needs more.
    max_block_age_seconds: Annotated[
        int, Field(strict=True, ge=1, lt=2**32, exclude_if=lambda seconds: seconds == MAX_BLOCK_AGE)
    ] = MAX_BLOCK_AGE
    # Only a rehearsal's has it. Every service then reads the time from this file.
    clock_file: Annotated[Path | None, Field(exclude_if=lambda path: path is None)] = None

    @property
    def domain(self) -> Domain:
        return Domain(self.chain_id, self.contracts["Ledger"])


def read_deployment(path: Path) -> Deployment:
    deployment = read_json(Deployment, path)
    for name in ("Registry", "Ledger"):
        if name not in deployment.contracts:
            raise InputError(f"{path}: contracts.{name}: it is missing; add the {name}'s address")
    return deployment


def write_deployment(path: Path, deployment: Deployment) -> None:
    write_atomically(path, encode(deployment, indent=2))
