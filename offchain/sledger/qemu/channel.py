"""The way into a guest: OpenSSH over a virtual serial port, so that nothing listens on any network.

Its key is made for the one workspace, and stays in that folder. Paths are relative to the folder, since a
socket's can be only 108 bytes.
"""

import os
import secrets
import subprocess
from pathlib import Path

from sledger.errors import UnreachableError
from sledger.system.files import waiting_for
from sledger.system.processes import run_program

PORT = "port"

_SSH = ("ssh", "-F", "none", "-S", "control", "-e", "none", "-o", "BatchMode=yes", "-o", "LogLevel=QUIET")
# Nothing but the guest is at the port's other end, so its host key would prove nothing.
_MASTER = (
    f"ProxyCommand=socat - UNIX-CONNECT:{PORT} 2>/dev/null",
    "StrictHostKeyChecking=no",
    "UserKnownHostsFile=/dev/null",
    "IdentityFile=key",
    "IdentitiesOnly=yes",
    "IdentityAgent=none",
    "ControlPersist=yes",
    "ServerAliveInterval=30",
)
_SESSION = (*_SSH, "-o", "ProxyCommand=false", "root@workspace")
_SECONDS = 30


def make_key(folder: Path) -> str:
    """The public half, in base 64."""
    if not (folder / "key.pub").exists():
        (folder / "key").unlink(missing_ok=True)
        run_program(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key"], folder=folder, seconds=_SECONDS
        )
    return (folder / "key.pub").read_text().split()[1]


def connect(folder: Path, seconds: float = _SECONDS) -> None:
    """The port carries one connection, which all shells share."""
    with waiting_for(folder / "key.pub"):
        try:
            run_program([*_SESSION, "-O", "check"], folder=folder, seconds=_SECONDS)
        except UnreachableError:
            (folder / "control").unlink(missing_ok=True)
            options = [f"-o{option}" for option in _MASTER]
            # In a session of its own, so that what ends one shell does not end it.
            master = ["setsid", "--wait", *_SSH, *options, "-MNf", "root@workspace"]
            try:
                run_program(master, folder=folder, seconds=seconds)
            except UnreachableError:
                raise UnreachableError(
                    f"The guest stopped, or its sledger-guest did not let the host in within {seconds:g} s."
                ) from None


def ask(folder: Path, script: str, seconds: float) -> str:
    return run_program([*_SESSION, script], folder=folder, seconds=seconds).decode(errors="replace")


def shell(folder: Path) -> int:
    """Its status. On a terminal, this process becomes the client."""
    os.chdir(folder)
    if os.isatty(0):
        os.execvp(_SESSION[0], _SESSION)
    # sshd hangs up only on a terminal. So a second session does it, once this process lets go of its input.
    file = f"/run/sledger/{secrets.token_hex(8)}"
    hang_up = f"cat; [ -s {file} ] || sleep 1; kill -HUP -$(cat {file}); rm {file}"
    with subprocess.Popen(
        [*_SESSION, hang_up], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ):
        return subprocess.call([*_SESSION, f'echo $$ >{file}; exec "$SHELL" -l'])
