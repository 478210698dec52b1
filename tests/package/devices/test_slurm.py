"""The recordings are of jobs, and of nodes elsewhere. The other half of each cluster is made up."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest

from sledger.errors import SledgerError
from sledger.holders import holder_id
from sledger.holders import slurm as node_module
from sledger.holders.slurm import Answer, ask_relay, node_holders, sealed
from sledger.holders.slurm import controllers as scontrol_module
from sledger.holders.slurm import relay as relay_module
from sledger.holders.slurm.cluster import Held, expand_hosts, parse_gres, read_cluster
from sledger.holders.slurm.controllers import Scontrol
from sledger.holders.slurm.relay import RelayConfig, ask_slurm, run_relay
from sledger.protocol.codec import encode
from sledger.system.config import parse_toml, read_toml
from sledger.system.secrets import create_secret
from tests.support.bmc import fake_bmc
from tests.support.devices import serve, serve_folder
from tests.support.docs import code_block
from tests.support.shared import shared
from tests.support.slurm import job, node, running_relay, scontrol

FIRST, NONE = "gpu:h100:1(IDX:0)", "gpu:h100:0(IDX:N/A)"
TOKEN = "test.slurm.token"


def indexes(row):
    return [] if row["value"] == "none" else [int(index) for index in row["value"].split(",")]


@pytest.fixture
def n1(tmp_path):
    def state(jobs, used, **options):
        return read_cluster(Scontrol(scontrol(tmp_path, jobs, node(used))), **options)["n1"]

    return state


@pytest.fixture
def key(tmp_path):
    return create_secret(tmp_path / "holders.key")


@pytest.fixture
def relayed(tmp_path, key):
    program = scontrol(tmp_path, job(FIRST), node(FIRST))
    with running_relay(program, tmp_path / "holders.key") as (relay, url):
        yield SimpleNamespace(relay=relay, url=url)


@pytest.fixture
def slurmrestd(tmp_path):
    """Serves the recorded job, with changes, to the manual's configuration."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if (self.headers["X-SLURM-USER-NAME"], self.headers["X-SLURM-USER-TOKEN"]) != ("sledger", TOKEN):
                return self.send_error(401)
            return super().do_GET()

    def read(errors=(), **changes):
        jobs = json.loads(shared("devices/slurm/rest-24.05-job-two-nodes.json").read_text())
        jobs["jobs"][0] |= changes
        nodes = [
            {"name": f"gpu{n}", "gres": "gpu:h100:4", "gres_used": "gpu:h100:4(IDX:0-3)"} for n in (1, 2)
        ]
        (folder / "jobs").write_text(json.dumps(jobs | {"errors": errors}))
        (folder / "nodes").write_text(json.dumps({"nodes": nodes}))
        table = code_block("holders.md", "[slurmrestd]").replace("https://slurm-ctl:6820", url)
        text = f'version = 1\nholder_key_file = "holders.key"\n{table}'
        return ask_slurm(parse_toml(RelayConfig, text, tmp_path / "relay.toml"))

    (folder := tmp_path / "slurm/v0.0.41").mkdir(parents=True)
    (tmp_path / "slurm.token").write_text(f"SLURM_JWT={TOKEN}\n")
    with serve(Handler, directory=tmp_path) as url:
        yield read


def untyped_cluster(version):
    text = (Path(__file__).with_name("cases") / "slurm-null-type.json").read_text()
    return json.loads(text.replace("v0.0.39", version))


def rest_relay(folder, url):
    (folder / "token").write_text(TOKEN)
    table = f'[slurmrestd]\nurl = "{url}"\ntoken_file = "token"\n'
    (folder / "relay.toml").write_text(f'version = 1\nholder_key_file = "holders.key"\n{table}')
    return folder / "relay.toml"


def test_scontrol__recorded_jobs__give_the_expected_indexes(tmp_path, scontrol_row):
    name, expected = scontrol_row["selector"], indexes(scontrol_row)
    nodes = node("gpu:ampere:8(IDX:0-7)" if expected else NONE, name, "gpu:ampere:8")
    program = scontrol(tmp_path, shared(f"devices/{scontrol_row['file']}").read_text(), nodes)

    assert read_cluster(Scontrol(program)) == {name: Held(8, dict.fromkeys(expected, "test_account"))}


def test_slurmrestd__recorded_job__gives_the_expected_indexes(slurmrestd, slurmrestd_row):
    assert slurmrestd_row["value"] == "gpu:h100:4(IDX:0-3) ; gpu:h100:4(IDX:0-3)"
    assert slurmrestd() == dict.fromkeys(["gpu1", "gpu2"], Held(4, dict.fromkeys(range(4), "biology")))


def test_parse_gres__recorded_nodes__give_the_expected_gpus_in_use(sinfo_row):
    lines = map(str.split, shared(f"devices/{sinfo_row['file']}").read_text().splitlines())
    columns = next(line for line in lines if line[0] == sinfo_row["selector"])
    configured, used = (parse_gres(column) for column in columns if column.startswith("gpu:"))

    assert configured.gpus == 4
    if sinfo_row["quantity"] == "allocated GPUs":
        assert len(used.indexes) == int(sinfo_row["value"])
    else:
        assert sorted(used.indexes) == indexes(sinfo_row)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpu:a100:3(IDX:0,2-3),nsight:0", (3, {0, 2, 3}, False)),
        ("gpu:a:1(IDX:0),gpu:b:1(IDX:5)", (2, {0, 5}, False)),
        ("gpu:(null):2(IDX:0,3),nic:(null):0(IDX:N/A)", (2, {0, 3}, False)),
        ("gpu:(null):0(IDX:N/A),shard:(null):0(0/5,0/5)", (0, set(), False)),
        ("gpu:(null)(IDX:1)", (1, {1}, False)),
        ("gpu:(null):4(S:0-1)", (4, None, False)),
        ("shard:(null):2(2/5,0/5)", (0, set(), True)),
        ("gres:gpu:2(IDX:0-1)", (2, {0, 1}, False)),
        ("gres/gpu:a100=2", (2, None, False)),
        ("gpu(IDX:4-5)", (2, {4, 5}, False)),
        ("gpu(CNT:2)", (2, None, False)),
        ("gpu:a100(CNT:0)", (0, set(), False)),
        ("gpu:4(S:0-3)", (4, None, False)),
        ("gpu:3(IDX:0)", (3, None, False)),
        ("gpu_memory:80,shard:0(0/5,0/5)", (0, set(), False)),
        ("shard:8(-/5,5/5,3/5,0/5)", (0, set(), True)),
        ("(null)", (0, set(), False)),
    ],
)
def test_parse_gres__each_form__is_read(text, expected):
    assert parse_gres(text) == expected


def test_expand_hosts__keeps_order_and_padding():
    assert expand_hosts("b[09-10,3],a,r[1-2]n[0-1]") == [
        "b09",
        "b10",
        "b3",
        "a",
        "r1n0",
        "r1n1",
        "r2n0",
        "r2n1",
    ]


@pytest.mark.parametrize("text", ["n[1-", "n[]", "n[2-1]", "n[0-999999999]", "[0-999][0-999]"])
def test_expand_hosts__malformed_or_huge__is_refused(text):
    with pytest.raises(ValueError, match="malformed"):
        expand_hosts(text)


@pytest.mark.parametrize("state", ["PENDING", "CONFIGURING", "SUSPENDED", "COMPLETING", "COMPLETED"])
def test_scontrol__job_not_running__holds_nothing(n1, state):
    jobs = job(FIRST, state=state) + job("gpu:h100:1(IDX:2)", "physics")

    assert n1(jobs, "gpu:h100:2(IDX:0,2)") == Held(4, {2: "physics"})


def test_scontrol__a_comment_claims_a_suspended_jobs_gpu__bills_nobody(n1):
    jobs = job(FIRST, state="SUSPENDED") + job("", "art", "PENDING", comment=job(FIRST, "physics"))

    assert "two accounts have GPU 0" in n1(jobs, FIRST).reason


def test_scontrol__no_jobs__all_are_free(n1):
    assert n1("", NONE) == Held(4, {})


@pytest.mark.parametrize(
    ("jobs", "used", "said"),
    [
        (job("gpu(CNT:1)"), FIRST, "without saying which"),
        ("", "gpu:2", "without saying which"),
        ("", FIRST, "PrivateData"),
        (job(FIRST, hosts="n[1-"), FIRST, "do not match"),
        (job(FIRST, "(null)"), FIRST, "no account"),
        (job(FIRST) + job(FIRST, "physics"), FIRST, "two accounts"),
        (job("shard:1(IDX:3)"), NONE, "part of a GPU"),
        (job("gpu:1(IDX:x)"), FIRST, "cannot be read"),
    ],
    ids=lambda text: text[-20:],
)
def test_scontrol__partial_or_ambiguous__is_neither_free_nor_held(n1, jobs, used, said):
    assert said in n1(jobs, used).reason


def test_scontrol__shared_gpu_skipped__bills_the_rest(n1):
    assert n1(job("shard:1(IDX:3)", "physics") + job(FIRST), FIRST, skip_shared=True) == Held(
        4, {0: "research"}
    )


def test_scontrol__job_starts_between_the_questions__is_held(n1, tmp_path):
    (tmp_path / "node.next").write_text(node(FIRST))

    assert n1(job(FIRST), NONE) == Held(4, {0: "research"})


@pytest.mark.parametrize("field", ["name", "comment"])
@pytest.mark.parametrize(
    "text",
    [
        "x Account=physics JobState=PENDING",
        "x\n\nJobId=9 JobName=y\n   JobState=PENDING",
        "x\n   Priority=1 Nice=0 Account=physics QOS=normal\n   JobState=RUNNING",
        "x\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:3)\n   MinCPUsNode=1",
    ],
)
def test_scontrol__user_text_like_slurms_own__stays_text(n1, field, text):
    assert n1(job(FIRST, **{field: text}), FIRST) == Held(4, {0: "research"})


@pytest.mark.parametrize(("gres", "said"), [(FIRST, "two accounts"), ("gpu:1(IDX:3)", "do not match")])
def test_scontrol__whole_job_imitated_in_a_comment__bills_nobody(n1, gres, said):
    assert said in n1(job(FIRST, comment=job(gres, "physics")), FIRST).reason


def test_scontrol__hangs__is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(scontrol_module, "_SECONDS", 0.1)
    program = scontrol(tmp_path, "", "")
    (tmp_path / "scontrol").write_text("#!/bin/sh\nexec sleep 60\n")

    with pytest.raises(SledgerError, match="took more than"):
        read_cluster(Scontrol(program))


@pytest.mark.parametrize(
    ("state", "held"), [("RUNNING", 4), (["SUSPENDED"], 0), (["RUNNING", "CONFIGURING"], 0)]
)
def test_slurmrestd__job_state__counts_only_running(slurmrestd, state, held):
    assert len(slurmrestd(job_state=state)["gpu2"].accounts) == held


@pytest.mark.parametrize("path", ["", "/", "/slurm", "/slurm/v0.0.39", "/slurm/v0.0.41/"])
@pytest.mark.parametrize("served", ["v0.0.39", "v0.0.45"])
def test_show__untyped_gpus_under_any_api_version__names_their_holder(sledger, tmp_path, path, served):
    with fake_bmc(untyped_cluster(served)) as server:
        result = sledger("slurm", "show", "--config", rest_relay(tmp_path, server.url + path), "--json")

    assert result.json["allocations"] == [
        {"node": "g1", "account": "astro", "indexes": [0, 1], "problem": None}
    ]


def test_slurmrestd__upgraded_under_the_relay__finds_the_new_version_once(tmp_path):
    with fake_bmc(untyped_cluster("v0.0.41")) as server:
        config = read_toml(RelayConfig, rest_relay(tmp_path, server.url))
        before = ask_slurm(config)
        server.resources = untyped_cluster("v0.0.45")
        after = ask_slurm(config)
        server.requests.clear()

        assert before == after == ask_slurm(config) == {"g1": Held(4, {0: "astro", 1: "astro"})}
        assert [path for _, path in server.requests] == ["/slurm/v0.0.45/nodes", "/slurm/v0.0.45/jobs"]


def test_slurmrestd__version_newer_than_any_known__works_once_it_is_named(tmp_path):
    with fake_bmc(untyped_cluster("v0.0.99")) as server:
        with pytest.raises(SledgerError, match="end it with /slurm/VERSION"):
            ask_slurm(read_toml(RelayConfig, rest_relay(tmp_path, server.url)))
        assert "g1" in ask_slurm(read_toml(RelayConfig, rest_relay(tmp_path, f"{server.url}/slurm/v0.0.99")))


def test_slurmrestd__details_for_fewer_nodes__is_unknown(slurmrestd):
    assert "do not match" in slurmrestd(gres_detail=["gpu:h100:4(IDX:0-3)"])["gpu1"].reason


def test_slurmrestd__errors_beside_the_jobs__is_no_answer(slurmrestd):
    with pytest.raises(SledgerError, match="reported errors"):
        slurmrestd(errors=[{"error": "Zero Bytes were transmitted or received"}])


@pytest.mark.parametrize(("token", "said"), [("hush", "HTTP 401"), ("hush\nhush", "no usable token")])
def test_slurmrestd__wrong_token__is_not_quoted(slurmrestd, tmp_path, token, said):
    (tmp_path / "slurm.token").write_text(token)

    with pytest.raises(SledgerError, match=said) as refusal:
        slurmrestd()
    assert "hush" not in str(refusal.value)


def test_relay__many_meters__cost_the_controller_two_questions(relayed, key, tmp_path):
    with ThreadPoolExecutor(8) as meters:
        answers = list(meters.map(lambda _: ask_relay(relayed.url, "n1", key), range(40)))

    assert [answer.holders for answer in answers] == [{0: holder_id(key, "research")}] * 40
    assert b"research" not in encode(answers[0])
    assert len((tmp_path / "calls").read_text().splitlines()) == 2


def test_relay__controller_fails__forgets_the_last_answer(relayed, key, tmp_path):
    (tmp_path / "job").unlink()
    relayed.relay.refresh()

    with pytest.raises(SledgerError, match="Slurm has not answered"):
        ask_relay(relayed.url, "n1", key)


def test_ask_relay__old_answer__is_refused(relayed, key, monkeypatch):
    monkeypatch.setattr(relay_module, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 91))

    with pytest.raises(SledgerError, match="last heard from Slurm"):
        ask_relay(relayed.url, "n1", key)


def test_ask_relay__unknown_node_or_other_key__is_no_answer(relayed, key):
    with pytest.raises(SledgerError, match="no such node"):
        ask_relay(relayed.url, "n2", key)
    with pytest.raises(SledgerError, match="holder key"):
        ask_relay(relayed.url, "n1", bytes(32))


def test_ask_relay__replayed_answer__is_refused(tmp_path, key):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/holders").write_bytes(encode(sealed(Answer(1, "n1", "earlier", 0, 4, {}, None), key)))

    with serve_folder(tmp_path) as url, pytest.raises(SledgerError, match="did not sign its answer"):
        ask_relay(url, "n1", key)


def test_run_relay__asks_at_start_and_then_before_each_minute(tmp_path, key):
    program, due = scontrol(tmp_path, "", node(NONE)), []

    class StopAfterTwoRounds(Event):
        def wait(self, seconds):
            due.append(round(time.time() + seconds) % 60)
            return len(due) == 3

    config = RelayConfig(
        version=1, listen="127.0.0.1:0", holder_key_file=tmp_path / "holders.key", scontrol=program
    )
    run_relay(config, StopAfterTwoRounds())

    assert due[1:] == [50, 50]
    assert len((tmp_path / "calls").read_text().splitlines()) == 4


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Four made-up GPUs, a to d by PCI address, whose minor numbers are in another order."""
    monkeypatch.setattr(node_module, "DRIVER_GPUS", tmp_path / "gpus")
    for bus, letter, minor in zip(("07", "0b", "48", "c4"), "ABCD", (10, 3, 2, 4), strict=True):
        (folder := tmp_path / f"gpus/0000:{bus}:00.0").mkdir(parents=True)
        (folder / "information").write_text(f"GPU UUID: \t GPU-{letter}\nDevice Minor: \t {minor}\n")
    return folder / "information"


@pytest.mark.parametrize(
    ("order", "uuid"),
    [(["minor"], "gpu-c"), (["pci"], "gpu-a"), (["gpu-d", "gpu-c", "gpu-b", "gpu-a"], "gpu-d")],
)
def test_node_holders__index_0__is_the_first_gpu_in_slurms_order(relayed, key, driver, order, uuid):
    assert node_holders(relayed.url, "n1", key, order) == {uuid: holder_id(key, "research")}


def test_node_holders__driver_hides_a_gpu__does_not_guess(relayed, key, driver):
    driver.write_text("GPU UUID: \t GPU-????????-????\nDevice Minor: \t 4\n")
    with pytest.raises(SledgerError, match="lacks the GPU's minor number or its UUID"):
        node_holders(relayed.url, "n1", key, ["minor"])

    driver.unlink()
    with pytest.raises(SledgerError, match="Slurm has 4 GPUs on n1"):
        node_holders(relayed.url, "n1", key, ["minor"])


def test_show__the_manuals_file__lists_accounts(sledger, tmp_path):
    program = scontrol(tmp_path, job(FIRST), node(FIRST))
    (tmp_path / "relay.toml").write_text(
        code_block("holders.md", "# relay.toml").replace('"scontrol"', f'"{program}"')
    )

    assert sledger("slurm", "show", "--config", tmp_path / "relay.toml", "--json").json == {
        "allocations": [{"node": "n1", "account": "research", "indexes": [0], "problem": None}]
    }
