"""Verifying one supplement's file."""

import json
import shutil

import pytest

from sledger.demo.site import SITE
from tests.package.audit.supplements.books import BATCH, ENTRY, HOUR
from tests.package.audit.supplements.reports import failures, statuses
from tests.support.sites import edit_json


@pytest.fixture
def supplement(folder):
    return folder / ENTRY


def change_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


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


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({"grossUsdc": "2400001"}, "rules"),
        ({"machineId": "nobody"}, "machine"),
        ({"samples": 19, "energyWh": 0}, "ceiling"),
        ({"samples": 0, "gpuSeconds": 0, "energyWh": 0, "grossUsdc": "0"}, "adds"),
        ({"batch": 0}, "posted"),
        ({"batch": 3}, "posted"),
        ({"batch": 2}, "signature"),
        ({"energyWh": 1}, "signature"),
        ({"hourStart": "2030-01-01T00:00:00Z"}, "signature"),
        ({"prevHash": "0x" + "11" * 32}, "signature"),
        ({"custodian": "0x" + "11" * 20}, "custodian"),
    ],
)
def test_verify__changed_field__exits_1_and_names_the_check(verify, supplement, changes, failed):
    edit_json(supplement, **changes)

    result = verify(supplement, "--json")

    assert (result.code, failures(result.json)) == (1, {failed})


@pytest.mark.parametrize(
    ("file", "change", "failed"),
    [
        ("proofs", lambda proof: proof.update(index=1), {"proof"}),
        ("proofs", lambda proof: proof["original"].update(index=1), {"original"}),
        ("proofs", lambda proof: proof["original"]["record"].update(energyWh=1), {"original"}),
        ("proofs", lambda proof: proof["original"]["record"].update(signature="0x"), {"original"}),
        ("proofs", lambda proof: proof["leases"][0].update(rateUsdcPerGpuHour="1"), {"leases", "samples"}),
        ("samples", lambda late: late["samples"].pop(), {"samples"}),
        ("samples", lambda late: late.update(afterCount=39), {"samples"}),
        ("samples", lambda late: late.update(afterCount=255), {"samples"}),
        ("samples", lambda late: late.update(afterHead="0x" + "11" * 32), {"samples"}),
        ("samples", lambda late: late.update(samples=[], ended=False, signature=None), {"samples"}),
        ("samples", lambda late: late.update(contracts={}), {"samples"}),
    ],
)
def test_verify__changed_companion_file__exits_1(verify, folder, file, change, failed):
    change_json(folder / file / ENTRY, change)

    result = verify(folder / ENTRY, "--json")

    assert (result.code, failures(result.json)) == (1, failed)
    assert (result.json["together"] is None) == (result.json["verdict"] != "Valid")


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
        f"{other}: batch: it is missing": verify(other),
        f"{folder / ENTRY}: batch: ": verify(folder / ENTRY),
        "it is not a record": verify(folder / "_batch.json"),
        "has posted batches 1 to 2": verify("--site", SITE, "--batch", 2**40, *fetch),
        "lists no site": verify("--site", "typo", "--batch", 1, *fetch),
        "--batch with --site": verify("--machine", "SIM-0001", "--batch", 1, *fetch),
        "or else --hour": verify("--site", SITE, "--batch", 1, "--hour", HOUR, *fetch),
        "Say where to fetch from": verify("--site", SITE, "--batch", 1),
        "cannot read it": verify("--site", SITE, "--batch", 2, "--bundles", folder),
    }

    assert [said for said, result in results.items() if result.code != 2 or said not in result.err] == []
