"""Against a real API server. Slurm's answers are made up, in the form that a real `sacct` gave."""

import re
import sys
import time
from contextlib import contextmanager
from fractions import Fraction

import pytest
import requests

from sledger.allocations import Query, Reading
from sledger.allocations.collector.config import SlurmConfig
from sledger.allocations.collector.recorder import Recorder
from sledger.allocations.collector.slurm import follow_slurm
from tests.support.allocations import totals
from tests.support.guides import follow, in_this_process
from tests.support.kubernetes import CLAIMS, PODS, kubernetes, stamp
from tests.support.pods import container, pod
from tests.support.programs import BIN, running, wait_for
from tests.support.shared import ROOT

GPU = {"nvidia.com/gpu": "1"}


@pytest.fixture
def cluster(tmp_path):
    with kubernetes(tmp_path) as cluster:
        yield cluster


@contextmanager
def collecting(config):
    with running(
        [BIN / "sledger", "collector", "run", "--config", config], config.with_suffix(".log")
    ) as process:
        port = process.wait_for_log(r"Monitoring on 127.0.0.1:(\d+)")[1]
        process.get = lambda path: requests.get(f"http://127.0.0.1:{port}/{path}", timeout=30)
        process.metric = lambda name: float(
            re.search(rf"(?m)^sledger_collector_{name} (.*)", process.get("metrics").text)[1]
        )
        yield process


def wait_until_seen(collector):
    now = time.time()
    wait_for(lambda: collector.metric("seen_timestamp_seconds") > now, "the collector to catch up")


def gpu_seconds(allocations):
    found = {}
    for row in allocations.rows(Query(meter="gpu"), ["resource_id", "resource_name"]):
        (total,) = allocations.explain(Query(resource_id=row["resource_id"], meter="gpu")).totals
        found[f"{row['resource_name']} {row['profile']}"] = Fraction(total["exact"]) * 3600
    return found


def test_collector__a_real_cluster_through_a_restart_of_both__counts_what_it_saw(
    cluster, allocations, sledger, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config, start = tmp_path / "collector.toml", int(time.time()) - 7200

    def set_up():
        config.write_text(config.read_text().replace(":8741", ":0") + 'every = "1s"\n')
        assert "may list and watch pods" in sledger("collector", "doctor", "--config", config).out
        cluster.allow_the_collector()
        wait_for(lambda: sledger("collector", "doctor", "--config", config).code == 0, "the role")

    names = {"https://cluster.example.com:6443": cluster.url, "collector run": "collector doctor"}
    follow(
        "collector.md", in_this_process(sledger), names, {"doctor": set_up}, prints={"run": "watch the pods"}
    )
    for name in ("finishes", "vanishes"):
        cluster.run_pod(name, start, GPU)
    foreign = pod("of another cluster", finished=None)
    foreign["status"]["conditions"][0]["lastTransitionTime"] = stamp(start)
    allocations.add([foreign])

    with collecting(config) as collector:
        wait_until_seen(collector)
        request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": 2}}
        cluster.call(
            "POST", CLAIMS, {"metadata": {"name": "cards"}, "spec": {"devices": {"requests": [request]}}}
        )
        uid = cluster.run_pod(
            "claims", start, {}, resourceClaims=[{"name": "gpu", "resourceClaimName": "cards"}]
        )
        results = [
            {"request": "gpu", "driver": "gpu.nvidia.com", "pool": "n1", "device": f"gpu-{n}"} for n in (0, 1)
        ]
        allocated = {
            "allocation": {"devices": {"results": results}},
            "reservedFor": [{"resource": "pods", "name": "claims", "uid": uid}],
        }
        cluster.call("PATCH", f"{CLAIMS}/cards/status", {"status": allocated})
        cluster.call("DELETE", f"{CLAIMS}/cards")
        cluster.call("PATCH", f"{PODS}/claims", {"metadata": {"labels": {"project": "late"}}})
        cluster.set_status(
            "finishes",
            "Succeeded",
            {"terminated": {"exitCode": 0, "finishedAt": stamp(finish := int(time.time()))}},
        )
        cluster.remove("finishes")
        wait_until_seen(collector)
        assert (collector.metric("running"), collector.get("health").status_code) == (2, 200)
        used = set(re.findall(r"sledger_\w+", (ROOT / "ops/collector-alerts.yml").read_text()))
        assert used <= set(re.findall(r"(?m)^sledger_\w+", collector.get("metrics").text))

        cluster.call("PATCH", f"{PODS}/claims", {"metadata": {"labels": {"project": None}}})
        wait_until_seen(collector)
        unlabelled = time.time()
        cluster.kill()
        wait_for(lambda: collector.get("health").status_code == 503, "it to be missed")
        cluster.start()
        cluster.run_pod("after", start, GPU)
        wait_until_seen(collector)
        wait_for(lambda: collector.get("health").status_code == 200, "it to recover")
        assert collector.log.count("Listed the pods") > 1
    last_seen = Recorder(allocations.database, "main", Reading()).seen_until() // 10**6

    cluster.remove("vanishes")
    with collecting(config) as collector:
        wait_until_seen(collector)
        assert (collector.stop(), "1 had vanished" in collector.log, "for-the" in collector.log) == (
            0,
            True,
            False,
        )

    found = gpu_seconds(allocations)
    assert (whole := found["after whole"]) > last_seen - start
    assert found == {
        "finishes whole": finish - start,
        "vanishes whole": last_seen - start,
        "after whole": whole,
        "claims whole": 2 * whole,
        "train-0 whole": whole,
    }
    assert (
        0 < float(totals(allocations, "label:project", meter="gpu")["late"]) * 1800 < unlabelled - finish + 1
    )


def test_record__one_pod_that_cannot_be_read_or_contradicts__holds_up_no_other(allocations):
    recorder = Recorder(allocations.database, "main", Reading())
    pods = [
        pod("unreadable", spec={"containers": [container(cpu="lots")]}),
        *(pod("contradicts", spec={"containers": [container(cpu=cpu)]}) for cpu in "12"),
        pod("good"),
    ]

    recorder.record((each["metadata"]["uid"], each) for each in pods)

    assert (recorder.running(), sorted(recorder.refused)) == ({"good"}, ["contradicts", "unreadable"])


def test_record__slurm_changes_a_job_and_changes_it_back__counts_its_last_word_unless_a_person_overruled(
    allocations,
):
    def job(hours):
        times = {"Start": 1790503200, "End": 1790503200 + hours * 3600}
        return {"JobID": "7", "Account": "lab", **times, "AllocTRES": "gres/gpu=1"}

    def hours_after(hours):
        Recorder(allocations.database, "hpc", Reading()).record([("7", job(hours))])
        allocations.run("2026-09-28")
        return totals(allocations).get("gpu whole")

    assert [hours_after(each) for each in (5, 3, 5, 5, 3)] == ["5", "3", "5", "5", "3"]
    allocations.add([job(1)])
    assert hours_after(3) == "1"
    allocations.withdraw(resource_id="7")
    assert hours_after(5) is None


def test_follow_slurm__a_forged_row_and_a_mended_runaway__count_for_nothing(allocations, tmp_path):
    def sacct(recent, by_id):
        (path := tmp_path / "sacct").write_text(
            f"#!{sys.executable}\nimport sys\n"
            "mark = next(word for word in sys.argv if word.startswith('--delimiter='))[12:]\n"
            f"for job in {by_id!r} if '-j' in sys.argv else {recent!r}:\n    print(*job, '', sep=mark)\n"
        )
        path.chmod(0o755)
        return SlurmConfig(sacct=str(path), tenant="User")

    def job(number, end, key=""):
        state = "RUNNING" if end == "Unknown" else "COMPLETED"
        return (
            "hpc",
            number,
            "lab",
            "u1",
            state,
            1790503200,
            end,
            "00:00:00",
            "g1",
            "gres/gpu=1",
            "main",
            "normal",
            key,
        )

    recorder = Recorder(allocations.database, "hpc", Reading())
    forged = "x|\n" + "|".join(map(str, job(9, 1790589600)))
    follow_slurm(sacct([job(1, "Unknown", forged), job(2, "Unknown")], []), recorder)
    assert (recorder.running(), recorder.refused) == ({"hpc/1", "hpc/2"}, {})

    follow_slurm(sacct([job(1, 1790506800, forged)], [job(2, 1790503200)]), recorder)
    allocations.run()

    assert (totals(allocations, "tenant,resource_id"), recorder.running()) == ({"u1 hpc/1": "1"}, set())
