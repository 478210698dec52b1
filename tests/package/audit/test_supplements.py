"""`sledger verify` of supplements and batches. The forgeries are in test_forgeries.py."""

import shutil

import pytest

from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import folder_cid
from sledger.bundles.sources import bundle_limits
from sledger.demo.site import SITE
from sledger.protocol.fields import format_cid
from tests.package.audit.books import BATCH, ENTRY, HOUR, Books, change_json, failures, statuses
from tests.support.devices import serve_folder
from tests.support.sites import edit_json, simulated_site


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """Three hours and two batches, the second under a new key. Tests must leave it as it is."""
    with simulated_site(tmp_path_factory.mktemp("late"), machines=2, hours=100) as site:
        books = Books(site)
        books.post_hour(0, (40, 0))
        books.post_hour(1, (10, 30))
        books.post_batch(books.late(0, 0), books.late(0, 1), books.late(1, 0))
        books.rotate()
        books.post_hour(2, (60, 20), ended=(True, False))
        books.post_batch(books.late(1, 1, count=45, ended=False))
        yield books


@pytest.fixture
def bundles(honest, tmp_path):
    return shutil.copytree(honest.site.bundles, tmp_path / "bundles")


@pytest.fixture
def folder(bundles):
    return bundles / SITE / BATCH


@pytest.fixture
def verify(sledger, honest):
    return lambda *arguments: sledger("verify", *arguments, *honest.site.options)


@pytest.fixture
def supplement(folder):
    return folder / ENTRY


def test_verify__honest_supplement__is_shown_apart_from_its_original(verify, supplement):
    result = verify(supplement)

    assert (result.code, result.out.count("\n  ok ")) == (0, 14)
    assert result.out.startswith(f"Supplement to SIM-0001 at SIM-1, hour {HOUR} UTC, in batch 1\n")
    assert "\nThis supplement adds 20 samples: 9,600 GPU-seconds" in result.out
    assert "\nThe original has 40 samples: 19,200 GPU-seconds" in result.out
    assert "\nTogether: 28,800 GPU-seconds in 60 samples are 8 GPU-hours, and make $7.20." in result.out


def test_verify__supplement_as_json__says_its_kind_and_has_calldata_that_the_ledger_accepts(
    verify, supplement, honest
):
    report = verify(supplement, "--calldata", "--json").json

    assert (report["kind"], report["batch"], report["verdict"]) == ("supplement", 1, "Valid")
    assert ["$2.40" in report["arithmetic"], "$4.80" in report["original"]] == [True, True]
    call = {"to": honest.domain.ledger, "data": report["calldata"]}
    assert int.from_bytes(honest.site.chain.node.web3.eth.call(call)) == 1
    assert "for the Ledger's verifySupplement:\n" + report["calldata"] in verify(supplement, "--calldata").out


def test_verify__supplement_without_its_proof__could_not_check_until_a_source_is_given(
    verify, supplement, bundles, tmp_path
):
    alone = shutil.copy(supplement, tmp_path / "emailed.json")

    result = verify(alone, "--json")

    assert (result.code, result.json["verdict"], statuses(result.json)["proof"]) == (2, None, "unknown")
    assert set(statuses(verify(alone, "--bundles", bundles, "--json").json).values()) == {"passed"}


@pytest.mark.parametrize(
    "change", [lambda path: path.unlink(), lambda path: edit_json(path, signature="0x" + "11" * 65)]
)
def test_verify__originals_samples_missing_or_forged__skips_the_link(verify, supplement, bundles, change):
    change(bundles / SITE / HOUR / "samples/SIM-0001.json")

    result = verify(supplement)

    assert (result.code, result.out.splitlines()[-1]) == (0, "VALID, without the check of link")


def test_verify__supplement_as_a_record_or_the_reverse__is_invalid(verify, supplement, bundles, tmp_path):
    as_record = shutil.copy(supplement, tmp_path / "a.json")
    change_json(as_record, lambda fields: fields.pop("batch"))
    as_supplement = shutil.copy(bundles / SITE / HOUR / "SIM-0001.json", tmp_path / "b.json")
    edit_json(as_supplement, batch=1)

    reports = [verify(file, "--bundles", bundles, "--json").json for file in (as_record, as_supplement)]

    assert [(each["kind"], each["verdict"]) for each in reports] == [
        ("record", "WrongSigner"),
        ("supplement", "WrongSigner"),
    ]


@pytest.mark.parametrize(
    "place", [f"{BATCH}/SIM-0002@{HOUR}.json", f"supplements-000002/{ENTRY}", f"{HOUR}/SIM-0001.json"]
)
def test_verify__genuine_supplement_in_anothers_place__is_invalid(verify, supplement, bundles, place):
    result = verify(shutil.copy(supplement, bundles / SITE / place), "--bundles", bundles, "--json")

    assert (result.code, failures(result.json)) == (1, {"path"})


def test_verify__bad_input__exits_2_with_the_cause(verify, folder, bundles, tmp_path):
    fetch, other = ("--bundles", bundles), folder / f"SIM-0002@{HOUR}.json"
    change_json(other, lambda fields: fields.pop("batch"))
    edit_json(folder / ENTRY, batch="1")
    results = {
        f"{other}: it is not the file that was published: batch": verify(other),
        f"{folder / ENTRY}: it is not the file that was published: batch": verify(folder / ENTRY),
        "it is not a record": verify(folder / "_batch.json"),
        "has posted batches 1 to 2": verify("--site", SITE, "--batch", 2**40, *fetch),
        "lists no site": verify("--site", "typo", "--batch", 1, *fetch),
        "--site and --batch": verify("--machine", "SIM-0001", "--batch", 1, *fetch),
        "Say what to check": verify("--site", SITE, "--batch", 1, "--hour", HOUR, *fetch),
        "Say where to fetch from": verify("--site", SITE, "--batch", 1),
        "cannot read it": verify("--site", SITE, "--batch", 2, "--bundles", folder),
    }

    assert [said for said, result in results.items() if result.code != 2 or said not in result.err] == []


def test_verify__honest_batch__lists_its_supplements_by_machine_then_hour(verify, folder):
    result, text = verify(folder, "--json"), verify(folder).out

    assert (result.code, result.json["kind"], result.json.keys() & {"records", "hourStart"}) == (
        0,
        "batch",
        set(),
    )
    assert [
        (each["kind"], each["machineId"], each["hourStart"][11:13]) for each in result.json["supplements"]
    ] == [
        ("supplement", "SIM-0001", "12"),
        ("supplement", "SIM-0001", "13"),
        ("supplement", "SIM-0002", "12"),
    ]
    assert text.startswith("SIM-1, batch 1 of supplements\n")
    assert "62,400 GPU-seconds in 3 supplements" in text


def test_verify__supplement_that_does_not_end_the_hour__is_valid_with_a_warning(verify, bundles):
    result = verify(bundles / SITE / "supplements-000002")

    assert result.code == 0
    assert "warning  SIM-0002@2026-09-27T13 samples: the meter signed 15 samples" in result.out


def test_verify__genuine_batch_under_another_number__is_invalid(verify, folder):
    result = verify(folder.rename(folder.with_name("supplements-000007")), "--json")

    assert (result.code, failures(result.json)) == (1, {"path"})


def test_verify__by_number_cid_or_machine__from_a_folder_kubo_and_a_gateway(verify, bundles, folder, kubo):
    for each in (bundles / SITE).iterdir():
        Kubo(kubo.api).publish(each, bundle_limits(5))

    for source in (("--kubo", kubo.api), ("--bundles", kubo.gateway), ("--bundles", bundles)):
        whole = verify("--site", SITE, "--batch", 1, *source, "--json")
        assert whole.code == 0
        assert {status for each in whole.json["supplements"] for status in statuses(each).values()} == {
            "passed"
        }
        # This one is in the second batch, so the first must be passed over.
        one = verify("--machine", "SIM-0002", "--hour", "2026-09-27T13", *source, "--json").json
        assert [(each["batch"], each["valid"]) for each in one["supplements"]] == [(2, True)]
        if source[1] != bundles:
            assert verify(format_cid(folder_cid(folder)), *source, "--json").json == whole.json


def test_verify__cid_of_a_batch_that_was_not_posted__is_invalid(verify, folder, kubo):
    edit_json(folder / ENTRY, energyWh=1)

    result = verify(
        format_cid(Kubo(kubo.api).publish(folder, bundle_limits(5))), "--kubo", kubo.api, "--json"
    )

    assert (result.code, result.json["kind"], failures(result.json)) == (1, "batch", {"cid"})


def test_verify__gateway_lacks_the_batch__could_not_check(verify, folder, tmp_path):
    with serve_folder(tmp_path) as url:
        by_cid = verify(format_cid(folder_cid(folder)), "--bundles", url)
        by_number = verify("--site", SITE, "--batch", 1, "--bundles", url)

    assert (by_cid.code, by_number.code) == (2, 2)
    assert "neither _hour.json nor _batch.json" in by_cid.err


def test_verify__unfinished_hour_of_a_machine__shows_its_supplement_after_the_record(verify, bundles):
    result = verify("--machine", "SIM-0001", "--hour", HOUR, "--bundles", bundles)

    record, supplement = result.out.split("\n\n")
    assert result.code == 0
    assert "batch 1 has one, which is checked separately: valid\n19,200 GPU-seconds" in record
    assert supplement.startswith("Supplement to SIM-0001")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda folder: edit_json(folder / ENTRY, energyWh=1), "checked separately: could not check"),
        (lambda folder: (folder / ENTRY).write_text("{"), "so verify batch 1"),
        (lambda folder: (folder / ENTRY).unlink(), "no batch that was posted since the hour has one"),
        (lambda folder: shutil.copy(folder / f"SIM-0002@{HOUR}.json", folder / ENTRY), "so verify batch 1"),
        (shutil.rmtree, "the search stopped"),
    ],
)
def test_verify__supplement_bad_or_not_found__warns_and_leaves_the_record_valid(
    verify, bundles, folder, change, said
):
    change(folder)

    result = verify("--machine", "SIM-0001", "--hour", HOUR, "--bundles", bundles, "--json")

    [check] = [check for check in result.json["checks"] if check["name"] == "supplement"]
    assert (result.code, check["status"], said in check["detail"]) == (0, "warning", True)


def test_verify__search__skips_a_finished_hour_and_earlier_batches_and_is_bounded(
    verify, bundles, monkeypatch
):
    def checks(machine, hour):
        report = verify("--machine", machine, "--hour", hour, "--bundles", bundles, "--json").json
        return {check["name"]: check["detail"] for check in report["checks"]}

    monkeypatch.setattr("sledger.audit.verifier._MOST_BATCHES", 1)

    assert "supplement" not in checks("SIM-0001", "2026-09-27T14")
    assert checks("SIM-0002", "2026-09-27T14")["supplement"].endswith("since the hour has one")
    assert checks("SIM-0002", "2026-09-27T13")["supplement"].endswith("batches from 2 on were not searched")
