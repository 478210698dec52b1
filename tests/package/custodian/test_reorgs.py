"""A reorg that changes what the custodian has built on."""

import shutil

from sledger.protocol.fields import pack_id


def test_look__reorg_moves_a_retirement_and_keeps_the_revision__reads_the_machines_again(rig, site):
    snapshot = rig.anvil("evm_snapshot")
    rig.govern("retireMachine", pack_id("SIM-0002"), site.hour_start(0))
    seen = rig.custodian.look(site.contracts, site.now).site.revision
    rig.anvil("evm_revert", snapshot)
    rig.govern("retireMachine", pack_id("SIM-0002"), site.hour_start(1))
    assert rig.custodian.look(site.contracts, site.now).site.revision == seen

    assert rig.work(3, 120) == 3
    assert [len(rig.verify(hour).records) for hour in range(3)] == [2, 2, 1]


def test_post__reorg_puts_a_rivals_hour_under_its_own__neither_keeps_nor_resends_the_next(rig, site):
    rig.meter(0)
    rig.meter(1)
    site.advance_to(site.hour_start(2))
    snapshot = rig.anvil("evm_snapshot")
    # Each hour gets a transaction of its own, so the second's nonce is free again after the rival's post.
    rig.custodian.catch_up(site.contracts, site.hour_start(1))
    rig.work(2)
    stale = rig.record(1)
    rig.anvil("evm_revert", snapshot)
    rival = rig.rival()
    rival.catch_up(site.contracts, site.hour_start(1) + 200)
    shutil.copytree(rival.archive.folder(rig.hour(0)), rig.path(rig.hour(0)), dirs_exist_ok=True)

    assert rig.work(2, 20) == 2
    assert rig.record(1)["prevHash"] != stale["prevHash"]
    assert {check.status for report in rig.verify(1).records for check in report.checks} == {"passed"}
