"""A loopback custodian whose receipts a test scripts, and the machine that the meter's tests share."""

from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from sledger.devices.gpus import GpuReading
from sledger.meter.sampler import Observation
from sledger.protocol.codec import decode, encode
from sledger.protocol.signing import Key
from sledger.wire.uplink import Receipt, Upload
from tests.support.sites import START

KEY, HOLDER = Key(b"\1" * 32), b"\7" * 32
SEEN = Observation(
    {"gpu-b": HOLDER}, [GpuReading("GPU-B", watts=300.4), GpuReading("GPU-A", watts=70)], 900.6
)


class ScriptedCustodian:
    """It checks no signature. Hours before `anchored_before` count as anchored."""

    def __init__(self):
        self.url, self.run, self.time, self.anchored_before = None, "first", START, 0
        self.minutes, self.ended, self.refused = {}, set(), set()
        self.uploads, self.connections = [], 0
        self.status = lambda: 200

    def restart(self, *, empty):
        self.run += "+"
        self.uploads.clear()
        if empty:
            self.minutes, self.ended = {}, set()

    def take(self, upload):
        hour, refusal = upload.hour_start, None
        held = self.minutes.get(hour, [])
        if hour in self.refused:
            refusal = "the Registry does not list this machine"
        elif upload.offset > len(held):
            refusal = "earlier samples are missing"
        else:
            held = held + [signed.sample.minute for signed in upload.samples[len(held) - upload.offset :]]
            if held:
                self.minutes[hour] = held
            if upload.end:
                self.ended.add(hour)
        oldest = min((hour for hour in self.minutes if hour >= self.anchored_before), default=None)
        return Receipt(len(held), hour in self.ended, refusal, self.time, self.run, oldest)


@contextmanager
def scripted_custodian(tls=None):
    custodian = ScriptedCustodian()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def setup(self):
            super().setup()
            custodian.connections += 1

        def handle(self):
            # A test ends by killing its meter, perhaps in mid-answer.
            with suppress(ConnectionError):
                super().handle()

        def do_POST(self):
            upload = decode(Upload, self.rfile.read(int(self.headers["Content-Length"])), "The upload")
            custodian.uploads.append(upload)
            status = custodian.status()
            body = encode(custodian.take(upload)) if status == 200 else b"Not now."
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        custodian.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield custodian
        finally:
            server.shutdown()
