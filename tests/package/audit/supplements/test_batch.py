"""Verifying a whole batch, on disk or fetched."""

import shutil

import pytest

from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import folder_cid
from sledger.bundles.sources import bundle_limits
from sledger.demo.site import SITE
from sledger.protocol.fields import format_cid
from tests.package.audit.supplements.books import ENTRY
from tests.package.audit.supplements.reports import failures, statuses
from tests.support.devices import serve_folder
from tests.support.sites import edit_json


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


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        (lambda folder: (folder / "notes.txt").write_text("x"), {"cid"}),
        (lambda folder: shutil.copy(folder / ENTRY, folder / "again.json"), {"cid", "files"}),
        (lambda folder: edit_json(folder / "_batch.json", recordCount=4), {"cid", "batch file"}),
        (lambda folder: edit_json(folder / "_batch.json", batch=9), {"posted"}),
        (lambda folder: (folder / "samples" / ENTRY).unlink(), {"cid", "supplements"}),
        (lambda folder: (folder / "proofs" / ENTRY).unlink(), {"cid", "supplements"}),
        (lambda folder: (folder / ENTRY).unlink(), {"cid", "files", "root", "totals"}),
        (lambda folder: (folder / ENTRY).write_text("{"), {"cid", "files", "root", "totals"}),
        (lambda folder: edit_json(folder / ENTRY, batch=2), {"cid", "files", "root", "totals"}),
        (lambda folder: edit_json(folder / ENTRY, energyWh=1), {"cid", "root", "totals", "supplements"}),
    ],
)
def test_verify__tampered_batch__exits_1_and_names_the_checks(verify, folder, change, failed):
    change(folder)

    result = verify(folder, "--json")

    assert (result.code, failures(result.json)) == (1, failed)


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
