import sqlite3
from contextlib import ExitStack, closing

import pytest

from sledger.custodian.intake import take
from sledger.custodian.server import serving
from sledger.custodian.store import Store
from sledger.devices.gpus import GpuReading
from sledger.errors import InputError, UnreachableError
from sledger.meter.buffer import Buffer
from sledger.meter.courier import Courier
from sledger.meter.sampler import Observation, Sampler
from sledger.protocol.listings import Machine, MeterKey
from sledger.protocol.signing import Key
from tests.support.programs import closed_port
from tests.support.sites import START
from tests.support.vectors import DOMAIN

KEY, HOLDER = Key(b"\1" * 32), b"\7" * 32
MACHINE = Machine("sled", "IAD-4", 2, START, None, "in-service", "L40S", (MeterKey(KEY.address, START),))
SEEN = Observation(
    {"gpu-b": HOLDER}, [GpuReading("GPU-B", watts=300.4), GpuReading("GPU-A", watts=70)], 900.6
)
DAY = 86_400


@pytest.fixture
def buffer(tmp_path):
    with closing(Buffer(tmp_path / "meter.db", DOMAIN, "sled")) as buffer:
        yield buffer


@pytest.fixture
def sampler(buffer):
    return Sampler(buffer, DOMAIN, "sled", ["gpu-a", "gpu-b"], lambda _: KEY)


@pytest.fixture
def custodian(tmp_path):
    """Starts a custodian's real intake on a new database, and gives its store and URL."""
    with ExitStack() as stack:

        def start(name="custodian"):
            store = stack.enter_context(closing(Store(tmp_path / f"{name}.db", DOMAIN, "IAD-4")))
            intake = serving(
                "127.0.0.1", 0, lambda upload: take(store, DOMAIN, MACHINE, upload, START + 30 * DAY)
            )
            return store, f"http://127.0.0.1:{stack.enter_context(intake)}"

        yield start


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
    assert [gpu.watts for gpu in sample.gpus] == [70, 300]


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


def test_deliver__link_down_then_up__loses_nothing(sampler, buffer, custodian):
    for minute in range(58, 63):
        sampler.record(START + 60 * minute, SEEN)
    with closed_port() as port, pytest.raises(UnreachableError):
        Courier(buffer, f"http://127.0.0.1:{port}").deliver(START + 3780)
    store, url = custodian()

    Courier(buffer, url).deliver(START + 3780)

    chains = [store.chain("sled", hour_start) for hour_start in (START, START + 3600)]
    assert [(chain.head.length, chain.ended) for chain in chains] == [(2, True), (3, False)]
    assert buffer.undelivered_hours() == []


def test_deliver__custodian_lost_its_samples__sends_the_hour_again(sampler, buffer, custodian):
    sampler.record(START, SEEN)
    Courier(buffer, custodian()[1]).deliver(START)
    sampler.record(START + 60, SEEN)
    store, url = custodian("restored")

    Courier(buffer, url).deliver(START + 60)

    assert store.chain("sled", START).head.length == 2


def test_deliver__refused_hour__stays_buffered_and_holds_up_no_other(sampler, buffer, custodian, caplog):
    sampler.record(START - 60, SEEN)
    sampler.record(START, SEEN)

    Courier(buffer, custodian()[1]).deliver(START + 20 * DAY)

    assert buffer.undelivered_hours() == [START - 3600]
    assert "does not list this machine" in caplog.text


@pytest.mark.parametrize(("days", "kept"), [(7, 1), (8, 0)])
def test_deliver__delivered_hours__are_kept_for_seven_days(sampler, buffer, custodian, tmp_path, days, kept):
    sampler.record(START + 59 * 60, SEEN)

    Courier(buffer, custodian()[1]).deliver(START + days * DAY)

    with closing(sqlite3.connect(tmp_path / "meter.db")) as db:
        assert db.execute("SELECT count(*) FROM samples").fetchone() == (kept,)


def test_buffer__of_another_machine_or_a_newer_format__is_refused(buffer, tmp_path):
    with pytest.raises(InputError, match="belongs to machine sled"):
        Buffer(tmp_path / "meter.db", DOMAIN, "other")
    with closing(sqlite3.connect(tmp_path / "meter.db")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="Upgrade Sledger"):
        Buffer(tmp_path / "meter.db", DOMAIN, "sled")
