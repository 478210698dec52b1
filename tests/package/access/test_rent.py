"""The renter's commands, against a node's own process. test_guests.py has those that need a real guest."""

from itertools import chain

from sledger.chain.wallet import Wallet
from tests.package.access.stand import RENT
from tests.support.market import FIRST, RATE, SECOND
from tests.support.programs import wait_for


def test_rent__a_command__gives_its_output_and_status_and_ends_the_lease(stand, node, renter):
    ended = renter.run(*RENT, *renter.signing, "--", "tr a-z A-Z; echo oops >&2; exit 3", given=b"work")

    assert (ended.returncode, ended.stdout, "oops\n" in ended.stderr) == (3, b"WORK", True), ended.stderr
    booking = stand.shop.market.lease(stand.shop.market.booking_count()).booking
    assert 0 < booking.start <= booking.end <= stand.shop.node.time()
    wait_for(lambda: not stand.launcher.workspaces(), "the workspace to go")


def test_rent__an_earlier_run_left_its_lease_in_doubt__cancels_that_lease(stand, node, renter, monkeypatch):
    shop = stand.shop
    monkeypatch.setenv("XDG_CONFIG_HOME", str(renter.settings))
    quote = shop.provider.quote_lease(renter.address, SECOND, 1, "busybox", 60)
    opening = shop.market.leases.functions.open((quote.renter, *quote.signed_values()), quote.signature)
    receipt = Wallet(shop.node, renter.key).send(opening, "Lease", "sledger rent", is_reported=False)

    ended = renter.run(*RENT, *renter.signing, "--", "true")

    assert (ended.returncode, shop.market.lease(shop.market.booked_in(receipt)).state) == (0, "cancelled")
    wait_for(lambda: not stand.launcher.workspaces(), "the workspace to go")


def test_rent__what_cannot_be_had__says_why_and_spends_nothing(stand, node, renter, sledger):
    before = stand.shop.market.booking_count(), stand.shop.market.balance(renter.address)
    refusals = {
        ("--memory", "80GB"): "The largest GPU here has 48 GiB",
        ("--image", "\x1b[2Jwindows"): "Choose from ['busybox', 'driverless']",
        ("--gpus", 5): "No machine has more than 4",
        ("--for", "7h"): "at most 21,600 seconds",
        ("--max-rate", "0.50"): "above --max-rate",
        ("--node", f"http://127.0.0.1:{stand.port}"): "not an IP address",
        ("--node", "http://gpus.example.com"): "need https://",
    }
    usual = {"--node": stand.url, "--image": "busybox", "--for": "30m", "--memory": "40GB"}

    for change, reason in refusals.items():
        options = chain.from_iterable((usual | dict([change])).items())
        result = sledger("rent", "--yes", *renter.signing, *options)
        assert (result.code, reason in result.err, "\x1b" in result.err) == (2, True, False), result.err

    assert (stand.shop.market.booking_count(), stand.shop.market.balance(renter.address)) == before
    (offer,) = sledger("gpus", "--node", stand.url, "--json").json["offers"]
    assert offer.items() >= {"machineId": FIRST, "rateUsd": "0.799200", "simulated": True}.items()


def test_rent__audited_hours__shows_the_price_index(stand, renter, sledger):
    site, index = stand.shop.site, stand.folder / "index.db"
    if site.contracts.ledger.next_hour("SIM-1") == site.first_hour:
        stand.shop.lease(600, SECOND)
        stand.shop.meter(0, 5)
    sledger("audit", "SIM-1", "--bundles", site.bundles, "--index", index, *site.options)
    stand.configure(index="index.db")

    with stand.process():
        wait_for(lambda: any(offer["indexUsdcPerGpuHour"] for offer in stand.offers()), "the index")
        rent = *RENT, "--node", stand.url, *renter.signing, "--max-rate", 0
        assert "$0.7992, according to the provider" in sledger(*rent).err
        assert "$0.7992 by your own audit" in sledger(*rent, "--index", index).err


def test_rental__gives_a_shell_in_its_term_and_at_no_other_time(stand, node, renter):
    number = renter.party.book(FIRST, 1, 1, RATE)
    booking, again = stand.shop.market.rental(number).booking, ("shell", number, "--wallet", renter.address)
    assert "give one of ['busybox'" in renter.run("access", "open", number, *renter.wallet).stderr
    renter.run("access", "open", number, "--image", "busybox", *renter.wallet)
    renter.run("passkey", "add", *renter.wallet)
    wait_for(lambda: "term starts" in stand.workspace(number).detail, "the workspace")
    assert "starts at" in renter.run(*again, "--", "true").stderr

    stand.shop.site.advance_to(booking.start)
    stand.wait_for_state(number, "ready")
    with renter.command(*again, "--", "echo in >&2; sleep 1000") as visit:
        visit.follow_links_until(lambda: visit.said.endswith("in\n"))
        stand.shop.site.advance_to(booking.end)
        assert (visit.process.wait(60), "The booking has ended" in visit.said) == (2, True)
    wait_for(lambda: not stand.launcher.workspaces(), "the workspace to go")
