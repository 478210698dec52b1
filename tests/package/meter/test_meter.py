import sqlite3
from contextlib import closing

import pytest

from sledger.errors import InputError
from sledger.meter.buffer import Buffer
from sledger.protocol.samples import GpuSample
from tests.package.meter.scripted import HOLDER, SEEN
from tests.support.sites import START
from tests.support.vectors import DOMAIN


def samples(buffer, hour_start=START):
    return [signed.sample for signed in buffer.undelivered(hour_start).samples]


def test_record__puts_gpus_in_the_configured_order(sampler, buffer):
    sampler.record(START + 60, SEEN)

    (sample,) = samples(buffer)
    assert (sample.minute, sample.watts, sample.power_source, sample.holders) == (
        1,
        901,
        "pdu",
        {HOLDER: (1,)},
    )
    assert [GpuSample(*gpu).watts for gpu in sample.gpus] == [70, 300]


@pytest.mark.parametrize("watts", [None, -1, 100_001, float("nan")])
def test_record__devices_missing_or_out_of_range__are_null_and_the_lease_still_counts(sampler, buffer, watts):
    sampler.record(START, SEEN._replace(gpus=None, watts=watts))

    (sample,) = samples(buffer)
    assert (sample.watts, sample.power_source, sample.holders) == (None, None, {HOLDER: (1,)})
    assert {reading for gpu in sample.gpus for reading in gpu} == {None}


def test_record__no_lease_state__takes_no_sample_but_ends_the_hour(sampler, buffer):
    sampler.record(START + 59 * 60, SEEN._replace(holders=None))

    assert samples(buffer) == []
    assert buffer.undelivered(START).end is not None


def test_record__clock_steps_back__signs_no_minute_twice(sampler, buffer):
    for minute in (5, 6, 5, 6, 7, 60, 8):
        sampler.record(START + 60 * minute, SEEN)

    assert [sample.minute for sample in samples(buffer)] == [5, 6, 7]


def test_buffer__of_another_machine_or_a_newer_format__is_refused(buffer, tmp_path):
    with pytest.raises(InputError, match="belongs to machine sled"):
        Buffer(tmp_path / "meter.db", DOMAIN, "other")
    with closing(sqlite3.connect(tmp_path / "meter.db")) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match="Upgrade Sledger"):
        Buffer(tmp_path / "meter.db", DOMAIN, "sled")
