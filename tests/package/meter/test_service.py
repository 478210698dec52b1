import json
import re
import resource
from contextlib import contextmanager
from threading import Event, Thread

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from sledger.chain.deployment import read_deployment
from sledger.meter.buffer import Buffer
from sledger.meter.config import MeterConfig
from sledger.meter.service import run_meter
from sledger.meter.status import read_status
from sledger.protocol.units import HOUR, format_time
from sledger.system.clock import Clock
from sledger.system.config import read_toml
from tests.support.programs import wait_for
from tests.support.shared import ROOT
from tests.support.sites import START


@pytest.fixture
def meter(install, custodian):
    return install("--custodian", custodian.url, "--monitor", "127.0.0.1:0")


@contextmanager
def monitored(meter):
    with meter.run() as process:
        url = "http://" + process.wait_for_log(r"Monitoring on ([\d.]+:\d+)")[1]

        def metrics():
            families = text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=30).text)
            series = (sample for family in families for sample in family.samples)
            return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in series}

        process.metrics, process.health = metrics, lambda: requests.get(f"{url}/health", timeout=30)
        process.wait_for = lambda name, least: wait_for(
            lambda: metrics().get(f"sledger_meter_{name}", 0) >= least, name, seconds=30
        )
        yield process


def events(process):
    return [json.loads(line)["event"] for line in process.log.splitlines()]


def test_run__link_drops_and_returns__retries_within_the_minute_and_complains_once(meter, custodian):
    custodian.status, custodian.time = lambda: 503, START + 55
    with monitored(meter) as process:
        process.wait_for("samples_total", 1)
        meter.set_clock(START + 60)
        process.wait_for("backlog_samples", 2)
        process.wait_for("failed_deliveries_total", 5)
        assert process.health().status_code == 503
        assert (meter.status()["backlogSamples"], meter.status()["lastDelivery"]) == (2, None)

        custodian.status = lambda: 200
        wait_for(lambda: process.health().ok, "health")

        assert custodian.minutes == {START: [0, 1]}
        assert meter.status() == {
            "machineId": "sled",
            "lastSample": "2026-09-27T10:01:00Z",
            "backlogSamples": 0,
            "backlogSince": None,
            "bufferedHours": 1,
            "refusedHours": 0,
            "withheldHours": 0,
            "refusal": None,
            "lastDelivery": "2026-09-27T10:00:55Z",
            "custodian": custodian.url,
            "skewSeconds": 5,
        }
        alerted = set(re.findall(r"sledger_meter_\w+", (ROOT / "ops" / "meter-alerts.yml").read_text()))
        assert alerted <= {name.split()[0] for name in process.metrics()}
        assert process.stop() == 0
    assert events(process)[-3:] == ["delivery_failed", "delivery_failed_ended", "stopped"]
    assert events(process).count("delivery_failed") == 1
    assert meter.status()["bufferedHours"] == 1


def test_run__disk_writes_fail_for_a_minute__goes_on_without_a_restart(meter, custodian):
    with monitored(meter) as process:
        process.wait_for("samples_total", 1)
        limits = resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
        meter.set_clock(START + 60)
        process.wait_for("missed_minutes_total error", 1)
        assert "Check the disk" in process.health().text

        resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, limits)
        meter.set_clock(START + 120)

        wait_for(lambda: custodian.minutes == {START: [0, 2]}, "delivery")
        assert process.stop() == 0


def test_run__no_lease_state_and_a_refusal__are_problems_and_do_not_flood(meter, custodian):
    custodian.refused = {START}
    (meter.folder / "holders.json").write_text("{")
    meter.set_clock(START)
    with monitored(meter) as process:
        for minute in range(3):
            meter.set_clock(START + 60 * minute)
            process.wait_for("missed_minutes_total leases", minute + 1)
        process.wait_for("refused", 1)

        problems = " ".join(process.health().json()["problems"])
        assert "holder source" in problems
        assert "does not list" in problems
        assert process.metrics()["sledger_meter_source_up leases"] == 0
    assert (events(process).count("source_failed"), events(process).count("hour_refused")) == (1, 1)


def test_run__sigterm_while_the_custodian_hangs__exits_0(meter, custodian):
    released = Event()
    custodian.status = lambda: released.wait(60) and 503
    with meter.run() as process:
        wait_for(lambda: custodian.uploads, "an upload")
        assert process.stop() == 0
        released.set()
    assert "delivery_failed" not in events(process)


def test_run__hours_that_a_wrong_clock_signed__are_withheld_once_the_time_is_confirmed(meter, custodian):
    def run_at(now, steady, until):
        meter.set_clock(now)
        stop, config = Event(), read_toml(MeterConfig, meter.config)
        thread = Thread(target=run_meter, args=(config, Clock(lambda: now, 0.01, steady), stop))
        thread.start()
        try:
            wait_for(lambda: until(read_status(config, domain)), "the meter", seconds=20)
        finally:
            stop.set()
            thread.join()

    domain = read_deployment(meter.folder / "deployment.json").domain
    (meter.folder / "meter-data").mkdir()
    Buffer(meter.folder / "meter-data" / "meter.db", domain, "sled").close()
    custodian.status = lambda: 503
    run_at(START + 5 * HOUR, None, lambda status: status.last_sample)
    custodian.status, custodian.refused = lambda: 200, {START + 5 * HOUR}
    run_at(START, lambda: 0, lambda status: status.withheld_hours and not status.backlog_samples)
    custodian.refused, custodian.time = set(), START + 6 * HOUR
    run_at(START + 6 * HOUR, lambda: 0, lambda _: START + 6 * HOUR in custodian.minutes)

    assert list(custodian.minutes) == [START, START + 6 * HOUR]
    assert meter.status()["lastSample"] == format_time(START + 6 * HOUR)
