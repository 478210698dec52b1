"""The market's clients. Money is in base units, and times are in seconds."""

from sledger.chain.contracts import Contracts
from sledger.chain.market import Policy
from sledger.chain.signers import open_keystore
from sledger.market.parties import Provider, Renter

__all__ = ["Contracts", "Policy", "Provider", "Renter", "open_keystore"]
