"""Simulated devices on loopback, and a passkey in software. Every reading here is made up."""

import hashlib
import json
from base64 import urlsafe_b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import cbor2
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support.devices import serve

_CHASSIS, _SYSTEM = "/redfish/v1/Chassis/1", "/redfish/v1/Systems/1"
_SESSIONS = "/redfish/v1/SessionService/Sessions"
_READINGS = {"POWER_USAGE": 301.5, "GPU_UTIL": 93, "GPU_TEMP": 61, "ECC_DBE_VOL_TOTAL": 0, "XID_ERRORS": 0}
_NAMESPACES = {0: "research", 1: "research", 2: "studio"}


def _link(path):
    return {"@odata.id": path}


def _exporter_page():
    return "".join(
        f'DCGM_FI_DEV_{name}{{gpu="{gpu}",UUID="GPU-simulated-{gpu}"{pod}}} {value}\n'
        for name, value in _READINGS.items()
        for gpu in range(4)
        for pod in [f',namespace="{_NAMESPACES[gpu]}",pod="job-{gpu}"' if gpu in _NAMESPACES else ""]
    )


_PAGES = {
    "/metrics": _exporter_page(),
    "/redfish/v1": {"Chassis": _link("/redfish/v1/Chassis"), "Systems": _link("/redfish/v1/Systems")},
    "/redfish/v1/Chassis": {"Members": [_link(_CHASSIS)]},
    "/redfish/v1/Systems": {"Members": [_link(_SYSTEM)]},
    _SYSTEM: {"Oem": {"Acme": {"Tenant": "research"}}},
    _CHASSIS: {
        "Power": _link(f"{_CHASSIS}/Power"),
        "PCIeDevices": _link(f"{_CHASSIS}/PCIeDevices"),
        "Status": {"Health": "OK"},
        "PhysicalSecurity": {"IntrusionSensor": "Normal"},
    },
    f"{_CHASSIS}/Power": {"PowerControl": [{"PowerConsumedWatts": 1850}]},
    f"{_CHASSIS}/Sensors/Total": {"Reading": 1900, "ReadingUnits": "W"},
    f"{_CHASSIS}/PCIeDevices": {"Members": [_link(f"{_CHASSIS}/PCIeDevices/GPU1")]},
    f"{_CHASSIS}/PCIeDevices/GPU1": {"Status": {"Health": "Warning"}},
    "/slurm/v0.0.41/nodes": {"nodes": [{"name": "n1", "gres": "gpu:4", "gres_used": "gpu:2(IDX:1-2)"}]},
    "/slurm/v0.0.41/jobs": {
        "jobs": [
            {"job_state": ["RUNNING"], "account": "studio", "nodes": "n1", "gres_detail": ["gpu:2(IDX:1-2)"]}
        ]
    },
}


@contextmanager
def devices(uploads):
    """One server that is a dcgm-exporter, a BMC, slurmrestd, and a custodian that only fills `uploads`.

    Yields its port.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self._answer(200 if self.path in _PAGES else 404, _PAGES.get(self.path, {}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == _SESSIONS:
                self._answer(201, {}, {"X-Auth-Token": "simulated", "Location": f"{_SESSIONS}/1"})
            else:
                uploads.append(body)
                self._answer(503, {})

        def do_DELETE(self):
            self._answer(200, {})

        def _answer(self, status, page, headers=()):
            body = (page if isinstance(page, str) else json.dumps(page)).encode()
            self.send_response(status)
            for header in {**dict(headers), "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with serve(Handler) as url:
        yield urlsplit(url).port


class Authenticator:
    """Answers WebAuthn's two ceremonies with one key, as a browser at `origin` would."""

    _PRESENT_AND_VERIFIED, _HAS_KEY = 0x05, 0x40

    def __init__(self, secret, origin):
        self._key, self._origin, self._answers = Ed25519PrivateKey.from_private_bytes(secret), origin, 0
        self._id = hashlib.sha256(secret).digest()

    def answer(self, options, now):
        """Its counter must rise from one run to the next, so it follows the simulated time."""
        self._answers += 1
        makes = "user" in options
        kind = "webauthn.create" if makes else "webauthn.get"
        client = json.dumps(
            {"type": kind, "challenge": options["challenge"], "origin": self._origin}
        ).encode()
        data = (
            hashlib.sha256(urlsplit(self._origin).hostname.encode()).digest()
            + bytes([self._PRESENT_AND_VERIFIED | self._HAS_KEY * makes])
            + (now + self._answers).to_bytes(4)
        )
        if makes:
            # In COSE's numbers: an octet key pair for EdDSA, on Ed25519.
            key = cbor2.dumps({1: 1, 3: -8, -1: 6, -2: self._key.public_key().public_bytes_raw()})
            data += bytes(16) + len(self._id).to_bytes(2) + self._id + key
            response = {"attestationObject": cbor2.dumps({"fmt": "none", "attStmt": {}, "authData": data})}
        else:
            signature = self._key.sign(data + hashlib.sha256(client).digest())
            response = {"authenticatorData": data, "signature": signature}
        encoded = {name: _text(value) for name, value in (response | {"clientDataJSON": client}).items()}
        return {"id": _text(self._id), "rawId": _text(self._id), "type": "public-key", "response": encoded}


def _text(data):
    return urlsafe_b64encode(data).decode().rstrip("=")
