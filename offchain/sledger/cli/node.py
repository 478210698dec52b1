"""`sledger node`."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import click

from sledger.chain.deployment import read_deployment
from sledger.cli.keystores import own_keys
from sledger.cli.options import (
    ID,
    NODE_URL,
    PATH,
    URL,
    example,
    from_environment,
    group_with_example,
    json_option,
)
from sledger.cli.output import print_fields, print_json, printable
from sledger.cli.services import config_option, log_option, report_findings, start_service
from sledger.errors import InputError
from sledger.provider.config import NodeConfig, configuration
from sledger.provider.doctor import examine_node
from sledger.provider.parts import read_admin_token
from sledger.provider.service import Service
from sledger.renter.client import NodeClient
from sledger.system.config import read_toml
from sledger.system.files import write_atomically
from sledger.system.secrets import create_token
from sledger.wire.node_api import Problems


@group_with_example("sledger node run --config node.toml")
def node() -> None:
    """Run the service that sells a provider's GPUs.

    It gives quotes, runs workspaces, opens shells, and is the keeper of the site's bookings.
    """


@node.command(
    epilog=example(
        "sledger node init --config node.toml --site IAD-4 --machine CR-IAD4-07-04 --url https://gpus.example.com"
    )
)
@config_option
@click.option("--site", type=ID, required=True)
@click.option("--machine", type=ID, required=True, help="The first machine that is let.")
@click.option(
    "--url", type=NODE_URL, default="http://localhost:8750", show_default=True, help="Where renters reach it."
)
@from_environment("--deployment", PATH, "The deployment file.", required=True)
@from_environment("--rpc", URL, "The chain's JSON-RPC address. By default a node on this machine.")
@json_option
def init(
    config: Path, site: str, machine: str, url: str, deployment: Path, rpc: str | None, as_json: bool
) -> None:
    """Write a commented configuration, and the keys and the token that it names. Nothing is overwritten."""
    read_deployment(deployment)
    if config.exists():
        raise InputError(f"{config}: it exists and is left as it is. Choose another name.")
    keystores = {role: config.with_name(f"{role}.json") for role in ("agent", "keeper")}
    addresses = dict(zip(keystores, own_keys(config, *keystores.values()), strict=True))
    if not (token := config.with_name("admin-token.txt")).exists():
        create_token(token)
    port = urlsplit(url).port if url.startswith("http://") else None
    relative = os.path.relpath(deployment.resolve(), config.resolve().parent)
    text = configuration(
        site=site,
        machine=machine,
        url=url,
        listen=f"127.0.0.1:{port or 8750}",
        deployment=relative,
        rpc=rpc or "http://127.0.0.1:8545",
    )
    write_atomically(config, text.encode(), mode=0o600, replace=False)
    print_fields({"file": str(config), **addresses}, as_json)
    if not as_json:
        click.echo(
            "Fund both with gas, name the agent with `sledger bond agent`, and run `sledger node doctor`."
        )


@node.command(epilog=example("sledger node run --config node.toml"))
@config_option
@log_option
def run(config: Path, log_format: str) -> None:
    """Serve until stopped. Workspaces outlive it, and are taken up again at the next start."""
    stop = start_service(log_format)
    Service(config, _read(config), stop).run()


@node.command(epilog=example("sledger node doctor --config node.toml"))
@config_option
@json_option
def doctor(config: Path, as_json: bool) -> int:
    """Check the chain, keys, gas, offers, launchers and address, and say how to mend each."""
    return report_findings(examine_node(config, _read(config)), as_json)


@node.command(epilog=example("sledger node status --config node.toml"))
@config_option
@json_option
def status(config: Path, as_json: bool) -> int:
    """Ask the running node what is failing. It exits with 1 if anything is."""
    settings = _read(config)
    client = NodeClient(settings.url, settings.ca_file)
    problems = client.ask(Problems, "GET", "/v1/admin/problems", by=read_admin_token(settings)).problems
    if as_json:
        print_json({"healthy": not problems, "problems": problems})
    else:
        click.echo("\n".join(map(printable, problems)) or "Nothing is failing.")
    return 1 if problems else 0


def _read(path: Path) -> NodeConfig:
    return read_toml(NodeConfig, path)
