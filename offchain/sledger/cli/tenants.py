"""`sledger allocations serve` and `token`: tenants fetch their own exports."""

from functools import partial

import click

from sledger.allocations import Allocations
from sledger.allocations.server import issue_token, read_tokens, revoke_token, serving
from sledger.cli.allocations import with_database
from sledger.cli.options import ID, example, group_with_example, json_option
from sledger.cli.output import print_json, print_list
from sledger.cli.services import listen_option, serve_until_stopped


@click.command(epilog=example("sledger allocations serve --db allocations.db"))
@listen_option(8740)
@with_database()
def serve(allocations: Allocations, listen: str) -> None:
    """Let each tenant download its own rows over HTTP, until stopped. It only reads the database."""
    serve_until_stopped(partial(serving, allocations), listen, 8740, "The exports are", "/v1/export")


@group_with_example("sledger allocations token add research --db allocations.db")
def token() -> None:
    """Manage the tokens with which tenants download their rows."""


@token.command(epilog=example("sledger allocations token add research --db allocations.db"))
@click.argument("tenant")
@json_option
@with_database()
def add(allocations: Allocations, tenant: str, as_json: bool) -> None:
    """Print a new token for TENANT. It is shown only this once."""
    secret = issue_token(allocations, tenant)
    if as_json:
        print_json({"tenant": tenant, "token": secret})
    else:
        click.echo(secret)


@token.command("list", epilog=example("sledger allocations token list --db allocations.db"))
@json_option
@with_database()
def list_tokens(allocations: Allocations, as_json: bool) -> None:
    """Show each token's id and tenant."""
    print_list("tokens", [each._asdict() for each in read_tokens(allocations)], as_json)


@token.command(epilog=example("sledger allocations token revoke 9f86d081884c --db allocations.db"))
@click.argument("token_id", metavar="ID", type=ID)
@with_database()
def revoke(allocations: Allocations, token_id: str) -> None:
    """Revoke a token at once. `token list` shows its ID."""
    revoke_token(allocations, token_id)
    click.echo("Revoked.")
