"""Joins a renter's WebSocket to the launcher's shell. Nothing that passes is read or kept."""

import asyncio
import os
import signal
import termios
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from aiohttp import WSMsgType, web

from sledger.errors import InputError
from sledger.protocol.codec import decode, encode
from sledger.provider.callers import ApiError
from sledger.provider.gate import Gate, Shell
from sledger.wire.launcher import NO_GUEST
from sledger.wire.node_api import Ending
from sledger.wire.terminal import CHUNK, STDERR, STDOUT, Closed, Control, Terminal

_STDIN = 0


class ShellProcess:
    def __init__(self, child: asyncio.subprocess.Process, ends: dict[int, int]) -> None:
        self._child, self._ends = child, ends
        self.streams = [stream for stream in ends if stream != _STDIN]
        self.has_terminal = STDERR not in ends

    async def read(self, stream: int) -> bytes:
        loop = asyncio.get_running_loop()
        while True:
            await _until(self._ends[stream], loop.add_reader, loop.remove_reader)
            try:
                return os.read(self._ends[stream], CHUNK)
            except BlockingIOError:
                continue
            except OSError:
                # A terminal ends with an error.
                return b""

    async def write(self, data: bytes) -> None:
        """What the shell no longer reads is dropped."""
        loop = asyncio.get_running_loop()
        while data and _STDIN in self._ends:
            await _until(self._ends[_STDIN], loop.add_writer, loop.remove_writer)
            try:
                data = data[os.write(self._ends[_STDIN], data) :]
            except BlockingIOError:
                continue
            except OSError:
                return

    def end_input(self) -> None:
        if _STDIN in self._ends:
            os.close(self._ends.pop(_STDIN))

    def resize(self, terminal: Terminal) -> None:
        if self.has_terminal:
            termios.tcsetwinsize(self._ends[STDOUT], (terminal.rows, terminal.columns))

    async def status(self) -> int:
        code = await self._child.wait()
        return code if code >= 0 else 128 - code


@asynccontextmanager
async def running(
    command: Sequence[str], folder: Path, terminal: Terminal | None
) -> AsyncIterator[ShellProcess]:
    ours: dict[int, int] = {}
    theirs: dict[int, int] = {}
    with ExitStack() as stack:
        stack.callback(_close_all, ours)
        stack.callback(_close_all, theirs)
        if terminal:
            ours[STDOUT], theirs[STDOUT] = os.openpty()
            ours[_STDIN] = os.dup(ours[STDOUT])
            termios.tcsetwinsize(ours[STDOUT], (terminal.rows, terminal.columns))
        else:
            theirs[_STDIN], ours[_STDIN] = os.pipe()
            for stream in (STDOUT, STDERR):
                ours[stream], theirs[stream] = os.pipe()
        for descriptor in ours.values():
            os.set_blocking(descriptor, False)
        stdin, stdout, stderr = (theirs.get(stream, theirs[STDOUT]) for stream in (_STDIN, STDOUT, STDERR))
        child = await asyncio.create_subprocess_exec(
            *("setsid", *(["--ctty"] if terminal else []), *command),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            cwd=folder,
            env=os.environ | {"TERM": terminal.type if terminal else "dumb"},
        )
        _close_all(theirs)
        stack.callback(_hang_up, child)
        yield ShellProcess(child, ours)


def _hang_up(child: asyncio.subprocess.Process) -> None:
    """Not SIGKILL, which sudo could not pass on."""
    with suppress(ProcessLookupError, PermissionError):
        if child.returncode is None:
            os.killpg(child.pid, signal.SIGTERM)


def _close_all(descriptors: dict[int, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


async def _until(descriptor: int, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)


_FIRST_MESSAGE_SECONDS, _PROMPT_SECONDS, _QUIET_SECONDS, _FAREWELL_SECONDS = 20, 10, 20, 0.5


async def serve_shell(gate: Gate, request: web.Request) -> web.WebSocketResponse:
    socket, loop = web.WebSocketResponse(max_msg_size=2 * CHUNK, compress=False), asyncio.get_running_loop()
    if not socket.can_prepare(request):
        raise ApiError("A shell needs a WebSocket. Check that any proxy passes the Upgrade header on.")
    cut_off: asyncio.Queue[Ending] = asyncio.Queue()

    def close(ending: Ending) -> None:
        loop.call_soon_threadsafe(cut_off.put_nowait, ending)

    grant = request.headers.get("Authorization", "").removeprefix("Bearer ")
    shell, closed = await asyncio.to_thread(gate.admit, grant, close), Closed("disconnected")
    try:
        await socket.prepare(request)
        talking, waiting = asyncio.create_task(_talk(shell, socket)), asyncio.create_task(cut_off.get())
        try:
            await asyncio.wait([talking, waiting], return_when=asyncio.FIRST_COMPLETED)
            closed = Closed(waiting.result()) if waiting.done() else talking.result()
        finally:
            await _cancel(talking, waiting)
    finally:
        await asyncio.to_thread(gate.leave, shell, closed.ending)
    # One who has stopped reading must not hold a revoked connection open.
    with suppress(TimeoutError, ConnectionError):
        async with asyncio.timeout(None if closed.ending == "exited" else _FAREWELL_SECONDS):
            await socket.send_str(encode(closed).decode())
            await socket.close()
    if request.transport:
        request.transport.abort()
    return socket


async def _talk(shell: Shell, socket: web.WebSocketResponse) -> Closed:
    with suppress(InputError, TimeoutError, ConnectionError, TypeError):
        first = decode(Control, await socket.receive_str(timeout=_FIRST_MESSAGE_SECONDS), "A message")
        async with running(
            shell.machine.command("shell", shell.name), shell.machine.folder, first.terminal
        ) as process:
            spoke = asyncio.Event()
            output = asyncio.create_task(_pass_output(process, socket, spoke))
            others = [
                asyncio.create_task(each)
                for each in (_pass_input(socket, process, spoke), _keep_alive(socket))
            ]
            try:
                await asyncio.wait([output, *others], return_when=asyncio.FIRST_COMPLETED)
                if output.done() and output.result() != NO_GUEST:
                    return Closed("exited", output.result())
            finally:
                await _cancel(output, *others)
    return Closed("disconnected")


async def _pass_output(process: ShellProcess, socket: web.WebSocketResponse, spoke: asyncio.Event) -> int:
    async def pass_on(stream: int) -> None:
        while chunk := await process.read(stream):
            spoke.set()
            await socket.send_bytes(bytes([stream]) + chunk)

    streams = [asyncio.create_task(pass_on(stream)) for stream in process.streams]
    try:
        await asyncio.gather(*streams)
    finally:
        await _cancel(*streams)
    return await process.status()


async def _pass_input(socket: web.WebSocketResponse, process: ShellProcess, spoke: asyncio.Event) -> None:
    # Until the guest prompts, the terminal is the launcher's own, and a key could signal it.
    with suppress(TimeoutError):
        await asyncio.wait_for(spoke.wait(), _PROMPT_SECONDS if process.has_terminal else 0)
    async for message in socket:
        if message.type == WSMsgType.BINARY:
            await process.write(message.data)
        elif message.type == WSMsgType.TEXT:
            control = decode(Control, message.data, "A message")
            if control.terminal:
                process.resize(control.terminal)
            if control.end_of_input:
                process.end_input()


async def _keep_alive(socket: web.WebSocketResponse) -> None:
    """It asks for no answer, which could be stuck behind input that the guest is not reading."""
    while True:
        await asyncio.sleep(_QUIET_SECONDS)
        await socket.pong()


async def _cancel(*tasks: asyncio.Task[object]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
