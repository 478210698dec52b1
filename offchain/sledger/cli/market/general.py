"""`sledger market`."""

from pathlib import Path

import click

from sledger.audit.prices import prices_in
from sledger.audit.reading import require_source
from sledger.audit.verifier import open_source
from sledger.cli.chain import print_steps, reads
from sledger.cli.keystores import unlock
from sledger.cli.market.shared import site_argument
from sledger.cli.options import (
    ADDRESS,
    PATH,
    example,
    from_environment,
    group_with_example,
    password_option,
    source_options,
)
from sledger.cli.output import print_fields, print_list, printable
from sledger.cli.services import start_service
from sledger.errors import SledgerError
from sledger.market import Contracts
from sledger.market.keeper import Keeper
from sledger.protocol.units import micro_dollars, percent


@group_with_example("sledger market terms")
def market() -> None:
    """Show the market's terms and prices, or run its keeper."""


@market.command(epilog=example("sledger market terms"))
@reads
def terms(contracts: Contracts, as_json: bool) -> None:
    """Show what was fixed at deployment."""

    fixed = contracts.market.terms
    fields = {
        "stablecoin": contracts.settlement.token().address,
        "treasury": fixed.treasury,
        "maxEscrowUsd": micro_dollars(fixed.max_escrow),
        "maxLeaseSeconds": fixed.max_duration,
        "quoteSeconds": fixed.quote_life,
        "readySeconds": fixed.ready_timeout,
        "feePercent": percent(fixed.fee_bps),
        "slaMinutes": fixed.sla_minutes,
        "maxMisses": fixed.max_misses,
        "coolDownSeconds": fixed.cool_down,
        "slashPercent": percent(fixed.slash_bps),
        "rewardPercent": percent(fixed.reward_bps),
        "maxStepPercent": percent(fixed.max_step_bps),
    }
    print_fields(fields, as_json)


@market.command(epilog=example("sledger market prices --index index.db"))
@from_environment("--index", click.STRING, "The index that `sledger audit` keeps.", required=True)
@reads
def prices(contracts: Contracts, index: str, as_json: bool) -> None:
    """Show the price index of the sites that you have audited. Nothing settles on it."""
    print_list("prices", [price.fields() for price in prices_in(index, contracts).values()], as_json)


@market.command(epilog=example("sledger market keep IAD-4 --bundles bundles --keystore keeper.json --follow"))
@site_argument
@source_options
@click.option("--keystore", type=PATH, required=True, help="A key of its own, which needs only gas.")
@password_option
@click.option("--renter", type=ADDRESS, help="Look after only this account's bookings.")
@click.option("--follow", is_flag=True, help="Go on until stopped.")
@click.option(
    "--every", type=click.FloatRange(0.1, 3600), default=60, metavar="SECONDS", help="For --follow."
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each step.")
def keep(
    site: str,
    bundles: str | None,
    kubo: str | None,
    deployment: Path,
    rpc: str,
    keystore: Path,
    password_file: Path | None,
    renter: str | None,
    follow: bool,
    every: float,
    as_json: bool,
) -> int:
    """Submit a site's evidence, and trigger its timeouts. An hour that is not proved in a day is not paid."""
    source, contracts = require_source(open_source(bundles, kubo)), Contracts.open(deployment, rpc)
    contracts.registry.site(site)
    keeper = Keeper(contracts, unlock(keystore, password_file), site, source, renter)
    if not follow:
        steps = print_steps(keeper.round(), as_json)
        if not (steps or as_json):
            click.echo("Nothing to do.")
        return 2 if any(step.error for step in steps) else 0
    stop = start_service("text")
    click.echo(f"Keeping {site} until stopped.", err=True)
    while True:
        try:
            print_steps(keeper.round(), as_json)
        except SledgerError as error:
            click.echo(f"Error: {printable(str(error))} It will be tried again.", err=True)
        if stop.wait(every):
            return 0
