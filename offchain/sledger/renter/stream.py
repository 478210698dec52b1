"""One shell at a node, which outlasts a short loss of the network. Any thread may call its methods."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from http import HTTPStatus
from threading import Lock, Thread
from typing import Any, TypeVar

import aiohttp

from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.renter.client import BusyError, NodeClient, patiently
from sledger.system import resumable
from sledger.system.http import client_context
from sledger.system.resumable import Message, Resumable, cancel
from sledger.wire.terminal import BEGIN_HEADER, CHUNK, RESUME_HEADER, Closed, Control

T = TypeVar("T")

_CONNECT_SECONDS, _FAREWELL_SECONDS = 20, 1


class Stream:
    """`say` is told when the connection goes and when it is back."""

    def __init__(self, node: NodeClient, token: str, say: Callable[[str], None]) -> None:
        self._node, self._token, self._say, self._name = node, token, say, secrets.token_urlsafe()
        self._loop, self._messages = asyncio.new_event_loop(), Resumable()
        self._is_open, self._lock = True, Lock()

    def send(self, data: bytes) -> None:
        """Raises BrokenPipeError once the shell is closed."""
        self._wait_on(self._send(*(data[at : at + CHUNK] for at in range(0, len(data), CHUNK))))

    def control(self, control: Control) -> None:
        self._wait_on(self._send(encode(control).decode()))

    def receive(self) -> bytes | Closed:
        message = self._wait_on(self._messages.receive())
        return (
            decode(Closed, message, "The node's last message") if isinstance(message, str) else bytes(message)
        )

    def abandon(self) -> None:
        """`receive` then gives an ending."""
        self._wait_on(self._end())

    @contextmanager
    def opened(self, first: Control) -> Iterator["Stream"]:
        """Leaving it hangs up on the shell."""
        (thread := Thread(target=self._loop.run_forever, daemon=True)).start()
        try:
            patiently(lambda: self._wait_on(self._begin()), _CONNECT_SECONDS, BusyError)
            self.control(first)
            yield self
        finally:
            with self._lock:
                self._is_open = False
            asyncio.run_coroutine_threadsafe(_cancel_the_rest(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._loop.close()

    def _wait_on(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if not self._is_open:
                work.close()
                raise BrokenPipeError
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise BrokenPipeError from None

    async def _send(self, *messages: Message) -> None:
        for message in messages:
            await self._messages.send(message)

    async def _end(self) -> None:
        self._messages.add_last(encode(Closed("disconnected")).decode())

    async def _begin(self) -> None:
        tracing = aiohttp.TraceConfig()
        tracing.on_request_redirect.append(_refuse_redirect)
        session = aiohttp.ClientSession(trace_configs=[tracing])
        try:
            self._attending = asyncio.create_task(
                self._attend(session, await self._connect(session, BEGIN_HEADER))
            )
        except BaseException:
            await session.close()
            raise

    async def _attend(self, session: aiohttp.ClientSession, socket: aiohttp.ClientWebSocketResponse) -> None:
        try:
            while await self._messages.carry(socket):
                self._say("The connection is down. Reconnecting, while the shell keeps running.")
                socket = await self._reconnect(session)
                self._say("The connection is back.")
        except SledgerError as error:
            self._say(str(error))
        finally:
            await self._end()
            # Without a proper close, the node would wait for this client to come back.
            with suppress(TimeoutError):
                await asyncio.wait_for(socket.close(), _FAREWELL_SECONDS)
            await session.close()

    async def _reconnect(self, session: aiohttp.ClientSession) -> aiohttp.ClientWebSocketResponse:
        deadline = time.monotonic() + resumable.RESUME_SECONDS
        while True:
            await asyncio.sleep(0.5)
            try:
                return await self._connect(session, RESUME_HEADER)
            except UnreachableError:
                if time.monotonic() > deadline:
                    raise

    async def _connect(self, session: aiohttp.ClientSession, header: str) -> aiohttp.ClientWebSocketResponse:
        url = self._node.url
        try:
            await asyncio.to_thread(self._node.require_allowed)
            async with asyncio.timeout(_CONNECT_SECONDS):
                return await session.ws_connect(
                    f"{url}/v1/shell",
                    headers={"Authorization": f"Bearer {self._token}", header: self._name},
                    ssl=client_context(self._node.ca_file),
                    max_msg_size=2 * CHUNK,
                )
        except aiohttp.WSServerHandshakeError as error:
            reason = error.headers and error.headers.get("Sledger-Error")
            if reason and error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise (BusyError if error.status == HTTPStatus.TOO_MANY_REQUESTS else InputError)(
                    reason
                ) from None
            raise UnreachableError(
                reason or f"{url} answered HTTP {error.status}, and gave no WebSocket."
            ) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnreachableError(f"{url} did not answer ({type(error).__name__}). Try again.") from None


async def _refuse_redirect(*_: object) -> None:
    """It could lead to an address that the renter has not allowed."""
    raise aiohttp.ClientError


async def _cancel_the_rest() -> None:
    await cancel(*(asyncio.all_tasks() - {asyncio.current_task()}))
