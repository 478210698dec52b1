"""The node's HTTP server and its OpenAPI description. A route's class is checked before its handler runs."""

import json
from functools import partial
from importlib.resources import files
from typing import Any, get_type_hints

from aiohttp import web
from pydantic import TypeAdapter

from sledger.errors import InputError, SledgerError
from sledger.protocol.codec import decode, encode
from sledger.provider.api import ROUTES, Api, Route
from sledger.provider.callers import ApiError, DeniedError, TooManyError, UnknownCallerError
from sledger.provider.shells import Shells
from sledger.system import log
from sledger.system.web import Handler, RateLimit, Workers, application, read_body
from sledger.wire.node_api import Failure

SHELL_PATH, DESCRIPTION_PATH = "/v1/shell", "/v1/openapi.json"
# Path, file and media type.
PAGE = (
    ("/passkey", "passkey.html", "text/html"),
    ("/passkey.js", "passkey.js", "text/javascript"),
    ("/passkey.css", "passkey.css", "text/css"),
)

_SECURITY = {
    "owner": {
        "type": "apiKey",
        "in": "header",
        "name": "Authorization",
        "description": "`Sledger NONCE SIGNATURE`: the wallet's EIP-712 signature of "
        "Request(string node,string method,string path,bytes body,bytes32 nonce), "
        "in the domain 'Sledger Node', version 1, of the Market.",
    },
    "admin": {"type": "http", "scheme": "bearer", "description": "The operator's token."},
}


def description(url: str) -> dict[str, Any]:
    hints = {route: get_type_hints(route.handler, include_extras=True) for route in ROUTES}
    wanted = [((route, name), hint) for route in ROUTES for name, hint in hints[route].items()]
    schemas, definitions = TypeAdapter.json_schemas(
        [(key, "validation", TypeAdapter(hint)) for key, hint in [*wanted, ("failure", Failure)]],
        ref_template="#/components/schemas/{model}",
    )

    def as_json(key: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[key, "validation"]}}}

    failure = {"default": {"description": "Why the request failed, and what to do.", **as_json("failure")}}
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        operation: dict[str, Any] = {
            "operationId": route.handler.__name__,
            "summary": route.handler.__doc__,
            "tags": [route.route_class],
            "security": [] if route.route_class == "open" else [{route.route_class: []}],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": schemas[(route, name), "validation"]}
                for name in hints[route]
                if name not in ("body", "return")
            ],
            "responses": {"200": {"description": "Done.", **as_json((route, "return"))}, **failure},
        }
        if "body" in hints[route]:
            operation["requestBody"] = {"required": True, **as_json((route, "body"))}
        paths.setdefault(route.path, {})[route.method.lower()] = operation

    others = [
        (
            SHELL_PATH,
            "101",
            "A shell, over a WebSocket, for `Authorization: Bearer` with a grant or a token.",
        ),
        (DESCRIPTION_PATH, "200", "This description."),
        *((path, "200", "Part of the page on which a passkey is used.") for path, _, _ in PAGE),
    ]
    for path, status, summary in others:
        responses = {status: {"description": "Done."}, **failure}
        paths[path] = {"get": {"summary": summary, "tags": ["open"], "security": [], "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sledger provider node", "version": "1"},
        "servers": [{"url": url}],
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": _SECURITY},
    }


_MAY_LOAD = "script-src 'self'; style-src 'self'; connect-src 'self'; form-action 'none'"


def node_application(api: Api, rate: RateLimit) -> web.Application:
    app = application(explain=_explain, may_load=_MAY_LOAD)
    server = _Server(app, api, rate)
    for route in ROUTES:
        app.router.add_route(route.method, route.path, partial(server.answer, route))
    app.router.add_route("GET", SHELL_PATH, Shells(api.gate).serve)
    app.router.add_route(
        "GET",
        DESCRIPTION_PATH,
        partial(_fixed, json.dumps(description(api.about.url)).encode(), "application/json"),
    )
    for path, name, media_type in PAGE:
        content = files("sledger.provider").joinpath("page", name).read_bytes()
        app.router.add_route("GET", path, partial(_fixed, content, media_type))
    return app


class _Server:
    def __init__(self, app: web.Application, api: Api, rate: RateLimit) -> None:
        self._api, self._rate = api, rate
        busy = partial(TooManyError, "The node is busy. Try again in a second.")
        # Apart, so that no crowd of strangers holds up a revocation.
        self._workers = {name: Workers(app, 8, busy) for name in {route.route_class for route in ROUTES}}
        app.middlewares.append(self._limiting)
        app.on_shutdown.append(self._stop)

    @web.middleware
    async def _limiting(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_operator(request) and self._rate.is_exceeded_by(request):
            raise TooManyError("Too many requests. Try again in a second.")
        return await handler(request)

    async def answer(self, route: Route, request: web.Request) -> web.Response:
        if route.route_class == "admin" and not self._is_operator(request):
            raise UnknownCallerError("This needs the node's admin token. Check --token-file.")
        body = await read_body(request)
        answer = await self._workers[route.route_class].run(partial(self._call, route, request, body))
        return await _fixed(encode(answer), "application/json", request)

    async def _stop(self, _: web.Application) -> None:
        self._api.gate.close_all()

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
    return web.Response(body=content, content_type=media_type, charset="utf-8")


def _explain(_: web.Request, error: SledgerError | web.HTTPError) -> web.Response:
    if isinstance(error, ApiError):
        return _failure(error.status, str(error))
    if isinstance(error, web.HTTPClientError):
        return _failure(error.status, f"{error.reason}. {DESCRIPTION_PATH} describes the routes.")
    if isinstance(error, web.HTTPError):
        return _failure(error.status, str(error.text))
    # Its words may name the operator's own hosts and files.
    log.warning("unavailable", f"A request failed: {error}")
    return _failure(503, "The node cannot reach the chain or its disk. Try again later.")


def _failure(status: int, message: str) -> web.Response:
    # In a header too, since a WebSocket's client is not shown the body.
    headers = {"Sledger-Error": message[:500].encode("unicode_escape").decode()}
    return web.Response(
        body=encode(Failure(message)), status=status, content_type="application/json", headers=headers
    )
