"""A custodian and its meters in this process, on a real chain, moved along by hand."""

import json
from contextlib import ExitStack, closing

from sqlalchemy import func, select

from sledger.audit import Verifier
from sledger.bundles.layout import Batch, Hour, bundle_folder, samples_file
from sledger.chain.signers import LocalSigner
from sledger.custodian import frozen
from sledger.custodian.archive import Archive, load
from sledger.custodian.config import Rules
from sledger.custodian.custodian import Custodian
from sledger.custodian.database import Database
from sledger.custodian.server import serving
from sledger.demo.site import SITE
from sledger.demo.workload import gpu_uuids, machine_id
from sledger.meter.buffer import Buffer
from sledger.meter.courier import Courier
from sledger.meter.sampler import Sampler
from sledger.protocol.billing import Evidence
from sledger.protocol.fields import pack_id

BOTH = (0, 1)


class Rig:
    """Hours and machines count from zero."""

    def __init__(self, site, folder, database_url):
        self.site, self.folder, self.ledger = site, folder, site.contracts.ledger
        self.signers = {key.address: LocalSigner(key) for key in site.keys}
        # Whether the meters take their holders for bookings, and sign tallies.
        self.on_market = False
        self._database_url, self._stack = database_url, ExitStack()
        self._buffers = [
            self._stack.enter_context(
                closing(Buffer(folder / f"meter{number}.db", site.contracts.domain, machine_id(number)))
            )
            for number in BOTH
        ]
        self.restart()
        port = self._stack.enter_context(
            serving("127.0.0.1", 0, lambda uploads: self.custodian.intake.take(uploads, site.now))
        )
        self._url = f"http://127.0.0.1:{port}"

    def close(self):
        self._stack.close()

    def restart(self, nodes=(), vouched_before=0, **rules):
        """A new run, which remembers nothing but what is on disk."""
        site = self.site
        self.database = self._stack.enter_context(closing(Database(self._database_url)))
        self.database.prepare(site.contracts.domain, SITE)
        self.custodian = Custodian(
            SITE,
            self.database,
            Archive(site.bundles, site.contracts.domain, nodes, vouched_before),
            self.signers.get,
            site.contracts_file,
            Rules(**{"drain_seconds": 0, "supplement_seconds": 0} | rules),
            site.now,
        )
        self.custodian.look(site.contracts, site.now)

    def rival(self):
        """Another custodian with the same keys, and a database and a folder of its own."""
        site, database = (
            self.site,
            self._stack.enter_context(closing(Database.in_file(self.folder / "rival.db"))),
        )
        database.prepare(site.contracts.domain, SITE)
        archive, rules = Archive(self.folder / "rival", site.contracts.domain), Rules(drain_seconds=0)
        return Custodian(
            SITE, database, archive, self.signers.get, site.contracts_file, rules, site.first_hour
        )

    def lose_database(self):
        self.database.close()
        for path in self.folder.glob("custodian.db*"):
            path.unlink()

    def sample(self, hour, machines=BOTH, minutes=range(60)):
        site = self.site
        for number in machines:
            sampler = Sampler(
                self._buffers[number],
                site.contracts.domain,
                machine_id(number),
                gpu_uuids(number),
                lambda _, number=number: site.meter_keys[number],
            )
            for minute in minutes:
                now = site.hour_start(hour) + 60 * minute
                seen = site.workload.observe(number, hour, minute, site.holder_ids)
                sampler.record(now, seen._replace(on_market=self.on_market))
                site.now = max(site.now, now)

    def upload(self, hour, machine):
        return self._buffers[machine].undelivered(self.site.hour_start(hour))

    def deliver(self, machines=BOTH):
        for number in machines:
            Courier(self._buffers[number], self._url).deliver(self.site.now)

    def meter(self, hour, machines=BOTH, minutes=range(60)):
        self.sample(hour, machines, minutes)
        self.deliver(machines)

    def cut_off(self, hour=0, at=20):
        """The second machine's link fails at that minute, and the hour is posted without the rest."""
        self.meter(hour, [0])
        self.meter(hour, [1], range(at))
        self.sample(hour, [1], range(at, 60))
        self.work(hour + 1)

    def work(self, hours, seconds=0):
        """Let the custodian do all it can at that time, and return how many hours are then posted."""
        self.site.advance_to(self.site.hour_start(hours) + seconds)
        self.custodian.catch_up(self.site.contracts, self.site.now)
        return self.hours_posted

    @property
    def hours_posted(self):
        return (self.ledger.next_hour(SITE) - self.site.first_hour) // 3600

    @property
    def batches_posted(self):
        return self.ledger.next_batch(SITE) - 1

    def summary(self, hour):
        return self.ledger.hour(*self.hour(hour)).summary

    def govern(self, name, *arguments):
        self.site.chain.send(self.site.contracts.registry.functions[name](*arguments), self.site.governance)

    def name_next_key(self):
        self.govern("nameKey", pack_id(SITE), self.site.keys[1].address)

    def anvil(self, method, *params):
        return self.site.chain.node.web3.manager.request_blocking(method, list(params))

    def hour(self, hour):
        return Hour(SITE, self.site.hour_start(hour))

    def path(self, bundle):
        return bundle_folder(self.site.bundles, bundle)

    def record(self, hour, machine="SIM-0001"):
        return json.loads((self.path(self.hour(hour)) / f"{machine}.json").read_text())

    def tallies(self, hour, machine="SIM-0001"):
        return load(Evidence, self.path(self.hour(hour)) / samples_file(machine)).tallies

    def supplements(self, batch):
        files = sorted(self.path(Batch(SITE, batch)).glob("*@*.json"))
        return [json.loads(file.read_text()) for file in files]

    def is_frozen(self, hour):
        with self.database.reading() as db:
            return frozen.is_frozen(db, self.hour(hour))

    def rows(self, table):
        with self.database.reading() as db:
            return db.scalar(select(func.count()).select_from(table))

    @property
    def verifier(self):
        return Verifier(self.site.deployment, self.site.rpc, bundles=self.site.bundles)

    def verify(self, hour):
        return self.verifier.site_hour(*self.hour(hour))

    def verify_batch(self, number):
        return self.verifier.site_batch(SITE, number)
