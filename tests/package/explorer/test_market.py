"""The market's demo, and the explorer on what it leaves."""

import json
from decimal import Decimal

import pytest
import requests
from playwright.sync_api import expect

from sledger.demo.chain import anvil
from sledger.demo.workload import MODEL
from tests.support.programs import BIN, finished, running
from tests.support.sites import START


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with anvil(START) as rpc:
        command = [
            BIN / "sledger",
            "demo",
            "--market",
            "--rpc",
            rpc,
            "--out",
            tmp_path_factory.mktemp("demo"),
            "--json",
        ]
        ended = finished(command)
        assert ended.returncode == 0, ended.stderr
        said = json.loads(ended.stdout)
        yield said | {"options": ["--deployment", said["deployment"], "--rpc", rpc, "--index", said["index"]]}


@pytest.fixture(scope="module")
def url(demo, tmp_path_factory):
    command = [
        BIN / "sledger",
        "explorer",
        *demo["options"],
        "--bundles",
        demo["bundles"],
        "--listen",
        "127.0.0.1:0",
    ]
    with running(command, tmp_path_factory.mktemp("log") / "explorer.log") as explorer:
        yield explorer.wait_for_log(r"(http://\S+)/ ")[1]


def test_demo__market__has_each_ending_and_every_dollar_is_accounted_for(demo):
    whole, stalled, early = demo["leases"]
    figures = (
        "gpus",
        "rateUsd",
        "confirmedSeconds",
        "escrowUsd",
        "chargedUsd",
        "paidUsd",
        "feeUsd",
        "refundedUsd",
    )

    assert [whole[name] for name in figures] == [
        1,
        "0.799200",
        1200,
        "0.266400",
        "0.266400",
        "0.239760",
        "0.026640",
        "0.000000",
    ]
    assert (stalled["state"], stalled["refundedUsd"]) == ("expired", stalled["escrowUsd"])
    assert Decimal(early["chargedUsd"]) == Decimal("0.7992") * 2 * early["confirmedSeconds"] / 3600
    assert [rental["verdicts"] for rental in demo["rentals"]] == [
        ["settled", "missed", "settled"],
        ["settled"] * 4 + ["closed"] * 68,
    ]
    for rental in demo["rentals"]:
        assert Decimal(rental["paidUsd"]) == Decimal(rental["epochPriceUsd"]) * rental["verdicts"].count(
            "settled"
        )
        assert Decimal(rental["paidUsd"]) + Decimal(rental["refundedUsd"]) == Decimal(rental["totalUsd"])
    assert demo["slashes"] == [{"amountUsd": "24.200000", "rewardUsd": "4.840000"}]
    assert sum(map(Decimal, demo["withdrawn"].values())) + Decimal(demo["bond"]["amountUsd"]) == 300 + 242


def test_quote__with_an_index__shows_the_price_index_beside_it(sledger, demo):
    quote = sledger("rental", "quote", "SIM-0001", "--term", "2h", *demo["options"], "--json").json

    assert (quote["model"], quote["indexUsd"], quote["indexSites"]) == (MODEL, "0.799200", 1)
    assert sledger("market", "prices", *demo["options"], "--json").json["prices"] == demo["prices"]


def test_api__receipts__are_newest_first_and_say_nothing_of_who_ran_what(url):
    receipts = requests.get(f"{url}/api/v1/receipts").json()

    assert ([each["id"] for each in receipts["receipts"]], receipts["moreBefore"]) == ([5, 4, 3], None)
    assert set(receipts["receipts"][0]) == {
        "id",
        "state",
        "end",
        "model",
        "gpus",
        "confirmedSeconds",
        "chargedUsd",
        "feeUsd",
    }
    assert [
        each["chargedUsd"] for each in requests.get(f"{url}/api/v1/receipts?before=4").json()["receipts"]
    ] == ["0.266400"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("rentals/3", 404),
        ("rentals/99", 404),
        ("rentals/0", 404),
        ("rentals?before=-1", 400),
        ("receipts?before=x", 400),
    ],
)
def test_api__no_such_rental_or_page__says_so(url, path, status):
    answer = requests.get(f"{url}/api/v1/{path}")

    assert (answer.status_code, list(answer.json())) == (status, ["error"])


def test_pages__from_a_rental__lead_to_the_record_of_its_missed_hour(page):
    page.goto("/receipts")
    expect(page.get_by_role("row").filter(has_text="0:20:00")).to_contain_text("$0.266400")
    page.get_by_role("link", name="Prices").click()
    expect(page.get_by_role("region", name="Price index")).to_contain_text("$0.7992")
    page.get_by_role("link", name="Rentals").click()
    page.get_by_role("link", name="1, on SIM-0002").click()

    page.get_by_role("listitem").filter(has_text="missed").get_by_role("link").click()

    expect(page.get_by_role("status")).to_contain_text("This record is valid")
    expect(page.locator("main")).to_contain_text("GPU 0 in 20 samples")
