"""A renter is not charged for a workspace that it is not given, and cannot provoke a penalty."""

from contextlib import suppress

import pytest

from sledger.errors import InputError, RefusedError
from sledger.market import Provider
from sledger.protocol.units import HOUR
from sledger.wire.node_api import Access
from tests.support.market import FIRST, RATE, SECOND
from tests.support.programs import wait_for

KINDS = pytest.mark.parametrize("kind", ["lease", "rental"])


@pytest.fixture(autouse=True)
def hurried(stand, monkeypatch):
    """For a node in this process. Afterwards no booking runs."""
    monkeypatch.setattr("sledger.system.service._RETRY_SECONDS", 0.1)
    monkeypatch.setattr("sledger.provider.service._END_AGAIN_SECONDS", 0.1)
    monkeypatch.setattr("sledger.provider.machines._LOOK_SECONDS", 0.2)
    stand.configure(poll_seconds=0.05)
    stand.launcher.configure()
    yield
    stand.launcher.configure()
    shop = stand.shop
    for each in shop.market.newest_first():
        if shop.market.has_time_left(each.id):
            (shop.provider.end_lease if each.is_lease else shop.provider.end_rental)(each.id)


def impatient(stand):
    stand.configure(poll_seconds=0.05, recovery_seconds=0.3)


def book(stand, kind):
    stand.wait_for_free_gpus(4)
    return stand.shop.lease(3600) if kind == "lease" else stand.shop.renter.book(FIRST, 1, 3, 3 * RATE)


def begin_term(stand, number):
    (booking,) = stand.shop.market.bookings([number])
    if not booking.is_lease:
        stand.shop.site.advance_to(booking.start)


def served(stand, kind):
    number = book(stand, kind)
    stand.open_access(number, image="busybox")
    begin_term(stand, number)
    stand.wait_for_state(number, "ready")
    return number


def is_charged(stand, number):
    return stand.shop.market.has_time_left(number)


def wait_for_the_end(stand, number):
    wait_for(lambda: not is_charged(stand, number), f"the charge of booking {number} to end", 30)


@KINDS
def test_revoke__by_the_operator__ends_the_charge_and_the_workspace(stand, sledger, kind):
    with stand.in_this_process():
        number = served(stand, kind)

        revoked = sledger("access", "revoke", number, *stand.as_operator)

        wait_for_the_end(stand, number)
        wait_for(lambda: stand.launcher.has_destroyed(number), "the workspace to go")
        assert "ends the booking" in revoked.err
    if kind == "rental":
        rental = stand.shop.market.rental(number)
        cut_off = 3 * RATE - (rental.booking.end - rental.booking.start) * RATE // HOUR
        assert (rental.ending, rental.penalty) == ("ended by the provider", cut_off // 10)


def test_revoke__by_the_renter__ends_nothing_and_costs_the_provider_nothing(stand):
    with stand.in_this_process():
        number = served(stand, "rental")
        other = stand.shop.lease(600)
        stand.open_access(other, image="busybox")

        stand.client.ask(Access, "DELETE", f"/v1/bookings/{number}/access", by=stand.shop.keys["renter"])
        # Once the node has acted on a later revocation, it has passed over this one.
        stand.revoke(other)
        wait_for_the_end(stand, other)

        assert (is_charged(stand, number), stand.shop.market.rental(number).penalty) == (True, 0)
        stand.open_access(number)
        stand.wait_for_state(number, "ready")


@KINDS
def test_launcher__fails_for_too_long__ends_the_charge(stand, kind):
    impatient(stand)
    with stand.in_this_process():
        number = served(stand, kind)

        stand.launcher.configure(failing=["status"])

        wait_for_the_end(stand, number)
        assert stand.workspace(number).state == "failed"


def test_launcher__fails_so_that_access_cannot_be_opened__ends_a_rental_once_its_term_starts(stand):
    impatient(stand)
    with stand.in_this_process():
        number, lease = book(stand, "rental"), stand.shop.lease(600)
        stand.launcher.configure(failing=["status"])
        wait_for_the_end(stand, lease)
        with pytest.raises(InputError, match="not answering"):
            stand.open_access(number, image="busybox")
        assert is_charged(stand, number)

        begin_term(stand, number)

        wait_for_the_end(stand, number)


@pytest.mark.parametrize("verb", ["status", "start"])
def test_launcher__fails_for_a_moment__keeps_the_rental_and_its_files(stand, verb):
    with stand.in_this_process():
        number = served(stand, "rental")
        (work := stand.launcher.folder_of(number) / "work").touch()
        stand.launcher.configure(failing=[verb])
        work.with_name("down").touch()
        wait_for(lambda: f"It cannot {verb}" in stand.problems(), "the launcher to fail")

        stand.launcher.configure()

        wait_for(lambda: not work.with_name("down").exists(), "the guest to start again")
        stand.wait_for_state(number, "ready")
        assert (is_charged(stand, number), work.exists()) == (True, True)


@KINDS
def test_workspace__cannot_be_restarted__ends_the_charge(stand, kind):
    impatient(stand)
    with stand.in_this_process():
        number = served(stand, kind)

        stand.launcher.configure(failing=["start"])
        (stand.launcher.folder_of(number) / "down").touch()

        wait_for_the_end(stand, number)


@pytest.mark.parametrize("verb", ["start", "shell"])
def test_workspace__never_works__ends_a_rental(stand, verb):
    impatient(stand)
    stand.launcher.configure(failing=[verb])
    with stand.in_this_process():
        number = book(stand, "rental")
        stand.open_access(number, image="busybox")

        begin_term(stand, number)

        wait_for_the_end(stand, number)


def test_workspace__the_one_before_it_cannot_be_destroyed__ends_the_charge(stand):
    impatient(stand)
    with stand.in_this_process():
        earlier = served(stand, "lease")
        stand.launcher.configure(failing=["stop"])
        stand.shop.renter.end_lease(earlier)
        number = stand.shop.lease(600)

        stand.open_access(number, image="busybox")

        wait_for_the_end(stand, number)


def test_workspace__wrecked_by_its_renter__is_replaced_and_earns_no_penalty(stand):
    impatient(stand)
    with stand.in_this_process():
        number = served(stand, "rental")
        folder = stand.launcher.folder_of(number)

        for name in ("wrecked", "down"):
            (folder / name).touch()

        wait_for(lambda: stand.launcher.has_destroyed(number), "the wreck to go")
        stand.wait_for_state(number, "ready")
        assert (is_charged(stand, number), stand.shop.market.rental(number).penalty) == (True, 0)


@pytest.mark.parametrize("cause", ["revoked", "launcher"])
def test_ending__not_sent_before_the_node_stops__is_sent_by_its_next_start(stand, cause):
    stand.configure(poll_seconds=0.05, recovery_seconds=0.3, max_fee_gwei="0.000000001")
    with stand.in_this_process():
        number = served(stand, "rental")
        stand.revoke(number) if cause == "revoked" else stand.launcher.configure(failing=["status"])
        wait_for(lambda: f"Rental {number} is still being charged" in stand.problems(), "a failure", 30)
    assert is_charged(stand, number)
    stand.configure()

    with stand.process():
        wait_for_the_end(stand, number)


def test_ending__could_not_be_sent_until_the_launcher_worked_again__is_dropped(stand):
    stand.configure(poll_seconds=0.05, recovery_seconds=0.3, max_fee_gwei="0.000000001")
    with stand.in_this_process():
        number = served(stand, "rental")
        stand.launcher.configure(failing=["status"])
        wait_for(lambda: "still being charged" in stand.problems(), "a failure", 30)

        stand.launcher.configure()

        stand.wait_for_state(number, "ready")
        wait_for(lambda: "still being charged" not in stand.problems(), "the problem to go")


def test_ending__over_the_agents_limit__is_a_problem_until_the_provider_ends_the_rental(stand, sledger):
    shop = stand.shop
    agent = Provider(shop.contracts, stand.agent)
    with stand.in_this_process():
        number = served(stand, "rental")
        # Dear ones first, and then cheaper ones, until less is left than this rental's penalty.
        for gpus, hours in ((2, 24), (1, 12), (1, 2)):
            with suppress(RefusedError):
                while True:
                    agent.end_rental(other := shop.renter.book(SECOND, gpus, hours, 10**8))
            shop.provider.end_rental(other)

        stand.revoke(number)

        wait_for(lambda: "no more penalties" in stand.problems(), "the refusal", 30)
        as_renter = number, "--node", stand.url, *shop.signing("renter")[4:]
        sledger("access", "revoke", *as_renter)
        assert "only the operator" in sledger("access", "open", *as_renter).err
        status = sledger("node", "status", "--config", stand.config)
        assert (status.code, f"sledger rental end {number}" in status.out) == (1, True)
        shop.provider.end_rental(number)
        wait_for(lambda: "penalties" not in stand.problems(), "the problem to go")
