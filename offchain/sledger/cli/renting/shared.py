"""What the commands that talk to a node share."""

import json
import os
import shlex
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from sledger.cli.options import NODE_URL, PATH, from_environment, stack
from sledger.cli.output import printable
from sledger.protocol.codec import encode
from sledger.renter.client import NodeClient
from sledger.system.files import write_atomically
from sledger.system.tls import client_context
from sledger.wire.node_api import Ending

ENDINGS: dict[Ending, str] = {
    "disconnected": "The connection to the workspace was lost.",
    "revoked": "Access was revoked.",
    "replaced": "Access was opened anew, with another service key.",
    "passkey removed": "The passkey was removed.",
    "booking ended": "The booking has ended.",
    "node stopped": "The node stopped.",
}

booking_argument = click.argument("booking_id", metavar="ID", type=click.IntRange(1, 2**63 - 1))
command_argument = click.argument("words", metavar="[-- COMMAND]", nargs=-1)


def at_node(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command `node`, a client."""

    @wraps(command)
    def with_client(*arguments: Any, node: str, ca_file: Path | None, **options: Any) -> Any:
        if ca_file:
            client_context(ca_file)
        return command(*arguments, node=NodeClient(node, ca_file), **options)

    return stack(
        from_environment(
            "--node", NODE_URL, "The provider's node, like https://gpus.example.com.", required=True
        ),
        from_environment("--ca-file", PATH, "The issuer of its certificate, unless that is a public one."),
    )(with_client)


def say(text: str) -> None:
    """On standard error, since standard output is the shell's."""
    click.echo(printable(text), err=True)


def invite(purpose: str) -> Callable[[str, str], None]:
    def show(link: str, code: str) -> None:
        say(f"To {purpose}, open {link} and check that it shows {code[:20]}.")
        has_screen = sys.platform == "darwin" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
        if has_screen and sys.stderr.isatty():
            click.launch(link)

    return show


def usual_key_file(node: NodeClient, booking_id: int) -> Path:
    return Path(click.get_app_dir("sledger"), "service-keys", quote(node.url, safe=""), f"{booking_id}.key")


def save_service_key(path: Path, service_key: str, *, replace: bool) -> None:
    write_atomically(path, f"{service_key}\n".encode(), mode=0o600, replace=replace)


def command_line(words: tuple[str, ...]) -> str | None:
    """One word is a line for the shell. Several are a program and its arguments, as they are."""
    return None if not words else words[0] if len(words) == 1 else shlex.join(words)


def as_fields(answer: object) -> dict[str, object]:
    return dict(json.loads(encode(answer)))
