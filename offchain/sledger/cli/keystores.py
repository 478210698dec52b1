"""`sledger keygen`, and unlocking a keystore. Nothing here overwrites a file or prints a secret."""

from pathlib import Path

import click

from sledger.chain.signers import create_keystore, open_keystore
from sledger.cli.options import PATH, example, group_with_example, json_option, password_option
from sledger.cli.output import print_fields
from sledger.protocol.signing import Key
from sledger.system.secrets import create_secret, read_password

_file = click.argument("file", type=PATH)


@group_with_example("sledger keygen meter meter.key")
def keygen() -> None:
    """Make a new key, in a file that only you can read."""


@keygen.command(epilog=example("sledger keygen keystore custodian.json --password-file password.txt"))
@_file
@password_option
@json_option
def keystore(file: Path, password_file: Path | None, as_json: bool) -> None:
    """Make an encrypted key, for a custodian, an operator or governance."""
    key = create_keystore(file, ask_password(password_file, new=True))
    print_fields({"file": str(file), "address": key.address}, as_json)


@keygen.command(epilog=example("sledger keygen meter meter.key"))
@_file
@json_option
def meter(file: Path, as_json: bool) -> None:
    """Make a meter's key.

    Run this on the meter's machine, and give governance the address that it prints.
    """
    print_fields({"file": str(file), "address": Key(create_secret(file)).address}, as_json)


@keygen.command(epilog=example("sledger keygen holders holders.key"))
@_file
@json_option
def holders(file: Path, as_json: bool) -> None:
    """Make the secret that hides the names of scheduler accounts in public records.

    A site's custodian and all of its meters need a copy of the same file.
    """
    create_secret(file)
    print_fields({"file": str(file)}, as_json)


def ask_password(password_file: Path | None, *, new: bool = False) -> str:
    if password_file:
        return read_password(password_file)
    return str(click.prompt("Keystore password", hide_input=True, confirmation_prompt=new, err=True))


def unlock(keystore: Path, password_file: Path | None) -> Key:
    return open_keystore(keystore, ask_password(password_file))
