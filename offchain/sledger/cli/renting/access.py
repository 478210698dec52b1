"""`sledger access`."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from sledger.cli.keystores import unlock
from sledger.cli.options import (
    ADDRESS,
    PATH,
    example,
    from_environment,
    group_with_example,
    json_option,
    password_option,
    stack,
)
from sledger.cli.output import print_fields, print_list
from sledger.cli.renting.shared import (
    as_fields,
    at_node,
    booking_argument,
    save_service_key,
    say,
    usual_key_file,
)
from sledger.errors import InputError
from sledger.protocol.signing import Key
from sledger.renter.client import NodeClient
from sledger.system.secrets import read_token
from sledger.wire.node_api import Access, AccessList, AccessRequest, OpenedAccess, ShellReceipts

_TOKEN_HELP = "As the operator: the node's admin token."


def _about_a_booking(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `by`, the renter's key or the operator's token, and the booking's `path`."""

    @wraps(command)
    def with_caller(
        booking_id: int,
        keystore: Path | None,
        password_file: Path | None,
        token_file: Path | None,
        **options: Any,
    ) -> None:
        if keystore:
            command(by=unlock(keystore, password_file), path=f"/v1/bookings/{booking_id}", **options)
        elif token_file:
            command(by=read_token(token_file), path=f"/v1/admin/bookings/{booking_id}", **options)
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
    "--wallet", "wallets", type=ADDRESS, multiple=True, help="Each that is listed. By default the renter."
)
@click.option("--image", help="For a rental, or a lease that was quoted by hand.")
@click.option(
    "--out", type=PATH, help="A new file for the service key. By default, where `sledger shell` looks."
)
@_about_a_booking
def open_access(
    node: NodeClient,
    by: Key | str,
    path: str,
    wallets: tuple[str, ...],
    image: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Set the list of wallets, and get a new service key. The old key and live shells stop working."""
    if out and out.exists():
        raise InputError(f"{out}: it exists and is left as it is. Choose another name.")
    opened = node.ask(OpenedAccess, "PUT", f"{path}/access", AccessRequest(wallets, image=image), by=by)
    file = out or usual_key_file(node, int(path.rpartition("/")[2]))
    save_service_key(file, opened.service_key, replace=not out)
    print_fields(as_fields(opened.access) | {"serviceKeyFile": str(file)}, as_json)


@access.command(epilog=example("sledger access revoke 7 --token-file admin-token.txt"))
@_about_a_booking
def revoke(node: NodeClient, by: Key | str, path: str, as_json: bool) -> None:
    """Void the service key, and close live shells at once."""
    revoked = node.ask(Access, "DELETE", f"{path}/access", by=by)
    print_fields(as_fields(revoked), as_json)
    say("The workspace and the charge go on. `sledger lease end` ends a lease.")


@access.command(epilog=example("sledger access shells 7 --keystore renter.json"))
@_about_a_booking
def shells(node: NodeClient, by: Key | str, path: str, as_json: bool) -> None:
    """Show the receipt of each shell: who signed in, when, and how it ended."""
    print_list(
        "shells",
        [as_fields(each) for each in node.ask(ShellReceipts, "GET", f"{path}/shells", by=by).shells],
        as_json,
    )


@access.command("list", epilog=example("sledger access list --token-file admin-token.txt"))
@at_node
@from_environment("--token-file", PATH, _TOKEN_HELP, required=True)
@json_option
def list_access(node: NodeClient, token_file: Path, as_json: bool) -> None:
    """Show the access to each booking, newest first."""
    listed = node.ask(AccessList, "GET", "/v1/admin/access", by=read_token(token_file))
    print_list("access", [as_fields(each) for each in listed.access], as_json)
