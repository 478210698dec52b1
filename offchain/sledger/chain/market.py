"""The market's contracts, read as Python values. Money is in base units."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import cycle, groupby
from typing import Any, NamedTuple

from web3.contract.contract import Contract, ContractFunction
from web3.logs import DISCARD
from web3.types import TxReceipt

from sledger.chain.abi import Deployed
from sledger.chain.node import Node
from sledger.chain.rpc import DeclinedError
from sledger.errors import InputError, RefusedError
from sledger.protocol.fields import keccak, pack_id, unpack_id
from sledger.protocol.listings import Machine
from sledger.protocol.quotes import positions_of
from sledger.protocol.signing import abi_words
from sledger.protocol.units import DAY, HOUR, MINUTE, format_time, micro_dollars, percent

# In the order of their deployment. The first is given the address that the last will have.
PARTS = ("Admissions", "Leases", "Rentals", "Challenges", "Market")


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
    penalty_bps: int = 1000

    def constructors(self, addresses: dict[str, str]) -> dict[str, tuple[object, ...]]:
        """Each part's arguments, given the addresses of the Ledger, the Settlement and the parts."""
        admissions = addresses["Admissions"]
        leases = (self.max_escrow, self.max_duration, self.quote_life, self.ready_timeout, self.fee_bps)
        market = (self.treasury, self.cool_down, self.slash_bps, self.reward_bps, self.max_step_bps)
        return {
            "Admissions": (addresses["Market"], addresses["Ledger"]),
            "Leases": (admissions, leases),
            "Rentals": (admissions, (self.sla_minutes, self.max_misses), self.penalty_bps),
            "Challenges": (admissions,),
            "Market": (*(addresses[name] for name in ("Settlement", *PARTS[:-1])), market),
        }


LEASE_STATES = ("none", "waiting", "started", "settled", "expired", "cancelled")
EPOCH_STATES = ("pending", "met", "short", "settled", "missed", "closed")
CLOSURES = (
    None,
    "term over",
    "cover lost",
    "too many misses",
    "cancelled",
    "ended by the provider",
    "listing changed",
)
NOTICE_HOURS, MAX_NOTICE_HOURS = 24, 72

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
    """`ending` is why it ends early, and is known before `closure` is."""

    booking: Booking
    epochs: int
    judged: int
    settled: int
    misses_in_a_row: int
    closure: str | None
    epoch_price: int
    total: int
    paid: int
    penalty: int = 0
    held_discount: int = 0
    notice_hours: int | None = None
    ending: str | None = None

    def hour(self, epoch: int) -> int:
        return self.booking.start + epoch * HOUR

    def runs(self, verdicts: Sequence[str]) -> Iterator[tuple[int, int, str]]:
        """The first hour, the length and the verdict of each run of like verdicts."""
        for verdict, run in groupby(range(len(verdicts)), verdicts.__getitem__):
            epochs = list(run)
            yield self.hour(epochs[0]), len(epochs), verdict

    def fields(self) -> Fields:
        held = self.booking.locked
        return {
            **self.booking.fields(),
            "hours": self.epochs,
            "settled": self.settled,
            "missed": self.judged - self.settled,
            "closure": self.closure,
            "ending": self.ending,
            "noticeHours": self.notice_hours,
            **_money(total=self.total, epochPrice=self.epoch_price, paid=self.paid),
            **_money(refunded=self.total - self.paid - held, penalty=self.penalty, held=held),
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


class Cancellation(NamedTuple):
    """Of what is locked, `held` stays for the hours up to `end` that have no verdict yet."""

    end: int
    released: int
    held: int
    discount: int


class Due(NamedTuple):
    """`hours` have ended, and can still get their tally."""

    hours: list[int]
    needs_settling: bool


def _money(**amounts: int) -> Fields:
    return {f"{name}Usd": micro_dollars(amount) for name, amount in amounts.items()}


_PAGE = 200
# A booking with a week of hours to claim takes up to 200,000 gas to look at.
_DUE_PAGE = 50


class Market:
    def __init__(self, node: Node, parts: Mapping[str, Contract]) -> None:
        self.node, self.contract = node, parts["Market"]
        self.functions = self.contract.functions
        self.leases, self.rentals, self.challenges = parts["Leases"], parts["Rentals"], parts["Challenges"]
        # A market that release 0.1.0 deployed has none. Its bookings can be read, and its money withdrawn.
        self._admissions = parts.get("Admissions")
        # With text as bytes, since the contract does not check that a provider's model is UTF-8.
        abi = json.loads(json.dumps(self.contract.abi).replace('"type": "string"', '"type": "bytes"'))
        self._raw = Deployed(node.web3, self.contract.address, abi).functions

    def require_current(self) -> Contract:
        """Gives the Admissions."""
        if self._admissions is None:
            raise InputError(
                "This market was deployed by release 0.1.0, so it can only be read and withdrawn from. "
                "The changelog says how to deploy a new one."
            )
        return self._admissions

    @property
    def is_current(self) -> bool:
        return self._admissions is not None

    @cached_property
    def terms(self) -> MarketTerms:
        fixed = self.node.call_all(
            [part.functions.terms() for part in (self.contract, self.leases, self.rentals)]
        )
        penalty_bps = self.node.call(self.rentals.functions.penaltyBps()) if self.is_current else 0
        return MarketTerms(*(value for part in fixed for value in part), penalty_bps=penalty_bps)  # type: ignore[misc]

    def balance(self, account: str) -> Balance:
        return Balance(*self.node.call(self.functions.getBalance(account)))

    def bond(self, site: str, provider: str | None = None) -> Bond:
        """By default that of the site's latest provider."""
        name = pack_id(site)
        return Bond(
            *self.node.call(
                self.functions.bondOf(name, provider) if provider else self.functions.getBond(name)
            )
        )

    def collecting(self, site: str, bond: Bond) -> ContractFunction:
        if self.is_current:
            return self.functions.collectBond(pack_id(site), bond.provider)
        abi = [{"type": "function", "name": "collectBond", "inputs": [{"name": "site", "type": "bytes32"}]}]
        return Deployed(self.node.web3, self.contract.address, abi).functions.collectBond(pack_id(site))

    def providers(self, site: str) -> list[str]:
        return list(self.node.call(self.require_current().functions.providersOf(pack_id(site))))

    def offer(self, offer_id: int) -> Offer:
        site, provider, model, policy, (rate, _, in_use, *_) = self._now(self._raw.getOffer(offer_id))
        names = unpack_id(site), provider, model.decode(errors="replace")
        return Offer(offer_id, *names, Policy(*policy), rate, in_use)

    def details(self, offer: Offer) -> tuple[int, str]:
        """Its notice in hours, and its node's URL, which is whatever its provider typed."""
        self.require_current()
        notice_hours, url = self.node.call(self._raw.detailsOf(offer.id))
        return notice_hours, url.decode(errors="replace")

    def offer_fields(self, offer: Offer) -> Fields:
        values: tuple[object, ...] = (None,) * 4
        if self.is_current:
            notice_hours, url = self.details(offer)
            values = (
                notice_hours,
                *self.node.call(self.rentals.functions.recordOf(offer.provider)),
                url or None,
            )
        return offer.fields() | dict(
            zip(("noticeHours", "settledHours", "missedHours", "nodeUrl"), values, strict=True)
        )

    def offers(self) -> Iterator[Offer]:
        return map(self.offer, range(1, self.node.call(self.functions.offerCount()) + 1))

    def offer_of(self, site: str, provider: str, model: str) -> Offer | None:
        this = site, provider, model
        return next((each for each in self.offers() if (each.site, each.provider, each.model) == this), None)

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

    def can_be_booked(self, offer: Offer, machines: Iterable[Machine]) -> bool:
        """Whether one of its site's `machines` would take a booking now."""
        bond = self.bond(offer.site)
        if not (self.is_current and offer.policy.capacity and bond.amount > bond.reserved):
            return False
        for machine in machines:
            if machine.model == offer.model and machine.status == "in-service":
                try:
                    _, free_gpus, free_slots = self._now(
                        self.functions.availability(pack_id(machine.machine_id), 0)
                    )
                except RefusedError as error:
                    # Any other refusal is of the whole site.
                    if error.reason not in ("NotInService", "MeterNotVouched"):
                        return False
                else:
                    if free_gpus:
                        return bool(free_slots)
        return False

    def quote_rental(self, machine_id: str, gpus: int, hours: int) -> RentalQuote:
        return RentalQuote(*self._now(self.rentals.functions.quote(pack_id(machine_id), gpus, hours)))

    def quote_cancel(self, rental_id: int, renter: str) -> Cancellation:
        """What cancelling now would do. It is refused as the cancellation itself would be."""
        self.require_current()
        locked, call = self.rental(rental_id).booking.locked, self.rentals.functions.cancel(rental_id)
        end, released, discount = self.node.call(call, renter, self.node.present()[0])
        return Cancellation(end, released, locked - released - discount, discount)

    def booking_count(self, block: int | None = None) -> int:
        return int(self.node.call(self.functions.bookingCount(), block=block))

    def bookings(self, ids: Sequence[int], block: int | None = None) -> Iterator[Booking]:
        return (booking for booking, _ in self._linked(ids, block))

    def covered(self, bond: Bond) -> Iterator[Booking]:
        """A site's open bookings, but for those that were shed. Finished ones are not read."""
        page: dict[int, tuple[Booking, int]] = {}
        following = bond.newest_booking
        while following:
            if following not in page:
                page = {each[0].id: each for each in self._linked(range(following, 0, -1)[:_PAGE])}
            booking, following = page[following]
            yield booking

    def _linked(self, ids: Sequence[int], block: int | None = None) -> Iterator[tuple[Booking, int]]:
        """Each with the id of the next older booking that its site's bond covers."""
        for offset in range(0, len(ids), _PAGE):
            page = list(ids[offset : offset + _PAGE])
            found = self.node.call(self.functions.getBookings(page), block=block)
            for number, fields in zip(page, found, strict=True):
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
        rental = partial(Rental, booking, epochs, judged, settled, misses, CLOSURES[closure], price)
        if not self.is_current:
            return rental(epochs * price, settled * price)
        total, paid, penalty, held, notice_hours, ending = self.node.call(
            self.rentals.functions.getAccount(booking.id)
        )
        return rental(total, paid, penalty, held, notice_hours, CLOSURES[ending])

    def epochs(self, rental_id: int, first: int, count: int) -> list[str]:
        return [
            EPOCH_STATES[state]
            for start in range(first, first + count, 10 * _PAGE)
            for state in self.node.call(
                self.rentals.functions.getEpochs(rental_id, start, min(10 * _PAGE, first + count - start))
            )
        ]

    def verdicts(self, rental: Rental) -> list[str]:
        """One for each epoch: settled, missed, closed, or pending if it has none yet."""
        return self.epochs(rental.booking.id, 0, rental.epochs)

    def rates(self, refs: Sequence[bytes], hour_start: int) -> dict[bytes, int]:
        """Of those refs that name a booking, each at the start of its part of the hour."""
        calls = [
            call(list(refs[offset : offset + _PAGE]))
            for call in (
                [
                    lambda page, rule=rule: rule.functions.ratesAt(page, hour_start)
                    for rule in (self.leases, self.rentals)
                ]
                if self.is_current
                else [self.functions.ratesOf]
            )
            for offset in range(0, len(refs), _PAGE)
        ]
        rates = (rate for page in self.node.call_all(calls) for rate in page)
        return {ref: rate for ref, rate in zip(cycle(refs), rates, strict=False) if rate}

    def ref(self, booking: Booking) -> bytes:
        """What stands for it in samples, tallies and records."""
        rule = self.leases if booking.is_lease else self.rentals
        return keccak(abi_words(self.node.chain_id, int(rule.address, 16), booking.id))

    def meters(self, bookings: Sequence[Booking]) -> list[str]:
        """The key that must sign each one's tallies."""
        backings = self.node.call_all([self.functions.backingOf(each.id) for each in bookings])
        return [meter for _, meter, *_ in backings]

    def due(self, bookings: Sequence[Booking]) -> list[Due]:
        pages = [
            (rule, ids[offset : offset + _DUE_PAGE])
            for rule, is_lease in ((self.leases, True), (self.rentals, False))
            for ids in [[each.id for each in bookings if each.is_lease == is_lease]]
            for offset in range(0, len(ids), _DUE_PAGE)
        ]
        calls = [rule.functions.dueOf(ids) for rule, ids in pages]
        try:
            answers = self.node.call_all(calls, block=self.node.present()[0]) if calls else []
        except (RefusedError, DeclinedError):
            if len(bookings) == 1:
                raise
            # A machine with hundreds of meter keys makes a page need more gas than a call may have.
            return self.due(bookings[: len(bookings) // 2]) + self.due(bookings[len(bookings) // 2 :])
        found = {
            number: Due([first + n * HOUR for n in range(bits.bit_length()) if bits >> n & 1], needs_settling)
            for (_, ids), answer in zip(pages, answers, strict=True)
            for number, (first, bits, needs_settling) in zip(ids, answer, strict=True)
        }
        return [found[each.id] for each in bookings]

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
