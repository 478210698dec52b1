"""Joins a renter's WebSocket to the launcher's shell. Nothing that passes is read or kept."""

import asyncio
from contextlib import suppress

from aiohttp import WSMsgType, web

from sledger.errors import InputError
from sledger.protocol.codec import decode, encode
from sledger.protocol.launching import NO_GUEST
from sledger.protocol.node_api import Ending
from sledger.protocol.terminal import CHUNK, Closed, Control
from sledger.provider.errors import ApiError
from sledger.provider.gate import Gate, Shell
from sledger.provider.process import ShellProcess, running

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
