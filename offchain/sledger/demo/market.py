"""What happens in `sledger demo --market`, on a site whose meters read their holders from the chain."""

from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from hexbytes import HexBytes

from sledger.audit.auditor import Auditor
from sledger.bundles.layout import Hour, samples_file
from sledger.bundles.sources import Folder
from sledger.bundles.writing import Companions, write_bundle
from sledger.custodian.archive import load, read_signed
from sledger.custodian.custodian import Custodian
from sledger.demo.site import SITE, SimulatedSite
from sledger.demo.workload import GPUS, MODEL, Workload, gpu_readings, gpu_uuids, machine_id, sled_watts
from sledger.errors import SledgerError
from sledger.holders.market import held_in_minute, holders_call
from sledger.market import Policy, Provider, Renter
from sledger.market.challenger import Challenger
from sledger.market.keeper import Keeper
from sledger.market.parties import Step
from sledger.meter.courier import Courier
from sledger.meter.sampler import Observation, Sampler
from sledger.protocol.billing import Evidence
from sledger.protocol.fields import to_hex
from sledger.protocol.records import charge_down, sign_record
from sledger.protocol.units import HOUR, MINUTE, YEAR_10000, count, money

# Within a minute, the meters sample at its top, and people act later.
_ACTING_SECOND = 20
_BELIEVED_SECONDS = 180


class MarketSite:
    def __init__(
        self, site: SimulatedSite, custodian: Custodian, meters: list[tuple[Sampler, Courier]]
    ) -> None:
        self._site, self._custodian, self.meters = site, custodian, meters
        self._next_minute = site.first_hour
        site.advance_to(site.first_hour)

    def run_until(self, hour: int, minute: int, faulty: Collection[str] = ()) -> None:
        """Meter up to and including that minute. `faulty` has the UUIDs of GPUs that fail meanwhile."""
        while self._next_minute <= self._site.hour_start(hour) + minute * MINUTE:
            self._site.advance_to(self._next_minute)
            for number, (sampler, _) in enumerate(self.meters):
                sampler.record(self._next_minute, self._observe(number, faulty))
            self._next_minute += MINUTE
        self._site.advance_to(self._next_minute - MINUTE + _ACTING_SECOND)

    def post(self) -> None:
        self._deliver()
        self._site.post(self._custodian)

    def post_a_cheat(self) -> None:
        """In the next hour to be posted, the site's own key bills one GPU more than the last machine has."""
        site, contracts, key = self._site, self._site.contracts, self._site.keys[0]
        hour = Hour(SITE, contracts.ledger.next_hour(SITE))
        self._deliver()
        # Its first step closes the hour and writes the bundle, and does not post it.
        self._custodian.post(self._custodian.look(contracts, site.now))
        folder = self._custodian.archive.folder(hour)
        *others, last = records = read_signed(folder, hour, contracts.domain)
        companions = [
            Companions.of(load(Evidence, folder / samples_file(each.machine_id))) for each in records
        ]
        seconds, rate = (GPUS + 1) * HOUR, next(contracts.market.offers()).rate
        inflated = replace(
            last, gpu_seconds=seconds, rate_usdc_per_gpu_hour=rate, gross_usdc=charge_down(seconds, rate)
        )
        forged = [*others, sign_record(inflated, contracts.domain, key)]
        contracts.ledger.post_hour(
            *hour, write_bundle(folder, hour, contracts.domain, forged, companions), site.chain.wallet(key)
        )

    def _deliver(self) -> None:
        for _, courier in self.meters:
            courier.deliver(self._site.now)

    def _observe(self, number: int, faulty: Collection[str]) -> Observation:
        contracts, uuids = self._site.contracts, gpu_uuids(number)
        call = {"to": contracts.market.contract.address, "data": to_hex(holders_call(machine_id(number)))}
        holders = held_in_minute(
            bytes(HexBytes(contracts.node.read("eth_call", call))),
            uuids,
            self._next_minute,
            _BELIEVED_SECONDS,
        )
        working = [uuid in holders and uuid not in faulty for uuid in uuids]
        gpus = [
            replace(gpu, health="fault") if gpu.uuid in faulty else gpu
            for gpu in gpu_readings(number, self._next_minute // MINUTE, working)
        ]
        return Observation(holders, gpus, sled_watts(gpus), on_market=True)


@contextmanager
def running(site: SimulatedSite) -> Iterator[MarketSite]:
    with ExitStack() as stack:
        custodian, url = stack.enter_context(site.custodian())
        meters = [stack.enter_context(site.meter(number, url)) for number in range(site.workload.machines)]
        yield MarketSite(site, custodian, meters)


WORKLOAD = Workload(machines=2, hours=5)

_RATE = 799_200
_DEPOSIT = 300 * 10**6
# Barely more than the bookings need, so that one slash leaves too little.
_BOND = 242 * 10**6
_FIRST, _SECOND = machine_id(0), machine_id(1)


class MarketStory:
    def __init__(self, site: SimulatedSite, auditor: Auditor) -> None:
        self._site, self._auditor, self._contracts = site, auditor, site.contracts
        keys = site.funded_key(), site.operator, site.funded_key(), site.governance
        self._keys = dict(
            zip(("renter", "provider", "challenger", "treasury"), map(site.chain.wallet, keys), strict=True)
        )
        self._renter, self._provider = (
            Renter(site.contracts, self._keys["renter"]),
            Provider(site.contracts, self._keys["provider"]),
        )
        self._keeper = Keeper(
            site.contracts, site.chain.wallet(site.funded_key()), SITE, Folder(site.bundles)
        )
        self.slashes: list[dict[str, int]] = []
        self.withdrawn: dict[str, int] = {}

    def play(self) -> Iterator[str]:
        """Yields each thing once it has happened."""
        with running(self._site) as site:
            yield from self._set_up()
            yield from self._book(site)
            yield from self._lease(site)
            yield from self._rent(site)
            yield from self._cheat(site)
        yield from self._withdraw()

    def _set_up(self) -> Iterator[str]:
        mint = self._contracts.settlement.token().functions.mint
        for party, amount in ((self._provider, _BOND), (self._renter, _DEPOSIT)):
            self._site.chain.send(mint(party.address, amount), self._site.governance)
            party.deposit(amount, permit=party is self._renter)
        self._provider.add_bond(SITE, _BOND)
        self._provider.set_offer(SITE, MODEL, Policy(16, _RATE, _RATE))
        yield f"The provider bonds {money(_BOND)}, and offers 16 GPUs at {money(_RATE)} an hour"
        yield f"The renter deposits {money(_DEPOSIT)}"

    def _book(self, site: MarketSite) -> Iterator[str]:
        site.run_until(0, 2)
        for machine, hours in ((_SECOND, 3), (_FIRST, 72)):
            total = self._contracts.market.quote_rental(machine, 4, hours).total
            number = self._renter.book(machine, 4, hours, total)
            yield f"Rental {number} locks {money(total)} for 4 GPUs of {machine} and {hours} hours"

    def _lease(self, site: MarketSite) -> Iterator[str]:
        site.run_until(0, 9)
        whole = yield from self._open(_FIRST, 1, 20)
        self._provider.report_ready(whole)
        yield f"Lease {whole} is ready, and runs its whole time"
        site.run_until(0, 30)
        stalled = yield from self._open(_SECOND, 1, 30)
        site.run_until(0, 41)
        yield f"Lease {stalled} was never reported ready"
        yield from self._keep()

        site.run_until(0, 49)
        early = yield from self._open(_FIRST, 2, 60)
        self._provider.report_ready(early)
        yield from self._post(site, 0)
        site.run_until(1, 14)
        self._renter.end_lease(early)
        yield f"The renter ends lease {early} early, in its second hour"

    def _rent(self, site: MarketSite) -> Iterator[str]:
        yield from self._post(site, 1)
        site.run_until(2, 19)
        site.run_until(2, 39, faulty=gpu_uuids(1)[:1])
        yield f"A GPU of {_SECOND} was faulty for 20 minutes, so its meter did not count it"
        yield from self._post(site, 2)
        yield from self._post(site, 3)

    def _cheat(self, site: MarketSite) -> Iterator[str]:
        market, challenger = self._contracts.market, self._keys["challenger"]
        site.run_until(5, 2)
        site.post_a_cheat()
        yield f"The provider posts a record of 9 GPU-hours on the 8 GPUs of {_SECOND}"
        self._auditor.audit(0, YEAR_10000)
        before = market.bond(SITE).amount
        steps = Challenger(self._contracts, challenger, SITE, self._auditor.source).round(
            self._auditor.index, 0, YEAR_10000
        )
        yield from _told("audit", steps)
        if slashed := before - market.bond(SITE).amount:
            self.slashes.append({"amount": slashed, "reward": market.balance(challenger.address).free})
            yield f"The bond loses {money(slashed)}, and no longer covers the newest booking"
        yield from self._keep()

    def _withdraw(self) -> Iterator[str]:
        token, node = self._contracts.settlement.token(), self._contracts.node
        for role, key in self._keys.items():
            Renter(self._contracts, key).withdraw()
            self.withdrawn[role] = node.call(token.functions.balanceOf(key.address))
            yield f"The {role} withdraws {money(self.withdrawn[role])}"

    def _open(self, machine: str, gpus: int, minutes: int) -> Generator[str, None, int]:
        quote = self._provider.quote_lease(
            self._renter.address, machine, gpus, "simulated:1", minutes * MINUTE
        )
        number = self._renter.open_lease(quote)
        what = f"{count(gpus, 'GPU')} of {machine} and {minutes} minutes"
        yield f"Lease {number} escrows {money(quote.escrow)} for {what}"
        return number

    def _post(self, site: MarketSite, hour: int) -> Iterator[str]:
        site.run_until(hour + 1, 2)
        site.post()
        yield from self._keep()

    def _keep(self) -> Iterator[str]:
        return _told("keeper", self._keeper.round())


def _told(who: str, steps: Iterator[Step]) -> Iterator[str]:
    for step in steps:
        if step.error:
            raise SledgerError(f"{step.description}: {step.error}")
        yield f"  {who}: {step.description}"
