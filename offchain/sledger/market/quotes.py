"""A lease's quote in the hands of a renter: its file, and whether it is genuine and still good."""

from pathlib import Path

from sledger.chain.contracts import Contracts
from sledger.errors import InputError
from sledger.protocol.codec import encode
from sledger.protocol.quotes import Quote
from sledger.protocol.signing import recover
from sledger.system.files import read_json, write_atomically


def read_quote(contracts: Contracts, path: Path) -> Quote:
    quote = read_json(Quote, path)
    try:
        require_genuine(contracts, quote)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return quote


def write_quote(path: Path, quote: Quote) -> None:
    """It replaces an earlier quote, and no other file."""
    try:
        holds_a_quote = bool(read_json(Quote, path))
    except InputError:
        holds_a_quote = False
    write_atomically(path, encode(quote, indent=2), replace=holds_a_quote)


def expiry(contracts: Contracts, quote: Quote) -> int:
    return quote.issued_at + contracts.market.terms.quote_life


def quote_state(contracts: Contracts, quote: Quote) -> str:
    if contracts.node.call(contracts.market.leases.functions.leaseOf(quote.digest())):
        return "used"
    return "expired" if contracts.node.time() >= expiry(contracts, quote) else "current"


def require_genuine(contracts: Contracts, quote: Quote) -> None:
    market = contracts.market
    if len(set(quote.gpus)) < len(quote.gpus):
        raise InputError("gpus: it names a GPU twice, so the quote was changed. Get a new one.")
    if (quote.chain_id, quote.leases) != (contracts.deployment.chain_id, market.leases.address):
        raise InputError(
            "The quote is for another deployment. Check the deployment file, or get a new quote."
        )
    offer, *_ = market.availability(quote.machine_id, 0)
    signer = recover(quote.digest(), quote.signature)
    if not (signer and contracts.node.call(market.functions.speaksFor(offer.id, signer))):
        raise InputError("The quote was changed, or not signed by the provider or its agent. Get a new one.")
