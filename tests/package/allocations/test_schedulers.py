"""The sacct recordings are real. The pods and the other jobs are made up."""

import json

import pytest

from tests.support.shared import shared

BY_NUMBER = (
    "--map",
    "JobID=1,Account=4,State=5,Start=6,End=7,NodeList=28,AllocTRES=30",
    "--timezone",
    "Europe/Oslo",
)
SACCT = "JobID|Account|User|State|Start|End|NodeList|AllocTRES\n"


def test_sacct__jobs_with_steps__count_each_job_once(load, exported):
    assert load(shared("devices/slurm/sacct-job-and-steps.txt").read_text(), *BY_NUMBER).code == 0

    assert exported("resource_id,machine,meter", "--resource", "974724") == {
        "974724 gpu-10 gpu": "0.065000",
        "974724 gpu-10 vcpu": "0.520000",
        "974724 gpu-10 memory": "4.160000",
    }
    assert list(exported("resource_id", "--meter", "gpu")) == ["974724", "974725", "974728", "974729"]


def test_sacct__typed_gpus_and_a_pending_job__count_once_and_not_at_all(load, exported):
    assert load(shared("devices/slurm/sacct-typed-and-untyped.txt").read_text(), *BY_NUMBER).code == 0

    in_an_hour = exported("resource_id,profile", "--meter", "gpu", "--hour", "2025-09-24T00:00Z")

    assert in_an_hour == {"1879824 a100": "1.000000", "1902893 a100_80": "4.000000"}


def test_sacct__a_job_ends_and_is_requeued_between_two_imports__has_both_runs(load, exported):
    tres = "cpu=1,gres/gpu:1g.10gb=2,gres/gpu=3,gres/gpumem=80G,gres/shard:a100=5,gres/shard=5,mem=512M"
    load(f"{SACCT}7_1|lab|u1|RUNNING|1790503200|Unknown|g[1-2]|{tres}\n", "--map", "tenant=User")

    later = f"7_1|lab|u1|REQUEUED|1790503200|1790506800|g[1-2]|{tres}\n"
    later += "7_1|lab|u1|CANCELLED by 0|1790510400|1790514000|g3|cpu=1,gres/gpu=1\n"
    assert (
        load(
            f"{SACCT}{later}8|lab|u1|CANCELLED by 0|None|1790506800|None assigned|\n", "--map", "tenant=User"
        ).code
        == 0
    )

    assert exported("tenant,meter,profile") == {
        "u1 gpu 1g.10gb": "2.000000",
        "u1 gpu shard": "5.000000",
        "u1 gpu whole": "2.000000",
        "u1 memory": "0.500000",
        "u1 vcpu": "2.000000",
    }


def test_sacct__quotes_in_job_names__are_only_characters(load, exported):
    jobs = [f"{n}|{name}|lab|1790503200|1790506800|cpu=1\n" for n, name in enumerate(('"a', "b", 'c"'))]

    assert load("JobID|JobName|Account|Start|End|AllocTRES\n" + "".join(jobs)).code == 0

    assert list(exported("resource_id")) == ["0", "1", "2"]


def test_sacct__without_the_needed_fields__says_which_to_ask_for(load):
    assert "-o JobID,Account" in load("JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n").err


def at(time):
    return f"2026-09-27T{time}:00Z"


def container(restart_policy=None, limits=None, **requests):
    return {"resources": {"requests": requests, "limits": limits or {}}} | (
        {"restartPolicy": restart_policy} if restart_policy else {}
    )


def pod(uid="u1", scheduled="10:00", finished=None, spec=None, **metadata):
    conditions = [
        {
            "type": "PodScheduled",
            "status": str(bool(scheduled)),
            "lastTransitionTime": at(scheduled or "09:00"),
        }
    ]
    state = {"terminated": {"finishedAt": at(finished)}} if finished else {"running": {}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "uid": uid,
            "name": "train-0",
            "namespace": "ml",
            "creationTimestamp": at("09:00"),
            **metadata,
        },
        "spec": {"nodeName": "n1", "containers": [container(limits={"nvidia.com/gpu": 1})], **(spec or {})},
        "status": {
            "phase": "Succeeded" if finished else "Running",
            "conditions": conditions,
            "containerStatuses": [{"state": state}],
        },
    }


def listing(*pods):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": pods}, indent=4)


def test_pods__a_listing__counts_what_the_scheduler_reserved_from_scheduling_to_termination(load, exported):
    spec = {
        "initContainers": [container("Always", cpu="100m", memory="1Gi"), container(cpu="4", memory="512Mi")],
        "containers": [
            container(cpu="1500m", memory="2147483648", limits={"cpu": "8", "nvidia.com/mig-1g.10gb": "2"}),
            {},
        ],
        "overhead": {"cpu": "0.25"},
    }
    pods = (
        pod(finished="11:00", spec=spec, labels={"team": "vision"}),
        pod("u2", "11:00", "11:30"),
        pod("u3", None),
    )

    assert load(listing(*pods), "--tenant-label", "team", encoding="utf-16").code == 0

    assert exported("tenant,resource_name,resource_id,meter,profile") == {
        "ml train-0 u2 gpu whole": "0.500000",
        "vision train-0 u1 gpu 1g.10gb": "2.000000",
        "vision train-0 u1 memory": "3.000000",
        "vision train-0 u1 vcpu": "4.350000",
    }


@pytest.mark.parametrize("order", [1, -1])
def test_pods__a_watch_with_a_resize_and_a_deletion__follows_both(load, exported, order):
    bigger = {
        "spec": {"containers": [container(cpu="4")]},
        "managedFields": [{"subresource": "resize", "time": at("11:00")}],
    }
    events = [
        ("ADDED", pod(spec={"containers": [container(cpu="1")]})),
        ("BOOKMARK", {"metadata": {}}),
        ("MODIFIED", pod(**bigger, deletionTimestamp=at("12:30"))),
        ("DELETED", pod(**bigger, finished="12:00", deletionTimestamp=at("12:01"))),
        ("DELETED", pod("forced", deletionTimestamp=at("10:15"))),
    ]

    for kind, each in events[::order]:
        assert load(json.dumps({"type": kind, "object": each}, indent=2) * 2).code == 0

    assert exported("resource_id,meter") == {"forced gpu": "0.250000", "u1 vcpu": "5.000000"}


def test_pods__one_is_gone_from_the_next_listing__is_warned_of_until_it_is_ended(load, exported):
    load(listing(pod(), pod("u2")))
    assert "1 pods still count" in load(listing(pod(finished="11:00"))).err

    assert load(listing(), "--end-unlisted", at("12:00")).err == ""

    assert exported("resource_id") == {"u1": "1.000000", "u2": "2.000000"}


def test_pods__evicted_with_no_finish_time__count_until_the_eviction_and_not_the_init_container(
    load, exported
):
    evicted = pod()
    evicted["status"] |= {
        "phase": "Failed",
        "containerStatuses": [
            {"state": {"terminated": {"reason": "ContainerStatusUnknown", "finishedAt": None}}}
        ],
        "initContainerStatuses": [{"state": {"terminated": {"finishedAt": at("10:01")}}}],
    }
    evicted["status"]["conditions"] += [
        {"type": "DisruptionTarget", "status": "True", "lastTransitionTime": at("15:00")}
    ]

    load(listing(evicted))

    assert exported("meter") == {"gpu": "5.000000"}


def test_pods__labelled_in_mid_life_and_its_start_restated__is_one_pod_of_the_label(load, exported):
    later = pod(scheduled="10:05", finished="11:00", labels={"team": "vision"})

    assert load(listing(pod(), later), "--tenant-label", "team").code == 0

    assert exported("tenant") == {"vision": "1.000000"}


def test_pods__a_wrong_quantity_or_a_resize_with_no_time__names_the_cure(load):
    wrong = pod(spec={"containers": [container(cpu="lots")]})
    assert (
        "the pod 'train-0': spec.containers[0].resources.requests.cpu: write a quantity"
        in load(listing(pod(), wrong)).err
    )
    assert "--show-managed-fields" in load(listing(pod(), pod(spec={"containers": [container(cpu="1")]}))).err
    assert "list only pods" in load(listing({"kind": "Node"}), "--end-unlisted", at("12:00")).err
