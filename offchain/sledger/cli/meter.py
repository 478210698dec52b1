"""`sledger meter`."""

from pathlib import Path

import click

from sledger.chain.deployment import read_deployment
from sledger.cli import LazyCommands
from sledger.cli.options import PATH, example, group_with_example, json_option
from sledger.cli.output import print_fields
from sledger.cli.services import clock_option, config_option, open_clock, run_options, start_service
from sledger.meter.config import MeterConfig
from sledger.meter.export import export_tallies
from sledger.meter.service import run_meter
from sledger.meter.status import read_status
from sledger.protocol.codec import encode
from sledger.protocol.units import format_time
from sledger.system.config import read_toml
from sledger.system.files import write_atomically


# A running meter has little memory, so it does not load what only its set-up needs.
@group_with_example(
    "sledger meter run --config meter.toml",
    commands=LazyCommands({"join": "join", "init": "devices", "doctor": "devices"}),
)
def meter() -> None:
    """Run the service that samples a machine every minute."""


@meter.command(epilog=example("sledger meter run --config meter.toml"))
@run_options
def run(config: Path, clock_file: Path | None, log_format: str) -> None:
    """Sample, sign, store and send, until stopped."""
    settings = read_toml(MeterConfig, config)
    run_meter(settings, open_clock(clock_file, settings.deployment), start_service(log_format))


@meter.command(epilog=example("sledger meter status --config meter.toml"))
@config_option
@json_option
def status(config: Path, as_json: bool) -> None:
    """Show the last sample, the backlog, the last delivery and the clock's skew."""
    settings = read_toml(MeterConfig, config)
    found = read_status(settings, read_deployment(settings.deployment).domain)
    print_fields({"machineId": settings.machine, **found.fields()}, as_json)


@meter.command(epilog=example("sledger meter tallies --config meter.toml --out tallies.json"))
@config_option
@click.option("--out", type=PATH, required=True, help="A new file, for `sledger market keep --tallies`.")
@clock_option
@json_option
def tallies(config: Path, out: Path, clock_file: Path | None, as_json: bool) -> None:
    """Export the last seven days' tallies, on which the market pays.

    It needs neither the custodian nor the chain, and the meter may be running or stopped.
    """
    settings = read_toml(MeterConfig, config)
    now = open_clock(clock_file, settings.deployment).now()
    file, left_out = export_tallies(settings, read_deployment(settings.deployment).domain, now)
    write_atomically(out, encode(file), replace=False)
    fields = {
        "machineId": settings.machine,
        "bookings": len({tally.holder for tally in file.tallies}),
        "tallies": len(file.tallies),
        "lastHour": format_time(file.tallies[-1].last_hour) if file.tallies else None,
        "hoursLeftOut": left_out,
    }
    print_fields(fields, as_json)
