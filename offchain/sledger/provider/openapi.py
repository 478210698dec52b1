"""The API's description, made from the routes themselves."""

from typing import Any, get_type_hints

from pydantic import TypeAdapter

from sledger.protocol.node_api import Failure
from sledger.provider.api import ROUTES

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

    failure = {"default": {"description": "Why not, and what to do.", **as_json("failure")}}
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
        (SHELL_PATH, "101", "A shell, over a WebSocket, for `Authorization: Bearer GRANT`."),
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
