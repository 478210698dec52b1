"""Tallies, from a meter's upload to an hour's bundle. The rig's tenants stand in for bookings."""

from dataclasses import replace

import pytest

from sledger.bundles.layout import MAX_FILE_BYTES, TALLIES_PER_GPU, tallies_file
from sledger.custodian import schema
from sledger.custodian.posts import ForeignRootError
from sledger.demo.site import SITE
from sledger.errors import SledgerError
from sledger.protocol.codec import encode
from sledger.protocol.fields import pack_id
from sledger.protocol.tallies import TALLY_HOURS, Tally, TallyFile
from sledger.protocol.units import HOUR, MAX_GPUS
from sledger.system.files import MIB, read_json
from tests.package.unattended.plant import Plant

FIRST, SECOND, FEW = "SIM-0001", "SIM-0002", (0, 59)


@pytest.fixture
def rig(rig):
    rig.on_market = True
    return rig


def published(rig, hours, machine=SECOND):
    """For each hour's bundle, the last hours of its tallies. No tally may be there twice."""
    files = [rig.tallies(hour, machine) for hour in range(hours)]
    assert len({tally for file in files for tally in file}) == sum(map(len, files))
    return [sorted({(tally.last_hour - rig.site.first_hour) // HOUR for tally in file}) for file in files]


def sign(rig, tally, key=None):
    key = key or rig.site.meter_keys[1]
    return replace(tally, signature=key.sign(tally.digest(rig.site.contracts.domain)))


def test_close__on_time_and_late__publishes_each_once_and_then_prunes_it(rig_on_each_database):
    rig = rig_on_each_database
    rig.on_market = True
    rig.meter(0, [0], FEW)
    rig.sample(0, [1], FEW)
    rig.work(1, 120)
    for hour in (1, 2):
        rig.meter(hour, minutes=FEW)
        rig.restart()
        rig.deliver()
        rig.work(hour + 1)

    assert (published(rig, 3, FIRST), published(rig, 3)) == ([[0], [1], [2]], [[], [0, 1], [2]])
    assert rig.tallies(2, SECOND) == rig.upload(2, 1).tallies
    assert all(rig.verify(hour).valid for hour in range(3))
    rig.work(3, 2000)
    assert (rig.rows(schema.tallies), rig.rows(schema.chains)) == (0, 0)


def test_close__only_the_end_is_late__publishes_its_tallies_in_the_next_hour(rig):
    rig.meter(0, minutes=range(3))
    rig.work(1, 120)
    rig.meter(1, minutes=FEW)
    rig.work(2)

    assert (published(rig, 2), rig.batches_posted) == ([[], [0, 1]], 0)


def test_close__behind_by_hours__gives_each_hour_its_own(rig):
    for hour in range(3):
        rig.meter(hour, minutes=FEW)

    assert (rig.work(3), published(rig, 3)) == (3, [[0], [1], [2]])


def test_close__off_the_market__the_file_has_no_key_for_them(rig):
    rig.on_market = False
    rig.meter(0, minutes=FEW)
    rig.work(1)

    assert "tallies" not in (rig.path(rig.hour(0)) / f"samples/{FIRST}.json").read_text()


def test_rebuild__database_lost_after_the_post__does_not_publish_them_again(rig):
    rig.meter(0, minutes=FEW)
    rig.work(1)
    rig.lose_database()
    rig.restart()
    rig.meter(1, minutes=FEW)

    assert (rig.work(2), published(rig, 2)) == (2, [[0], [1]])


def test_rebuild__database_lost_before_the_post__keeps_the_signed_bundle(rig, site):
    rig.meter(0, minutes=FEW)
    site.advance_to(site.hour_start(1))
    rig.custodian.post(rig.custodian.look(site.contracts, site.now))
    written = (file := rig.path(rig.hour(0)) / f"samples/{SECOND}.json").read_bytes()
    rig.lose_database()
    rig.restart()
    rig.meter(1, minutes=FEW)

    assert (rig.work(2), published(rig, 2), file.read_bytes()) == (2, [[0], [1]], written)


def test_rebuild__late_tallies_waited_while_their_hour_settled__the_meter_sends_them_again(rig, site):
    rig.meter(0, minutes=range(3))
    rig.work(1, 120)
    rig.meter(1, minutes=[0])
    rig.work(1, 2000)
    rig.deliver()
    rig.lose_database()
    rig.restart()
    rig.meter(1, minutes=[59])

    assert (rig.work(2), published(rig, 2)) == (2, [[], [0, 1]])


def test_close__a_thief_posted_the_hour_that_held_them__publishes_them_in_the_next(rig, site):
    rig.meter(0, minutes=FEW)
    site.advance_to(site.hour_start(1) + 130)
    rig.custodian.post(rig.custodian.look(site.contracts, site.now))
    rig.rival().catch_up(site.contracts, site.now)
    with pytest.raises(ForeignRootError):
        rig.work(1, 140)
    rig.govern("revokeKey", site.keys[0].address, 0)
    rig.name_next_key()
    rig.meter(1, minutes=FEW)

    assert rig.work(2) == 2
    assert {tally.last_hour for tally in rig.tallies(1)} == {site.hour_start(0), site.hour_start(1)}


def filed(rig, hours, minutes):
    """The machine and the hours of each tally in the keeper's file at that time, or None if there is none."""
    rig.custodian.unpublished.write(rig.site.hour_start(hours) + minutes * 60)
    if not (path := tallies_file(rig.site.bundles, SITE)).exists():
        return None
    spans = {
        (tally.machine_id, tally.first_hour, tally.last_hour) for tally in read_json(TallyFile, path).tallies
    }
    return {(name, *((hour - rig.site.first_hour) // HOUR for hour in span)) for name, *span in spans}


def test_unpublished__late_tallies_of_a_retired_machine__stay_in_the_file_for_seven_days(rig, site):
    site.advance_to(site.hour_start(0) + 10)
    rig.govern("retireMachine", pack_id(SECOND), site.first_hour)
    rig.meter(0, [0], FEW)
    rig.sample(0, [1], FEW)
    rig.work(1, 120)
    rig.meter(1, [0], FEW)
    rig.deliver([1])
    rig.work(2)
    rig.work(2, 2000)
    rig.restart()

    assert (filed(rig, 2, 35), filed(rig, 168, 59), filed(rig, 169, 0)) == (*[{(SECOND, 0, 0)}] * 2, None)
    rig.work(170, 120)
    rig.work(170, 2000)
    assert rig.rows(schema.tallies) == 0


def test_unpublished__key_is_suspended__files_the_fewest_until_their_hours_are_posted(rig_on_each_database):
    rig = rig_on_each_database
    rig.on_market = True
    rig.govern("suspendKey", pack_id(SITE))
    rig.meter(0, [0], FEW)
    assert (filed(rig, 1, 9), filed(rig, 1, 10)) == (None, {(FIRST, 0, 0)})
    for hour in range(1, 26):
        rig.meter(hour, [0], FEW)
    with pytest.raises(SledgerError, match="suspended"):
        rig.work(26, 600)

    assert filed(rig, 26, 10) == {(FIRST, 0, 1), (FIRST, 2, 25)}

    rig.govern("resumeKey", pack_id(SITE), rig.site.keys[0].address)
    rig.work(26, 700)
    rig.work(26, 2700)
    assert filed(rig, 26, 45) is None


def test_unpublished__hour_is_closed_and_never_posted__files_its_tallies(rig, site):
    rig.meter(0, minutes=FEW)
    site.advance_to(site.hour_start(1))
    rig.custodian.post(rig.custodian.look(site.contracts, site.now))

    assert (filed(rig, 1, 49), filed(rig, 1, 50)) == (None, {(FIRST, 0, 0), (SECOND, 0, 0)})


def test_run__key_is_suspended__files_the_tallies_by_itself(site, tmp_path):
    site.chain.send(site.contracts.registry.functions.suspendKey(pack_id(SITE)), site.governance)
    with Plant(site, tmp_path) as plant:
        plant.set_time(site.hour_start(1) + 600)
        plant.custodian.start()
        plant.custodian.wait_for("failed")
        with site.meter(0, plant.custodian.link.url) as (sampler, courier):
            seen = site.workload.observe(0, 0, 59, site.holder_ids)
            sampler.record(site.hour_start(1) - 60, seen._replace(on_market=True))
            courier.deliver(site.now)

        plant.custodian.wait_for("unpublished")

    assert {each.holder for each in read_json(TallyFile, tallies_file(site.bundles, SITE)).tallies} == {
        *seen.holders.values()
    }


@pytest.mark.parametrize(
    "forge",
    [
        lambda rig, tally: replace(tally, gpu_minutes=(480,)),
        lambda rig, tally: sign(rig, tally, rig.site.keys[0]),
        lambda rig, tally: sign(rig, replace(tally, machine_id=FIRST)),
        lambda rig, tally: sign(rig, replace(tally, gpu_minutes=(1, 1))),
        lambda rig, tally: sign(
            rig, replace(tally, first_hour=tally.first_hour - 24 * HOUR, gpu_minutes=(1,) * 25)
        ),
    ],
    ids=["altered", "another key", "another machine", "a later hour", "too long"],
)
def test_take__a_wrong_tally__keeps_the_samples_and_refuses_the_end(rig, forge):
    rig.sample(0, [1], FEW)
    upload = rig.upload(0, 1)

    (receipt,) = rig.custodian.intake.take(
        [replace(upload, tallies=(upload.tallies[0], forge(rig, upload.tallies[0])))], rig.site.now
    )

    assert (receipt.count, receipt.ended, rig.rows(schema.tallies)) == (2, False, 0)
    assert receipt.refused.startswith("tally 1: the listed meter did not sign it")


def test_close__more_than_a_file_takes__the_rest_go_into_the_next_hour(rig, site):
    rig.sample(0, [1], FEW)
    upload, most = rig.upload(0, 1), 8 * TALLIES_PER_GPU
    many = [sign(rig, Tally(SECOND, n.to_bytes(32), site.first_hour, (0,), b"")) for n in range(most + 3)]
    rig.custodian.intake.take([replace(upload, tallies=tuple(many))], site.now)

    rig.work(2, 120)

    assert (rig.tallies(0, SECOND), rig.tallies(1, SECOND)) == (tuple(many[:most]), tuple(many[most:]))


def test_file__the_most_and_longest_tallies__leave_room_for_the_samples():
    longest = Tally("m" * 32, bytes(32), 0, (3840,) * TALLY_HOURS, bytes(65))

    assert MAX_GPUS * TALLIES_PER_GPU * len(encode(longest)) + 1.2 * MIB < MAX_FILE_BYTES


def test_database__version_1_in_mid_hour__is_migrated_and_takes_tallies(rig_on_each_database):
    rig = rig_on_each_database
    rig.on_market = True
    rig.meter(0, minutes=[0])
    with rig.database.changing() as db:
        schema.tallies.drop(db)
        schema.corrections.drop(db)
        db.execute(schema.version.update().values(version_num="1"))

    rig.restart()
    rig.meter(0, minutes=[59])

    assert (rig.work(1), rig.record(0)["samples"], published(rig, 1)) == (1, 2, [[0]])
