"""What the market's contracts hold. `fields` gives each as the commands and the explorer show it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from sledger.protocol.quotes import positions_of
from sledger.protocol.units import HOUR, format_time, micro_dollars, percent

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
