"""A service's /metrics and /health."""

import json
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from sledger.errors import InputError


@contextmanager
def monitoring(
    address: tuple[str, int], metrics: CollectorRegistry, problems: Callable[[], Sequence[str]]
) -> Iterator[int]:
    """Serve in the background, and yield the port. /health answers 503 while there is a problem."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    self._answer(200, CONTENT_TYPE_LATEST, generate_latest(metrics))
                case "/health":
                    found = problems()
                    body: Mapping[str, object] = {"healthy": not found, "problems": list(found)}
                    self._answer(503 if found else 200, "application/json", json.dumps(body).encode())
                case _:
                    self._answer(404, "text/plain", b"Try /metrics or /health.")

        def _answer(self, status: int, content_type: str, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            """A scrape is no event."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address[0]}:{address[1]}: {error.strerror}. Change `monitor`."
        ) from None
    with server:
        Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
