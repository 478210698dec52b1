"""Setting a site up and joining it, on a chain with Base's id and the wall clock, governed by a real Safe."""

import json
import re
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from sledger.chain.deployment import write_deployment
from sledger.demo.chain import DevChain, anvil
from sledger.demo.site import new_key
from tests.support.devices import serve_folder
from tests.support.docs import code_block
from tests.support.guides import NAMES, follow, in_this_process
from tests.support.programs import BIN, reserved_port, running
from tests.support.safe import Safe
from tests.support.sites import edit_json

MACHINES = "Our machines\n\nMachine ID;GPUs;Model;Serials;Owners\nM-1;2;H100;S1;{owner}\nM-2;1;H100;S2;\n"


@pytest.fixture
def network(tmp_path, monkeypatch, sledger):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        rpc = stack.enter_context(anvil(int(time.time()), "--chain-id", "8453"))
        chain, deployer, port = DevChain.running_at(rpc), new_key(), stack.enter_context(reserved_port())

        def funded_key():
            chain.fund((key := new_key()).address)
            return key

        chain.fund(deployer.address)
        contracts = chain.deploy(deployer, settles=True)
        write_deployment(Path("deployment.json"), contracts.deployment)
        monkeypatch.setenv("SLEDGER_DEPLOYMENT", "deployment.json")
        monkeypatch.setenv("SLEDGER_RPC", rpc)
        safe = Safe(SimpleNamespace(chain=chain, contracts=contracts, funded_key=funded_key))
        chain.send(contracts.registry.functions.transferOwnership(safe.address), deployer)
        sledger("ownership", "accept", "--safe-file", "accept.json")
        safe.execute("accept.json")
        Path("machines.csv").write_text(MACHINES.format(owner=deployer.address))
        for gpus in (1, 2):
            lines = (f'DCGM_FI_DEV_GPU_UTIL{{gpu="{n}",UUID="GPU-{gpus}{n}"}} 0\n' for n in range(gpus))
            Path(f"{gpus}.prom").write_text("".join(lines))
        exporter, url = stack.enter_context(serve_folder(tmp_path)), f"https://localhost:{port}"

        def setup(*options, url=url, safe_file="add.json"):
            where = "--config", "site/custodian.toml", "--url", url, "--monitor", "127.0.0.1:0"
            source = () if "--holders" in options else ("--holders", "kubernetes")
            command = "site", "setup", "IAD-4", "machines.csv", "--safe-file", safe_file
            return sledger(*command, *where, *source, *options)

        def start(*arguments):
            log = tmp_path / f"{time.monotonic_ns()}.log"
            return stack.enter_context(running([BIN / "sledger", *arguments], log))

        def join(machine, gpus, *options):
            source = "--gpus", "dcgm", "--gpus-url", f"{exporter}/{gpus}.prom"
            return start("meter", "join", f"site/tokens/{machine}.token", *source, "--no-run", *options)

        def open_the_site():
            assert "Send some of the chain's coin" in setup().err
            safe.execute("add.json")
            return start("custodian", "run", "--config", "site/custodian.toml")

        yield SimpleNamespace(**locals())


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refusal(process):
    assert process.popen.wait(60) == 2
    assert "Traceback" not in process.log
    return process.log


def test_join__approved_by_a_safe__gives_a_meter_that_needs_no_editing(network, sledger):
    approve = "site", "approve", "IAD-4", "machines.csv", "--config", "site/custodian.toml"
    custodian, meter = network.open_the_site(), network.join("M-1", 2)
    key = meter.wait_for_log(r"M-1 has joined with 2 GPUs and the key (\w+)")[1]
    assert meter.stop() == 2

    assert "give --yes" in sledger(*approve, "--safe-file", "enrol.json").err
    approved = sledger(*approve, "--safe-file", "enrol.json", "--yes")
    assert f"M-1  2 x H100  {key}" in approved.err
    assert "have not joined yet: M-2." in approved.err
    assert "Once the Safe has enrolled them" in approved.out
    for name in ("enrol-1.json", "enrol-2.json"):
        network.safe.execute(name)
    # A new custodian reads the chain at once, and not after a minute.
    assert custodian.stop() == 0
    restarted = network.start("custodian", "run", "--config", "site/custodian.toml")
    restarted.wait_for_log("cannot pay for gas")
    meter = network.join("M-1", 2)

    assert meter.popen.wait(60) == 0
    assert "sledger meter run --config M-1/meter.toml" in meter.log
    checks = sledger("meter", "doctor", "--config", "M-1/meter.toml", "--json").json["checks"]
    assert [check for check in checks if check["status"] == "failed" and check["name"] != "Leases"] == []
    assert sledger("owner", "list", "IAD-4").out.count(network.deployer.address) == 1
    assert Path("M-1/holders.key").read_text() == Path("site/holders.key").read_text()
    secrets = [Path(name) for name in ("M-1/holders.key", "M-1/meter.key", "site/tokens/M-1.token")]
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    secret = json.loads(secrets[2].read_text())["secret"]
    assert secret not in custodian.log + meter.log + str(files("site/custodian-data/invitations"))
    assert "not joined yet" in sledger(*approve, "--safe-file", "more.json", "--yes").err
    assert "sledger machine set-meter M-1 0x" in refusal(network.join("M-1", 2, "--config", "new/meter.toml"))
    assert "M-1 joined with another holder source" in network.setup("--holders", "file").err
    assert restarted.stop() == 0
    assert network.join("M-1", 2).popen.wait(60) == 0


def test_join__with_what_is_not_its_own__is_refused_and_enrols_nothing(network, sledger):
    network.open_the_site().wait_for_log("Next, run `sledger meter join`")
    token, invitation = Path("site/tokens/M-2.token"), Path("site/custodian-data/invitations/M-2.json")
    good = json.loads(token.read_text())

    edit_json(token, ca=trustme.CA().cert_pem.bytes().decode())
    assert "has a certificate that is not trusted" in refusal(network.join("M-2", 1))
    edit_json(token, ca=good["ca"], secret="0x" + "11" * 32)
    assert "no such token for M-2" in refusal(network.join("M-2", 1))
    edit_json(token, **good)
    edit_json(invitation, expiresAt="2026-01-01T00:00:00Z")
    assert "over 7 days old" in refusal(network.join("M-2", 1))
    assert not Path("M-2/holders.key").exists()

    token.write_text(token.read_text()[:99])
    assert "Copy it again" in refusal(network.join("M-2", 1))
    assert "M-2 has a new token" in network.setup().err
    assert "dcgm shows 2 GPUs, and the site's machines file gives M-2 1" in refusal(network.join("M-2", 2))
    approve = "site", "approve", "IAD-4", "machines.csv", "--config", "site/custodian.toml", "--yes"
    assert "not joined yet: M-1 M-2" in sledger(*approve, "--safe-file", "enrol.json").err
    assert "has been used by the key" in refusal(network.join("M-2", 1, "--config", "other/meter.toml"))
    assert not Path("other/holders.key").exists()
    network.join("M-2", 1).wait_for_log("M-2 has joined with 1 GPU")


def test_setup__run_again__changes_only_what_is_new(network, sledger):
    assert "only for a rehearsal" in network.setup("--holders", "simulated").err
    assert "needs --holders-at" in network.setup("--holders", "slurm").err
    assert "https://HOST:PORT" in network.setup(url="http://localhost:1").err
    assert not Path("site").exists()
    assert "Once the Safe has listed the site" in network.setup().out
    first = Path("add.json").read_text()
    assert (network.setup().code, Path("add.json").read_text()) == (0, first)
    network.safe.execute("add.json")
    Path("site/tokens/M-1.token").unlink()
    before = files("site")

    assert network.setup().out.startswith("Nothing to do: the chain already says so.\nNext, start")
    assert "--url: the custodian listens on port" in network.setup(url="https://localhost:1").err
    trustme.CA().cert_pem.write_to_path("other-ca.pem")
    assert "a meter would not trust it as localhost" in network.setup("--ca-file", "other-ca.pem").err
    assert "kubo: it is not what you gave" in network.setup("--kubo", "http://127.0.0.1:1").err
    assert "would not trust it as 127.0.0.1" in network.setup(url="https://127.0.0.1:1").err
    assert files("site") == before

    Path("machines.csv").write_text(Path("machines.csv").read_text() + "M-3;1;H100;S3;\n")
    assert "yet to join: 3" in network.setup().err
    after = files("site")
    assert {path.name for path in after if after[path] != before.get(path)} == {"M-3.token", "M-3.json"}

    shutil.rmtree("site")
    assert "IAD-4 is listed already, with a key that this custodian does not hold" in network.setup().err
    assert not Path("site/tokens").exists()


def test_join__the_sites_own_authority__is_trusted_through_the_token(network):
    network.setup()
    network.safe.execute("add.json")
    own = (authority := trustme.CA()).issue_cert("localhost")
    authority.cert_pem.write_to_path("ca.pem")
    for name in ("custodian.pem", "custodian-key.pem"):
        own.private_key_and_cert_chain_pem.write_to_path(f"site/{name}")
    assert "--ca-file if its issuer is private" in network.setup().err

    assert network.setup("--ca-file", "ca.pem").code == 0

    network.start("custodian", "run", "--config", "site/custodian.toml")
    network.join("M-2", 1).wait_for_log("M-2 has joined")


def test_simulation__on_a_real_network__is_refused(network, sledger):
    sledger("meter", "init", "--config", "meter.toml", "--machine", "M-1")
    Path("meter.toml").write_text(Path("meter.toml").read_text().replace('= "nvml"', '= "simulated"'))

    assert "only for a rehearsal" in refusal(network.start("meter", "run", "--config", "meter.toml"))
    assert "not a rehearsal's" in sledger("rehearsal", "advance", "1h", "--skip").err
    edit_json(Path("deployment.json"), clockFile="clock")
    assert (
        "A clock file is for development chains" in sledger("meter", "doctor", "--config", "meter.toml").err
    )


def test_guide__setting_up_a_site__runs(network, sledger):
    Path("machines.csv").write_text(code_block("site.md", "machine_id"))
    names = {name: name for name in NAMES} | {
        "https://custodian.example.com:8710": f"{network.url} --monitor 127.0.0.1:0",
        "0xOPERATOR": network.deployer.address,
        "meter join ": f"meter join --gpus dcgm --gpus-url {network.exporter}/2.prom tokens/",
        "--safe-file enrol.json": "--safe-file enrol.json --yes",
    }

    def run(line):
        if not re.search("custodian run|meter join", line):
            return in_this_process(sledger)(line)
        service = network.start(*line.split()[1:])
        service.wait_for_log("Leading|now waits")
        return 0, service.log

    before = {"custodian run": lambda: network.safe.execute("add.json")}
    follow("site.md", run, names, before, prints={"custodian run": "Taking samples for IAD-4"})
