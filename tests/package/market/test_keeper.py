import json
import re
import shutil
from contextlib import closing
from dataclasses import replace
from math import inf

import pytest
import requests

from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import samples_file
from sledger.bundles.sources import Folder, bundle_limits
from sledger.chain import sending
from sledger.chain.fees import GWEI
from sledger.demo.site import SITE
from sledger.demo.workload import gpu_uuids, machine_id
from sledger.errors import SledgerError, UnreachableError
from sledger.market import keeper
from sledger.market.keeper import Keeper
from sledger.meter.buffer import Buffer
from sledger.protocol.codec import encode
from sledger.protocol.fields import pack_id
from sledger.protocol.tallies import TallyFile
from sledger.protocol.units import DAY, HOUR, MINUTE, hour_of
from tests.support.guides import follow, in_this_process
from tests.support.market import FIRST, FUNDS, RATE, SECOND
from tests.support.programs import BIN, running, wait_for
from tests.support.shared import ROOT
from tests.support.sites import edit_json, write_keystore


def wait(shop, seconds):
    shop.site.advance_to(shop.site.now + seconds)


def quick_round(shop):
    """As a keeper that follows makes it."""
    return shop.keep(thorough=False)


@pytest.fixture
def keep(sledger, shop):
    return lambda *options: sledger("market", "keep", SITE, *options, *shop.signing("stranger"))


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


def test_round__meter_signs_nothing__gives_everything_back_hour_by_hour_after_seven_days(shop):
    lease, rental = shop.lease(2 * HOUR), shop.renter.book(SECOND, 2, 10, FUNDS)
    wait(shop, 7 * DAY)
    assert (shop.keep(), shop.keep()) == (["Settle lease 1", "Settle rental 2"], [])
    assert shop.market.balance(shop.renter.address).locked == 22 * RATE
    wait(shop, 3 * HOUR)

    assert shop.keep() == ["Settle lease 1", "Settle rental 2"]

    assert (shop.market.lease(lease).state, shop.market.lease(lease).charged) == ("settled", 0)
    assert shop.market.verdicts(shop.market.rental(rental)) == ["missed"] * 2 + ["pending"] * 8


def test_round__an_hour_is_void__still_claims_its_tallies(shop):
    lease = shop.lease(120)
    shop.meter(0, 3)
    shop.govern("revokeKey", shop.site.keys[0].address, 0)

    assert (shop.keep(), shop.market.lease(lease).seconds) == (["Claim lease 1"], 120)


def test_round__a_lease_ends__is_claimed_in_the_round_after_its_hour_is_posted(shop):
    shop.lease(120)
    assert quick_round(shop) == []
    shop.meter(0, 3, post=False)
    assert (quick_round(shop), quick_round(shop)) == (["Settle lease 1"], [])

    shop.metering.post()

    assert (quick_round(shop), quick_round(shop)) == (["Claim lease 1"], [])


def test_keep__now__claims_a_rentals_hour_without_waiting_for_the_day(keep, shop):
    rental = shop.renter.book(FIRST, 1, 48, FUNDS)
    shop.meter(1, 59)

    assert keep("--bundles", shop.site.bundles).out == "Nothing to do.\n"
    assert keep("--bundles", shop.site.bundles, "--now").out.startswith("Claim rental 1: done")

    assert shop.market.offer_fields(next(shop.market.offers()))["settledHours"] == 1
    assert shop.market.rental(rental).paid == RATE


def test_round__a_file_is_missing_or_changed__claims_the_rest_and_that_once_it_is_mended(shop):
    shop.lease(120), shop.lease(120, SECOND)
    shop.meter(0, 3)
    file = shop.site.bundles / SITE / "2026-09-27T12" / samples_file(FIRST)
    genuine = file.read_text()
    (tally,) = json.loads(genuine)["tallies"]

    file.unlink()
    missing, _, claimed = shop.keeper.round(thorough=False)
    file.write_text(json.dumps(json.loads(genuine) | {"tallies": [tally | {"gpuMinutes": [60]}]}))
    (changed,) = shop.keeper.round(thorough=False)
    file.write_text(genuine)

    assert (missing.description, f"{FIRST}.json: cannot read it" in missing.error) == ("Claim lease 1", True)
    assert (claimed.description, "did not sign the tally" in changed.error) == ("Claim lease 2", True)
    assert (quick_round(shop), quick_round(shop)) == (["Claim lease 1"], [])
    assert [shop.market.lease(number).seconds for number in (1, 2)] == [120, 120]


def test_round__a_rentals_bundle_is_out_of_reach__tries_again_in_the_next_round(shop):
    shop.renter.book(FIRST, 1, 1, FUNDS)
    shop.meter(1, 59)
    hidden = (folder := shop.site.bundles / SITE / "2026-09-27T13").rename(shop.folder / "hidden")
    assert [bool(step.error) for step in shop.keeper.round(thorough=False)] == [True, False]

    hidden.rename(folder)

    assert quick_round(shop) == ["Claim rental 1"]


def export(shop, number):
    """What `sledger meter tallies` would write for that machine's last hour."""
    domain, path = shop.contracts.domain, shop.folder / f"tallies{number}.json"
    with closing(
        Buffer(shop.folder / "scratch" / f"{machine_id(number)}.db", domain, machine_id(number))
    ) as buffer:
        tallies = buffer.undelivered(hour_of(shop.site.now) - HOUR).tallies
    path.write_bytes(encode(TallyFile(1, domain.chain_id, domain.ledger, tallies)))
    return path


def test_keep__custodian_is_gone__claims_from_the_meters_files_and_names_a_wrong_one(keep, shop):
    shop.lease(120), shop.lease(120, SECOND)
    shop.meter(0, 3, post=False)
    first, second = export(shop, 0), export(shop, 1)
    edit_json(foreign := shutil.copy(first, shop.folder / "foreign.json"), chainId=1)
    assert "give --bundles, --kubo or --tallies" in keep().err

    result = keep(*(word for path in (first, foreign, "absent.json", second) for word in ("--tallies", path)))

    assert (result.code, result.out.partition(":")[0]) == (2, "Claim leases 1, 2")
    assert "foreign.json: ledger: it is of another deployment" in result.err
    assert "absent.json: cannot read it" in result.err
    assert [shop.market.lease(number).seconds for number in (1, 2)] == [120, 120]


def test_guide__runs(sledger, shop, monkeypatch):
    shop.lease(120)
    shop.meter(0, 3)
    monkeypatch.chdir(shop.folder)
    for name in ("keeper", "challenger"):
        write_keystore(shop.folder / f"{name}.json", shop.keys["stranger"])
    for name, value in (
        ("DEPLOYMENT", "deployment.json"),
        ("RPC", shop.site.rpc),
        ("PASSWORD_FILE", "password.txt"),
    ):
        monkeypatch.setenv(f"SLEDGER_{name}", value)
    names = {"0xRENTER": shop.renter.address, ":8713": ":0"}

    def lose_the_custodian():
        shop.lease(120), shop.lease(120, SECOND)
        shop.meter(1, 6, post=False)
        names.update({f"machine-{number + 1}.json": export(shop, number) for number in range(2)})

    before, prints = {"--tallies": lose_the_custodian}, {"--renter": "Nothing to do."}
    follow("keeper.md", in_this_process(sledger), names, before, prints=prints)

    assert [shop.market.lease(number).seconds for number in (1, 2, 3)] == [120] * 3


def test_round__custodians_key_is_suspended__claims_from_the_file_that_it_leaves(shop):
    shop.renter.book(FIRST, 1, 1, FUNDS)
    shop.govern("suspendKey", pack_id(SITE))
    with pytest.raises(SledgerError, match="suspended"):
        shop.meter(1, 59)
    wait(shop, 10 * MINUTE)
    assert quick_round(shop) == ["Settle rental 1"]

    shop.metering._custodian.unpublished.write(shop.site.now)

    assert (quick_round(shop), shop.market.balance(shop.provider.address).free) == (["Claim rental 1"], RATE)


def test_round__machine_retired_and_its_meter_signed_nothing__does_not_miss_it_in_later_bundles(shop):
    shop.lease(120)
    shop.govern("retireMachine", pack_id(FIRST), shop.site.first_hour)
    shop.site.advance_to(shop.site.hour_start(3) + 130)
    shop.metering.post()

    assert (shop.keep(), shop.keep()) == (["Settle lease 1"], [])


def test_round__a_batch_would_take_too_much_gas__is_split(shop, monkeypatch):
    for _ in range(4):
        shop.lease(600, ready=False)
    wait(shop, HOUR)
    gas = shop.market.leases.functions.settleMany([1, 2, 3]).estimate_gas()
    monkeypatch.setattr("sledger.market.keeper._MOST_GAS", gas)

    assert shop.keep() == ["Expire leases 1, 2", "Expire leases 3, 4"]


def test_due__a_page_needs_more_gas_than_a_call_may_have__is_read_in_parts(shop):
    bookings = list(shop.market.bookings([shop.lease(600) for _ in range(8)]))
    wait(shop, HOUR)
    due = shop.market.due(bookings)
    shop.node.web3.manager.request_blocking("evm_setBlockGasLimit", [120_000])
    wait(shop, 1)
    with pytest.raises(SledgerError):
        shop.node.call(shop.market.leases.functions.dueOf([each.id for each in bookings]))

    assert shop.market.due(bookings) == due
    assert all(each.hours for each in due)


def test_round__the_contract_refuses_one_claim__sends_the_others(shop, monkeypatch):
    for _ in range(3):
        shop.lease(120)
    shop.meter(0, 3)
    struct = keeper._struct
    monkeypatch.setattr(
        keeper,
        "_struct",
        lambda of, tally: struct(of, replace(tally, gpu_minutes=(9,)) if of.id == 2 else tally),
    )

    steps = [(step.description, bool(step.error)) for step in shop.keeper.round()]

    assert steps == [("Claim lease 1", False), ("Claim lease 2", True), ("Claim lease 3", False)]


def test_keep__following_through_a_gateway__claims_an_hour_once_it_is_posted(shop, kubo, tmp_path):
    command = [BIN / "sledger", "market", "keep", SITE, "--bundles", kubo.gateway, *shop.signing("stranger")]
    with running([*command, "--follow", "--every", "0.2"], tmp_path / "keeper.log") as process:
        process.wait_for_log("until stopped")
        shop.lease(120)
        shop.meter(0, 3)
        Kubo(kubo.api).publish(shop.site.bundles / SITE / "2026-09-27T12", bundle_limits(2))

        process.wait_for_log("Claim lease 1: done")

        assert (process.stop(), shop.market.lease(1).state) == (0, "settled")


def test_keep__an_hour_has_no_tally__warns_two_days_before_its_deadline(keep, shop):
    shop.lease(120)
    shop.site.bundles.mkdir()
    shop.site.advance_to(shop.site.hour_start(1) + 5 * DAY - MINUTE)
    assert "Warning" not in keep("--bundles", shop.site.bundles).err
    wait(shop, 2 * MINUTE)

    result = keep("--bundles", shop.site.bundles)

    assert "2026-09-27T12 of booking 1, which can be claimed until 2026-10-04T13:00:00Z" in result.err
    assert "--monitor goes with --follow" in keep("--bundles", "bundles", "--monitor", "127.0.0.1:0").err


def test_keep__monitored_and_out_of_gas_near_a_deadline__is_unhealthy_until_it_has_claimed(shop, tmp_path):
    shop.lease(120)
    shop.meter(0, 3)
    wait(shop, 6 * DAY)
    shop.node.ask("anvil_setBalance", address := shop.keys["stranger"].address, "0x0")
    command = [
        BIN / "sledger",
        "market",
        "keep",
        SITE,
        "--bundles",
        shop.site.bundles,
        *shop.signing("stranger"),
    ]
    with running(
        [*command, "--follow", "--every", "0.2", "--monitor", "127.0.0.1:0"], tmp_path / "log"
    ) as process:
        url = "http://" + process.wait_for_log(r"Monitoring on ([\d.]+:\d+)")[1]

        def ask(path):
            return requests.get(f"{url}/{path}", timeout=30)

        def metrics():
            return {
                name: float(value)
                for name, value in re.findall(r"(?m)^(sledger_\w+)\S* (\S+)", ask("metrics").text)
            }

        process.wait_for_log("cannot pay for gas")
        gas, deadline = ask("health").json()["problems"]
        assert ("cannot pay for gas" in gas, "will soon lose" in deadline) == (True, True)
        assert list(metrics().values()) == [shop.site.hour_start(1) + 7 * DAY, 1]
        assert set(re.findall(r"sledger_\w+", (ROOT / "ops/keeper-alerts.yml").read_text())) == set(metrics())

        shop.site.chain.fund(address)

        wait_for(lambda: ask("health").ok, "its health")
        assert (list(metrics().values()), shop.market.lease(1).seconds) == ([inf, 0], 120)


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
    assert keep_at(1) == ["Claim lease 1"]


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
    shop.govern("setOperator", pack_id(SITE), shop.renter.address)

    assert (shop.keep(), shop.keep()) == (["Evict the former operator's bond"], [])
    wait(shop, 8 * DAY + HOUR)
    assert shop.keep() == ["Collect the unbonded money"]

    assert (shop.market.balance(shop.provider.address), list(shop.market.standing_offers())) == (
        (FUNDS, 0),
        [],
    )
