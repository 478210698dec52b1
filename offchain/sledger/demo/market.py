"""What happens in `sledger demo --market`, on a site whose meters read their holders from the chain."""

from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from hexbytes import HexBytes

from sledger.audit.auditor import Auditor
from sledger.audit.reading import read_post
from sledger.bundles.layout import Hour, samples_file
from sledger.bundles.sources import Folder
from sledger.bundles.writing import Companions, write_bundle
from sledger.custodian.archive import load, read_signed
from sledger.custodian.custodian import Custodian
from sledger.demo.site import SITE, SimulatedSite
from sledger.demo.workload import GPUS, MODEL, Workload, gpu_readings, gpu_uuids, machine_id
from sledger.errors import RefusedError, SledgerError
from sledger.holders.market import held_in_minute, holders_call
from sledger.holders.simulated import simulated_watts
from sledger.market import Policy, Provider, Renter
from sledger.market.challenger import Challenger
from sledger.market.keeper import Keeper
from sledger.market.parties import Step
from sledger.meter.courier import Courier
from sledger.meter.sampler import Observation, Sampler
from sledger.protocol.billing import Evidence
from sledger.protocol.fields import to_hex
from sledger.protocol.records import LeaseLine, charge_down, sign_record
from sledger.protocol.tallies import Tally
from sledger.protocol.units import HOUR, MINUTE, SAMPLES_PER_HOUR, YEAR_10000, count, money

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

    def post_by_hand(self, forged: LeaseLine | None = None) -> None:
        """The next hour, with `forged` in place of the last machine's use. `post` fails after a forgery."""
        site, contracts, key = self._site, self._site.contracts, self._site.keys[0]
        hour = Hour(SITE, contracts.ledger.next_hour(SITE))
        self._deliver()
        # Its first step closes the hour and writes the bundle, and does not post it.
        self._custodian.post(self._custodian.look(contracts, site.now))
        folder = self._custodian.archive.folder(hour)
        records = read_signed(folder, hour, contracts.domain)
        companions = [
            Companions.of(load(Evidence, folder / samples_file(each.machine_id))) for each in records
        ]
        if forged:
            ref, seconds, rate = forged.tenant_ref, forged.gpu_seconds, forged.rate_usdc_per_gpu_hour
            record = replace(records[-1], tenant_ref=ref, gpu_seconds=seconds, rate_usdc_per_gpu_hour=rate)
            records[-1] = sign_record(
                replace(record, gross_usdc=charge_down(seconds, rate)), contracts.domain, key
            )
            companions[-1] = companions[-1]._replace(leases=(forged,))
        contracts.ledger.post_hour(
            *hour, write_bundle(folder, hour, contracts.domain, records, companions), site.chain.wallet(key)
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
        return Observation(holders, gpus, simulated_watts(gpus), on_market=True)


@contextmanager
def running(site: SimulatedSite) -> Iterator[MarketSite]:
    with ExitStack() as stack:
        custodian, url = stack.enter_context(site.custodian())
        meters = [stack.enter_context(site.meter(number, url)) for number in range(site.workload.machines)]
        yield MarketSite(site, custodian, meters)


WORKLOAD = Workload(machines=2, hours=6)

_RATE = 799_200
_DEPOSIT = 300 * 10**6
# Barely more than the bookings need, so that one slash leaves too little.
_BOND = 252 * 10**6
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
        self.invented: dict[str, int] = {}
        self.withdrawn: dict[str, int] = {}
        self._served = 0

    def play(self) -> Iterator[str]:
        """Yields each thing once it has happened."""
        with running(self._site) as site:
            yield from self._set_up()
            site.run_until(0, 2)
            self._served = yield from self._book(_SECOND, 4, 2)
            yield from self._book(_FIRST, 4, 72)
            yield from self._lease(site)
            yield from self._rent(site)
            yield from self._break_a_rule(site)
            yield from self._invent(site)
        yield from self._withdraw()

    def _set_up(self) -> Iterator[str]:
        mint = self._contracts.settlement.token().functions.mint
        for party, amount in ((self._provider, _BOND), (self._renter, _DEPOSIT)):
            self._site.chain.send(mint(party.address, amount), self._site.governance)
            party.deposit(amount, permit=party is self._renter)
        self._provider.add_bond(SITE, _BOND)
        self._provider.set_offer(SITE, MODEL, Policy(16, _RATE, _RATE), notice_hours=1)
        yield f"The provider bonds {money(_BOND)}, and offers 16 GPUs at {money(_RATE)} an hour"
        yield "Its offer lets a renter cancel with one hour of notice"
        yield f"The renter deposits {money(_DEPOSIT)}"

    def _book(self, machine: str, gpus: int, hours: int) -> Generator[str, None, int]:
        total = self._contracts.market.quote_rental(machine, gpus, hours).total
        number = self._renter.book(machine, gpus, hours, total)
        what = f"{count(gpus, 'GPU')} of {machine} and {count(hours, 'hour')}"
        yield f"Rental {number} locks {money(total)} for {what}"
        return number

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
        market = self._contracts.market
        self._renter.extend_rental(self._served, 1, _DEPOSIT)
        total = market.rental(self._served).total
        yield f"The renter extends rental {self._served} by an hour, which brings it to {money(total)}"
        unwanted = yield from self._book(_FIRST, 1, 12)
        yield from self._post(site, 1)
        site.run_until(2, 19)
        site.run_until(2, 39, faulty=gpu_uuids(1)[:1])
        yield f"A GPU of {_SECOND} was faulty for 20 minutes, so its meter did not count it"
        before = market.balance(self._renter.address).free
        self._renter.cancel_rental(unwanted)
        returned = market.balance(self._renter.address).free - before
        yield f"The renter cancels rental {unwanted}, and gets {money(returned)} back. The notice runs on"
        yield from self._post(site, 2)

    def _break_a_rule(self, site: MarketSite) -> Iterator[str]:
        market, challenger = self._contracts.market, self._keys["challenger"]
        site.run_until(4, 2)
        ref = market.ref(market.rental(self._served).booking)
        site.post_by_hand(LeaseLine(ref, (GPUS + 1) * HOUR, _RATE))
        yield f"The custodian posts a record of 9 GPU-hours on the 8 GPUs of {_SECOND}"
        yield from self._keep()
        yield from self._outcome(self._served)
        self._auditor.audit(0, YEAR_10000)
        before = market.bond(SITE).amount
        steps = Challenger(self._contracts, challenger, SITE, self._auditor.source).round(
            self._auditor.index, 0, YEAR_10000
        )
        yield from _told("audit", steps)
        if slashed := before - market.bond(SITE).amount:
            self.slashes.append({"amount": slashed, "reward": market.balance(challenger.address).free})
            yield f"The bond loses {money(slashed)}, and no longer covers the last open booking"

    def _invent(self, site: MarketSite) -> Iterator[str]:
        """Nothing else is booked in that hour, so all that the Ledger holds for it is invented."""
        market = self._contracts.market
        number = yield from self._book(_SECOND, GPUS, 1)
        booking = market.rental(number).booking
        site.run_until(4, 59)
        site.run_until(5, 2, faulty=gpu_uuids(1))
        site.post_by_hand()
        yield from self._keep()
        site.run_until(6, 2, faulty=gpu_uuids(1))
        site.post_by_hand(LeaseLine(ref := market.ref(booking), GPUS * HOUR, _RATE))
        recorded = read_post(self._contracts, Hour(SITE, booking.start)).summary.gross_usdc
        yield f"No GPU of {_SECOND} worked. The custodian invents every minute, and bills {money(recorded)}"

        tally, key = Tally(_SECOND, ref, booking.start, (GPUS * SAMPLES_PER_HOUR,), b""), self._site.keys[0]
        claim = (
            number,
            tally.first_hour,
            list(tally.gpu_minutes),
            key.sign(tally.digest(self._contracts.domain)),
        )
        try:
            self._site.chain.send(market.rentals.functions.claim([claim]), key)
        except RefusedError as error:
            yield f"It claims them with a tally that it signed itself, and is refused: {error.reason}"
        yield from self._keep()
        yield from self._outcome(number)
        self.invented = {"recorded": recorded, "paid": market.rental(number).paid}
        self._auditor.audit(0, YEAR_10000)

    def _outcome(self, number: int) -> Iterator[str]:
        rental = self._contracts.market.rental(number)
        missed = count(rental.judged - rental.settled, "missed hour")
        yield (
            f"Rental {number} pays the provider {money(rental.paid)}. For {missed}, "
            f"the bond pays the renter {money(rental.penalty)}"
        )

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
