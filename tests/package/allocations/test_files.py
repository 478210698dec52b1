import csv
import json
from fractions import Fraction

import pytest

from tests.support.allocations import HEADER, at, event, interval
from tests.support.docs import code_block
from tests.support.pods import listing
from tests.support.pods import pod as made_up_pod
from tests.support.shared import shared

CLEAN = HEADER + "vm,Café,2026-09-03T10:00:00Z,2026-09-13T10:30:00Z,2,whole,3.152,1024.5,,1\n"
BERLIN = ("--timezone", "Europe/Berlin")


def test_import__the_production_trace__gives_every_expected_total(load, exported, command):
    lines = [HEADER]
    with shared("traces/openb_pod_list_default.csv").open() as file:
        for pod in csv.DictReader(file):
            milli = int(pod["gpu_milli"])
            shape = (
                pod["num_gpu"],
                "whole" if milli == 1000 else f"share-{milli:03}m",
                pod["cpu_milli"],
                pod["memory_mib"],
            )
            if pod["scheduled_time"]:
                lines.append(
                    ",".join((pod["name"], "t", pod["scheduled_time"], pod["deletion_time"], *shape)) + "\n"
                )
    with shared("traces/EXPECTED.tsv").open() as file:
        rows = [
            (f"{row['resource']} {row['profile']}".removesuffix(" -"), row)
            for row in csv.DictReader(file, delimiter="\t")
        ]
    expected = {name: row["decimal_6dp_half_even"] for name, row in rows}

    assert load("".join(lines), "--map", "vcpu=vcpu/1000", "--map", "memory_gib=memory_gib/1024").code == 0

    assert exported("meter,profile") == {
        name: total for name, total in expected.items() if "cross-check" not in name
    }
    assert expected["gpu whole"] == "44393.187222"
    # An export never adds profiles together, so these two are added here.
    exact = command("explain", "--meter", "gpu", "--json").json["totals"]
    shares = {
        int(each["profile"][6:9]): Fraction(each["exact"]) for each in exact if each["profile"] != "whole"
    }
    weighted = sum(hours * milli for milli, hours in shares.items()) / 1000
    assert [sum(shares.values()), weighted] == [
        Fraction(row["exact"]) for name, row in rows if "cross-check" in name
    ]


@pytest.mark.parametrize(
    ("text", "encoding", "options"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig", ()),
        (CLEAN.replace(",", "\t"), "utf-16", ()),
        (
            "Allocations, September\n\n"
            + HEADER.upper().replace("_", " ")
            + ",,,\n"
            + CLEAN.removeprefix(HEADER)
            + CLEAN,
            "utf-8",
            (),
        ),
        (
            "sep=;\n" + HEADER.replace(",", ";") + ""
            "vm;Café;03.09.2026 12:00;13.09.2026 12:30;2,0;Whole;3,152;1.024,5;0;1\n",
            "utf-8",
            BERLIN,
        ),
        (
            HEADER + 'vm, Cafe\u0301 ,9/3/2026 12:00 PM,9/13/2026 12:30 PM,2,,3.152,"1,024.50",,1,,\n',
            "utf-8",
            BERLIN,
        ),
        (HEADER + "vm,Café,1788429600,1789295400.0,2,,3152E-3,1024.5,,1\n", "utf-8", ()),
        (
            "ID,Begin,Finish,GPUs,milli,MiB,IPs,Note\n"
            "vm,2026-09-03 12:00+02:00,2026-09-13 10:30 UTC,2,3152,1049088,1,x\n",
            "utf-8",
            (
                "--map=resource_id=id,start=begin,end=finish",
                "--map=vcpu=milli/1000,memory_gib=MiB/1024,public_ips=ips",
                "--tenant=Café",
            ),
        ),
        (
            '[\n{"Type": "CREATE", "time": 1788429600, "resourceId": "vm", "tenant": "Café",\n'
            '"gpu": 2, "vcpu": 3.152,'
            '"memory_gib": "1024.5", "public_ips": 1},\n'
            '{"event": "delete", "time": 1789295400, "resource_id": "vm"}]',
            "utf-8",
            (),
        ),
    ],
)
def test_import__as_people_save_it__is_the_same_as_the_clean_file(load, command, db, text, encoding, options):
    assert load(CLEAN).code == 0
    clean = command("export").out
    db.unlink()

    result = load(text, *options, encoding=encoding)

    assert (result.code, result.err, command("export").out) == (0, "", clean)


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ("vm,a,2026-09-27 10:00,,1", (), "start: '2026-09-27 10:00' has no time zone; give --timezone"),
        ("vm,a,2026-10-25 02:30,,1", BERLIN, "came twice in Europe/Berlin"),
        ("vm,a,2026-03-29 02:30,,1", BERLIN, "was skipped in Europe/Berlin"),
        ("vm,a,03/04/2026 10:00,,1", BERLIN, "give --dates dmy or mdy"),
        ("vm,a,2026-09-27 10:00 CST,,1", BERLIN, "is not a time"),
        ("vm,a,1.79E+09,,1", (), "a spreadsheet rounded it"),
        ("vm,a,46292.5,,1", (), "spreadsheet's day number"),
        ("vm,a,1790503200000,,1", (), "may be milliseconds"),
        ("vm,a,2026-01-01 99999999999999999999999999999999h,,1", BERLIN, "is not a time"),
        ("vm,a,09/13/2026,,1", (*BERLIN, "--dates", "dmy"), "does not have the day first"),
        ("1.23457E+17,a,100,200,1", (), "resource_id: a spreadsheet rounded it"),
        ("vm,#N/A,100,200,1", (), "tenant: a spreadsheet's formula gave #N/A"),
        ("vm,a,200,100,1", (), "end: it is before the start"),
        ('vm,a,100,200,"1,024"', (), "gpu: the comma in '1,024' may mark decimals or thousands"),
        ("vm,a,100,200,-1", (), "gpu: '-1' is not a number"),
        ("vm,a,100,200,1e99", (), "gpu: '1e99' is not a number"),
        ("vm,a,100,200,,1g.10gb", (), "gpu: it is empty, and gpu_profile is not"),
        ("vm,,100,200,1", (), "tenant: it is empty"),
        ("vm,a\x1b[2J,100,200,1", (), "tenant: it has a line break or a control character"),
        ("vm,a,100", (), "it has 3 cells of 10"),
    ],
)
def test_import__a_wrong_row__names_the_file_the_line_and_the_cure_and_keeps_nothing(
    load, command, row, options, words
):
    result = load(f"{HEADER}good,a,100,200,1\n{row}\n", *options)

    assert (result.code, "file.csv: line 3: " in result.err, words in result.err) == (2, True, True), (
        result.err
    )
    assert (command("run").code, command("export", "--json").json) == (0, [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it is empty"),
        ("a,b\n1,2\n", "no header row was found"),
        ("resource_id,tenant,start\n", "has no column end"),
        ("resource_id,tenant,start,end,memory_mib\n", "give --map memory_gib=memory_mib"),
        ("resource_id,tenant,start,end,gpu,GPU\n", "the column gpu twice"),
        ("resource_id,tenant,start,end,gpu,gpu_type\n", "or --map gpu_profile=- to ignore it"),
        ("resource_id;tenant;start;end;vcpu\nvm;a;1;2;1.024\n", "'1.024' may be for decimals or thousands"),
        ("resource_id,tenant,start,end\nvm,a,46292,46294\n", "spreadsheet's day numbers"),
        ('{"resource_id": "vm", "tenant": "a", "start": 1, "end_time": 2}', "give --map end=end_time"),
        ('{"event": "stop", "time": 1, "resource_id": "a", "basis": "measured"}', "can only be reserved"),
        ('{"event": "create"}', "has no column time"),
        ('{"event": "boot", "time": 1}', "event: 'boot' is not one of create"),
        ('{"event": "stop", "time": 1, "resource_id": "a"}\n{"event"', "line 2: it is not JSON"),
        ('{"time": 1, "time": 2}', "a key appears twice"),
        ('{"a":' * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_import__a_wrong_file__says_why(load, text, words):
    result = load(text)

    assert (result.code, words in result.err) == (2, True), result.err


@pytest.mark.parametrize("rows", [1, 20, 500])
@pytest.mark.parametrize(
    ("tenant", "encoding", "options"),
    [
        *((name, encoding, ()) for name in ("São Paulo", "Müller") for encoding in ("cp1252", "utf-8")),
        ("É€", "utf-8", ()),
        ("研究所 👩‍🔬", "utf-8", ()),
        ("Отдел", "cp1251", ("--encoding", "Windows-1251")),
    ],
)
def test_import__any_length_of_file__spells_a_tenant_the_same(
    command, allocations, tmp_path, rows, tenant, encoding, options
):
    text = HEADER + "".join(f"vm{n},{tenant},0,60,1\n" for n in range(rows))
    (tmp_path / "file.csv").write_bytes(text.encode(encoding))

    said = command("import", tmp_path / "file.csv", *options)

    allocations.run()
    assert ({row["tenant"] for row in allocations.rows()}, "Windows-1252" in said.err) == (
        {tenant},
        encoding == "cp1252",
    )


def test_import__a_column_that_only_looks_like_one_of_ours__can_be_waved_through(load):
    text = "resource_id,tenant,start,end,gpu,cpu_arch\nvm,a,0,60,1,arm\n"

    assert (load(text).code, load(text, "--map", "vcpu=-").code) == (2, 0)


def test_import__sacct_saved_again_with_every_cell_quoted__is_read(load, exported):
    text = '"JobID"|"Account"|"Start"|"End"|"AllocTRES"\n"7"|"lab"|"0"|"3600"|"gres/gpu=2"\n'

    assert (load(text).code, exported("tenant")) == (0, {"lab": "2.000000"})


def test_import__a_listing_with_keys_around_its_items__names_each_pods_own_line(load):
    text = (
        '{"kind": "PodList", "metadata": {"items": []},\n"items": [\n\n{"kind": "Node"}], "apiVersion": "v1"}'
    )

    assert "line 4: it has a 'Node'" in load(text).err
    assert load(text.replace('{"kind": "Node"}', "")).code == 0
    assert "a key appears twice" in load(text.replace('{"kind": "Node"}]', '], "items": []')).err
    assert "it is not JSON" in load(text.partition('{"kind": "Node"}')[0]).err


def test_import__twice__changes_nothing(load, command, tmp_path):
    load(CLEAN)

    assert command("import", tmp_path / "file.csv", "--json").json["new"] == 0
    assert command("run", "--json").json["pieces"] == 0


def test_export__a_formula_as_a_tenants_name__stays_text_in_csv_and_whole_in_json(load, command):
    name = '=HYPERLINK("http://x/?"&A1,"a;b")'
    load(json.dumps({"resource_id": "@vm", "tenant": name, "start": 0, "end": 60, "gpu": 1}))

    (row,) = csv.DictReader(command("export", "--tenant", name).out.splitlines())

    assert (row["tenant"], row["tenant_name"], row["resource_id"]) == (f"'{name}", f"'{name}", "'@vm")
    assert command("export", "--json").json[0]["tenant"] == name
    assert command("export", "--tenant", "' OR 1=1 --", "--json").json == []


def test_commands__no_database_or_another_one__are_refused(sledger, command, db):
    assert ("there is no such file" in command("export").err, db.exists()) == (True, False)
    db.write_text("x" * 4096)
    assert command("run").code == 2
    assert "secret" not in sledger("allocations", "run", "--db", "mysql://a:secret@127.0.0.1/x").err


def test_docs__examples__give_the_totals_shown(load, db, monkeypatch, capsys):
    assert load(code_block("allocations.md", "resource_id,tenant,start,end")).code == 0
    assert load(code_block("allocation-files.md", '"event": "create"')).code == 0
    monkeypatch.chdir(db.parent)

    exec(code_block("allocations.md", "import Allocations"))

    assert "research gpu whole 0.500000" in capsys.readouterr().out


@pytest.mark.parametrize("form", ["csv", "listing", "list"])
def test_import__a_file_of_many_blocks__loses_nothing_and_still_names_the_line(
    load, command, monkeypatch, form
):
    monkeypatch.setattr("sledger.allocations.readers.text.MIB", 300)
    monkeypatch.setattr("sledger.allocations.readers.documents._MOST_CHARACTERS", 2000)
    rows = [
        {"resource_id": f"é{n}", "tenant": "a", "start": "3/4/2026 10:00", "end": "3/4/2026 11:00", "gpu": 1}
        for n in range(99)
    ]
    dates = ("--dates", "dmy") if form == "list" else ()
    last = "x,a,13/4/2026 10:00,13/4/2026 11:00,1\r\n"
    text = {
        "csv": HEADER + "".join(",".join(map(str, row.values())) + "\r\n" for row in rows) + last,
        "listing": listing(*(made_up_pod(f"u{n}", finished="11:00") for n in range(100))),
        "list": json.dumps([*rows, rows[0] | {"resource_id": "x"}], indent=1) + " " * 5000,
    }[form]

    assert load(text, *BERLIN, *dates, encoding="cp1252").code == 0

    assert [row["quantity"] for row in command("export", "--group-by", "meter", "--json").json] == [
        "100.000000"
    ]
    before, mark, after = text.rpartition(",")
    line = before.count("\n") + 1
    assert f"line {line}:" in load(f"{before}{mark}?{after}", *BERLIN, *dates).err


def test_import__labels_of_columns_events_and_tenants__are_as_they_were_at_the_time(load, exported):
    rows = f"vm,a,{at('10:00')},{at('12:00')},1,x,red\nvm,a,{at('12:00')},{at('15:00')},1,,red\n"
    assert load("resource_id,tenant,start,end,gpu,Project,Team\n" + rows).code == 0
    events = (
        event("label", "11:00", None, tenant="a", labels={"project": "misc", "Cost Center": "7"}),
        event("label", "14:00", **{"label:team": "-"}),
        interval("10:00", "12:00", meter="network", quantity=6),
    )

    assert load("resource_id,tenant,start,end,gpu,Project,Team\n" + rows, "--label", "team").code == 0
    assert load("\n".join(map(json.dumps, events))).code == 0

    assert exported("label:project,label:cost_centre,label:team,unit") == {
        "x red GPU-hours": "1.000000",
        "x red GiB": "3.000000",
        "x 7 red GPU-hours": "1.000000",
        "x 7 red GiB": "3.000000",
        "misc 7 red GPU-hours": "2.000000",
        "misc 7 GPU-hours": "1.000000",
    }
