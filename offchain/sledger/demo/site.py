"""A simulated site. Only its devices and its clock are made up: the rest is the services' own code."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sledger.billing.agreements import add_agreement
from sledger.billing.settlement import closing_actions, payment_actions
from sledger.chain.deployment import write_deployment
from sledger.chain.rpc import NodeError
from sledger.chain.settlement import Day, Terms
from sledger.chain.signers import LocalSigner
from sledger.custodian.archive import Archive
from sledger.custodian.config import Rules
from sledger.custodian.custodian import Custodian
from sledger.custodian.database import Database
from sledger.custodian.server import serving
from sledger.demo.chain import DevChain
from sledger.demo.workload import GPUS, MODEL, RATES, Workload, gpu_uuids, machine_id
from sledger.errors import SledgerError
from sledger.governance.machines import enrolment_actions
from sledger.governance.machines_file import Enrolment
from sledger.holders import holder_id
from sledger.meter.buffer import Buffer
from sledger.meter.courier import Courier
from sledger.meter.sampler import Sampler
from sledger.protocol.fields import pack_id
from sledger.protocol.records import tenant_ref
from sledger.protocol.signing import Key
from sledger.protocol.units import DAY, HOUR, MINUTE, SAMPLES_PER_HOUR, day_of, hour_of

SITE = "SIM-1"

_GRACE_SECONDS, _POSTING_SECONDS = 120, 60
_MINUTES_BETWEEN_DELIVERIES = 20


def rental_contract(account: str) -> bytes:
    return f"A simulated contract with {account}\n".encode()


def new_key() -> Key:
    return Key(secrets.token_bytes(32))


class SimulatedSite:
    """Deploys the contracts and enrols the site. `out` gets what is public, and `scratch` the rest."""

    def __init__(
        self,
        chain: DevChain,
        workload: Workload,
        out: Path,
        scratch: Path,
        *,
        settles: bool = False,
        market: bool = False,
        is_bare: bool = False,
    ) -> None:
        """If it `settles`, its last hour ends a day. It has terms and agreements, unless it `is_bare`."""
        self.chain, self.workload = chain, workload
        self.deployment, self.bundles, self._scratch = out / "deployment.json", out / "bundles", scratch
        self.contracts_file = scratch / "contracts.toml"
        self.governance, self.operator = self.funded_key(), self.funded_key()
        self.keys = [self.funded_key(), self.funded_key()]
        self.meter_keys = [new_key() for _ in range(workload.machines)]
        self.contracts = chain.deploy(self.governance, settles=settles, market=market)
        write_deployment(self.deployment, self.contracts.deployment)

        # From just after the top of an hour, so that the site and its machines start together.
        chain.advance_to(hour_of(chain.node.time()) + HOUR)
        length, tomorrow = workload.hours * HOUR, day_of(chain.node.time()) + DAY
        self.add_site(SITE, self.keys[0], tomorrow + -length % DAY if settles else 0)
        self._enrol()
        self.first_hour = self.now = self.contracts.registry.site(SITE).first_hour
        self.salts = {account: secrets.token_bytes(32) for account in RATES}
        self.holder_key = secrets.token_bytes(32)
        self.holder_ids = {account: holder_id(self.holder_key, account) for account in RATES}
        self.payees = {role: self.funded_key() for role in ("owner", "power", "fee") if settles}
        if not is_bare:
            self._sign_contracts()
        if settles and not is_bare:
            self._set_terms()

    def funded_key(self) -> Key:
        key = new_key()
        self.chain.fund(key.address)
        return key

    def add_site(self, site: str, key: Key, first_hour: int = 0) -> None:
        functions = self.contracts.registry.functions
        self.chain.send(
            functions.addSite(pack_id(site), first_hour, self.operator.address, key.address), self.governance
        )
        self.chain.send(functions.acceptKey(pack_id(site)), key)

    def hour_start(self, hour: int) -> int:
        return self.first_hour + hour * HOUR

    @contextmanager
    def custodian(self) -> Iterator[tuple[Custodian, str]]:
        """The running custodian, and the URL at which it takes samples."""
        with closing(Database.in_file(self._scratch / "custodian.db")) as database:
            database.prepare(self.contracts.domain, SITE)
            signers = {key.address: LocalSigner(key) for key in self.keys}
            archive, rules = Archive(self.bundles, self.contracts.domain), Rules(drain_seconds=0)
            custodian = Custodian(SITE, database, archive, signers.get, self.contracts_file, rules, self.now)
            custodian.look(self.contracts, self.now)
            with serving("127.0.0.1", 0, lambda uploads: custodian.intake.take(uploads, self.now)) as port:
                yield custodian, f"http://127.0.0.1:{port}"

    def run(self) -> Iterator[int]:
        """Yield each hour's start once it is posted."""
        with self.custodian() as (custodian, url):
            for hour in range(self.workload.hours):
                if hour == self.workload.rotation_hour:
                    name_key = self.contracts.registry.functions.nameKey(pack_id(SITE), self.keys[1].address)
                    self.chain.send(name_key, self.governance)
                self.run_hour(hour, custodian, url)
                yield self.hour_start(hour)

    def run_hour(self, hour: int, custodian: Custodian, url: str) -> None:
        self.meter_hour(hour, url)
        self.advance_to(self.hour_start(hour + 1) + _GRACE_SECONDS)
        self.post(custodian)
        if self.contracts.ledger.next_hour(SITE) != self.hour_start(hour + 1):
            raise SledgerError("The development chain's clock did not move forward. Try anvil.")

    def post(self, custodian: Custodian) -> None:
        """Lets the custodian work, as its service would, until all that it has sent is mined."""
        started, trouble = time.monotonic(), "The development chain does not mine. Let it mine automatically."
        while (waited := time.monotonic() - started) < _POSTING_SECONDS:
            try:
                custodian.catch_up(self.contracts, self.now)
                if not custodian.is_sending:
                    return
            except NodeError as error:
                trouble = str(error)
            time.sleep(waited / 4)
        raise SledgerError(trouble)

    def advance_to(self, now: int) -> None:
        self.chain.advance_to(now)
        self.now = now

    def meter_hour(self, hour: int, custodian_url: str) -> None:
        # One machine after another, so that a large site needs few open files.
        for number in range(self.workload.machines):
            if not self.workload.is_offline(number, hour):
                self._meter(number, hour, custodian_url)

    @contextmanager
    def meter(self, number: int, custodian_url: str) -> Iterator[tuple[Sampler, Courier]]:
        name, domain = machine_id(number), self.contracts.domain
        with closing(Buffer(self._scratch / f"{name}.db", domain, name)) as buffer:
            sampler = Sampler(buffer, domain, name, gpu_uuids(number), lambda _: self.meter_keys[number])
            yield sampler, Courier(buffer, custodian_url)

    def _meter(self, number: int, hour: int, custodian_url: str) -> None:
        with self.meter(number, custodian_url) as (sampler, courier):
            for minute in range(SAMPLES_PER_HOUR):
                self.now = self.hour_start(hour) + minute * MINUTE
                sampler.record(self.now, self.workload.observe(number, hour, minute, self.holder_ids))
                if (minute + 1) % _MINUTES_BETWEEN_DELIVERIES == 0:
                    courier.deliver(self.now)

    def _enrol(self) -> None:
        machines = [
            Enrolment(machine_id(number), GPUS, 0, key.address, MODEL, (f"SIMULATED-{number + 1}",))
            for number, key in enumerate(self.meter_keys)
        ]
        for action in enrolment_actions(self.contracts.registry, SITE, machines):
            self.chain.send(action.call, self.governance)

    def _set_terms(self) -> None:
        owner, power, fee = (key.address for key in self.payees.values())
        terms = Terms(
            owner,
            tariff=110_000,
            max_wh_per_machine_hour=4000,
            fee_bps=1500,
            power_payee=power,
            fee_payee=fee,
        )
        self.chain.send(
            self.contracts.settlement.functions.setTerms(pack_id(SITE), 0, terms), self.governance
        )

    def _sign_contracts(self) -> None:
        for account, rate in RATES.items():
            salt = self.salts[account]
            ref = tenant_ref(salt, rental_contract(account))
            add_agreement(
                self.contracts_file,
                account,
                [self.holder_ids[account]],
                ref,
                salt,
                rate,
                self.first_hour,
                None,
            )


_LAST_DAYS_PERCENT = 80


def settle(site: SimulatedSite) -> list[Day]:
    contracts, tenant, span = (
        site.contracts,
        site.funded_key(),
        (site.first_hour, site.hour_start(site.workload.hours)),
    )
    days = list(contracts.settlement.days(SITE, *span))
    payments = {day.start: day.gross for day in days}
    payments[days[-1].start] = days[-1].gross * _LAST_DAYS_PERCENT // 100
    site.chain.send(
        contracts.settlement.token().functions.mint(tenant.address, sum(payments.values())), tenant
    )
    for action in (
        *payment_actions(contracts, SITE, tenant.address, payments),
        *closing_actions(contracts, SITE, days),
    ):
        site.chain.send(action.call, tenant)
    return list(contracts.settlement.days(SITE, *span))
