"""Finds what machines can collect from their invoices, and plans the transactions that collect it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import NamedTuple

from web3.contract.contract import ContractFunction

from sledger.audit.reading import require_source
from sledger.bundles.attachments import fetch
from sledger.bundles.sources import Source
from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.chain.invoicing import Invoice
from sledger.chain.settlement import spending
from sledger.errors import InputError, SledgerError
from sledger.governance.sending import Plan, in_order
from sledger.protocol.fields import pack_id
from sledger.protocol.invoices import LONGEST_PERIOD, Bill, Power
from sledger.protocol.units import YEAR_10000, count, money

# Each takes about 200,000 gas, and 30,000 more for each further owner.
_GAS_IN_A_TRANSACTION, _GAS_OF_A_CLAIM, _GAS_OF_AN_OWNER = 10_000_000, 230_000, 35_000


class Claim(NamedTuple):
    """`machine_id` is empty for an invoice's tax."""

    machine_id: str
    start: int
    call: ContractFunction
    gas: int
    # Those whom it can pay.
    payees: Collection[str]
    books_a_debt: bool


class Collector:
    """One site's invoices, as they will stand once the plain transfers are swept in."""

    def __init__(self, contracts: Contracts, source: Source | None, site: str) -> None:
        self._contracts, self._invoicing, self._site = contracts, contracts.invoicing, site
        self._source, self._now = source, contracts.node.time()
        self._periods = {each.start: each for each in self._invoicing.periods(site)}
        self._invoices, self._sweeps = self._invoicing.swept(site)
        self._bill = cache(lambda cid: fetch(Bill, require_source(source), site, cid))
        self.pages = cache(self._pages)
        self._power = cache(lambda cid: fetch(Power, require_source(source), site, cid))

    def ready(self) -> list[Invoice]:
        """Those out of their hold that have money to give, or a note to apply."""
        return [
            each
            for each in self._invoices
            if not (each.cancelled or each.is_held(self._now) or self._periods[each.start].is_held(self._now))
            and (
                each.paid > each.drawn
                or each.balance < 0
                or (each.note and each.current.covered < each.drawn)
            )
        ]

    def _pages(self, payee: str | None) -> list[list[Claim]]:
        """Every claim of each machine that pays `payee`, or anyone.

        Debts come first, so that receipts pay them. Then the oldest, so that each period pays its own power.
        """
        found = defaultdict(list)
        for claim in (claim for invoice in self.ready() for claim in self._claims(invoice)):
            found[claim.machine_id].append(claim)
        by_machine = {
            name: sorted(claims, key=lambda each: (not each.books_a_debt, each.start))
            for name, claims in found.items()
            if not payee or any(payee in each.payees for each in claims)
        }
        pages: list[list[Claim]] = []
        for claims in by_machine.values():
            if not pages or sum(each.gas for each in (*pages[-1], *claims)) > _GAS_IN_A_TRANSACTION:
                pages.append([])
            pages[-1] += claims
        return pages

    def foreseen(self, payee: str) -> Iterator[tuple[Claim, int, int]]:
        """Each machine's claims, with what would now be split and how much of it pays for power."""
        for page in self.pages(payee):
            claims = [each for each in page if each.machine_id]
            found = self._invoicing.tried([each.call for each in claims], self._sweeps)
            yield from (
                (claim, received, power) for claim, (received, power) in zip(claims, found, strict=True)
            )

    def pays(self, payee: str) -> bool:
        """Whether collecting would credit it anything. A machine's receipts may all go to power and debts."""
        terms = cache(partial(self._invoicing.settlement.terms, self._site))
        return any(not claim.machine_id for page in self.pages(payee) for claim in page) or any(
            payee in claim.payees
            and (received > power or (power and payee == terms(claim.start).power_payee))
            for claim, received, power in self.foreseen(payee)
        )

    def actions(self, payee: str | None = None) -> list[Action]:
        invoicing, site, pages = self._invoicing, self._site, self.pages(payee)
        actions = [
            Action(f"Take in {count(len(page), 'transfer')} at {site}", invoicing.together(page))
            for page in (self._sweeps[at : at + 20] for at in range(0, len(self._sweeps), 20))
            if pages or not payee
        ]
        claimed = list({each.machine_id for page in pages for each in page} - {""})
        for standing in invoicing.standings(claimed, YEAR_10000).values():
            for former in all_ids(self._contracts, standing.former_id):
                actions += charging(self._contracts, self._source, former)
        for page in pages:
            description = f"Collect {count(len(page), 'part')} of the invoices of {site}"
            actions.append(Action(description, invoicing.together([each.call for each in page])))
        has_spare = any(each.balance < 0 and each.paid > each.drawn for each in self.ready())
        return [*actions, *(self.releases() if pages or (has_spare and not payee) else ())]

    def releases(self) -> Iterator[Action]:
        for invoice in self.ready():
            if invoice.balance < 0:
                call = self._invoicing.invoices.release(pack_id(self._site), invoice.number)
                yield Action(
                    f"Return the credit note's money to the tenant of invoice {invoice.number}", call
                )

    def _claims(self, invoice: Invoice) -> Iterator[Claim]:
        invoicing, site, start = self._invoicing, pack_id(self._site), invoice.start
        bill, terms = self._bill(invoice.current.cid), invoicing.settlement.terms(self._site, start)
        parts = {**bill.parts, "": bill.tax_usdc}
        draws, standings = (
            invoicing.draws(self._site, invoice.number, list(parts)),
            invoicing.standings(list(bill.parts), start),
        )
        for name, part in parts.items():
            draw = draws[name]
            # A tenant gets a credit note's money once each machine has said what it holds under that note.
            is_stale = draw.version_after not in (0, invoice.note + 1)
            can_draw = invoice.received(part) > draw.amount and invoice.paid > invoice.drawn
            if not (is_stale or can_draw):
                continue
            claim = partial(Claim, name, start, books_a_debt=draw.amount > part)
            if not name:
                yield claim(
                    invoicing.invoices.collectTax(site, invoice.number), _GAS_OF_A_CLAIM, [invoice.tax_payee]
                )
            elif name in (power := self._power(self._periods[start].cid)).totals:
                owners, leaves = (
                    standings[name].owners or [terms.owner],
                    (bill.tree.leaf(name), power.tree.leaf(name)),
                )
                call = invoicing.invoices.collect(site, invoice.number, pack_id(name), *leaves)
                payees = {terms.power_payee, terms.fee_payee, *owners}
                yield claim(call, _GAS_OF_A_CLAIM + _GAS_OF_AN_OWNER * len(owners), payees)


def all_ids(contracts: Contracts, machine_id: str) -> Iterator[str]:
    """The machine's id, and each that it had before a move."""
    while machine_id:
        yield machine_id
        machine_id = contracts.invoicing.standings([machine_id], YEAR_10000)[machine_id].former_id


def latest_power(contracts: Contracts, source: Source | None, machine_id: str) -> tuple[Power | None, int]:
    """The newest statement of a machine's power that is out of its hold, and what the machine owes by it."""
    machine, now = contracts.registry.machine(machine_id), contracts.node.time()
    # The chain lets no later period charge a machine that has left.
    last_start = (machine.last_hour or YEAR_10000) + LONGEST_PERIOD
    periods = contracts.invoicing.periods(machine.site)
    periods = [each for each in periods if each.start <= last_start and not each.is_held(now)]
    power = fetch(Power, require_source(source), machine.site, periods[-1].cid) if periods else None
    if not power or machine_id not in power.totals:
        return None, 0
    paid = contracts.invoicing.standings([machine_id], YEAR_10000)[machine_id].power_paid
    return power, max(0, min(power.totals[machine_id], periods[-1].ceiling) - paid)


def charging(contracts: Contracts, source: Source | None, machine_id: str) -> list[Action]:
    """Proves the machine's unpaid power to the chain, unless that has been done."""
    power, owed = latest_power(contracts, source, machine_id)
    standing = contracts.invoicing.standings([machine_id], YEAR_10000)[machine_id]
    if not power or max(0, standing.power_charged - standing.power_paid) == owed:
        return []
    call = contracts.invoicing.payouts.chargePower(
        pack_id(power.site), power.start, pack_id(machine_id), power.tree.leaf(machine_id)
    )
    return [Action(f"Prove the unpaid power of {machine_id}", call)]


def pay_debts(contracts: Contracts, payer: str, source: Source | None, debtor: str) -> Plan:
    """What credit notes have left a machine or a tax payee to give back, and a machine's unpaid power."""
    invoicing, is_payee = contracts.invoicing, len(debtor) > 32
    name, ids = (
        int(debtor, 16).to_bytes(32) if is_payee else pack_id(debtor),
        [] if is_payee else list(all_ids(contracts, debtor)),
    )
    debts = [
        ("power", invoicing.payouts.payPower, pack_id(each), latest_power(contracts, source, each)[1])
        for each in ids
    ]
    debts.append(
        ("credit notes", invoicing.invoices.repay, name, contracts.node.call(invoicing.invoices.debtOf(name)))
    )
    payments = [
        Action(f"Pay {money(amount)} for the {what} of {debtor}", pay(of, amount))
        for what, pay, of, amount in debts
        if amount
    ]
    if not payments:
        raise InputError(
            f"{debtor} owes nothing yet. A debt can be paid from seven days after its period is closed or "
            "its credit note is issued, and a credit note's only after `sledger settlement collect`."
        )
    *approvals, first = spending(
        invoicing.settlement, payer, sum(each[-1] for each in debts), *payments[0][:2]
    )
    proofs = [action for each in ids for action in charging(contracts, source, each)]
    sites = invoicing.sites() if debts[-1][-1] else []
    releases = [action for site in sites for action in Collector(contracts, source, site).releases()]
    return in_order([*proofs, *approvals, first, *payments[1:], *releases], payer)


def withdraw(
    contracts: Contracts,
    sender: str,
    payee: str,
    to: str | None,
    source: Source | None,
    warn: Callable[[str], None],
) -> Plan:
    """Collects for the payee at every site, and takes all its credit. Another sender can only push it."""
    actions: list[Action] = []
    for site in contracts.invoicing.sites() if contracts.has_invoices else ():
        collector = Collector(contracts, source, site)
        try:
            actions += collector.actions(payee) if collector.pays(payee) else []
        except SledgerError as error:
            warn(f"The invoices of {site} hold money that was not collected, and some may be yours. {error}")
    is_collecting = bool(actions)
    for settlement in contracts.settlement.all:
        grows = is_collecting and settlement is contracts.settlement
        if ((amount := settlement.own_credit(payee)) or grows) and (sender == payee or settlement.payouts):
            what = f"{'all the credit' if grows else money(amount)} to {to or payee}"
            call = (
                settlement.functions.withdraw(to or payee)
                if sender == payee
                else settlement.functions.push(payee)
            )
            actions.append(Action(f"Withdraw {what}", call))
    if not actions:
        raise InputError(
            f"{payee} has no credit. A day's receipts are credited by `sledger settlement close`, and an "
            "invoice's can be collected from seven days after its issue."
        )
    return in_order(actions, sender)
