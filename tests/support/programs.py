"""Real programs that the tests start, on loopback, and stop again."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import pytest

from tests.support.forks import ENTRY_POINTS, Fork

BIN = Path(sys.executable).parent

_KUBO_OFFLINE = {
    "AutoConf": {"Enabled": False},
    "Bootstrap": [],
    "DNS": {"Resolvers": {}},
    "Routing": {"Type": "none", "DelegatedRouters": []},
    "Ipns": {"DelegatedPublishers": []},
    "Addresses": {"API": "/ip4/127.0.0.1/tcp/0", "Gateway": "/ip4/127.0.0.1/tcp/0", "Swarm": []},
}


def wait_for(condition, what, seconds=90):
    started = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - started) > seconds:
            raise TimeoutError(f"gave up waiting for {what}")
        # Ever less often, since asking takes time from the programs that are waited for.
        time.sleep(min(0.005 + waited / 10, 0.25))
    return result


@contextmanager
def closed_port():
    """A loopback port that this test holds, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def reserved_port():
    """A loopback port for a server that must be told its port, or keep it over a restart.

    While it is held the kernel gives it to nobody who asks for any port, and yet a server can bind it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def started(command, **options):
    """It is killed at the end. This checkout's `sledger` and `ape` are forked, to save their imports."""
    start = Fork if command[0] in [BIN / name for name in ENTRY_POINTS] else subprocess.Popen
    with start(list(map(str, command)), **options) as popen:
        try:
            yield popen
        finally:
            popen.kill()


def finished(command, seconds=180, **options):
    """Runs a command to its end, and keeps its output as text."""
    with (
        TemporaryFile("w+") as out,
        TemporaryFile("w+") as err,
        started(command, stdout=out, stderr=err, **options) as popen,
    ):
        popen.wait(seconds)
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(command, popen.returncode, out.read(), err.read())


class Process:
    def __init__(self, popen, log):
        self.popen, self._log = popen, log

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, pattern):
        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        try:
            return wait_for(found, pattern)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.log}") from None

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(30)


@contextmanager
def running(command, log, **options):
    with log.open("w") as output, started(command, stdout=output, stderr=output, **options) as popen:
        yield Process(popen, log)


class KuboNode(NamedTuple):
    api: str
    gateway: str
    environment: dict

    def run(self, *arguments):
        return subprocess.check_output(["ipfs", *arguments], env=self.environment, text=True).strip()


@contextmanager
def kubo_node(folder, **settings):
    if not shutil.which("ipfs"):
        pytest.skip("Kubo is not installed: there is no `ipfs` on PATH")
    repo = folder / "ipfs"
    environment = {**os.environ, "IPFS_PATH": str(repo), "IPFS_TELEMETRY": "off"}
    if not repo.exists():
        subprocess.run(["ipfs", "init", "--profile=test"], env=environment, check=True, capture_output=True)
    config = json.loads((repo / "config").read_text())
    for name, value in (_KUBO_OFFLINE | settings).items():
        config[name] = (config.get(name) or {}) | value if isinstance(value, dict) else value
    (repo / "config").write_text(json.dumps(config))
    with running(["ipfs", "daemon", "--offline"], folder / "ipfs.log", env=environment) as daemon:
        daemon.wait_for_log("Daemon is ready")
        api, gateway = (
            daemon.wait_for_log(rf"{server} server listening on /ip4/127.0.0.1/tcp/(\d+)")[1]
            for server in ("API", "Gateway")
        )
        yield KuboNode(f"http://127.0.0.1:{api}", f"http://127.0.0.1:{gateway}", environment)
