"""The HTTP endpoint that meters send to, and join at."""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from aiohttp import web

from sledger.custodian import metrics
from sledger.custodian.invitations import UnwelcomeError
from sledger.errors import InputError, SledgerError
from sledger.protocol.codec import ShapeError, decode, encode
from sledger.system import log
from sledger.system.web import RateLimit, application, in_background, read_body
from sledger.wire.joining import JOIN_PATH, Join, Welcome
from sledger.wire.uplink import MAX_UPLOAD_BYTES, UPLOAD_PATH, Receipt, Upload

Take = Callable[[Sequence[Upload]], Sequence[Receipt]]

UPLOADS_PER_SECOND = 500
_MAX_WAITING_BYTES = 32 * 1024 * 1024
# One write to the disk serves a whole round.
_ROUND_UPLOADS, _ROUND_BYTES = 500, 8 * 1024 * 1024


class _Waiting(NamedTuple):
    upload: Upload
    size: int
    receipt: asyncio.Future[Receipt | None]


class _Endpoint:
    """Uploads are parsed here while a worker thread waits for the disk."""

    def __init__(self, take: Take, uploads_per_second: int) -> None:
        self._take = take
        self._rate = RateLimit(uploads_per_second)
        self._waiting = deque[_Waiting]()
        self._waiting_bytes = 0
        self._working: asyncio.Task[None] | None = None
        self.worker = ThreadPoolExecutor(max_workers=1)

    async def receive(self, request: web.Request) -> web.Response:
        if self._rate.is_exceeded_by(request) or self._waiting_bytes > _MAX_WAITING_BYTES:
            metrics.UPLOADS_REFUSED.labels("busy").inc()
            raise web.HTTPTooManyRequests(
                text="Too many uploads. Send it again.", headers={"Retry-After": "5"}
            )
        body = await read_body(request)
        try:
            upload = decode(Upload, body, "The upload")
        except InputError as error:
            metrics.UPLOADS_REFUSED.labels("malformed").inc()
            raise web.HTTPBadRequest(text=str(error)) from None
        answered = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(upload, len(body), answered))
        self._waiting_bytes += len(body)
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        if receipt := await asyncio.shield(answered):
            return web.Response(body=encode(receipt), content_type="application/json")
        metrics.UPLOADS_REFUSED.labels("unavailable").inc()
        raise web.HTTPServiceUnavailable(text="This custodian takes no samples now.")

    async def join(self, welcome: Callable[[Join], Welcome], request: web.Request) -> web.Response:
        if self._rate.is_exceeded_by(request):
            raise web.HTTPTooManyRequests(text="Too many requests. Send it again.")
        body = await read_body(request)
        try:
            # Off the intake's thread, so that no sample waits for it.
            answer = await asyncio.to_thread(welcome, decode(Join, body, "The request"))
        except (UnwelcomeError, ShapeError) as error:
            raise web.HTTPForbidden(text=str(error)) from None
        except SledgerError as error:
            log.error("failed", f"A meter could not join. {error}")
            raise web.HTTPServiceUnavailable(text="This custodian cannot answer. See its log.") from None
        return web.Response(body=encode(answer), content_type="application/json")

    async def _work(self) -> None:
        while self._waiting:
            taken = self._next_round()
            uploads = [each.upload for each in taken]
            receipts = await asyncio.get_running_loop().run_in_executor(self.worker, self._store, uploads)
            for each, receipt in zip(taken, receipts, strict=True):
                self._waiting_bytes -= each.size
                each.receipt.set_result(receipt)

    def _next_round(self) -> list[_Waiting]:
        """A machine's second upload waits for a later round."""
        taken: dict[str, _Waiting] = {}
        later, size = [], 0
        while self._waiting and len(taken) < _ROUND_UPLOADS and size < _ROUND_BYTES:
            each = self._waiting.popleft()
            if each.upload.machine_id in taken:
                later.append(each)
            else:
                taken[each.upload.machine_id] = each
                size += each.size
        self._waiting.extend(later)
        return list(taken.values())

    def _store(self, uploads: Sequence[Upload]) -> Sequence[Receipt | None]:
        try:
            return self._take(uploads)
        except SledgerError:
            pass
        except Exception as error:
            log.error("bug", "Uploads failed unexpectedly, and stay with their meters.", error)
        return [None] * len(uploads)


@contextmanager
def serving(
    host: str,
    port: int,
    take: Take,
    *,
    uploads_per_second: int = UPLOADS_PER_SECOND,
    tls: ssl.SSLContext | None = None,
    welcome: Callable[[Join], Welcome] | None = None,
) -> Iterator[int]:
    """Serve in the background, and yield the port. If `take` raises, the meters are told 503."""
    endpoint, app = _Endpoint(take, uploads_per_second), application(max_body=MAX_UPLOAD_BYTES)
    app.router.add_post(UPLOAD_PATH, endpoint.receive)
    # The answer holds the holder key.
    if welcome and tls:
        app.router.add_post(JOIN_PATH, partial(endpoint.join, welcome))
    with endpoint.worker, in_background(app, host, port, "`listen`", tls) as bound:
        yield bound
