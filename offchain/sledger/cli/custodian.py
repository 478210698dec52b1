"""`sledger custodian`."""

from collections.abc import Sequence
from pathlib import Path

import click

from sledger.cli.options import example, group_with_example, json_option
from sledger.cli.output import print_fields, print_json, print_table
from sledger.cli.services import (
    clock_option,
    config_option,
    init_options,
    open_clock,
    report_findings,
    run_options,
    start_service,
)
from sledger.custodian.config import CustodianConfig, create_custodian
from sledger.custodian.doctor import examine_custodian
from sledger.custodian.service import Service
from sledger.custodian.status import site_status
from sledger.system.config import read_toml

_MOST_METERS_SHOWN = 20


@group_with_example("sledger custodian run --config custodian.toml")
def custodian() -> None:
    """Run the service that signs and posts a site's hours."""


@custodian.command(
    epilog=example("sledger custodian init --config custodian.toml --site IAD-4 --deployment deployment.json")
)
@init_options
def init(config: Path, site: str, deployment: Path, rpc: Sequence[str], as_json: bool) -> None:
    """Write a commented configuration, and the keys and files that it names. Nothing is overwritten."""
    address = create_custodian(config, site, deployment, rpc)
    print_fields({"file": str(config), "address": address}, as_json)
    if not as_json:
        click.echo("Fund that address, give it to governance, and run `sledger custodian doctor`.")


@custodian.command(epilog=example("sledger custodian run --config custodian.toml"))
@run_options
def run(config: Path, clock_file: Path | None, log_format: str) -> None:
    """Take samples, and close, sign, publish and post each hour, until stopped."""
    stop = start_service(log_format)
    settings = read_toml(CustodianConfig, config)
    Service(config, settings, open_clock(clock_file, settings.deployment), stop).run()


@custodian.command(epilog=example("sledger custodian doctor --config custodian.toml"))
@config_option
@clock_option
@json_option
def doctor(config: Path, clock_file: Path | None, as_json: bool) -> int:
    """Check the RPC endpoints, keys, clock, gas, IPFS and storage, and say how to fix each."""
    settings = read_toml(CustodianConfig, config)
    return report_findings(
        examine_custodian(settings, open_clock(clock_file, settings.deployment).now()), as_json
    )


@custodian.command(epilog=example("sledger custodian status --config custodian.toml --json"))
@config_option
@clock_option
@json_option
def status(config: Path, clock_file: Path | None, as_json: bool) -> None:
    """Show the last hour posted, the backlog, and the meters, holders and agreements that need attention."""
    settings = read_toml(CustodianConfig, config)
    fields, tables = site_status(settings, open_clock(clock_file, settings.deployment).now())
    if as_json:
        print_json(fields | tables)
        return
    print_fields(fields | {name: len(rows) for name, rows in tables.items()}, as_json=False)
    for rows in filter(None, tables.values()):
        click.echo()
        print_table(rows[:_MOST_METERS_SHOWN])
        if len(rows) > _MOST_METERS_SHOWN:
            click.echo(f"and {len(rows) - _MOST_METERS_SHOWN:,} more, which --json lists")
