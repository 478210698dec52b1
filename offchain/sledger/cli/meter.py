"""`sledger meter`."""

from pathlib import Path

from sledger.cli.options import example, group_with_example
from sledger.cli.services import open_clock, run_options, start_service


@group_with_example("sledger meter run --config meter.toml")
def meter() -> None:
    """The service that samples one machine every minute."""


@meter.command(epilog=example("sledger meter run --config meter.toml"))
@run_options
def run(config: Path, clock_file: Path | None, log_format: str) -> None:
    """Sample, sign, store and send, until stopped."""
    from sledger.meter.config import MeterConfig
    from sledger.meter.service import run_meter
    from sledger.system.config import read_toml

    settings = read_toml(MeterConfig, config)
    run_meter(settings, open_clock(clock_file, settings.deployment), start_service(log_format))
