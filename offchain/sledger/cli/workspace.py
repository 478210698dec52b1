"""Working in a booking's workspace: `sledger shell`, `copy`, `forward`, `ssh` and `job`."""

import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

import click

from sledger.cli.access import at_node, booking_argument, command_argument, invite, say
from sledger.cli.options import ADDRESS, PATH, Parsed, example, from_environment, group_with_example, stack
from sledger.cli.output import printable
from sledger.errors import InputError, UnreachableError
from sledger.renter import openssh
from sledger.renter.access import check_token, session, usual_key_file
from sledger.renter.client import NodeClient
from sledger.renter.copying import Progress, copy_in, copy_out, name_of
from sledger.renter.jobs import Job, end_by_token, left_out_warning, run_job, warning_of_the_end
from sledger.renter.terminal import Workspace, run_shell, status_of
from sledger.system.secrets import read_token

Command = Callable[..., Any]

signing_in = stack(
    from_environment("--wallet", ADDRESS, "Your wallet. By default, the one that you last signed in with."),
    click.option(
        "--service-key-file",
        type=PATH,
        help="The booking's service key. By default, the one saved when you opened access.",
    ),
)


def in_workspace(command: Command) -> Command:
    """Gives the command `workspace`. It signs in, unless there is a token or a session that still works."""

    @wraps(command)
    def entered(
        node: NodeClient,
        booking_id: int,
        wallet: str | None,
        service_key_file: Path | None,
        token_file: Path | None,
        **options: Any,
    ) -> Any:
        if token_file:
            check_token(node, booking_id, token := read_token(token_file))
        else:
            token = session(node, booking_id, wallet, service_key_file, invite("sign in"))
        # A shell whose client dies without a word would wait for it to come back.
        usual = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
        try:
            for number in (number for number, handler in usual.items() if handler == signal.SIG_DFL):
                signal.signal(number, lambda *_: sys.exit(2))
            return command(workspace=Workspace(node, booking_id, token, say), **options)
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)

    by_token = click.option(
        "--token-file", type=PATH, help="A file from `sledger token create`, in place of a sign-in."
    )
    return stack(booking_argument, at_node, signing_in, by_token)(entered)


def job_options(command: Command) -> Command:
    """Gives the command `job`."""

    @wraps(command)
    def with_job(
        words: tuple[str, ...], inputs: tuple[Path, ...], outputs: tuple[str, ...], out: Path, **options: Any
    ) -> Any:
        remote = [each.removeprefix(":") for each in outputs]
        if len({*map(name_of, remote)}) < len(remote):
            raise click.UsageError("Two --copy-out paths end in the same name. Copy their parent folders.")
        return command(job=Job(words, inputs, remote, out, _showing), **options)

    exists = click.Path(exists=True, path_type=Path)
    return stack(
        click.option(
            "--copy-in",
            "inputs",
            type=exists,
            multiple=True,
            help="First copy this into the workspace's home folder. Repeatable.",
        ),
        click.option(
            "--copy-out",
            "outputs",
            metavar="PATH",
            multiple=True,
            help="Afterwards copy this out of the workspace. Repeatable.",
        ),
        click.option("--out", type=PATH, default=".", help="The folder to copy into. By default, this one."),
        command_argument,
    )(with_job)


@contextmanager
def _showing(name: str) -> Iterator[Progress]:
    """On a terminal, one line that changes. In a log, a line every ten seconds."""
    is_live, began = sys.stderr.isatty(), time.monotonic()
    shown_at, so_far = began, 0

    def line(end: str) -> None:
        speed = so_far / 1e6 / max(time.monotonic() - began, 0.001)
        text = f"{printable(name)}: {so_far / 1e6:,.1f} MB at {speed:,.1f} MB/s{end}"
        click.echo(f"\r{text}\x1b[K" if is_live else text, err=True, nl=not is_live)

    def progress(done: int, total: int) -> None:
        nonlocal shown_at, so_far
        so_far = done
        if time.monotonic() > shown_at + (0.2 if is_live else 10):
            shown_at = time.monotonic()
            line(f", {min(99, 100 * done // total)}%" if total else "")

    try:
        yield progress
        line(", done")
    finally:
        click.echo(err=True, nl=is_live)


@click.command(epilog=example("sledger shell 7 --wallet 0xRENTER -- nvidia-smi"))
@in_workspace
@command_argument
def shell(workspace: Workspace, words: tuple[str, ...]) -> int:
    """Open a shell in a booking's workspace.

    One sign-in with a passkey lasts twelve hours. Give a command to run it in place of a shell. The exit
    status is that of the shell or the command. The booking keeps running afterwards.
    """
    with warning_of_the_end(workspace):
        return status_of(run_shell(workspace, words))


@click.command(epilog=example("sledger copy 7 data :/root", "sledger copy 7 :/root/results ."))
@in_workspace
@click.argument("sources", nargs=-1, required=True)
@click.argument("folder")
def copy(workspace: Workspace, sources: tuple[str, ...], folder: str) -> None:
    """Copy files and folders into a workspace, or out of it.

    A path in the workspace starts with a colon. Each source keeps its name inside FOLDER, and replaces files
    of the same name there. An interrupted copy replaces nothing.
    """
    if any(source.startswith(":") == folder.startswith(":") for source in sources):
        raise click.UsageError(
            "Mark the workspace's side with a colon, like :/root. Mark all sources, or only FOLDER."
        )
    with warning_of_the_end(workspace):
        for source in sources:
            with _showing(source) as progress:
                if folder.startswith(":"):
                    copy_in(workspace, Path(source), folder[1:], progress)
                elif left_out := copy_out(workspace, source[1:], Path(folder), progress):
                    say(left_out_warning(left_out))


@click.command(
    epilog=example(
        "sledger job 7 --token-file ci.token --copy-in src --copy-out results --end -- python src/train.py"
    )
)
@in_workspace
@click.option("--end", is_flag=True, help="End the lease afterwards, which destroys its workspace.")
@job_options
def job(workspace: Workspace, job: Job, end: bool) -> int:
    """Run a command with its files, with nobody watching.

    The results are copied out even if the command fails, and the exit status is the command's. If they
    cannot be copied, the lease is left running.
    """
    if not job.words:
        raise click.UsageError("Give the command after --.")
    try:
        status = status_of(run_job(workspace, job))
    except BaseException:
        with suppress(OSError):
            say(f"This job did not end booking {workspace.booking_id}, so that none of its files are lost.")
        raise
    if end:
        end_by_token(workspace)
        say(f"Lease {workspace.booking_id} has ended.")
    return status


def _parse_ports(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text.strip())
    if not found or not all(0 < int(port) < 2**16 for port in found.groups(found[2])):
        raise ValueError(
            "write the workspace's port, like 8888, or a local port and then that, like 9999:8888"
        )
    return int(found[1] or found[2]), int(found[2])


@click.command(epilog=example("sledger forward 7 8888 16006:6006"))
@in_workspace
@click.argument(
    "ports", metavar="[LOCAL:]PORT...", type=Parsed("ports", _parse_ports), nargs=-1, required=True
)
def forward(workspace: Workspace, ports: tuple[tuple[int, int], ...]) -> None:
    """Reach a workspace's ports from this computer.

    Each port is served at 127.0.0.1 until you press Ctrl-C. This needs OpenSSH's ssh.
    """
    if not shutil.which("ssh"):
        raise InputError("Forwarding needs OpenSSH's client. Install it.")
    config = _write_config(
        workspace, usual_key_file(workspace.node, workspace.booking_id).with_suffix(".ssh")
    )
    forwards = [f"-L127.0.0.1:{ours}:127.0.0.1:{theirs}" for ours, theirs in ports]
    ready = "; ".join(f"echo The port {theirs} is at http://127.0.0.1:{ours} >&2" for ours, theirs in ports)
    options = [
        "-oExitOnForwardFailure=yes",
        "-oLogLevel=INFO",
        "-oPermitLocalCommand=yes",
        f"-oLocalCommand={ready}",
    ]
    command = ["ssh", "-F", str(config), "-N", *options, *forwards, openssh.host_name(workspace.booking_id)]
    with (
        subprocess.Popen(command, stdin=subprocess.DEVNULL) as client,
        # The guard's input closes however this process ends, even by SIGKILL.
        subprocess.Popen(["sh", "-c", f"read _; kill {client.pid}"], stdin=subprocess.PIPE) as guard,
    ):
        try:
            client.wait()
        finally:
            guard.kill()
            client.terminate()
    raise UnreachableError("The ports are no longer forwarded.")


@group_with_example("sledger ssh config 7 --wallet 0xRENTER")
def ssh() -> None:
    """Let your own ssh, rsync and editor into a workspace."""


@ssh.command(epilog=example("sledger ssh config 7 --wallet 0xRENTER"))
@in_workspace
@click.option("--out", type=PATH, help="The file to write. By default, one among your Sledger settings.")
def config(workspace: Workspace, out: Path | None) -> None:
    """Write an ssh configuration in which the workspace is the host sledger-ID, and print its path."""
    host, folder = openssh.host_name(workspace.booking_id), Path(click.get_app_dir("sledger"), "ssh")
    click.echo(_write_config(workspace, out or folder / f"{host}.conf"))
    say(f"Give it to ssh with -F, and connect to {host}. Or put this line first in ~/.ssh/config, once:")
    say(f'Include "{out.absolute() if out else folder / "*.conf"}"')


@ssh.command(epilog=example("sledger ssh proxy 7"))
@in_workspace
def proxy(workspace: Workspace) -> int:
    """Carry one ssh connection into a workspace.

    ssh runs this as its ProxyCommand. It accepts only the key that `sledger ssh config` set up.
    """
    with warning_of_the_end(workspace):
        closed = run_shell(workspace, [openssh.server_script(workspace.node, workspace.booking_id)])
    return 0 if closed.ending == "disconnected" else status_of(closed)


def _write_config(workspace: Workspace, path: Path) -> Path:
    """The proxy gets this command's own way in."""
    given = click.get_current_context().params
    options = ["--node", workspace.node.url]
    for name in ("ca_file", "token_file", "service_key_file"):
        options += [f"--{name.replace('_', '-')}", str(given[name].absolute())] if given[name] else []
    openssh.write_config(path, workspace.node, workspace.booking_id, options)
    return path
