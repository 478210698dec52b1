"""The site as the chain last showed it. Intake goes on from this while no node answers."""

from sledger.chain.contracts import Contracts
from sledger.chain.registry import Site
from sledger.protocol.listings import Machine


class Roster:
    def __init__(self, site: str) -> None:
        self.site = site
        self.machines: dict[str, Machine] | None = None
        self.next_hour = 0
        self._revision: int | None = None
        self._serving: dict[int, dict[str, str]] = {}

    def follow(self, contracts: Contracts) -> Site:
        # In this order: the post before `next_hour` was mined once that hour's machines were fixed.
        self.next_hour = contracts.ledger.next_hour(self.site)
        site = contracts.registry.site(self.site)
        if site.revision != self._revision:
            (self._revision, self.machines), self._serving = contracts.registry.listing(self.site), {}
        return site

    def meters_in(self, hour_start: int) -> dict[str, str]:
        """The meter key of each machine that serves in the hour, in the order of the tree."""
        if hour_start not in self._serving:
            listed = sorted((self.machines or {}).items())
            meters = {
                name: machine.meter_key_at(hour_start)
                for name, machine in listed
                if machine.serves(self.site, hour_start)
            }
            self._serving = {hour_start: meters}
        return self._serving[hour_start]
