"""The one set-up of web servers: safe headers, limits, failures in words, and a thread to run on."""

import asyncio
import logging
import ssl
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread
from typing import TypeVar

from aiohttp import web

from sledger.errors import InputError, SledgerError
from sledger.system import log
from sledger.system.config import RelativePath, Section

T = TypeVar("T")
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Explain = Callable[[web.Request, SledgerError | web.HTTPError], web.StreamResponse]

_READ_SECONDS = 20
_MOST_WAITING = 64


def _in_plain_text(_: web.Request, error: SledgerError | web.HTTPError) -> web.StreamResponse:
    raise error if isinstance(error, web.HTTPError) else web.HTTPServiceUnavailable


def application(
    *,
    explain: Explain = _in_plain_text,
    max_body: int = 64 * 1024,
    may_load: str = "form-action 'none'",
    private: bool = True,
) -> web.Application:
    """`explain` words each failure for the caller. `may_load` lists what its pages use, as a policy."""
    headers = {
        "Content-Security-Policy": f"default-src 'none'; {may_load}; base-uri 'none'; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        **({"Cache-Control": "no-store"} if private else {}),
    }

    @web.middleware
    async def explaining(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (SledgerError, web.HTTPError) as error:
            return explain(request, error)
        except Exception as error:
            log.error("bug", "A request failed unexpectedly.", error)
            return explain(request, web.HTTPInternalServerError(text="The server failed. Tell its operator."))

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        for name, value in headers.items():
            response.headers.setdefault(name, value)

    app = web.Application(client_max_size=max_body, middlewares=[explaining])
    app.on_response_prepare.append(add_headers)
    return app


class Workers:
    """Threads for an application's blocking work. When too much of it waits, a request gets `busy`."""

    def __init__(self, app: web.Application, threads: int, busy: Callable[[], Exception]) -> None:
        self._pool, self._busy, self._waiting = ThreadPoolExecutor(threads), busy, 0
        app.on_shutdown.append(self._stop)

    async def run(self, work: Callable[[], T]) -> T:
        if self._waiting >= _MOST_WAITING:
            raise self._busy()
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)
        finally:
            self._waiting -= 1

    async def _stop(self, _: web.Application) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


class RateLimit:
    """For each network address. Behind a proxy, that is the one that the proxy added last."""

    def __init__(self, per_second: int, *, behind_proxy: bool = False) -> None:
        self._behind_proxy = behind_proxy
        self._per_second, self._second, self._counts = per_second, 0, Counter[str | None]()

    def is_exceeded_by(self, request: web.Request) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._counts = second, Counter()
        forwarded = ",".join(request.headers.getall("X-Forwarded-For", ())) if self._behind_proxy else ""
        address = forwarded.rpartition(",")[2].strip() or request.remote
        self._counts[address] += 1
        return self._counts[address] > self._per_second


async def read_body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(_READ_SECONDS):
            return await request.read()
    except (TimeoutError, ConnectionError):
        raise web.HTTPRequestTimeout from None


@contextmanager
def in_background(
    app: web.Application, host: str, port: int, setting: str, tls: ssl.SSLContext | None = None
) -> Iterator[int]:
    """Yields the port. `setting` names where the address came from."""

    async def listen() -> None:
        await runner.setup()
        try:
            # Every meter calls at the top of the minute.
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=16_384).start()
        except OSError as error:
            raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change {setting}.") from None

    # A stranger's malformed requests must not fill the log.
    loop, quiet = asyncio.new_event_loop(), logging.Logger("web", logging.CRITICAL)
    runner = web.AppRunner(
        app, access_log=None, logger=quiet, shutdown_timeout=5, keepalive_timeout=15, auto_decompress=False
    )
    thread = Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(listen(), loop).result()
        yield runner.addresses[0][1]
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Tls(Section):
    #: The server's certificate, as PEM.
    certificate: RelativePath
    #: The certificate's private key, as unencrypted PEM.
    key_file: RelativePath


def server_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, an encrypted key would prompt for one.
        context.load_cert_chain(tls.certificate, tls.key_file, password="")
    except OSError as error:
        raise InputError(
            f"{tls.certificate} and {tls.key_file}: they cannot be loaded ({error.strerror}). "
            "Give [tls] a certificate and its unencrypted key, both as PEM."
        ) from None
    return context
