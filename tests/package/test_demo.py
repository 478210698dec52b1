import json

import pytest

from sledger.demo.chain import anvil
from tests.support.sites import START


def test_demo__by_default__has_each_kind_of_hour_catches_five_cheats_and_saves_an_honest_chain(
    sledger, tmp_path
):
    result = sledger("demo", "--out", tmp_path)

    assert (result.code, result.out.count("  caught  ")) == (0, 5)
    hours = sorted((tmp_path / "bundles/SIM-1").iterdir())
    records = [json.loads(path.read_text()) for hour in hours for path in hour.glob("SIM-*.json")]
    lines = [json.loads(path.read_text())["leases"] for hour in hours for path in hour.glob("proofs/*")]
    assert {record["samples"] for record in records} == {0, 57, 60}
    assert len({record["custodian"] for record in records}) == 2
    assert {len(leases) for leases in lines} == {0, 1, 2}
    with anvil(START, "--load-state", str(tmp_path / "anvil-state.json")) as rpc:
        options = ("--deployment", tmp_path / "deployment.json", "--rpc", rpc)
        assert [sledger("verify", hour, *options).code for hour in hours] == [0] * 4


@pytest.mark.parametrize(("machines", "hours"), [(1, 1), (2, 2)])
def test_demo__small_and_twice_on_a_running_chain__leaves_it_running(sledger, tmp_path, machines, hours):
    with anvil(START) as rpc:
        command = (
            "demo",
            "--out",
            tmp_path,
            "--rpc",
            rpc,
            "--machines",
            machines,
            "--hours",
            hours,
            "--json",
        )
        results = [sledger(*command), sledger(*command)]
        folders = list((tmp_path / "bundles/SIM-1").iterdir())

        assert [(result.code, len(result.json["hours"])) for result in results] == [(0, hours)] * 2
        assert len(folders) == hours
        assert (
            sledger("verify", folders[0], "--deployment", tmp_path / "deployment.json", "--rpc", rpc).code
            == 0
        )


def test_demo__no_anvil__runs_in_process(sledger, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    result = sledger("demo", "--out", tmp_path, "--machines", 1, "--hours", 2)

    assert result.code == 0
    assert "inside this process" in result.out


def test_demo__folder_with_real_bundles__is_left_alone(sledger, tmp_path):
    (tmp_path / "bundles").mkdir()

    assert sledger("demo", "--out", tmp_path).code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["bundles"]


def test_demo__month__gives_the_worked_figures(sledger, tmp_path):
    result = sledger("demo", "--month", "--out", tmp_path, "--json")

    def figures(name, *keys):
        return [" ".join(row[f"{key}Usd"] for key in keys) for row in result.json[name]]

    assert (result.code, result.json["audit"]) == (0, "valid")
    assert figures("invoices", "recorded", "corrected", "total", "paid", "refunded", "due") == [
        "950.40 1094.40 1094.40 1200.00 105.60 0.00",
        "1058.40 604.80 806.40 403.20 0.00 403.20",
    ]
    assert figures("machines", "received", "power", "fee", "owner", "unpaidPower") == [
        *["364.80 9.60 35.52 319.68 0.00"] * 3,
        "268.80 9.60 25.92 233.28 0.00",
        "0.00 0.00 0.00 0.00 2.40",
        "134.40 9.60 12.48 112.32 0.00",
    ]
    assert figures("owners", "withdrawn") == ["706.752", "552.96", "44.928"]
