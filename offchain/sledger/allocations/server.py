"""Serves each tenant its own exports. A bearer token reaches one tenant, and only its hash is stored."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from typing import NamedTuple

from aiohttp import web
from sqlalchemy import Connection, select

from sledger.allocations.api import Allocations
from sledger.allocations.encoding import MEDIA_TYPES
from sledger.allocations.facts import format_time, now
from sledger.allocations.queries import Query, checked_text
from sledger.allocations.schema import tokens
from sledger.errors import InputError, SledgerError
from sledger.system import log
from sledger.system.web import application, in_background

_MOST_AT_ONCE, _MOST_OF_A_TENANT = 8, 2
_STALL_SECONDS = 60
_PARAMETERS = {
    "export": ("format", "period", "tenant", "from", "until", "group_by", "priced", "net"),
    "adjustments": ("format", "period", "tenant"),
}
_ID_LENGTH = 12


class Token(NamedTuple):
    id: str
    tenant: str
    made_at: str


def issue_token(allocations: Allocations, tenant: str) -> str:
    token = f"sledger_{secrets.token_urlsafe(32)}"
    with allocations.database.writing() as db:
        db.execute(tokens.insert().values((_digest(token), checked_text(tenant, "tenant"), now())))
    return token


def tenant_of(db: Connection, token: str) -> str | None:
    tenant: str | None = db.scalar(select(tokens.c.tenant).filter_by(digest=_digest(token)))
    return tenant


def read_tokens(allocations: Allocations) -> list[Token]:
    with allocations.database.snapshot() as db:
        found = db.execute(select(tokens).order_by(tokens.c.made_at, tokens.c.digest))
        return [Token(row.digest[:_ID_LENGTH], row.tenant, format_time(row.made_at)) for row in found]


def revoke_token(allocations: Allocations, token_id: str) -> None:
    named = tokens.delete().where(tokens.c.digest.startswith(token_id, autoescape=True))
    with allocations.database.writing() as db:
        if len(token_id) != _ID_LENGTH or not db.execute(named).rowcount:
            raise InputError("No token has that id. `sledger allocations token list` shows the ids.")


def _digest(token: str) -> str:
    return sha256(token.encode(errors="replace")).hexdigest()


def _is_on(name: str, text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise InputError(f"{name}: write true or false.")
    return text.lower() == "true"


class _Exports:
    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        self._running: Counter[str] = Counter()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        tenant = (
            await asyncio.to_thread(self._tenant_of, token.strip()) if scheme.lower() == "bearer" else None
        )
        if tenant is None:
            return _failure(
                401, "Send a token, as `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"}
            )
        if any(named != tenant for named in request.query.getall("tenant", ())):
            return _failure(403, "This token gives access only to its own tenant's rows.")
        known = _PARAMETERS[request.match_info["what"]]
        if any(name not in known or len(request.query.getall(name)) > 1 for name in request.query):
            return _failure(400, f"The only parameters are {', '.join(known)}. Give each at most once.")
        if self._running.total() >= _MOST_AT_ONCE or self._running[tenant] >= _MOST_OF_A_TENANT:
            return _failure(
                429, "Too many exports are running. Try again when one has ended.", {"Retry-After": "10"}
            )
        self._running[tenant] += 1
        try:
            return await self._stream(request, tenant)
        finally:
            self._running[tenant] -= 1

    async def _stream(self, request: web.Request, tenant: str) -> web.StreamResponse:
        asked, what = request.query.get, request.match_info["what"]
        form, group_by = asked("format", "csv").lower(), asked("group_by")
        query = Query(period=asked("period"), since=asked("from"), until=asked("until"), tenant=tenant)
        view = {name: _is_on(name, asked(name, "false")) for name in ("priced", "net")}
        if what == "export":
            columns = None if group_by is None else group_by.split(",")
            chunks = self._allocations.export(form, query, columns, **view)
        else:
            chunks = self._allocations.export_adjustments(form, query.period, tenant)
        # One thread for the whole export, since it holds a connection.
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        try:
            unfinished = await loop.run_in_executor(thread, self._allocations.unfinished_from, query)
            caveats = await loop.run_in_executor(
                thread, lambda: self._allocations.caveats(query, net=view["net"])
            )
            chunk = await loop.run_in_executor(thread, next, chunks, b"")
            headers = {
                "Content-Type": MEDIA_TYPES[form],
                "Content-Disposition": f'attachment; filename="{what}.{form}"',
                "Sledger-Unfinished-From": unfinished,
                "Sledger-Adjustments-Left-Out": what == "export" and caveats.adjustments,
            }
            response = web.StreamResponse(headers={name: str(text) for name, text in headers.items() if text})
            await response.prepare(request)
            try:
                while chunk:
                    await asyncio.wait_for(response.write(chunk), _STALL_SECONDS)
                    chunk = await loop.run_in_executor(thread, next, chunks, b"")
            except (SledgerError, ConnectionError, TimeoutError) as error:
                log.warning("cut_short", f"An export was cut short: {error}")
                # Without its last chunk, no client takes it for whole.
                if request.transport:
                    request.transport.abort()
            return response
        finally:
            thread.submit(chunks.close)
            thread.shutdown(wait=False)

    def _tenant_of(self, token: str) -> str | None:
        with self._allocations.database.snapshot() as db:
            return tenant_of(db, token)


@contextmanager
def serving(allocations: Allocations, host: str, port: int) -> Iterator[int]:
    app = application(explain=_explain)
    app.router.add_get("/v1/{what:export|adjustments}", _Exports(allocations).handle, allow_head=False)
    with in_background(app, host, port, "--listen") as bound:
        yield bound


def _explain(_: web.Request, error: SledgerError | web.HTTPError) -> web.Response:
    if isinstance(error, web.HTTPClientError):
        return _failure(404, "There is only GET /v1/export and GET /v1/adjustments.")
    if isinstance(error, InputError):
        return _failure(400, str(error))
    log.error("unavailable", str(error))
    return _failure(503, "The allocation database cannot be read now. Try again later.")


def _failure(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)
