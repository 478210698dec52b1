"""`sledger node`."""

from collections.abc import Sequence
from pathlib import Path

import click

from sledger.cli.options import ID, NODE_URL, example, group_with_example, json_option
from sledger.cli.output import print_fields, print_json, printable
from sledger.cli.services import config_option, init_options, log_option, report_findings, start_service
from sledger.provider.config import NodeConfig, create_node
from sledger.provider.doctor import examine_node
from sledger.provider.parts import read_admin_token
from sledger.provider.service import Service
from sledger.renter.client import NodeClient
from sledger.system.config import read_toml
from sledger.wire.node_api import Problems


@group_with_example("sledger node run --config node.toml")
def node() -> None:
    """Run the service that sells a provider's GPUs.

    The node gives renters quotes, workspaces and shells. It also runs the keeper, which claims your pay.
    """


@node.command(
    epilog=example(
        "sledger node init --config node.toml --site IAD-4 --machine CR-IAD4-07-04 --url https://gpus.example.com"
    )
)
@init_options
@click.option("--machine", type=ID, required=True, help="The id of the first machine to rent out.")
@click.option(
    "--url", type=NODE_URL, default="http://localhost:8750", show_default=True, help="Where renters reach it."
)
def init(
    config: Path, site: str, machine: str, url: str, deployment: Path, rpc: Sequence[str], as_json: bool
) -> None:
    """Write a commented configuration, and the keys and the token that it names. Nothing is overwritten."""
    addresses = create_node(config, deployment, url, site=site, machine=machine, rpc=rpc)
    print_fields({"file": str(config), **addresses}, as_json)
    if not as_json:
        click.echo(
            "Send gas to both keys, appoint the agent with `sledger bond agent`, "
            "and run `sledger node doctor`."
        )


@node.command(epilog=example("sledger node run --config node.toml"))
@config_option
@log_option
def run(config: Path, log_format: str) -> None:
    """Serve renters until stopped.

    Workspaces keep running when the node stops, and it finds them again when it next starts.
    """
    stop = start_service(log_format)
    Service(config, read_toml(NodeConfig, config), stop).run()


@node.command(epilog=example("sledger node doctor --config node.toml"))
@config_option
@json_option
def doctor(config: Path, as_json: bool) -> int:
    """Check the chain, keys, gas, vouching, offers, launchers and address, and say how to fix each."""
    return report_findings(examine_node(config, read_toml(NodeConfig, config)), as_json)


@node.command(epilog=example("sledger node status --config node.toml"))
@config_option
@json_option
def status(config: Path, as_json: bool) -> int:
    """Ask the running node what is failing. It exits with 1 if anything is."""
    settings = read_toml(NodeConfig, config)
    client = NodeClient(settings.url, settings.ca_file)
    problems = client.ask(Problems, "GET", "/v1/admin/problems", by=read_admin_token(settings)).problems
    if as_json:
        print_json({"healthy": not problems, "problems": problems})
    else:
        click.echo("\n".join(map(printable, problems)) or "Nothing is failing.")
    return 1 if problems else 0
