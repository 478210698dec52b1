"""What renters, providers and anyone else on the market can do."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from web3.contract.contract import ContractFunction
from web3.types import TxReceipt

from sledger.chain.abi import Action, calldata
from sledger.chain.contracts import Contracts
from sledger.chain.fees import MAX_FEE_GWEI
from sledger.chain.market import MAX_NOTICE_HOURS, NOTICE_HOURS, Policy
from sledger.chain.settlement import approvals, require_balance
from sledger.chain.wallet import Wallet
from sledger.errors import InputError, RefusedError, SledgerError
from sledger.governance.sending import Plan, plan_one
from sledger.market.quotes import require_genuine
from sledger.market.vouching import Unvouched, unvouched
from sledger.protocol.fields import keccak, pack_id
from sledger.protocol.quotes import MAX_IMAGE_LENGTH, Quote, mask_of, positions_of
from sledger.protocol.signing import Key, typed_digest
from sledger.protocol.units import HOUR, MAX_RATE, count, dollars, format_time, money
from sledger.system.clock import DEVELOPMENT_CHAINS

_PERMIT_TYPEHASH = keccak(
    b"Permit(address owner,address spender,uint256 value,uint256 nonce,uint256 deadline)"
)
_NOBODY = "0x" + "00" * 20
_LOWEST_FLOOR, _MOST_DISCOUNT_BPS, _MAX_URL_BYTES = 1000, 9000, 200


class Party:
    """Each step is mined before it returns, and one that ended in doubt can be repeated without paying twice.

    With `plan`, steps are only added to that, and need no key.
    """

    def __init__(
        self,
        contracts: Contracts,
        key: Key | Wallet | str,
        *,
        plan: list[Action] | None = None,
        max_fee_gwei: Decimal | int = MAX_FEE_GWEI,
    ) -> None:
        self.contracts, self.market = contracts, contracts.market
        self.address = key if isinstance(key, str) else key.address
        self._plan = plan
        self._key = (
            Wallet(contracts.node, key, max_fee_gwei=Decimal(max_fee_gwei)) if isinstance(key, Key) else key
        )

    def deposit(self, amount: int, *, permit: bool = False) -> None:
        """With `permit`, in one transaction if the token takes it. Otherwise it first approves the amount."""
        node, token = self.contracts.node, self.contracts.settlement.token()
        _require_some(amount)
        self.market.require_current()
        description = f"Deposit {money(amount)}"
        if self._done_before(description):
            return
        require_balance(node, token, self.address, amount)
        if permit and (signed := self._permit(amount)):
            self._do(
                description, self.market.functions.depositWithPermit(amount, *signed), purpose=description
            )
            return
        needed = approvals(node, token, self.address, self.market.contract.address, "the vault", amount)
        for each in needed:
            self._do(each.description, each.call, builds=each.builds_on_the_last, part_of=description)
        self._do(description, self.market.functions.deposit(amount), builds=bool(needed), purpose=description)

    def withdraw(self, amount: int | None = None, to: str | None = None) -> None:
        """By default all that is not locked, to the party's own address."""
        if self._done_before(purpose := f"Withdraw {amount} to {to}"):
            return
        if amount is None and not (amount := self.market.balance(self.address).free):
            raise InputError(f"{self.address} has nothing in the vault that is not locked.")
        _require_some(amount)
        to = to or self.address
        self._do(
            f"Withdraw {money(amount)} to {to}",
            self.market.functions.withdraw(amount, to),
            purpose=purpose,
            takes_out=True,
        )

    def end_lease(self, lease_id: int) -> None:
        self._do(f"End lease {lease_id}", self.market.leases.functions.end(lease_id))

    def stop_charge(self, lease_id: int) -> None:
        """Ends the lease unless it is over. The other party may be ending it at the same moment."""

        def needs_ending() -> bool:
            return self.market.lease(lease_id).state == "waiting" or self.market.has_time_left(lease_id)

        if needs_ending():
            try:
                self.end_lease(lease_id)
            except SledgerError:
                if needs_ending():
                    raise

    def expire_lease(self, lease_id: int) -> None:
        self._do(f"Expire lease {lease_id}", self.market.leases.functions.expire(lease_id))

    def _do(
        self,
        description: str,
        call: ContractFunction,
        *,
        builds: bool = False,
        purpose: str = "",
        part_of: str = "",
        takes_out: bool = False,
    ) -> TxReceipt | None:
        if not takes_out:
            self.market.require_current()
        if self._plan is None:
            purpose = "" if part_of else purpose or f"{call.address} {calldata(call)}"
            return self._wallet().send(call, description, purpose, part_of=part_of)
        self._plan.append(Action(description, call, builds))
        return None

    def _done_before(self, purpose: str) -> TxReceipt | None:
        """For a step whose transactions depend on the state that it changes."""
        if self._plan is None and (earlier := self._wallet().resume(purpose)):
            self._wallet().forget(earlier.receipt)
            return earlier.receipt
        return None

    def _wallet(self) -> Wallet:
        if isinstance(self._key, str):
            raise InputError("This needs a key's signature, which a Safe cannot give. Use a keystore.")
        return self._key

    def _permit(self, amount: int) -> tuple[int, int, bytes, bytes] | None:
        node, token = self.contracts.node, self.contracts.settlement.token().functions
        try:
            separator, nonce = node.call(token.DOMAIN_SEPARATOR()), node.call(token.nonces(self.address))
        except RefusedError:
            raise InputError("This stablecoin does not support permits. Deposit without --permit.") from None
        deadline, parties = node.time() + HOUR, (int(self.address, 16), int(self.market.contract.address, 16))
        digest = typed_digest(separator, _PERMIT_TYPEHASH, *parties, amount, nonce, deadline)
        signature = self._wallet().key.sign(digest)
        signed = deadline, signature[64], signature[:32], signature[32:64]
        try:
            node.call(token.permit(self.address, self.market.contract.address, amount, *signed))
        except RefusedError:
            # USDC asks an account that has code, as under EIP-7702, to judge the signature itself.
            return None
        return signed


class Provider(Party):
    """Its agent can quote, report readiness and end bookings."""

    def add_bond(self, site: str, amount: int) -> None:
        """From the free balance in the vault. The first also vouches for the site's keys."""
        self.market.require_current()
        if self._done_before(purpose := f"Add {amount} to the bond of {site}"):
            return
        description, keys = f"Add {money(amount)} to the bond of {site}", Unvouched({}, None, 0)
        if not self.market.bond(site, self.address).since:
            keys = unvouched(self.contracts, site, self.address)
            custodian = f"its custodian key {keys.custodian_key} and " if keys.custodian_key else ""
            description += f", and vouch for {custodian}its meter keys"
        call = self.market.functions.addBond(
            pack_id(site), amount, keys.custodian_key or _NOBODY, keys.revision
        )
        self._do(description, call, purpose=purpose)

    def vouch(self, site: str, keys: Unvouched | None = None) -> None:
        """For the keys that `unvouched` gave, or for whichever the Registry lists now."""
        keys = keys or unvouched(self.contracts, site, self.address)
        call = self.market.require_current().functions.vouch(
            pack_id(site), self.address, keys.custodian_key or _NOBODY, keys.revision
        )
        self._do(f"Vouch for the keys of {site}", call)

    def disown(self, site: str, key: str) -> None:
        call = self.market.require_current().functions.disown(pack_id(site), key)
        self._do(f"Stop answering for new posts of {key}", call)

    def unbond(self, site: str, amount: int | None = None) -> None:
        """By default all that no booking reserves."""
        if self._done_before(purpose := f"Unbond {amount} of {site}"):
            return
        bond = self.market.bond(site, self.address if self.market.is_current else None)
        amount = bond.amount - bond.reserved if amount is None else amount
        if amount <= 0:
            raise InputError(f"There is nothing to unbond. See `sledger bond show {site}`.")
        call = self.market.functions.unbond(pack_id(site), amount)
        self._do(
            f"Start the cool-down of {money(amount)} of the bond of {site}",
            call,
            purpose=purpose,
            takes_out=True,
        )

    def collect_bond(self, site: str) -> None:
        """The party's own, or else that of the site's latest provider."""
        if self._done_before(purpose := f"Collect the bond of {site}"):
            return
        market = self.market
        bonds = [market.bond(site, each) for each in ([self.address, None] if market.is_current else [None])]
        if not (bond := next((each for each in bonds if each.leaving), None)):
            raise InputError(f"Nothing is leaving the bond of {site}. `sledger bond unbond` starts that.")
        self._do(
            f"Free {money(bond.leaving)} of the bond of {site}",
            market.collecting(site, bond),
            takes_out=True,
            purpose=purpose,
        )

    def evict_bond(self, site: str) -> None:
        """That of the latest provider that no longer operates the site."""
        operator = self.contracts.registry.site(site).operator
        former = [each for each in self.market.providers(site) if each != operator]
        call = self.market.functions.evictBond(pack_id(site), former[-1] if former else _NOBODY)
        self._do(f"Evict the former operator's bond from {site}", call)

    def set_agent(self, site: str, agent: str | None) -> None:
        call = self.market.functions.setAgent(pack_id(site), agent or _NOBODY)
        self._do(f"Make {agent or 'nobody'} the agent of {site}", call)

    def set_offer(
        self,
        site: str,
        model: str,
        policy: Policy,
        rate: int = 0,
        *,
        notice_hours: int | None = None,
        node_url: str | None = None,
    ) -> None:
        """`rate` is where a moving rate starts. Zero keeps the present one, or starts from the floor.

        The offer keeps its notice and its URL unless they are given. A new one has a day's notice and no URL.
        """
        self.market.require_current()
        earlier = self.market.offer_of(site, self.address, model)
        kept_notice, kept_url = self.market.details(earlier) if earlier else (NOTICE_HOURS, "")
        notice_hours = kept_notice if notice_hours is None else notice_hours
        node_url = kept_url if node_url is None else node_url
        if not 0 <= notice_hours <= MAX_NOTICE_HOURS or len(node_url.encode()) > _MAX_URL_BYTES:
            raise InputError(
                f"A notice can be {MAX_NOTICE_HOURS} hours at most, and a node's URL {_MAX_URL_BYTES} bytes."
            )
        models = {machine.model for machine in self.contracts.registry.machines(site).values()}
        if model not in models:
            raise InputError(f"{site} has no machine of the model {model!r}. It has {sorted(models)[:20]}.")
        if not _LOWEST_FLOOR <= policy.floor <= policy.ceiling:
            raise InputError(f"The floor must be at least {money(_LOWEST_FLOOR)}, and not above the ceiling.")
        if rate and not policy.floor <= rate <= policy.ceiling:
            raise InputError("The rate must lie between the floor and the ceiling.")
        if not policy.day_discount_bps <= policy.week_discount_bps <= _MOST_DISCOUNT_BPS:
            raise InputError("The week's discount must be at least the day's, and at most 90%.")
        call = self.market.functions.setOffer(pack_id(site), model, rate, policy, notice_hours, node_url)
        self._do(f"Offer {count(policy.capacity, 'GPU')} of {site}", call)

    def quote_lease(
        self,
        renter: str,
        machine_id: str,
        gpus: int | Sequence[int],
        image: str,
        seconds: int,
        rate: int | None = None,
        *,
        extending: int | None = None,
    ) -> Quote:
        """By default at the offer's rate. It sends nothing, and reserves nothing.

        If it is `extending` a lease, it is for that lease's GPUs, whatever `gpus` says.
        """
        market, node, key = self.market, self.contracts.node, self._wallet().key
        terms, (_, now) = market.terms, node.present()
        if not 0 < seconds <= terms.max_duration:
            raise InputError(
                f"A lease lasts at most {terms.max_duration:,} seconds. For longer, book a rental."
            )
        if len(image) > MAX_IMAGE_LENGTH or not image.isprintable():
            raise InputError(f"An image's name is one line of at most {MAX_IMAGE_LENGTH:,} characters.")
        market.require_current()
        held = None if extending is None else market.lease(extending).booking
        if held and (held.renter, held.machine_id) != (renter, machine_id):
            raise InputError(
                f"Lease {held.id} is on {held.machine_id}, for {held.renter}. Give that machine and --renter."
            )
        offer, free, slots = market.availability(
            machine_id, (held.end if held else now + terms.ready_timeout) + seconds
        )
        if not node.call(market.functions.speaksFor(offer.id, key.address)):
            raise InputError(
                f"{key.address} is not the provider of {offer.site} or its agent. Use one of those keys."
            )

        rate = offer.rate if rate is None else rate
        positions = positions_of(held.gpus) if held else _choose_gpus(machine_id, gpus, free, slots)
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
                f"This lease would lock {money(quote.escrow)}, but one quote must lock from {money(1)} to "
                f"{money(terms.max_escrow)}. Change the time, the GPUs or the rate."
            )
        quote = replace(quote, max_cost_usdc=quote.escrow)
        return replace(quote, signature=key.sign(quote.digest()))

    def report_ready(self, lease_id: int) -> None:
        """Says that the GPUs, the price and the access path have been checked, and starts the billing."""
        self._do(f"Report lease {lease_id} ready", self.market.leases.functions.reportReady(lease_id))

    def end_rental(self, rental_id: int) -> None:
        """At once. The bond pays the renter the penalty for the notice period."""
        self._do(f"End rental {rental_id}", self.market.rentals.functions.end(rental_id))


class Renter(Party):
    def open_lease(self, quote: Quote, *, purpose: str = "") -> int:
        """Escrows the quote's greatest cost, and gives the lease's id."""
        if earlier := self._done_before(purpose := purpose or f"Open {quote.digest().hex()}"):
            return self._booked(earlier)
        self.market.require_current()
        require_genuine(self.contracts, quote)
        call = self.market.leases.functions.open((quote.renter, *quote.signed_values()), quote.signature)
        return self._booked(
            self._do(f"Lease {quote.machine_id}, with {money(quote.escrow)} in escrow", call, purpose=purpose)
        )

    def extend_lease(self, lease_id: int, quote: Quote, *, purpose: str = "") -> None:
        """Adds the quote's time to the running lease, at the quote's rate."""
        self.market.require_current()
        if self._done_before(purpose := purpose or f"Extend with {quote.digest().hex()}"):
            return
        require_genuine(self.contracts, quote)
        signed = (quote.renter, *quote.signed_values()), quote.signature
        description = f"Extend lease {lease_id}, with {money(quote.escrow)} more in escrow"
        self._do(description, self.market.leases.functions.extend(lease_id, *signed), purpose=purpose)

    def book(self, machine_id: str, gpus: int | Sequence[int], hours: int, max_total: int) -> int:
        """Locks the price of a term from the next whole hour, and gives the rental's id."""
        purpose = f"Book {gpus} of {machine_id} for {hours} hours, at up to {max_total}"
        if earlier := self._done_before(purpose):
            return self._booked(earlier)
        quote = self.market.quote_rental(machine_id, 1, hours)
        chosen = _choose_gpus(machine_id, gpus, quote.free_gpus, quote.free_slots)
        notice_hours, _ = self.market.details(self.market.availability(machine_id, quote.end)[0])
        call = self.market.rentals.functions.book(
            pack_id(machine_id), mask_of(chosen), hours, max_total, quote.start, notice_hours
        )
        what = f"{count(len(chosen), 'GPU')} of {machine_id} for {count(hours, 'hour')}"
        what += f" from {format_time(quote.start)}, with {count(notice_hours, 'hour')} of notice"
        return self._booked(self._do(f"Book {what}, at up to {money(max_total)}", call, purpose=purpose))

    def extend_rental(self, rental_id: int, hours: int, max_total: int) -> None:
        """Adds a term at today's rate, and locks its price."""
        description = f"Extend rental {rental_id} by {count(hours, 'hour')}, at up to {money(max_total)}"
        self._do(description, self.market.rentals.functions.extend(rental_id, hours, max_total))

    def cancel_rental(self, rental_id: int) -> None:
        """It ends once its notice has run, and the price of the rest is released at once."""
        self._do(f"Cancel rental {rental_id}", self.market.rentals.functions.cancel(rental_id))

    def _booked(self, receipt: TxReceipt | None) -> int:
        return self.market.booked_in(receipt) if receipt else 0


class Step(NamedTuple):
    """What a keeper or a challenger did. With no transaction and no error, there was nothing to send."""

    description: str
    transaction: str | None = None
    error: str | None = None


def _require_some(amount: int) -> None:
    if amount <= 0:
        raise InputError("The amount must be above zero.")


def _choose_gpus(machine_id: str, gpus: int | Sequence[int], free: int, slots: int) -> tuple[int, ...]:
    """`gpus` is their positions, or how many of the first that are free."""
    chosen = positions_of(free)[:gpus] if isinstance(gpus, int) else tuple(sorted(set(gpus)))
    wanted = gpus if isinstance(gpus, int) else len(chosen)
    if not (0 < wanted <= slots and set(chosen) <= set(positions_of(free))):
        raise InputError(
            f"{machine_id} has {count(slots, 'GPU')} on offer now, and its free positions are "
            f"{list(positions_of(free))}. Ask for those, or try another machine."
        )
    return chosen


def plan_mint(contracts: Contracts, account: str, amount: int) -> Plan:
    if contracts.deployment.chain_id not in DEVELOPMENT_CHAINS:
        raise InputError("This is not a development chain, so it has no test token.")
    call = contracts.settlement.token().functions.mint(account, amount)
    return plan_one(f"Mint {dollars(amount):,} test dollars", call, account)
