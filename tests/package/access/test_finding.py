"""Two nodes at different prices, and nodes that a stranger could run."""

import json
import socket
import time
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from threading import Thread

import pytest

from sledger.errors import UnreachableError
from sledger.renter import client, finding, leasing
from sledger.renter.client import NodeClient
from sledger.wire.node_api import NodeStatus
from tests.package.access.stand import RENT, rival_of
from tests.support.link import link
from tests.support.market import FIRST, RATE, SECOND
from tests.support.programs import wait_for


@pytest.fixture(scope="module")
def both(stand, renter):
    renter.names_the_node = False
    with rival_of(stand, RATE // 2) as rival, stand.process():
        stand.wait_for_free_gpus(4)
        yield rival


@pytest.fixture
def rival(both, stand):
    yield both
    both.offer(), both.launcher.configure()
    both.wait_for_free_gpus(4), stand.wait_for_free_gpus(4)


@pytest.fixture
def gpus(stand, sledger):
    return lambda *options: sledger("gpus", *stand.shop.site.options, "--json", *options)


@contextmanager
def answering(answer):
    """A server on loopback that sends each caller these pieces."""

    def serve():
        with suppress(OSError):
            while True:
                with suppress(ConnectionError), listener.accept()[0] as caller:
                    for piece in answer(caller.recv(4096)):
                        caller.sendall(piece)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=serve, daemon=True).start()
        yield f"http://localhost:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def as_http(body):
    return [f"HTTP/1.0 200 OK\r\n\r\n{json.dumps(body)}".encode()]


def test_gpus__no_node__lists_the_market_cheapest_first_with_terms_and_records(stand, rival, gpus):
    cheap, dear = gpus().json["offers"]

    assert (cheap["machineId"], cheap["rateUsd"], cheap["nodeUrl"]) == ("RIVAL", "0.399600", rival.url)
    assert (float(cheap["dayDiscountPercent"]), cheap["settledHours"], cheap["missedHours"]) == (5, 0, 0)
    assert (dear["machineId"], dear["freeGpus"], dear["nodeUrl"]) == (FIRST, 4, stand.url)


def test_gpus__a_node_lies__shows_only_what_the_chain_bears_out(stand, rival, gpus):
    (own,) = rival.offers()
    lies = [
        own | {"machineId": name, "rateUsdcPerGpuHour": "1", "freeGpus": 99}
        for name in ("RIVAL", FIRST, "NONE")
    ]
    status = rival.request("GET", "/v1/status").json()

    with answering(
        lambda asked: as_http({"offers": lies} if b"offers" in asked else status | {"url": url})
    ) as url:
        rival.offer(url)
        found = gpus().json["offers"]

    assert [(each["machineId"], each["rateUsd"], each["freeGpus"], each["nodeUrl"]) for each in found] == [
        ("RIVAL", "0.399600", 4, url),
        (FIRST, "0.799200", 4, stand.url),
    ]


def drip(_):
    yield b"HTTP/1.0 200 OK\r\nX: "
    while not time.sleep(0.05):
        yield b"x"


def flood(_):
    yield b"HTTP/1.0 200 OK\r\n\r\n"
    while True:
        yield bytes(2**16)


@pytest.mark.parametrize(("answer", "words"), [(drip, "took more than 1 s"), (flood, "more than the limit")])
def test_gpus__a_node_never_finishes__is_left_out(rival, gpus, monkeypatch, answer, words):
    monkeypatch.setattr(finding, "_ANSWER_SECONDS", 1)
    with answering(answer) as url:
        rival.offer(url)

        result = gpus()

    assert (result.code, words in result.err, "RIVAL" in result.out) == (0, True, False)


def test_node__redirects__is_not_followed():
    with (
        link() as inner,
        answering(lambda _: [f"HTTP/1.0 302 Found\r\nLocation: {inner.url}\r\n\r\n".encode()]) as url,
    ):
        with pytest.raises(UnreachableError):
            NodeClient(url).ask(NodeStatus, "GET", "/v1/status")

        assert inner.connections == 0


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_gpus__a_private_address_on_a_real_chain__is_not_called_unless_allowed(
    rival, gpus, monkeypatch, scheme
):
    monkeypatch.setattr(finding, "DEVELOPMENT_CHAINS", ())
    with link() as inner:
        rival.offer(inner.url.replace("http://127.0.0.1", f"{scheme}://localhost"))

        refused = gpus()

        assert (refused.json["offers"], "--allow-private" in refused.err, inner.connections) == ([], True, 0)
        assert [each["machineId"] for each in gpus("--allow-private").json["offers"]] == [FIRST]
        assert inner.connections


def test_is_public__every_way_to_spell_an_inner_address__is_not():
    inner = (
        "10.0.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fd00::1 fe80::1 ::ffff:10.0.0.1 64:ff9b::a00:1"
    )

    assert [text for text in inner.split() if client._is_public(ip_address(text))] == []
    assert client._is_public(ip_address("1.2.3.4"))


def test_rent__the_cheapest_fails_its_checks__is_refunded_and_takes_the_next(stand, rival, renter):
    market = stand.shop.market
    assert renter.run(*RENT, *renter.signing, "--", "true").returncode == 0
    assert market.lease(market.booking_count()).booking.machine_id == "RIVAL"
    rival.launcher.configure(failing=["start"])
    wait_for(lambda: not rival.launcher.workspaces(), "the workspace to go")

    capped = renter.run(*RENT, *renter.signing, "--max-rate", "0.5", "--", "true")
    ended = renter.run(*RENT, *renter.signing, "--", "echo in")

    failed, taken = map(market.lease, (market.booking_count() - 1, market.booking_count()))
    assert (capped.returncode, "No provider could supply" in capped.stderr) == (2, True)
    assert (ended.returncode, ended.stdout, taken.booking.machine_id) == (0, b"in\n", FIRST), ended.stderr
    assert (failed.booking.machine_id, failed.state, failed.charged) == ("RIVAL", "cancelled", 0)


def test_rent__a_node_charges_and_gives_nothing__is_given_up_on(stand, monkeypatch):
    monkeypatch.setattr(leasing, "_CATCH_UP_SECONDS", 0.5)
    number = stand.shop.lease(600, SECOND)

    with (
        answering(lambda _: as_http({})) as url,
        pytest.raises(leasing.OfferFailedError, match="gives no workspace"),
    ):
        leasing._wait_until_ready(NodeClient(url), stand.shop.contracts, number)
