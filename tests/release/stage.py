"""A folder, a chain and services, worked only as a user works them: by commands, files and HTTP.

The same code drives a release and today's package, so it imports nothing that is internal.
"""

import hashlib
import io
import json
import multiprocessing
import os
import re
import shlex
import socket
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import datetime
from functools import cache
from http.client import HTTPConnection
from pathlib import Path

import tomlkit
from eth_account import Account

from sledger.cli import main
from tests.release.answers import Answers
from tests.release.stand_ins import Authenticator, devices
from tests.support.programs import wait_for

PASSWORD = "for tests only"
# Passkeys and saved service keys are tied to this address. Its name resolves to the node's real port.
NODE_HOST, NODE_PORT = "localhost", 8750
NODE_URL = f"http://{NODE_HOST}:{NODE_PORT}"

_FORKS = multiprocessing.get_context("fork")


def secret(name):
    return hashlib.sha256(f"for tests only: {name}".encode()).digest()


@cache
def address(name):
    return Account.from_key(secret(name)).address


def write_keystore(path, name):
    """With a cheap key derivation, to keep the tests quick."""
    write(path, json.dumps(Account.encrypt(secret(name), PASSWORD, kdf="pbkdf2", iterations=2)))
    write(Path(path).with_name("password.txt"), PASSWORD)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def seconds(time):
    return int(datetime.fromisoformat(f"{time}Z").timestamp())


def row_counts(path):
    with closing(sqlite3.connect(path)) as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: db.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in tables}


class Stage(ExitStack):
    """It works in the current folder. In a text, `:@name` is a port and `@name` a key's address."""

    def __init__(self):
        super().__init__()
        self.answers, self.uploads, self.now = Answers(), [], None
        self.ports = {"devices": self.enter_context(devices(self.uploads))}
        self.authenticator = Authenticator(secret("passkey"), NODE_URL)
        resolve = socket.getaddrinfo

        def resolve_the_node(host, port, *more, **options):
            if (host, str(port)) == (NODE_HOST, str(NODE_PORT)):
                host, port = "127.0.0.1", self.port("node")
            return resolve(host, port, *more, **options)

        socket.getaddrinfo = resolve_the_node
        self.callback(setattr, socket, "getaddrinfo", resolve)
        for name in [name for name in os.environ if re.match("(?i)SLEDGER_|SUDO_|.*_proxy$", name)]:
            del os.environ[name]
        os.environ |= {
            "XDG_CONFIG_HOME": str(Path("settings").absolute()),
            "SLEDGER_DEPLOYMENT": "deployment.json",
            "SLEDGER_RPC": self.fill("http://127.0.0.1:@chain"),
            "SLEDGER_PASSWORD_FILE": "keys/password.txt",
            "SLEDGER_NODE": NODE_URL,
        }

    def port(self, name):
        """It stays bound here, so that only a server that is told its number can get it."""
        if name not in self.ports:
            holder = self.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            self.ports[name] = holder.getsockname()[1]
        return self.ports[name]

    def fill(self, text):
        text = re.sub(r":@([\w-]+)", lambda found: f":{self.port(found[1])}", text)
        return re.sub(r"(?<![\w:])@([\w-]+)", lambda found: address(found[1]), text)

    def blank(self, text):
        """Undo `fill` for the ports."""
        names = {str(port): f"@{name}" for name, port in self.ports.items()}
        return re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda found: names.get(found[0], found[0]), text)

    def fill_files(self, **ports):
        """Put this run's ports in every TOML file. `ports` has those of servers that chose their own."""
        texts = {path: self.blank(path.read_text()) for path in Path().rglob("*.toml")}
        self.ports |= ports
        for path, text in texts.items():
            path.write_text(self.fill(text))

    def edit(self, path, changes, without=()):
        """Change a TOML file as a person would, keeping its comments. `changes` is TOML too."""
        document = tomlkit.parse(Path(path).read_text())
        for key in without:
            del document[key]
        document.update(tomlkit.parse(self.fill(changes)).unwrap())
        Path(path).write_text(tomlkit.dumps(document))

    def start_chain(self, now, *options):
        """Its time stands still until `set_time`. Returns the process."""
        command = ["anvil", "--silent", "--port", self.port("chain"), "--timestamp", now, *options]
        anvil = self.enter_context(subprocess.Popen(list(map(str, command))))
        self.callback(anvil.kill)
        wait_for(lambda: self._listens("chain"), "anvil")
        self.rpc("anvil_setBlockTimestampInterval", 0)
        self.set_time(now)
        return anvil

    def rpc(self, method, *parameters):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}
        answer = self.request("chain", "POST", "/", call)[1]
        assert "result" in answer, answer
        return answer["result"]

    def set_time(self, now):
        self.now = now
        self.rpc("evm_mine", now)
        for holders in Path().glob("meter*/holders.json"):
            os.utime(holders, (now, now))
        write("clock.new", str(now))
        Path("clock.new").replace("clock")

    def request(self, server, method, path, body=None, token=None):
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )
        with closing(HTTPConnection("127.0.0.1", self.port(server), timeout=60)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            response = connection.getresponse()
            return response.status, _parsed(response.read().decode())

    def visit(self, server, route, body=None, token=None, varies=(), **values):
        """Make a request and keep its answer. `route` is like "GET /sites/{site}"."""
        method, path = self.fill(route.format(**values)).split()
        status, answer = self.request(server, method, path, body, token)
        if status != 404:
            self.answers.name("routes", route.split()[1].partition("?")[0], answer)
        is_page = isinstance(answer, str) and not path.endswith(".csv")
        self.answers.keep(f"{server} {method} {path}", status, None if is_page else answer, varies)
        return answer

    def metrics(self, server):
        page = self.request(server, "GET", "/metrics")[1]
        return {
            name: float(value) for name, value in re.findall(r"^(sledger_\S+) (\S+)$", page, re.MULTILINE)
        }

    def watch(self, server):
        """Keep the names of a service's metrics and their labels, and the keys of its health."""
        page = self.request(server, "GET", "/metrics")[1]
        for name in re.findall(r"^# TYPE (sledger_\w+)", page, re.MULTILINE):
            labels = " ".join(re.findall(rf"^{name}{{(.*)}}", page, re.MULTILINE))
            if not name.endswith("_created"):
                self.answers.name("metrics", name, dict.fromkeys(re.findall(r'(\w+)="', labels)))
        self.answers.name("routes", "/health", self.request(server, "GET", "/health")[1])

    def call(self, line, by=None):
        """Run a command in this process, and return its status, its output and what else it said."""
        sys.argv = ["sledger", *self._words(line, by)]
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with redirect_stdout(out), redirect_stderr(err):
            try:
                main()
            except SystemExit as ending:
                return ending.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()

    def do(self, line, by=None):
        """A command that must succeed. Returns its output."""
        status, out, err = self.call(line, by)
        assert status == 0, f"sledger {line}: {status}\n{out}{err}"
        return _parsed(out)

    def ask(self, line, by=None, varies=(), exits=(0,)):
        """Run a command and keep its answer. The values of the keys in `varies` are not compared."""
        status, out, err = self.call(line, by)
        assert status in exits, f"sledger {line}: {status}\n{out}{err}"
        return self._keep(line, status if len(exits) == 1 else None, _parsed(out), varies)

    def with_passkey(self, line, by=None, varies=()):
        """Like `ask`, and it follows each link that the command prints."""
        with self._forked(self._words(line, by), "command") as process:
            followed = set()

            def follow():
                for link in (
                    set(re.findall(r"/passkey#([\w-]{43})", Path("command.err").read_text())) - followed
                ):
                    followed.add(link)
                    self._answer_ceremony(link)
                return not process.is_alive()

            wait_for(follow, f"sledger {line}")
        assert process.exitcode == 0, f"sledger {line}: {Path('command.err').read_text()}"
        return self._keep(line, 0, _parsed(Path("command.out").read_text()), varies)

    @contextmanager
    def service(self, line, server):
        """Run a command until the block ends, once it listens on the port of that name."""
        with self._forked(self._words(line), server) as process:
            try:
                wait_for(lambda: self._listens(server) or not process.is_alive(), f"sledger {line}")
                assert process.is_alive()
                yield
                process.terminate()
                process.join(60)
                assert process.exitcode == 0
            except Exception as error:
                error.add_note(f"sledger {line}:\n{Path(f'{server}.err').read_text()[-2000:]}")
                raise

    def meter(self, folder, file="meter.toml"):
        """Its monitor has the folder's name."""
        return self.service(f"meter run --config {folder}/{file} --clock-file clock", folder)

    def custodian(self, folder):
        line = f"custodian run --config {folder}/custodian.toml --clock-file clock"
        return self.service(line, f"{folder}-monitor")

    def sample(self, meters, *times):
        for now in times:
            self.set_time(now)
            for meter in meters:
                self.wait_for_metric(meter, "sledger_meter_last_sample_timestamp_seconds", now)

    def wait_for_delivery(self, meters):
        for meter in meters:
            self.wait_for_metric(meter, "sledger_meter_backlog_samples", 0)

    def wait_for_post(self, custodian, until):
        self.wait_for_metric(f"{custodian}-monitor", "sledger_custodian_next_hour_timestamp_seconds", until)

    def wait_for_batch(self, custodian, number):
        line = f"custodian status --config {custodian}/custodian.toml --clock-file clock --json"
        wait_for(lambda: any(Path("bundles").glob(f"*/supplements-{number:06}")), f"batch {number}")
        wait_for(lambda: self.do(line)["batchesPosted"] == number, f"the post of batch {number}")

    def wait_for_metric(self, server, name, value):
        wait_for(lambda: self.metrics(server).get(name) == value, f"{name} of {server} to be {value}")

    def wait_for_offer(self):
        wait_for(lambda: self.request("node", "GET", "/v1/offers")[1].get("offers"), "the node's offer")

    def wait_for_workspace(self, booking):
        path = f"/v1/bookings/{booking}"
        wait_for(lambda: self.request("node", "GET", path)[1].get("state") == "ready", f"workspace {booking}")

    def _keep(self, line, status, answer, varies):
        command = re.match(r"[a-z][a-z-]*( [a-z][a-z-]*(?= |$))*", line)[0]
        self.answers.name("json", f"sledger {command}", answer)
        self.answers.keep(f"sledger {line}", status, answer, varies)
        return answer

    def _words(self, line, by=None):
        options, separator, command = line.partition(" -- ")
        return shlex.split(
            self.fill(options + (f" --keystore keys/{by}.json" if by else "")) + separator + command
        )

    def _listens(self, server):
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", self.port(server))):
            return True

    def _answer_ceremony(self, ceremony):
        path = f"/v1/ceremonies/{ceremony}"
        shown = self.request("node", "GET", path)[1]
        credential = self.authenticator.answer(shown["options"], self.now)
        status, answer = self.request("node", "POST", path, {"credential": credential})
        assert status == 200, answer

    @contextmanager
    def _forked(self, words, name):
        """A fork starts at once, since this process has done the imports."""

        def run():
            for number, file in enumerate(files):
                os.dup2(file.fileno(), number)
            sys.argv = ["sledger", *words]
            main()

        with (
            Path(os.devnull).open() as nothing,
            Path(f"{name}.out").open("w") as out,
            Path(f"{name}.err").open("w") as err,
        ):
            files, process = (nothing, out, err), _FORKS.Process(target=run)
            process.start()
        try:
            yield process
        finally:
            process.kill()
            process.join()


def _parsed(text):
    """JSON, or one object a line, or else the text."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError):
        return [json.loads(line) for line in text.splitlines()]
    return text
