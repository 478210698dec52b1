"""Creates contracts so that an interrupted deployment goes on from where it stopped."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from ape import chain, project
from ape.api import AccountAPI
from eth_utils.address import to_checksum_address
from web3.contract.contract import Contract, ContractConstructor
from web3.types import Nonce
from web3.utils import get_create_address

from sledger.chain.sending import next_nonce
from sledger.chain.wallet import Wallet
from sledger.errors import InputError
from sledger.protocol.codec import encode
from sledger.protocol.fields import Address, Uint64, json_object, parse_hex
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


@cache
def compiled() -> dict[str, Any]:
    """All at once, as for the package and for verifiers. Ape's own cache may be of a part of the sources."""
    return {name: each.contract_type for name, each in project.load_contracts(use_cache=False).items()}


class ApeSigner:
    """Any Ape account, such as a hardware wallet."""

    def __init__(self, account: AccountAPI) -> None:
        self._account, self.address = account, str(account.address)

    def sign_transaction(self, transaction: Mapping[str, Any]) -> bytes:
        ecosystem = chain.provider.network.ecosystem
        signed = self._account.sign_transaction(
            ecosystem.create_transaction(sender=self.address, **transaction)
        )
        if signed is None:
            raise InputError("The transaction was not signed. Run the command again to go on.")
        return bytes(signed.serialize_transaction())


class Creator:
    """`existing` has the contracts that are only checked."""

    def __init__(self, wallet: Wallet, path: Path, existing: dict[str, str]) -> None:
        self._wallet, self._node, self.path, self._existing = wallet, wallet.node, path, existing
        self.journal = self._open_journal()
        # The constructor's, in hex, of each contract that is not `existing`.
        self.arguments: dict[str, str] = {}
        wallet.resume()

    def create(self, name: str, *arguments: object) -> Contract:
        abi = [entry.model_dump(mode="json", by_alias=True) for entry in compiled()[name].abi]
        code = bytes(compiled()[name].get_deployment_bytecode() or b"")
        if not (address := self._existing.get(name)):
            creation = self._node.web3.eth.contract(abi=abi, bytecode=code).constructor(*arguments)
            address = self._mined(name, creation)
            self.arguments[name] = parse_hex(creation.data_in_transaction)[len(code) :].hex()
        if not is_compiled_code(name, self._node.code(address)):
            other = f"{address} is not this checkout's {name}"
            if name in self._existing:
                raise InputError(f"{other}. Extend it with the release that deployed it, or use --replace.")
            raise self.mismatch(other)
        return self._node.web3.eth.contract(to_checksum_address(address), abi=abi)

    def plan(self, parts: Sequence[str]) -> dict[str, str]:
        """The addresses that these will have. They need nonces in a row, or else start again."""
        nonces, unused = self.journal.nonces, self._nonce()
        first = min(nonces.get(parts[0], unused), unused)
        if not all(
            nonces.get(name) == nonce and self._has_code(nonce)
            for name, nonce in zip(parts, range(first, unused), strict=False)
        ):
            first = unused
            for name in parts:
                nonces.pop(name, None)
        return {name: self._address(first + n) for n, name in enumerate(parts)}

    def mismatch(self, what: str) -> InputError:
        return InputError(f"{what}. Remove {self.path} to start anew.")

    def _mined(self, name: str, creation: ContractConstructor) -> str:
        nonce = self.journal.nonces.get(name)
        if nonce is None or not self._has_code(nonce):
            # If an earlier try is still pending, this has the same nonce, and only one of the two is mined.
            nonce = self.journal.nonces[name] = self._nonce()
            write_atomically(self.path, encode(self.journal, indent=2))
            self._wallet.send(creation, f"Create the {name}")
        return str(self._address(nonce))

    def _address(self, nonce: int) -> Any:
        return get_create_address(to_checksum_address(self._wallet.address), Nonce(nonce))

    def _nonce(self) -> int:
        return next_nonce(self._node, self._wallet.address)

    def _has_code(self, nonce: int) -> bool:
        return bool(self._node.code(self._address(nonce)))

    def _open_journal(self) -> Journal:
        if not self.path.exists():
            return Journal(1, self._node.chain_id, self._wallet.address, self._node.head().number)
        journal = read_json(Journal, self.path)
        if (journal.chain_id, journal.deployer) != (self._node.chain_id, self._wallet.address):
            raise InputError(
                f"{self.path}: {journal.deployer} began it on chain {journal.chain_id}. "
                "Use those, or remove it."
            )
        # A local chain may have been started afresh.
        journal.block = min(journal.block, self._node.head().number)
        return journal


def is_compiled_code(name: str, code: bytes) -> bool:
    # The compiler leaves PUSH32 and 32 zeros wherever the constructor fills in an immutable.
    pieces = bytes(compiled()[name].get_runtime_bytecode() or b"").split(b"\x7f" + bytes(32))
    return bool(re.fullmatch(rb"\x7f.{32}".join(map(re.escape, pieces)), code, re.DOTALL))
