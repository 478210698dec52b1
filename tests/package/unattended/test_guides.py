"""The custodian's, the meter's and the runbook's commands, on the wall clock."""

import json
import re
import time
from contextlib import ExitStack
from pathlib import Path

from sledger.chain.deployment import write_deployment
from sledger.demo.chain import DevChain, anvil
from sledger.demo.site import SITE, new_key
from sledger.protocol.fields import pack_id
from sledger.protocol.signing import Key
from sledger.protocol.units import HOUR, hour_of
from sledger.system.secrets import create_secret
from tests.support.guides import follow, in_this_process
from tests.support.programs import BIN, reserved_port, running, wait_for


def edit(path, pattern, replacement):
    Path(path).write_text(re.sub(pattern, replacement, Path(path).read_text()))


def test_guides__for_the_custodian_and_the_meter__run(sledger, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        rpc, governance, run = (
            stack.enter_context(anvil(hour_of(time.time()) - HOUR)),
            new_key(),
            in_this_process(sledger),
        )
        (chain := DevChain.running_at(rpc)).fund(governance.address)
        contracts = chain.deploy(governance)
        write_deployment(Path("deployment.json"), contracts.deployment)
        Path("lease.pdf").write_text("A made-up contract")
        port = stack.enter_context(reserved_port())
        names = {"http://127.0.0.1:8545": rpc, "2027-07-01": "2999-07-01"}
        names["https://custodian:8710 --ca-file custodian-ca.pem"] = f"http://127.0.0.1:{port}"

        def list_site_and_machine():
            key = "0x" + json.loads(Path("custodian.json").read_text())["address"]
            chain.fund(key)
            chain.send(
                contracts.registry.functions.addSite(pack_id(SITE), 0, new_key().address, key), governance
            )
            machine = pack_id("SIM-0001"), 1, 0, Key(create_secret(Path("meter.key"))).address, "H100", ["1"]
            chain.send(contracts.registry.functions.enrolMachines(pack_id(SITE), [machine]), governance)
            chain.advance_to(int(time.time()))
            edit("custodian.toml", ":8710", f":{port}")
            edit("custodian.toml", ":8711", ":0")

        def choose_sources_and_start_the_custodian():
            edit("meter.toml", '(?m)^source = "nvml"', 'source = "none"')
            edit("meter.toml", ":8712", ":0")
            Path("holders.json").write_text('{"version": 1, "holders": {}}')
            command = [BIN / "sledger", "custodian", "run", "--config", "custodian.toml"]
            stack.enter_context(running(command, tmp_path / "custodian.log")).wait_for_log("Leading")
            wait_for(lambda: "HTTP 503" not in run("sledger meter doctor --config meter.toml").out, "it")

        def run_with_its_log(line):
            caplog.clear()
            return *run(line), caplog.text

        has_no_gpu = sledger("probe", "nvml").code
        prints = {
            "custodian run": "Taking samples for SIM-1",
            "probe nvml": "Check that `nvidia-smi` works" if has_no_gpu else "GPU-",
            "meter run": "Metering SIM-0001 with the key",
            "meter status": "backlogSamples",
            "meter doctor": "takes this machine's samples",
        }
        before = {
            "custodian doctor --config custodian.toml": list_site_and_machine,
            "meter doctor": choose_sources_and_start_the_custodian,
        }
        for page in ("custodian.md", "meter.md"):
            follow(page, run_with_its_log, names, before, {"probe nvml": has_no_gpu}, prints)
        follow("runbook.md", run, names, prints=prints)
