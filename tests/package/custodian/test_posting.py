import json
import shutil

import pytest

from sledger.billing.agreements import amend_agreement
from sledger.bundles.kubo import Kubo
from sledger.chain.contracts import Contracts
from sledger.chain.rpc import NodeError
from sledger.custodian import schema
from sledger.custodian.posts import ForeignRootError
from sledger.demo.site import SITE
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.fields import pack_id
from sledger.protocol.listings import Summary
from tests.support.outside import outside
from tests.support.programs import closed_port

FORGED = Summary(b"\1" * 32, b"\1" * 32, 2, 0, 0, 0)


def sign_but_fail_to_publish(rig, hour):
    """Kubo goes down once the hour has closed."""
    rig.site.advance_to(rig.site.hour_start(hour + 1) + 120)
    rig.custodian.post(rig.custodian.look(rig.site.contracts, rig.site.now))
    with closed_port() as port:
        rig.restart([Kubo(f"http://127.0.0.1:{port}")])
        with pytest.raises(UnreachableError, match="did not pin"):
            rig.work(hour + 1, 120)
    rig.restart()


def test_post__every_meter_has_ended_the_hour__posts_at_the_top_and_not_before(rig_on_each_database):
    rig = rig_on_each_database
    rig.meter(0)

    assert [rig.work(1, -30), rig.work(1)] == [0, 1]
    assert rig.verify(0).valid
    assert rig.record(0)["grossUsdc"] == "6840000"


def test_post__one_sled_silent__does_not_delay_the_site(rig):
    rig.meter(0, [0])
    rig.meter(0, [1], range(20))

    assert rig.work(1) == 1
    assert rig.record(0, "SIM-0002")["samples"] == 20


def test_post__a_meter_is_a_minute_behind__is_waited_for_until_the_grace_ends(rig):
    rig.meter(0, [0])
    rig.meter(0, [1], range(59))

    assert [rig.work(1, 100), rig.work(1, 120)] == [0, 1]


def test_post__every_meter_silent__gives_empty_records_after_the_grace(rig):
    assert [rig.work(1, 60), rig.work(1, 120)] == [0, 1]
    assert (rig.record(0)["samples"], rig.record(0)["grossUsdc"]) == (0, "0")


def test_post__own_clock_far_ahead_of_the_chain__closes_nothing(rig, site):
    rig.custodian.catch_up(site.contracts, site.hour_start(5))

    assert not rig.is_frozen(0)


def test_post__after_its_own_outage__waits_for_the_meters_and_posts_late_but_whole(rig, site):
    rig.sample(0)
    site.advance_to(site.hour_start(2))
    rig.restart(drain_seconds=300)
    rig.deliver([0])
    assert rig.work(2, 100) == 0
    rig.deliver([1])

    assert rig.work(2, 110) == 1
    assert rig.record(0, "SIM-0002")["samples"] == 60
    assert (rig.verify(0).valid, rig.verify(0).checks[0].status) == (True, "warning")
    assert [rig.work(2, 250), rig.work(2, 400)] == [1, 2]


def test_post__backlog__goes_in_transactions_of_24_hours(rig, site):
    def sent():
        return site.chain.node.web3.eth.get_transaction_count(site.keys[0].address)

    before = sent()

    assert rig.work(30, 120) == 30
    assert sent() - before == 2


def test_post__kubo_down__posts_nothing_and_a_retry_keeps_the_frozen_content(rig):
    sign_but_fail_to_publish(rig, 0)
    frozen = rig.record(0)
    assert rig.hours_posted == 0
    rig.meter(0)

    assert rig.work(1, 200) == 1
    assert rig.record(0) == frozen
    assert [each["samples"] for each in rig.supplements(1)] == [60, 60]


def test_post__key_rotated_mid_close__signs_the_same_content_again(rig, site):
    rig.meter(0)
    sign_but_fail_to_publish(rig, 0)
    before = rig.record(0)
    site.contracts_file.write_text(site.contracts_file.read_text().replace('"0.90"', '"9.00"'))
    rig.name_next_key()

    assert rig.work(1, 200) == 1
    assert {name for name, value in rig.record(0).items() if value != before[name]} == {
        "custodian",
        "signature",
    }
    assert rig.verify(0).valid


@pytest.mark.parametrize("noticed_after", [60, 3000], ids=["at once", "once pruned"])
def test_post__reorg_drops_it__posts_the_same_bundle_again(rig_on_each_database, site, noticed_after, caplog):
    rig = rig_on_each_database
    rig.meter(0)
    snapshot = rig.anvil("evm_snapshot")
    rig.work(1)
    first = rig.summary(0)
    rig.work(1, noticed_after)
    site.contracts_file.write_text(site.contracts_file.read_text().replace('"0.90"', '"9.00"'))
    rig.anvil("evm_revert", snapshot)

    assert rig.work(1, noticed_after + 10) == 1
    assert rig.summary(0) == first
    assert "left the chain" in caplog.text


def test_post__root_that_it_did_not_build__raises_the_alarm_until_that_hour_is_void(rig, site):
    site.advance_to(site.hour_start(1))
    rig.ledger.post_hour(SITE, site.first_hour, FORGED, site.keys[0])
    rig.meter(1)
    for _ in range(2):
        with pytest.raises(ForeignRootError, match="ALARM"):
            rig.work(2)
        rig.restart()
    rig.govern("revokeKey", site.keys[0].address, 0)
    rig.name_next_key()

    assert rig.work(2, 10) == 2
    assert rig.verify(1).valid


def test_post__reorg_replaces_its_post_with_anothers__raises_the_alarm(rig, site):
    rig.meter(0)
    snapshot = rig.anvil("evm_snapshot")
    rig.work(1)
    rig.anvil("evm_revert", snapshot)
    site.advance_to(site.hour_start(1) + 5)
    rig.ledger.post_hour(SITE, site.first_hour, FORGED, site.keys[0])

    with pytest.raises(ForeignRootError):
        rig.work(1, 10)


def test_post__contracts_file_broken__closes_nothing_rather_than_bill_nothing(rig, site):
    rig.meter(0)
    good = site.contracts_file.read_text()
    site.contracts_file.write_text("")
    with pytest.raises(InputError, match="version: it is missing"):
        rig.work(1)
    site.contracts_file.write_text(good)

    assert rig.work(1, 10) == 1
    assert rig.record(0)["grossUsdc"] == "6840000"


def test_post__contract_has_ended__its_holder_is_not_billed(rig, site):
    amend_agreement(site.contracts_file, "tenant-a", end=site.hour_start(1))
    for hour in (0, 1):
        rig.meter(hour)
        rig.work(hour + 1)

    assert [rig.record(hour)["gpuSeconds"] for hour in (0, 1)] == [27_360, 0]


def test_post__key_suspended__says_so_and_closes_nothing(rig):
    rig.govern("suspendKey", pack_id(SITE))

    with pytest.raises(SledgerError, match="is suspended"):
        rig.work(2)
    assert not rig.is_frozen(0)


def test_post__machines_come_and_go__counts_follow_down_to_an_empty_hour(rig, site):
    new = (pack_id("new"), 1, site.hour_start(1), site.operator.address, "", [])
    rig.govern("enrolMachines", pack_id(SITE), [new])
    for machine, last in (("SIM-0001", 0), ("SIM-0002", 1), ("new", 1)):
        rig.govern("retireMachine", pack_id(machine), site.hour_start(last))

    assert rig.work(3, 120) == 3
    reports = [rig.verify(hour) for hour in range(3)]
    assert [(report.valid, len(report.records)) for report in reports] == [(True, 2), (True, 2), (True, 0)]
    assert int(rig.record(1, "new")["prevHash"], 16) == 0


def test_prune__hour_settled__leaves_only_what_the_next_hour_needs(rig_on_each_database):
    rig = rig_on_each_database
    tables = (schema.samples, schema.chains, schema.entries, schema.builds)
    rig.meter(0)
    rig.work(1)
    rig.work(1, 1700)
    assert [rig.rows(table) for table in tables] == [2, 2, 2, 1]

    rig.work(1, 1900)

    assert [rig.rows(table) for table in tables] == [0, 0, 0, 0]
    rig.meter(1)
    assert rig.work(2) == 2
    assert {check.status for check in rig.verify(1).records[0].checks} == {"passed"}


def test_prune__folder_damaged_meanwhile__writes_it_again_first(rig):
    rig.meter(0)
    rig.work(1)
    (rig.path(rig.hour(0)) / "samples" / "SIM-0001.json").write_text(json.dumps({}))

    rig.work(1, 1900)

    assert (rig.rows(schema.samples), rig.verify(0).valid) == (0, True)


def test_look__node_from_before_a_rotation__is_refused_even_after_a_restart(rig, site):
    site.advance_to(site.hour_start(1))
    block = site.chain.node.head().number
    rig.name_next_key()
    rig.work(1, 300)
    rig.restart()

    with outside(site.rpc, stalled_at=block) as behind, pytest.raises(NodeError, match="is behind"):
        rig.custodian.catch_up(Contracts.open(site.deployment, behind.url), site.now)
    assert rig.verify(0).valid


def test_look__one_url_answers_from_two_heights__keeps_no_stale_list_of_machines(rig, site, monkeypatch):
    monkeypatch.setattr("sledger.chain.rpc.COMMAND_PATIENCE", 0.05)
    block = site.chain.node.head().number
    rig.govern("retireMachine", pack_id("SIM-0002"), site.first_hour)

    with (
        outside(site.rpc, behind={"eth_call": block}) as mixed,
        pytest.raises(NodeError, match="header not found"),
    ):
        rig.custodian.look(Contracts.open(site.deployment, mixed.url), site.now)

    assert rig.work(2, 120) == 2


def test_post__own_clock_stepped_back_a_day__does_not_wait_that_long_for_a_silent_sled(rig, site):
    rig.meter(0, [0])
    site.now += 86_400
    rig.restart(drain_seconds=60)

    assert [rig.work(1), rig.work(1, 70)] == [0, 1]


def test_post__a_rivals_hour_is_adopted__builds_the_next_on_that_one(rig, site):
    rig.meter(0)
    rig.meter(1)
    site.advance_to(site.hour_start(2))
    for _ in range(2):
        rig.custodian.post(rig.custodian.look(site.contracts, site.now))
    rival = rig.rival()
    rival.catch_up(site.contracts, site.hour_start(1) + 200)
    with pytest.raises(ForeignRootError):
        rig.work(2, 10)
    shutil.copytree(rival.archive.folder(rig.hour(0)), rig.path(rig.hour(0)), dirs_exist_ok=True)

    assert rig.work(2, 20) == 2
    assert (rig.verify(1).valid, rig.verify_batch(1).valid) == (True, True)
