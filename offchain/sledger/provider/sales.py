"""Offers and quotes, from the GPUs that both the chain and the launcher have free."""

import time
from collections.abc import Callable, Iterator, Mapping
from threading import Lock

from sqlalchemy import func, select

from sledger.chain.contracts import Contracts
from sledger.chain.market.values import Booking
from sledger.errors import InputError, RefusedError
from sledger.market import Provider
from sledger.protocol.codec import decode, encode
from sledger.protocol.node_api import MachineOffer, Quoted, QuoteRequest
from sledger.protocol.quotes import Quote, mask_of, positions_of
from sledger.protocol.signing import Key
from sledger.protocol.units import MINUTE
from sledger.provider.database import quotes, workspaces
from sledger.provider.errors import ApiError, NotNowError, TooManyError
from sledger.provider.machines import Machine
from sledger.provider.watch import workspace_name
from sledger.system.sql import Store

_MOST_QUOTES, _MOST_QUOTES_A_RENTER = 100_000, 200
_OFFERS_SECONDS = 1


class Sales:
    """`index` gives the price index of each model that has one."""

    def __init__(
        self,
        store: Store,
        machines: Mapping[str, Machine],
        agent: Key,
        index: Callable[[], Mapping[str, int]],
    ) -> None:
        self._store, self._machines, self._agent, self._index = store, machines, agent, index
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
        try:
            quote = Provider(contracts, self._agent).quote_lease(
                asked.renter, offer.machine_id, free[: asked.gpus], asked.image, asked.seconds
            )
        except InputError as error:
            raise ApiError(str(error)) from None
        self._remember(
            quote, forget_before=quote.issued_at - terms.quote_life - terms.ready_timeout - 5 * MINUTE
        )
        return Quoted(quote, offer, quote.issued_at + terms.quote_life)

    def take_on(self, contracts: Contracts, booking: Booking) -> None:
        """Gives the lease a workspace if one of this node's quotes opened it."""
        with self._store.reading() as db:
            if db.scalar(select(workspaces.c.name).filter_by(name=workspace_name(booking))):
                return
            issued = db.scalars(
                select(quotes.c.quote).filter_by(renter=booking.renter).order_by(quotes.c.issued_at.desc())
            ).all()
        for stored in issued:
            quote = decode(Quote, stored, self._store.name)
            if (quote.machine_id, mask_of(quote.gpus)) != (booking.machine_id, booking.gpus):
                continue
            if contracts.node.call(contracts.market.leases.functions.leaseOf(quote.digest())) == booking.id:
                with self._store.changing() as db:
                    row = {"name": workspace_name(booking), "image": quote.image, "quote": stored}
                    db.execute(workspaces.insert().prefix_with("OR IGNORE"), row)
                return

    def _free(self, contracts: Contracts, until: int) -> Iterator[tuple[MachineOffer, tuple[int, ...]]]:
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

    def _remember(self, quote: Quote, forget_before: int) -> None:
        with self._store.changing() as db:
            db.execute(quotes.delete().where(quotes.c.issued_at < forget_before))
            counted = select(func.count()).select_from(quotes)
            of_renter = db.execute(counted.filter_by(renter=quote.renter)).scalar_one()
            if of_renter >= _MOST_QUOTES_A_RENTER or db.execute(counted).scalar_one() >= _MOST_QUOTES:
                raise TooManyError("Too many quotes were asked for lately. Try again in twenty minutes.")
            row = {"digest": quote.digest(), "renter": quote.renter, "issued_at": quote.issued_at}
            db.execute(quotes.insert(), row | {"quote": encode(quote)})


def _fitting(
    free: list[tuple[MachineOffer, tuple[int, ...]]], asked: QuoteRequest
) -> list[tuple[MachineOffer, tuple[int, ...]]]:
    if not free:
        raise NotNowError("This node has no machine on offer now. Try later, or another node.")
    if not (large := [each for each in free if each[0].gpu_memory_gib >= asked.gpu_memory_gib]):
        most = max(offer.gpu_memory_gib for offer, _ in free)
        raise NotNowError(f"The largest GPU here has {most} GiB. Ask for less memory, or try another node.")
    if not (able := [each for each in large if asked.image in each[0].images]):
        images = sorted({image for offer, _ in large for image in offer.images})
        raise NotNowError(f"There is no image {asked.image!r} for such a GPU. Choose from {images[:50]}.")
    if not (fitting := [each for each in able if each[0].free_gpus >= asked.gpus]):
        most = max(offer.free_gpus for offer, _ in able)
        raise NotNowError(
            f"The most such GPUs that one machine has free is {most}. Ask for fewer, or try later."
        )
    return fitting
