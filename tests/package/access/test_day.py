"""A day's work in a real guest, with real ssh and rsync, at a node that nobody named."""

import json
import random
import shlex
import socket
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
import requests

from sledger.wire.node_api import Access
from tests.package.access.stand import RENT, QemuLauncher, rival_of
from tests.support.docs import code_block
from tests.support.guides import follow
from tests.support.link import link
from tests.support.market import FIRST, RATE
from tests.support.programs import reserved_port, wait_for


@pytest.fixture(scope="module")
def stand_launcher(tmp_path_factory, image):
    with closing(QemuLauncher(tmp_path_factory.mktemp("launcher"), image)) as launcher:
        yield launcher


def page_at(port):
    with suppress(requests.ConnectionError), requests.Session() as session:
        session.trust_env = False
        return session.get(f"http://127.0.0.1:{port}/index.html", timeout=60).text


def is_served(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_renter__finds_a_guest__forwards_copies_extends_and_runs_a_job(
    stand, node, renter, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    renter.names_the_node, market = False, stand.shop.market
    Path("data/deep").mkdir(parents=True)
    Path("data/deep/weights").write_bytes(weights := random.Random(1).randbytes(2_000_000))
    Path("data/index.html").write_text("a notebook")

    def succeeds(*words, **options):
        ended = renter.run(*words, **options)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout.decode().strip()

    with rival_of(stand, 2 * RATE):
        rented = json.loads(succeeds(*RENT, *renter.signing, "--no-shell", "--json"))
    number = rented["id"]
    assert (rented["machineId"], rented["nodeUrl"]) == (FIRST, stand.url)

    config, host = succeeds("ssh", "config", number, "--wallet", renter.address), f"sledger-{number}"
    succeeds("-a", "-e", f"ssh -F {config}", "data", f"{host}:", program="rsync")
    succeeds("-a", "-e", f"ssh -F {config}", f"{host}:data/", "by-rsync", program="rsync")
    succeeds("-F", config, "-r", f"{host}:data", "by-scp", program="scp")
    succeeds("shell", number, "--", "mkdir -p /tmp/data/deep; echo old >/tmp/data/deep/weights")
    succeeds("copy", number, "data", ":/tmp"), succeeds("copy", number, ":/tmp/data", "by-copy")
    assert {
        Path(folder, "deep/weights").read_bytes() for folder in ("by-rsync", "by-scp", "by-copy/data")
    } == {weights}
    assert succeeds("-F", config, host, "netstat -tuln | tail -n +3", program="ssh") == ""

    succeeds("shell", number, "--", "setsid httpd -p 127.0.0.1:8888 -h data </dev/null >/dev/null 2>&1")
    with link() as beside_the_node:
        port = beside_the_node.url.rpartition(":")[2]
        for options in (
            ["-W", f"127.0.0.1:{port}"],
            ["-oExitOnForwardFailure=yes", "-R", f"9:127.0.0.1:{port}"],
        ):
            assert renter.run("-F", config, *options, host, "true", program="ssh").returncode == 255
        assert beside_the_node.connections == 0
    with reserved_port() as port, renter.command("forward", number, f"{port}:8888") as forward:
        forward.follow_links_until(lambda: page_at(port))
        succeeds("extend", number, "--for", "30m", "--yes", *renter.signing)
        assert (page_at(port), market.lease(number).duration) == ("a notebook", 3600)

        with (
            socket.create_connection(("127.0.0.1", port), timeout=60) as held,
            suppress(ConnectionResetError),
        ):
            stand.client.ask(Access, "DELETE", f"/v1/bookings/{number}/access", by=renter.key)
            since = time.monotonic()
            assert held.recv(1) == b""
        assert time.monotonic() - since < 1
        assert (forward.process.wait(60), "Access was revoked" in forward.said, page_at(port)) == (
            2,
            True,
            None,
        )

    succeeds("access", "open", number, *renter.wallet)
    succeeds("token", "create", number, "--label", "ci", "--out", "ci.token")
    monkeypatch.setattr(renter, "settings", tmp_path / "another computer")
    job = "job", number, "--node", stand.url, "--token-file", "ci.token", "--copy-out", "results", "--end"
    succeeds(*job, "--", "mkdir results; wc -c <data/deep/weights >results/size")
    assert (Path("results/size").read_text(), market.has_time_left(number)) == ("2000000\n", False)
    wait_for(lambda: not stand.launcher.workspaces(), "the workspace to go")


def test_guide__workspaces__runs(stand, node, renter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLEDGER_PASSWORD_FILE", str(stand.folder / "password.txt"))
    Path("data").mkdir(), Path("data/weights").write_text("1")
    number = json.loads(
        renter.run(*RENT, "--node", stand.url, *renter.signing, "--no-shell", "--json").stdout
    )["id"]
    names = {
        " 7": f" {number}",
        "-7": f"-{number}",
        "0xRENTER": renter.address,
        "https://gpus.example.com": stand.url,
        "renter.json": stand.folder / "renter.json",
    }

    def run(line):
        words = shlex.split(line, comments=True)[1:]
        if words[0] == "forward":
            with (
                reserved_port() as one,
                reserved_port() as other,
                renter.command(*words[:2], f"{one}:8888", f"{other}:6006") as forward,
            ):
                forward.follow_links_until(lambda: f"6006 is at http://127.0.0.1:{other}" in forward.said)
                forward.process.kill()
                wait_for(lambda: not is_served(one), "its ssh to end with it")
                return 0, forward.said.replace(f":{one}", ":8888").replace(f":{other}", ":16006")
        ended = renter.run(*words)
        return ended.returncode, ended.stdout, ended.stderr

    def use_ssh():
        block = code_block("workspaces.md", "rsync -a").replace("-7", names["-7"])
        for line, _, shown in (step.partition("\n") for step in block.split("$ ")[2:]):
            ended = renter.run("-c", line, program="bash")
            assert (ended.returncode, ended.stdout.decode()) == (0, shown)

    follow("workspaces.md", run, names, {"token create": use_ssh}, prints={"token list": f" ci {number} "})

    assert (Path("downloads/data/weights").read_text(), Path("results/list").read_text()) == (
        "1",
        "weights\n",
    )
    wait_for(lambda: not stand.launcher.workspaces(), "the workspace to go")
