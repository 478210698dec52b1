"""Submits a site's evidence and triggers its timeouts. It needs no right but gas."""

from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus

from web3.contract.contract import Contract, ContractFunction

from sledger.audit.files import load
from sledger.bundles.layout import Hour, ProofFile, proof_file, record_file
from sledger.bundles.sources import Location, Source
from sledger.chain.contracts import Contracts
from sledger.chain.fees import KEEPER_MAX_FEE_GWEI
from sledger.chain.market import Bond, Booking, Lease, Rental
from sledger.chain.wallet import Wallet, hash_of
from sledger.errors import RefusedError, SledgerError, UnreachableError
from sledger.market.parties import Step
from sledger.protocol.fields import pack_id
from sledger.protocol.records import SignedRecord, charge_down, signed_values
from sledger.protocol.signing import Key
from sledger.protocol.units import DAY, EVIDENCE_WINDOW, HOUR, hour_name, hour_of
from sledger.system.http import StatusError

# Another keeper was first, or a deadline passed between the look and the call.
_OVERTAKEN = (
    "NotOpen",
    "AlreadyProved",
    "EvidenceTooLate",
    "NotExpired",
    "NotOver",
    "CoolingDown",
    "ZeroAmount",
)
_NEWEST = _SWEPT_IN_A_ROUND = 100


class Keeper:
    """With `renter`, it looks after only that account's bookings."""

    def __init__(
        self, contracts: Contracts, key: Key | Wallet, site: str, source: Source, renter: str | None = None
    ) -> None:
        self._contracts, self._market, self._node = contracts, contracts.market, contracts.node
        self._wallet = (
            key if isinstance(key, Wallet) else Wallet(self._node, key, max_fee_gwei=KEEPER_MAX_FEE_GWEI)
        )
        self._site, self._source, self._renter = site, source, renter
        self._watched: set[int] = set()
        # The ids that are still to be searched for shed bookings, and the highest that has been read.
        self._unswept, self._counted = range(0), -1
        # The bookings that had nothing to do, with all that this rested on.
        self._at_rest: set[tuple[object, ...]] = set()
        self._unreachable: dict[Location, UnreachableError] = {}
        self._now = self._next_hour = 0

    def round(self, *, thorough: bool = True) -> Iterator[Step]:
        """Does all that can be done now. A record that cannot be fetched or proved holds up no other.

        Unless it is `thorough`, it searches only a page of the bookings from before its first round.
        """
        self._wallet.resume()
        self._unreachable.clear()
        head = self._node.head()
        _, self._now = self._node.present(head)
        self._next_hour, bond = self._contracts.ledger.next_hour(self._site), self._market.bond(self._site)
        if not self._renter:
            yield from self._keep_bond(bond)
        at_rest: set[tuple[object, ...]] = set()
        for booking in self._open_bookings(bond, thorough):
            # Every deadline but a booking's own end is on the hour.
            grounds = booking, self._next_hour, hour_of(self._now), self._now >= booking.end
            steps = 0
            for step in () if grounds in self._at_rest else self._keep(booking):
                steps += 1
                yield step
            if not steps:
                at_rest.add(grounds)
        self._at_rest = at_rest

    def _open_bookings(self, bond: Bond, thorough: bool) -> list[Booking]:
        count = self._market.booking_count()
        if self._counted < 0:
            self._watched = {each.id for each in self._market.covered(bond)}
            self._unswept, self._counted = range(count, 0, -1), count
        swept = self._unswept if thorough else self._unswept[:_SWEPT_IN_A_ROUND]
        seen = list(
            self._market.bookings(sorted({*self._watched, *swept, *range(self._counted + 1, count + 1)}))
        )
        # What ended lately is read again, since a reorg can reopen it or give its id to another.
        self._watched = {
            each.id
            for each in seen
            if not each.end
            or each.id > count - _NEWEST
            or (each.site == self._site and (each.is_open or self._now < each.end + 2 * DAY))
        }
        self._unswept, self._counted = self._unswept[len(swept) :], max(count, self._counted)
        return [
            each
            for each in seen
            if each.is_open and each.site == self._site and self._renter in (None, each.renter)
        ]

    def _keep(self, booking: Booking) -> Iterator[Step]:
        market = self._market
        rule, name = (market.leases, "lease") if booking.is_lease else (market.rentals, "rental")
        if not booking.start:
            if self._now >= booking.end:
                yield from self._send(f"Expire lease {booking.id}", lambda: rule.functions.expire(booking.id))
            return
        for hour in self._unproved(booking):
            description = f"Prove {hour_name(hour)} of {name} {booking.id}"
            yield from self._send(description, partial(self._proof, rule, booking, hour))

        (booking,) = market.bookings([booking.id])
        if booking.is_open and self._needs_settling(booking):
            yield from self._send(f"Settle {name} {booking.id}", lambda: rule.functions.settle(booking.id))
        if self._now >= booking.end and market.is_in_table(booking):
            yield from self._send(
                f"Free the GPUs of {name} {booking.id}", lambda: market.functions.vacate(booking.id)
            )

    def _unproved(self, booking: Booking) -> list[int]:
        """Its hours that are posted, and can still get their evidence."""
        first = max(hour_of(booking.start), hour_of(self._now - EVIDENCE_WINDOW))
        if booking.is_lease:
            return [hour for hour in _lacking(self._market.lease(booking)) if first <= hour < self._next_hour]
        served = range(first, min(hour_of(booking.end), self._next_hour), HOUR)
        states = self._market.epochs(booking.id, (first - booking.start) // HOUR, len(served))
        return [hour for hour, state in zip(served, states, strict=True) if state == "pending"]

    def _proof(self, rule: Contract, booking: Booking, hour: int) -> ContractFunction | None:
        posted = self._contracts.ledger.hour(self._site, hour)
        if posted is None or posted.voided:
            return None
        read = partial(self._read, Location(Hour(self._site, hour), posted.summary.cid))
        record = load(SignedRecord, read, record_file(booking.machine_id))
        proof = load(ProofFile, read, proof_file(booking.machine_id))
        claim = signed_values(record), record.signature, proof.index, list(proof.proof)
        lines = [(line.tenant_ref, line.gpu_seconds, line.rate_usdc_per_gpu_hour) for line in proof.leases]
        return rule.functions.prove(booking.id, claim, lines)

    def _read(self, location: Location, name: str) -> bytes:
        # A gateway takes a minute to find that it lacks a bundle.
        if location in self._unreachable:
            raise self._unreachable[location]
        try:
            return self._source.read(location, name)
        except UnreachableError as error:
            if not (isinstance(error, StatusError) and error.status == HTTPStatus.NOT_FOUND):
                self._unreachable[location] = error
            raise

    def _needs_settling(self, booking: Booking) -> bool:
        if booking.is_lease:
            return self._can_release(self._market.lease(booking))
        return self._can_judge(self._market.rental(booking))

    def _can_release(self, lease: Lease) -> bool:
        booking = lease.booking
        undecided = sum(
            min(booking.end, hour + HOUR) - max(booking.start, hour)
            for hour in _lacking(lease)
            if not self._is_overdue(hour)
        )
        most = charge_down((lease.seconds + undecided) * booking.gpus.bit_count(), booking.rate)
        return not undecided or booking.locked > most - lease.charged

    def _can_judge(self, rental: Rental) -> bool:
        hour = rental.hour(rental.judged)
        has_evidence = self._market.epochs(rental.booking.id, rental.judged, 1) != ["pending"]
        return has_evidence or self._is_overdue(hour) or hour + HOUR > rental.booking.end

    def _is_overdue(self, hour: int) -> bool:
        return self._now >= hour + HOUR + EVIDENCE_WINDOW

    def _keep_bond(self, bond: Bond) -> Iterator[Step]:
        functions, site = self._market.functions, pack_id(self._site)
        if bond.reserved > bond.amount:
            yield from self._send("Shed bookings that have lost their cover", lambda: functions.shed(site))
        if bond.leaving and self._now >= bond.leaves_at:
            yield from self._send("Free what has left the bond", lambda: functions.collectBond(site))
        is_former = bond.since and bond.provider != self._contracts.registry.site(self._site).operator
        if is_former and (not bond.until or (bond.amount > bond.reserved and not bond.leaving)):
            yield from self._send("Evict the former operator's bond", lambda: functions.evictBond(site))

    def _send(self, description: str, make_call: Callable[[], ContractFunction | None]) -> Iterator[Step]:
        try:
            call = make_call()
        except SledgerError as error:
            yield Step(description, error=str(error))
            return
        try:
            if call is not None:
                yield Step(description, hash_of(self._wallet.send(call, description)))
        except RefusedError as error:
            if error.reason not in _OVERTAKEN:
                yield Step(description, error=str(error))


def _lacking(lease: Lease) -> Iterator[int]:
    start, end = lease.booking.start, lease.booking.end
    hours = range(hour_of(start), end, HOUR) if start < end else ()
    return (hour for bit, hour in enumerate(hours) if not lease.hours_proved >> bit & 1)
