"""Offers and quotes, from the GPUs that both the chain and the launcher have free."""

import hmac
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from threading import Lock

from sledger.chain.contracts import Contracts
from sledger.chain.market import Booking
from sledger.errors import InputError, RefusedError, UnreachableError
from sledger.market import Provider
from sledger.protocol.quotes import Quote, positions_of
from sledger.protocol.signing import Key
from sledger.protocol.units import DAY, count
from sledger.provider.callers import ApiError, DeniedError, NotNowError
from sledger.provider.machines import Machine
from sledger.provider.parts import can_pay
from sledger.wire.node_api import MachineOffer, Quoted, QuoteRequest

_OFFERS_SECONDS = 1


class Sales:
    """`index` gives the price index of each model that has one."""

    def __init__(
        self,
        machines: Mapping[str, Machine],
        agent: Key,
        secret: bytes,
        index: Callable[[], Mapping[str, int]],
    ) -> None:
        self._machines, self._agent, self._secret, self._index = machines, agent, secret, index
        self._offers: tuple[MachineOffer, ...] = ()
        self._offers_at, self._one_listing = float("-inf"), Lock()

    def offers(self, contracts: Contracts) -> tuple[MachineOffer, ...]:
        with self._one_listing:
            if time.monotonic() > self._offers_at + _OFFERS_SECONDS:
                self._offers = tuple(offer for offer, _ in self._free(contracts, 0))
                self._offers_at = time.monotonic()
            return self._offers

    def quote(self, contracts: Contracts, asked: QuoteRequest) -> Quoted:
        """Of the cheapest machine that fits, and among those the fullest, which keeps others whole."""
        terms = contracts.market.terms
        until = contracts.node.present()[1] + terms.ready_timeout + min(asked.seconds, terms.max_duration)
        offer, free = min(
            _fitting(list(self._free(contracts, until)), asked),
            key=lambda each: (each[0].rate_usdc_per_gpu_hour, each[0].free_gpus),
        )
        with _telling_the_caller():
            quote = Provider(contracts, self._agent).quote_lease(
                asked.renter, offer.machine_id, free[: asked.gpus], asked.image, asked.seconds
            )
        quote = replace(quote, salt=self._seal(quote))
        quote = replace(quote, signature=self._agent.sign(quote.digest()))
        return Quoted(quote, offer, quote.issued_at + terms.quote_life)

    def quote_extension(self, contracts: Contracts, lease: Booking, image: str, seconds: int) -> Quote:
        """It has no seal, so that it cannot be used for a new workspace."""
        with _telling_the_caller():
            quote = Provider(contracts, self._agent).quote_lease(
                lease.renter, lease.machine_id, (), image, seconds, extending=lease.id
            )
        if seconds > (left := DAY - (lease.end - lease.start)):
            raise NotNowError(
                f"A lease runs a day at most, so this one can have only {count(left, 'second')} more."
            )
        return quote

    def require_own(self, contracts: Contracts, booking: Booking, quote: Quote) -> None:
        opened = contracts.node.call(contracts.market.leases.functions.leaseOf(quote.digest()))
        if opened != booking.id or not hmac.compare_digest(quote.salt, self._seal(quote)):
            raise DeniedError(f"quote: it is not one of this node's, or did not open lease {booking.id}")

    def _seal(self, quote: Quote) -> bytes:
        """A salt by which the node knows its own quotes without storing them. It needs the secret."""
        drawn = quote.salt[:16]
        return (
            drawn + hmac.digest(self._secret, replace(quote, salt=drawn + bytes(16)).digest(), "sha256")[:16]
        )

    def _free(self, contracts: Contracts, until: int) -> Iterator[tuple[MachineOffer, tuple[int, ...]]]:
        # Its leases would never be reported ready.
        if not can_pay(contracts.node, self._agent.address, 1):
            return
        index = self._index()
        for machine in self._machines.values():
            if machine.refusal or not (inventory := machine.inventory):
                continue
            try:
                listed, unbooked, slots = contracts.market.availability(machine.id, until)
            except RefusedError:
                continue
            held = {gpu for each in inventory.workspaces for gpu in each.gpus}
            free = tuple(gpu for gpu in positions_of(unbooked) if gpu in inventory.gpus and gpu not in held)
            config = machine.config
            offer = MachineOffer(
                machine.id,
                listed.model,
                config.gpu_memory_gib,
                min(len(free), slots),
                config.cores_per_gpu,
                config.memory_mib_per_gpu,
                inventory.images,
                config.internet,
                inventory.simulated,
                listed.rate,
                index.get(listed.model),
            )
            yield offer, free


@contextmanager
def _telling_the_caller() -> Iterator[None]:
    try:
        yield
    except UnreachableError:
        # Its words may name the operator's endpoints.
        raise
    except InputError as error:
        raise ApiError(str(error)) from None
    except RefusedError as error:
        raise NotNowError(str(error)) from None


def _fitting(
    free: list[tuple[MachineOffer, tuple[int, ...]]], asked: QuoteRequest
) -> list[tuple[MachineOffer, tuple[int, ...]]]:
    if not free:
        raise NotNowError("This node has no machine on offer now. Try in a minute, or another node.")
    if not (large := [each for each in free if each[0].gpu_memory_gib >= asked.gpu_memory_gib]):
        most = max(offer.gpu_memory_gib for offer, _ in free)
        raise NotNowError(f"The largest GPU here has {most} GiB. Ask for less memory, or try another node.")
    if not (able := [each for each in large if asked.image in each[0].images]):
        images = sorted({image for offer, _ in large for image in offer.images})
        raise NotNowError(f"There is no image {asked.image!r} for such a GPU. Choose from {images[:50]}.")
    if not (fitting := [each for each in able if each[0].free_gpus >= asked.gpus]):
        most = max(offer.free_gpus for offer, _ in able)
        raise NotNowError(f"No machine has more than {most} of those GPUs free. Ask for fewer, or try later.")
    return fitting
