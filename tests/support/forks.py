"""Starts `sledger` and `ape` as forks of a process that has done their imports, which take seconds.

A fork is a real process, with its own arguments, streams, folder, environment, signals and exit status.
"""

import atexit
import gc
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

ENTRY_POINTS = {"sledger": "sledger.cli:main", "ape": "ape._cli:cli"}
_PACKAGES = {
    "sledger": ["sledger"],
    "ape": ["ape.api", "ape.managers", "ape_ethereum", "ape_foundry", "ape_node", "ape_solidity", "ape_test"],
}
# What those import only when they need it.
_MODULES = {
    "sledger": [
        "bs4",
        "psycopg",
        "sqlalchemy.dialects.postgresql.psycopg",
        "sqlalchemy.dialects.sqlite",
        "tomlkit",
    ],
    "ape": ["ape._cli", "ape_run._cli", "sledger.chain.contracts"],
}


class Fork:
    """As much of `subprocess.Popen` as the tests use. A stream is a file or a descriptor."""

    def __init__(self, command, *, stdin=None, stdout=None, stderr=None, cwd=None, env=None, entry=None):
        self.args, self.returncode = list(map(str, command)), None
        program = Path(self.args[0]).name
        order = [entry or ENTRY_POINTS[program], self.args, str(cwd or Path.cwd()), dict(env or os.environ)]
        self._news, told = os.pipe()
        with ExitStack() as stack:
            stack.callback(os.close, told)
            nothing = stack.enter_context(Path(os.devnull).open("r+b"))
            streams = [nothing if each is None else each for each in (stdin, stdout, stderr)]
            descriptors = [each if isinstance(each, int) else each.fileno() for each in streams]
            socket.send_fds(_server(program), [json.dumps(order).encode()], [*descriptors, told])
        self.pid = self._hear()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        os.close(self._news)

    def poll(self, seconds=0):
        if self.returncode is None and select.select([self._news], [], [], seconds)[0]:
            self.returncode = self._hear()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _hear(self):
        heard = os.read(self._news, 4)
        assert heard, "The process that forks has died. `python -m tests.support.forks sledger` may show why."
        return int.from_bytes(heard, signed=True)


@cache
def _server(program):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-m", __name__, program]
        root = Path(__file__).parents[2]
        server = subprocess.Popen(command, cwd=root, stdin=theirs, stdout=subprocess.DEVNULL)
    atexit.register(lambda: (ours.close(), server.wait()))
    return ours


def _import_all(program):
    gc.disable()
    for package in map(import_module, _PACKAGES[program]):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    for name in _MODULES[program]:
        import_module(name)
    # Or else each collection in a fork would walk all of this, and copy its pages.
    gc.freeze()
    gc.enable()


def _serve():
    """Returns only in a fork, with its order. A parent of its own tells the test how it ends."""
    with socket.socket(fileno=os.dup(0)) as orders:
        while (received := socket.recv_fds(orders, 2**20, 4))[0]:
            order, (*streams, told) = received[:2]
            if not os.fork():
                if not (pid := os.fork()):
                    for number, descriptor in enumerate(streams):
                        os.dup2(descriptor, number)
                    _close(*streams, told)
                    return json.loads(order)
                try:
                    _close(*streams)
                    os.write(told, pid.to_bytes(4))
                    os.write(told, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(4, signed=True))
                finally:
                    os._exit(0)
            _close(*streams, told)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
    os._exit(0)


def _close(*descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def _become(entry, arguments, folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    sys.argv = arguments
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.exit(pkgutil.resolve_name(entry)())


if __name__ == "__main__":
    _import_all(sys.argv[1])
    _become(*_serve())
