"""`sledger custodian`."""

import os
from pathlib import Path

import click

from sledger.chain.deployment import read_deployment
from sledger.cli.keystores import own_keys
from sledger.cli.options import ID, PATH, URL, example, from_environment, group_with_example, json_option
from sledger.cli.output import print_fields, print_json, print_table
from sledger.cli.services import (
    clock_option,
    config_option,
    open_clock,
    report_findings,
    run_options,
    start_service,
)
from sledger.custodian.config import CustodianConfig, configuration
from sledger.custodian.doctor import examine_custodian
from sledger.custodian.service import Service
from sledger.custodian.status import site_status
from sledger.errors import InputError
from sledger.system.config import read_toml
from sledger.system.files import write_atomically
from sledger.system.secrets import create_secret

_MOST_METERS_SHOWN = 20


@group_with_example("sledger custodian run --config custodian.toml")
def custodian() -> None:
    """Run the service that signs and posts a site's hours."""


@custodian.command(
    epilog=example("sledger custodian init --config custodian.toml --site IAD-4 --deployment deployment.json")
)
@config_option
@click.option("--site", type=ID, required=True)
@from_environment("--deployment", PATH, "The deployment file.", required=True)
@from_environment("--rpc", URL, "The chain's JSON-RPC address. By default a node on this machine.")
@json_option
def init(config: Path, site: str, deployment: Path, rpc: str | None, as_json: bool) -> None:
    """Write a commented configuration, and the keys and files that it names. Nothing is overwritten."""
    read_deployment(deployment)
    if config.exists():
        raise InputError(f"{config}: it exists and is left as it is. Choose another name.")
    (address,) = own_keys(config, config.with_name("custodian.json"))
    if not (holders := config.with_name("holders.key")).exists():
        create_secret(holders)
    if not (contracts := config.with_name("contracts.toml")).exists():
        write_atomically(contracts, b"version = 1\n", mode=0o600, replace=False)
    text = configuration(
        site, os.path.relpath(deployment.resolve(), config.resolve().parent), rpc or "http://127.0.0.1:8545"
    )
    write_atomically(config, text.encode(), mode=0o600, replace=False)
    print_fields({"file": str(config), "address": address}, as_json)
    if not as_json:
        click.echo("Fund that address, give it to governance, and run `sledger custodian doctor`.")


@custodian.command(epilog=example("sledger custodian run --config custodian.toml"))
@run_options
def run(config: Path, clock_file: Path | None, log_format: str) -> None:
    """Take samples, and close, sign, publish and post each hour, until stopped."""
    stop = start_service(log_format)
    settings = read_config(config)
    Service(config, settings, open_clock(clock_file, settings.deployment), stop).run()


@custodian.command(epilog=example("sledger custodian doctor --config custodian.toml"))
@config_option
@clock_option
@json_option
def doctor(config: Path, clock_file: Path | None, as_json: bool) -> int:
    """Check the nodes, keys, clock, gas, IPFS and storage, and say how to mend each."""
    settings = read_config(config)
    return report_findings(
        examine_custodian(settings, open_clock(clock_file, settings.deployment).now()), as_json
    )


@custodian.command(epilog=example("sledger custodian status --config custodian.toml --json"))
@config_option
@clock_option
@json_option
def status(config: Path, clock_file: Path | None, as_json: bool) -> None:
    """Show the last hour posted, the backlog, and the meters that are silent or have a wrong clock."""
    settings = read_config(config)
    fields, silent, skewed = site_status(settings, open_clock(clock_file, settings.deployment).now())
    tables = {"silentMeters": silent, "skewedMeters": skewed}
    if as_json:
        print_json(fields | tables)
        return
    print_fields(fields | {name: len(rows) for name, rows in tables.items()}, as_json=False)
    for rows in filter(None, tables.values()):
        click.echo()
        print_table(rows[:_MOST_METERS_SHOWN])
        if len(rows) > _MOST_METERS_SHOWN:
            click.echo(f"and {len(rows) - _MOST_METERS_SHOWN:,} more, which --json lists")


def read_config(path: Path) -> CustodianConfig:
    return read_toml(CustodianConfig, path)
