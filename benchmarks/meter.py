"""Peak memory of the real meter process, with simulated devices. Exits with 1 if the target is missed."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import tomlkit
from figures import Figure, report
from large_site import GPUS, HOLDERS, SLEDGER, LargeSite, peak_megabytes, wait_while_running

from sledger.demo.chain import anvil
from sledger.meter.buffer import Buffer
from sledger.meter.config import MeterConfig
from sledger.meter.sampler import Observation, Sampler
from sledger.meter.status import read_status
from sledger.protocol.units import DAY, HOUR, MINUTE
from sledger.system.config import read_toml
from sledger.system.http import fetch
from tests.support import devices
from tests.support.bmc import fake_bmc

START = 1_790_503_200
UUIDS = [f"GPU-00000000-0000-4000-8000-{number:012}" for number in range(GPUS)]
CHASSIS = "/redfish/v1/Chassis/1"


def simulated_devices(stack: ExitStack, folder: Path) -> dict[str, object]:
    """Every kind at once: an exporter, a PDU on each version of SNMP, and a BMC."""
    fields = {"POWER_USAGE": 341, "GPU_UTIL": 97, "GPU_TEMP": 61, "XID_ERRORS": 0}
    lines = [
        f'DCGM_FI_DEV_{name}{{UUID="{uuid}"}} {value}\n' for name, value in fields.items() for uuid in UUIDS
    ]
    (folder / "metrics").write_text("".join(lines))
    (folder / "holders.json").write_text(
        json.dumps({"version": 1, "holders": dict.fromkeys(UUIDS, "research")})
    )
    secrets = {"community": "eaton", "auth": devices.V3_AUTH_PASSWORD, "privacy": devices.V3_PRIVACY_PASSWORD}
    for name, text in secrets.items():
        (folder / name).write_text(text)
    pdus = Path(devices.__file__).parents[1] / "package" / "devices" / "pdus"
    agents = [stack.enter_context(devices.snmp_agent(pdus)) for _ in range(2)]
    v3 = {"user": devices.V3_USER, "auth_password_file": "auth", "privacy_password_file": "privacy"}
    bmc = stack.enter_context(
        fake_bmc({"/redfish/v1": {}, CHASSIS: {"PhysicalSecurity": {"IntrusionSensor": "Normal"}}})
    )
    return {
        "gpus": {"source": "dcgm", "url": stack.enter_context(devices.serve_folder(folder)), "uuids": UUIDS},
        "holders": {"file": "holders.json", "key_file": "meter.key"},
        "pdu": [
            {"address": agents[0], "outlets": [1], "community_file": "community"},
            {"address": agents[1], "outlets": [1], "context": "eaton", **v3},
        ],
        "bmc": {"url": bmc.url, "chassis": CHASSIS},
    }


def buffer_a_week(site: LargeSite, config: MeterConfig) -> None:
    config.data.mkdir()
    with closing(Buffer(config.database, site.contracts.domain, config.machine)) as buffer:
        sampler = Sampler(buffer, site.contracts.domain, config.machine, UUIDS, lambda _: site.meters[0])
        for now in range(site.first_hour, site.first_hour + 7 * DAY, MINUTE):
            sampler.record(now, Observation(dict.fromkeys(UUIDS, HOLDERS[0]), None, 3000))


def figures(folder: Path) -> Iterator[Figure]:
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as idle:
        time.sleep(1)
        yield Figure("Baseline: an idle Python, MB", peak_megabytes(idle.pid))
        idle.terminate()

    with ExitStack() as stack:
        site = LargeSite(folder, stack.enter_context(anvil(START)), machines=1)
        resumed = site.first_hour + 7 * DAY
        site.set_clock(resumed - 30)
        custodian = stack.enter_context(site.custodian("--clock-file", "clock"))
        (folder / "meter.key").write_text(site.meters[0].secret.hex())
        settings = {
            "version": 1,
            "machine": site.ids[0],
            "deployment": "deployment.json",
            "custodian": f"http://127.0.0.1:{custodian.port}",
            "monitor": "127.0.0.1:0",
            "key_file": "meter.key",
            "data": "meter-data",
        }
        (folder / "meter.toml").write_text(tomlkit.dumps(settings | simulated_devices(stack, folder)))
        buffer_a_week(site, config := read_toml(MeterConfig, folder / "meter.toml"))

        log = folder / "meter.log"
        command = [SLEDGER, "meter", "run", "--config", "meter.toml", "--clock-file", "clock"]
        meter = stack.enter_context(
            subprocess.Popen(command, cwd=folder, stderr=stack.enter_context(log.open("w")))
        )
        stack.callback(meter.terminate)
        for now in range(resumed, resumed + 2 * HOUR, MINUTE):
            os.utime(folder / "holders.json", (now, now))
            site.set_clock(now)
            while (
                status := read_status(config, site.contracts.domain)
            ).last_sample != now or status.backlog_samples:
                wait_while_running(meter, log)
            port = re.findall(r"Monitoring on .*:(\d+)", log.read_text())[0]
            fetch(f"http://127.0.0.1:{port}/metrics", limit=10**6, seconds=10)
        if " WARNING " in log.read_text():
            sys.exit(f"A device was not read, so the figure means nothing.\n{log.read_text()}")
        yield Figure("A meter's peak memory, MB", peak_megabytes(meter.pid), at_most=80)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report(figures(Path(scratch))))
