"""A renter's steps."""

from collections.abc import Sequence

from web3.types import TxReceipt

from sledger.chain.contracts import Contracts
from sledger.errors import InputError
from sledger.market.party import Party, choose_gpus
from sledger.protocol.fields import pack_id
from sledger.protocol.quotes import Quote, mask_of
from sledger.protocol.signing import recover
from sledger.protocol.units import count, format_time, money


class Renter(Party):
    def open_lease(self, quote: Quote) -> int:
        """Escrows the quote's greatest cost, and gives the lease's id."""
        require_genuine(self.contracts, quote)
        call = self.market.leases.functions.open((quote.renter, *quote.signed_values()), quote.signature)
        return self._booked(self._do(f"Lease {quote.machine_id}, with {money(quote.escrow)} in escrow", call))

    def book(self, machine_id: str, gpus: int | Sequence[int], hours: int, max_total: int) -> int:
        """Locks the price of a term from the next whole hour, and gives the rental's id."""
        quote = self.market.quote_rental(machine_id, 1, hours)
        chosen = choose_gpus(machine_id, gpus, quote.free_gpus, quote.free_slots)
        call = self.market.rentals.functions.book(
            pack_id(machine_id), mask_of(chosen), hours, max_total, quote.start
        )
        what = f"{count(len(chosen), 'GPU')} of {machine_id} for {count(hours, 'hour')}"
        what += f" from {format_time(quote.start)}"
        return self._booked(self._do(f"Book {what}, at up to {money(max_total)}", call))

    def _booked(self, receipt: TxReceipt | None) -> int:
        return self.market.booked_in(receipt) if receipt else 0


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
