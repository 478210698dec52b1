"""`ape run deploy`: deploy the contracts to any Ape network."""

import dataclasses
from decimal import Decimal
from pathlib import Path
from typing import Any, cast

import click
from ape import accounts, chain, project
from ape.api import AccountAPI, NetworkAPI
from ape.cli import ConnectedProviderCommand
from ape.exceptions import ApeException, ProviderError
from eth_utils.address import to_checksum_address
from hexbytes import HexBytes

from scripts._creating import ApeSigner, Creator, is_compiled_code
from scripts._market_options import changed_terms, term_options
from scripts._verification import write_verification
from sledger.chain.abi import artifact
from sledger.chain.deployment import MAX_BLOCK_AGE, Deployment, read_deployment, write_deployment
from sledger.chain.fees import MAX_FEE_GWEI
from sledger.chain.market import PARTS, MarketTerms
from sledger.chain.node import Node
from sledger.chain.settlement import FORMER_SETTLEMENT
from sledger.chain.wallet import Wallet
from sledger.cli import refuse_repeated_options
from sledger.cli.options import ADDRESS, PATH, example, fee_option
from sledger.errors import InputError, RefusedError, SledgerError
from sledger.protocol.fields import keccak, to_hex
from sledger.protocol.signing import abi_words
from sledger.system.clock import DEVELOPMENT_CHAINS
from sledger.system.files import write_atomically

# How the code of a key's own account starts: it has none, or under EIP-7702 it names a delegate.
_PLAIN_ACCOUNT = (b"", b"\xef\x01\x00")


class DeployError(click.ClickException):
    exit_code = 2


class DeployCommand(ConnectedProviderCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Afterwards, since Ape adds --network only now.
        rest = super().parse_args(ctx, list(args))
        refuse_repeated_options(ctx, args)
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ProviderError as error:
            # Its text holds the RPC endpoint's URL, and so perhaps an API key.
            raise DeployError(
                f"No RPC endpoint answered ({type(error).__name__}). Check --network."
            ) from None


@click.command(
    cls=DeployCommand,
    epilog=example(
        "ape run deploy --network ethereum:sepolia:node --account deployer --governance 0xSAFE",
        "ape run deploy --network http://127.0.0.1:8545 --market --out deployment.json",
    ),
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
@click.option(
    "--market", is_flag=True, help="Also deploy the market. The options below fix its terms permanently."
)
@click.option(
    "--treasury", type=ADDRESS, help="Gets the fees and slashes. On a local network, the deployer by default."
)
@term_options
@fee_option(MAX_FEE_GWEI)
@click.option(
    "--max-block-age",
    type=click.IntRange(1, 2**32 - 1),
    default=MAX_BLOCK_AGE,
    show_default=True,
    metavar="SECONDS",
    help="An endpoint whose last block is older has stalled. Raise it for a chain that mines on demand.",
)
def cli(
    network: NetworkAPI,
    alias: str | None,
    governance: Any,
    stablecoin: Any,
    out: Path | None,
    replace: bool,
    market: bool,
    treasury: str | None,
    max_fee_gwei: Decimal,
    max_block_age: int,
    **term_values: int | None,
) -> None:
    """Deploy the contracts, check them, and write the deployment file.

    A deployment that exists gets the Settlement or the market, if it lacks them or has those of release
    0.1.0. If the command is interrupted, run it again: it goes on from where it stopped.
    """
    # Ape calls every network that is given by its URL "custom".
    name = chain.chain_id if network.name == "custom" else network.name
    path = out or project.path / "deployments" / f"{network.ecosystem.name}-{name}.json"
    is_dev, changed = network.is_dev or chain.chain_id in DEVELOPMENT_CHAINS, changed_terms(term_values)
    if path.is_dir():
        raise DeployError(f"{path} is a folder. Give --out a file's name.")
    if (treasury or changed) and not market:
        raise DeployError("Those options are the market's. Add --market, or leave them out.")
    if treasury and not int(treasury, 16):
        raise DeployError("--treasury: money for the zero address would be lost. Give another.")
    node = Node.over(cast(Any, chain.provider).web3)
    node.expect(chain.chain_id, max_block_age)
    try:
        if stablecoin and not _has_six_decimals(node, stablecoin):
            raise DeployError(
                f"--stablecoin: {stablecoin} is no token of 6 decimals on this network. Check it."
            )
        if governance and not is_dev and node.code(governance)[:3] in _PLAIN_ACCOUNT:
            click.echo(
                f"Warning: {governance} is not a contract on this network, so it is not a multisig.", err=True
            )
        wanted = "Market" if market else "Settlement" if stablecoin else None
        kept = _to_extend(path, wanted, governance) if path.exists() and not replace else None
        if not is_dev:
            _require_real_money(node, market, treasury, stablecoin, kept)
        signer = ApeSigner(_deployer(is_dev, alias))
        deployer = Wallet(
            node, signer, max_fee_gwei=max_fee_gwei, cap_setting="--max-fee-gwei", tell=click.echo
        )
        terms = MarketTerms(treasury or deployer.address, **changed) if market else None
        deploy(deployer, governance, stablecoin, terms, path, kept, max_block_age)
    except ProviderError:
        raise
    except InputError as error:
        raise DeployError(str(error)) from None
    except (SledgerError, ApeException) as error:
        raise DeployError(f"{error}\nNothing is lost: run the command again to go on.") from None
    if network.is_local:
        click.echo(
            "A local chain that Ape started ends with this command. Name a running one with --network URL."
        )


def deploy(
    deployer: Wallet,
    governance: str | None,
    stablecoin: str | None,
    terms: MarketTerms | None,
    path: Path,
    kept: Deployment | None,
    max_block_age: int,
) -> None:
    """`kept` is a deployment to add to."""
    contracts, node = dict(kept.contracts) if kept else {}, deployer.node
    creator = Creator(deployer, path.with_suffix(".partial"), dict(contracts))
    registry = creator.create("Registry", deployer.address)
    ledger = creator.create("Ledger", registry.address)
    contracts |= {"Registry": registry.address, "Ledger": ledger.address}
    if stablecoin or terms:
        if not stablecoin and FORMER_SETTLEMENT in contracts:
            former = node.web3.eth.contract(
                to_checksum_address(contracts[FORMER_SETTLEMENT]), abi=artifact("Settlement")["abi"]
            )
            stablecoin = node.call(former.functions.token())
        if not stablecoin and "Settlement" not in contracts:
            stablecoin = contracts["TestDollar"] = creator.create("TestDollar", 6).address
        planned = contracts if "Settlement" in contracts else creator.plan(("Payouts", "Settlement"))
        payouts = creator.create("Payouts", registry.address, planned["Settlement"])
        settlement = creator.create("Settlement", ledger.address, stablecoin, payouts.address)
        invoices = node.call(settlement.functions.parts())[1]
        contracts |= {"Settlement": settlement.address, "Payouts": payouts.address, "Invoices": invoices}
        if "Payouts" in creator.arguments:
            creator.arguments["Invoices"] = abi_words(
                int(settlement.address, 16), int(registry.address, 16)
            ).hex()
        if node.call(settlement.functions.ledger()) != ledger.address or stablecoin not in (
            None,
            node.call(settlement.functions.token()),
        ):
            raise creator.mismatch("The Settlement has another Ledger, or another stablecoin")
    if terms:
        contracts |= _create_market(node, creator, terms, contracts)
    if governance and governance not in (
        node.call(registry.functions.owner()),
        node.call(registry.functions.pendingOwner()),
    ):
        deployer.send(registry.functions.transferOwnership(governance), "Offer governance")

    _, name, version, chain_id, verifier, *_ = node.call(ledger.functions.eip712Domain())
    if (name, version, chain_id, verifier) != ("Sledger", "1", chain.chain_id, ledger.address):
        raise creator.mismatch("The Ledger signs in the wrong domain")
    governed = kept or node.call(registry.functions.owner()) in (deployer.address, governance)
    if node.call(ledger.functions.registry()) != registry.address or not governed:
        raise creator.mismatch("The contracts are not wired as they should be")

    if path.exists():
        previous = path.read_bytes()
        write_atomically(backup := path.with_suffix(f".{keccak(previous).hex()[:8]}.bak"), previous)
        click.echo(f"The former deployment file is now {backup}.")
    max_block_age = max(max_block_age, kept.max_block_age_seconds) if kept else max_block_age
    block = kept.block if kept else creator.journal.block
    write_deployment(
        path,
        Deployment(
            chain_id=chain.chain_id, block=block, contracts=contracts, max_block_age_seconds=max_block_age
        ),
    )
    write_verification(sources := path.with_suffix(".verify"), contracts, creator.arguments)
    creator.path.unlink()
    for name, address in contracts.items():
        click.echo(f"{name:<10} {address}")
    click.echo(f"Checked each, and wrote {path}.")
    click.echo(f"{sources} has what Sourcify and Etherscan need to verify the source.")
    if governance and node.call(registry.functions.owner()) != governance:
        click.echo(
            f"{deployer.address} governs until {governance} accepts: see `sledger ownership accept --help`."
        )


def _create_market(node: Node, creator: Creator, terms: MarketTerms, core: dict[str, str]) -> dict[str, str]:
    planned = creator.plan(PARTS)
    parts = {
        name: creator.create(name, *arguments)
        for name, arguments in terms.constructors(core | planned).items()
    }
    fixed = [
        value
        for name in ("Market", "Leases", "Rentals")
        for value in node.call(parts[name].functions.terms())
    ]
    wired = [core["Settlement"], *(parts[name].address for name in ("Leases", "Rentals", "Challenges"))]
    fixed.append(node.call(parts["Rentals"].functions.penaltyBps()))
    if fixed != list(dataclasses.astuple(terms)) or node.call(parts["Market"].functions.parts()) != wired:
        raise creator.mismatch("The market was begun with other terms or contracts")
    return {name: part.address for name, part in parts.items()}


def _to_extend(path: Path, wanted: str | None, governance: str | None) -> Deployment:
    kept = read_deployment(path) if wanted else None
    if kept and "Settlement" in kept.contracts and "Payouts" not in kept.contracts:
        if wanted != "Market" and "Market" in kept.contracts:
            raise DeployError(
                f"The market of {path} is bound to its Settlement. Add --market to replace both."
            )
        # Those of release 0.1.0 make way. The file's backup still leads to the market.
        known = {name: at for name, at in kept.contracts.items() if name not in PARTS}
        known[FORMER_SETTLEMENT] = known.pop("Settlement")
        kept = dataclasses.replace(kept, contracts=known)
    if kept is None or wanted in kept.contracts:
        raise DeployError(
            f"{path} exists. Pass --replace to deploy new contracts, or --out for another file."
        )
    if governance or kept.chain_id != chain.chain_id:
        raise DeployError(
            f"To add a {wanted} to {path}, use chain {kept.chain_id} and leave out --governance."
        )
    return kept


def _require_real_money(
    node: Node, market: bool, treasury: str | None, stablecoin: str | None, kept: Deployment | None
) -> None:
    if stablecoin and is_compiled_code("TestDollar", node.code(stablecoin)):
        raise DeployError("--stablecoin is the test token, which anyone can mint. Give a real one.")
    if market and not (stablecoin or (kept and kept.contracts.keys() & {"Settlement", FORMER_SETTLEMENT})):
        raise DeployError("Give --stablecoin. A test token is deployed only on a local chain.")
    if market and not treasury:
        raise DeployError("Give --treasury, the address that gets the market's fees for good.")


def _has_six_decimals(node: Node, token: str) -> bool:
    try:
        answer = node.read("eth_call", {"to": token, "data": to_hex(keccak(b"decimals()")[:4])})
    except RefusedError:
        return False
    return bytes(HexBytes(answer)) == (6).to_bytes(32)


def _deployer(is_dev: bool, alias: str | None) -> AccountAPI:
    if alias is None and is_dev:
        return accounts.test_accounts[0]
    if alias not in accounts.aliases:
        raise DeployError(
            "Give --account with an alias from `ape accounts list`. `ape accounts import` adds one."
        )
    return accounts.load(str(alias))
