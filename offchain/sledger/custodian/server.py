"""The HTTP endpoint that meters send to."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread

from aiohttp import web

from sledger.errors import InputError, UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.protocol.uplink import MAX_UPLOAD_BYTES, UPLOAD_PATH, Receipt, Upload

log = logging.getLogger(__name__)


@contextmanager
def serving(host: str, port: int, take: Callable[[Upload], Receipt]) -> Iterator[int]:
    """Serve in the background, and yield the port. `take` runs for one upload at a time."""
    loop, worker = asyncio.new_event_loop(), ThreadPoolExecutor(max_workers=1)

    async def receive(request: web.Request) -> web.Response:
        try:
            upload = decode(Upload, await request.read(), "The upload")
            receipt = await loop.run_in_executor(worker, take, upload)
        except InputError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except UnreachableError as error:
            log.error("Samples cannot be stored. %s", error)
            raise web.HTTPServiceUnavailable(text="The custodian cannot store samples now.") from None
        return web.Response(body=encode(receipt), content_type="application/json")

    app = web.Application(client_max_size=MAX_UPLOAD_BYTES)
    app.router.add_post(UPLOAD_PATH, receive)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
    thread = Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(_listen(runner, host, port), loop).result()
        yield runner.addresses[0][1]
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        worker.shutdown()
        loop.close()


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change `listen`.") from None
