"""A custodian that has lost its disk, or part of it."""

import shutil
from threading import Event

import pytest

from sledger.bundles.kubo import Kubo
from sledger.bundles.sources import bundle_limits
from sledger.custodian.pinning import Pinning
from sledger.custodian.posts import ForeignRootError
from sledger.errors import UnreachableError
from sledger.protocol.fields import format_cid
from tests.support.programs import closed_port, kubo_node


def lose_disk(rig, nodes=(), **rules):
    rig.lose_database()
    shutil.rmtree(rig.site.bundles)
    rig.restart(nodes, **rules)


def keep(rig):
    Pinning(rig.custodian.archive).keep(rig.custodian.look(rig.site.contracts, rig.site.now), Event())


def test_rebuild__disk_lost_mid_hour__goes_on_from_the_chain_kubo_and_the_meters(rig, nodes):
    rig.meter(0, [0])
    rig.sample(0, [1])
    rig.work(1)
    rig.meter(1, minutes=range(30))
    rig.work(1, 1800)
    assert rig.batches_posted == 1
    lose_disk(rig, nodes)
    rig.meter(1, minutes=range(30, 60))

    assert rig.work(2) == 2
    keep(rig)
    assert (rig.record(1, "SIM-0002")["samples"], rig.batches_posted) == (60, 1)
    assert {check.status for report in rig.verify(1).records for check in report.checks} == {"passed"}
    assert (rig.verify(0).valid, rig.verify_batch(1).valid) == (True, True)


def test_rebuild__ended_hour_was_acknowledged_but_not_posted__the_meters_send_it_again(rig):
    rig.meter(0)
    rig.lose_database()
    rig.restart()
    rig.meter(1, minutes=range(1))

    assert rig.work(1, 10) == 1
    assert rig.record(0)["samples"] == 60


def test_rebuild__hour_signed_but_not_posted__keeps_that_content_and_adds_the_rest_later(rig, site, nodes):
    rig.meter(0, [0])
    rig.sample(0, [1])
    site.advance_to(site.hour_start(1))
    rig.custodian.post(rig.custodian.look(site.contracts, site.now))
    signed = rig.record(0, "SIM-0002")
    lose_disk(rig, nodes)
    rig.deliver()

    assert rig.work(1, 130) == 1
    assert rig.record(0, "SIM-0002") == signed
    assert [(each["machineId"], each["samples"]) for each in rig.supplements(1)] == [("SIM-0002", 60)]


def test_rebuild__kubo_is_down__signs_nothing_until_it_can_be_asked(rig):
    rig.meter(0)
    with closed_port() as port:
        rig.restart([Kubo(f"http://127.0.0.1:{port}")])
        with pytest.raises(UnreachableError, match="may hold it already"):
            rig.work(1)

    assert not rig.is_frozen(0)


def test_rebuild__bundles_only_with_strangers__needs_the_operator_to_copy_them_back(rig):
    rig.meter(0)
    rig.work(1)
    copy = shutil.copytree(rig.path(rig.hour(0)), rig.folder / "copy")
    lose_disk(rig)
    rig.meter(1)
    with pytest.raises(ForeignRootError, match="restore that bundle's folder"):
        rig.work(2)
    shutil.copytree(copy, rig.path(rig.hour(0)))

    assert rig.work(2, 10) == 2
    assert rig.verify(1).valid


def test_rebuild__old_bundles_gone_for_good__goes_on_at_the_operators_word(rig, site):
    for hour in (0, 1):
        rig.meter(hour)
        rig.work(hour + 1)
    last = shutil.copytree(rig.path(rig.hour(1)), rig.folder / "copy")
    lose_disk(rig, vouched_before=site.hour_start(2))
    shutil.copytree(last, rig.path(rig.hour(1)))
    rig.meter(2)

    assert rig.work(3) == 3
    assert rig.work(3, 2000) == 3
    keep(rig)
    assert rig.verify(2).valid


def test_rebuild__last_bundle_gone_for_good__breaks_the_link_only_once_it_cannot_be_voided(rig, site):
    rig.work(1, 120)
    lose_disk(rig, vouched_before=site.hour_start(2))
    with pytest.raises(UnreachableError, match="missing or damaged"):
        rig.work(2, 120)
    site.advance_to(site.hour_start(170))

    rig.custodian.post(rig.custodian.look(site.contracts, site.now))

    assert int(rig.record(1)["prevHash"], 16) == 0


def test_keep__second_node_and_a_lost_pin__pins_every_bundle_on_both(rig, kubo, nodes, tmp_path):
    rig.work(2, 120)
    cids = {rig.summary(hour).cid for hour in (0, 1)}
    kubo.run("pin", "rm", format_cid(rig.summary(0).cid))
    with kubo_node(tmp_path) as second:
        rig.restart([*nodes, Kubo(second.api)])

        keep(rig)

        assert cids <= nodes[0].pins() & Kubo(second.api).pins()


def test_publish__first_node_is_down__uses_the_second(rig, nodes):
    rig.work(1, 120)
    with closed_port() as port:
        rig.restart([Kubo(f"http://127.0.0.1:{port}"), *nodes])

        assert rig.work(2, 120) == 2
        with pytest.raises(UnreachableError, match=f"{port} did not answer"):
            keep(rig)
    assert rig.summary(1).cid in nodes[0].pins()


def test_keep__someone_pinned_a_thiefs_bundle_on_its_node__the_alarm_stands(rig, site, nodes):
    site.advance_to(site.hour_start(1) + 130)
    thief = rig.rival()
    thief.catch_up(site.contracts, site.now)
    nodes[0].publish(thief.archive.folder(rig.hour(0)), bundle_limits(2), "evidence")

    with pytest.raises(UnreachableError, match="Kubo did not give it"):
        keep(rig)
    with pytest.raises(ForeignRootError):
        rig.work(2, 130)
