"""`sledger passkey`."""

from pathlib import Path

import click

from sledger.cli.keystores import unlock
from sledger.cli.options import HASH, PATH, example, group_with_example, json_option, password_option, stack
from sledger.cli.output import print_fields, print_list
from sledger.cli.renting.shared import as_fields, at_node, invite
from sledger.renter.ceremonies import add_passkey, passkeys_of
from sledger.renter.client import NodeClient
from sledger.wire.node_api import Passkeys

_as_wallet = stack(
    at_node,
    click.option("--keystore", type=PATH, required=True, help="The wallet."),
    password_option,
    json_option,
)


@group_with_example("sledger passkey add --node https://gpus.example.com --keystore renter.json")
def passkey() -> None:
    """Manage the passkeys that a wallet signs in with."""


@passkey.command(epilog=example("sledger passkey add --keystore renter.json"))
@_as_wallet
def add(node: NodeClient, keystore: Path, password_file: Path | None, as_json: bool) -> None:
    """Make a passkey in a browser, and bind it to the wallet with the wallet's signature."""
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
    """Remove a passkey and close its shells. It shows those that are left."""
    key = unlock(keystore, password_file)
    left = node.ask(Passkeys, "DELETE", f"/v1/wallets/{key.address}/passkeys/0x{passkey_id.hex()}", by=key)
    print_list("passkeys", [*map(as_fields, left.passkeys)], as_json)
