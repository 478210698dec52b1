"""What happens in `sledger demo --market`."""

from collections.abc import Generator, Iterator

from sledger.audit.site.auditor import Auditor
from sledger.bundles.sources import Folder
from sledger.demo.market_site import MarketSite, running
from sledger.demo.site import SITE, SimulatedSite
from sledger.demo.workload import MODEL, Workload, gpu_uuids, machine_id
from sledger.errors import SledgerError
from sledger.market import Policy, Provider, Renter
from sledger.market.challenger import Challenger
from sledger.market.keeper import Keeper
from sledger.market.steps import Step
from sledger.protocol.units import MINUTE, YEAR_10000, count, money

WORKLOAD = Workload(machines=2, hours=5)

_RATE = 799_200
_DEPOSIT = 300 * 10**6
# Barely more than the bookings need, so that one slash leaves too little.
_BOND = 242 * 10**6
_FIRST, _SECOND = machine_id(0), machine_id(1)


class MarketStory:
    def __init__(self, site: SimulatedSite, auditor: Auditor) -> None:
        self._site, self._auditor, self._contracts = site, auditor, site.contracts
        self._keys = {
            "renter": site.funded_key(),
            "provider": site.operator,
            "challenger": site.funded_key(),
            "treasury": site.governance,
        }
        self._renter, self._provider = (
            Renter(site.contracts, self._keys["renter"]),
            Provider(site.contracts, site.operator),
        )
        self._keeper = Keeper(site.contracts, site.funded_key(), SITE, Folder(site.bundles))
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
            self._contracts.node.send(mint(party.address, amount), self._site.governance)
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
        self._auditor.audit(0, YEAR_10000, lambda *_: None)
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
