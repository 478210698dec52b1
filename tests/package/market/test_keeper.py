import json
import shutil

import pytest

from sledger.bundles.kubo import Kubo
from sledger.bundles.sources import Folder, bundle_limits
from sledger.chain import sending
from sledger.chain.fees import GWEI
from sledger.demo.site import SITE
from sledger.demo.workload import gpu_uuids
from sledger.errors import UnreachableError
from sledger.market.keeper import Keeper
from sledger.protocol.fields import pack_id
from sledger.protocol.units import DAY, HOUR
from tests.support.market import FIRST, FUNDS, RATE, SECOND
from tests.support.programs import BIN, running


def wait(shop, seconds):
    shop.site.advance_to(shop.site.now + seconds)


def test_stop_charge__the_other_party_ends_the_lease_just_before__is_no_failure(shop, monkeypatch):
    lease, estimate = shop.lease(600, ready=False), sending.gas_limit

    def lose_the_race(*given):
        gas = estimate(*given)
        monkeypatch.setattr(sending, "gas_limit", estimate)
        shop.provider.end_lease(lease)
        return gas

    monkeypatch.setattr(sending, "gas_limit", lose_the_race)
    shop.renter.stop_charge(lease)

    eth = shop.node.web3.eth
    assert eth.get_transaction_receipt(eth.get_block("latest")["transactions"][0])["status"] == 0
    assert shop.market.lease(lease).state == "cancelled"


def test_round__never_ready__expires_the_lease_on_time_even_if_no_block_came(shop):
    lease = shop.lease(600, ready=False)
    wait(shop, 500)
    assert shop.keep() == []
    shop.node.web3.manager.request_blocking("evm_increaseTime", [160])

    assert (shop.keep(), shop.keep()) == (["Expire lease 1"], [])
    assert (shop.market.lease(lease).state, shop.market.balance(shop.renter.address)) == (
        "expired",
        (FUNDS, 0),
    )


def test_round__meter_saw_a_faulty_gpu_and_then_stopped__charges_only_the_good_minutes(shop):
    lease = shop.lease(1200)
    shop.metering.run_until(0, 5)
    shop.metering.run_until(0, 8, faulty=gpu_uuids(0)[:1])
    shop.meter(0, 13)

    shop.keep()

    assert shop.market.lease(lease)[1:4] == ("settled", 1200, 600)
    assert shop.market.balance(shop.renter.address) == (FUNDS - RATE // 6, 0)


def test_round__site_stops_posting__gives_everything_back_hour_by_hour(shop):
    lease, rental = shop.lease(2 * HOUR), shop.renter.book(SECOND, 2, 10, FUNDS)
    wait(shop, DAY + HOUR)
    assert shop.keep() == ["Settle lease 1", "Free the GPUs of rental 2"]
    assert shop.keep() == []
    wait(shop, 3 * HOUR)

    assert shop.keep() == ["Settle lease 1", "Settle rental 2"]

    assert shop.market.lease(lease).charged == 0
    assert shop.market.verdicts(shop.market.rental(rental)) == ["missed"] * 3 + ["closed"] * 7
    assert shop.market.balance(shop.renter.address) == (FUNDS, 0)


def test_round__key_revoked__sends_no_evidence_from_the_void_hour(shop):
    lease = shop.lease(120)
    shop.meter(0, 3)
    shop.site.chain.send(
        shop.contracts.registry.functions.revokeKey(shop.site.keys[0].address, 0), shop.site.governance
    )

    assert shop.keep() == ["Free the GPUs of lease 1"]
    wait(shop, DAY)
    assert (shop.keep(), shop.market.lease(lease).charged) == (["Settle lease 1"], 0)


def test_keep__one_record_is_missing_and_one_is_changed__proves_the_rest_and_those_once_mended(
    sledger, shop, tmp_path
):
    shop.lease(120), shop.lease(120, SECOND)
    shop.meter(0, 3)
    copy = shutil.copytree(shop.site.bundles, tmp_path / "copy")
    record = copy / SITE / "2026-09-27T12" / f"{FIRST}.json"
    genuine, command = (
        record.read_text(),
        ("market", "keep", SITE, "--bundles", copy, *shop.signing("stranger")),
    )

    record.unlink()
    missing = sledger(*command)
    record.write_text(json.dumps(json.loads(genuine) | {"energyWh": 1}))
    changed = sledger(*command)
    record.write_text(genuine)

    assert (missing.code, "Prove 2026-09-27T12 of lease 2: done" in missing.out) == (2, True)
    assert (changed.code, "does not verify the record: WrongSigner" in changed.err) == (2, True)
    assert (sledger(*command).code, sledger(*command).out) == (0, "Nothing to do.\n")
    assert [shop.market.lease(number).seconds for number in (1, 2)] == [120, 120]


def test_keep__following_through_a_gateway__proves_an_hour_once_it_is_posted(shop, kubo, tmp_path):
    command = [BIN / "sledger", "market", "keep", SITE, "--bundles", kubo.gateway, *shop.signing("stranger")]
    with running([*command, "--follow", "--every", "0.2"], tmp_path / "keeper.log") as keeper:
        keeper.wait_for_log("until stopped")
        shop.lease(120)
        shop.meter(0, 3)
        Kubo(kubo.api).publish(shop.site.bundles / SITE / "2026-09-27T12", bundle_limits(2))

        keeper.wait_for_log("Prove 2026-09-27T12 of lease 1: done")

        assert (keeper.stop(), shop.market.lease(1).state) == (0, "settled")


def test_round__for_another_renter__sends_nothing(shop):
    shop.lease(600, ready=False)
    wait(shop, HOUR)
    key = shop.keys["stranger"]

    assert list(Keeper(shop.contracts, key, SITE, Folder(shop.site.bundles), key.address).round()) == []
    assert shop.keep() == ["Expire lease 1"]


def test_round__a_reorg_undoes_its_work__does_it_again(shop):
    shop.lease(600, ready=False)
    wait(shop, HOUR)
    snapshot = shop.node.web3.manager.request_blocking("evm_snapshot", [])
    assert (shop.keep(), shop.keep()) == (["Expire lease 1"], [])

    shop.node.web3.manager.request_blocking("evm_revert", [snapshot])

    assert shop.keep() == ["Expire lease 1"]


def test_round__gas_costs_more_than_it_collects__sends_nothing_until_it_is_cheap(shop):
    shop.lease(120)
    shop.meter(0, 3)

    def keep_at(gwei):
        shop.node.ask("anvil_setNextBlockBaseFeePerGas", hex(gwei * GWEI))
        shop.node.ask("evm_mine")
        return shop.keep()

    with pytest.raises(sending.FeeCapError, match="max_fee_gwei = 5"):
        keep_at(6)
    assert shop.node.web3.eth.get_transaction_count(shop.keys["stranger"].address) == 0
    assert keep_at(1) == ["Prove 2026-09-27T12 of lease 1"]


def test_round__bookings_that_the_bond_does_not_list__are_found_a_page_at_a_time(shop, monkeypatch):
    monkeypatch.setattr("sledger.market.keeper._SWEPT_IN_A_ROUND", 1)
    monkeypatch.setattr("sledger.chain.market.Market.covered", lambda *_: ())
    shop.lease(600, ready=False), shop.lease(600, ready=False)
    wait(shop, HOUR)

    rounds = [[step.description for step in shop.keeper.round(thorough=False)] for _ in range(3)]

    assert rounds == [["Expire lease 2"], ["Expire lease 1"], []]


def test_covered__some_bookings_have_closed__gives_the_open_ones_across_pages(shop, monkeypatch):
    monkeypatch.setattr("sledger.chain.market._PAGE", 2)
    leases = [shop.lease(600, ready=False) for _ in range(5)]
    for number in leases[1:3]:
        shop.renter.end_lease(number)

    assert [each.id for each in shop.market.covered(shop.market.bond(SITE))] == [5, 4, 1]


def test_round__a_transaction_from_another_program_is_not_mined__sends_none(shop):
    shop.lease(600, ready=False)
    wait(shop, HOUR)
    web3, address = shop.node.web3, shop.keys["stranger"].address
    web3.manager.request_blocking("evm_setAutomine", [False])
    web3.manager.request_blocking("anvil_impersonateAccount", [address])
    web3.eth.send_transaction({"from": address, "to": address})

    with pytest.raises(UnreachableError, match="is not mined yet"):
        shop.keep()


def test_round__operator_replaced__brings_the_former_bond_back_to_its_owner(shop):
    replace = shop.contracts.registry.functions.setOperator(pack_id(SITE), shop.renter.address)
    shop.site.chain.send(replace, shop.site.governance)

    assert (shop.keep(), shop.keep()) == (["Evict the former operator's bond"], [])
    wait(shop, 8 * DAY + HOUR)
    assert shop.keep() == ["Free what has left the bond"]

    assert (shop.market.balance(shop.provider.address), list(shop.market.standing_offers())) == (
        (FUNDS, 0),
        [],
    )
