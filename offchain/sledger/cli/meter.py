"""`sledger meter`."""

from pathlib import Path

import click

from sledger.cli.options import ID, PATH, URL, example, from_environment, group_with_example, json_option
from sledger.cli.output import print_fields
from sledger.cli.services import (
    clock_option,
    config_option,
    open_clock,
    report_findings,
    run_options,
    start_service,
)


@group_with_example("sledger meter run --config meter.toml")
def meter() -> None:
    """The service that samples one machine every minute."""


@meter.command(
    epilog=example(
        "sledger meter init --config meter.toml --machine CR-01 --custodian https://custodian:8710"
    )
)
@config_option
@click.option("--machine", type=ID, required=True, help="Its id in the Registry.")
@click.option("--custodian", "custodians", type=URL, multiple=True, help="Repeat it for each standby.")
@click.option("--gpu", "uuids", metavar="UUID", multiple=True, help="Repeat it for each GPU.")
@from_environment("--deployment", PATH, "The deployment file. By default deployment.json.")
@click.option("--key-file", type=PATH, help="It is made if absent.  [default: meter.key]")
@click.option("--data", type=PATH, help="The buffer's folder.  [default: meter-data]")
@click.option("--ca-file", type=PATH, help="The issuer of the custodian's certificate.")
@click.option("--monitor", metavar="HOST:PORT", help="Where to serve /metrics and /health.")
@json_option
def init(
    config: Path,
    machine: str,
    custodians: tuple[str, ...],
    uuids: tuple[str, ...],
    monitor: str | None,
    as_json: bool,
    **paths: Path | None,
) -> None:
    """Write a commented configuration, and print the key's address for governance.

    Nothing is overwritten. The default paths are beside the configuration.
    """
    from sledger.meter.config import read_keys
    from sledger.meter.template import create_meter

    given: dict[str, str | list[str] | None] = {
        "machine": machine,
        "custodian": custodians[0] if len(custodians) == 1 else list(custodians),
        "monitor": monitor,
        **{name: str(path.absolute()) for name, path in paths.items() if path},
    }
    settings = create_meter(config, {name: value for name, value in given.items() if value}, uuids)
    address = read_keys(settings)(0).address
    print_fields({"file": str(config), "keyFile": str(settings.key_file), "address": address}, as_json)
    if not as_json:
        click.echo("Give that address to governance, edit the file, and run `sledger meter doctor`.")


@meter.command(epilog=example("sledger meter doctor --config meter.toml --rpc http://127.0.0.1:8545"))
@config_option
@from_environment("--rpc", URL, "A node, to check the Registry's listing.")
@clock_option
@json_option
def doctor(config: Path, rpc: str | None, clock_file: Path | None, as_json: bool) -> int:
    """Check the key, disk, devices, custodian and clock, and say how to mend each."""
    from sledger.meter.config import MeterConfig
    from sledger.meter.doctor import examine_meter
    from sledger.system.config import read_toml

    settings = read_toml(MeterConfig, config)
    return report_findings(examine_meter(settings, open_clock(clock_file, settings.deployment), rpc), as_json)


@meter.command(epilog=example("sledger meter run --config meter.toml"))
@run_options
def run(config: Path, clock_file: Path | None, log_format: str) -> None:
    """Sample, sign, store and send, until stopped."""
    from sledger.meter.config import MeterConfig
    from sledger.meter.service import run_meter
    from sledger.system.config import read_toml

    settings = read_toml(MeterConfig, config)
    run_meter(settings, open_clock(clock_file, settings.deployment), start_service(log_format))


@meter.command(epilog=example("sledger meter status --config meter.toml"))
@config_option
@json_option
def status(config: Path, as_json: bool) -> None:
    """Show the last sample, the backlog, the last delivery and the clock's skew."""
    from sledger.chain.deployment import read_deployment
    from sledger.meter.config import MeterConfig
    from sledger.meter.status import read_status
    from sledger.system.config import read_toml

    settings = read_toml(MeterConfig, config)
    found = read_status(settings, read_deployment(settings.deployment).domain)
    print_fields({"machineId": settings.machine, **found.fields()}, as_json)
