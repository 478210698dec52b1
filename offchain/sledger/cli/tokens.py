"""`sledger token`."""

import re
from pathlib import Path

import click

from sledger.cli.access import as_fields, at_node, booking_argument, invite
from sledger.cli.keystores import unlock
from sledger.cli.options import (
    DURATION,
    PATH,
    Parsed,
    example,
    group_with_example,
    json_option,
    password_option,
)
from sledger.cli.output import print_fields, print_list
from sledger.cli.workspace import signing_in
from sledger.errors import InputError
from sledger.renter.access import give_up_token, make_token, read_service_key, saved_session, wallet_for
from sledger.renter.client import NodeClient
from sledger.system.files import write_atomically
from sledger.system.secrets import read_token
from sledger.wire.node_api import (
    MAX_TOKEN_SECONDS,
    TOKEN_ID,
    TOKEN_LABEL,
    AccessToken,
    AccessTokens,
    TokenRequest,
)


def _parse_id(text: str) -> str:
    if not re.fullmatch(TOKEN_ID, text.lower()):
        raise ValueError("give an id that `sledger token list` shows")
    return text.lower()


@group_with_example("sledger token create 7 --label ci --for 8h --out ci.token --wallet 0xRENTER")
def token() -> None:
    """Let a script into one booking, with no passkey."""


@token.command(epilog=example("sledger token create 7 --label ci --for 8h --out ci.token --wallet 0xRENTER"))
@booking_argument
@at_node
@signing_in
@click.option("--label", required=True, help="What the token is for. Each shell's receipt shows it.")
@click.option(
    "--for", "seconds", type=DURATION, default="1d", show_default=True, help="How long it lasts, up to 30d."
)
@click.option("--out", type=PATH, required=True, help="A new file for the token.")
@json_option
def create(
    node: NodeClient,
    booking_id: int,
    wallet: str | None,
    service_key_file: Path | None,
    label: str,
    seconds: int,
    out: Path,
    as_json: bool,
) -> None:
    """Sign in with a passkey, and save a token.

    Whoever has it can do anything in that one workspace. If you are the renter, they can also end the lease.
    """
    if out.exists():
        raise InputError(f"{out}: it exists and is left as it is. Choose another name.")
    if seconds > MAX_TOKEN_SECONDS or not re.fullmatch(TOKEN_LABEL, label):
        raise click.UsageError(
            "Give --for of at most 30d, and a --label of 1 to 64 letters, digits or spaces."
        )
    factors = wallet_for(node, booking_id, wallet), read_service_key(node, booking_id, service_key_file)
    made = make_token(node, booking_id, *factors, invite("make the token"), TokenRequest(seconds, label))
    try:
        write_atomically(out, f"{made.secret}\n".encode(), mode=0o600, replace=False)
    except InputError:
        give_up_token(node, booking_id, made.secret)
        raise
    print_fields(as_fields(made.token) | {"file": str(out)}, as_json)


@token.command("list", epilog=example("sledger token list 7 --keystore renter.json"))
@booking_argument
@at_node
@click.option("--keystore", type=PATH, required=True, help="The wallet that pays.")
@password_option
@json_option
def list_tokens(
    node: NodeClient, booking_id: int, keystore: Path, password_file: Path | None, as_json: bool
) -> None:
    """Show a booking's tokens, and its sessions, which have no label."""
    listed = node.ask(
        AccessTokens, "GET", f"/v1/bookings/{booking_id}/tokens", by=unlock(keystore, password_file)
    )
    print_list("tokens", [*map(as_fields, listed.tokens)], as_json)


@token.command(epilog=example("sledger token revoke 7 --id 9f86d081884c --keystore renter.json"))
@booking_argument
@at_node
@click.option(
    "--id",
    "token_id",
    type=Parsed("id", _parse_id),
    help="Revoke the token or session with this id. For the renter.",
)
@click.option("--keystore", type=PATH, help="With --id, the wallet that pays.")
@password_option
@click.option("--token-file", type=PATH, help="Revoke the token in this file.")
@click.option("--session", is_flag=True, help="Sign out of your own session on this computer.")
@json_option
def revoke(
    node: NodeClient,
    booking_id: int,
    token_id: str | None,
    keystore: Path | None,
    password_file: Path | None,
    token_file: Path | None,
    session: bool,
    as_json: bool,
) -> None:
    """Revoke a token or a session, and close its shells, copies and forwards at once."""
    if bool(token_id) + bool(token_file) + session != 1 or bool(token_id) != bool(keystore):
        raise click.UsageError("Give --id with --keystore, or --token-file, or --session.")
    if keystore:
        path = f"/v1/bookings/{booking_id}/tokens/{token_id}"
        revoked = node.ask(AccessToken, "DELETE", path, by=unlock(keystore, password_file))
    elif token_file:
        revoked = give_up_token(node, booking_id, read_token(token_file))
    elif saved := saved_session(node, booking_id):
        revoked = give_up_token(node, booking_id, saved.secret)
    else:
        raise InputError(f"You have no session of booking {booking_id} on this computer.")
    print_fields(as_fields(revoked), as_json)
