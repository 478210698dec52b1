import time
from datetime import datetime

import pytest

from sledger.protocol.fields import format_cid, is_cid, parse_cid
from sledger.protocol.units import (
    count,
    day_name,
    day_of,
    dollars,
    format_time,
    hour_name,
    hour_of,
    micro_dollars,
    money,
    month_of,
    percent,
)

# IPFS's empty folder. Its block is the four bytes 0a 02 08 01.
EMPTY_FOLDER = "bafybeiczsscdsbs7ffqz55asqdf3smv6klcw3gofszvwlyarci47bgf354"
EMPTY_FOLDER_DIGEST = bytes.fromhex("59948439065f29619ef41280cbb932be52c56d99c5966b65e0111239f098bbef")


def at(text):
    return int(datetime.fromisoformat(f"{text}+00:00").timestamp())


@pytest.fixture(autouse=True)
def far_from_utc():
    """The machine's own zone must play no part."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "FAR-13")
        time.tzset()
        yield
    time.tzset()


def test_hour_of__either_side_of_midnight__rounds_down_to_whole_seconds():
    midnight = at("2026-09-28T00:00")

    assert [hour_of(midnight + late) for late in (-0.1, 0, 3599.9)] == [midnight - 3600, midnight, midnight]
    assert [day_of(midnight + late) for late in (-0.1, 0, 86399.9)] == [midnight - 86400, midnight, midnight]
    assert type(hour_of(0.5)) is type(day_of(0.5)) is int


@pytest.mark.parametrize(("month", "following"), [("2028-02", "2028-03"), ("2026-12", "2027-01")])
def test_month_of__its_first_and_last_second__gives_the_utc_month(month, following):
    start, end = at(f"{month}-01T00:00"), at(f"{following}-01T00:00")

    assert month_of(start) == month_of(end - 1) == (start, end)


def test_format_time__late_in_the_day__names_the_utc_hour_and_day():
    instant = at("2026-09-27T23:04:05")

    assert format_time(instant) == "2026-09-27T23:04:05Z"
    assert (hour_name(instant), day_name(instant)) == ("2026-09-27T23", "2026-09-27")


@pytest.mark.parametrize(
    ("base_units", "short", "full"),
    [
        (0, "0.00", "0.000000"),
        (1, "0.000001", "0.000001"),
        (900_000, "0.90", "0.900000"),
        (-1_234_500, "-1.2345", "-1.234500"),
        (2**64 - 1, "18446744073709.551615", "18446744073709.551615"),
    ],
)
def test_dollars__any_amount__loses_no_base_unit(base_units, short, full):
    assert (str(dollars(base_units)), str(micro_dollars(base_units))) == (short, full)


def test_format_cid__the_empty_folder__is_spelled_as_ipfs_does():
    assert format_cid(EMPTY_FOLDER_DIGEST) == EMPTY_FOLDER
    assert parse_cid(EMPTY_FOLDER) == EMPTY_FOLDER_DIGEST


def test_is_cid__lowest_and_highest_digest__are_cids():
    assert is_cid(format_cid(bytes(32)))
    assert is_cid(format_cid(b"\xff" * 32))


@pytest.mark.parametrize(
    "text",
    [
        EMPTY_FOLDER[:-1],
        EMPTY_FOLDER + "a",
        EMPTY_FOLDER + "\n",
        EMPTY_FOLDER.replace("bafybei", "bafkrei"),
        EMPTY_FOLDER.replace("bafybeic", "bafybeii"),
        "QmUNLLsPACCz1vLxQVkXqqLX5R1X345qqfHbsf67hvA3N0",
    ],
)
def test_is_cid__other_length_codec_or_letters__is_not_one(text):
    assert not is_cid(text)


def test_spelling__money_percent_and_counts__is_exact_and_grouped():
    assert [money(4_924_800_000), money(1), str(percent(1250))] == ["$4,924.80", "$0.000001", "12.50"]
    assert [count(number, "GPU") for number in (0, 1, 1024)] == ["0 GPUs", "1 GPU", "1,024 GPUs"]
