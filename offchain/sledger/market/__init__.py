"""The market's clients. Money is in base units, and times are in seconds."""

from sledger.chain.contracts import Contracts
from sledger.chain.keystore import open_keystore
from sledger.chain.market.values import Policy
from sledger.market.provider import Provider
from sledger.market.renter import Renter

__all__ = ["Contracts", "Policy", "Provider", "Renter", "open_keystore"]
