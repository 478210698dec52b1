"""The node's HTTP server. A route's class is checked here, before its handler is called."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files
from typing import Any, get_type_hints

from aiohttp import web

from sledger.errors import InputError, SledgerError
from sledger.protocol.codec import decode, encode
from sledger.protocol.node_api import Failure
from sledger.provider.api import ROUTES, Api, Route
from sledger.provider.errors import ApiError, DeniedError, TooManyError, UnknownCallerError
from sledger.provider.openapi import DESCRIPTION_PATH, PAGE, SHELL_PATH, description
from sledger.provider.shells import serve_shell
from sledger.system.web import RateLimit, read_body

log = logging.getLogger(__name__)

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_MAX_BODY_BYTES, _MOST_WAITING = 64 * 1024, 64
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def application(api: Api, rate: RateLimit) -> web.Application:
    server = _Server(api, rate)
    app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[server.guarding])
    for route in ROUTES:
        app.router.add_route(route.method, route.path, partial(server.answer, route))
    app.router.add_route("GET", SHELL_PATH, partial(serve_shell, api.gate))
    app.router.add_route(
        "GET",
        DESCRIPTION_PATH,
        partial(_fixed, json.dumps(description(api.about.url)).encode(), "application/json"),
    )
    for path, name, media_type in PAGE:
        content = files("sledger.provider").joinpath("page", name).read_bytes()
        app.router.add_route("GET", path, partial(_fixed, content, media_type))
    app.on_shutdown.append(server.stop)
    return app


class _Server:
    def __init__(self, api: Api, rate: RateLimit) -> None:
        self._api, self._rate = api, rate
        # Apart, so that no crowd of strangers holds up a revocation.
        self._pools = {route.route_class: ThreadPoolExecutor(8) for route in ROUTES}
        self._waiting = dict.fromkeys(self._pools, 0)

    @web.middleware
    async def guarding(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            if not self._is_operator(request) and self._rate.is_exceeded_by(request):
                raise TooManyError("Too many requests. Try again in a second.")
            return await handler(request)
        except ApiError as error:
            return _failure(error.status, str(error))
        except web.HTTPException as error:
            return _failure(error.status, f"{error.reason}. {DESCRIPTION_PATH} describes the routes.")
        except SledgerError as error:
            # Its words may name the operator's own hosts and files.
            log.warning("A request failed: %s", error, extra={"event": "unavailable"})
            return _failure(503, "The node cannot reach the chain or its disk. Try again later.")
        except Exception:
            log.exception("A request failed unexpectedly.", extra={"event": "bug"})
            return _failure(500, "The node failed. Tell its operator.")

    async def answer(self, route: Route, request: web.Request) -> web.Response:
        if route.route_class == "admin" and not self._is_operator(request):
            raise UnknownCallerError("This needs the node's admin token, and that is not it.")
        body = await read_body(request)
        if self._waiting[route.route_class] >= _MOST_WAITING:
            raise TooManyError("The node is busy. Try again in a second.")
        self._waiting[route.route_class] += 1
        try:
            pool = self._pools[route.route_class]
            answer = await asyncio.get_running_loop().run_in_executor(pool, self._call, route, request, body)
        finally:
            self._waiting[route.route_class] -= 1
        return await _fixed(encode(answer), "application/json", request)

    async def stop(self, _: web.Application) -> None:
        self._api.gate.close_all()
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def _call(self, route: Route, request: web.Request, body: bytes) -> object:
        if route.route_class != "owner":
            return route.handler(self._api, **_arguments(route, request, body))
        signer = self._api.callers.signer(
            request.headers.get("Authorization", ""), request.method, request.path, body
        )
        arguments = _arguments(route, request, body)
        owner = (
            self._api.booking(arguments["booking"]).renter if "booking" in arguments else arguments["wallet"]
        )
        if signer != owner:
            raise DeniedError(f"This must be signed by {owner}, for the node at {self._api.about.url}.")
        return route.handler(self._api, **arguments)

    def _is_operator(self, request: web.Request) -> bool:
        return self._api.callers.is_operator(request.headers.get("Authorization", ""))


def _arguments(route: Route, request: web.Request, body: bytes) -> dict[str, Any]:
    hints = get_type_hints(route.handler, include_extras=True)
    given = {
        name: text if name == "booking" else json.dumps(text) for name, text in request.match_info.items()
    }
    try:
        arguments = {name: decode(hints[name], text, f"The path's {name}") for name, text in given.items()}
        return arguments | ({"body": decode(hints["body"], body, "The body")} if "body" in hints else {})
    except InputError as error:
        raise ApiError(str(error)) from None


async def _fixed(content: bytes, media_type: str, _: web.Request) -> web.Response:
    return web.Response(body=content, content_type=media_type, charset="utf-8", headers=_HEADERS)


def _failure(status: int, message: str) -> web.Response:
    # In a header too, since a WebSocket's client is not shown the body.
    headers = _HEADERS | {"Sledger-Error": message[:500].encode("unicode_escape").decode()}
    return web.Response(
        body=encode(Failure(message)), status=status, content_type="application/json", headers=headers
    )
