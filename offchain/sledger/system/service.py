"""What every service has: a loop for its tasks, and /metrics and /health."""

import json
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from sledger.errors import InputError
from sledger.system import log
from sledger.system.health import Health

Work = Callable[[], float | None]

_RETRY_SECONDS = 10


@contextmanager
def monitoring(
    address: tuple[str, int] | None, metrics: CollectorRegistry, problems: Callable[[], Sequence[str]]
) -> Iterator[None]:
    """Serve in the background, if there is an address. /health answers 503 while there is a problem.

    It does without `system.web`, whose aiohttp would add 10 MB to every meter.
    """
    if address is None:
        yield
        return
    host, port = address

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
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change `monitor`.") from None
    with server:
        _in_background(partial(server.serve_forever, 0.1))
        log.info("monitoring", f"Monitoring on {host}:{server.server_port}.")
        try:
            yield
        finally:
            server.shutdown()


class Tasks:
    """Runs a service's work until it is told to stop. A failure is noted in `health`, and is tried again."""

    def __init__(self, stop: Event, health: Health | None = None) -> None:
        self.stop, self.health = stop, health or Health()
        self._running: dict[str, Thread] = {}

    def repeat(self, task: str, work: Work, every: float, *, after: float = 0) -> None:
        """It rests for `every` seconds between rounds, or for as many as `work` returns."""
        rest: float | None = after
        while not self.stop.wait(every if rest is None else rest):
            rest = None
            with self.health.trying(task):
                rest = work()

    def start(self, task: str, work: Work, every: float, *, after: float = 0) -> Thread:
        """Repeat it on a thread of its own. The process does not wait for it, so a round may be cut short."""
        return _in_background(partial(self.repeat, task, work, every, after=after))

    def begin(self, subject: str, task: str, work: Callable[[], None]) -> None:
        """Slow work that is done once, on a thread of its own, unless the subject has some already."""

        def run() -> None:
            with self.health.trying(task):
                work()
                return
            self.stop.wait(_RETRY_SECONDS)

        if subject not in self._running:
            self._running[subject] = _in_background(run)

    def collect(self) -> None:
        """Call it before reading what that work changes, so that none is begun again on an older reading."""
        self._running = {subject: thread for subject, thread in self._running.items() if thread.is_alive()}


def _in_background(run: Callable[[], object]) -> Thread:
    thread = Thread(target=run, daemon=True)
    thread.start()
    return thread
