"""Runs a command or a shell in a workspace."""

import os
import re
import secrets
import shlex
import signal
import termios
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from select import select
from threading import Event, Thread
from typing import NamedTuple

from sledger.errors import UnreachableError
from sledger.renter.client import NodeClient
from sledger.renter.stream import Stream
from sledger.wire.node_api import Ending
from sledger.wire.terminal import CHUNK, STDERR, STDOUT, TERMINAL_TYPE, Closed, Control, Terminal

# Is given a way to write the command's input.
Feed = Callable[[Callable[[bytes], None]], None]
# Is given the command's standard output, and may leave some unread.
Drain = Callable[[Iterator[bytes]], None]

_STDIN = 0
_MOST_GREETING_BYTES = 1024 * 1024

ENDINGS: dict[Ending, str] = {
    "disconnected": "The connection to the workspace was lost.",
    "revoked": "Access was revoked.",
    "replaced": "Access was opened again, with a new service key.",
    "passkey removed": "The passkey was removed.",
    "booking ended": "The booking has ended.",
    "node stopped": "The node stopped.",
    "token revoked": "The token or the session was revoked.",
    "token expired": "The token has expired.",
}


class Workspace(NamedTuple):
    """A booking's workspace, with the token that opens it. `say` tells its user of a delay or a warning."""

    node: NodeClient
    booking_id: int
    token: str
    say: Callable[[str], None]


def run_shell(workspace: Workspace, words: Sequence[str]) -> Closed:
    """On this process's own streams. One word is a line for the shell, and several are a program's words.

    With none, the shell is interactive on a terminal, and otherwise reads a script.
    """
    command = None if not words else words[0] if len(words) == 1 else shlex.join(words)
    is_interactive = command is None and os.isatty(_STDIN) and os.isatty(STDOUT)
    return run(workspace, command, _from_standard_input, _to_standard_output, is_interactive=is_interactive)


def status_of(closed: Closed) -> int:
    if closed.status is None:
        raise UnreachableError(ENDINGS[closed.ending])
    return closed.status


def run(
    workspace: Workspace, command: str | None, feed: Feed, drain: Drain, *, is_interactive: bool = False
) -> Closed:
    """What `feed` raises on its thread ends the shell, and is raised here."""
    stream, may_feed, failures = Stream(workspace.node, workspace.token, workspace.say), Event(), []

    def feeding() -> None:
        may_feed.wait()
        with suppress(BrokenPipeError):
            try:
                feed(stream.send)
                stream.control(Control(end_of_input=True))
            except BrokenPipeError:
                raise
            except Exception as error:
                failures.append(error)
                stream.abandon()

    with stream.opened(Control(_terminal() if is_interactive else None)), _raw(stream, is_interactive):
        # A command goes as input, so that it is in no process list or log of the host. A shell reads ahead,
        # so the command's own input waits for the mark, which also ends whatever the login prints.
        mark = f"{secrets.token_hex()}\n"
        if command is None:
            may_feed.set()
        else:
            line = f'echo {mark.strip()}; exec "${{SHELL:-sh}}" -c {shlex.quote(command)}\n'
            stream.send(line.encode(errors="surrogateescape"))
        Thread(target=feeding, daemon=True).start()
        endings: list[Closed] = []
        drain(output := _output(stream, mark.encode(), may_feed, endings))
        for _ in output:
            pass
    if failures:
        raise failures[0]
    return endings[0]


def _output(stream: Stream, mark: bytes, is_marked: Event, endings: list[Closed]) -> Iterator[bytes]:
    greeting = b""
    while isinstance(message := stream.receive(), bytes):
        data = message[1:]
        if message[:1] != bytes([STDOUT]):
            _write(STDERR, data)
            continue
        if not is_marked.is_set():
            greeting = (greeting + data)[-_MOST_GREETING_BYTES:]
            _, marked, data = greeting.partition(mark)
            if marked:
                is_marked.set()
        if data:
            yield data
    endings.append(message)


def _from_standard_input(write: Callable[[bytes], None]) -> None:
    """Each stream is waited for, since the program that made it may have set it not to block."""
    # A terminal that has closed gives an error.
    with suppress(OSError):
        while select([_STDIN], [], []) and (chunk := os.read(_STDIN, 8 * CHUNK)):
            write(chunk)


def _to_standard_output(chunks: Iterator[bytes]) -> None:
    for chunk in chunks:
        _write(STDOUT, chunk)


def _write(stream: int, data: bytes) -> None:
    while data and select([], [stream], []):
        data = data[os.write(stream, data) :]


def _terminal() -> Terminal:
    kind, (columns, rows) = os.environ.get("TERM", ""), os.get_terminal_size(STDOUT)
    return Terminal(kind if re.fullmatch(TERMINAL_TYPE, kind) else "xterm", rows, columns)


@contextmanager
def _raw(stream: Stream, wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return

    def resize() -> None:
        with suppress(OSError):
            stream.control(Control(_terminal()))

    # From another thread, since the handler may interrupt one that holds the stream's lock.
    usual = signal.signal(signal.SIGWINCH, lambda *_: Thread(target=resize, daemon=True).start())
    before = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN)
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, usual)
        with suppress(termios.error):
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)
