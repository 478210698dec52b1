"""Joins this process's standard streams to a shell."""

import asyncio
import os
import re
import secrets
import shlex
import signal
import sys
import termios
import tty
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Event, Thread

import aiohttp

from sledger.errors import InputError, UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.renter.client import NodeClient
from sledger.system.http import client_context
from sledger.wire.node_api import Ending
from sledger.wire.terminal import CHUNK, STDOUT, TERMINAL_TYPE, Closed, Control, Terminal

_STDIN = 0
_MOST_GREETING_BYTES = 1024 * 1024

ENDINGS: dict[Ending, str] = {
    "disconnected": "The connection to the workspace was lost.",
    "revoked": "Access was revoked.",
    "replaced": "Access was opened anew, with another service key.",
    "passkey removed": "The passkey was removed.",
    "booking ended": "The booking has ended.",
    "node stopped": "The node stopped.",
}


def run_shell(node: NodeClient, grant: str, words: Sequence[str]) -> Closed:
    """One word is a line for the shell, and several are a program and its arguments.

    With none, the shell is interactive on a terminal, and otherwise reads a script.
    """
    command = None if not words else words[0] if len(words) == 1 else shlex.join(words)
    return asyncio.run(_connect(node, grant, command))


async def _connect(node: NodeClient, grant: str, command: str | None) -> Closed:
    async with aiohttp.ClientSession() as session:
        try:
            socket = await session.ws_connect(
                f"{node.url}/v1/shell",
                headers={"Authorization": f"Bearer {grant}"},
                ssl=client_context(node.ca_file),
                max_msg_size=2 * CHUNK,
            )
        except aiohttp.WSServerHandshakeError as error:
            if reason := error.headers and error.headers.get("Sledger-Error"):
                raise InputError(reason) from None
            raise UnreachableError(
                f"{node.url} answered HTTP {error.status}, and gave no WebSocket."
            ) from None
        except aiohttp.ClientError as error:
            raise UnreachableError(
                f"{node.url} did not answer ({type(error).__name__}). Try again."
            ) from None
        is_interactive = command is None and os.isatty(_STDIN) and os.isatty(STDOUT)
        with _raw(is_interactive):
            return await _talk(socket, command, is_interactive)


async def _talk(socket: aiohttp.ClientWebSocketResponse, command: str | None, is_interactive: bool) -> Closed:
    loop, may_read = asyncio.get_running_loop(), Event()
    await _control(socket, Control(_terminal() if is_interactive else None))
    if is_interactive:
        loop.add_signal_handler(
            signal.SIGWINCH, lambda: loop.create_task(_control(socket, Control(_terminal())))
        )
    Thread(target=_pass_input, args=(socket, loop, may_read), daemon=True).start()

    # A command goes as input, so that it is in no process list or log of the host. A shell reads ahead,
    # so the command's own input waits for the mark, which also ends whatever the login prints.
    mark, greeting = f"{secrets.token_hex()}\n", b""
    if command is None:
        may_read.set()
    else:
        line = f'echo {mark.strip()}; exec "${{SHELL:-sh}}" -c {shlex.quote(command)}\n'.encode(
            errors="surrogateescape"
        )
        for offset in range(0, len(line), CHUNK):
            await socket.send_bytes(line[offset : offset + CHUNK])

    async for message in socket:
        if message.type == aiohttp.WSMsgType.TEXT:
            return decode(Closed, message.data, "The node's last message")
        if message.type != aiohttp.WSMsgType.BINARY or not message.data:
            break
        is_output, data = message.data[0] == STDOUT, message.data[1:]
        if is_output and not may_read.is_set():
            greeting = (greeting + data)[-_MOST_GREETING_BYTES:]
            _, marked, data = greeting.partition(mark.encode())
            if marked:
                may_read.set()
        output = sys.stdout.buffer if is_output else sys.stderr.buffer
        output.write(data)
        output.flush()
    return Closed("disconnected")


def _pass_input(
    socket: aiohttp.ClientWebSocketResponse, loop: asyncio.AbstractEventLoop, may_read: Event
) -> None:
    """On a thread, since a file cannot be polled."""

    def wait_on(sending: Coroutine[None, None, None]) -> None:
        try:
            sent = asyncio.run_coroutine_threadsafe(sending, loop)
        except RuntimeError:
            sending.close()
            raise
        sent.result()

    may_read.wait()
    # However the shell ends, the other half of the conversation says so.
    with suppress(Exception, asyncio.CancelledError):
        while chunk := os.read(_STDIN, CHUNK):
            wait_on(socket.send_bytes(chunk))
        wait_on(_control(socket, Control(end_of_input=True)))


async def _control(socket: aiohttp.ClientWebSocketResponse, control: Control) -> None:
    with suppress(ConnectionError):
        await socket.send_str(encode(control).decode())


def _terminal() -> Terminal:
    kind, (columns, rows) = os.environ.get("TERM", ""), os.get_terminal_size(STDOUT)
    return Terminal(kind if re.fullmatch(TERMINAL_TYPE, kind) else "xterm", rows, columns)


@contextmanager
def _raw(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    before = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)
