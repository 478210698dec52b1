"""A simulated site of many machines, with 8 GPUs and two tenants on each, around a real custodian process."""

import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from eth_account import Account

from sledger.audit import Verifier
from sledger.billing.agreements import add_agreement
from sledger.bundles.layout import Hour, bundle_folder
from sledger.chain.deployment import write_deployment
from sledger.custodian.config import configuration
from sledger.custodian.database import Database
from sledger.custodian.inbox import Chain, extend_chains
from sledger.demo.chain import DevChain
from sledger.protocol.codec import encode
from sledger.protocol.fields import keccak, pack_id
from sledger.protocol.samples import GpuSample, Readings, Sample, SampleChain
from sledger.protocol.signing import Key
from sledger.protocol.units import HOUR, SAMPLES_PER_HOUR, hour_of
from sledger.system.files import write_atomically
from sledger.wire.uplink import UPLOAD_PATH, SignedSample, Upload

GPUS = 8
HOLDERS = [keccak(b"holder %d" % number) for number in range(100)]
LIVE_MINUTES = 10
CONNECTIONS = 200
KEY, GOVERNANCE = Key(keccak(b"custodian")), Key(keccak(b"governance"))
SLEDGER = str(Path(sys.executable).with_name("sledger"))

_BARE_SERVER = """
import socket
from aiohttp import web
async def answer(request):
    await request.read()
    return web.Response(text='"refused":null')
app, listener = web.Application(), socket.create_server(("127.0.0.1", 0), backlog=4096)
app.router.add_post("/v1/samples", answer)
print(listener.getsockname()[1], flush=True)
web.run_app(app, sock=listener, print=None, access_log=None, backlog=4096)
"""


class Process(NamedTuple):
    popen: subprocess.Popen[bytes]
    port: int


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 10**6


class LargeSite:
    name = "SIM-1"

    def __init__(self, folder: Path, rpc: str, machines: int, kubo: str | None = None) -> None:
        self.folder, self.rpc, self.chain = folder, rpc, DevChain.running_at(rpc)
        self.ids = [f"CR-SIM1-{number:06}" for number in range(machines)]
        self.meters = [Key(keccak(name.encode())) for name in self.ids]
        self.first_hour = hour_of(self.chain.node.time()) + 2 * HOUR
        self.options = ["--deployment", str(folder / "deployment.json"), "--rpc", rpc]
        self._enrol(KEY)
        self._configure(KEY, kubo)
        dice = random.Random(0)
        self._readings = [
            tuple(
                GpuSample(dice.randint(0, 100), dice.randint(70, 700), dice.randint(30, 80), "ok", 0)
                for _ in range(GPUS)
            )
            for _ in range(997)
        ]

    def _enrol(self, key: Key) -> None:
        governance, send = GOVERNANCE, self.chain.send
        for _ in range(10):
            self.chain.fund(governance.address)
        self.chain.fund(key.address)
        self.contracts = self.chain.deploy(governance, settles=True)
        registry, site = self.contracts.registry.functions, pack_id(self.name)
        send(registry.addSite(site, self.first_hour, governance.address, key.address), governance)
        send(registry.acceptKey(site), key)
        rows = [
            (pack_id(name), GPUS, 0, meter.address, "H100", ())
            for name, meter in zip(self.ids, self.meters, strict=True)
        ]
        for start in range(0, len(rows), 100):
            send(registry.enrolMachines(site, rows[start : start + 100]), governance)

    def _configure(self, key: Key, kubo: str | None) -> None:
        write_deployment(self.folder / "deployment.json", self.contracts.deployment)
        (self.folder / "custodian.json").write_text(
            json.dumps(Account.encrypt(key.secret, "simulated", kdf="pbkdf2", iterations=2))
        )
        (self.folder / "password.txt").write_text("simulated")
        for number, holder in enumerate(HOLDERS):
            add_agreement(
                self.folder / "contracts.toml",
                str(number),
                [holder],
                keccak(holder),
                holder,
                900_000 + number,
                self.first_hour,
                None,
                party=f"Simulated tenant {number}",
                refund_to=GOVERNANCE.address,
            )
        # All the simulated meters share one address.
        settings = "uploads_per_second = 1000000\n" + (f'kubo = "{kubo}"\n' if kubo else "")
        text = re.sub(":871[01]", ":0", configuration(self.name, "deployment.json", self.rpc))
        (self.folder / "custodian.toml").write_text(settings + text)

    def sample(self, machine: int, minute: int) -> Sample:
        holders: dict[bytes, tuple[int, ...]] = {
            HOLDERS[machine % 100]: (0, 1, 2, 3, 4, 5),
            HOLDERS[(machine + 1) % 100]: (6, 7),
        }
        return Sample(
            minute,
            3000 + (machine + minute) % 2000,
            "pdu",
            False,
            holders,
            self._readings[(machine * 61 + minute) % 997],
        )

    def uploads(self, machine: int, hour_start: int, minutes: int, *, whole: bool) -> list[bytes]:
        rules, meter = (
            SampleChain(self.contracts.domain, self.ids[machine], hour_start, GPUS),
            self.meters[machine],
        )
        head, signed = rules.start(), []
        for minute in range(minutes):
            head = rules.extend(head, sample := self.sample(machine, minute))
            signed.append(SignedSample(sample, meter.sign(rules.checkpoint(head, ended=False))))
        if whole:
            end = meter.sign(rules.checkpoint(head, ended=True))
            return [encode(Upload(1, self.ids[machine], hour_start, 0, tuple(signed), end, hour_start))]
        return [
            encode(Upload(1, self.ids[machine], hour_start, n, (each,), None, hour_start))
            for n, each in enumerate(signed)
        ]

    def fill_first_hour(self) -> None:
        """Store it as live intake would have, minute by minute, sparing only HTTP and signatures."""
        rules = [SampleChain(self.contracts.domain, name, self.first_hour, GPUS) for name in self.ids]
        chains = [
            Chain(name, self.first_hour, meter.address, each.start(), signature=b"")
            for name, meter, each in zip(self.ids, self.meters, rules, strict=True)
        ]
        (self.folder / "custodian-data").mkdir()
        with closing(Database.in_file(self.folder / "custodian-data" / "custodian.db")) as database:
            database.prepare(self.contracts.domain, self.name)
            for minute in range(SAMPLES_PER_HOUR):
                added = [[self.sample(machine, minute)] for machine in range(len(chains))]
                for machine, chain in enumerate(chains):
                    chains[machine] = chain = chain._replace(
                        head=rules[machine].extend(chain.head, added[machine][0]),
                        sums=chain.sums.plus(Readings.of(added[machine])),
                    )
                    if minute == SAMPLES_PER_HOUR - 1:
                        end = self.meters[machine].sign(rules[machine].checkpoint(chain.head, ended=True))
                        chains[machine] = chain._replace(ended=True, signature=end)
                with database.writing() as db:
                    extend_chains(db, list(zip(chains, added, strict=True)))

    def set_clock(self, now: int) -> None:
        write_atomically(self.folder / "clock", str(now).encode())

    @contextmanager
    def custodian(self, *options: str) -> Iterator[Process]:
        """Running, with the list of machines read."""
        log = self.folder / "custodian.log"
        command = [SLEDGER, "custodian", "run", "--config", "custodian.toml", *options]
        with log.open("w") as output, subprocess.Popen(command, cwd=self.folder, stderr=output) as popen:
            try:
                while not (started := re.search(r"Taking samples .*:(\d+)", log.read_text())):
                    wait_while_running(popen, log)
                hello = encode(Upload(1, self.ids[0], self.first_hour, 0, (), None))
                while b" 200 " not in asyncio.run(_post(int(started[1]), hello)):
                    wait_while_running(popen, log)
                yield Process(popen, int(started[1]))
            finally:
                popen.terminate()

    def time_the_post(self, process: Process) -> float:
        self.chain.advance_to(self.first_hour + HOUR)
        began = time.perf_counter()
        self.set_clock(self.first_hour + HOUR)
        while self.contracts.ledger.hour(self.name, self.first_hour) is None:
            wait_while_running(process.popen, self.folder / "custodian.log")
        return time.perf_counter() - began

    def require_whole(self, hour: Hour) -> Path:
        posted, folder = self.contracts.ledger.hour(*hour), bundle_folder(self.folder / "bundles", hour)
        verifier = Verifier(self.folder / "deployment.json", self.rpc)
        valid = all(verifier.record(folder / f"{name}.json") for name in self.ids[:: len(self.ids) // 10 + 1])
        if not valid or not posted or posted.summary.gpu_seconds != len(self.ids) * GPUS * HOUR:
            sys.exit("The hour is not whole and valid, so its time means nothing.")
        return folder

    def bare_rate(self) -> float:
        bodies = self.uploads(0, self.first_hour, 1, whole=False) * 10_000
        with subprocess.Popen([sys.executable, "-c", _BARE_SERVER], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout
                return len(bodies) / _seconds_to_send(int(server.stdout.readline()), bodies)
            finally:
                server.terminate()


def live_rate(site: LargeSite, port: int) -> float:
    """One sample to a connection, as meters send them."""
    by_machine = [
        site.uploads(machine, site.first_hour + HOUR, LIVE_MINUTES, whole=False)
        for machine in range(len(site.ids))
    ]
    return (
        len(by_machine)
        * LIVE_MINUTES
        / sum(_seconds_to_send(port, minute) for minute in zip(*by_machine, strict=True))
    )


def backlog_rate(site: LargeSite, port: int) -> float:
    """A whole hour to a connection."""
    hours = [
        site.uploads(machine, site.first_hour, SAMPLES_PER_HOUR, whole=True)[0]
        for machine in range(len(site.ids))
    ]
    return len(hours) * SAMPLES_PER_HOUR / _seconds_to_send(port, hours)


def wait_while_running(popen: subprocess.Popen[bytes], log: Path) -> None:
    time.sleep(0.1)
    if popen.poll() is not None or " ERROR " in log.read_text():
        sys.exit(log.read_text())


def _seconds_to_send(port: int, bodies: Sequence[bytes]) -> float:
    waiting = iter(bodies)

    async def keep_sending() -> None:
        for body in waiting:
            if b'"refused":null' not in (answer := await _post(port, body)):
                sys.exit(f"An upload was not taken: {answer!r}")

    async def send_all() -> None:
        await asyncio.gather(*(keep_sending() for _ in range(CONNECTIONS)))

    began = time.perf_counter()
    asyncio.run(send_all())
    return time.perf_counter() - began


async def _post(port: int, body: bytes) -> bytes:
    """By hand, since the sender shares two cores with what it measures."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    headers = f"Host: site\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"POST {UPLOAD_PATH} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
    answer = await reader.read()
    writer.close()
    return answer
