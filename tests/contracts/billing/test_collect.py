from random import Random

import pytest

from sledger.protocol.fields import ZERO_HASH, keccak
from sledger.protocol.invoices import HOLD, Amounts, split
from sledger.protocol.signing import abi_words
from sledger.protocol.tree import Tree
from sledger.protocol.units import DAY
from tests.contracts.billing.helpers import (
    FAR,
    FEE,
    M1,
    M2,
    M3,
    MONTH,
    NEW,
    OTHER_REF,
    OWNER,
    POWER,
    TAX,
    USD,
    WHOLE,
    bill,
    wait,
)
from tests.contracts.calls import events, now, plain, refusal
from tests.contracts.helpers import (
    CID,
    OTHER_SITE,
    SITE,
    TENANT_REF,
    Enrolment,
    address_for,
    logged,
    mine_at,
    pack,
)


def test_collect__the_worked_month__pays_each_owner_its_figure(
    registry, settlement, dollar, governance, books, own, credits
):
    a, b, c = map(address_for, "ABC")
    m4, m5, m6 = added = ["sled-4", "sled-5", "sled-6"]
    registry.enrolMachines(SITE, [Enrolment(pack(name)) for name in added], sender=governance)
    for machine, owner in {M1: a, M2: a, M3: b, m4: b, m5: c}.items():
        own(machine, (owner, WHOLE))
    own(m6, (a, 600_000), (c, 400_000))
    books.close(dict.fromkeys([M1, M2, M3, m4, m6], 9_600_000) | {m5: 2_400_000})
    books.issue(dict.fromkeys([M1, M2, M3], 364_800_000))
    books.issue({m4: 537_600_000, m6: 268_800_000}, ref=OTHER_REF)
    books.sweep(1200 * USD)
    books.pay(2, 403_200_000)
    wait(HOLD)

    books.collect(1, M1, M2, M3)
    books.collect(2, m4, m6)

    assert credits(a, b, c, POWER, OWNER) == [706_752_000, 552_960_000, 44_928_000, 48 * USD, 0]
    for payee in (a, b, c, POWER, FEE):
        settlement.push(payee, sender=governance)
    assert dollar.balanceOf(settlement) == books.credit() == 105_600_000


def test_collect__paid_in_full__pays_power_then_the_fee_then_the_owner(invoices, books, credits, start):
    books.close({M1: 20 * USD})
    books.paid_invoice({M1: 100 * USD, M2: 300 * USD})
    assert plain(invoices.collect.call(*books.collection(1, M1))) == (100 * USD, 20 * USD)

    receipt = books.collect(1, M1)

    assert logged(receipt) == [
        ("Collected", SITE, pack(M1), start, 20 * USD, 8 * USD),
        ("OwnerCredited", SITE, pack(M1), OWNER, 72 * USD),
    ]
    books.collect(1, M1)
    assert credits() == [20 * USD, 8 * USD, 72 * USD]
    assert plain(books.standing(M1)) == (100 * USD, 20 * USD, 20 * USD, 20 * USD, ZERO_HASH, ())
    assert plain(invoices.getDraws(SITE, 1, [pack(M1), pack(M2)])) == ((100 * USD, 100 * USD, 1), (0, 0, 0))


def test_collect__another_tenant_has_paid__gives_nothing_of_that(books, credits):
    books.issue({M1: 100 * USD})
    books.paid_invoice({M1: 1 * USD, M2: 50 * USD}, ref=OTHER_REF)

    books.collect(1, M1)

    assert credits() == [0, 0, 0]


@pytest.mark.parametrize("instalments", [[1001], [1, 1000], [6, 333, 1, 661]])
def test_collect__in_instalments__rounds_as_one_payment_would(books, own, credits, alice, bob, instalments):
    own(M1, (alice, 333_333), (bob, 666_667))
    books.close({M1: 100})
    books.issue({M1: 1000, M2: 2000})
    wait(HOLD)

    for amount in instalments:
        books.pay(1, amount)
        books.collect(1, M1)

    assert credits(POWER, FEE, alice, bob) == [100, 23, 69, 141]


@pytest.mark.parametrize("count", [1, 2, 3, 7, 100])
def test_collect__any_shares__splits_as_the_package_does(books, own, credits, count):
    dice = Random(count)
    spare = WHOLE - count * WHOLE // 100
    cuts = [0, *sorted(dice.randint(0, spare) for _ in range(count - 1)), spare]
    shares = [WHOLE // 100 + cuts[n + 1] - cuts[n] for n in range(count)]
    owners = [address_for(f"owner {n}") for n in range(count)]
    own(M1, *zip(owners, shares, strict=True))
    books.issue({M1: 2**64 - 1})
    wait(HOLD)
    paid, credited = 0, [0] * count

    for bits in (3, 12, 35, 63):
        amount = dice.getrandbits(bits) + 1
        books.pay(1, amount)
        gains = [each[-1] for each in events(books.collect(1, M1), "OwnerCredited")]
        paid, credited = paid + amount, [sum(pair) for pair in zip(credited, gains, strict=True)]
        assert credited == split(paid - paid // 10, shares)

    assert credits(owners[0], owners[-1]) == [credited[0], credited[-1]]


def test_collect__parts_exceed_the_total__pays_out_no_more_than_came_in(books):
    books.paid_invoice({M3: 500 * USD})
    books.issue({M1: 80 * USD, M2: 80 * USD}, total=100 * USD)
    books.pay(2, 100 * USD)
    wait(HOLD)

    books.collect(2, M1, M2)

    assert books.received(M1, M2) == [80 * USD, 20 * USD]


def test_collect__within_seven_days_of_issue__reverts(invoices, books):
    books.close()
    wait(DAY)
    books.issue({M1: USD}, USD)
    until = now() + HOLD
    mine_at(until - 1)

    assert books.collect_refusal(1, M1) == ("InvoiceHeld", 1, until)
    for method in (invoices.collectTax, invoices.release):
        assert refusal(method, SITE, 1) == ("InvoiceHeld", 1, until)
        assert refusal(method, SITE, 2) == ("NoInvoice", SITE, 2)
    mine_at(until)
    assert books.collect_refusal(1, M1) is None


def test_collect__leaf_is_not_the_machines__reverts(invoices, books):
    books.close({M1: USD})
    books.paid_invoice({M1: 100 * USD, M2: 200 * USD, "": USD})
    *_, part, power = books.collection(1, M1)
    *_, others_part, others_power = books.collection(1, M2)

    for machine, *leaves in [
        (M1, (part[0] + 1, *part[1:]), power),
        (M1, others_part, power),
        (M1, part, (0, *power[1:])),
        (M1, part, others_power),
        (M3, part, books.powers[books.start].leaf(M3)),
        ("", Amounts(books.parts[1]).leaf(""), power),
    ]:
        assert refusal(invoices.collect, SITE, 1, pack(machine), *leaves) == ("WrongLeaf", pack(machine))


def test_collect__two_leaves_for_one_machine__takes_only_the_first(invoices, books, issuer, start):
    tree = Tree([keccak(abi_words(pack(M1), amount)) for amount in (70, 30)])
    books.close()
    invoices.issue(SITE, 1, TENANT_REF, start, (100, 0, 2, tree.root, CID), sender=issuer)
    books.pay(1, 100)
    wait(HOLD)
    power = books.powers[start].leaf(M1)

    invoices.collect(SITE, 1, pack(M1), (70, 0, list(tree.proof(0))), power, sender=issuer)

    second = 30, 1, list(tree.proof(1))
    assert refusal(invoices.collect, SITE, 1, pack(M1), second, power) == ("WrongLeaf", pack(M1))


def test_collect__machine_is_not_the_sites__reverts(payouts, other_books, start):
    other_books.close({M1: 200 * USD, NEW: USD})
    other_books.paid_invoice({M1: USD, NEW: USD})

    refused = "NotOfSite", OTHER_SITE, pack(M1)
    assert other_books.collect_refusal(1, M1) == refused
    leaf = other_books.powers[start].leaf(M1)
    assert refusal(payouts.chargePower, OTHER_SITE, start, pack(M1), leaf) == refused
    assert other_books.collect_refusal(1, NEW) == ("UnknownMachine", pack(NEW))


@pytest.mark.parametrize(("first", "last"), [(5, 99), (0, 5), (5, 9)])
def test_collect__machine_served_part_of_the_period__pays(registry, governance, books, start, first, last):
    registry.enrolMachines(SITE, [Enrolment(pack(NEW), first_hour=start + first * DAY)], sender=governance)
    registry.retireMachine(pack(NEW), start + last * DAY, sender=governance)
    books.close({NEW: 0})
    books.paid_invoice({NEW: USD})

    books.collect(1, NEW)

    assert books.received(NEW) == [USD]


def test_collect__terms_changed_within_the_period__follows_those_of_its_start(
    settlement, governance, books, credits, terms, alice, start
):
    mine_at(start + DAY)
    settlement.setTerms(SITE, 0, terms._replace(owner=alice.address, fee_bps=0), sender=governance)

    for number in (1, 2, 3):
        books.close()
        books.paid_invoice({M1: 100 * USD})
        books.collect(number, M1)

    assert credits(FEE, OWNER, alice) == [20 * USD, 180 * USD, 100 * USD]


def test_collect__several_in_one_call__pays_each(invoices, books, stranger):
    books.paid_invoice({M1: USD, M2: 2 * USD})

    calls = [invoices.collect.encode_input(*books.collection(1, machine)) for machine in (M1, M2)]
    invoices.multicall(calls, sender=stranger)

    assert books.received(M1, M2) == [USD, 2 * USD]


def test_collect__an_owner_is_frozen__blocks_nobody_else(
    settlement, dollar, books, own, alice, bob, stranger
):
    own(M1, (alice, 500_000), (bob, 500_000))
    books.paid_invoice({M1: 100 * USD})
    dollar.setFrozen(alice, True, sender=stranger)

    books.collect(1, M1)

    assert refusal(settlement.push, alice) == ("Frozen",)
    settlement.push(bob, sender=stranger)
    settlement.withdraw(stranger, sender=alice)
    assert [dollar.balanceOf(each) for each in (bob, stranger)] == [45 * USD, 45 * USD]


def test_split__not_the_invoices__reverts(payouts, issuer, start):
    refused = refusal(payouts.split, SITE, start, pack(M1), USD, (0, 0, []), sender=issuer)

    assert refused == ("NotInvoices", issuer)


def test_collect_tax__part_paid__gives_the_tax_payee_its_part(invoices, books, credits, stranger):
    books.issue({M1: 100 * USD}, 20 * USD)
    books.pay(1, 30 * USD)
    wait(HOLD)

    assert logged(invoices.collectTax(SITE, 1, sender=stranger)) == [("TaxCollected", SITE, 1, TAX, 5 * USD)]

    books.pay(1, 90 * USD)
    books.collect(1, M1)
    for _ in range(2):
        invoices.collectTax(SITE, 1, sender=stranger)
    assert credits(TAX, FEE, OWNER) == [20 * USD, 10 * USD, 90 * USD]


def test_set_tax_payee__another__gets_the_tax_of_invoices_from_30_days_on(
    payouts, invoices, governance, books, credits, alice
):
    books.close()
    due = now() + MONTH
    assert logged(payouts.setTaxPayee(SITE, alice, sender=governance)) == [("TaxPayeeSet", SITE, alice, due)]
    for time, tax in ((due - 1, 1), (due, 20)):
        mine_at(time)
        books.issue({M1: USD}, tax)
    books.sweep(3 * USD)
    wait(HOLD)

    for number in (1, 2):
        invoices.collectTax(SITE, number, sender=alice)

    assert credits(TAX, alice) == [1, 20]


def test_issue__tax_above_the_total_or_for_nobody__reverts(invoices, books, other_books, start):
    for each, taxed in ((books, bill({M1: 0}, 2, total=1)), (other_books, bill({FAR: 5}, 1))):
        each.close()
        refused = refusal(invoices.issue, each.site, 1, TENANT_REF, start, taxed, sender=each.issuer)
        assert refused == ("InvalidTax", each.site)


def test_collect__a_leaf_with_the_id_that_stands_for_tax__reverts(books):
    books.close({"": 0})
    books.paid_invoice({"": 100})

    assert books.collect_refusal(1, "") == ("WrongLeaf", ZERO_HASH)


def test_collect__a_second_instalment__logs_only_its_own_fee(books):
    books.issue({M1: 100})
    wait(HOLD)

    fees = []
    for amount in (30, 70):
        books.pay(1, amount)
        fees += [fee for *_, fee in events(books.collect(1, M1), "Collected")]

    assert fees == [3, 7]
