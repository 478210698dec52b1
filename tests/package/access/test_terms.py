"""A booking's end moves, and the node follows it."""

import pytest
import requests

from sledger.chain.wallet import Wallet
from sledger.demo.site import SITE, new_key
from sledger.demo.workload import MODEL
from sledger.market import Policy
from sledger.protocol.fields import pack_id
from sledger.protocol.units import DAY, HOUR
from sledger.provider.watch import Watch, workspace_name
from tests.package.access.people import ask, ending, shell
from tests.support.link import link
from tests.support.market import FIRST, RATE
from tests.support.programs import reserved_port, wait_for


@pytest.fixture(scope="module", autouse=True)
def has_a_passkey(stand, renter):
    with stand.in_this_process():
        renter.party.deposit(5 * RATE)
        renter.add_passkey()


def end_of(stand, number):
    return next(stand.shop.market.bookings([number])).end


def rented(stand, renter, hours):
    """Its number and its service key, once its term has started."""
    stand.wait_for_free_gpus(4)
    number = renter.party.book(FIRST, 1, hours, hours * RATE)
    service_key = stand.open_access(number, image="busybox")
    stand.shop.site.advance_to(stand.shop.market.rental(number).booking.start)
    stand.wait_for_state(number, "ready")
    return number, service_key


def test_extend__a_lease__keeps_its_shell_and_files_past_the_old_end(stand, node, renter, stranger, sledger):
    number, service_key = renter.lease(seconds=600)
    old_end, extend = end_of(stand, number), ("extend", number, "--node", stand.url, "--yes", "--for")
    with shell(stand, renter.sign_in(number, service_key)) as socket:
        ask(socket, "kept=work")
        refusals = {
            "above --max-rate": ("20m", "--max-rate", "0.50", *renter.signing),
            "at most 21,600 seconds": ("7h", *renter.signing),
            f"is rented by {renter.address}": ("20m", *stranger.signing),
        }
        for reason, words in refusals.items():
            refused = sledger(*extend, *words)
            assert (refused.code, reason in refused.err) == (2, True), refused.err

        extended = sledger(*extend, "20m", *renter.signing, "--json")

        assert (end_of(stand, number), extended.json["escrowUsd"]) == (old_end + 1200, "0.399600")
        stand.shop.site.advance_to(old_end + 600)
        wait_for(lambda: renter.sign_in(number, service_key), "a sign-in")
        assert ask(socket, "echo $kept") == "work"
        stand.shop.site.advance_to(old_end + 1200)
        assert ending(socket) == "booking ended"
    assert "is over" in sledger(*extend, "20m", *renter.signing).err
    stand.wait_for_free_gpus(4)


def test_extend__empty_vault_and_an_escrow_that_rounds_up__deposits_enough(stand, node, stranger, sledger):
    stand.shop.provider.set_offer(SITE, MODEL, Policy(16, 1003, 1003))
    number, _ = stranger.lease(seconds=1800)

    extended = sledger("extend", number, "--node", stand.url, "--yes", "--for", "30m", *stranger.signing)

    stand.shop.provider.set_offer(SITE, MODEL, Policy(16, RATE, RATE))
    assert (extended.code, stand.shop.market.lease(number).escrow) == (0, 1003), extended.err
    stranger.party.end_lease(number)


def test_extend__an_earlier_run_ended_in_doubt__does_not_pay_twice(stand, node, renter, sledger):
    shop, (number, _) = stand.shop, renter.lease(seconds=600)
    quote = shop.provider.quote_lease(renter.address, FIRST, 1, "busybox", 60, extending=number)
    call = shop.market.leases.functions.extend(
        number, (quote.renter, *quote.signed_values()), quote.signature
    )
    Wallet(shop.node, renter.key).send(call, "Extend", f"sledger extend {number} 60", is_reported=False)

    again = sledger("extend", number, "--node", stand.url, "--yes", "--for", "1m", *renter.signing)

    assert (again.code, shop.market.lease(number).duration) == (0, 660), again.err
    renter.party.end_lease(number)


def test_rental__extended_while_the_node_cannot_see_the_chain__keeps_its_workspace(
    stand, renter, monkeypatch
):
    with link(stand.shop.site.rpc) as rpc:
        stand.configure(rpc=rpc.url)
        with stand.in_this_process():
            number, service_key = rented(stand, renter, 1)
            with shell(stand, renter.sign_in(number, service_key)) as socket, monkeypatch.context() as patch:
                ask(socket, "echo work >work")
                rpc.state = "down"
                renter.party.extend_rental(number, 1, RATE)
                now = Watch.now
                patch.setattr(Watch, "now", lambda watch: now(watch) + HOUR + 60)
                assert ending(socket) == "booking ended"
                wait_for(lambda: "chain:" in stand.problems(), "the node to miss the chain")
            stand.shop.site.advance_to(end_of(stand, number) - 600)
            rpc.state = "up"

            stand.wait_for_state(number, "ready")
            with shell(stand, renter.sign_in(number, service_key)) as socket:
                assert ask(socket, "cat work") == "work"
                stand.shop.site.advance_to(end_of(stand, number))
                assert ending(socket) == "booking ended"


def test_watch__rental_extended_just_before_its_end__leaves_no_gap(stand, renter, monkeypatch):
    shop, watch = stand.shop, Watch(SITE, [FIRST])
    booking = shop.market.rental(renter.party.book(FIRST, 1, 1, RATE)).booking
    watch.look(shop.contracts, [])
    assert not watch.is_due(30)
    renter.party.extend_rental(booking.id, 1, RATE)

    monkeypatch.setattr(watch, "now", lambda: booking.end + 1)

    assert (list(watch.live()), watch.is_due(30)) == ([workspace_name(booking)], True)
    watch.look(shop.contracts, [])
    assert (watch.find(booking.id).end, watch.is_due(30)) == (booking.end + HOUR, False)
    shop.provider.end_rental(booking.id)


@pytest.mark.parametrize("by", ["renter", "provider"])
def test_rental__ended_early__loses_its_shell_and_workspace(stand, node, renter, by):
    stand.shop.provider.set_offer(SITE, MODEL, Policy(16, RATE, RATE), notice_hours=0)
    number, service_key = rented(stand, renter, 2)
    with shell(stand, renter.sign_in(number, service_key)) as socket:
        ask(socket, "true")

        (renter.party.cancel_rental if by == "renter" else stand.shop.provider.end_rental)(number)

        assert ending(socket) == "booking ended"
    wait_for(lambda: stand.launcher.has_destroyed(number), "the workspace to go")


def test_rental__new_meter_key__ends_and_the_doctor_says_to_vouch(stand, node, renter, sledger):
    shop, (number, _), key = stand.shop, rented(stand, renter, 2), new_key().address
    from_hour = shop.market.rental(number).booking.start + HOUR
    change = shop.contracts.registry.functions.setMeterKey(pack_id(FIRST), key, from_hour)
    shop.site.chain.send(change, shop.keys["governance"])

    shop.site.advance_to(from_hour + 1)

    wait_for(lambda: stand.launcher.has_destroyed(number), "the workspace to go")
    rental = shop.market.rental(number)
    assert (rental.ending, rental.penalty) == ("listing changed", 0)
    doctor = sledger("node", "doctor", "--config", stand.config)
    assert (doctor.code, key in doctor.out, f"sledger bond vouch {SITE}" in doctor.out) == (1, True, True)
    shop.provider.vouch(SITE)
    assert sledger("node", "doctor", "--config", stand.config).code == 0


def test_evidence__close_to_its_deadline__shows_in_health_and_metrics(stand):
    shop = stand.shop
    shop.lease(600)
    hours = (hour for due in shop.market.due(list(shop.market.newest_first())) for hour in due.hours)
    deadline = min(hours, default=shop.node.time() // HOUR * HOUR) + HOUR + 7 * DAY
    shop.site.advance_to(deadline - DAY)
    with reserved_port() as port:
        stand.configure(monitor=f"127.0.0.1:{port}")
        with stand.in_this_process():
            wait_for(lambda: "will soon lose" in stand.problems(), "the warning")
            health, metrics = (
                requests.get(f"http://127.0.0.1:{port}/{path}", timeout=60) for path in ("health", "metrics")
            )

    values = dict(line.rsplit(" ", 1) for line in metrics.text.splitlines() if line.startswith("sledger"))
    assert (health.status_code, "sledger meter tallies" in health.text) == (503, True)
    assert float(values["sledger_keeper_deadline_timestamp_seconds"]) == deadline
    assert values['sledger_node_failing{task="evidence"}'] == "1.0"
