"""The sacct recordings are real. The other jobs are made up."""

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
    assert (
        "-D -o Cluster,JobID,Account"
        in load("JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n").err
    )


def job(start, end, tres="gres/gpu=1", account="lab"):
    state, end = ("COMPLETED", 1790503200 + end * 3600) if end is not None else ("RUNNING", "Unknown")
    return f"7|{account}|u1|{state}|{1790503200 + start * 3600}|{end}|g1|{tres}\n"


@pytest.mark.parametrize(
    ("statements", "hours"),
    [
        ([job(0, None), job(1, 3)], {"lab": "2"}),
        ([job(1, 3), job(0, None)], {"lab": "2"}),
        ([job(1, None), job(0, None), job(1, 3)], {"lab": "2"}),
        ([job(0, 5), job(0, 3), job(0, 5)], {"lab": "3"}),
        ([job(0, None), job(0, 0)], {}),
        ([job(0, None), job(0, 2, account="art")], {"art": "2"}),
        ([job(0, 2), job(0, 2, "gres/gpu=4")], {"lab": "8"}),
        ([job(0, None), job(0, 2, "")], {"lab": "2"}),
        ([job(0, None), job(0, 2, "cpu=1")], {"lab": "2"}),
    ],
    ids=[
        "moved",
        "stale",
        "moved twice",
        "new end",
        "runaway",
        "account",
        "amount",
        "no TRES",
        "no GPU TRES",
    ],
)
def test_sacct__a_run_is_stated_again__counts_once_and_keeps_what_was_seen(load, exported, statements, hours):
    assert [load(SACCT + each).code for each in statements] == [0] * len(statements)

    assert exported("tenant", "--meter", "gpu") == {name: f"{each}.000000" for name, each in hours.items()}


def test_sacct__corrects_a_closed_period_that_format_1_stored__proposes_the_difference(load, command):
    load("resource_id,tenant,start,end,gpu,machine\n7,lab,1790503200,,1,g1\n")
    command("close", "2026-09")

    assert "2026-09" in load(SACCT + job(1, 3)).err

    assert [each["quantity"] for each in command("adjust", "list", "--json").json["adjustments"]] == [
        "-84.000000"
    ]


def test_sacct__one_job_id_on_two_clusters__is_refused_and_not_merged(load):
    assert "give sacct the field Cluster" in load(SACCT + job(0, 2) + job(1, 3)).err


@pytest.mark.parametrize(
    ("field", "value"), [("Suspended", "1-01:00:00"), ("Elapsed", "05:00:00"), ("ElapsedRaw", "18000")]
)
def test_sacct__suspended__counts_as_slurm_does_with_its_labels_and_names_the_rest(
    load, exported, field, value
):
    said = load(
        f"JobID|Account|Partition|Start|End|{field}|AllocTRES\n7|lab|low|0|108000|{value}|cpu=1,gres/fpga=2\n"
    )

    assert (exported("label:partition"), "gres/fpga" in said.err) == ({"low": "5.000000"}, True)


def test_sacct__stated_again_without_its_suspension_or_its_types__keeps_both(load, exported):
    load(
        "JobID|Account|Start|End|Suspended|AllocTRES\n7|lab|0|36000|06:00:00|gres/gpu:1g.10gb=1,gres/gpu=1\n"
    )

    load("JobID|Account|Start|End|AllocTRES\n7|art|0|36000|gres/gpu=1\n")

    assert exported("tenant,profile") == {"art 1g.10gb": "4.000000"}


def test_sacct__a_running_job_is_missing_and_then_cancelled__is_named_and_then_ends(load, exported):
    load(SACCT + job(0, None))

    assert "such as 7" in load(SACCT + job(0, 1, "gres/gpu=0").replace("7", "8", 1)).err
    assert "such as" not in load(SACCT + "7|lab|u1|CANCELLED by 0|None|1790506800||\n").err

    assert exported("tenant") == {"lab": "1.000000"}


def test_sacct__a_statement_that_was_replaced__stands_again_with_replace(load, exported):
    load(SACCT + job(0, 1)), load(SACCT + job(0, 9)), load(SACCT + job(0, 1), "--replace")

    assert exported("tenant") == {"lab": "1.000000"}


def test_declare__by_slurms_own_names__changes_what_they_count_as(load, command, exported):
    load(SACCT + job(0, 1, "gres/gpu:small=2,gres/gpu=3,gres/shard=4"))

    for name, kind in (("gres/gpu", "slice"), ("gres/gpu:small", "slice"), ("gres/shard", "ignored")):
        command("declare", name, "--as", kind)
    command("run")

    assert exported("profile,unit") == {"share slice-hours": "1.000000", "small slice-hours": "2.000000"}
