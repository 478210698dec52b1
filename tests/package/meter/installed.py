"""A meter as `sledger meter init` leaves it, with two made-up GPUs and a clock file."""

import json
import os

from sledger.system.files import write_atomically
from sledger.system.secrets import create_secret
from tests.support.programs import BIN, running

UUIDS = ["gpu-a", "gpu-b"]


class Installed:
    def __init__(self, sledger, folder, *options, machine="sled", uuids=UUIDS):
        self._sledger, self.folder, self.config = sledger, folder, folder / "meter.toml"
        gpus = [word for uuid in uuids for word in ("--gpu", uuid)]
        made = sledger("meter", "init", "--config", self.config, "--machine", machine, *gpus, *options)
        assert made.code == 0, made
        self.edit('source = "nvml"', 'source = "none"')
        create_secret(folder / "holders.key")
        (folder / "holders.json").write_text(json.dumps({"version": 1, "holders": {uuids[0]: "research"}}))
        self._options = ["--config", self.config, "--clock-file", folder / "clock"]

    def edit(self, old, new):
        assert old in self.config.read_text()
        self.config.write_text(self.config.read_text().replace(old, new))

    def set_clock(self, now):
        os.utime(self.folder / "holders.json", (now, now))
        write_atomically(self.folder / "clock", str(now).encode())

    def run(self):
        command = [BIN / "sledger", "meter", "run", *self._options, "--log-format", "json"]
        return running(command, self.folder / "meter.log")

    def status(self):
        return self._sledger("meter", "status", "--config", self.config, "--json").json

    def doctor(self, *options):
        """The exit status, and each check's status and detail by name."""
        result = self._sledger("meter", "doctor", *self._options, "--json", *options)
        return result.code, {c["name"]: f"{c['status']}: {c['detail']}" for c in result.json["checks"]}
