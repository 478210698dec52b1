"""The market's four contracts, read as Python values. Money is in base units."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from typing import Any, NamedTuple

from web3.contract.contract import Contract, ContractFunction
from web3.logs import DISCARD
from web3.types import TxReceipt

from sledger.chain.node import Node
from sledger.errors import InputError
from sledger.protocol.fields import pack_id, unpack_id
from sledger.protocol.quotes import positions_of
from sledger.protocol.units import DAY, HOUR, MINUTE, format_time, micro_dollars, percent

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


LEASE_STATES = ("none", "waiting", "started", "settled", "expired", "cancelled")
EPOCH_STATES = ("pending", "met", "short", "settled", "missed", "closed")
CLOSURES = (None, "term over", "cover lost", "too many misses")

Fields = dict[str, object]


class Balance(NamedTuple):
    free: int
    locked: int

    def fields(self) -> Fields:
        return _money(free=self.free, locked=self.locked)


class Bond(NamedTuple):
    provider: str
    since: int
    leaves_at: int
    agent: str
    newest_booking: int
    amount: int
    reserved: int
    leaving: int
    until: int

    def fields(self) -> Fields:
        return {
            "provider": self.provider if self.since else None,
            "agent": self.agent if int(self.agent, 16) else None,
            **_money(amount=self.amount, reserved=self.reserved, leaving=self.leaving),
            "leavesAt": format_time(self.leaves_at) if self.leaving else None,
            "evictedAt": format_time(self.until) if self.until else None,
        }


class Policy(NamedTuple):
    """How a class of GPU is let. If the floor is the ceiling, the rate is fixed."""

    capacity: int
    floor: int
    ceiling: int
    target_percent: int = 70
    max_epochs: int = 4 * 168
    day_discount_bps: int = 0
    week_discount_bps: int = 0


class Offer(NamedTuple):
    id: int
    site: str
    provider: str
    model: str
    policy: Policy
    rate: int
    in_use: int

    def fields(self) -> Fields:
        policy = self.policy
        return {
            "site": self.site,
            "model": self.model,
            "capacity": policy.capacity,
            "inUse": self.in_use,
            **_money(rate=self.rate, floor=policy.floor, ceiling=policy.ceiling),
            "targetPercent": policy.target_percent,
            "maxHours": policy.max_epochs,
            "dayDiscountPercent": percent(policy.day_discount_bps),
            "weekDiscountPercent": percent(policy.week_discount_bps),
        }


class Booking(NamedTuple):
    """`start` is zero until a lease is ready, and `end` is then its deadline for that."""

    id: int
    is_lease: bool
    renter: str
    start: int
    end: int
    is_open: bool
    shed: bool
    site: str
    machine_id: str
    gpus: int
    offer_id: int
    rate: int
    locked: int

    def fields(self) -> Fields:
        return {
            "id": self.id,
            "renter": self.renter,
            "machineId": self.machine_id,
            "gpus": self.gpus.bit_count(),
            "positions": positions_of(self.gpus),
            "start": format_time(self.start) if self.start else None,
            "end": format_time(self.end),
            **_money(rate=self.rate),
        }


class Lease(NamedTuple):
    """`charged` includes `fee`."""

    booking: Booking
    state: str
    duration: int
    seconds: int
    hours_proved: int
    escrow: int
    charged: int
    fee: int

    def fields(self) -> Fields:
        held = self.booking.locked
        return {
            **self.booking.fields(),
            "state": self.state,
            "confirmedSeconds": self.seconds,
            **_money(escrow=self.escrow, charged=self.charged, paid=self.charged - self.fee, fee=self.fee),
            **_money(refunded=self.escrow - self.charged - held, held=held),
        }


class Rental(NamedTuple):
    booking: Booking
    epochs: int
    judged: int
    settled: int
    misses_in_a_row: int
    closure: str | None
    epoch_price: int

    def hour(self, epoch: int) -> int:
        return self.booking.start + epoch * HOUR

    def runs(self, verdicts: Sequence[str]) -> Iterator[tuple[int, int, str]]:
        """The first hour, the length and the verdict of each run of like verdicts."""
        for verdict, run in groupby(range(len(verdicts)), verdicts.__getitem__):
            epochs = list(run)
            yield self.hour(epochs[0]), len(epochs), verdict

    def fields(self) -> Fields:
        locked, paid, held = (
            self.epochs * self.epoch_price,
            self.settled * self.epoch_price,
            self.booking.locked,
        )
        return {
            **self.booking.fields(),
            "hours": self.epochs,
            "settled": self.settled,
            "missed": self.judged - self.settled,
            "closure": self.closure,
            **_money(total=locked, epochPrice=self.epoch_price, paid=paid),
            **_money(refunded=locked - paid - held, held=held),
        }


class RentalQuote(NamedTuple):
    start: int
    end: int
    rate: int
    epoch_price: int
    total: int
    free_gpus: int
    free_slots: int

    def fields(self) -> Fields:
        return {
            "start": format_time(self.start),
            "end": format_time(self.end),
            "hours": (self.end - self.start) // HOUR,
            **_money(rate=self.rate, epochPrice=self.epoch_price, total=self.total),
            "freePositions": positions_of(self.free_gpus),
            "freeSlots": self.free_slots,
        }


def _money(**amounts: int) -> Fields:
    return {f"{name}Usd": micro_dollars(amount) for name, amount in amounts.items()}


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
        return (booking for booking, _ in self._linked(ids))

    def covered(self, bond: Bond) -> Iterator[Booking]:
        """A site's open bookings, but for those that were shed. Finished ones are not read."""
        page: dict[int, tuple[Booking, int]] = {}
        following = bond.newest_booking
        while following:
            if following not in page:
                page = {each[0].id: each for each in self._linked(range(following, 0, -1)[:_PAGE])}
            booking, following = page[following]
            yield booking

    def _linked(self, ids: Sequence[int]) -> Iterator[tuple[Booking, int]]:
        """Each with the id of the next older booking that its site's bond covers."""
        for offset in range(0, len(ids), _PAGE):
            page = list(ids[offset : offset + _PAGE])
            for number, fields in zip(page, self.node.call(self.functions.getBookings(page)), strict=True):
                renter, start, end, is_open, shed, site, machine_id, rule, *rest, older, _ = fields
                is_lease, names = rule == self.leases.address, (unpack_id(site), unpack_id(machine_id))
                yield Booking(number, is_lease, renter, start, end, is_open, shed, *names, *rest), older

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
