"""The HTTP endpoint that meters send to."""

import asyncio
import logging
import ssl
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread
from typing import NamedTuple

from aiohttp import web

from sledger.custodian import metrics
from sledger.errors import InputError, SledgerError
from sledger.protocol.codec import decode, encode
from sledger.protocol.uplink import MAX_UPLOAD_BYTES, UPLOAD_PATH, Receipt, Upload

log = logging.getLogger(__name__)

Take = Callable[[Sequence[Upload]], Sequence[Receipt]]

UPLOADS_PER_SECOND = 500
_MAX_WAITING_BYTES = 64 * 1024 * 1024
_READ_SECONDS = 20
# One write to the disk serves a whole round.
_ROUND_UPLOADS, _ROUND_BYTES = 500, 2 * 1024 * 1024


class _Answer(NamedTuple):
    status: int
    body: bytes


class _Endpoint:
    def __init__(self, take: Take, uploads_per_second: int) -> None:
        self._take = take
        self._uploads_per_second = uploads_per_second
        self._second, self._uploads_by_address = 0, Counter[str | None]()
        self._waiting = deque[tuple[bytes, asyncio.Future[_Answer]]]()
        self._waiting_bytes = 0
        self._working: asyncio.Task[None] | None = None
        self.worker = ThreadPoolExecutor(max_workers=1)

    async def receive(self, request: web.Request) -> web.Response:
        if self._is_too_much(request.remote):
            metrics.UPLOADS_REFUSED.labels("busy").inc()
            raise web.HTTPTooManyRequests(
                text="Too many uploads. Send it again.", headers={"Retry-After": "5"}
            )
        try:
            async with asyncio.timeout(_READ_SECONDS):
                body = await request.read()
        except (TimeoutError, ConnectionError):
            raise web.HTTPRequestTimeout from None
        answered = asyncio.get_running_loop().create_future()
        self._waiting.append((body, answered))
        self._waiting_bytes += len(body)
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        status, answer = await asyncio.shield(answered)
        return web.Response(
            status=status, body=answer, content_type="application/json" if status == 200 else "text/plain"
        )

    def _is_too_much(self, address: str | None) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._uploads_by_address = second, Counter()
        self._uploads_by_address[address] += 1
        return (
            self._uploads_by_address[address] > self._uploads_per_second
            or self._waiting_bytes > _MAX_WAITING_BYTES
        )

    async def _work(self) -> None:
        while self._waiting:
            bodies: list[bytes] = []
            futures, size = [], 0
            while self._waiting and len(bodies) < _ROUND_UPLOADS and size < _ROUND_BYTES:
                body, future = self._waiting.popleft()
                bodies.append(body)
                futures.append(future)
                size += len(body)
            answers = await asyncio.get_running_loop().run_in_executor(self.worker, self._answer, bodies)
            self._waiting_bytes -= size
            for index, future in enumerate(futures):
                future.set_result(answers.get(index, _Answer(503, b"This custodian takes no samples now.")))

    def _answer(self, bodies: Sequence[bytes]) -> dict[int, _Answer]:
        answers: dict[int, _Answer] = {}
        # A machine's second upload in a round waits for its first.
        turns: list[dict[int, Upload]] = []
        seen = Counter[str]()
        for index, body in enumerate(bodies):
            try:
                upload = decode(Upload, body, "The upload")
            except InputError as error:
                metrics.UPLOADS_REFUSED.labels("malformed").inc()
                answers[index] = _Answer(400, str(error).encode())
                continue
            if seen[upload.machine_id] == len(turns):
                turns.append({})
            turns[seen[upload.machine_id]][index] = upload
            seen[upload.machine_id] += 1
        try:
            for turn in turns:
                receipts = self._take(list(turn.values()))
                answers |= {
                    index: _Answer(200, encode(receipt))
                    for index, receipt in zip(turn, receipts, strict=True)
                }
        except SledgerError:
            metrics.UPLOADS_REFUSED.labels("unavailable").inc(len(bodies) - len(answers))
        except Exception:
            log.exception("Uploads failed unexpectedly, and stay with their meters.", extra={"event": "bug"})
        return answers


@contextmanager
def serving(
    host: str,
    port: int,
    take: Take,
    *,
    uploads_per_second: int = UPLOADS_PER_SECOND,
    tls: ssl.SSLContext | None = None,
) -> Iterator[int]:
    """Serve in the background, and yield the port. If `take` raises, the meters are told 503."""
    loop, endpoint = asyncio.new_event_loop(), _Endpoint(take, uploads_per_second)
    app = web.Application(client_max_size=MAX_UPLOAD_BYTES)
    app.router.add_post(UPLOAD_PATH, endpoint.receive)
    # A stranger's malformed requests must not fill the log.
    quiet = logging.Logger("intake", logging.CRITICAL)
    runner = web.AppRunner(
        app, access_log=None, logger=quiet, shutdown_timeout=5, keepalive_timeout=15, auto_decompress=False
    )
    thread = Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(_listen(runner, host, port, tls), loop).result()
        yield runner.addresses[0][1]
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        endpoint.worker.shutdown()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _listen(runner: web.AppRunner, host: str, port: int, tls: ssl.SSLContext | None) -> None:
    await runner.setup()
    try:
        # Every meter calls at the top of the minute.
        await web.TCPSite(runner, host, port, ssl_context=tls, backlog=4096).start()
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change `listen`.") from None
