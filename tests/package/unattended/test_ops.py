import json
import re
import shutil
import subprocess

import pytest
import requests

from tests.package.unattended.plant import Plant
from tests.support.shared import ROOT

DASHBOARD = (ROOT / "ops/grafana-dashboard.json").read_text()


def assert_promtool_passes(rule_tests):
    if not shutil.which("promtool"):
        pytest.skip("Prometheus is not installed: there is no `promtool` on PATH")
    result = subprocess.run(["promtool", "test", "rules", rule_tests], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("role", ["meter", "custodian", "keeper", "collector"])
def test_alerts__fire_when_they_should_and_not_before(role):
    assert_promtool_passes(ROOT / "ops" / f"{role}-alerts.test.yml")


def test_dashboard__every_query_runs__and_a_standby_is_left_out(tmp_path):
    values = {"leader": (1, 0), "next_hour_timestamp_seconds": (20, 0)}
    series = [
        {"series": f'sledger_custodian_{name}{{instance="{instance}"}}', "values": str(value)}
        for name, both in values.items()
        for instance, value in zip("ab", both, strict=True)
    ]
    queries = [
        {"expr": target["expr"], "eval_time": "1m", "exp_samples": []}
        for panel in json.loads(DASHBOARD)["panels"]
        for target in panel["targets"]
    ]
    queries[0]["exp_samples"] = [{"labels": '{instance="a"}', "value": 40}]
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": queries}]
    (tmp_path / "tests.yml").write_text(json.dumps({"tests": tests}))

    assert_promtool_passes(tmp_path / "tests.yml")


def test_alerts_and_dashboard__name_only_metrics_that_the_services_have(site, tmp_path):
    with Plant(site, tmp_path) as plant:
        plant.meters[0].configure(monitor="127.0.0.1:0")
        plant.start()
        plant.meter_minutes(0, range(3))
        plant.meters[0].wait_for("receipt")

        for service in plant.services[:2]:
            served = requests.get(f"http://127.0.0.1:{service.port('monitoring')}/metrics", timeout=30).text
            used = set(re.findall(r"sledger_\w+", (ROOT / "ops" / f"{service.role}-alerts.yml").read_text()))
            used |= set(re.findall(rf"sledger_{service.role}_\w+", DASHBOARD))
            assert len(used) > 5
            assert used <= set(re.findall(r"^sledger_\w+", served, re.MULTILINE))
