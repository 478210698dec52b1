"""`sledger collector`."""

from pathlib import Path

import click

from sledger.allocations import Allocations
from sledger.allocations.collector.config import CollectorConfig, create_config
from sledger.allocations.collector.service import examine_collector, run_collector
from sledger.cli.options import PATH, URL, example, from_environment, group_with_example, json_option
from sledger.cli.output import print_fields
from sledger.cli.services import config_option, log_option, report_findings, start_service
from sledger.system.config import read_toml

_IN_A_POD = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@group_with_example("sledger collector run --config collector.toml")
def collector() -> None:
    """Run the service that follows a cluster's allocations."""


@collector.command(
    epilog=example("sledger collector init --config collector.toml --name hpc --slurm --db allocations.db")
)
@config_option
@click.option("--name", required=True, help="Your name for the cluster.")
@from_environment("--db", click.STRING, "The allocation database. It is made if it is new.", required=True)
@click.option("--slurm", is_flag=True, help="Follow Slurm's accounting, through sacct.")
@click.option("--kubernetes", type=URL, help="Follow this Kubernetes API server.")
@click.option(
    "--token-file",
    type=PATH,
    default=_IN_A_POD / "token",
    help="The file with the account's token. By default, the one mounted in this pod.",
)
@click.option(
    "--ca-file",
    type=PATH,
    default=_IN_A_POD / "ca.crt",
    help="The certificate of the cluster's certificate authority. By default, the one mounted in this pod.",
)
@json_option
def init(
    config: Path,
    name: str,
    db: str,
    slurm: bool,
    kubernetes: str | None,
    token_file: Path,
    ca_file: Path,
    as_json: bool,
) -> None:
    """Write a configuration file with comments. Nothing is overwritten."""
    if slurm == bool(kubernetes):
        raise click.UsageError("Give either --slurm or --kubernetes.")
    files = {"token_file": str(token_file.absolute()), "ca_file": str(ca_file.absolute())}
    with Allocations(db):
        create_config(config, name, db, **({"url": kubernetes, **files} if kubernetes else {}))
    print_fields({"file": str(config)}, as_json)
    if not as_json:
        click.echo("Now run `sledger collector doctor`.")


@collector.command(epilog=example("sledger collector run --config collector.toml"))
@config_option
@log_option
def run(config: Path, log_format: str) -> None:
    """Record and meter the cluster's pods or jobs, until stopped."""
    run_collector(read_toml(CollectorConfig, config), start_service(log_format))


@collector.command(epilog=example("sledger collector doctor --config collector.toml"))
@config_option
@json_option
def doctor(config: Path, as_json: bool) -> int:
    """Check the database and the cluster, and say how to fix any fault."""
    return report_findings(examine_collector(read_toml(CollectorConfig, config)), as_json)
