"""Claims a site's bookings and triggers their timeouts. It needs no right but gas."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from prometheus_client import CollectorRegistry, Gauge
from web3.contract.contract import ContractFunction

from sledger.bundles.sources import Source
from sledger.chain.contracts import Contracts
from sledger.chain.fees import KEEPER_MAX_FEE_GWEI
from sledger.chain.market import Bond, Booking, Due
from sledger.chain.wallet import Wallet, hash_of
from sledger.errors import RefusedError, SledgerError
from sledger.market.evidence import Tallies
from sledger.market.parties import Step
from sledger.protocol.fields import pack_id
from sledger.protocol.signing import Key
from sledger.protocol.tallies import TALLY_HOURS, TALLY_WINDOW, Tally
from sledger.protocol.units import DAY, HOUR, count, format_time, hour_name, hour_of

T = TypeVar("T")

# Another keeper was first.
_OVERTAKEN = ("CoolingDown", "ZeroAmount", "NoFormerBond")
_NEWEST = _SWEPT_IN_A_ROUND = 100
# A day's claims of this many rentals take about four million gas.
_BATCH = 50
# An hour that has not been posted by then is claimed without waiting for it.
_POSTING_HOURS = 2
_CLOSE_TO_DEADLINE = 2 * DAY


class _Claim(NamedTuple):
    booking: Booking
    tally: Tally

    def struct(self) -> tuple[object, ...]:
        return self.booking.id, self.tally.first_hour, list(self.tally.gpu_minutes), self.tally.signature


class Keeper:
    """With `renter`, it looks after only that account's bookings. `files` are tallies that meters exported."""

    def __init__(
        self,
        contracts: Contracts,
        key: Key | Wallet,
        site: str,
        source: Source | None,
        renter: str | None = None,
        files: Sequence[Path] = (),
    ) -> None:
        self._contracts, self._market, self._node = contracts, contracts.market, contracts.node
        self._market.require_current()
        self._wallet = (
            key if isinstance(key, Wallet) else Wallet(self._node, key, max_fee_gwei=KEEPER_MAX_FEE_GWEI)
        )
        self._site, self._renter, self._tallies = site, renter, Tallies(contracts, site, source, files)
        self._watched: dict[int, Booking] = {}
        # The ids that are still to be searched for shed bookings, and the highest that has been read.
        self._unswept, self._counted = range(0), -1
        # All that the last look at every booking rested on.
        self._grounds: object = None
        self._former: list[str] = []
        # Of each booking that has one, the oldest hour that has ended and has not been claimed.
        self._unproved: dict[int, int] = {}
        self._now = 0

    def round(self, *, thorough: bool = True, at_once: bool = False) -> Iterator[Step]:
        """Does all that is due. With `at_once`, that is every hour that has ended, and not only whole days.

        Unless it is `thorough`, it searches only a page of the bookings from before its first round.
        """
        self._wallet.resume()
        looked_at, (_, self._now) = self._now, self._node.present(self._node.head())
        next_hour, listed = (
            self._contracts.ledger.next_hour(self._site),
            self._contracts.registry.site(self._site),
        )
        bond = self._market.bond(self._site)
        # While these stand, only a lease or a booking that has just ended can have anything to do.
        grounds = (
            hour_of(self._now),
            next_hour,
            listed.operator,
            listed.revision,
            bond.provider,
            bond.amount,
            bond.until,
        )
        everything = thorough or at_once or grounds != self._grounds
        if everything:
            self._former = [each for each in self._market.providers(self._site) if each != bond.provider]
        bonds = [bond, *(self._market.bond(self._site, each) for each in self._former if everything)]
        self._grounds = None
        steps = [] if self._renter else [self._keep_bond(each, listed.operator) for each in bonds]
        failed = False
        for part in (*steps, self._keep_bookings(bonds, looked_at, next_hour, everything, thorough, at_once)):
            for step in part:
                failed |= bool(step.error)
                yield step
        self._grounds = None if failed else grounds

    @property
    def deadline(self) -> int | None:
        """The soonest time at which an hour that has ended can no longer be claimed."""
        oldest = min(list(self._unproved.values()), default=None)
        return oldest and oldest + HOUR + TALLY_WINDOW

    def problems(self) -> list[str]:
        limit = self._now + _CLOSE_TO_DEADLINE - TALLY_WINDOW - HOUR
        if not (late := sorted((hour, id_) for id_, hour in list(self._unproved.items()) if hour <= limit)):
            return []
        hour, number = late[0]
        return [
            f"{count(len(late), 'booking')} will soon lose an hour for lack of a tally. The first is "
            f"{hour_name(hour)} of booking {number}, which can be claimed until "
            f"{format_time(hour + HOUR + TALLY_WINDOW)}. Export its meter's tallies with `sledger meter tallies`."
        ]

    def _keep_bookings(
        self,
        bonds: Sequence[Bond],
        looked_at: int,
        next_hour: int,
        everything: bool,
        thorough: bool,
        at_once: bool,
    ) -> Iterator[Step]:
        bookings = self._open_bookings(bonds, looked_at, everything, thorough)
        due = dict(zip(bookings, self._market.due(bookings), strict=True))
        self._tallies.begin_round(next_hour)
        # The hours before this are as published as they are going to be.
        horizon = max(next_hour, hour_of(self._now) - _POSTING_HOURS * HOUR)
        waiting = [
            each for each in bookings if due[each].hours and (at_once or _is_ripe(each, due[each], horizon))
        ]
        claims = []
        for booking, meter in zip(waiting, self._market.meters(waiting), strict=True):
            found, trouble = self._tallies.covering(booking, meter, due[booking].hours)
            provable = Due(
                [hour for hour in due[booking].hours if any(hour in each.hours for each in found)], False
            )
            if found and (at_once or _is_ripe(booking, provable, horizon)):
                claims += [_Claim(booking, tally) for tally in found]
            if trouble:
                yield Step(f"Claim {_named([booking])}", error=str(trouble))

        claimed = {each.booking for each in claims}
        unsettled = [each for each in bookings if due[each].needs_settling and each not in claimed]
        for rule, is_lease in ((self._market.leases, True), (self._market.rentals, False)):
            yield from self._send_all(
                [each for each in claims if each.booking.is_lease == is_lease],
                lambda batch: f"Claim {_named([each.booking for each in batch])}",
                lambda batch, rule=rule: rule.functions.claim([each.struct() for each in batch]),
            )
            for verb, started in (("Expire", False), ("Settle", True)):
                yield from self._send_all(
                    [each for each in unsettled if (each.is_lease, bool(each.start)) == (is_lease, started)],
                    lambda batch, verb=verb: f"{verb} {_named(batch)}",
                    lambda batch, rule=rule: rule.functions.settleMany([each.id for each in batch]),
                )
        sent = [*claimed, *unsettled]
        due |= zip(sent, self._market.due(sent), strict=True)
        kept = {} if everything else self._unproved
        self._unproved = {number: hour for number, hour in kept.items() if number in self._watched}
        for booking, (hours, _) in due.items():
            self._unproved.pop(booking.id, None)
            if hours:
                self._unproved[booking.id] = hours[0]

    def _open_bookings(
        self, bonds: Sequence[Bond], looked_at: int, everything: bool, thorough: bool
    ) -> list[Booking]:
        total = self._market.booking_count()
        if self._counted < 0:
            self._watched = {each.id: each for bond in bonds for each in self._market.covered(bond)}
            self._unswept, self._counted = range(total, 0, -1), total
        swept = self._unswept if thorough else self._unswept[:_SWEPT_IN_A_ROUND]
        stirring = (
            number
            for number, each in self._watched.items()
            if everything
            or not each.end
            or (each.is_lease and each.is_open)
            or looked_at < each.end <= self._now
        )
        seen = list(self._market.bookings(sorted({*stirring, *swept, *range(self._counted + 1, total + 1)})))
        # What ended lately is read again, since a reorg can reopen it or give its id to another.
        self._watched = {
            number: each
            for number, each in (self._watched | {each.id: each for each in seen}).items()
            if not each.end
            or number > total - _NEWEST
            or (each.site == self._site and (each.is_open or self._now < each.end + 2 * DAY))
        }
        self._unswept, self._counted = self._unswept[len(swept) :], max(total, self._counted)
        return [
            each
            for each in seen
            if each.is_open and each.site == self._site and self._renter in (None, each.renter)
        ]

    def _keep_bond(self, bond: Bond, operator: str) -> Iterator[Step]:
        functions, whose = self._market.functions, (pack_id(self._site), bond.provider)
        if bond.leaving and self._now >= bond.leaves_at:
            yield from self._send("Free what has left the bond", functions.collectBond(*whose))
        is_former = bond.since and bond.provider != operator
        if is_former and (not bond.until or (bond.amount > bond.reserved and not bond.leaving)):
            yield from self._send("Evict the former operator's bond", functions.evictBond(*whose))
        if bond.reserved > bond.amount:
            yield from self._send("Shed bookings that have lost their cover", functions.shed(*whose))

    def _send_all(
        self,
        items: Sequence[T],
        describe: Callable[[Sequence[T]], str],
        call: Callable[[Sequence[T]], ContractFunction],
        size: int = _BATCH,
    ) -> Iterator[Step]:
        for offset in range(0, len(items), size):
            batch = items[offset : offset + size]
            for step in self._send(describe(batch), call(batch)):
                # One that is refused, or that takes too much gas, must hold up no other.
                yield from (
                    self._send_all(batch, describe, call, 1) if step.error and len(batch) > 1 else [step]
                )

    def _send(self, description: str, call: ContractFunction) -> Iterator[Step]:
        try:
            yield Step(description, hash_of(self._wallet.send(call, description)))
        except RefusedError as error:
            if error.reason not in _OVERTAKEN:
                yield Step(description, error=str(error))


def watch_deadline(registry: CollectorRegistry, keeper: Callable[[], Keeper | None]) -> None:
    text = "When the oldest unclaimed hour stops being claimable, or +Inf if there is none"
    gauge = Gauge("sledger_keeper_deadline_timestamp_seconds", text, registry=registry)
    gauge.set_function(lambda: ((running := keeper()) and running.deadline) or float("inf"))


def _is_ripe(booking: Booking, due: Due, horizon: int) -> bool:
    return booking.end <= horizon or due.hours[0] + TALLY_HOURS * HOUR <= horizon


def _named(bookings: Sequence[Booking]) -> str:
    ids = list(dict.fromkeys(each.id for each in bookings))
    kind = ("lease" if bookings[0].is_lease else "rental") + "s" * (len(ids) > 1)
    return f"{kind} {', '.join(map(str, ids))}"
