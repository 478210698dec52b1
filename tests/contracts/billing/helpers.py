"""Plays a site's issuer and its tenants, and keeps the trees that a collection needs."""

from collections import namedtuple

from sledger.protocol.fields import keccak
from sledger.protocol.invoices import HOLD, Amounts
from sledger.protocol.units import DAY
from tests.contracts.calls import now, plain, refusal
from tests.contracts.helpers import CID, MACHINE_IDS, TENANT_REF, address_for, mine_at, pack

USD = 10**6
WHOLE = 1_000_000
MONTH = NOTICE = 30 * DAY
NEVER = 2**40 - 1
M1, M2, M3 = MACHINE_IDS
# The other site's machine, and one that is not enrolled.
FAR, NEW = "sled-8", "sled-9"
OTHER_REF = keccak(b"other tenant")
OWNER, POWER, FEE, TAX = map(address_for, ("owner", "power", "fee", "tax"))


Invoice = namedtuple("Invoice", "start paid drawn current last_unheld versions cancelled ref tax_payee")


def wait(seconds):
    mine_at(now() + seconds)


def bill(parts, tax=0, total=None):
    tree = Amounts(parts)
    return sum(parts.values()) + tax if total is None else total, tax, tree.count, tree.root, CID


class Books:
    """One site's. Its periods are of 30 days, and an invoice is for the latest unless another is named."""

    def __init__(self, world, site, machines, issuer, payer):
        self.payouts, self.invoices, self.dollar = world.payouts, world.invoices, world.dollar
        self.site, self.machines, self.issuer, self.payer = site, machines, issuer, payer
        self.start, self.powers, self.parts, self.starts = world.start - MONTH, {}, {}, {}

    def close(self, costs=None, start=None):
        """The next period, once it has ended, or the one that starts then again."""
        if start is None:
            start = self.start = self.start + MONTH
            if now() < start + MONTH:
                mine_at(start + MONTH)
        tree = self.powers[start] = Amounts(dict.fromkeys(self.machines, 0) | (costs or {}))
        closing = start, start + MONTH, tree.root, tree.count, CID
        return self.payouts.closePeriod(self.site, *closing, sender=self.issuer)

    def issue(self, parts, tax=0, *, ref=TENANT_REF, total=None):
        if not self.powers:
            self.close()
        number = len(self.parts) + 1
        self.parts[number], self.starts[number] = parts, self.start
        return self.invoices.issue(
            self.site, number, ref, self.start, bill(parts, tax, total), sender=self.issuer
        )

    def amend(self, number, parts, tax=0):
        self.parts[number], note = parts, self.invoice(number).versions
        return self.invoices.amend(self.site, number, note, bill(parts, tax), sender=self.issuer)

    def pay(self, number, amount):
        return self.invoices.pay(self.site, number, amount, sender=self.payer)

    def paid_invoice(self, parts, tax=0, *, ref=TENANT_REF):
        """Paid in full, and past its hold."""
        self.issue(parts, tax, ref=ref)
        self.pay(len(self.parts), sum(parts.values()) + tax)
        wait(HOLD)

    def sweep(self, amount):
        self.dollar.transfer(self.deposit(), amount, sender=self.payer)
        return self.invoices.sweep(self.site, TENANT_REF, sender=self.payer)

    def collection(self, number, machine):
        """The arguments of `collect`."""
        leaves = Amounts(self.parts[number]).leaf(machine), self.powers[self.starts[number]].leaf(machine)
        return self.site, number, pack(machine), *leaves

    def collect(self, number, *machines):
        for machine in machines:
            receipt = self.invoices.collect(*self.collection(number, machine), sender=self.payer)
        return receipt

    def collect_refusal(self, number, machine):
        return refusal(self.invoices.collect, *self.collection(number, machine))

    def charge(self, machine, start=None):
        start = start or self.start
        leaf = self.powers[start].leaf(machine)
        return self.payouts.chargePower(self.site, start, pack(machine), leaf, sender=self.payer)

    def release(self, number):
        return self.invoices.release(self.site, number, sender=self.payer)

    def invoice(self, number):
        return Invoice(*plain(self.invoices.getInvoice(self.site, number))[0])

    def paid(self):
        return [self.invoice(number).paid for number in self.parts]

    def credit(self, ref=TENANT_REF):
        return self.invoices.getAccount(self.site, ref)[0].credit

    def deposit(self):
        return self.invoices.getAccount(self.site, TENANT_REF)[1]

    def standing(self, machine, start=None):
        return self.payouts.getStandings([pack(machine)], start or self.start)[0]

    def owners(self, machine, start):
        return list(plain(self.standing(machine, start).owners))

    def received(self, *machines):
        return [self.standing(machine).received for machine in machines]

    def debt(self, machine):
        return self.invoices.debtOf(pack(machine))
