import csv
import io
import json
import re
import shutil
import subprocess
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest

from sledger.allocations import Query
from sledger.errors import InputError
from tests.support.allocations import HEADER, event, interval, ndjson
from tests.support.pages import assert_usable
from tests.support.shared import shared

END = "2026-12-01T00:00Z"
SIGNED = {"author": "finance", "reason": "Late"}
CARD = """meter,profile,tenant,first_day,last_day,rate
gpu,,,,,2.50
gpu,,,2026-09-28,,2
gpu,H100,,,,4
gpu,,b,2026-09-01,2026-09-27,1
vcpu,,,,,0
network,egress,,,,0.05
"""


@pytest.fixture
def set_card(tmp_path):
    def set_card(allocations, text=CARD):
        (tmp_path / "rates.csv").write_text(text)
        return allocations.set_rates(tmp_path / "rates.csv")

    return set_card


def costs(allocations, columns="tenant,profile", net=False, **query):
    names = columns.split(",")
    rows = allocations.rows(Query(**query), names, priced=True, net=net)
    return {
        " ".join(filter(None, (str(row[name]) for name in (*names, "rate")))): re.sub(
            r"\.?0+$", "", str(row["cost"])
        )
        for row in rows
    }


def test_priced__dates_profiles_and_tenants__each_take_their_rate(any_allocations, set_card):
    allocations, night = any_allocations, ("2026-09-27T20:00Z", "2026-09-28T01:00Z")
    allocations.configure(timezone="Europe/Berlin")
    for tenant in "ab":
        allocations.add(
            interval(*night, tenant + profile, tenant=tenant, gpu=1, gpu_profile=profile)
            for profile in ("whole", "h100", "1g.10gb")
        )
    allocations.add([interval(*night, "busy", gpu=1, basis="measured")])
    allocations.run(END)
    unpriced = ndjson(allocations)

    set_card(allocations)

    assert costs(allocations, basis="reserved") == {
        "a 1g.10gb unpriced": "unpriced",
        "a h100 4": "20",
        "a whole 2": "6",
        "a whole 2.5": "5",
        "b 1g.10gb unpriced": "unpriced",
        "b h100 1": "2",
        "b h100 4": "12",
        "b whole 1": "2",
        "b whole 2": "6",
    }
    assert costs(allocations, basis="measured") == {"a whole unpriced": "unpriced"}
    assert ndjson(allocations) == unpriced


def test_priced__a_zone_on_the_half_hour__prices_every_hour_once(allocations, set_card):
    allocations.configure(timezone="Asia/Kolkata")
    allocations.add([interval("2026-09-27T00:00Z", "2026-10-02T00:00Z", gpu=1)])
    allocations.run(END), set_card(allocations)

    assert costs(allocations, "period") == {"2026-09 2": "143", "2026-09 2.5": "47.5", "2026-10 2": "59"}
    assert sum(map(Decimal, costs(allocations, "hour,period").values())) == Decimal("249.5")


def test_priced__the_production_trace__equals_a_sum_made_pod_by_pod(load, allocations, set_card):
    changes, lines, expected = 40 * 86_400, [HEADER], Counter()
    with shared("traces/openb_pod_list_default.csv").open() as file:
        for pod in (pod for pod in csv.DictReader(file) if pod["scheduled_time"]):
            start, end, tenant = int(pod["scheduled_time"]), int(pod["deletion_time"]), pod["qos"]
            gpus = Decimal(pod["num_gpu"]) * Decimal(pod["gpu_milli"]) / 1000
            lines.append(
                f"{pod['name']},{tenant},{start},{end},{gpus},,{pod['cpu_milli']},{pod['memory_mib']}\n"
            )
            early = max(0, min(end, changes) - start)
            card_seconds = Fraction("2.5") * early + Fraction("2.19") * (end - start - early)
            if gpus % 1 or tenant == "BE":
                card_seconds = Fraction("3.1" if gpus % 1 else "0.99") * (end - start)
            expected[tenant, "gpu"] += Fraction(gpus) * card_seconds / 3600
            expected[tenant, "vcpu"] += Fraction(int(pod["cpu_milli"]) * (end - start) * 31, 3600 * 10**6)
    load("".join(lines), "--map", "vcpu=vcpu/1000", "--map", "memory_gib=memory_gib/1024")
    rates = "gpu,,,,2.5\ngpu,,,1970-02-10,2.19\ngpu,share,,,3.1\ngpu,,BE,,0.99\nvcpu,,,,0.031\n"
    set_card(allocations, f"meter,profile,tenant,first_day,rate\n{rates}")

    found, rows = Counter(), list(allocations.rows(group_by=["tenant"], priced=True))
    for row in (row for row in rows if row["meter"] != "memory"):
        found[row["tenant"], row["meter"]] += Fraction(row["cost"])

    assert {row["cost"] for row in rows if row["meter"] == "memory"} == {"unpriced"}
    assert len(expected) == 8
    # A total here is of up to three rows, each rounded to six decimals.
    assert all(abs(found[key] - expected[key]) <= Fraction(15, 10**7) for key in {*found, *expected})


def test_close__freezes_the_prices__and_only_with_leave_if_some_are_lacking(allocations, command, set_card):
    allocations.add([event("create", "2026-08-31T23:00Z", gpu=1, storage_gib=1)])
    allocations.run(END), allocations.close_period("2026-08")
    assert "There is no rate card" in command("export", "--priced").err
    set_card(allocations, "meter,rate\ngpu,1\n")
    assert "2026-08 was closed with no rate card" in command("export", "--priced").err

    assert "no rate for storage" in command("close", "2026-09").err
    assert [each.state for each in allocations.periods()][:2] == ["closed", "complete"]
    assert {command("close", name, "--allow-unpriced").code for name in ("2026-08", "2026-09")} == {0}
    set_card(allocations, "meter,rate\ngpu,3\nstorage,3\n")
    command("close", "2026-09")

    assert costs(allocations, "period,meter", until="2026-10-01T01:00Z") == {
        "2026-08 gpu 1": "1",
        "2026-08 storage unpriced": "unpriced",
        "2026-09 gpu 1": "720",
        "2026-09 storage unpriced": "unpriced",
        "2026-10 gpu 3": "3",
        "2026-10 storage 3": "3",
    }
    assert command("rates", "show", "--period", "2026-09", "--json").json["rates"][0]["rate"] == "1"


@pytest.fixture
def adjusted(allocations, set_card):
    """September is closed. It has a late stop over a change of rate, and a credit by hand."""
    allocations.add(
        [
            event("create", "20:00", gpu=1, vcpu=2, storage_gib=5, project="<i>x</i>", machine="n1"),
            interval("10:00", "12:00", "other", tenant="b", gpu=1),
            interval("10:00", "12:00", "other", tenant="b", meter="network", profile="egress", quantity=10),
        ]
    )
    allocations.run(END), set_card(allocations), allocations.close_period("2026-09", allow_unpriced=True)
    allocations.add([event("stop", "22:00"), event("start", "2026-09-28T03:00Z")])
    allocations.decide("2026-09", accept=True, **SIGNED)
    allocations.adjust("2026-09", "a", "gpu", "-0.5", author="finance", reason="=<script>Outage")
    set_card(allocations, "meter,rate\ngpu,100\n")
    return allocations


def test_net__adjustments__are_at_the_rates_and_labels_of_their_days(adjusted):
    gpus = {"period": "2026-09", "tenant": "a", "meter": "gpu"}

    assert costs(adjusted, "label:project", **gpus) == {"<i>x</i> 2": "144", "<i>x</i> 2.5": "10"}
    assert costs(adjusted, "label:project", net=True, **gpus) == {
        "2": "-1",
        "<i>x</i> 2": "138",
        "<i>x</i> 2.5": "5",
    }
    with pytest.raises(InputError, match="has no hour"):
        costs(adjusted, "hour", net=True)


@pytest.mark.parametrize(
    ("corrected", "expected"),
    [
        (interval("20:00", "23:00", gpu=1, project="b"), {"a 2.5": "0", "b 2.5": "7.5"}),
        (interval("22:00", "2026-09-28T01:00Z", gpu=1, project="a"), {"a 2": "2", "a 2.5": "5"}),
        (interval("20:00", "21:00", gpu=1, project="b"), {"a 2.5": "0", "b 2.5": "2.5"}),
    ],
    ids=["label", "rate", "both"],
)
def test_net__a_correction_that_moves_hours__is_proposed_whatever_its_total(
    any_allocations, set_card, corrected, expected
):
    allocations = any_allocations
    allocations.add([interval("20:00", "23:00", gpu=1, project="a")])
    allocations.run(END), set_card(allocations), allocations.close_period("2026-09")
    allocations.add([corrected], replace=True)

    allocations.decide("2026-09", accept=True, **SIGNED)

    assert (costs(allocations, "label:project", net=True), allocations.proposals()) == (expected, [])


def test_rates__a_tenant_or_a_resource_that_nobody_knows__is_named(load, command, tmp_path):
    load("JobID|Account|Start|End|AllocTRES\n7|studio|0|3600|gres/gpu:h100=1,gres/fpga=1\n")
    (tmp_path / "r.csv").write_text("meter,profile,tenant,rate\ngpu,H100,studio,2\ngpu,H-100,Studio,1\n")

    assert "profile H-100, Studio. Check" in command("rates", "set", tmp_path / "r.csv").err
    assert "gres/fpga may need a rate" in command("close", "1970-01").err


def test_export__leaves_out_adjustments_or_proposals__says_so(adjusted, command):
    assert "leaves out 3 adjustments" in command("export").err
    assert "leaves out 2 adjustments" in command("export", "--net", "--until", "2026-09-28T01:00Z").err
    quiet = (["--net"], ["--period", "2026-10"], ["--tenant", "b"])
    assert [command("export", *options).err for options in quiet] == [""] * 3

    adjusted.add([event("delete", "2026-09-30T00:00Z")])

    assert "3 proposed adjustments" in command("export", "--net").err


def test_focus__has_corrections__and_adds_up_to_the_net_cost(adjusted, command):
    result = command("export", "--format", "focus", "--period", "2026-09", "--provider", "Platform")
    rows = list(csv.DictReader(io.StringIO(result.out)))

    corrections = [row for row in rows if row["ChargeClass"] == "Correction" and row["SkuMeter"] == "gpu"]
    assert [(row["ChargePeriodStart"][:10], Decimal(row["BilledCost"])) for row in corrections] == [
        ("2026-09-27", -5),
        ("2026-09-28", -6),
        ("2026-09-30", -1),
    ]
    assert all(row["BillingPeriodStart"] > "2026-10" for row in corrections)
    assert sum(Decimal(row["BilledCost"]) for row in rows) == Decimal("144.5")
    (discounted,) = (row for row in rows if (row["BillingAccountId"], row["SkuMeter"]) == ("b", "gpu"))
    assert (Decimal(discounted["ListCost"]), Decimal(discounted["BilledCost"])) == (5, 2)
    assert (json.loads(corrections[0]["Tags"]), "no FOCUS row: storage" in result.err) == (
        {"project": "<i>x</i>"},
        True,
    )


def validated(folder, text):
    """The rules that fail, and how many pass. The validator exits with 0 either way."""
    if not (program := shutil.which("focus-validator")):
        pytest.skip("There is no `focus-validator` on PATH")
    (folder / "focus.csv").write_text(text)
    supported = (
        "ACCOUNT_NAMING NEGOTIATED_PRICING PUBLIC_PRICE_LIST USAGE_MEASUREMENT UNIT_PRICING TAGGING "
        "BILLING_BASED_ON_PROVISIONED_RESOURCES"
    )
    options = ["--applicability-criteria", ",".join(f"{name}_SUPPORTED" for name in supported.split())]
    said = subprocess.check_output(
        [program, "--validate-version=1.2", "--block-download", f"--data-file={folder}/focus.csv", *options],
        # It finds its list of currencies only from there.
        cwd=next(Path(program).resolve().parents[1].glob("lib/python3.*/site-packages")),
        stderr=subprocess.STDOUT,
        text=True,
    )
    return re.findall(r"(\S+): FAIL", said), int(re.search(r"Pass: (\d+)", said)[1])


def test_focus__the_validator__fails_only_the_pair_of_its_rules_that_no_file_can_pass(adjusted, tmp_path):
    export = b"".join(adjusted.export_focus(Query(period="2026-09"))).decode()
    rows = [row | {"InvoiceId": "any"} for row in csv.DictReader(io.StringIO(export))]
    writer = csv.DictWriter(filled := io.StringIO(), rows[0])
    writer.writeheader(), writer.writerows(rows)

    assert validated(tmp_path, export) == (["InvoiceId-C-005-C"], 245)
    assert validated(tmp_path, filled.getvalue())[0] == ["InvoiceId-C-004-C"]


def test_report__in_a_browser__adds_up_keeps_text_as_text_and_shows_no_other_tenant(
    adjusted, command, browser, tmp_path
):
    adjusted.add(
        [
            interval("2026-10-01T00:00Z", "2026-10-02T00:00Z", name, tenant=name, gpu=1)
            for name in ("A", "../a")
        ]
    )
    adjusted.run(END)
    files = [
        each["file"]
        for each in command("report", "2026-10", "--out", tmp_path / "out", "--json").json["reports"]
    ]
    assert len({name.lower() for name in files}) == len(list((tmp_path / "out").iterdir())) == 3

    assert command("report", "2026-09", "--out", tmp_path).code == 0

    with browser.new_page(bypass_csp=True) as page:
        page.goto((tmp_path / "2026-09-a.html").as_uri())
        text, bars = page.inner_text("main"), page.locator("svg rect title").all_text_contents()
        assert_usable(page)
    for words in ("142.00 USD", "not in the total: storage", "<i>x</i>", "=<script>Outage"):
        assert words in text
    assert (len(bars), sum(Decimal(bar.split()[1]) for bar in bars), "other" in text) == (30, 142, False)


@pytest.mark.parametrize(
    "text",
    [
        "Rates\n\nMeter;Profile;From;Price;Note\nGPU;;1.9.2026;2,50 €;x\n;;;;\ngpu;MIG-1g.10GB;;0,4;\n",
        "rate\tmeter\tprofile\tFirst Day\tcurrency\r\n2.5\tgpu\t\t1 Sep 2026\teur\r\n0.40\tgpu\t1g.10gb\r\n",
    ],
)
def test_rates__as_people_save_them__are_the_same_card(allocations, set_card, text):
    clean = "meter,profile,first_day,rate,currency\ngpu,,2026-09-01,2.5,EUR\ngpu,1g.10gb,,0.4,EUR\n"

    assert set_card(allocations, text).stored() == set_card(allocations, clean).stored()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("meter,rate\n", "it has no rates"),
        ("meter,customer,rate\ngpu,a,1\n", "'customer' is unknown"),
        ("meter,rate\ncpu,1\n", "line 2: meter: write one of gpu, vcpu"),
        ("meter,rate\ngpu,\n", "line 2: rate: '' is not a number"),
        ("meter,rate\ngpu,-1\n", "line 2: rate: '-1' is not a number"),
        ("meter,rate\ngpu,1\ngpu,2\n", "line 3: line 2 has a rate for the same thing"),
        ("meter;rate\ngpu;1.250\n", "decimals or thousands"),
        ("meter,rate\ngpu,$1\nvcpu,€1\n", "keep to one"),
        ("meter,rate,currency\ngpu,1,USD\nvcpu,1,EUR\n", "keep to one"),
        ("meter,rate,first_day\ngpu,1,01/09/2026\n", "more than one date"),
        ("meter,rate,first_day\ngpu,1,2026-09-01 12:00\n", "whole days"),
        ("meter,rate,unit\nmemory,1,GB-months\n", "counted in GiB-hours"),
        ("meter,rate,unit,profile\ngpu,1,GPU-months,H100\n", "counted in GPU-hours"),
    ],
)
def test_rates__a_wrong_file__says_why_and_keeps_the_old_card(allocations, set_card, text, words):
    old = set_card(allocations).stored()

    with pytest.raises(InputError, match=f"rates.csv: .*{re.escape(words)}"):
        set_card(allocations, text)

    assert allocations.rates().stored() == old
