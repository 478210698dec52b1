import json
from dataclasses import replace

import pytest
from sledger.custodian.outages import Outages
from sledger.custodian.store import Store

from sledger.audit import Verifier
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import hour_folder
from sledger.custodian.custodian import ForeignRootError
from sledger.custodian.tenancies import end_tenancy
from sledger.demo.site import SITE
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.ids import pack_id
from sledger.protocol.listings import Summary
from tests.support.programs import closed_port


@pytest.fixture
def running(site):
    with site.custodian() as running:
        yield running


@pytest.fixture
def custodian(running):
    return running[0]


@pytest.fixture
def meter(site, running):
    return lambda hour: site.meter_hour(hour, running[1])


def step(site, custodian, hours, seconds=0):
    site.advance_to(site.hour_start(hours) + seconds)
    return custodian.step(site.now)


def govern(site, name, *arguments):
    site.chain.node.send(site.contracts.registry.functions[name](*arguments), site.governance)


def record(site, hour, machine="SIM-0001"):
    return json.loads(
        (hour_folder(site.bundles, SITE, site.hour_start(hour)) / f"{machine}.json").read_text()
    )


def verify(site, hour):
    return Verifier(site.deployment, site.rpc, bundles=site.bundles).site_hour(SITE, site.hour_start(hour))


def fail_to_publish(site, custodian):
    """Leaves hour 0 frozen and signed, and not posted."""
    with closed_port() as port, pytest.raises(UnreachableError, match="Kubo"):
        step(site, replace(custodian, kubo=Kubo(f"http://127.0.0.1:{port}")), 1, 120)


def test_step__every_meter_has_ended_the_hour__posts_at_the_top_and_not_before(site, custodian, meter):
    meter(0)

    assert not step(site, custodian, 1, -100)
    assert step(site, custodian, 1)
    assert not step(site, custodian, 1)
    assert verify(site, 0).valid


def test_step__silent_meters__get_empty_records_after_the_grace(site, custodian):
    assert not step(site, custodian, 1, 60)
    assert step(site, custodian, 1, 120)
    assert (record(site, 0)["samples"], record(site, 0)["grossUsdc"]) == (0, "0")


def test_step__own_clock_far_ahead_of_the_chain__closes_nothing(site, custodian):
    assert not custodian.step(site.hour_start(5))
    assert not custodian.store.is_frozen(site.first_hour)


def test_step__after_its_own_outage__waits_for_the_meters_and_posts_late_but_whole(site, custodian, meter):
    custodian.drain_until = site.hour_start(3) + 300
    assert not step(site, custodian, 3)
    meter(0)

    assert step(site, custodian, 3, 10)
    assert record(site, 0)["samples"] == 60
    assert (verify(site, 0).valid, verify(site, 0).checks[0].status) == (True, "warning")


def test_step__kubo_down__posts_nothing_and_a_retry_keeps_the_frozen_content(site, custodian, meter):
    fail_to_publish(site, custodian)
    frozen = record(site, 0)
    assert site.contracts.ledger.next_hour(SITE) == site.first_hour
    meter(0)

    assert step(site, custodian, 1, 200)
    assert record(site, 0) == frozen
    assert custodian.store.chain("SIM-0001", site.first_hour, site.meter_keys[0].address).head.length == 60


def test_step__key_rotated_mid_close__signs_the_same_content_again(site, custodian, meter):
    meter(0)
    fail_to_publish(site, custodian)
    before = record(site, 0)
    end_tenancy(custodian.contracts_file, "tenant-b", site.hour_start(1))
    custodian.contracts_file.write_text(custodian.contracts_file.read_text().replace('"0.90"', '"9.00"'))
    govern(site, "nameKey", pack_id(SITE), site.keys[1].address)

    assert step(site, custodian, 1, 200)
    assert {name for name, value in record(site, 0).items() if value != before[name]} == {
        "custodian",
        "signature",
    }
    assert verify(site, 0).valid


def test_step__reorg_drops_the_post__posts_the_same_hour_again(site, custodian, meter):
    meter(0)
    request = site.chain.node.web3.manager.request_blocking
    snapshot = request("evm_snapshot", [])
    step(site, custodian, 1)
    first = site.contracts.ledger.hour(SITE, site.first_hour).summary
    custodian.step(site.now)
    request("evm_revert", [snapshot])

    assert step(site, replace(custodian), 1, 30)
    assert site.contracts.ledger.hour(SITE, site.first_hour).summary == first


def test_step__root_that_it_did_not_build__raises_the_alarm_until_that_hour_is_void(site, custodian, meter):
    site.advance_to(site.hour_start(1))
    site.contracts.ledger.post_hour(
        SITE, site.first_hour, Summary(b"\1" * 32, b"\1" * 32, 2, 0, 0, 0), site.keys[0]
    )
    meter(1)
    for _ in range(2):
        with pytest.raises(ForeignRootError, match="ALARM"):
            step(site, custodian, 2)
    govern(site, "revokeKey", site.keys[0].address, 0)
    govern(site, "nameKey", pack_id(SITE), site.keys[1].address)

    assert step(site, custodian, 2, 10)
    assert verify(site, 1).valid


def test_step__database_lost__knows_its_hours_by_their_bundles(site, custodian, meter, tmp_path):
    meter(0)
    step(site, custodian, 1)
    restored = replace(custodian, store=Store(tmp_path / "new.db", site.contracts.domain, SITE))

    assert step(site, restored, 2, 120)
    assert verify(site, 1).valid


def test_outages__start_pause_or_failed_write__each_count_once():
    now = 1000
    outages = Outages(lambda: now)

    def recovering():
        with outages.stepping() as recovering:
            return recovering

    assert [recovering(), recovering()] == [True, False]
    now += 31
    assert [recovering(), recovering()] == [True, False]
    with pytest.raises(UnreachableError), outages.storing():
        raise UnreachableError
    assert [recovering(), recovering()] == [True, False]


def test_step__contracts_file_broken__closes_nothing_rather_than_bill_nothing(site, custodian, meter):
    meter(0)
    good = custodian.contracts_file.read_text()
    custodian.contracts_file.write_text("")
    with pytest.raises(InputError, match="version: it is missing"):
        step(site, custodian, 1)
    custodian.contracts_file.write_text(good)

    assert step(site, custodian, 1, 10)
    assert record(site, 0)["grossUsdc"] == "6840000"


def test_step__contract_has_ended__its_holder_is_not_billed(site, custodian, meter):
    end_tenancy(custodian.contracts_file, "tenant-a", site.hour_start(1))
    for hour in (0, 1):
        meter(hour)
        step(site, custodian, hour + 1)

    assert [record(site, hour)["gpuSeconds"] for hour in (0, 1)] == [27_360, 0]


def test_step__key_suspended__says_so_and_closes_nothing(site, custodian):
    govern(site, "suspendKey", pack_id(SITE))

    with pytest.raises(SledgerError, match="is suspended"):
        step(site, custodian, 2)
    assert not custodian.store.is_frozen(site.first_hour)


def test_step__no_gas__names_the_address_to_fund(site, custodian):
    site.chain.node.web3.manager.request_blocking("anvil_setBalance", [site.keys[0].address, "0x0"])

    with pytest.raises(SledgerError, match=f"{site.keys[0].address} cannot pay for gas"):
        step(site, custodian, 2)


def test_step__machines_come_and_go__counts_follow_down_to_an_empty_hour(site, custodian):
    govern(
        site,
        "enrolMachines",
        pack_id(SITE),
        [(pack_id("new"), 1, site.hour_start(1), site.operator.address, "", [])],
    )
    for machine, last in (("SIM-0001", 0), ("SIM-0002", 1), ("new", 1)):
        govern(site, "retireMachine", pack_id(machine), site.hour_start(last))

    assert [step(site, custodian, 3, 120) for _ in range(4)] == [True, True, True, False]
    assert [(verify(site, hour).valid, len(verify(site, hour).records)) for hour in range(3)] == [
        (True, 2),
        (True, 2),
        (True, 0),
    ]
    assert int(record(site, 1, "new")["prevHash"], 16) == 0
