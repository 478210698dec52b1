import hashlib
from decimal import Decimal

import pytest

from sledger.allocations import Query
from sledger.errors import InputError
from tests.support.allocations import HEADER, event, interval, ndjson, totals

END = "2026-12-01T00:00Z"
SIGNED = {"author": "finance", "reason": "Late"}


@pytest.mark.parametrize(
    ("zone", "length", "hours"),
    [
        ("Europe/Berlin", "month", {"2026-03": "743", "2026-04": "720", "2026-10": "745"}),
        ("america/new_york", "day", {"2026-03-08": "23", "2026-03-09": "24", "2026-11-01": "25"}),
        ("Australia/Lord_Howe", "month", {"2026-04": "720.5", "2026-10": "743.5"}),
        ("America/Havana", "week", {"2026-W10": "167", "2026-W44": "169"}),
    ],
)
def test_periods__both_changes_of_the_clocks__have_their_real_hours(allocations, zone, length, hours):
    allocations.add([event("create", "2026-02-01T00:00Z", gpu=1)])
    allocations.run(END)
    allocations.configure(timezone=zone, period=length)
    allocations.run(END)

    by_period = totals(allocations, "period")

    assert {name: by_period[name] for name in hours} == hours
    assert {name: totals(allocations, period=name)["gpu whole"] for name in hours} == hours
    assert sum(map(Decimal, by_period.values())) == 303 * 24


def test_close__a_period_ends_in_mid_hour__freezes_only_its_half(any_allocations):
    any_allocations.configure(timezone="Asia/Kolkata")
    any_allocations.add([interval("2026-09-30T18:00Z", "2026-09-30T19:00Z", gpu=1)])
    any_allocations.run(END)
    any_allocations.close_period("2026-09")

    any_allocations.add([interval("2026-09-30T18:15Z", "2026-09-30T18:45Z", "late", gpu=4)])
    any_allocations.run(END)

    assert totals(any_allocations, "hour,period") == {
        "2026-09-30T18:00:00Z 2026-09": "0.5",
        "2026-09-30T18:00:00Z 2026-10": "1.5",
    }
    assert [each.quantity for each in any_allocations.proposals()] == [1]


def test_close__digest__is_the_sha256_of_the_ndjson_export_and_never_changes(sledger, any_db, tmp_path):
    def command(*arguments):
        return sledger("allocations", *arguments, "--db", any_db)

    (tmp_path / "a.csv").write_text(
        HEADER + "z,b,2026-09-27T10:00Z,2026-09-27T11:20Z,1\nÉ,B,2026-09-27T10:00Z,2026-09-27T10:30Z,,,2\n"
    )
    command("import", tmp_path / "a.csv"), command("run")

    closed = command("close", "2026-9", "--json").json

    export = command("export", "--period", "2026-09", "--format", "ndjson").out
    assert export.splitlines()[0] == (
        '{"hour":"2026-09-27T10:00:00Z","period":"2026-09","tenant":"B","tenant_name":"B","resource_id":"\\u00c9",'
        '"resource_name":"\\u00c9","machine":"","meter":"vcpu","profile":"","quantity":"1.000000",'
        '"unit":"vCPU-hours","basis":"reserved"}'
    )
    assert (closed["rows"], closed["digest"]) == (3, hashlib.sha256(export.encode()).hexdigest())
    assert (command("close", "2026-09", "--json").json, command("periods", "--json").json) == (
        closed,
        {"periods": [closed]},
    )
    assert command("verify", "2026-09").code == 0


def test_close__too_early__is_refused_and_once_closed_nothing_recomputes_it(allocations, command):
    allocations.add([event("create", "10:00", gpu=1)])
    allocations.run("2026-09-30T23:59Z")
    assert "not metered from 2026-09-30T23:59" in command("close", "2026-09").err
    assert "cannot be closed before then" in command("close", "2999-01").err
    assert "Write a month, like 2026-09" in command("close", "2026-09-01").err
    allocations.run(END)
    assert command("close", "2026-09").code == 0

    assert "closed for good" in command("run", "--recompute", "2026-09").err
    assert "stay months in UTC" in command("configure", "--timezone", "Asia/Tokyo").err
    assert allocations.run(END, recompute="2026-10").hours == 744
    assert [each.state for each in allocations.periods()] == ["closed", "complete", "complete"]


def test_verify__a_frozen_row_is_edited_in_the_database__exits_1(allocations, command):
    allocations.add([interval("10:00", "11:00", gpu=1)])
    allocations.run(END), allocations.close_period("2026-09")
    with allocations.database.writing() as db:
        db.exec_driver_sql("UPDATE alloc_spans SET tenant = 'b'")

    assert command("verify", "2026-09").code == 1


def test_late_event__closed_period__proposes_the_difference_and_leaves_the_rows(any_allocations):
    allocations = any_allocations
    allocations.add([event("create", "2026-09-30T20:00Z", gpu=2, storage_gib=10)])
    allocations.run(END), allocations.close_period("2026-09")
    frozen = ndjson(allocations, period="2026-09")

    assert allocations.add(
        [event("stop", "2026-09-30T22:40Z"), event("rename", "2026-09-30T21:00Z", name="x")]
    ).closed_periods == ["2026-09"]
    allocations.run(END)

    assert [(each.meter, str(each.quantity)) for each in allocations.proposals()] == [("gpu", "-2.666667")]
    assert (ndjson(allocations, period="2026-09"), totals(allocations, period="2026-10")) == (
        frozen,
        {"storage": "7440"},
    )
    assert [each["after_close"] for each in allocations.explain(Query(period="2026-09")).events] == [
        False,
        True,
        True,
    ]
    (accepted,) = allocations.decide("2026-09", accept=True, **SIGNED)
    assert (accepted.author, accepted.reason, allocations.proposals()) == ("finance", "Late", [])

    allocations.add([event("start", "2026-09-30T23:30Z")])
    assert [each.quantity for each in allocations.decide("2026-09", accept=False, **SIGNED)] == [1]
    assert (
        allocations.proposals(),
        ndjson(allocations, period="2026-09"),
        allocations.verify("2026-09"),
    ) == ([], frozen, True)
    assert b"".join(allocations.export_adjustments("ndjson")).count(b"\n") == 1
    allocations.add([event("stop", "2026-09-30T23:45Z")])
    assert [each.quantity for each in allocations.proposals()] == [Decimal("0.5")]


def test_verify__the_zones_rules_are_revised_after_the_close__still_holds(allocations):
    allocations.add([interval("2026-08-31T20:00Z", "2026-10-01T05:00Z", gpu=1)])
    allocations.run(END), allocations.close_period("2026-09")

    with allocations.database.writing() as db:
        db.exec_driver_sql("UPDATE alloc_about SET timezone = 'Etc/GMT+1'")

    assert allocations.verify("2026-09")


def test_adjust__by_hand__needs_a_closed_period_an_author_and_a_reason(allocations, command):
    add = (
        "adjust",
        "add",
        "2026-09",
        "--tenant",
        "a",
        "--meter",
        "gpu",
        "--quantity",
        "-2.5",
        "--author",
        "finance",
    )
    allocations.run(END)
    assert "is not closed" in command(*add, "--reason", "Outage").err
    allocations.close_period("2026-09")
    assert "reason: it is empty" in command(*add, "--reason", " ").err
    with pytest.raises(InputError, match="No such adjustment is proposed"):
        allocations.decide("2026-09", accept=True, **SIGNED)

    assert command(*add, "--reason", "=Outage").code == 0

    row = command("export", "--adjustments", "--tenant", "a").out.splitlines()[1]
    assert row.startswith(
        '1,"2026-09","a","","gpu","whole","GPU-hours","reserved",-2.500000,"manual","finance","\'=Outage"'
    )
    assert [each["decision"] for each in command("adjust", "list", "--json").json["adjustments"]] == [
        "manual"
    ]
    assert command("export", "--format", "json").json == []


def test_explain__a_row__gives_its_parts_and_the_lines_that_caused_them(load, command):
    load(
        HEADER + "vm,a,2026-09-27T09:00Z,2026-09-27T10:20Z,1,,4\nvm,a,2026-09-27T10:20Z,,2\n"
        "other,a,2026-09-27T09:00Z,,1\n"
    )
    row = ("--resource", "vm", "--hour", "2026-09-27T10:00", "--meter", "gpu")

    found = command("explain", *row, "--json").json

    assert [(each["quantity"], each["exact"]) for each in found["totals"]] == [("1.666667", "5/3")]
    assert [(each["amount"], each["seconds"]) for each in found["parts"]] == [("1", "1200"), ("2", "2400")]
    assert [(each["source"][-8:], each["line"]) for each in found["events"]] == [
        ("file.csv", 2),
        ("file.csv", 3),
    ]
    assert "gpu=2(whole)" in command("explain", *row).out


def test_replace__a_mistyped_row__mends_the_open_period_and_proposes_in_the_closed(any_allocations):
    allocations, times = any_allocations, ("2026-09-30T22:00Z", "2026-10-01T01:00Z")
    allocations.add(
        [interval(times[0], None, gpu=80), interval(*times, gpu=80), interval("10:00", "11:00", gpu=1)]
    )
    allocations.run(END), allocations.close_period("2026-09")

    assert allocations.add([interval(*times, gpu=8)], replace=True).replaced == 2
    allocations.run(END)

    assert (totals(allocations, "period"), allocations.verify("2026-09")) == (
        {"2026-09": "161", "2026-10": "8"},
        True,
    )
    assert [each.quantity for each in allocations.proposals()] == [-144]
    assert sorted(bool(each["withdrawn_at"]) for each in allocations.explain(Query()).events) == [
        False,
        False,
        True,
        True,
    ]


def test_withdraw__a_wrong_id_or_offboarding__counts_for_nothing_until_it_is_brought_back(any_allocations):
    allocations, typo = any_allocations, interval("10:00", "12:00", "typo", gpu=1)
    allocations.add([typo, interval("10:00", "12:00", gpu=1), event("offboard", "11:00", None, tenant="a")])
    allocations.run(END)

    assert allocations.withdraw(tenant="a", time="2026-09-27 11:00") == (1, [])
    assert allocations.withdraw(resource_id="typo") == (1, [])
    allocations.add([typo]), allocations.run(END)

    assert totals(allocations, "resource_id") == {"vm": "2"}
    with pytest.raises(InputError, match="no such entry"):
        allocations.withdraw(resource_id="typo")
    allocations.add([typo], replace=True), allocations.run(END)
    assert totals(allocations, "resource_id") == {"typo": "2", "vm": "2"}


@pytest.mark.parametrize(
    ("start", "end", "hours"),
    [("00:00", "10:00", {"right": "10"}), ("05:00", None, {"right": "19"}), ("05:00", "05:00", {})],
)
def test_replace__a_row_that_is_moved_reopened_or_emptied__takes_the_old_one_and_its_label_away(
    allocations, start, end, hours
):
    allocations.add([interval("05:00", "10:00", gpu=1, project="wrong")])

    allocations.add([interval(start, end, gpu=1, project="right")], replace=True)
    allocations.run("2026-09-28T00:00Z")

    assert totals(allocations, "label:project") == hours


def test_replace__an_edit_that_overlaps_another_row_of_its_own_file__is_refused(any_allocations):
    second = interval("12:00", "20:00", gpu=8)
    any_allocations.add([interval("10:00", "12:00", gpu=1), second])

    with pytest.raises(InputError, match=r"line 2: .* overlap .* Compare line 1, and"):
        any_allocations.add([interval("10:00", "13:00", gpu=1), second], replace=True)
