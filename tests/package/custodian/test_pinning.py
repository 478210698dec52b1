"""No server of the Pinning Service API is packaged, so this one follows the specification. Kubo's own client
is run against it too.
"""

import json
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from threading import Event
from urllib.parse import parse_qs, urlsplit

import pytest

from sledger.bundles.pinning import PinningService
from sledger.chain.contracts import Contracts
from sledger.custodian.pinning import Pinning
from sledger.errors import UnreachableError
from sledger.protocol.fields import format_cid
from sledger.protocol.units import HOUR
from tests.support.devices import serve
from tests.support.outside import outside

TOKEN = "hunter2-token"


@pytest.fixture
def hosted():
    """The service, and its pins."""
    pins = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
            before = datetime.fromisoformat(query.get("before", "9999-01-01T00:00Z"))
            found = [
                each
                for each in reversed(pins)
                if each["status"] in query.get("status", "pinned").split(",")
                and datetime.fromisoformat(each["created"]) < before
            ]
            self._answer(200, {"count": len(found), "results": found[:2]})

        def do_POST(self):
            pin = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            created = (datetime(2026, 9, 27, tzinfo=UTC) + timedelta(milliseconds=len(pins))).isoformat()
            status = {"requestid": f"r{len(pins)}", "status": "queued", "created": created, "delegates": []}
            for each in pins:
                each["status"] = (
                    "replaced" if self.path == f"/psa/pins/{each['requestid']}" else each["status"]
                )
            pins.append(status | {"pin": pin})
            self._answer(202, pins[-1])

        def _answer(self, status, body):
            is_known = self.headers["Authorization"] == f"Bearer {TOKEN}" and self.path.startswith(
                "/psa/pins"
            )
            self.send_response(status if is_known else 401)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(
                json.dumps(body if is_known else {"error": {"reason": str(self.headers)}}).encode()
            )

    with serve(Handler) as url:
        yield PinningService(f"{url}/psa", TOKEN), pins


def keep(rig, pinning, later=0):
    pinning.keep(rig.custodian.look(rig.site.contracts, rig.site.now).later(rig.site.now + later), Event())


def test_keep__a_pinning_service__is_asked_once_for_each_bundle_and_again_if_that_failed(
    rig, kubo, nodes, hosted
):
    service, pins = hosted
    rig.work(5, 120)
    for _ in range(2):
        keep(rig, Pinning(rig.custodian.archive, [service]))
    assert sorted(each["pin"]["cid"] for each in pins) == sorted(
        format_cid(rig.summary(n).cid) for n in range(5)
    )

    for each, status in zip(pins, ["pinned"] * 4 + ["failed"], strict=True):
        each["status"] = status
    keep(rig, Pinning(rig.custodian.archive, [service]))

    assert [each["status"] for each in pins] == ["pinned"] * 4 + ["replaced", "queued"]
    kubo.run("pin", "remote", "service", "add", "hosted", service.url, TOKEN)
    assert pins[-1]["pin"]["cid"] in kubo.run(
        "pin", "remote", "ls", "--service=hosted", "--status=queued,failed"
    )


def test_keep__a_pin_stays_queued__is_reported_after_six_hours(rig, nodes, hosted):
    service, pins = hosted
    rig.work(1, 120)
    pinning = Pinning(rig.custodian.archive, [service])
    keep(rig, pinning)
    keep(rig, pinning, 5 * HOUR)

    with pytest.raises(UnreachableError, match="has not pinned 2026-09-27T12 in six hours"):
        keep(rig, pinning, 7 * HOUR)
    pins[0]["status"] = "pinned"
    keep(rig, pinning, 8 * HOUR)


def test_keep__wrong_token__says_so_without_showing_it(rig, nodes, hosted):
    rig.work(1, 120)

    with pytest.raises(UnreachableError, match=r"HTTP 401.*its token") as error:
        keep(rig, Pinning(rig.custodian.archive, [PinningService(hosted[0].url, "wrong-secret")]))
    assert "wrong-secret" not in str(error.value)


@pytest.mark.parametrize("with_kubo", [True, False])
def test_keep__first_pass__reads_only_recent_posts_from_the_chain(rig, site, request, monkeypatch, with_kubo):
    monkeypatch.setattr("sledger.custodian.pinning._IN_FOLDER", 2 * HOUR)
    if with_kubo:
        request.getfixturevalue("nodes")
    rig.work(6, 120)

    with outside(site.rpc) as proxy:
        view = rig.custodian.look(Contracts.open(site.deployment, proxy.url), site.now)
        proxy.calls.clear()
        Pinning(rig.custodian.archive).keep(view, Event())

    assert proxy.calls == {"eth_call": 2}
