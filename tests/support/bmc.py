"""A Redfish service on loopback that replays a recorded BMC, with real sessions."""

import json
import secrets
import ssl
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from threading import Event

from tests.support.devices import serve
from tests.support.shared import shared

USER, PASSWORD = "meter", "test-bmc-pässword"
SESSIONS = "/redfish/v1/SessionService/Sessions"


def recording(name):
    return json.loads(shared(f"devices/redfish/{name.removesuffix('.json')}.json").read_text())


class FakeBmc:
    """A resource is JSON, bytes to send as they are, or a string to redirect to."""

    def __init__(self, resources, login):
        self.resources, self.login = resources, login
        self.url = None
        self.sessions = {}
        self.requests = []
        self.hung = set()
        self.released = Event()

    def logins(self):
        return self.requests.count(("POST", SESSIONS))

    def answer(self, method, path, token, body):
        self.requests.append((method, path))
        if path in self.hung:
            self.released.wait()
        if (method, path) == ("POST", SESSIONS):
            if json.loads(body) != {"UserName": USER, "Password": PASSWORD}:
                return 401, {}, {}
            token, location = secrets.token_hex(), f"{SESSIONS}/{self.logins()}"
            self.sessions[token] = location
            return 201, {"X-Auth-Token": token, "Location": self.url + location}, {}
        if self.login and path != "/redfish/v1" and token not in self.sessions:
            return 401, {}, {}
        if method == "DELETE" and self.sessions[token] == path:
            del self.sessions[token]
            return 200, {}, {}
        resource = self.resources.get(path)
        if isinstance(resource, str):
            return 308, {"Location": resource}, {}
        return (404, {}, {}) if resource is None else (200, {}, resource)


@contextmanager
def fake_bmc(resources, *, login=False, certificate=None):
    """`certificate` is one of trustme's."""
    bmc = FakeBmc(resources, login)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = bmc.answer(self.command, self.path, self.headers["X-Auth-Token"], sent)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for header in {**headers, "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_DELETE = do_GET  # noqa: N815

    context = None
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        certificate.configure_cert(context)
    with serve(Handler, context) as bmc.url:
        try:
            yield bmc
        finally:
            bmc.released.set()
