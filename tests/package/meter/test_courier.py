import sqlite3
from contextlib import closing

import pytest

from sledger.demo.workload import gpu_uuids, machine_id
from sledger.errors import UnreachableError
from sledger.meter.buffer import Buffer
from sledger.meter.courier import Courier
from sledger.meter.sampler import Sampler
from sledger.protocol.units import HOUR
from tests.package.meter.scripted import KEY, SEEN, scripted_custodian
from tests.support.programs import closed_port
from tests.support.sites import START
from tests.support.vectors import DOMAIN

YEAR = 365 * 24 * HOUR


def at(hour, minute=59):
    return START + hour * HOUR + minute * 60


def meter_hours(sampler, count):
    """The last minute of each, which ends it."""
    for hour in range(count):
        sampler.record(at(hour), SEEN)


def offered(custodian):
    return [((up.hour_start - START) // HOUR, up.offset, len(up.samples)) for up in custodian.uploads]


def buffered(tmp_path):
    with closing(sqlite3.connect(tmp_path / "meter.db")) as db:
        return [(hour - START) // HOUR for (hour,) in db.execute("SELECT hour_start FROM samples ORDER BY 1")]


@pytest.fixture
def small_buffer(monkeypatch):
    monkeypatch.setattr("sledger.meter.buffer.KEPT_HOURS", 2)
    monkeypatch.setattr("sledger.meter.buffer.MOST_HOURS", 6)


def test_deliver__real_custodian__takes_the_backlog_and_an_empty_upload(site, tmp_path, caplog):
    name, domain = machine_id(0), site.contracts.domain
    with closing(Buffer(tmp_path / "meter.db", domain, name)) as buffer, site.custodian() as (_, url):
        sampler = Sampler(buffer, domain, name, gpu_uuids(0), lambda _: site.meter_keys[0])
        for minute in range(58, 63):
            site.now = site.first_hour + 60 * minute
            sampler.record(site.now, SEEN._replace(holders={}))

        for _ in range(2):
            Courier(buffer, url).deliver(site.now)

        assert buffer.undelivered_hours() == []
        assert buffer.undelivered(site.hour_start(1)).offset == 3
        assert "refused" not in caplog.text


def test_deliver__link_down_for_seven_days__drains_oldest_first_on_one_connection(sampler, buffer, custodian):
    meter_hours(sampler, 169)
    with closed_port() as port, pytest.raises(UnreachableError):
        Courier(buffer, f"http://127.0.0.1:{port}").deliver(at(168))

    Courier(buffer, custodian.url).deliver(at(168))

    assert offered(custodian) == [(hour, 0, 1) for hour in range(169)]
    assert (custodian.connections, custodian.uploads[0].sent_at) == (1, at(168))
    assert buffer.undelivered_hours() == []


def test_deliver__custodian_lost_its_samples__sends_the_hour_again(sampler, buffer, custodian):
    sampler.record(START, SEEN)
    Courier(buffer, custodian.url).deliver(START)
    sampler.record(START + 60, SEEN)
    custodian.minutes.clear()

    Courier(buffer, custodian.url).deliver(START + 60)

    assert custodian.minutes == {START: [0, 1]}


def test_deliver__new_run_with_its_database__is_offered_the_held_hours_without_samples(
    sampler, buffer, custodian
):
    meter_hours(sampler, 3)
    custodian.anchored_before = at(1, 0)
    Courier(buffer, custodian.url).deliver(at(2))
    custodian.restart(empty=False)

    Courier(buffer, custodian.url).deliver(at(3, 0))

    assert offered(custodian) == [(3, 0, 0), (1, 1, 0), (2, 1, 0)]
    assert all(upload.end for upload in custodian.uploads[1:])


@pytest.mark.parametrize("cut_after", range(6))
def test_deliver__new_empty_run_and_a_cut_at_any_upload__gets_every_held_hour(
    sampler, buffer, custodian, tmp_path, cut_after
):
    meter_hours(sampler, 3)
    sampler.record(at(3, 0), SEEN)
    custodian.anchored_before = at(1, 0)
    Courier(buffer, custodian.url).deliver(at(3, 0))
    custodian.restart(empty=True)
    custodian.status = lambda: 500 if len(custodian.uploads) == cut_after + 1 else 200
    with pytest.raises(UnreachableError):
        Courier(buffer, custodian.url).deliver(at(3, 1))

    with closing(Buffer(tmp_path / "meter.db", DOMAIN, "sled")) as reopened:
        Courier(reopened, custodian.url).deliver(at(3, 1))

    assert list(custodian.minutes.items()) == [(at(1, 0), [59]), (at(2, 0), [59]), (at(3, 0), [0])]
    assert custodian.ended == {at(1, 0), at(2, 0)}


def test_deliver__new_run_seen_in_a_refusal__counts_all_the_same(sampler, buffer, custodian):
    meter_hours(sampler, 1)
    Courier(buffer, custodian.url).deliver(at(0))
    custodian.restart(empty=True)
    custodian.refused = {at(1, 0)}

    Courier(buffer, custodian.url).deliver(at(1, 0))

    assert custodian.minutes == {START: [59]}


def test_deliver__another_run_in_every_answer__still_reaches_the_newest_hour(sampler, buffer, custodian):
    meter_hours(sampler, 8)
    custodian.status = lambda: custodian.restart(empty=False) or 200

    Courier(buffer, custodian.url).deliver(at(7))

    assert len(custodian.minutes) == 8


def test_deliver__refused_hour__holds_up_no_other_and_is_tried_once_an_hour(
    sampler, buffer, custodian, caplog
):
    meter_hours(sampler, 2)
    custodian.refused = {START}
    courier = Courier(buffer, custodian.url)

    for now in (at(5, 0), at(5, 1), at(6, 0)):
        courier.deliver(now)

    assert [hour for hour, *_ in offered(custodian)] == [0, 1, 5, 0]
    assert buffer.undelivered_hours() == [START]
    assert "does not list this machine" in caplog.text


def test_deliver__dead_address_then_a_standby__stays_with_the_one_that_works(sampler, buffer, custodian):
    meter_hours(sampler, 2)
    with closed_port() as port, scripted_custodian() as standby:
        standby.status = lambda: 503
        courier = Courier(buffer, [f"http://127.0.0.1:{port}", standby.url, custodian.url])
        courier.deliver(at(1))
        courier.deliver(at(1))
        assert (len(standby.uploads), len(custodian.minutes)) == (1, 2)

        standby.run, standby.status, custodian.status = "standby", lambda: 200, lambda: 503
        courier.deliver(at(1))

    assert standby.minutes == custodian.minutes


def test_deliver__told_to_slow_down__tries_no_other_address(buffer, custodian):
    custodian.status = lambda: 429
    with scripted_custodian() as other, pytest.raises(UnreachableError, match="is busy"):
        Courier(buffer, [custodian.url, other.url]).deliver(START)

    assert (len(custodian.uploads), other.uploads) == (1, [])


@pytest.mark.usefixtures("small_buffer")
@pytest.mark.parametrize(
    ("anchored", "now", "kept"),
    [(5, at(5), [3, 4]), (5, at(5) + 9 * YEAR, [3, 4]), (1, at(5) + YEAR, [1, 2, 3, 4])],
)
def test_deliver__old_hours__are_forgotten_only_when_anchored_and_outnumbered(
    sampler, buffer, custodian, tmp_path, anchored, now, kept
):
    meter_hours(sampler, 5)
    custodian.anchored_before = at(anchored, 0)

    Courier(buffer, custodian.url).deliver(now)

    assert buffered(tmp_path) == kept


@pytest.mark.usefixtures("small_buffer")
def test_deliver__dead_link_past_the_cap__drops_the_oldest_and_says_so(sampler, buffer, tmp_path, caplog):
    meter_hours(sampler, 7)

    with closed_port() as port, pytest.raises(UnreachableError):
        Courier(buffer, f"http://127.0.0.1:{port}").deliver(at(7))

    assert buffered(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert "hour 2026-09-27T10 is lost" in caplog.text


@pytest.mark.usefixtures("small_buffer")
def test_record__clock_back_in_a_forgotten_hour_after_a_restart__signs_nothing(
    sampler, buffer, custodian, tmp_path
):
    meter_hours(sampler, 3)
    custodian.anchored_before = at(3, 0)
    Courier(buffer, custodian.url).deliver(at(3))

    with closing(Buffer(tmp_path / "meter.db", DOMAIN, "sled")) as reopened:
        Sampler(reopened, DOMAIN, "sled", ["gpu-a", "gpu-b"], lambda _: KEY).record(at(0), SEEN)
        assert (buffered(tmp_path), reopened.undelivered_hours()) == ([1, 2], [])


@pytest.mark.usefixtures("small_buffer")
def test_deliver__hour_that_stays_refused__is_dropped_only_at_the_cap(sampler, buffer, custodian, tmp_path):
    custodian.refused, custodian.anchored_before, oldest = {START}, START + YEAR, []
    for hour in range(7):
        sampler.record(at(hour), SEEN)
        Courier(buffer, custodian.url).deliver(at(hour))
        oldest.append(buffered(tmp_path)[0])

    assert oldest == [0] * 6 + [4]


def test_deliver__hour_damaged_on_disk__holds_up_no_other(sampler, buffer, custodian, tmp_path, caplog):
    meter_hours(sampler, 2)
    with closing(sqlite3.connect(tmp_path / "meter.db")) as db, db:
        db.execute("UPDATE samples SET sample = x'00' WHERE hour_start = ?", (START,))

    Courier(buffer, custodian.url).deliver(at(1))

    assert list(custodian.minutes) == [at(1, 0)]
    assert "damaged on disk" in caplog.text
