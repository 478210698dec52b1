"""A week's samples are signed in this process, to save time. The real processes do all the rest."""

from contextlib import closing

from sledger.demo.site import SITE
from sledger.demo.workload import gpu_uuids, machine_id
from sledger.meter.buffer import Buffer
from sledger.meter.sampler import Sampler
from tests.package.unattended.plant import Plant
from tests.support.programs import wait_for

WEEK = 168


def buffer_minutes(plant, minutes):
    site = plant.site
    for number, meter in enumerate(plant.meters):
        name, domain, key = machine_id(number), site.contracts.domain, site.meter_keys[number]
        (meter.folder / "data").mkdir(exist_ok=True)
        with closing(Buffer(meter.folder / "data" / "meter.db", domain, name)) as buffer:
            buffer._db.execute("PRAGMA synchronous = OFF")
            sampler = Sampler(buffer, domain, name, gpu_uuids(number), lambda _, key=key: key)
            for minute in minutes:
                # The first hour of the workload, in which no minute is missed.
                seen = site.workload.observe(number, 0, minute % 60, plant.holder_ids)
                sampler.record(site.first_hour + 60 * minute, seen)


def totals(read, keys):
    return sum(read(SITE, key).summary.gpu_seconds for key in keys)


def test_custodian__down_for_seven_days__posts_168_late_but_whole_hours(site, tmp_path):
    with Plant(site, tmp_path) as plant:
        plant.start()
        assert [service.stop() for service in plant.services] == [0, 0, 0]
        buffer_minutes(plant, range(WEEK * 60))
        plant.set_time(site.hour_start(WEEK) + 930)

        plant.start()
        plant.wait_for_hours(WEEK)

    hours, batches = plant.verified()
    assert (len(hours), batches) == (WEEK, [])
    assert all(plant.ledger.hour(SITE, site.hour_start(hour)).late for hour in range(WEEK))
    billed = plant.billed()
    assert billed == plant.seen()
    assert [len(samples) for samples in billed.values()] == [60] * 2 * WEEK


def test_meter__cut_off_for_seven_days__its_supplements_add_up_to_what_it_saw(site, tmp_path):
    with Plant(site, tmp_path, drain_seconds=60, supplement_seconds=0) as plant:
        working, cut_off = plant.meters
        plant.start()
        plant.meter_minutes(0, range(3))
        wait_for(lambda: 3 in [line["count"] for line in cut_off.events("receipt")], "the first minutes")
        assert [meter.stop() for meter in plant.meters] == [0, 0]
        buffer_minutes(plant, range(3, (WEEK + 1) * 60))
        plant.set_time(site.hour_start(WEEK + 1) + 30)
        working.start()
        wait_for(lambda: len({line["hour"] for line in working.events("receipt")}) > WEEK + 1, "its week")
        plant.set_time(site.now + 120)
        plant.wait_for_hours(WEEK + 1)
        assert sum(len(each) for (name, _), each in plant.billed().items() if name == "SIM-0002") == 3

        cut_off.start()

        def all_anchored():
            plant.set_time(site.now + 1)
            batches = range(1, plant.ledger.next_batch(SITE))
            return sum(plant.ledger.batch(SITE, each).summary.record_count for each in batches) == WEEK + 1

        wait_for(
            lambda: site.hour_start(WEEK) in [line["hour"] for line in cut_off.events("receipt")], "its week"
        )
        wait_for(all_anchored, "the supplements")

    _, batches = plant.verified()
    seen = plant.seen()
    assert plant.billed() == seen
    held = sum(len(gpus) for each in seen.values() for sample in each for gpus in sample["holders"].values())
    in_hours = totals(plant.ledger.hour, map(site.hour_start, range(WEEK + 1)))
    assert in_hours + totals(plant.ledger.batch, range(1, len(batches) + 1)) == 60 * held
