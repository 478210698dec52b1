"""What a meter on the market signs at the end of an hour."""

import sqlite3
from contextlib import closing

import pytest

from sledger.devices.gpus import GpuReading
from sledger.meter.buffer import Buffer
from sledger.meter.config import MeterConfig, read_keys
from sledger.meter.sampler import Observation, Sampler
from sledger.protocol.codec import encode
from sledger.protocol.signing import Key
from sledger.protocol.tallies import TallyFile
from sledger.protocol.units import HOUR, MAX_GPUS, MINUTE
from sledger.system.config import read_toml
from sledger.system.files import exclusive, read_json
from sledger.wire.uplink import MAX_UPLOAD_BYTES
from tests.package.meter.scripted import HOLDER, KEY, SEEN
from tests.support.sites import START
from tests.support.vectors import DOMAIN

BOOKED, OTHER = SEEN._replace(on_market=True), b"\x08" * 32


def meter(sampler, hour, minutes, seen=BOOKED):
    for minute in range(minutes):
        sampler.record(START + hour * HOUR + minute * MINUTE, seen)
    sampler.end_hours(START + (hour + 1) * HOUR)


def signed(buffer, hour):
    """Each tally's first hour and minutes."""
    tallies = buffer.undelivered(START + hour * HOUR).tallies
    return {each.holder: ((each.first_hour - START) // HOUR, each.gpu_minutes) for each in tallies}


def in_the_file(folder, script):
    with closing(sqlite3.connect(folder / "meter.db")) as db:
        db.executescript(script)


def test_end__two_bookings__each_gets_a_tally_that_reaches_back_while_it_was_there(sampler, buffer):
    meter(sampler, 0, 3)
    meter(sampler, 1, 2, BOOKED._replace(holders={"gpu-a": OTHER, "gpu-b": HOLDER}))
    meter(sampler, 2, 4, BOOKED._replace(holders={"gpu-a": OTHER, "gpu-b": OTHER}))
    meter(sampler, 3, 1)

    assert [signed(buffer, hour) for hour in range(4)] == [
        {HOLDER: (0, (3,))},
        {HOLDER: (0, (3, 2)), OTHER: (1, (2,))},
        {OTHER: (1, (2, 8))},
        {HOLDER: (3, (1,))},
    ]
    assert buffer.undelivered(START).tallies[0].signer(DOMAIN) == KEY.address


def test_end__a_long_rental__reaches_back_a_day(sampler, buffer):
    for hour in range(26):
        meter(sampler, hour, 1 + hour % 2)

    assert signed(buffer, 25) == {HOLDER: (2, (1, 2) * 12)}


def test_upload__off_the_market_or_before_the_end__has_no_key_for_tallies(sampler, buffer):
    meter(sampler, 0, 2, SEEN)
    sampler.record(START + HOUR, BOOKED)

    assert [b"tallies" in encode(buffer.undelivered(START + hour)) for hour in (0, HOUR)] == [False, False]


@pytest.mark.parametrize(
    ("seen", "minutes"),
    [
        ({"gpus": None}, 0),
        ({"gpus": []}, 0),
        ({"gpus": [GpuReading("gpu-b")]}, 0),
        ({"gpus": [GpuReading("gpu-b", watts=70, health="fault")]}, 0),
        ({"gpus": None, "passed_through": [GpuReading("gpu-b")]}, 0),
        ({"gpus": None, "passed_through": [GpuReading("gpu-b", health="ok")]}, 2),
        ({"gpus": [], "passed_through": [GpuReading("gpu-b")], "on_bus": {"gpu-b"}}, 2),
        ({"gpus": [], "passed_through": [GpuReading("gpu-b", health="fault")], "on_bus": {"gpu-b"}}, 0),
    ],
)
def test_end__a_booked_gpu__counts_only_if_it_is_seen_and_fit(sampler, buffer, seen, minutes):
    meter(sampler, 0, 2, BOOKED._replace(**seen))

    assert signed(buffer, 0) == {HOLDER: (0, (minutes,))}


def test_end__clock_steps_back__the_hour_keeps_its_one_value(sampler, buffer):
    meter(sampler, 0, 2)
    meter(sampler, 0, 5)
    meter(sampler, 1, 1)

    assert (signed(buffer, 0), signed(buffer, 1)) == ({HOLDER: (0, (2,))}, {HOLDER: (0, (2, 1))})


def test_end__the_key_changes__no_tally_spans_the_change(sampler, buffer):
    meter(sampler, 0, 2)
    # As when `key_file` is replaced, which leaves no trace of the old key in the configuration.
    successor = Sampler(buffer, DOMAIN, "sled", ["gpu-a", "gpu-b"], lambda _: Key(b"\2" * 32))
    meter(successor, 1, 3)
    meter(successor, 2, 1)

    assert signed(buffer, 2) == {HOLDER: (1, (3, 1))}


def test_end__hours_are_withheld__none_of_them_is_signed_again(sampler, buffer, tmp_path):
    meter(sampler, 0, 2)
    sampler.record(START + 5 * HOUR, BOOKED)
    buffer.withhold(after=START - 1)

    meter(sampler, 1, 3)
    meter(sampler, 6, 1)

    assert (signed(buffer, 1), signed(buffer, 6)) == ({HOLDER: (1, (3,))}, {HOLDER: (6, (1,))})
    assert buffer.tally(START + 5 * HOUR, HOLDER) is None


def test_end__an_earlier_hour_is_forgotten__stops_before_it(sampler, buffer, tmp_path):
    meter(sampler, 0, 1)
    meter(sampler, 1, 2)
    in_the_file(tmp_path, f"DELETE FROM hours WHERE hour_start = {START}")

    meter(sampler, 2, 3)

    assert signed(buffer, 2) == {HOLDER: (1, (2, 3))}


def test_end__a_sample_and_a_tally_are_damaged_on_disk__signs_only_what_is_whole(sampler, buffer, tmp_path):
    meter(sampler, 0, 1)
    for minute in range(3):
        sampler.record(START + HOUR + minute * MINUTE, BOOKED)
    in_the_file(tmp_path, "UPDATE samples SET sample = 'x' WHERE position = 1")
    in_the_file(tmp_path, "UPDATE bookings SET tally = 'x' WHERE tally NOTNULL")

    sampler.end_hours(START + 2 * HOUR)

    assert buffer.tally(START + HOUR, HOLDER).gpu_minutes == (2,)


def test_buffer__version_1_in_mid_hour__is_migrated_and_its_minutes_count(sampler, buffer, tmp_path):
    sampler.record(START, SEEN)
    buffer.close()
    in_the_file(tmp_path, "DROP TABLE bookings; PRAGMA user_version = 1")

    with closing(Buffer(tmp_path / "meter.db", DOMAIN, "sled")) as migrated:
        meter(Sampler(migrated, DOMAIN, "sled", ["gpu-a", "gpu-b"], lambda _: KEY), 0, 3)

        assert signed(migrated, 0) == {HOLDER: (0, (3,))}


def test_upload__every_gpu_changes_booking_every_minute__is_within_the_limit(tmp_path):
    name, uuids = "m" * 32, [f"gpu-{number}" for number in range(MAX_GPUS)]
    gpus = [GpuReading(uuid, 10_000, None, 100, 150, 65_534, "warning") for uuid in uuids]
    with closing(Buffer(tmp_path / "large.db", DOMAIN, name)) as buffer:
        sampler = Sampler(buffer, DOMAIN, name, uuids, lambda _: KEY)
        for minute in range(60):
            holders = {uuid: bytes([1, minute, number]).ljust(32) for number, uuid in enumerate(uuids)}
            sampler.record(START + minute * MINUTE, Observation(holders, gpus, 100_000, on_market=True))
        upload = buffer.undelivered(START)

    assert (len(upload.tallies), len(encode(upload)) < 0.9 * MAX_UPLOAD_BYTES) == (3840, True)


@pytest.fixture
def installed(sledger, install):
    """A stopped meter, with a sampler on its buffer. No custodian and no chain is there."""
    installed = install()
    config, out = read_toml(MeterConfig, installed.config), installed.folder / "tallies.json"

    def export(now):
        installed.set_clock(now)
        out.unlink(missing_ok=True)
        options = ("--out", out, "--clock-file", installed.folder / "clock", "--json")
        installed.result = sledger("meter", "tallies", "--config", installed.config, *options)
        tallies = read_json(TallyFile, out).tallies if out.exists() else ()
        assert {each.signer(DOMAIN) for each in tallies} <= {read_keys(config)(0).address}
        return [((each.first_hour - START) // HOUR, each.gpu_minutes) for each in tallies]

    assert (export(START), "has never run" in installed.result.err) == ([], True)
    config.data.mkdir()
    with closing(Buffer(config.database, DOMAIN, "sled")) as installed.buffer:
        installed.sampler = Sampler(installed.buffer, DOMAIN, "sled", config.gpus.uuids, read_keys(config))
        installed.export, installed.data = export, config.data
        yield installed


def test_export__nine_days_of_a_rental__covers_the_last_seven_with_a_tally_a_day(installed):
    for hour in range(9 * 24):
        meter(installed.sampler, hour, 1)

    assert installed.export(START + 9 * 24 * HOUR + 1) == [(day * 24, (1,) * 24) for day in range(2, 9)]
    assert installed.result.json == {
        "machineId": "sled",
        "bookings": 1,
        "tallies": 7,
        "lastHour": "2026-10-06T09:00:00Z",
        "hoursLeftOut": 0,
    }


def test_export__stopped_in_mid_hour__ends_that_hour_for_good_once_it_is_over(installed):
    for minute in range(3):
        installed.sampler.record(START + minute * MINUTE, BOOKED)

    assert (installed.export(START + HOUR - 1), installed.export(START + HOUR)) == ([], [(0, (3,))])
    assert not installed.sampler.record(START + 10 * MINUTE, BOOKED)
    assert signed(installed.buffer, 0) == {HOLDER: (0, (3,))}


def test_export__the_meter_runs__only_reads_and_says_what_is_not_signed_yet(installed):
    meter(installed.sampler, 0, 2)
    installed.sampler.record(START + HOUR, BOOKED)

    with exclusive(installed.data):
        assert installed.export(START + 2 * HOUR) == [(0, (2,))]
    assert (installed.result.json["hoursLeftOut"], signed(installed.buffer, 1)) == (1, {})


def test_export__an_hour_is_withheld__leaves_it_out(installed):
    meter(installed.sampler, 0, 2)
    meter(installed.sampler, 3, 5)
    installed.buffer.withhold(after=START + HOUR)

    assert installed.export(START + 9 * HOUR) == [(0, (2,))]


def test_commands__version_1_under_a_running_meter__read_it_as_it_is_or_say_to_restart(installed):
    installed.sampler.record(START, SEEN)
    in_the_file(installed.data, "DROP TABLE bookings; PRAGMA user_version = 1")

    with exclusive(installed.data):
        assert installed.status()["backlogSamples"] == 1
        assert installed.doctor()[1]["data"].startswith("passed")
        installed.export(START + HOUR)
        assert (installed.result.code, "Restart its service" in installed.result.err) == (2, True)
    assert (installed.export(START + HOUR), installed.result.code) == ([], 0)
