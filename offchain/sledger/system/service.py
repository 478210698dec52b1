"""What every service has: a log, a loop for its tasks, and /metrics and /health."""

import json
import logging
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from sledger.errors import InputError
from sledger.protocol.units import format_time
from sledger.system.health import Health

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _JsonFormatter(logging.Formatter):
    """What a caller passes as `extra` becomes keys, `event` above all."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(int(record.created)),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def start_logging(*, as_json: bool) -> None:
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    text.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("sledger").setLevel(logging.INFO)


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


_RETRY_SECONDS = 10


class Jobs:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._threads: dict[str, Thread] = {}

    def collect(self) -> None:
        """Call it before reading what the jobs change, so that none is begun again on an older reading."""
        self._threads = {subject: thread for subject, thread in self._threads.items() if thread.is_alive()}

    def begin(self, subject: str, task: str, work: Callable[[], None]) -> None:
        def run() -> None:
            with self._health.trying(task):
                work()
                return
            time.sleep(_RETRY_SECONDS)

        if subject not in self._threads:
            # Never joined: a boot can take minutes, and the node's next start takes it up.
            self._threads[subject] = Thread(target=run, daemon=True)
            self._threads[subject].start()
