"""`ape run deploy`: deploy the contracts to any Ape network."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import click
import rlp
from ape import accounts, chain, project
from ape.api import AccountAPI, NetworkAPI
from ape.cli import ConnectedProviderCommand
from ape.contracts import ContractInstance
from ape.exceptions import ApeException, ProviderError

from sledger.chain.deployment import Deployment, read_deployment, write_deployment
from sledger.cli.options import ADDRESS, PATH, example
from sledger.errors import InputError, SledgerError
from sledger.protocol.codec import encode
from sledger.protocol.fields import Address, Uint64, json_object, keccak, to_address
from sledger.system.clock import DEVELOPMENT_CHAINS
from sledger.system.files import read_json, write_atomically


class DeployError(click.ClickException):
    exit_code = 2


class DeployCommand(ConnectedProviderCommand):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ProviderError as error:
            # Its text holds the node's URL, and so perhaps an API key.
            raise DeployError(f"No node answered ({type(error).__name__}). Check --network.") from None


@json_object
@dataclass
class Journal:
    """An unfinished deployment. A nonce is written down before its use, and gives the address."""

    version: Literal[1]
    chain_id: Uint64
    deployer: Address
    block: Uint64
    nonces: dict[str, Uint64] = field(default_factory=dict)


@click.command(
    cls=DeployCommand,
    epilog=example("ape run deploy --network ethereum:sepolia:node --account deployer --governance 0xSAFE"),
)
@click.option(
    "--account", "alias", help="The Ape account that pays. On a local network, a test account by default."
)
@click.option("--governance", type=ADDRESS, help="Offer governance to this multisig, which must then accept.")
@click.option("--stablecoin", type=ADDRESS, help="Also deploy the Settlement, for this dollar of 6 decimals.")
@click.option("--out", type=PATH, help="The deployment file. By default deployments/ECOSYSTEM-NETWORK.json.")
@click.option(
    "--replace", is_flag=True, help="Deploy anew although the file exists, which is kept as a backup."
)
def cli(
    network: NetworkAPI, alias: str | None, governance: Any, stablecoin: Any, out: Path | None, replace: bool
) -> None:
    """Deploy the contracts, check them, and write the deployment file.

    With --stablecoin, a deployment that lacks a Settlement gets one.
    If it is interrupted, run it again: it goes on from where it stopped.
    """
    # Ape calls every network that is given by its URL "custom".
    name = chain.chain_id if network.name == "custom" else network.name
    path = out or project.path / "deployments" / f"{network.ecosystem.name}-{name}.json"
    is_dev = network.is_dev or chain.chain_id in DEVELOPMENT_CHAINS
    if path.is_dir():
        raise DeployError(f"{path} is a folder. Give --out a file's name.")
    if stablecoin and not chain.provider.get_code(stablecoin):
        raise DeployError(f"--stablecoin: {stablecoin} is not a contract on this network. Check the address.")
    if governance and not is_dev and not chain.provider.get_code(governance):
        click.echo(
            f"Warning: {governance} is not a contract on this network, so it is not a multisig.", err=True
        )
    try:
        kept = read_deployment(path) if path.exists() and not replace and stablecoin else None
        if path.exists() and not replace and (kept is None or "Settlement" in kept.contracts):
            raise DeployError(
                f"{path} exists. Pass --replace to deploy new contracts, or --out for another file."
            )
        deploy(_deployer(is_dev, alias), governance, stablecoin, path, kept)
    except (SledgerError, ApeException) as error:
        raise DeployError(f"{error}\nNothing is lost: run the command again to go on.") from None
    if network.is_local:
        click.echo(
            "A local chain that Ape started ends with this command. Name a running one with --network URL."
        )


def deploy(
    deployer: AccountAPI, governance: str | None, stablecoin: str | None, path: Path, kept: Deployment | None
) -> None:
    """`kept` is a deployment that only lacks its Settlement."""
    if kept and (governance or kept.chain_id != chain.chain_id):
        raise DeployError(
            f"To add a Settlement to {path}, use chain {kept.chain_id} and leave out --governance."
        )
    journal_path = path.with_suffix(".partial")
    journal = _open_journal(journal_path, deployer)

    def mined(name: str, *arguments: str) -> Any:
        nonce = journal.nonces.get(name)
        if nonce is None or not chain.provider.get_code(_address_at(deployer, nonce)):
            # If an earlier try is still pending, this has the same nonce, and only one of the two is mined.
            nonce = journal.nonces[name] = chain.provider.get_nonce(deployer.address)
            write_atomically(journal_path, encode(journal, indent=2))
            deployer.deploy(project.get_contract(name), *arguments, nonce=nonce)
        return _address_at(deployer, nonce)

    def create(name: str, *arguments: str) -> ContractInstance:
        address = (kept and kept.contracts.get(name)) or mined(name, *arguments)
        if not _is_compiled_code(name, bytes(chain.provider.get_code(address))):
            raise InputError(f"{address} is not this checkout's {name}. Remove {journal_path} to start anew.")
        return ContractInstance(address, project.get_contract(name).contract_type)

    registry = create("Registry", deployer.address)
    ledger = create("Ledger", registry.address)
    contracts = {"Registry": str(registry.address), "Ledger": str(ledger.address)}
    settlement = create("Settlement", ledger.address, stablecoin) if stablecoin else None
    if settlement:
        contracts["Settlement"] = str(settlement.address)
    if governance and governance not in (registry.owner(), registry.pendingOwner()):
        registry.transferOwnership(governance, sender=deployer)

    _, name, version, chain_id, verifier, *_ = ledger.eip712Domain()
    if (name, version, chain_id, verifier) != ("Sledger", "1", journal.chain_id, ledger.address):
        raise InputError(f"The Ledger signs in the wrong domain. Remove {journal_path} to start anew.")
    governed = kept or registry.owner() in (deployer.address, governance)
    settles = not settlement or (settlement.ledger(), settlement.token()) == (ledger.address, stablecoin)
    if not (ledger.registry() == registry.address and governed and settles):
        raise InputError(
            f"The contracts are not wired as they should be. Remove {journal_path} to start anew."
        )

    if path.exists():
        previous = path.read_bytes()
        write_atomically(path.with_suffix(f".{keccak(previous).hex()[:8]}.bak"), previous)
    block, others = (kept.block, kept.contracts) if kept else (journal.block, {})
    write_deployment(path, Deployment(chain_id=journal.chain_id, block=block, contracts=others | contracts))
    journal_path.unlink()
    for name, address in contracts.items():
        click.echo(f"{name:<11}{address}")
    click.echo(f"Checked each, and wrote {path}.")
    if governance and registry.owner() != governance:
        click.echo(
            f"{deployer.address} governs until {governance} accepts: see `sledger ownership accept --help`."
        )


def _deployer(is_dev: bool, alias: str | None) -> AccountAPI:
    if alias is None and is_dev:
        return accounts.test_accounts[0]
    if alias not in accounts.aliases:
        raise DeployError(
            "Give --account with an alias from `ape accounts list`. `ape accounts import` adds one."
        )
    return accounts.load(str(alias))


def _open_journal(path: Path, deployer: AccountAPI) -> Journal:
    if not path.exists():
        return Journal(1, chain.chain_id, deployer.address, chain.blocks.height)
    journal = read_json(Journal, path)
    if (journal.chain_id, journal.deployer) != (chain.chain_id, deployer.address):
        raise InputError(
            f"{path}: {journal.deployer} began it on chain {journal.chain_id}. Use those, or remove it."
        )
    # A local chain may have been started afresh.
    journal.block = min(journal.block, chain.blocks.height)
    return journal


def _address_at(deployer: AccountAPI, nonce: int) -> Any:
    return to_address(keccak(rlp.encode([bytes.fromhex(deployer.address[2:]), nonce]))[12:])


def _is_compiled_code(name: str, code: bytes) -> bool:
    # The compiler leaves PUSH32 and 32 zeros wherever the constructor fills in an immutable.
    compiled = project.get_contract(name).contract_type.get_runtime_bytecode()
    pieces = bytes(compiled or b"").split(b"\x7f" + bytes(32))
    return bool(re.fullmatch(rb"\x7f.{32}".join(map(re.escape, pieces)), code, re.DOTALL))
