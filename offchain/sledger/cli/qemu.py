"""`sledger qemu`."""

import re
import sys
from pathlib import Path

import click

from sledger.cli.options import PATH, example, group_with_example
from sledger.cli.output import print_error
from sledger.errors import SledgerError
from sledger.protocol.codec import decode, encode
from sledger.qemu import guests
from sledger.qemu.config import read_config
from sledger.wire.launcher import NO_GUEST, WORKSPACE_NAME, Specification


def _checked(_: click.Context, __: click.Parameter, name: str) -> str:
    if not re.fullmatch(WORKSPACE_NAME, name):
        raise click.BadParameter("give a name that `sledger qemu status` shows")
    return name


_name = click.argument("name", callback=_checked)


@group_with_example("sledger qemu status")
@click.option(
    "--config",
    type=PATH,
    default="/etc/sledger/qemu.toml",
    show_default=True,
    help="The launcher's TOML file.",
)
@click.pass_context
def qemu(context: click.Context, config: Path) -> None:
    """Start and stop workspaces, as QEMU virtual machines.

    A provider's node runs these commands as root. GPU passthrough has never been run on real hardware.
    """
    context.obj = config


@qemu.command(epilog=example("sledger qemu status"))
@click.pass_obj
def status(config: Path) -> None:
    """Print the images, the GPUs that can be passed through, the workspaces and what is wrong, as JSON."""
    click.echo(encode(guests.status(read_config(config)), indent=2), nl=False)


@qemu.command(epilog=example("sledger qemu start 7-3fa9c1d2e4b5 < specification.json"))
@_name
@click.pass_obj
def start(config: Path, name: str) -> None:
    """Boot the guest that standard input specifies, and print what it sees."""
    wanted = decode(Specification, sys.stdin.buffer.read(64 * 1024), "Standard input")
    click.echo(encode(guests.start(read_config(config), name, wanted)), nl=False)


@qemu.command(epilog=example("sledger qemu shell 7-3fa9c1d2e4b5"))
@_name
@click.pass_obj
def shell(config: Path, name: str) -> int:
    """Run a shell in the guest. It exits with the shell's status, or 255 if the guest is out of reach."""
    try:
        return guests.shell(read_config(config), name)
    except SledgerError as error:
        print_error(str(error))
        return NO_GUEST


@qemu.command(epilog=example("sledger qemu stop 7-3fa9c1d2e4b5"))
@_name
@click.pass_obj
def stop(config: Path, name: str) -> None:
    """Destroy the guest and its disk."""
    guests.stop(read_config(config), name)
