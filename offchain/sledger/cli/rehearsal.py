"""`sledger rehearsal`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from sledger.bundles.layout import hour_folder
from sledger.chain.contracts import Contracts
from sledger.cli.options import ADDRESS, DURATION, PATH, chain_options, example, group_with_example
from sledger.custodian.config import CustodianConfig
from sledger.demo import rehearsal as local
from sledger.protocol.units import HOUR, format_time, money
from sledger.system.config import read_toml


@group_with_example("sledger rehearsal start")
def rehearsal() -> None:
    """Try everything on a local chain, with a clock that you move."""


@rehearsal.command(epilog=example("sledger rehearsal start", "source rehearsal/activate"))
@click.argument("folder", type=PATH, default="rehearsal")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8545, show_default=True, help="The chain's port."
)
def start(folder: Path, port: int) -> None:
    """Start a local chain with all the contracts, and keys that have gas.

    FOLDER, by default `rehearsal`, gets the keys, a spreadsheet of simulated machines and an agreement. The
    chain runs in the background until `sledger rehearsal stop`, and nothing on it is worth money.
    """
    url = local.start(folder, port)
    click.echo(f"A chain with Sledger's contracts runs at {url}.")
    click.echo(f"Its clock stands at {format_time(local.START)} until you run `sledger rehearsal advance`.")
    click.echo(
        f"{folder} has the keys of {', '.join(local.ROLES[:-1])} and {local.ROLES[-1]}, each with gas."
    )
    click.echo(f"The tenant has {money(local.TEST_DOLLARS)} in test dollars.")
    click.echo(f"Next, enter it: source {shlex.quote(str(folder / 'activate'))}")
    click.echo("Then: sledger site setup IAD-4 machines.csv --holders simulated --keystore governance.json")


@rehearsal.command(epilog=example("sledger rehearsal advance 90m", "sledger rehearsal advance 7d --skip"))
@click.argument("duration", type=DURATION)
@click.option("--skip", is_flag=True, help="Jump there at once. Nothing is metered in the time between.")
@click.option(
    "--config", type=PATH, default="custodian.toml", show_default=True, help="The custodian of the site."
)
@chain_options
def advance(duration: int, skip: bool, config: Path, deployment: Path, rpc: Sequence[str]) -> None:
    """Move the clock of the chain, the meters and the custodian forward.

    It goes a minute at a time, as fast as the site's meters can take their samples.
    """
    contracts = Contracts.open(deployment, rpc)
    until = local.now(contracts) + duration
    if skip:
        local.set_time(contracts, until)
        click.echo(f"The clock stands at {format_time(until)}.")
        return
    settings = read_toml(CustodianConfig, config)
    for happened in local.live_through(contracts, settings, until):
        click.echo(happened)
    click.echo(f"The clock stands at {format_time(until)}.")
    newest = contracts.ledger.next_hour(settings.site) - HOUR
    if newest >= contracts.registry.site(settings.site).first_hour:
        folder = hour_folder(settings.bundles, settings.site, newest)
        click.echo(f"Next, check the newest hour: sledger verify {shlex.quote(str(folder))}")


@rehearsal.command(epilog=example("sledger rehearsal fund 0xRENTER"))
@click.argument("address", type=ADDRESS)
@chain_options
def fund(address: str, deployment: Path, rpc: Sequence[str]) -> None:
    """Give a new key gas and test dollars."""
    local.fund(Contracts.open(deployment, rpc), address)
    click.echo(f"{address} got gas, and {money(local.TEST_DOLLARS)} in test dollars.")


@rehearsal.command(epilog=example("sledger rehearsal stop"))
@click.argument("folder", type=PATH, default=".")
def stop(folder: Path) -> None:
    """Stop the chain of the rehearsal in FOLDER, by default the current one. It cannot be started again."""
    local.stop(folder)
    click.echo(
        f"The chain has stopped. Once its custodian and meters have too, you can delete {folder.resolve()}."
    )
