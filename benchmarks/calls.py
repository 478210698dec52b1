"""Counts the RPC calls of the real services and of a statement. Each call in a batch counts as one.

The chain is anvil with Base's id and a block every two seconds, and time runs twenty times as fast.
"""

import logging
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import Any

import tomlkit
from figures import Figure, report

from sledger.chain.node import Node
from sledger.demo.chain import DevChain, anvil
from sledger.demo.site import SITE, SimulatedSite
from sledger.demo.workload import MODEL, Workload, machine_id
from sledger.market import Policy, Provider, Renter
from sledger.protocol.units import DAY, HOUR, MINUTE, day_name, hour_of
from tests.support.outside import outside
from tests.support.programs import BIN, reserved_port, running, wait_for
from tests.support.sites import write_keystore

SPEED, BLOCK_SECONDS = 20, 2
# Long enough for the custodian's first pass over its pins.
START_SECONDS = 150
DAYS, LEASES = 8, 220
SERVICES = ("custodian", "audit --follow", "keeper", "provider's node")


class Site:
    def __init__(self, folder: Path, rpc: str) -> None:
        self.folder, self.rpc = folder, rpc
        self.site = site = SimulatedSite(DevChain(Node.at(rpc)), Workload(2, 1), folder, folder, market=True)
        self.enrolled_by = site.chain.node.head().number
        wallet = site.chain.wallet(site.operator)
        self.provider, self.renter = Provider(site.contracts, wallet), Renter(site.contracts, wallet)
        site.chain.send(
            site.contracts.settlement.token().functions.mint(wallet.address, 10**9), site.operator
        )
        self.provider.deposit(10**9)
        self.provider.add_bond(SITE, 10**8)
        self.provider.set_offer(SITE, MODEL, Policy(16, 10**6, 10**6))
        for name, key in (
            ("custodian", site.keys[0]),
            *((n, site.funded_key()) for n in ("agent", "keeper", "own")),
        ):
            write_keystore(folder / f"{name}.json", key)
        (folder / "token.txt").write_text("a-token-for-benchmarks-0123456789")

    def grow_history(self) -> None:
        """By more days than the custodian looks back, and more leases than one call reads."""
        site = self.site
        site.advance_to(max(site.now, site.chain.node.time() + 1))
        for _ in range(LEASES):
            quote = self.provider.quote_lease(self.renter.address, machine_id(0), 1, "", MINUTE)
            self.renter.end_lease(self.renter.open_lease(quote))
        end = hour_of(site.chain.node.time()) + DAYS * DAY
        with site.custodian() as (custodian, _):
            for seconds in (10 * MINUTE, 41 * MINUTE):
                site.advance_to(end + seconds)
                site.post(custodian)
        self.run("audit", SITE, "--index", "index.db", rpc=self.rpc)

    def run(self, *command: str, rpc: str) -> None:
        options = ["--bundles", "bundles", "--deployment", "deployment.json", "--rpc", rpc]
        subprocess.run(
            [BIN / "sledger", *command, *options], cwd=self.folder, check=True, capture_output=True
        )

    def commands(self, urls: Mapping[str, str], port: int) -> dict[str, list[str]]:
        shared = {"version": 1, "site": SITE, "deployment": "deployment.json", "bundles": "bundles"}
        password = {"password_file": "password.txt"}
        custodian = {
            "listen": "127.0.0.1:0",
            "data": ".",
            "contracts": "contracts.toml",
            "holder_key_file": "token.txt",
            "key": [{"keystore": "custodian.json", **password}],
        }
        machine = {"id": machine_id(0), "gpu_memory_gib": 48, "cores_per_gpu": 1, "memory_mib_per_gpu": 128}
        node = {
            "url": f"http://localhost:{port}",
            "listen": f"127.0.0.1:{port}",
            "data": "node",
            "agent_keystore": "agent.json",
            "keeper_keystore": "keeper.json",
            "admin_token_file": "token.txt",
            **password,
            "machine": [machine],
        }
        for name, service, settings in (
            ("custodian", "custodian", custodian),
            ("node", "provider's node", node),
        ):
            (self.folder / f"{name}.toml").write_text(
                tomlkit.dumps({**shared, "rpc": urls[service], **settings})
            )
        chain = ["--bundles", "bundles", "--deployment", "deployment.json", "--follow", "--rpc"]
        keystore = ["--keystore", "own.json", "--password-file", "password.txt"]
        return {
            "custodian": ["custodian", "run", "--config", "custodian.toml"],
            "audit --follow": ["audit", SITE, "--index", "index.db", *chain, urls["audit --follow"]],
            "keeper": ["market", "keep", SITE, *keystore, *chain, urls["keeper"]],
            "provider's node": ["node", "run", "--config", "node.toml"],
        }

    @contextmanager
    def services(self) -> Iterator[dict[str, Any]]:
        """Each one's own proxy."""
        node, stop = Node.at(self.rpc), Event()
        began, stands_for = time.time(), node.time() + 1

        def mine() -> None:
            while not stop.wait(BLOCK_SECONDS / SPEED):
                node.ask("evm_mine", int(stands_for + (time.time() - began) * SPEED))

        with ExitStack() as stack:
            (miner := Thread(target=mine)).start()
            stack.callback(miner.join)
            stack.callback(stop.set)
            proxies = {name: stack.enter_context(outside(self.rpc, log_range=10_000)) for name in SERVICES}
            urls, port = (
                {name: proxy.url for name, proxy in proxies.items()},
                stack.enter_context(reserved_port()),
            )
            options = {"cwd": self.folder, "env": os.environ | {"HURRY": f"{began} {stands_for} {SPEED}"}}
            program = [sys.executable, Path(__file__).with_name("hurried.py").absolute()]
            processes = [
                stack.enter_context(
                    running([*program, *command], self.folder / f"{command[0]}.log", **options)
                )
                for command in self.commands(urls, port).values()
            ]
            yield proxies
            for process in processes:
                if process.popen.poll() is not None or "ERROR" in process.log:
                    sys.exit(f"A service failed, so its count means nothing:\n{process.log}")
        # The custodian that makes the history takes no part in the leadership.
        with closing(sqlite3.connect(self.folder / "custodian.db")) as db, db:
            db.execute("UPDATE identity SET term = 0, leader = NULL")


def at_start(proxies: Mapping[str, Any]) -> dict[str, int]:
    """Each one's calls in the first seconds from its first call."""
    first_at, counts = dict[str, float](), dict[str, int]()

    def are_counted() -> bool:
        for name, proxy in proxies.items():
            if proxy.calls and time.time() >= first_at.setdefault(name, time.time()) + START_SECONDS / SPEED:
                counts.setdefault(name, proxy.calls.total())
        time.sleep(0.01)
        return len(counts) == len(proxies)

    while not are_counted():
        pass
    return counts


def figures(folder: Path) -> Iterator[Figure]:
    logging.disable()
    os.environ["XDG_CONFIG_HOME"] = str(folder)
    with anvil(int(time.time()), "--chain-id", "8453") as rpc:
        site = Site(folder, rpc)
        site.grow_history()
        with site.services() as proxies:
            young = at_start(proxies)
        site.grow_history()
        with site.services() as proxies:
            old, ledger = at_start(proxies), site.site.contracts.ledger
            before, hour = (
                {name: proxy.calls.total() for name, proxy in proxies.items()},
                ledger.next_hour(SITE),
            )
            time.sleep(HOUR / SPEED)
            idle = {name: proxy.calls.total() - before[name] for name, proxy in proxies.items()}
            wait_for(lambda: ledger.next_hour(SITE) > hour, "the hour's post", 1)

        yield Figure("Baseline: one call for each block, calls an hour", HOUR / BLOCK_SECONDS)
        for name in SERVICES:
            yield Figure(f"The {name}, idle, calls an hour", idle[name], at_most=600)
            yield Figure(f"  at its start, after {DAYS} days and {LEASES} leases", young[name])
            # One round more or less may fall within the time.
            yield Figure("  after twice as many", old[name], at_most=young[name] + 10)

        day = day_name(site.site.first_hour + 2 * DAY)
        for size in (10_000, 10):
            yield Figure(
                f"Baseline: the logs of 40 million blocks, {size:,} at a time, calls", 40_000_000 / size
            )
            with outside(rpc, hole=40_000_000, hole_after=site.enrolled_by, log_range=size) as proxy:
                site.run("statement", "machines", SITE, "--day", day, rpc=proxy.url)
            yield Figure("A statement of one day on that chain, calls", proxy.calls.total(), at_most=100)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report(figures(Path(scratch))))
