"""The commands that need only a provider's node: `sledger passkey` and `access`."""

import json
import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from sledger.cli.keystores import unlock
from sledger.cli.options import (
    ADDRESS,
    HASH,
    NODE_URL,
    PATH,
    F,
    example,
    from_environment,
    group_with_example,
    json_option,
    password_option,
    stack,
)
from sledger.cli.output import print_fields, print_list, printable
from sledger.protocol.codec import encode
from sledger.protocol.signing import Key
from sledger.renter.access import (
    Invite,
    add_passkey,
    booking_path,
    passkeys_of,
    remove_passkey,
    saved_nodes,
    set_access,
)
from sledger.renter.client import NodeClient
from sledger.system.secrets import read_token
from sledger.wire.node_api import Access, AccessList, AccessRequest, ShellReceipts

booking_argument = click.argument("booking_id", metavar="ID", type=click.IntRange(1, 2**63 - 1))
command_argument = click.argument("words", metavar="[-- COMMAND]", nargs=-1)


def node_options(without: str) -> Callable[[F], F]:
    text = f"The provider's node, like https://gpus.example.com. {without}"
    return stack(
        from_environment("--node", NODE_URL, text),
        from_environment("--ca-file", PATH, "The issuer of the node's certificate, if it is a private one."),
    )


def at_node(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command `node`, a client. One that names a booking may leave the node out."""

    @wraps(command)
    def with_client(*arguments: Any, node: str | None, ca_file: Path | None, **options: Any) -> Any:
        known = [node] if node else saved_nodes(options["booking_id"]) if "booking_id" in options else []
        if len(known) != 1:
            raise click.UsageError("Give the provider's --node. `sledger offer list` shows each node's URL.")
        return command(*arguments, node=NodeClient(known[0], ca_file), **options)

    return node_options("By default, the node where you opened access to the booking.")(with_client)


def say(text: str) -> None:
    """On standard error, since standard output is the shell's. The terminal may be in raw mode."""
    click.echo(printable(text) + "\r" * sys.stderr.isatty(), err=True)


def invite(purpose: str) -> Invite:
    def show(link: str, code: str) -> None:
        say(f"To {purpose}, open {link} and check that it shows {code[:20]}.")
        has_screen = sys.platform == "darwin" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
        if has_screen and sys.stderr.isatty():
            click.launch(link)

    return show


def as_fields(answer: object) -> dict[str, object]:
    return dict(json.loads(encode(answer)))


_as_wallet = stack(
    at_node,
    click.option("--keystore", type=PATH, required=True, help="The wallet's keystore."),
    password_option,
    json_option,
)


@group_with_example("sledger passkey add --node https://gpus.example.com --keystore renter.json")
def passkey() -> None:
    """Manage the passkeys that a wallet signs in with."""


@passkey.command(epilog=example("sledger passkey add --keystore renter.json"))
@_as_wallet
def add(node: NodeClient, keystore: Path, password_file: Path | None, as_json: bool) -> None:
    """Make a passkey in a browser, and link it to your wallet."""
    print_fields(
        as_fields(add_passkey(node, unlock(keystore, password_file), invite("make a passkey"))), as_json
    )


@passkey.command("list", epilog=example("sledger passkey list --keystore renter.json"))
@_as_wallet
def list_passkeys(node: NodeClient, keystore: Path, password_file: Path | None, as_json: bool) -> None:
    """Show the wallet's passkeys."""
    print_list("passkeys", [*map(as_fields, passkeys_of(node, unlock(keystore, password_file)))], as_json)


@passkey.command(epilog=example("sledger passkey remove 0xPASSKEY --keystore renter.json"))
@click.argument("passkey_id", metavar="ID", type=HASH)
@_as_wallet
def remove(
    node: NodeClient, passkey_id: bytes, keystore: Path, password_file: Path | None, as_json: bool
) -> None:
    """Remove a passkey, close its shells, and show the passkeys that are left."""
    left = remove_passkey(node, unlock(keystore, password_file), passkey_id)
    print_list("passkeys", [*map(as_fields, left)], as_json)


_TOKEN_HELP = "As the operator: the node's admin token."


def _about_a_booking(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `by`, which is the renter's key or the operator's token."""

    @wraps(command)
    def with_caller(
        keystore: Path | None, password_file: Path | None, token_file: Path | None, **options: Any
    ) -> None:
        if keystore:
            command(by=unlock(keystore, password_file), **options)
        elif token_file:
            command(by=read_token(token_file), **options)
        else:
            raise click.UsageError("Give --keystore as the renter, or --token-file as the operator.")

    return stack(
        booking_argument,
        at_node,
        click.option("--keystore", type=PATH, help="As the renter: the wallet that pays."),
        password_option,
        from_environment("--token-file", PATH, _TOKEN_HELP),
        json_option,
    )(with_caller)


@group_with_example("sledger access list --node https://gpus.example.com --token-file admin-token.txt")
def access() -> None:
    """Choose who may open a shell in a booking's workspace.

    These commands are for the booking's renter and for the node's operator.
    """


@access.command(
    "open",
    epilog=example(
        "sledger access open 7 --wallet 0xRENTER --wallet 0xCOLLEAGUE --out 7.key --keystore renter.json"
    ),
)
@click.option(
    "--wallet",
    "wallets",
    type=ADDRESS,
    multiple=True,
    help="A wallet that may sign in. Repeatable. By default, the renter's.",
)
@click.option(
    "--image", help="The image to run. Needed for a rental, and for a lease that the node did not quote."
)
@click.option(
    "--out", type=PATH, help="A new file for the service key. By default, where `sledger shell` looks."
)
@_about_a_booking
def open_access(
    node: NodeClient,
    by: Key | str,
    booking_id: int,
    wallets: tuple[str, ...],
    image: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Set which wallets may sign in, and get a new service key.

    The old service key stops working, and open shells are closed.
    """
    opened, file = set_access(node, booking_id, by, AccessRequest(wallets, image=image), out)
    print_fields(as_fields(opened) | {"serviceKeyFile": str(file)}, as_json)


@access.command(epilog=example("sledger access revoke 7 --token-file admin-token.txt"))
@_about_a_booking
def revoke(node: NodeClient, by: Key | str, booking_id: int, as_json: bool) -> None:
    """Cancel the service key, and close open shells at once.

    When the renter does this, the booking continues. When the operator does, the node also ends the booking
    and destroys its workspace. For a rental, the operator's bond then pays the renter a penalty.
    """
    revoked = node.ask(Access, "DELETE", f"{booking_path(booking_id, by)}/access", by=by)
    print_fields(as_fields(revoked), as_json)
    if revoked.revoked_by == "operator":
        say("The operator has revoked access, so the node ends the booking and destroys its workspace.")
    else:
        say("You are still being charged. To stop that, run `sledger lease end` or `sledger rental cancel`.")


@access.command(epilog=example("sledger access shells 7 --keystore renter.json"))
@_about_a_booking
def shells(node: NodeClient, by: Key | str, booking_id: int, as_json: bool) -> None:
    """Show each shell: who signed in, when, and how it ended."""
    listed = node.ask(ShellReceipts, "GET", f"{booking_path(booking_id, by)}/shells", by=by)
    print_list("shells", [*map(as_fields, listed.shells)], as_json)


@access.command("list", epilog=example("sledger access list --token-file admin-token.txt"))
@at_node
@from_environment("--token-file", PATH, _TOKEN_HELP, required=True)
@json_option
def list_access(node: NodeClient, token_file: Path, as_json: bool) -> None:
    """Show who has access to each booking, newest first. For the operator."""
    listed = node.ask(AccessList, "GET", "/v1/admin/access", by=read_token(token_file))
    print_list("access", [as_fields(each) for each in listed.access], as_json)
