import pytest

from sledger.protocol.units import dollars
from sledger.system.typed import (
    parse_dollars,
    parse_duration,
    parse_host_port,
    parse_hour,
    parse_month,
    parse_rate,
    parse_time,
)

HOUR = 1_790_517_600


@pytest.mark.parametrize(
    "text",
    [
        "2026-09-27T14",
        "2026-09-27T14:00:00Z",
        "2026-09-27t14:00z",
        " 2026-09-27 14:00 ",
        "2026-09-27T16:00+02:00",
        "2026-09-27T19:30+05:30",
        "2026/09/27 14:00",
        "27.09.2026 14:00",
        "9/27/2026 2:00 PM",
        "27 Sep 2026 14:00 UTC",
        str(HOUR),
    ],
)
def test_parse_hour__spellings__give_the_same_hour(text):
    assert parse_hour(text) == HOUR


def test_parse_hour__year_first_with_a_small_day__is_not_ambiguous():
    assert parse_hour("2027-01-02") == parse_hour("2 Jan 2027")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("01/02/2027 09:00", "more than one date"),
        ("2026-09", "more than one date"),
        ("9/27/26 14:00", "four-digit year"),
        ("2026-09-27T14:30Z", "whole UTC hour"),
        ("2026-09-27 14:00 CST", "not a time"),
        ("2026-09-27 14:00 UTC+2", "disagree"),
        ("2026-13-45", "not a time"),
        ("2026-09-27 99999999999999999999999999999999h", "not a time"),
        ("2026-09-27 14:00+99:00", "not a time"),
        ("1.79E+09", "a spreadsheet rounded it"),
        ("1790517600000", "not a time"),
    ],
)
def test_parse_hour__unclear__is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_hour(text)


@pytest.mark.parametrize("text", ["0.90", ".9", "$0.90", "0,90", "0.900000"])
def test_parse_rate__spellings__are_exact(text):
    assert parse_rate(text) == 900_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("900000", "not base units"),
        ("0.1234567", "six decimals"),
        ("-1", "not dollars"),
        ("1,234", "thousands"),
    ],
)
def test_parse_rate__wrong__is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_rate(text)


@pytest.mark.parametrize(
    "text", ["4924.80", "$4,924.80", "4.924,80", "4 924,80 $", "4'924.8", "USD 4,924.80"]
)
def test_parse_dollars__as_an_invoice_prints_it__is_exact(text):
    assert parse_dollars(text) == 4_924_800_000


@pytest.mark.parametrize(
    "text", ["4.92E+03", "€4924.80", "(4924.80)", "49,24.80", "9" * 5000, ""], ids=range(6)
)
def test_parse_dollars__rounded_foreign_or_malformed__is_refused(text):
    with pytest.raises(ValueError, match="not dollars"):
        parse_dollars(text)


@pytest.mark.parametrize("text", ["2026-09", "Sep 2026", "09/2026", "2026-09-01T00:00+02:00"])
def test_parse_month__spellings__give_the_month_that_is_written(text):
    assert parse_month(text) == (parse_hour("2026-09-01"), parse_hour("2026-10-01"))


def test_parse_time__a_decimal_after_the_minutes__is_of_a_minute():
    assert parse_time("2026-09-27T14:00.5Z") == HOUR + 30


def test_dollars__keeps_every_base_unit():
    assert [str(dollars(units)) for units in (0, 1, 900_000, 4_545_715)] == [
        "0.00",
        "0.000001",
        "0.90",
        "4.545715",
    ]


def test_parse_host_port__with_and_without_a_port():
    assert [parse_host_port(text, 161) for text in ("pdu-a", "[::1]:5")] == [("pdu-a", 161), ("::1", 5)]


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5H", " 1 hour, 30 min ", "5400 seconds"])
def test_parse_duration__spellings__give_the_same_time(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["90", "1,5h", "1h30", "-1h", "0m", "0.5s", "2 months", "1:30", ""])
def test_parse_duration__unclear__is_refused(text):
    with pytest.raises(ValueError, match="write it like"):
        parse_duration(text)
