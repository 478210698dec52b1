"""Claims a site's bookings and triggers their timeouts. It needs no right but gas."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import inf, nan
from pathlib import Path
from threading import Event
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector
from web3.contract.contract import ContractFunction

from sledger.bundles.sources import Source
from sledger.chain.contracts import Contracts
from sledger.chain.fees import KEEPER_MAX_FEE_GWEI
from sledger.chain.market import Bond, Booking, Due
from sledger.chain.rpc import DeclinedError
from sledger.chain.sending import Request
from sledger.chain.wallet import Wallet, hash_of
from sledger.errors import RefusedError, UnreachableError
from sledger.market.evidence import Tallies
from sledger.market.parties import Step
from sledger.protocol.fields import pack_id
from sledger.protocol.signing import Key
from sledger.protocol.tallies import TALLY_HOURS, TALLY_WINDOW, Tally
from sledger.protocol.units import DAY, HOUR, POSTING_WINDOW, count, format_time, hour_name, hour_of
from sledger.system import log
from sledger.system.health import Complaint, Health
from sledger.system.service import Tasks, monitoring

# Another keeper was first.
_OVERTAKEN = ("CoolingDown", "ZeroAmount", "NoFormerBond")
_NEWEST = _SWEPT_IN_A_ROUND = 100
_BATCH = 50
# Enough for a day of each of those rentals, and under half of what one transaction may use on Ethereum.
_MOST_GAS = 8_000_000
_CLOSE_TO_DEADLINE = 2 * DAY


class _Job(NamedTuple):
    """A booking to claim with this tally, or with none to settle."""

    booking: Booking
    tally: Tally | None = None


class Keeper:
    """With `renter`, it looks after only that account's bookings. `files` hold exported tallies."""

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
        self._failed: set[int] = set()
        # Of each booking that has one, the oldest hour that has ended and has not been claimed.
        self._unproved: dict[int, int] | None = None
        self._now = 0

    def round(self, *, thorough: bool = True, at_once: bool = False) -> Iterator[Step]:
        """Does all that is due. With `at_once`, that is every hour that has ended, and not only whole days.

        Unless it is `thorough`, it searches only a page of the bookings from before its first round.
        """
        # If this round is cut short, the next one looks at everything.
        last_grounds, self._grounds = self._grounds, None
        self._wallet.resume()
        contracts, market, site = self._contracts, self._market, self._site
        looked_at, (_, self._now) = self._now, self._node.present()
        next_hour, listed, bond = (
            contracts.ledger.next_hour(site),
            contracts.registry.site(site),
            market.bond(site),
        )
        for error in self._tallies.begin_round(next_hour, self._now):
            yield Step("Read tallies", error=str(error))
        # While these stand, only a lease, or a booking that has just ended or failed, has anything to do.
        # They change once an hour: when the hour is posted, or should have been.
        grounds = (
            (max(next_hour, hour_of(self._now - POSTING_WINDOW)), next_hour, self._tallies.stamps, at_once),
            (listed.operator, listed.revision, bond.provider, bond.amount, bond.until),
        )
        everything, bonds = thorough or grounds != last_grounds, [bond]
        if everything:
            bonds += [market.bond(site, each) for each in market.providers(site) if each != bond.provider]
        for each in [] if self._renter else bonds:
            yield from self._keep_bond(each, listed.operator)
        yield from self._keep_bookings(self._open_bookings(bonds, looked_at, everything, thorough), at_once)
        self._grounds = grounds

    @property
    def deadline(self) -> float:
        """When the oldest unclaimed hour is lost: never if there is none, and NaN before the first look."""
        if self._unproved is None:
            return nan
        return min(self._unproved.values(), default=inf) + HOUR + TALLY_WINDOW

    def problems(self) -> list[str]:
        limit = self._now + _CLOSE_TO_DEADLINE - TALLY_WINDOW - HOUR
        late = [(hour, number) for number, hour in (self._unproved or {}).items() if hour < limit]
        if not late:
            return []
        hour, number = min(late)
        return [
            f"{count(len(late), 'booking')} will soon lose an unclaimed hour. The first is {hour_name(hour)} "
            f"of booking {number}, which can be claimed until {format_time(hour + HOUR + TALLY_WINDOW)}. "
            "If its tally is missing, export it with `sledger meter tallies`."
        ]

    def _keep_bookings(self, bookings: Sequence[Booking], at_once: bool) -> Iterator[Step]:
        # Before anything is sent, since sending may be what fails.
        due = self._read_due(bookings)
        self._failed.clear()
        claims, troubles = self._gather(due, at_once)
        for trouble, held_up in troubles.items():
            self._failed.update(each.id for each in held_up)
            yield Step(f"Claim {_named(held_up)}", error=trouble)

        claimed = {each.booking for each in claims}
        unsettled = [_Job(each) for each in bookings if due[each].needs_settling and each not in claimed]
        # Those that wait for nothing but this go first.
        for verb, jobs in (
            ("Expire", [each for each in unsettled if not each.booking.start]),
            ("Settle", [each for each in unsettled if each.booking.start]),
            ("Claim", claims),
        ):
            for is_lease in (True, False):
                alike = [each for each in jobs if each.booking.is_lease == is_lease]
                for offset in range(0, len(alike), _BATCH):
                    yield from self._send_batch(verb, alike[offset : offset + _BATCH])
        self._read_due([*claimed, *(each.booking for each in unsettled)])

    def _read_due(self, bookings: Sequence[Booking]) -> dict[Booking, Due]:
        due = dict(zip(bookings, self._market.due(bookings), strict=True))
        oldest = (self._unproved or {}) | {each.id: min(due[each].hours, default=0) for each in due}
        # As a whole, since another thread reads it.
        self._unproved = {
            number: hour
            for number, hour in oldest.items()
            if hour and (booking := self._watched.get(number)) and booking.is_open
        }
        return due

    def _gather(self, due: dict[Booking, Due], at_once: bool) -> tuple[list[_Job], dict[str, list[Booking]]]:
        """The claims to send, and for each trouble the bookings that it holds up."""

        def is_ripe(booking: Booking, first_hour: int) -> bool:
            return at_once or min(booking.end, first_hour + TALLY_HOURS * HOUR) <= self._tallies.horizon(
                booking
            )

        ripe = [each for each in due if due[each].hours and is_ripe(each, due[each].hours[0])]
        claims, troubles = list[_Job](), defaultdict[str, list[Booking]](list)
        for booking, meter in zip(ripe, self._market.meters(ripe), strict=True):
            hours = due[booking].hours
            found, trouble = self._tallies.covering(booking, meter, hours)
            # An hour that has no tally must not have the later ones claimed one at a time.
            if found and is_ripe(booking, next(hour for hour in hours if hour in found[0].hours)):
                claims += [_Job(booking, tally) for tally in found]
            if trouble:
                troubles[str(trouble)].append(booking)
        return claims, troubles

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
            or number in self._failed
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
            yield from self._send("Collect the unbonded money", functions.collectBond(*whose))
        is_former = bond.since and bond.provider != operator
        if is_former and (not bond.until or (bond.amount > bond.reserved and not bond.leaving)):
            yield from self._send("Evict the former operator's bond", functions.evictBond(*whose))
        if bond.reserved > bond.amount:
            yield from self._send("End the bookings that the bond no longer covers", functions.shed(*whose))

    def _send_batch(self, verb: str, jobs: Sequence[_Job]) -> Iterator[Step]:
        """One that is refused must hold up no other, and long timeouts may not fit in a block together."""
        bookings = [each.booking for each in jobs]
        functions = (self._market.leases if bookings[0].is_lease else self._market.rentals).functions
        call = (
            functions.claim([_struct(booking, tally) for booking, tally in jobs if tally])
            if jobs[0].tally
            else functions.settleMany([each.id for each in bookings])
        )
        if len(jobs) > 1 and not self._fits(call):
            yield from self._send_batch(verb, jobs[: len(jobs) // 2])
            yield from self._send_batch(verb, jobs[len(jobs) // 2 :])
            return
        for step in self._send(f"{verb} {_named(bookings)}", call):
            self._failed.update(each.id for each in bookings if step.error)
            yield step

    def _fits(self, call: ContractFunction) -> bool:
        trial = {"from": self._wallet.address, **Request.of(call).fields, "gas": hex(_MOST_GAS)}
        try:
            self._node.read("eth_call", trial, self._node.present()[0])
        except (RefusedError, DeclinedError):
            return False
        return True

    def _send(self, description: str, call: ContractFunction) -> Iterator[Step]:
        try:
            yield Step(description, hash_of(self._wallet.send(call, description)))
        except RefusedError as error:
            if error.reason not in _OVERTAKEN:
                yield Step(description, error=str(error))


def keep_until(
    stop: Event,
    keeper: Keeper,
    one_round: Callable[[], Sequence[Step]],
    every: float,
    monitor: tuple[str, int] | None,
) -> None:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    watch_deadline(registry, lambda: keeper)
    failing = Gauge("sledger_keeper_failing", "1 while the last round failed", ["task"], registry=registry)
    # It ends when nothing reads its output any more.
    health, late = Health(failing, passes=(BrokenPipeError,)), Complaint(log.warning, "deadline")

    def work() -> None:
        try:
            failures = [f"{step.description}: {step.error}" for step in one_round() if step.error]
        finally:
            for problem in (problems := keeper.problems()):
                late.make(problem)
            if not problems:
                late.settle("No unclaimed hour is close to its deadline.")
        if failures:
            raise UnreachableError(failures[0])

    with monitoring(monitor, registry, lambda: [*health.problems(), *keeper.problems()]):
        Tasks(stop, health).repeat("keeper", work, every)


def watch_deadline(registry: CollectorRegistry, keeper: Callable[[], Keeper | None]) -> None:
    text = "When the oldest unclaimed hour stops being claimable, or +Inf if there is none"
    gauge = Gauge("sledger_keeper_deadline_timestamp_seconds", text, registry=registry)
    gauge.set_function(lambda: running.deadline if (running := keeper()) else nan)


def _struct(booking: Booking, tally: Tally) -> tuple[object, ...]:
    return booking.id, tally.first_hour, list(tally.gpu_minutes), tally.signature


def _named(bookings: Sequence[Booking]) -> str:
    ids, kinds = list(dict.fromkeys(each.id for each in bookings)), {each.is_lease for each in bookings}
    kind = "booking" if len(kinds) > 1 else "lease" if True in kinds else "rental"
    more = f" and {len(ids) - _BATCH:,} more" if len(ids) > _BATCH else ""
    return f"{kind}{'s' * (len(ids) > 1)} {', '.join(map(str, ids[:_BATCH]))}{more}"
