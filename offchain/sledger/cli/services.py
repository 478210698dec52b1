"""What the commands of the services share."""

import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from threading import Event, Thread

import click

from sledger.chain.deployment import read_deployment
from sledger.cli.options import ID, PATH, F, from_environment, json_option, one_of, rpc_option, stack
from sledger.cli.output import print_check, print_json
from sledger.system import log
from sledger.system.clock import WALL_CLOCK, Clock, file_clock
from sledger.system.health import Finding
from sledger.system.typed import parse_host_port

config_option = click.option("--config", type=PATH, required=True, help="The service's TOML file.")
clock_option = click.option(
    "--clock-file", type=PATH, help="On a development chain, read the Unix time from this file."
)
log_option = click.option(
    "--log-format",
    type=one_of("text", "json"),
    default="text",
    help="How the log is written.",
    show_default=True,
)
run_options = stack(config_option, clock_option, log_option)
init_options = stack(
    config_option,
    click.option("--site", type=ID, required=True, help="The site's id in the Registry."),
    from_environment("--deployment", PATH, "The deployment file.", required=True),
    rpc_option("The chain's RPC endpoint.", default=["http://127.0.0.1:8545"], show_default=True),
    json_option,
)


def open_clock(clock_file: Path | None, deployment: Path) -> Clock:
    if not (clock_file or deployment.exists()):
        return WALL_CLOCK
    deployed = read_deployment(deployment)
    path = clock_file or deployed.clock_file
    return file_clock(path, deployed.chain_id) if path else WALL_CLOCK


def start_service(log_format: str) -> Event:
    """Start the log, and return an event that SIGTERM and SIGINT set."""
    log.start(as_json=log_format == "json")
    stop = Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From another thread, since the handler may interrupt one that holds the event's lock.
        signal.signal(number, lambda *_: Thread(target=stop.set).start())
    return stop


def listen_option(port: int) -> Callable[[F], F]:
    return click.option(
        "--listen",
        default=f"127.0.0.1:{port}",
        show_default=True,
        metavar="HOST:PORT",
        help="Where to serve.",
    )


def serve_until_stopped(
    serving: Callable[[str, int], AbstractContextManager[int]],
    listen: str,
    default_port: int,
    subject: str,
    path: str,
    *,
    browse: bool = False,
) -> None:
    """With `browse`, the page at `path` is opened in a browser if this is a terminal."""
    try:
        host, port = parse_host_port(listen, default_port)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--listen") from None
    stop = start_service("text")
    with serving(host, port) as bound:
        url = f"http://{f'[{host}]' if ':' in host else host}:{bound}{path}"
        click.echo(f"{subject} at {url} until you press Ctrl-C.", err=True)
        if browse and sys.stdout.isatty():
            click.launch(url)
        while not stop.wait(0.5):
            pass


def report_findings(findings: Iterable[Finding], as_json: bool) -> int:
    """Print each as it is made, and return the exit status."""
    made = []
    for finding in findings:
        made.append(finding)
        if not as_json:
            print_check(*finding)
    healthy = all(finding.status != "failed" for finding in made)
    if as_json:
        print_json({"healthy": healthy, "checks": [finding._asdict() for finding in made]})
    return 0 if healthy else 1
