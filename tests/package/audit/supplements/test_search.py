"""Looking for the supplement of an unfinished record."""

import shutil

import pytest

from tests.package.audit.supplements.books import ENTRY, HOUR
from tests.support.sites import edit_json


def test_verify__unfinished_hour_of_a_machine__shows_its_supplement_after_the_record(verify, bundles):
    result = verify("--machine", "SIM-0001", "--hour", HOUR, "--bundles", bundles)

    record, supplement = result.out.split("\n\n")
    assert result.code == 0
    assert "batch 1 has one, shown apart: valid\n19,200 GPU-seconds" in record
    assert supplement.startswith("Supplement to SIM-0001")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda folder: edit_json(folder / ENTRY, energyWh=1), "shown apart: invalid"),
        (lambda folder: (folder / ENTRY).write_text("{"), "the search for it stopped"),
        (lambda folder: (folder / ENTRY).unlink(), "none from batches 1 to 2"),
        (lambda folder: shutil.copy(folder / f"SIM-0002@{HOUR}.json", folder / ENTRY), "verify that batch"),
        (shutil.rmtree, "the search for it stopped"),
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

    monkeypatch.setattr("sledger.audit.supplement_search._MOST_BATCHES", 1)

    assert "supplement" not in checks("SIM-0001", "2026-09-27T14")
    assert checks("SIM-0002", "2026-09-27T14")["supplement"].endswith("none from batches 2 to 2")
    assert checks("SIM-0002", "2026-09-27T13")["supplement"].endswith("later ones were not searched")
