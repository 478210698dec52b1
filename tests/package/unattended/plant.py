"""A simulated site's real processes, kept running as systemd would, on a clock that the test moves."""

import json
import os
import re
import signal
import sqlite3
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from pathlib import Path
from threading import Thread

import tomlkit

from sledger.audit import Verifier
from sledger.audit.reading import read_post
from sledger.billing.agreements import add_agreement
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import Batch, Hour
from sledger.bundles.sources import Folder, Location, bundle_limits
from sledger.demo.site import SITE
from sledger.demo.workload import RATES, gpu_uuids, machine_id
from sledger.holders import holder_id
from sledger.protocol.fields import keccak
from sledger.system.files import write_atomically
from tests.package.unattended.launcher import limit_files
from tests.support.forks import Fork
from tests.support.link import link
from tests.support.programs import wait_for
from tests.support.sites import write_keystore

HOLDER_KEY = keccak(b"holder key")


class Service:
    def __init__(self, role, folder, settings):
        self.role, self.folder, self.config = role, folder, folder / f"{role}.toml"
        self.options = ["--config", self.config, "--clock-file", folder.parent / "clock"]
        self.log, self.kills, self.link = [], 0, None
        self._process, self._disk_full, self._wanted = None, False, False
        folder.mkdir()
        self.config.write_text(tomlkit.dumps({"version": 1} | settings))

    def configure(self, **settings):
        changed = tomlkit.parse(self.config.read_text()).unwrap() | settings
        write_atomically(self.config, tomlkit.dumps(changed).encode())

    def start(self):
        self._wanted = True
        self._launch()
        self._supervisor = Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    def stop(self, number=signal.SIGTERM):
        """Returns the exit status."""
        self._wanted = False
        wait_for(
            lambda: self.signal(number) or self._supervisor.join(5) or not self._supervisor.is_alive(),
            "it to stop",
        )
        return self._process.returncode

    def close(self):
        if self._wanted:
            self.stop(signal.SIGKILL)

    def signal(self, number):
        with suppress(ProcessLookupError):
            if self._running:
                os.kill(self._process.pid, number)

    @property
    def is_frozen(self):
        with suppress(OSError):
            return Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(") ")[2].startswith("T")

    def fill_disk(self, full):
        self._disk_full = full
        with suppress(ProcessLookupError):
            limit_files(self._process.pid, full=full)

    def events(self, name):
        return [line for line in self.log if line.get("event") == name]

    def wait_for(self, event, count=1):
        try:
            return wait_for(lambda: self.events(event)[count - 1 :], f"the event {event}")[0]
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.last_messages()}") from None

    def last_messages(self):
        return "\n".join([line["message"] for line in self.log if "message" in line][-15:])

    def port(self, event):
        return re.search(r":(\d+)\.$", self.events(event)[-1]["message"])[1]

    def _launch(self):
        command = ["sledger", self.role, "run", *self.options, "--log-format", "json"]
        (self._output, log), full = os.pipe(), self._disk_full
        settings = {"TRAPS": str(self.folder.parent / "traps"), "DISK": "full" if full else "free"}
        entry = "tests.package.unattended.launcher:launch"
        process = Fork(command, stderr=log, env=os.environ | settings, entry=entry)
        os.close(log)
        self._process, self._running = process, True
        if full != self._disk_full:
            self.fill_disk(self._disk_full)

    def _supervise(self):
        while True:
            with self._process, os.fdopen(self._output) as lines:
                for line in lines:
                    self.log.append(json.loads(line) if line.startswith("{") else {"message": line})
                    if self.link and self.log[-1].get("event") == "started":
                        self.link.to = f"http://127.0.0.1:{self.port('started')}"
                self._running = False
                if self.link:
                    self.link.to = None
            killed = self._process.returncode == -signal.SIGKILL
            # Like systemd, it pauses before it restarts a service that failed.
            time.sleep(0 if killed or not self._wanted else 0.2)
            if not self._wanted:
                return
            self.kills += killed
            self._launch()


class Plant(ExitStack):
    """Each custodian is behind a link, and reaches the chain by another."""

    def __init__(self, site, folder, custodians=1, **settings):
        super().__init__()
        self.site, self.folder, self.ledger = site, folder, site.contracts.ledger
        self.traps, self.rpc = folder / "traps", self.enter_context(link(site.rpc))
        self.traps.mkdir()
        (folder / "holders.key").write_text(HOLDER_KEY.hex())
        self.holder_ids = {account: holder_id(HOLDER_KEY, account) for account in RATES}
        for account, rate in RATES.items():
            holder = self.holder_ids[account]
            add_agreement(
                folder / "contracts.toml",
                account,
                [holder],
                keccak(holder),
                holder,
                rate,
                site.first_hour,
                None,
            )
        self.custodians = [self._custodian(number, settings) for number in range(custodians)]
        self.custodian, self._keys = self.custodians[0], []
        self.add_key(site.keys[0])
        self.meters = [self._meter(number) for number in range(site.workload.machines)]
        self.services = self.custodians + self.meters
        for service in self.services:
            self.callback(service.close)
        self.set_time(site.first_hour - 30)

    def add_key(self, key):
        keystore = write_keystore(self.folder / f"{key.address}.json", key)
        self._keys.append({"keystore": str(keystore), "password_file": "../password.txt"})
        for custodian in self.custodians:
            custodian.configure(key=self._keys)

    def start(self):
        for service in self.services:
            starts = len(service.events("started"))
            service.start()
            service.wait_for("started", starts + 1)

    def set_time(self, now, holders=None):
        """`holders` gives the account on each GPU of every machine."""
        for number, meter in enumerate(self.meters):
            held = dict(zip(gpu_uuids(number), holders or ["tenant-a"] * 8, strict=True))
            write_atomically(meter.folder / "draft", json.dumps({"version": 1, "holders": held}).encode())
            os.utime(meter.folder / "draft", (now, now))
            (meter.folder / "draft").replace(meter.folder / "holders.json")
        self.site.advance_to(now)
        write_atomically(self.folder / "clock", str(now).encode())

    def meter_minutes(self, hour, minutes):
        for minute in minutes:
            self.set_time(self.site.hour_start(hour) + 60 * minute)
            wait_for(self.all_sampled, f"the samples of minute {minute}")

    def all_sampled(self):
        return all(
            self.site.now in [line["time"] for line in meter.events("sampled")[-1:]] for meter in self.meters
        )

    @property
    def hours_posted(self):
        return (self.ledger.next_hour(SITE) - self.site.first_hour) // 3600

    def wait_for_hours(self, count):
        """For as long as it takes, provided that hours keep coming."""
        try:
            while (posted := self.hours_posted) < count:
                wait_for(lambda: self.hours_posted > posted, f"{count} posted hours")
        except TimeoutError as error:
            raise TimeoutError(
                "\n".join([str(error), *(each.last_messages() for each in self.services)])
            ) from None

    def buffered(self, meter):
        with closing(sqlite3.connect(meter.folder / "data" / "meter.db", timeout=30)) as db:
            return db.execute("SELECT count(*) FROM samples").fetchone()[0]

    def seen(self):
        """By machine and hour, the samples of posted hours in the meters' own buffers."""
        seen, query = {}, "SELECT hour_start, sample FROM samples WHERE hour_start < ? ORDER BY 1, position"
        for number, meter in enumerate(self.meters):
            with closing(sqlite3.connect(meter.folder / "data" / "meter.db", timeout=30)) as db:
                for hour, sample in db.execute(query, [self.ledger.next_hour(SITE)]):
                    seen.setdefault((machine_id(number), hour), []).append(json.loads(sample))
        return seen

    def verified(self, **source):
        """Verify all that is posted, and return the reports of the hours and of the batches."""
        verifier = Verifier(self.site.deployment, self.site.rpc, **source or {"bundles": self.site.bundles})
        hours = [verifier.site_hour(SITE, self.site.hour_start(hour)) for hour in range(self.hours_posted)]
        batches = [verifier.site_batch(SITE, number) for number in range(1, self.ledger.next_batch(SITE))]
        assert [report for report in hours + batches if not report.valid] == []
        return hours, batches

    def billed(self, kubo=None):
        """By machine and hour, the samples in the posted bundles, with any repeats."""
        source, billed = Kubo(kubo) if kubo else Folder(self.site.bundles), {}
        hours = [Hour(SITE, self.site.hour_start(hour)) for hour in range(self.hours_posted)]
        for bundle in hours + [Batch(SITE, number) for number in range(1, self.ledger.next_batch(SITE))]:
            location = Location(bundle, read_post(self.site.contracts, bundle).summary.cid)
            with tempfile.TemporaryDirectory() as copy:
                source.download(location, Path(copy), bundle_limits(2000))
                files = [json.loads(path.read_text()) for path in Path(copy, "samples").iterdir()]
            for file in (file for file in files if file["samples"]):
                hour = int(datetime.fromisoformat(file["hourStart"]).timestamp())
                billed.setdefault((file["machineId"], hour), []).extend(file["samples"])
        return billed

    def _custodian(self, number, settings):
        service = Service(
            "custodian",
            self.folder / f"custodian{number}",
            {
                "site": SITE,
                "deployment": str(self.site.deployment),
                "rpc": self.rpc.url,
                "listen": "127.0.0.1:0",
                "monitor": "127.0.0.1:0",
                "data": "data",
                "bundles": "bundles" if number else str(self.site.bundles),
                "contracts": "../contracts.toml",
                "holder_key_file": "../holders.key",
                **settings,
            },
        )
        service.link = self.enter_context(link())
        return service

    def _meter(self, number):
        service = Service(
            "meter",
            self.folder / f"meter{number}",
            {
                "machine": machine_id(number),
                "deployment": str(self.site.deployment),
                "custodian": [custodian.link.url for custodian in self.custodians],
                "key_file": "meter.key",
                "data": "data",
                "gpus": {"source": "none", "uuids": gpu_uuids(number)},
                "holders": {"file": "holders.json", "key_file": "../holders.key"},
            },
        )
        (service.folder / "meter.key").write_text(self.site.meter_keys[number].secret.hex())
        return service
