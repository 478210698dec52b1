"""From recorded devices to a verified CID, through the real processes on a fast clock."""

import json
import os
import re
import sqlite3
from contextlib import ExitStack, closing

from sledger.chain.deployment import write_deployment
from sledger.demo.chain import DevChain, anvil
from sledger.demo.site import new_key
from sledger.protocol.fields import format_cid
from sledger.protocol.units import HOUR, hour_name
from sledger.system.files import write_atomically
from tests.support.devices import serve_folder, snmp_agent
from tests.support.programs import BIN, running, wait_for
from tests.support.shared import shared
from tests.support.sites import START, write_keystore

HOUR_START = START + HOUR

CUSTODIAN = """
version = 1
site = "IAD-4"
deployment = "deployment.json"
rpc = "{rpc}"
listen = "127.0.0.1:0"
data = "custodian-data"
bundles = "bundles"
kubo = "{kubo}"
contracts = "contracts.toml"
holder_key_file = "holders.key"

[[key]]
keystore = "custodian.json"
password_file = "password.txt"
"""

METER = """
version = 1
machine = "CR-01"
deployment = "deployment.json"
custodian = "http://127.0.0.1:{port}"
key_file = "meter.key"
data = "meter-data"

[gpus]
source = "dcgm"
url = "{dcgm}"
uuids = {uuids}

[holders]
file = "holders.json"
key_file = "holders.key"

[[pdu]]
address = "{snmp}"
community_file = "apc.txt"
outlets = [1, 23]

[[pdu]]
address = "{snmp}"
community_file = "raritan.txt"
outlets = [2, 24]
"""
# The recordings' outlets: 163 and 86 W on the APC, 207 and 550 W on the Raritan.
SLED_WATTS = 1006


def test_an_hour__recorded_devices_and_real_services__verifies_from_its_cid(
    sledger, kubo, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)

    def succeed(*arguments):
        result = sledger(*arguments, "--json")
        assert result.code == 0, result
        return result.json

    with ExitStack() as stack:
        dcgm = stack.enter_context(serve_folder(shared("devices/dcgm"))) + "/h100-8gpu-k8s-one-pod.prom"
        snmp = stack.enter_context(snmp_agent(shared("devices/pdu")))
        rpc = stack.enter_context(anvil(START))
        chain, governance, custodian_key = DevChain.running_at(rpc), new_key(), new_key()
        for name, key in (("governance", governance), ("custodian", custodian_key)):
            chain.fund(key.address)
            write_keystore(tmp_path / f"{name}.json", key)
        contracts = chain.deploy(governance)
        write_deployment(tmp_path / "deployment.json", contracts.deployment)
        for name, value in {
            "DEPLOYMENT": "deployment.json",
            "RPC": rpc,
            "PASSWORD_FILE": "password.txt",
        }.items():
            monkeypatch.setenv(f"SLEDGER_{name}", value)

        # Governance and the operator set the site up.
        succeed("keygen", "holders", "holders.key")
        meter_address = succeed("keygen", "meter", "meter.key")["address"]
        uuids = [gpu["uuid"] for gpu in succeed("probe", "dcgm", dcgm)["gpus"]]
        signed = ("--keystore", "governance.json")
        succeed(
            "site", "add", "IAD-4", "--operator", new_key().address, "--key", custodian_key.address, *signed
        )
        (tmp_path / "machines.csv").write_text(
            f"machine_id,gpus,model,meter_key,serials\nCR-01,8,H100,{meter_address},S1"
        )
        succeed("machine", "enrol", "IAD-4", "machines.csv", *signed)
        (tmp_path / "custodian.toml").write_text(CUSTODIAN.format(rpc=rpc, kubo=kubo.api))
        (tmp_path / "lease.txt").write_text("A made-up rental contract")
        terms = ("--account", "research", "--rate", "0.90", "--from", hour_name(HOUR_START))
        lease = succeed("contract", "add", "lease.txt", *terms, "--config", "custodian.toml")
        (tmp_path / "apc.txt").write_text("apc-ap8641-metered-outlets")
        (tmp_path / "raritan.txt").write_text("raritan-px3")
        holders = dict.fromkeys(uuids[:6], "research") | {uuids[6]: "has-no-contract"}
        (tmp_path / "holders.json").write_text(json.dumps({"version": 1, "holders": holders}))

        def set_clock(now):
            os.utime(tmp_path / "holders.json", (now, now))
            write_atomically(tmp_path / "clock", str(now).encode())

        def start(role):
            command = [BIN / "sledger", role, "run", "--config", f"{role}.toml", "--clock-file", "clock"]
            return stack.enter_context(running(command, tmp_path / f"{role}.log"))

        def samples_taken():
            with closing(sqlite3.connect(tmp_path / "meter-data" / "meter.db")) as db:
                return db.execute("SELECT count(*) FROM samples").fetchone()[0]

        set_clock(HOUR_START - 30)
        custodian = start("custodian")
        port = custodian.wait_for_log(r"Taking samples .*:(\d+)")[1]
        (tmp_path / "meter.toml").write_text(
            METER.format(port=port, dcgm=dcgm, snmp=snmp, uuids=json.dumps(uuids))
        )
        meter = start("meter")
        meter.wait_for_log("Metering CR-01")
        custodian.wait_for_log("Sent acceptKey")
        for minute in range(60):
            set_clock(HOUR_START + 60 * minute)
            wait_for(lambda minute=minute: samples_taken() > minute, f"the sample of minute {minute}")
            if minute == 30:
                # A power cut mid-hour must not break the hour's chain.
                meter.popen.kill()
                meter.popen.wait()
                set_clock(HOUR_START + 60 * minute + 30)
                meter = start("meter")
                meter.wait_for_log("Metering CR-01")
        chain.advance_to(HOUR_START + HOUR)
        set_clock(HOUR_START + HOUR + 30)
        cid = custodian.wait_for_log(r"Posted .* bundle (\w+)")[1]
        assert (meter.stop(), custodian.stop()) == (0, 0)

        assert cid == format_cid(contracts.ledger.hour("IAD-4", HOUR_START).summary.cid)
        folder = tmp_path / "bundles" / "IAD-4" / hour_name(HOUR_START)
        assert cid == kubo.run("add", "-r", "-Q", "--only-hash", "--cid-version", "1", str(folder))
        for source in (("--kubo", kubo.api), ("--bundles", kubo.gateway)):
            report = succeed("verify", cid, *source)
            assert {check["status"] for check in report["checks"] + report["records"][0]["checks"]} == {
                "passed"
            }

    record = json.loads(kubo.run("cat", f"{cid}/CR-01.json"))
    assert (record["samples"], record["gpuSeconds"], record["energyWh"]) == (60, 6 * 3600, SLED_WATTS)
    assert (record["grossUsdc"], record["tenantRef"]) == ("5400000", lease["tenantRef"])
    first_sample = json.loads(kubo.run("cat", f"{cid}/samples/CR-01.json"))["samples"][0]
    assert [gpu[1] for gpu in first_sample["gpus"][:2]] == [114, 68]
    assert re.search("no agreement bills 1 holder", custodian.log)
    published = "".join(path.read_text() for path in folder.rglob("*.json")) + custodian.log + meter.log
    assert not [secret for secret in ("research", lease["salt"][2:], "correct horse") if secret in published]
