"""Creates contracts so that an interrupted deployment goes on from where it stopped."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ape import chain, project
from ape.api import AccountAPI
from ape.contracts import ContractInstance
from web3.types import Nonce
from web3.utils import get_create_address

from sledger.chain.market import PARTS
from sledger.errors import InputError
from sledger.protocol.codec import encode
from sledger.protocol.fields import Address, Uint64, json_object
from sledger.system.files import read_json, write_atomically


@json_object
@dataclass
class Journal:
    """An unfinished deployment. A nonce is written down before its use, and gives the address."""

    version: Literal[1]
    chain_id: Uint64
    deployer: Address
    block: Uint64
    nonces: dict[str, Uint64] = field(default_factory=dict)


class Creator:
    """`existing` has the contracts that are only checked."""

    def __init__(self, deployer: AccountAPI, path: Path, existing: dict[str, str]) -> None:
        self.deployer, self.path, self._existing = deployer, path, existing
        self.journal = self._open_journal()

    def create(self, name: str, *arguments: object) -> ContractInstance:
        address: Any = self._existing.get(name) or self._mined(name, arguments)
        if not is_compiled_code(name, address):
            other = f"{address} is not this checkout's {name}"
            if name in self._existing:
                raise InputError(f"{other}. Extend it with the release that deployed it, or use --replace.")
            raise self.mismatch(other)
        return ContractInstance(address, project.get_contract(name).contract_type)

    def plan_market(self) -> dict[str, str]:
        """The addresses that its parts will have. They need four nonces in a row, or else start again."""
        nonces, unused = self.journal.nonces, self._nonce()
        first = min(nonces.get(PARTS[0], unused), unused)
        if not all(
            nonces.get(name) == nonce and self._has_code(nonce)
            for name, nonce in zip(PARTS, range(first, unused), strict=False)
        ):
            first = unused
            for name in PARTS:
                nonces.pop(name, None)
        return {name: self._address(first + n) for n, name in enumerate(PARTS)}

    def mismatch(self, what: str) -> InputError:
        return InputError(f"{what}. Remove {self.path} to start anew.")

    def _mined(self, name: str, arguments: tuple[object, ...]) -> str:
        nonce = self.journal.nonces.get(name)
        if nonce is None or not self._has_code(nonce):
            # If an earlier try is still pending, this has the same nonce, and only one of the two is mined.
            nonce = self.journal.nonces[name] = self._nonce()
            write_atomically(self.path, encode(self.journal, indent=2))
            self.deployer.deploy(project.get_contract(name), *arguments, nonce=nonce)
        return str(self._address(nonce))

    def _address(self, nonce: int) -> Any:
        return get_create_address(self.deployer.address, Nonce(nonce))

    def _nonce(self) -> int:
        return int(chain.provider.get_nonce(self.deployer.address))

    def _has_code(self, nonce: int) -> bool:
        return bool(chain.provider.get_code(self._address(nonce)))

    def _open_journal(self) -> Journal:
        if not self.path.exists():
            return Journal(1, chain.chain_id, self.deployer.address, chain.blocks.height)
        journal = read_json(Journal, self.path)
        if (journal.chain_id, journal.deployer) != (chain.chain_id, self.deployer.address):
            raise InputError(
                f"{self.path}: {journal.deployer} began it on chain {journal.chain_id}. "
                "Use those, or remove it."
            )
        # A local chain may have been started afresh.
        journal.block = min(journal.block, chain.blocks.height)
        return journal


def is_compiled_code(name: str, address: Any) -> bool:
    # The compiler leaves PUSH32 and 32 zeros wherever the constructor fills in an immutable.
    compiled = project.get_contract(name).contract_type.get_runtime_bytecode()
    pieces = bytes(compiled or b"").split(b"\x7f" + bytes(32))
    code = bytes(chain.provider.get_code(address))
    return bool(re.fullmatch(rb"\x7f.{32}".join(map(re.escape, pieces)), code, re.DOTALL))
