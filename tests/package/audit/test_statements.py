import csv
import io
import json
import shutil
from contextlib import closing
from decimal import Decimal

import pytest

from sledger.audit import SledgerError, audit_site, schema
from sledger.audit.index import Index
from sledger.audit.statements import Price, read_prices
from sledger.demo.site import SITE, rental_contract
from sledger.protocol.codec import encode
from sledger.protocol.listings import Machine
from sledger.protocol.units import DAY, HOUR, dollars
from tests.support.docs import code_block
from tests.support.settled import SERIAL
from tests.support.sites import START
from tests.support.vectors import DOMAIN


@pytest.fixture(scope="module")
def kept_index(tmp_path_factory):
    return tmp_path_factory.mktemp("index") / "index.db"


@pytest.fixture
def statement(sledger, settled, kept_index):
    def statement(kind, *options):
        return sledger(
            "statement",
            kind,
            SITE,
            "--bundles",
            settled.bundles,
            *settled.options,
            "--index",
            kept_index,
            *options,
        )

    return statement


@pytest.fixture
def tenant(statement, settled, tmp_path):
    def tenant(account, *options):
        (tmp_path / "lease.txt").write_bytes(rental_contract(account))
        (tmp_path / "salt.txt").write_text(
            settled.salts["tenant-a" if account == "nobody" else account].hex()
        )
        return statement("tenant", tmp_path / "lease.txt", "--salt-file", tmp_path / "salt.txt", *options)

    return tenant


def published(settled, pattern):
    return [json.loads(path.read_text()) for path in (settled.bundles / SITE).glob(pattern)]


def test_machines__a_month__adds_up_the_records_and_shows_the_rest_apart(statement, settled):
    result = statement("machines", "--month", "September 2026", "--json")

    row = result.json["machines"][1]
    records = [
        each
        for each in published(settled, "2026*/SIM-0002.json")
        if each["hourStart"] != "2026-09-29T00:00:00Z"
    ]
    (supplement,) = published(settled, "supp*/SIM-0002*.json")
    assert (result.code, row["machineId"], row["hours"], row["unverifiedHours"]) == (0, "SIM-0002", 25, 0)
    assert (
        row["grossUsd"] == row["notFinalUsd"] == str(dollars(sum(int(each["grossUsdc"]) for each in records)))
    )
    assert Decimal(row["energyKwh"]) * 1000 == sum(each["energyWh"] for each in records)
    assert Decimal(row["utilisation"]) == round(
        Decimal(sum(each["gpuSeconds"] for each in records)) / (25 * 288), 1
    )
    assert row["supplementUsd"] == str(dollars(int(supplement["grossUsdc"])))
    assert (result.json["total"]["voidHours"], result.json["total"]["voidUsd"]) == (3, "13.68")


def test_machines__parts_of_the_receipts__add_up_to_the_chains_but_for_rounding(statement, settled):
    report, days = (
        statement("machines", "--json").json,
        list(settled.contracts.settlement.days(SITE, 0, 2**40)),
    )

    for name in ("received", "power", "fee", "owner"):
        parts = sum(Decimal(row[f"{name}Usd"]) for row in report["machines"])
        assert parts == Decimal(report["total"][f"{name}Usd"]) > 0
        assert abs(parts - dollars(sum(getattr(day, name) for day in days))) < Decimal("0.00001")
    received = Decimal(report["total"]["receivedUsd"]) + Decimal(report["unattributedUsd"])
    assert received == dollars(sum(day.received for day in days))


def test_machines__range_cuts_a_day__gives_it_no_receipts(statement):
    (row,) = statement("machines", "--from", "2026-09-29T01", "--machine", "SIM-0001", "--json").json[
        "machines"
    ]

    assert (row["hours"], row["grossUsd"], row["receivedUsd"]) == (23, "6.84", None)


def test_machines__table_and_csv__agree_and_keep_markup_as_text(statement):
    rows = list(csv.DictReader(io.StringIO(statement("machines", "--format", "CSV").out)))

    assert [row["machineId"] for row in rows] == ["SIM-0001", "SIM-0002", "odd"]
    assert (rows[2]["serials"], rows[2]["model"]) == (f"'{SERIAL}", "<b>X1")
    assert all(row["grossUsd"] in statement("machines").out for row in rows[:2])


def test_machines__a_bundle_is_missing__counts_its_hour_as_unverified_and_exits_2(
    sledger, posted_site, bundles
):
    shutil.rmtree(bundles / SITE / "2026-09-27T14")

    result = sledger("statement", "machines", SITE, "--bundles", bundles, *posted_site.options, "--json")

    assert (result.code, result.json["total"]["hours"], result.json["total"]["unverifiedHours"]) == (2, 10, 5)
    assert "could not be checked" in result.err


def test_machines__seven_days_on__shows_those_hours_as_final(rig, site, sledger):
    for hour in (0, 1):
        rig.meter(hour, [0])
        rig.work(hour + 1)
    site.advance_to(site.hour_start(169) + 60)

    result = sledger("statement", "machines", SITE, "--bundles", site.bundles, *site.options, "--json")

    second = int(rig.record(1)["grossUsdc"])
    assert [result.json["total"][name] for name in ("grossUsd", "notFinalUsd")] == [
        str(dollars(6_840_000 + second)),
        str(dollars(second)),
    ]


def test_tenant__in_a_mixed_hour__owes_its_own_line(tenant):
    report = tenant("tenant-b", "--json").json

    line = {
        "machineId": "SIM-0002",
        "part": "not final",
        "rateUsd": "0.7992",
        "hours": 1,
        "gpuHours": "2.00",
        "owedUsd": "1.5984",
    }
    assert (report["lines"], report["owedUsd"]) == ([line], "1.5984")


def test_tenant__supplements_and_void_hours__are_apart_and_only_the_first_are_owed(tenant):
    report = tenant("tenant-a", "--json").json

    assert (report["supplementUsd"], report["voidUsd"]) == ("4.44", "13.68")
    assert Decimal(report["owedUsd"]) == Decimal(report["notFinalUsd"]) + Decimal("4.44")


@pytest.mark.parametrize(
    ("invoice", "code", "words"),
    [
        ("$1.60", 0, "agrees with"),
        ("1,61", 1, "is $0.0116 above"),
        ("1,000.00", 1, "above"),
        ("1.59", 0, "below"),
    ],
)
def test_tenant__invoice__fails_only_if_it_is_above_the_records(tenant, invoice, code, words):
    result = tenant("tenant-b", "--invoice", invoice)

    assert (result.code, words in result.err) == (code, True)


def test_tenant__invoice_covers_hours_that_are_not_posted__could_not_be_checked(tenant):
    assert tenant("tenant-b", "--invoice", "99", "--month", "2026-09").code == 2


def test_tenant__another_document__says_that_nothing_matches(tenant):
    assert "match the site's exactly" in tenant("nobody").err


def add_machine(db, site, name, model, *records):
    """Each record is its hours before START, its rate, and any other columns."""
    db.execute(schema.sites.insert().prefix_with("OR IGNORE").values(site=site))
    body = encode(Machine(name, site, 8, 0, None, "in-service", model, ())).decode()
    db.execute(schema.machines.insert().values(machine_id=name, site=site, body=body))
    usual = {"machine_id": name, "site": site, "batch": 0, "gpu_seconds": 60, "standing": "good"}
    for age, rate, *changes in records:
        db.execute(
            schema.entries.insert(), usual | {"hour_start": START - age * HOUR, "rate": rate} | dict(changes)
        )


def test_read_prices__each_site_counts_once_and_only_by_its_verified_billed_records_of_a_day(tmp_path):
    with (
        closing(Index.open(str(tmp_path / "index.db"), DOMAIN, create=True)) as index,
        index.changing() as db,
    ):
        add_machine(db, "large", "a", "H100", *((age, 9000) for age in range(1, 25)))
        add_machine(db, "small", "b", "H100", (1, 100), (2, 100), (3, 5000))
        add_machine(db, "mixed", "c", "H100", (1, 200), (0, 1), (25, 1), (2, 1, ("standing", "void")))
        add_machine(db, "mixed", "d", "H100", (24, 301), (2, 0, ("gpu_seconds", 0)), (3, 1, ("batch", 1)))
        add_machine(db, "mixed", "e", "L40S", (1, 70))

        assert read_prices(db, START + 59) == {
            "H100": Price("H100", 250, sites=3, records=29, until=START),
            "L40S": Price("L40S", 70, sites=1, records=1, until=START),
        }
        assert read_prices(db, START + 2 * DAY) == {}


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("audit.md", ["valid 75 1", "warning void"]),
        ("statements.md", ["SIM-0002 ", "1.5984 0.4016 could not check"]),
    ],
)
def test_manual__python_example__runs(settled, tmp_path, monkeypatch, capsys, page, printed):
    monkeypatch.chdir(tmp_path)
    shutil.copy(settled.deployment, "deployment.json")
    (tmp_path / "bundles").symlink_to(settled.bundles)
    (tmp_path / "agreement.pdf").write_bytes(rental_contract("tenant-b"))
    (tmp_path / "salt.txt").write_text(settled.salts["tenant-b"].hex() + "\n")
    code = (
        code_block(page, "audit_site(").replace("IAD-4", SITE).replace("http://127.0.0.1:8545", settled.rpc)
    )

    exec(code.replace("4924.80", "2.00"), {})

    out = capsys.readouterr().out
    assert [words for words in printed if words not in out] == [], out


@pytest.mark.parametrize(
    ("options", "ask", "said"),
    [
        ({"month": "2026-09", "since": "2026-09-01"}, bool, "not both"),
        ({"month": "soon"}, bool, "An argument is wrong"),
        ({"quick": True}, lambda audit: audit.tenant_statement(bytes(32)), "Make a full one"),
        ({}, lambda audit: audit.tenant_statement("0x12"), "32 bytes"),
        ({}, lambda audit: audit.tenant_statement(bytes(32), "much"), "An argument is wrong"),
        ({}, lambda audit: audit.machine_statement(["typo"]), "has no machine typo"),
    ],
)
def test_audit_site__bad_argument__raises_with_the_cure(posted_site, options, ask, said):
    site = posted_site
    with (
        pytest.raises(SledgerError, match=said),
        audit_site(SITE, site.deployment, site.rpc, bundles=site.bundles, **options) as audit,
    ):
        ask(audit)
