"""Runs another program to its end."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from sledger.errors import UnreachableError


def run_program(
    command: Sequence[str], *, seconds: float, given: bytes = b"", folder: Path | None = None
) -> bytes:
    """What it printed. If it fails, the error has the end of its complaint."""
    try:
        ended = subprocess.run(command, input=given, capture_output=True, timeout=seconds, cwd=folder)
    except subprocess.TimeoutExpired:
        raise UnreachableError(f"{command[0]} did not finish in {seconds:g} s.") from None
    except OSError as error:
        raise UnreachableError(f"{command[0]} cannot be run: {error.strerror}. Install it.") from None
    if ended.returncode:
        complaint = " ".join(ended.stderr[-1000:].decode(errors="replace").split()).removeprefix("Error: ")
        raise UnreachableError(f"{command[0]} exited with {ended.returncode}: {complaint}")
    return ended.stdout
