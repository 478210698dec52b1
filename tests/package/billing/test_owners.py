import csv
from decimal import Decimal
from pathlib import Path

from beancount import loader
from beancount.core import realization
from hypothesis import given
from hypothesis import strategies as st

from sledger.protocol.invoices import split
from tests.support.business import FIRST_DAY, SECOND_DAY


def statement(business, owner, span=""):
    return business.json(f"statement owner @{owner} {span} --bundles bundles --jobs 1")


def test_statement__through_the_hold_and_a_part_payment__adds_up_and_is_what_withdraw_pays(invoiced):
    invoiced.transfer(1, 48_000_000)
    invoiced.pay(2, "12", by="b")
    held = statement(invoiced, "A")["total"]
    assert (held["receivedUsd"], held["heldUsd"], held["paidOutUsd"]) == ("55.20", "55.20", "0.00")
    assert "seven days" in invoiced.run("settlement withdraw --bundles bundles", "A", code=2).err
    invoiced.wait_out_the_hold()
    assert "--bundles" in invoiced.run("settlement withdraw", "A", code=2).err

    before = statement(invoiced, "A", FIRST_DAY)

    assert before["total"] == {
        "earnedUsd": "62.40",
        "invoicedUsd": "62.40",
        "receivedUsd": "55.20",
        "stillOwedUsd": "7.20",
        "heldUsd": "0.00",
        "powerUsd": "1.92",
        "feeUsd": "5.328",
        "paidOutUsd": "47.952",
        "unpaidPowerUsd": "0.00",
        "noteDebtUsd": "0.00",
    }
    assert [row["sharePercent"] for row in before["machines"]] == ["100", "60"]
    assert (invoiced.withdraw("A"), statement(invoiced, "A", FIRST_DAY)) == (47_952_000, before)
    assert [invoiced.withdraw(name) for name in ("B", "power", "fee")] == [3_888_000, 2_400_000, 5_760_000]
    assert invoiced.token.balanceOf(invoiced.contracts.settlement.contract.address).call() == 0
    [day] = invoiced.json(f"statement days SIM-1 {FIRST_DAY} --bundles bundles")["days"]
    assert (day["receivedUsd"], day["gapUsd"]) == ("60.00", "12.00")


def test_sell__during_a_period__pays_the_buyer_from_the_next_with_the_unpaid_power(business):
    business.open()
    business.agree("a", "--rate 2")
    business.meter(0, 1)
    business.run("owner sell SIM-0002 @C", "B")
    assert "owns less" in business.run("owner sell SIM-0001 @C --share 5", "B", code=2).err
    assert "only they can change" in business.run("owner set SIM-0002 @C", "governance", code=2).err
    shares = [
        (each["sharePercent"], each["laterPercent"]) for each in business.json("owner list SIM-1")["owners"]
    ]
    Path("b.pdf").write_text("A simulated agreement")
    business.run("contract add b.pdf --account tenant-b --rate 2 --from 2026-09-29 --party B --refund-to @b")
    business.meter(2, 3, until=27)
    business.invoice()
    business.invoice(SECOND_DAY)
    business.pay(3, by="b")
    business.wait_out_the_hold()

    assert shares == [("100", "100"), ("60", "60"), ("40", "0"), ("0", "40")]
    # $8, less $0.40 of power and the $1.20 of the day before, less the fee.
    assert (business.withdraw("C"), statement(business, "B")["total"]["paidOutUsd"]) == (2_304_000, "0.00")


def test_pay_debts__idle_machine__pays_the_power_payee(invoiced):
    invoiced.wait_out_the_hold()
    invoiced.site.chain.send(invoiced.token.mint(invoiced.keys["C"].address, 10**7), invoiced.keys["C"])
    assert statement(invoiced, "B")["total"]["unpaidPowerUsd"] == "0.48"

    invoiced.run("settlement pay-debts SIM-0002 --bundles bundles", "C")

    assert (invoiced.withdraw("power"), statement(invoiced, "B")["total"]["unpaidPowerUsd"]) == (
        1_200_000,
        "0.00",
    )
    assert "owes nothing" in invoiced.run("settlement pay-debts SIM-0002 --bundles bundles", "C", code=2).err


def test_books__payments_a_note_a_refund_and_payouts__agree_with_the_chain_and_with_beancount(recorded):
    recorded.run("settlement set-tax-payee SIM-1 @tax", "governance")
    recorded.run("""contract change a --tax 10 --from 2026-09-28T21 --party '=cmd|"x" \\'""")
    recorded.invoice()
    recorded.transfer(1, 60_000_000)
    recorded.pay(2, "5", by="B")
    recorded.run("invoice refund SIM-1 1", "issuer")
    recorded.run("contract change b --rate 1.5 --from 2026-09-28T21")
    recorded.correct()
    recorded.invoice()
    recorded.site.advance_to(recorded.site.now + 45 * 86_400)
    recorded.run("settlement collect SIM-1 --bundles bundles", "C")

    def export(report, form="csv"):
        text = recorded.run(
            f"books {report} SIM-1 --contracts {recorded.site.contracts_file} --format {form}"
        ).out
        return list(csv.DictReader(text.splitlines())) if form == "csv" else text

    [receivable], journal = export("receivables"), export("journal")
    assert [receivable[name] for name in ("tenant", "daysOverdue", "dueUsd", "days1To30Usd")] == [
        "Tenant B",
        "15",
        "13.00",
        "13.00",
    ]
    [unnamed] = recorded.json("books receivables SIM-1")["receivables"]
    assert unnamed["daysOverdue"] == 15
    assert {
        (row["payer"], row["payerIs"], row["tenant"], row["amountUsd"]) for row in export("payments")
    } == {
        (recorded.keys["a"].address, "", '\'=cmd|"x" \\', "60.00"),
        (recorded.keys["B"].address, "owner", "Tenant B", "5.00"),
    }
    payouts = export("payouts")
    for name in ("A", "B", "power", "fee", "tax"):
        credited = sum(
            Decimal(row["amountUsd"]) for row in payouts if row["payee"] == recorded.keys[name].address
        )
        assert 0 < credited * 10**6 == recorded.contracts.settlement.credit(recorded.keys[name].address)
    assert sum(Decimal(row["debitUsd"]) - Decimal(row["creditUsd"]) for row in journal) == 0

    text = export("journal", "beancount")
    entries, errors, _ = loader.load_string(text)
    root = realization.realize(entries)
    balances = [
        realization.compute_balance(realization.get(root, name)).get_currency_units("USD").number
        for name in ("Assets:Receivable", "Assets:Settlement", "Income:Rent")
    ]
    assert (errors, balances) == ([], [13, 0, -66])
    assert loader.load_string(text.replace(" 60.00 USD", " 60.000001 USD"))[1]


def test_books__events_are_missing__refuses_to_give_wrong_books(invoiced):
    invoiced.pay(1)

    assert "do not add up" in invoiced.run("books payments SIM-1 --log-calls 0", code=2).err


@given(st.integers(0, 10**12), st.integers(0, 10**4), st.lists(st.integers(1, 10**6), min_size=1, max_size=8))
def test_split__any_amount__adds_up_and_no_part_shrinks_as_it_grows(amount, more, weights):
    before, after = split(amount, weights), split(amount + more, weights)

    assert (sum(before), sum(after)) == (amount, amount + more)
    assert all(old <= new for old, new in zip(before, after, strict=True))


def test_withdraw__the_buyer_before_the_seller__leaves_each_its_own_periods_power(business):
    business.open()
    business.agree("a", "--rate 2")
    business.meter(0)
    business.run("owner sell SIM-0001 @C", "A")
    business.meter(1, 2, 3, until=27)
    business.invoice()
    business.invoice(SECOND_DAY)
    for number in (1, 2):
        business.pay(number)
    business.wait_out_the_hold()

    stated = [statement(business, name)["total"]["paidOutUsd"] for name in "CA"]

    assert (stated, [business.withdraw(name) for name in "CA"]) == (
        ["14.04", "42.12"],
        [14_040_000, 42_120_000],
    )
