import shutil

import pytest

from sledger.bundles.layout import Batch
from sledger.custodian import schema
from sledger.custodian.posts import ForeignRootError
from sledger.demo.site import SITE
from sledger.errors import UnreachableError
from sledger.protocol.listings import Summary

WEEK = 168


def test_supplement__rest_of_an_hour__adds_up_with_its_record_and_verifies(rig_on_each_database):
    rig = rig_on_each_database
    rig.cut_off()
    rig.deliver()
    rig.work(1, 60)

    record, (supplement,) = rig.record(0, "SIM-0002"), rig.supplements(1)
    assert (record["samples"], supplement["samples"]) == (20, 40)
    assert record["gpuSeconds"] + supplement["gpuSeconds"] == rig.record(0)["gpuSeconds"]
    assert rig.verify_batch(1).valid
    rig.work(1, 2000)
    assert (rig.rows(schema.samples), rig.rows(schema.entries)) == (0, 0)


@pytest.mark.parametrize("after", [100, 2000], ids=["still held", "pruned"])
def test_supplement__meter_sends_it_all_again__none_is_issued_twice(rig_on_each_database, after):
    rig = rig_on_each_database
    rig.cut_off()
    rig.deliver()
    rig.work(1, 60)
    rig.work(1, after)
    rig.restart()
    rig.deliver()

    rig.work(1, after + 60)

    assert rig.batches_posted == 1


def test_supplement__meter_never_ends_the_hour__is_issued_after_seven_days(rig):
    rig.meter(0, [0])
    rig.work(1)
    rig.meter(0, [1], range(30))

    rig.work(1 + WEEK, -60)
    assert rig.batches_posted == 0
    rig.work(1 + WEEK, 120)

    assert [each["samples"] for each in rig.supplements(1)] == [30]
    assert rig.verify_batch(1).valid


def test_supplement__rate_changed_since__keeps_that_of_the_record(rig, site):
    rig.cut_off()
    site.contracts_file.write_text(site.contracts_file.read_text().replace('"0.90"', '"9.00"'))
    rig.deliver()

    rig.work(1, 60)

    assert rig.supplements(1)[0]["rateUsdcPerGpuHour"] == "900000"


def test_supplement__only_the_hours_end_was_late__none_is_issued(rig):
    rig.meter(0, [0])
    rig.meter(0, [1], range(20))
    rig.work(1)
    rig.meter(1, [1], range(2))

    rig.work(1, 120)

    assert rig.batches_posted == 0


def test_supplement__hour_is_void__none_is_issued(rig, site, caplog):
    rig.cut_off()
    rig.govern("revokeKey", site.keys[0].address, 0)
    rig.name_next_key()
    rig.deliver()

    rig.work(1, 60)

    assert rig.batches_posted == 0
    assert "can restate a void hour" in caplog.text


def test_supplement__key_rotated_since__is_signed_by_the_new_one(rig, site):
    rig.cut_off()
    rig.name_next_key()
    rig.deliver()

    rig.work(1, 60)

    assert rig.supplements(1)[0]["custodian"] == site.keys[1].address
    assert rig.verify_batch(1).valid


def test_batch__soon_after_the_last__waits_its_turn(rig):
    rig.restart(supplement_seconds=600)
    rig.sample(0)
    rig.work(1, 120)
    rig.deliver([0])
    rig.work(1, 130)
    rig.deliver([1])

    rig.work(1, 700)
    assert rig.batches_posted == 1
    rig.work(1, 800)
    assert rig.batches_posted == 2


def test_batch__reorg_drops_it__is_posted_again_unchanged(rig):
    rig.sample(0)
    rig.work(1, 120)
    rig.deliver([0])
    snapshot = rig.anvil("evm_snapshot")
    rig.work(1, 130)
    first = rig.ledger.batch(SITE, 1).summary
    rig.anvil("evm_revert", snapshot)
    rig.deliver([1])

    rig.work(1, 140)
    rig.work(1, 200)

    assert rig.ledger.batch(SITE, 1).summary == first
    assert [each["machineId"] for each in rig.supplements(2)] == ["SIM-0002"]


def test_batch__thief_takes_its_number__moves_to_the_next_once_that_is_void(rig, site):
    rig.cut_off()
    rig.deliver()
    site.advance_to(site.hour_start(1) + 60)
    rig.custodian.post(rig.custodian.look(site.contracts, site.now))
    rig.ledger.post_supplements(SITE, 1, Summary(b"\1" * 32, b"\1" * 32, 1, 0, 0, 0), site.keys[0])
    with pytest.raises(ForeignRootError):
        rig.work(1, 70)
    rig.govern("revokeKey", site.keys[0].address, site.hour_start(1) + 50)
    rig.name_next_key()

    rig.work(1, 80)

    assert rig.verify_batch(2).valid
    assert [each["samples"] for each in rig.supplements(2)] == [40]


def test_supplement__bundle_of_its_hour_is_gone__waits_and_delays_no_hour(rig):
    rig.cut_off()
    rig.work(1, 2000)
    backup = shutil.move(rig.path(rig.hour(0)), rig.folder / "backup")
    rig.meter(1)
    with pytest.raises(UnreachableError, match="Copy bafy"):
        rig.work(2)
    assert (rig.hours_posted, rig.path(Batch(SITE, 1)).exists()) == (2, False)
    shutil.move(backup, rig.path(rig.hour(0)))

    rig.work(2, 10)

    assert rig.verify_batch(1).valid


def test_batch__reorg_drops_it_once_pruned__is_posted_again_from_its_folder(rig):
    rig.cut_off()
    rig.deliver()
    snapshot = rig.anvil("evm_snapshot")
    rig.work(1, 60)
    rig.work(1, 2000)
    rig.anvil("evm_revert", snapshot)

    rig.work(1, 2100)

    assert rig.verify_batch(1).valid
