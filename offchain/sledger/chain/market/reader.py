"""Reads the market."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from web3.contract.contract import Contract, ContractFunction
from web3.logs import DISCARD
from web3.types import TxReceipt

from sledger.chain.market.terms import MarketTerms
from sledger.chain.market.values import (
    CLOSURES,
    EPOCH_STATES,
    LEASE_STATES,
    Balance,
    Bond,
    Booking,
    Lease,
    Offer,
    Policy,
    Rental,
    RentalQuote,
)
from sledger.chain.node import Node
from sledger.errors import InputError
from sledger.protocol.ids import pack_id, unpack_id

_PAGE = 200


class Market:
    def __init__(self, node: Node, parts: Mapping[str, Contract]) -> None:
        self.node, self.contract = node, parts["Market"]
        self.functions = self.contract.functions
        self.leases, self.rentals, self.challenges = parts["Leases"], parts["Rentals"], parts["Challenges"]
        # With text as bytes, since the contract does not check that a provider's model is UTF-8.
        abi = json.loads(json.dumps(self.contract.abi).replace('"type": "string"', '"type": "bytes"'))
        self._raw = node.web3.eth.contract(self.contract.address, abi=abi).functions

    @cached_property
    def terms(self) -> MarketTerms:
        parts = (self.contract, self.leases, self.rentals)
        return MarketTerms(*(value for part in parts for value in self.node.call(part.functions.terms())))

    def balance(self, account: str) -> Balance:
        return Balance(*self.node.call(self.functions.getBalance(account)))

    def bond(self, site: str) -> Bond:
        return Bond(*self.node.call(self.functions.getBond(pack_id(site))))

    def offer(self, offer_id: int) -> Offer:
        site, provider, model, policy, (rate, _, in_use, *_) = self._now(self._raw.getOffer(offer_id))
        names = unpack_id(site), provider, model.decode(errors="replace")
        return Offer(offer_id, *names, Policy(*policy), rate, in_use)

    def offers(self) -> Iterator[Offer]:
        return map(self.offer, range(1, self.node.call(self.functions.offerCount()) + 1))

    def standing_offers(self) -> Iterator[Offer]:
        """Without those of former providers."""
        bonds = cache(self.bond)
        return (
            each
            for each in self.offers()
            if bonds(each.site).provider == each.provider and not bonds(each.site).until
        )

    def availability(self, machine_id: str, until: int) -> tuple[Offer, int, int]:
        """The machine's offer, the mask of its free GPUs, and how many of those can be booked."""
        offer_id, free_gpus, free_slots = self._now(self.functions.availability(pack_id(machine_id), until))
        return self.offer(offer_id), free_gpus, free_slots

    def quote_rental(self, machine_id: str, gpus: int, hours: int) -> RentalQuote:
        return RentalQuote(*self._now(self.rentals.functions.quote(pack_id(machine_id), gpus, hours)))

    def booking_count(self) -> int:
        return int(self.node.call(self.functions.bookingCount()))

    def bookings(self, ids: Sequence[int]) -> Iterator[Booking]:
        for offset in range(0, len(ids), _PAGE):
            page = list(ids[offset : offset + _PAGE])
            for number, fields in zip(page, self.node.call(self.functions.getBookings(page)), strict=True):
                renter, start, end, is_open, shed, site, machine_id, rule, *rest, _, _ = fields
                is_lease, names = rule == self.leases.address, (unpack_id(site), unpack_id(machine_id))
                yield Booking(number, is_lease, renter, start, end, is_open, shed, *names, *rest)

    def has_time_left(self, booking_id: int) -> bool:
        (booking,) = self.bookings([booking_id])
        return booking.is_open and self.node.present()[1] < booking.end

    def newest_first(self, before: int | None = None, most: int | None = None) -> Iterator[Booking]:
        count = self.booking_count()
        return self.bookings(range(count if before is None else min(count, before - 1), 0, -1)[:most])

    def booked_in(self, receipt: TxReceipt) -> int:
        (event,) = self.contract.events.Booked().process_receipt(receipt, errors=DISCARD)
        return int(event["args"]["id"])

    def lease(self, booking: Booking | int) -> Lease:
        booking = self._booking(booking, is_lease=True)
        state, *figures = self.node.call(self.leases.functions.getLease(booking.id))
        return Lease(booking, LEASE_STATES[state], *figures)

    def rental(self, booking: Booking | int) -> Rental:
        booking = self._booking(booking, is_lease=False)
        epochs, judged, settled, misses, closure, price = self.node.call(
            self.rentals.functions.getRental(booking.id)
        )
        return Rental(booking, epochs, judged, settled, misses, CLOSURES[closure], price)

    def epochs(self, rental_id: int, first: int, count: int) -> list[str]:
        """`met` and `short` are evidence that waits for an earlier epoch's verdict."""
        return [
            EPOCH_STATES[state]
            for start in range(first, first + count, 10 * _PAGE)
            for state in self.node.call(
                self.rentals.functions.getEpochs(rental_id, start, min(10 * _PAGE, first + count - start))
            )
        ]

    def verdicts(self, rental: Rental) -> list[str]:
        """One for each epoch: settled, missed, closed, or pending if it has none yet."""
        rest = ["closed" if rental.closure else "pending"] * (rental.epochs - rental.judged)
        return self.epochs(rental.booking.id, 0, rental.judged) + rest

    def rates(self, refs: Sequence[bytes]) -> dict[bytes, int]:
        """Of those refs that name a booking."""
        pages = (list(refs[offset : offset + _PAGE]) for offset in range(0, len(refs), _PAGE))
        rates = (rate for page in pages for rate in self.node.call(self.functions.ratesOf(page)))
        return {ref: rate for ref, rate in zip(refs, rates, strict=True) if rate}

    def is_in_table(self, booking: Booking) -> bool:
        _, holders = self.node.call(self.functions.holdersOf(pack_id(booking.machine_id)))
        ref, *_ = holders[booking.gpus.bit_length() - 1]
        return bool(self.node.call(self.functions.idOf(ref)) == booking.id)

    def _booking(self, booking: Booking | int, *, is_lease: bool) -> Booking:
        if isinstance(booking, int):
            (booking,) = self.bookings([booking])
        if not booking.gpus or booking.is_lease != is_lease:
            kind = "lease" if is_lease else "rental"
            raise InputError(
                f"There is no {kind} {booking.id}. `sledger {kind} list` shows those that there are."
            )
        return booking

    def _now(self, function: ContractFunction) -> Any:
        """For a view whose answer depends on the time."""
        return self.node.call(function, block=self.node.present()[0])
