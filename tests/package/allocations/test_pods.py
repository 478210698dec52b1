"""The pods and the claims are made up."""

import json

import pytest

from sledger.allocations import history
from sledger.allocations.facts import Fact
from sledger.allocations.readers.values import parse_instant
from tests.support.pods import at, changed, claim, container, listing, pod

CLAIMING = {"containers": [{}], "resourceClaims": [{"name": "card"}]}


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
    assert "lacks 1 running pod." in load(listing(pod(finished="11:00"))).err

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


def with_status(each, **status):
    return each | {"status": status}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "poorer",
    [
        {"phase": "Failed"},
        {"phase": "Failed", "startTime": at("10:00")},
        {
            "phase": "Failed",
            "initContainerStatuses": [{"state": {"terminated": {"finishedAt": at("10:01")}}}],
        },
        {"phase": "Failed", "containerStatuses": [{"state": {"terminated": {"finishedAt": at("10:01")}}}]},
        {"phase": "Failed", "containerStatuses": [{"state": {"terminated": {"finishedAt": None}}}]},
    ],
)
def test_pods__a_poorer_status_with_no_good_time__end_when_they_were_last_seen(load, exported, poorer, order):
    for each in [pod(managedFields=changed("14:00")), with_status(pod(), **poorer)][::order]:
        assert load(json.dumps(each)).code == 0

    assert exported("meter") == {"gpu": "4.000000"}


def test_pods__an_end_that_nothing_dates__is_named_and_a_delete_event_gives_it(load, exported):
    load(json.dumps(pod()))
    assert "not recorded" in load(json.dumps(with_status(pod(), phase="Failed"))).err

    load(json.dumps({"event": "delete", "time": at("13:00"), "resource_id": "u1"}))

    assert exported("meter") == {"gpu": "3.000000"}


def resized(asked, granted, time, condition=None, finished=None):
    spec = {"containers": [container(cpu=asked)]}
    each = pod(spec=spec, finished=finished, managedFields=changed("11:00", "resize") + changed(time))
    each["status"]["containerStatuses"][0] |= {"allocatedResources": {"cpu": granted}} if granted else {}
    each["status"]["conditions"] += [{"type": condition, "status": "True"}] if condition else []
    return each


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("later", "hours"),
    [
        ([resized("8", "2", "11:00"), resized("8", "8", "11:00")], "26"),
        ([resized("8", "2", "11:00", "PodResizePending"), resized("8", "8", "13:00")], "14"),
        ([resized("8", None, "11:00", "PodResizePending")], "8"),
        (
            [resized("8", "2", "11:00", "PodResizePending"), resized("8", None, "14:00", finished="14:00")],
            "8",
        ),
        ([with_status(resized("8", None, "14:00"), phase="Failed", startTime=at("10:00"))], "8"),
        ([resized("8", "8", "11:00"), pod(spec={"containers": [container(cpu="8")]})], "26"),
    ],
    ids=["at once", "deferred", "no status", "never", "rebooted", "then listed without times"],
)
def test_pods__a_resize__counts_from_when_the_node_granted_it(load, exported, later, hours, order):
    first = pod(spec={"containers": [container(cpu="2")]}, deletionTimestamp=at("14:00"))

    assert load(listing(*[first, *later][::order])).code == 0

    assert exported("meter") == {"vcpu": f"{hours}.000000"}


@pytest.mark.parametrize(
    ("limits", "annotations", "counted"),
    [
        ({"nvidia.com/gpu": 2, "nvidia.com/gpucores": 30}, {}, "share 0.6 slice"),
        (
            {"nvidia.com/gpu": 1, "nvidia.com/gpucores": 10, "nvidia.com/gpumem-percentage": 50},
            {},
            "share 0.5 slice",
        ),
        ({"nvidia.com/gpu": 2, "nvidia.com/gpumem": "3072"}, {}, "share-1gib 6 slice"),
        ({"nvidia.com/gpu": 1, "nvidia.com/gpucores": 100}, {}, "whole 1 GPU"),
        ({"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-cores": 25}, {}, "share 0.25 slice"),
        ({"volcano.sh/vgpu-number": 2}, {}, "vgpu-number 2 slice"),
        ({"volcano.sh/gpu-memory": 512}, {}, "share-1gib 0.5 slice"),
        ({"volcano.sh/gpu-number": 2}, {}, "whole 2 GPU"),
        ({}, {"gpu-fraction": "0.25", "gpu-fraction-num-devices": "3"}, "share 0.75 slice"),
        ({}, {"gpu-memory": "2048"}, "share-1gib 2 slice"),
        ({"nvidia.com/gpu": 1}, {"gpu-fraction": "0.01"}, "whole 1 GPU"),
        ({"nvidia.com/GRID_T4-1Q": 1}, {}, "GRID_T4-1Q 1 slice"),
        ({"nvidia.com/TU104GL_Tesla_T4": 1}, {}, "TU104GL_Tesla_T4 1 GPU"),
        ({"nvidia.com/gpu.shared": 3}, {}, "share 3 slice"),
        ({"nvidia.com/GA102GL_A10G_24GB": 1}, {}, "GA102GL_A10G_24GB 1 GPU"),
        ({"volcano.sh/gpu-number": 2, "volcano.sh/gpu-memory": 512}, {}, "share-1gib 1 slice"),
        ({"gpu.intel.com/i915": 1, "gpu.intel.com/millicores": 250}, {}, "share 0.25 slice"),
        ({"nvidia.com/gpumem-percentage": 25}, {"gpu-fraction": "0.25"}, "share 0.25 slice"),
        ({"amd.com/cpx_nps4": 2}, {}, "cpx_nps4 2 slice"),
        ({"amd.com/spx_nps1": 2}, {}, "whole 2 GPU"),
    ],
)
def test_pods__each_way_to_ask_for_a_gpu__is_a_card_or_a_part(
    load, allocations, limits, annotations, counted
):
    each = pod(finished="11:00", spec={"containers": [container(limits=limits)]}, annotations=annotations)

    assert load(listing(each)).err == ""

    (row,) = allocations.rows()
    assert f"{row['profile']} {row['quantity'].normalize()} {row['unit']}" == f"{counted}-hours"


WHOLE_CARD, A_QUARTER = {"nvidia.com/gpu": 1}, {"nvidia.com/gpu": 1, "nvidia.com/gpucores": 25}


@pytest.mark.parametrize(
    ("starting", "running", "counted"),
    [
        ([A_QUARTER], WHOLE_CARD, {"whole": "1.000000"}),
        ([WHOLE_CARD, A_QUARTER], A_QUARTER, {"whole": "1.000000"}),
        ([WHOLE_CARD], A_QUARTER | {"nvidia.com/gpucores": 100}, {"whole": "1.000000"}),
        ([WHOLE_CARD], A_QUARTER | {"nvidia.com/gpu": 8}, {"share": "2.000000"}),
    ],
)
def test_pods__a_card_at_one_stage_and_a_share_at_another__count_the_larger_and_not_both(
    load, exported, starting, running, counted
):
    spec = {
        "initContainers": [container(limits=each) for each in starting],
        "containers": [container(limits=running)],
    }

    load(listing(pod(finished="11:00", spec=spec)))

    assert exported("profile") == counted


def test_pods__gpu_memory_beside_a_percentage__is_named_and_can_be_declared(load, command, exported):
    limits = {"nvidia.com/gpu": 2, "nvidia.com/gpucores": 1, "nvidia.com/gpumem": 70_000}
    said = load(listing(pod(finished="11:00", spec={"containers": [container(limits=limits)]})))
    assert "not counted: nvidia.com/gpumem." in said.err

    command("declare", "nvidia.com/gpumem", "--as", "meter"), command("run")

    assert exported("meter,profile") == {"gpu share": "0.020000", "nvidia.com/gpumem": "140000.000000"}


def test_pods__a_tenant_edits_its_fraction_or_garbles_it__is_not_billed_less_and_blocks_nothing(
    load, exported
):
    def sharing(uid, fraction, **more):
        return pod(uid, spec={"containers": [{}]}, annotations={"gpu-fraction": fraction}, **more)

    load(listing(sharing("u1", "0.5")))
    said = load(listing(sharing("u1", "0.01", finished="12:00"), sharing("u2", "half", finished="12:00")))

    assert (exported("resource_id"), "annotation gpu-fraction" in said.err) == ({"u1": "1.000000"}, True)


def test_declare__a_name_that_was_not_counted__mends_open_and_closed_periods(load, command, exported):
    limits = {"example.com/L40S": 2, "rdma/hca": 1, "xilinx.com/fpga": 1, "nvidia.com/GH100_H100_NVSWITCH": 4}
    said = load(listing(pod(spec={"containers": [container(limits=limits)]})))
    assert all(name in said.err and name in command("export").err for name in limits)
    command("close", "2026-09")

    assert "2026-09" in command("declare", "example.com/l40s", "--as", "whole", "--profile", "L40S").err
    command("declare", "rdma/hca", "--as", "ignored"), command("declare", "xilinx.com/fpga", "--as", "meter")
    command("run", "--until", "2026-12-01T00:00Z")

    assert exported("meter,profile", "--period", "2026-10") == {
        "gpu L40S": "1488.000000",
        "xilinx.com/fpga": "744.000000",
    }
    assert [each["quantity"] for each in command("adjust", "list", "--json").json["adjustments"]] == [
        "172.000000",
        "86.000000",
    ]
    assert [
        each["name"]
        for each in command("declare", "--json").json["declarations"]
        if each["kind"] == "not counted"
    ] == ["nvidia.com/GH100_H100_NVSWITCH"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("device", "counted"),
    [
        ({"devices": ["gpu-0", "gpu-1"]}, {"whole GPU-hours": "2.000000"}),
        ({"devices": ["gpu-0-mig-1g10gb-19-0"]}, {"1g.10gb slice-hours": "1.000000"}),
        ({"devices": ["gpu-0-mig-19-0-1"]}, {"mig slice-hours": "1.000000"}),
        ({"shareID": "a"}, {"share slice-hours": "1.000000"}),
        ({"adminAccess": True}, {}),
        ({"driver": "compute-domain.nvidia.com"}, {}),
    ],
)
def test_claims__in_any_order_and_later_emptied__give_the_pods_devices(
    load, exported, device, counted, order
):
    for each in [pod(finished="11:00", spec=CLAIMING), claim("u1", **device), claim()][::order]:
        said = load(listing(each))

    assert exported("profile,unit") == counted
    assert ("compute-domain" in said.err) == ("driver" in device)


@pytest.mark.parametrize("order", [1, -1])
def test_claims__shared_by_two_pods_for_a_while__add_up_to_the_card(load, exported, order):
    first, second = pod(finished="13:00", spec=CLAIMING), pod("u2", "11:00", "12:00", spec=CLAIMING)

    for each in [claim("u1", "u2"), first, second][::order]:
        load(listing(each))

    assert exported("resource_id,profile") == {
        "u1 share": "0.500000",
        "u1 whole": "2.000000",
        "u2 share": "0.500000",
    }


def test_claims__a_listing_of_them_alone__ends_no_pod(load):
    load(listing(pod()))

    assert "needs a listing of pods" in load(listing(claim("u1")), "--end-unlisted", at("12:00")).err


def test_labels__changed_in_mid_life__are_as_they_were_at_the_time(load, exported):
    edit = changed("12:00", "", fieldsV1={"f:metadata": {"f:labels": {}}})
    sightings = (
        pod(labels={"cost-center": "a"}),
        pod(labels={"cost-center": "b"}, managedFields=edit),
        pod(labels={}, finished="15:00"),
    )

    load(listing(*sightings), "--tenant-label", "cost-center")

    assert exported("label:cost_centre") == exported("tenant") == {"a": "2.000000", "b": "3.000000"}


def test_pods__stored_wrongly_in_format_1__are_mended_by_the_same_file(load, allocations, exported):
    start, asked = (parse_instant(at(time), None) for time in ("10:00", "11:00"))
    seen = {"tenant": "ml", "name": "train-0", "machine": "n1", "unlabelled": True, "resizedAt": 0}
    stored = [
        Fact("u1", "", start, "schedule", seen | {"vcpu": "2"}),
        Fact("u1", "", start, "schedule", seen | {"vcpu": "1000", "resizedAt": asked}),
        Fact("u1", "", asked, "resize", {"gpu": {}, "vcpu": "1000", "memory": "0", "storage": "0"}),
        Fact("u1", "", start, "deadline", {}),
    ]
    with allocations.database.writing() as db:
        history.add(db, [("old", stored)], 0)

    lost = with_status(pod(managedFields=changed("14:00")), phase="Failed")
    assert load(listing(resized("1000", "2", "11:00", "PodResizePending"), lost)).code == 0

    assert exported("meter") == {"vcpu": "8.000000"}


def test_pods__ended_while_a_container_still_waited__count_until_then(load, exported):
    stuck = with_status(
        pod(managedFields=changed("15:00")),
        phase="Failed",
        startTime=at("10:00"),
        initContainerStatuses=[{"state": {"terminated": {"finishedAt": at("10:03")}}}],
        containerStatuses=[{"state": {"waiting": {"reason": "ImagePullBackOff"}}}],
    )

    load(listing(stuck))

    assert exported("meter") == {"gpu": "5.000000"}


def test_pods__ended_as_unlisted_and_listed_again__come_back_only_on_request(load, exported):
    load(listing(pod())), load(listing(), "--end-unlisted", at("12:00"))

    assert ("--replace" in load(listing(pod())).err, exported("meter")) == (True, {"gpu": "2.000000"})
    load(listing(pod()), "--replace"), load(listing(), "--end-unlisted", at("15:00"))

    assert exported("meter") == {"gpu": "5.000000"}
