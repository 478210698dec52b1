"""A provider's steps. Its agent can quote, report readiness and end leases."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from sledger.chain.market import Policy
from sledger.errors import InputError
from sledger.market.party import Party, choose_gpus
from sledger.protocol.fields import pack_id
from sledger.protocol.quotes import MAX_IMAGE_LENGTH, Quote
from sledger.protocol.units import MAX_RATE, count, money

_NOBODY = "0x" + "00" * 20
_LOWEST_FLOOR, _MOST_DISCOUNT_BPS = 1000, 9000


class Provider(Party):
    def add_bond(self, site: str, amount: int) -> None:
        """From the free balance in the vault."""
        self._do(
            f"Add {money(amount)} to the bond of {site}", self.market.functions.addBond(pack_id(site), amount)
        )

    def unbond(self, site: str, amount: int | None = None) -> None:
        """By default all that no booking reserves."""
        bond = self.market.bond(site)
        if bond.until and bond.provider != self.contracts.registry.site(site).operator:
            raise InputError(f"The bond of {site} is evicted, and leaves by `sledger bond evict`.")
        amount = bond.amount - bond.reserved if amount is None else amount
        if amount <= 0:
            raise InputError(f"There is nothing to unbond. See `sledger bond show {site}`.")
        call = self.market.functions.unbond(pack_id(site), amount)
        self._do(f"Start the cool-down of {money(amount)} of the bond of {site}", call)

    def collect_bond(self, site: str) -> None:
        if not (leaving := self.market.bond(site).leaving):
            raise InputError(f"Nothing is leaving the bond of {site}. `sledger bond unbond` starts that.")
        self._do(
            f"Free {money(leaving)} of the bond of {site}", self.market.functions.collectBond(pack_id(site))
        )

    def evict_bond(self, site: str) -> None:
        self._do(
            f"Evict the former operator's bond from {site}", self.market.functions.evictBond(pack_id(site))
        )

    def set_agent(self, site: str, agent: str | None) -> None:
        call = self.market.functions.setAgent(pack_id(site), agent or _NOBODY)
        self._do(f"Make {agent or 'nobody'} the agent of {site}", call)

    def set_offer(self, site: str, model: str, policy: Policy, rate: int = 0) -> None:
        """`rate` is where a moving rate starts. Zero keeps the present one, or starts from the floor."""
        models = {machine.model for machine in self.contracts.registry.machines(site).values()}
        if model not in models:
            raise InputError(f"{site} has no machine of the model {model!r}. It has {sorted(models)[:20]}.")
        if not _LOWEST_FLOOR <= policy.floor <= policy.ceiling:
            raise InputError(f"The floor must be at least {money(_LOWEST_FLOOR)}, and not above the ceiling.")
        if rate and not policy.floor <= rate <= policy.ceiling:
            raise InputError("The rate must lie between the floor and the ceiling.")
        if not policy.day_discount_bps <= policy.week_discount_bps <= _MOST_DISCOUNT_BPS:
            raise InputError("The week's discount must be at least the day's, and at most 90%.")
        call = self.market.functions.setOffer(pack_id(site), model, rate, policy)
        self._do(f"Offer {count(policy.capacity, 'GPU')} of {site}", call)

    def quote_lease(
        self,
        renter: str,
        machine_id: str,
        gpus: int | Sequence[int],
        image: str,
        seconds: int,
        rate: int | None = None,
    ) -> Quote:
        """By default at the offer's rate. It sends nothing, and reserves nothing."""
        market, node, key = self.market, self.contracts.node, self._own_key()
        terms, (_, now) = market.terms, node.present()
        if not 0 < seconds <= terms.max_duration:
            raise InputError(
                f"A lease lasts at most {terms.max_duration:,} seconds. For longer, there are rentals."
            )
        if len(image) > MAX_IMAGE_LENGTH or not image.isprintable():
            raise InputError(f"An image's name is one line of at most {MAX_IMAGE_LENGTH:,} characters.")
        offer, free, slots = market.availability(machine_id, now + terms.ready_timeout + seconds)
        if not node.call(market.functions.speaksFor(offer.id, key.address)):
            raise InputError(
                f"{key.address} is not the provider of {offer.site} or its agent. Use one of those keys."
            )

        rate, positions = offer.rate if rate is None else rate, choose_gpus(machine_id, gpus, free, slots)
        where = self.contracts.deployment.chain_id, market.leases.address
        quote = Quote(
            1,
            *where,
            renter,
            machine_id,
            positions,
            image,
            rate,
            seconds,
            0,
            now,
            secrets.token_bytes(32),
            b"",
        )
        if rate > MAX_RATE or not 0 < quote.escrow <= terms.max_escrow:
            raise InputError(
                f"It would escrow {money(quote.escrow)}, and a lease escrows from {money(1)} to "
                f"{money(terms.max_escrow)}. Change the time, the GPUs or the rate."
            )
        quote = replace(quote, max_cost_usdc=quote.escrow)
        return replace(quote, signature=key.sign(quote.digest()))

    def report_ready(self, lease_id: int) -> None:
        """Says that the GPUs, the price and the access path have been checked, and starts the billing."""
        self._do(f"Report lease {lease_id} ready", self.market.leases.functions.reportReady(lease_id))
