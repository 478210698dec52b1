"""The site as the chain last showed it. Intake goes on from this while no node answers."""

from math import inf

from sledger.chain.contracts import Contracts
from sledger.chain.registry import Site
from sledger.protocol.listings import Machine
from sledger.protocol.units import MINUTE

# The machines are read again this long after a change: once no reorg can move it, and before the first
# hour that it affects is closed.
_SECOND_LOOK = 30 * MINUTE


class Roster:
    def __init__(self, site: str) -> None:
        self.site = site
        self.machines: dict[str, Machine] | None = None
        self.next_hour = 0
        self._revision: int | None = None
        self._second_look_at = inf
        self._serving: dict[int, dict[str, str]] = {}

    def follow(self, contracts: Contracts, block_time: int) -> Site:
        # In this order: the post before `next_hour` was mined once that hour's machines were fixed.
        self.next_hour = contracts.ledger.next_hour(self.site)
        site = contracts.registry.site(self.site)
        # A reorg can move a change to another hour, and leave the revision as it was.
        if site.revision != self._revision or block_time >= self._second_look_at:
            revision, self.machines = contracts.registry.listing(self.site)
            self._second_look_at = inf if revision == self._revision else block_time + _SECOND_LOOK
            self._revision, self._serving = revision, {}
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
