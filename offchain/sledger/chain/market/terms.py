"""What is fixed when a market is deployed."""

from dataclasses import dataclass

from sledger.protocol.units import DAY, HOUR, MINUTE

# In the order of their deployment. The first three are given the address that the last will have.
PARTS = ("Leases", "Rentals", "Challenges", "Market")


@dataclass(frozen=True)
class MarketTerms:
    """Times are in seconds, and shares in hundredths of a percent."""

    treasury: str
    cool_down: int = 8 * DAY
    slash_bps: int = 1000
    reward_bps: int = 2000
    max_step_bps: int = 1250

    max_escrow: int = 50 * 10**6
    max_duration: int = 6 * HOUR
    quote_life: int = 5 * MINUTE
    ready_timeout: int = 10 * MINUTE
    fee_bps: int = 1000

    sla_minutes: int = 57
    max_misses: int = 3

    def constructors(self, addresses: dict[str, str]) -> dict[str, tuple[object, ...]]:
        """Each part's arguments, given the addresses of the Ledger, the Settlement and the parts."""
        wiring = addresses["Market"], addresses["Ledger"]
        leases = (self.max_escrow, self.max_duration, self.quote_life, self.ready_timeout, self.fee_bps)
        market = (self.treasury, self.cool_down, self.slash_bps, self.reward_bps, self.max_step_bps)
        return {
            "Leases": (*wiring, leases),
            "Rentals": (*wiring, (self.sla_minutes, self.max_misses)),
            "Challenges": wiring,
            "Market": (*(addresses[name] for name in ("Settlement", *PARTS[:3])), market),
        }
