"""`sledger custodian`."""

from pathlib import Path

from sledger.cli.options import example, group_with_example
from sledger.cli.services import open_clock, run_options, start_service


@group_with_example("sledger custodian run --config custodian.toml")
def custodian() -> None:
    """The service that signs and posts a site's hours."""


@custodian.command(epilog=example("sledger custodian run --config custodian.toml"))
@run_options
def run(config: Path, clock_file: Path | None, log_format: str) -> None:
    """Take samples, and close, sign, publish and post each hour, until stopped."""
    from sledger.custodian.config import CustodianConfig
    from sledger.custodian.service import run_custodian
    from sledger.system.config import read_toml

    settings = read_toml(CustodianConfig, config)
    run_custodian(settings, open_clock(clock_file, settings.deployment), start_service(log_format))
