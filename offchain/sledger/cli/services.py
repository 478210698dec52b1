"""`sledger meter` and `sledger custodian`."""

import logging
import signal
import time
from pathlib import Path
from threading import Event, Thread
from typing import TYPE_CHECKING

import click

from sledger.cli.options import PATH, F, example, group_with_example, stack

if TYPE_CHECKING:
    from sledger.system.clock import Clock


def _service_options(command: F) -> F:
    return stack(
        click.option("--config", type=PATH, required=True, help="The service's TOML file."),
        click.option(
            "--clock-file", type=PATH, help="On a development chain, read the Unix time from this file."
        ),
    )(command)


@group_with_example("sledger meter run --config meter.toml")
def meter() -> None:
    """The service that samples one machine every minute."""


@meter.command("run", epilog=example("sledger meter run --config meter.toml"))
@_service_options
def run_meter(config: Path, clock_file: Path | None) -> None:
    """Sample, sign, store and send, until stopped."""
    from sledger.meter import service
    from sledger.meter.config import MeterConfig
    from sledger.system.config import read_toml

    settings = read_toml(MeterConfig, config)
    service.run_meter(settings, _clock(clock_file, settings.deployment), _start())


@group_with_example("sledger custodian run --config custodian.toml")
def custodian() -> None:
    """The service that signs and posts a site's hours."""


@custodian.command("run", epilog=example("sledger custodian run --config custodian.toml"))
@_service_options
def run_custodian(config: Path, clock_file: Path | None) -> None:
    """Take samples, and close, sign, publish and post each hour, until stopped."""
    from sledger.custodian import service
    from sledger.custodian.config import CustodianConfig
    from sledger.system.config import read_toml

    settings = read_toml(CustodianConfig, config)
    service.run_custodian(settings, _clock(clock_file, settings.deployment), _start())


def _clock(clock_file: Path | None, deployment: Path) -> "Clock":
    from sledger.chain.deployment import read_deployment
    from sledger.system.clock import WALL_CLOCK, file_clock

    return file_clock(clock_file, read_deployment(deployment).chain_id) if clock_file else WALL_CLOCK


def _start() -> Event:
    """Log to standard error, and return an event that SIGTERM and SIGINT set."""
    logging.Formatter.converter = time.gmtime
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%SZ")
    logging.getLogger("sledger").setLevel(logging.INFO)
    stop = Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From another thread, since the handler may interrupt one that holds the event's lock.
        signal.signal(number, lambda *_: Thread(target=stop.set).start())
    return stop
