"""Who gets a shell in one workspace, and who loses it."""

import re
import secrets
import time
from contextlib import suppress
from itertools import product

import pytest
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus

from sledger.errors import InputError
from sledger.renter import access
from sledger.wire.node_api import Access, Binding, Ceremony, Enrolment, Passkey
from tests.package.access.people import ask, ending, shell
from tests.package.access.stand import TOKEN
from tests.support.pages import assert_usable
from tests.support.programs import wait_for


@pytest.fixture(scope="module")
def booking(stand, renter, stranger):
    with stand.in_this_process():
        stand.wait_for_free_gpus(4)
        stranger.party.deposit(1)
        renter.add_passkey()
        stranger.add_passkey()
        yield renter.lease()[0]


@pytest.fixture
def service_key(stand, booking):
    return stand.open_access(booking)


def answer(stand, ceremony, credential):
    return stand.request("POST", f"/v1/ceremonies/{ceremony}", json={"credential": credential}).status_code


def opens_a_shell(stand, grant):
    try:
        with shell(stand, grant) as socket:
            return [ask(socket, "basename $PWD")] == stand.launcher.workspaces()
    except InvalidStatus as error:
        assert error.response.status_code in (403, 409)  # noqa: PT017
        return False


@pytest.mark.parametrize(("has_key", "signs_in", "is_listed"), list(product([False, True], repeat=3)))
def test_shell__needs_all_three_factors(stand, booking, renter, stranger, has_key, signs_in, is_listed):
    real_key = stand.open_access(booking, renter.address, *[stranger.address] * is_listed)
    shown_key = real_key if has_key else secrets.token_urlsafe()
    tokens = [shown_key, TOKEN]

    with suppress(InputError):
        begun = stranger.begin_sign_in(booking, shown_key)
        tokens += [begun.ceremony, begun.grant]
        if signs_in:
            assert answer(stand, begun.ceremony, stranger.assertion(begun.ceremony)) == 200

    assert sum(opens_a_shell(stand, token) for token in tokens) == (has_key and signs_in and is_listed)


def test_sign_in__with_the_passkey_of_another_wallet__fails(stand, booking, renter, stranger):
    begun = renter.begin_sign_in(booking, stand.open_access(booking, renter.address, stranger.address))

    assert answer(stand, begun.ceremony, stranger.assertion(begun.ceremony)) == 403
    assert answer(stand, begun.ceremony, renter.assertion(begun.ceremony)) == 409
    assert not opens_a_shell(stand, begun.grant)


def test_sign_in__replayed__fails_and_a_grant_works_once(stand, booking, service_key, renter):
    first, second = (renter.begin_sign_in(booking, service_key) for _ in range(2))
    assertion = renter.assertion(first.ceremony)

    assert [answer(stand, each.ceremony, assertion) for each in (first, first, second)] == [200, 409, 403]
    assert [opens_a_shell(stand, each.grant) for each in (second, first, first)] == [False, True, False]


def test_sign_in__answer_to_another_challenge__fails_though_its_counter_is_new(
    stand, booking, service_key, renter
):
    first, second = (renter.begin_sign_in(booking, service_key) for _ in range(2))

    assert answer(stand, second.ceremony, renter.assertion(first.ceremony)) == 403


def test_sign_in__person_not_verified_by_the_authenticator__fails(stand, booking, service_key, renter):
    begun = renter.begin_sign_in(booking, service_key)
    renter.devtools.send("WebAuthn.setResponseOverrideBits", renter.authenticator | {"isBadUV": True})
    assertion = renter.assertion(begun.ceremony)
    renter.devtools.send("WebAuthn.setResponseOverrideBits", renter.authenticator)

    assert answer(stand, begun.ceremony, assertion) == 403


@pytest.mark.parametrize("credential", [{}, {"id": "a", "rawId": "a", "type": "public-key", "response": {}}])
def test_sign_in__answer_that_is_no_assertion__fails(stand, booking, service_key, renter, credential):
    assert answer(stand, renter.begin_sign_in(booking, service_key).ceremony, credential) == 403


def test_grant_and_ceremony__too_old__fail(stand, booking, service_key, renter, monkeypatch):
    grant, begun = renter.sign_in(booking, service_key), renter.begin_sign_in(booking, service_key)
    assertion = renter.assertion(begun.ceremony)
    monkeypatch.setattr("sledger.provider.gate.GRANT_SECONDS", 0)
    monkeypatch.setattr("sledger.provider.passkeys.CEREMONY_SECONDS", 0)

    assert (opens_a_shell(stand, grant), answer(stand, begun.ceremony, assertion)) == (False, 404)


def test_grant__access_changed_since_the_sign_in__fails(stand, booking, service_key, renter):
    grant = renter.sign_in(booking, service_key)
    stand.open_access(booking)

    assert not opens_a_shell(stand, grant)


def test_passkey__not_signed_for_by_its_wallet__is_not_bound(stand, booking, renter, stranger):
    node, path = stand.client, f"/v1/wallets/{renter.address}"
    ceremony = node.ask(Enrolment, "POST", f"{path}/enrolments", by=renter.key).ceremony
    renter.approve(
        f"{stand.url}/passkey#{ceremony}", node.ask(Ceremony, "GET", f"/v1/ceremonies/{ceremony}").code
    )
    made, before = (
        node.ask(Ceremony, "GET", f"/v1/ceremonies/{ceremony}").made,
        access.passkeys_of(node, renter.key),
    )
    elsewhere = node.identity._replace(url="https://another.example")

    for signature in (
        stranger.key.sign(node.identity.passkey_digest(renter.address, made)),
        renter.key.sign(elsewhere.passkey_digest(renter.address, made)),
    ):
        with pytest.raises(InputError, match="did not sign this passkey"):
            node.ask(Passkey, "POST", f"{path}/passkeys", Binding(ceremony, signature), by=renter.key)

    assert access.passkeys_of(node, renter.key) == before


def test_passkey_page__says_done_only_once_the_terminal_has_added_the_passkey(stand, booking, stranger):
    page, path = stranger.page, f"/v1/wallets/{stranger.address}/enrolments"
    status, before = page.get_by_role("status"), access.passkeys_of(stand.client, stranger.key)

    # The terminal quits as soon as it has shown its link.
    ceremony = stand.client.ask(Enrolment, "POST", path, by=stranger.key).ceremony
    stranger.approve(f"{stand.url}/passkey#{ceremony}", re.compile("."))

    expect(status).to_contain_text("The passkey is not added", timeout=30_000)
    assert access.passkeys_of(stand.client, stranger.key) == before
    page.route("**/v1/ceremonies/*", lambda route: route.abort())
    expect(status).to_have_text(re.compile("^The provider's node does not answer"), timeout=30_000)
    page.unroute_all()
    added = stranger.add_passkey()
    expect(status).to_contain_text("Done. The passkey is added")
    assert_usable(page)
    access.remove_passkey(stand.client, stranger.key, added.id)


def test_revoke__by_the_renter__ends_a_live_shell_within_a_second_and_the_booking_goes_on(
    stand, booking, service_key, renter, sledger
):
    unused = renter.sign_in(booking, service_key)
    with shell(stand, renter.sign_in(booking, service_key)) as socket:
        pid = ask(socket, "sleep 1000 & echo $!")
        socket.send(b"wait\n")
        started = time.monotonic()
        stand.client.ask(Access, "DELETE", f"/v1/bookings/{booking}/access", by=renter.key)
        assert (ending(socket), time.monotonic() - started < 1) == ("revoked", True)

    as_renter = booking, "--node", stand.url, *renter.wallet
    assert "still being charged" in sledger("access", "revoke", *as_renter).err
    assert not opens_a_shell(stand, unused)
    (listed,) = sledger("access", "list", *stand.as_operator, "--json").json["access"]
    assert (listed["wallets"], listed["revokedBy"]) == ([renter.address], "renter")
    assert sledger("access", "shells", *as_renter, "--json").json["shells"][0]["ending"] == "revoked"

    assert sledger("access", "open", booking, *stand.as_operator, "--out", stand.folder / "new.key").code == 0
    with shell(stand, renter.sign_in(booking, (stand.folder / "new.key").read_text().strip())) as socket:
        assert ask(socket, f"test -e /proc/{pid}/exe || echo gone") == "gone"


def test_revoke__shell_floods_a_client_that_does_not_read__still_ends_it(
    stand, booking, service_key, renter, sledger
):
    sizes = []

    def flood_is_stuck():
        sizes.append(sum(path.stat().st_size for path in stand.launcher.data.glob("*/sent")))
        return sizes[-1] and sizes[-15:] == sizes[-1:] * 15

    def last_shell():
        return sledger("access", "shells", booking, *stand.as_operator, "--json").json["shells"][0]

    with shell(stand, renter.sign_in(booking, service_key)) as socket:
        socket.close_timeout = 0
        socket.send(b"while head -c 65536 /dev/zero; do echo >>sent; done\n")
        socket.recv(timeout=60)
        wait_for(flood_is_stuck, "every buffer on the way to fill")
        sledger("access", "revoke", booking, "--node", stand.url, *renter.wallet)
        wait_for(lambda: last_shell()["ending"], "the shell to end")

    assert last_shell()["ending"] == "revoked"


def test_passkey__removed__closes_its_shell_and_signs_in_no_more(stand, booking, stranger, sledger):
    service_key, wallet = (
        stand.open_access(booking, stranger.address),
        ("--node", stand.url, *stranger.wallet),
    )
    (passkey,) = sledger("passkey", "list", *wallet, "--json").json["passkeys"]
    unused = stranger.sign_in(booking, service_key)

    with shell(stand, stranger.sign_in(booking, service_key)) as socket:
        assert sledger("passkey", "remove", passkey["id"], *wallet, "--json").json == {"passkeys": []}
        assert ending(socket) == "passkey removed"

    assert not opens_a_shell(stand, unused)
    visit = sledger("access", "shells", booking, *stand.as_operator, "--json").json["shells"][0]
    assert (visit["wallet"], visit["passkey"]) == (stranger.address, passkey["id"])


def test_lease__ended__closes_its_shell_and_destroys_its_workspace(stand, booking, service_key, renter):
    unused = renter.sign_in(booking, service_key)
    with shell(stand, renter.sign_in(booking, service_key)) as socket:
        ask(socket, "true")
        renter.party.end_lease(booking)
        assert ending(socket) == "booking ended"

    assert not opens_a_shell(stand, unused)
    stand.wait_for_free_gpus(4)
    assert stand.launcher.workspaces() == []
