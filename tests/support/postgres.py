"""A real PostgreSQL server, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psycopg
import pytest

from tests.support.programs import reserved_port, running


class Postgres:
    def __init__(self, port):
        self.port, self._numbers = port, count()

    def url(self, name):
        return f"postgresql://sledger@127.0.0.1:{self.port}/{name}"

    def execute(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        name = f"site{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)


@contextmanager
def pgbouncer(server, mode):
    """Yields its port."""
    if not shutil.which("pgbouncer"):
        pytest.skip("PgBouncer is not installed: there is no `pgbouncer` on PATH")
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        Path(folder).chmod(0o755)
        Path(folder, "users.txt").write_text('"sledger" ""\n')
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = users.txt\npool_mode = {mode}\n"
        )
        with running(["pgbouncer", "pgbouncer.ini"], Path(folder, "log"), user=user, cwd=folder) as pooler:
            pooler.wait_for_log("process up")
            yield port


@contextmanager
def postgres_server():
    if not shutil.which("initdb"):
        pytest.skip("PostgreSQL is not installed: there is no `initdb` on PATH")
    # It refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder}
        initdb = [
            "initdb",
            "data",
            "--username=sledger",
            "--auth=trust",
            "--no-sync",
            "--no-locale",
            "-EUTF8",
        ]
        subprocess.run(initdb, check=True, capture_output=True, **options)
        # -F spares the flushes, which matter only in a power cut.
        command = ["postgres", "-F", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with running(command, Path(folder, "log"), **options) as server:
            server.wait_for_log("ready to accept connections")
            try:
                yield Postgres(port)
            finally:
                server.popen.send_signal(signal.SIGQUIT)
                server.popen.wait(30)
