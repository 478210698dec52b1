"""`sledger meter join`."""

import shlex
from pathlib import Path

import click

from sledger.cli.options import HOST_PORT, PATH, URL, example, one_of
from sledger.cli.services import log_option, open_clock, start_service
from sledger.errors import InputError
from sledger.meter.joining import Joining
from sledger.meter.service import run_meter
from sledger.protocol.codec import ShapeError
from sledger.protocol.units import count, format_time
from sledger.system.files import read_json
from sledger.wire.joining import Token


@click.command(epilog=example("sledger meter join CR-IAD4-07-04.token"))
@click.argument("token_file", metavar="TOKEN", type=PATH)
@click.option("--config", type=PATH, help="The TOML file to write. By default, MACHINE/meter.toml.")
@click.option(
    "--gpus",
    "source",
    type=one_of("nvml", "dcgm", "amd", "simulated"),
    help="Where to find the GPUs. By default, NVIDIA's driver, unless the site is simulated.",
)
@click.option("--gpus-url", "url", type=URL, help="The exporter's address, if it is not the usual one.")
@click.option(
    "--data", type=PATH, help="The buffer's folder. By default, meter-data beside the configuration."
)
@click.option("--monitor", type=HOST_PORT, help="Where to serve /metrics and /health.")
@click.option("--no-run", is_flag=True, help="Stop once the first hour is known, so that systemd can run it.")
@log_option
def join(
    token_file: Path,
    config: Path | None,
    source: str | None,
    url: str | None,
    data: Path | None,
    monitor: str | None,
    no_run: bool,
    log_format: str,
) -> None:
    """Set this machine's meter up from its one-time token, and run it.

    TOKEN is the machine's file from `sledger site setup`. The command makes the meter's key, fetches the
    site's settings, finds the GPUs, and waits for governance to approve the machine. It then meters until it
    is stopped. If it is interrupted, run it again.
    """
    if url and source not in ("dcgm", "amd"):
        raise click.UsageError("--gpus-url is an exporter's address. Also give --gpus dcgm or --gpus amd.")
    try:
        token = read_json(Token, token_file)
    except ShapeError:
        raise InputError(
            f"{token_file}: it is not a whole token. Copy it again from the custodian."
        ) from None
    name, config = token.machine_id, config or Path(token.machine_id, "meter.toml")
    if config.exists() and (source or data or monitor):
        click.echo(f"{config} exists, so its settings count and not the options.", err=True)
    joining = Joining(token, config, stop := start_service(log_format))
    settings = joining.set_up(
        _given(source=source, url=url), _given(data=data and data.absolute(), monitor=monitor)
    )
    click.echo(
        f"{name} has joined with {count(len(settings.gpus.uuids), 'GPU')} and the key {joining.key.address}."
    )
    click.echo(f"{name} now waits for governance to run `sledger site approve`.")

    first_hour = joining.first_hour(clock := open_clock(None, settings.deployment))
    click.echo(f"{name} is approved. Its first hour begins at {format_time(first_hour)}.")
    if no_run:
        click.echo(f"Next, start it by then: sledger meter run --config {shlex.quote(str(config))}")
        return
    while clock.now() < first_hour:
        if stop.wait(clock.tick):
            return
    run_meter(settings, clock, stop)


def _given(**options: object) -> dict[str, str]:
    return {key: str(value) for key, value in options.items() if value}
