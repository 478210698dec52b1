"""Runs an aiohttp application on a thread of its own."""

import asyncio
import logging
import ssl
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from aiohttp import web

from sledger.errors import InputError
from sledger.system.config import RelativePath, Section

_READ_SECONDS = 20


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
    certificate: RelativePath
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
