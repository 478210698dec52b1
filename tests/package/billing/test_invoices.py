import json
import shutil
from pathlib import Path

from pypdf import PdfReader

from sledger.bundles.kubo import Kubo
from sledger.protocol.fields import pack_id
from tests.support.business import FIRST_DAY, SECOND_DAY
from tests.support.sites import execute_safe_file

FIRST = "out/SIM-1-000001"
HOSTILE = '#panic("x") *Søren* & $Söhne$ \\ <b>\nSecond line'


def text_of(path):
    return "".join(page.extract_text() for page in PdfReader(path).pages)


def check(business, name=FIRST, more="", code=0):
    return business.check(f"{name}.json", more, code)


def test_issue__minimum_tax_and_a_hostile_name__gives_documents_that_check_and_publishes_no_name(recorded):
    recorded.run("contract change a --minimum-gpus 10 --tax 8.875 --from 2026-09-28T21")
    recorded.run(f"contract change a --due-days 14 --party '{HOSTILE}'")
    assert "set-tax-payee" in recorded.draft(code=2).err
    recorded.run("settlement set-tax-payee SIM-1 @tax", "governance")

    assert recorded.invoice() == [("invoice", "65.33"), ("invoice", "24.00")]

    printed, document = text_of(f"{FIRST}.pdf"), json.loads(Path(f"{FIRST}.json").read_text())
    for words in (
        *HOSTILE.splitlines(),
        "SIM-0001",
        "$48.00",
        "$12.00",
        "8.875%",
        "$5.33",
        "$65.33",
        "2026-10-13",
        document["payment"]["deposit"],
    ):
        assert words in printed
    assert sorted(path.suffix for path in Path("out").glob("*00001.*")) == [".json", ".pdf"]
    published = "".join(path.read_text() for path in Path("bundles/SIM-1").glob("bafy*/*"))
    assert (
        "Tenant" in published,
        "ren*" in published,
        "minimum" in published,
        "trueUpUsdc" in published,
    ) == (False, False, False, True)
    assert check(recorded, more="--agreement a.pdf --salt-file a.salt") == {}
    assert check(recorded, more="--agreement b.pdf --salt-file b.salt", code=1) == {"tenant": "failed"}
    assert (recorded.audit(), recorded.draft().json["drafts"]) == ([], [])

    recorded.pay(1)
    recorded.wait_out_the_hold()
    assert (recorded.withdraw("tax"), recorded.withdraw("A")) == (5_330_000, 52_920_000)


def test_check__a_changed_document__names_what_is_wrong(invoiced):
    path = Path(f"{FIRST}.json")
    text, deposit = path.read_text(), json.loads(path.read_text())["payment"]["deposit"]
    for old, new, failed in [
        (deposit, invoiced.keys["b"].address, "payment"),
        ('"totalUsdc": "48000000"', '"totalUsdc": "58000000"', "issued"),
        ('"gpuSeconds": 86400', '"gpuSeconds": 96400', "issued"),
        ('"minimumGpus": 0', '"minimumGpus": 9', "terms"),
    ]:
        path.write_text(text.replace(old, new))
        assert check(invoiced, code=1)[failed] == "failed"


def test_refund_to__a_wrong_address__is_mended_by_governance_and_the_invoice_still_checks(invoiced):
    invoiced.pay(1, "50 --overpay")
    assert "not governance" in invoiced.run("invoice refund-to SIM-1 1 @issuer", "issuer", code=2).err

    invoiced.run("invoice refund-to SIM-1 1 @C", "governance")

    invoiced.run("invoice refund SIM-1 1", "issuer")
    assert invoiced.tokens("C") == 2_000_000
    assert "has since been changed" in invoiced.run(f"invoice check {FIRST}.json --bundles bundles").out


def test_pay__one_overpays_by_transfer_and_one_in_parts__each_has_its_own_account(invoiced):
    invoiced.transfer(1, 50_000_000)
    invoiced.pay(2, "10", by="C")
    assert invoiced.due() == ["0.00", "14.00"]
    assert "has $14.00 left to pay" in invoiced.run("invoice pay SIM-1 2 15", "C", code=2).err
    assert "is not the issuer" in invoiced.run("invoice refund SIM-1 1", "b", code=2).err
    invoiced.run("invoice pay SIM-1 2 15 --overpay", "C")

    invoiced.run("invoice refund SIM-1 1", "a")
    invoiced.meter(3, until=27)
    invoiced.invoice(SECOND_DAY)

    assert (invoiced.tokens("a"), invoiced.due()) == (2_000_000, ["0.00", "0.00", "16.00", "7.00"])
    assert "To pay $7.00" in text_of("out/SIM-1-000004.pdf")


def test_issue_and_pay__from_a_safe_and_on_kubo__write_files_and_then_the_documents(recorded, kubo):
    recorded.draft()
    line = f"invoice issue out --kubo {kubo.api} --safe-file issue.json"

    files = recorded.json(line)["files"]
    assert not Path(f"{FIRST}.json").exists()
    for file in files:
        execute_safe_file(recorded.site, file)
    assert len(recorded.json(line)["documents"]) == 2
    recorded.site.chain.send(recorded.token.mint(recorded.keys["a"].address, 10**9), recorded.keys["a"])
    for file in recorded.json("invoice pay SIM-1 1 --safe-file pay.json --safe @a")["files"]:
        execute_safe_file(recorded.site, file)
    recorded.wait_out_the_hold()
    recorded.run(f"settlement push @A --bundles {kubo.gateway}", "C")

    assert (recorded.due(), recorded.tokens("A")) == (["0.00", "24.00"], 42_120_000)
    assert len(Kubo(kubo.api).pins("/SIM-1/bafy")) >= 3
    assert set(recorded.audit(code=2)) == {("unknown", "missing")}


def test_draft__correction_after_an_unpaid_invoice__gives_notes_that_change_what_is_due(invoiced):
    invoiced.run("contract change a --rate 1.50 --from 2026-09-28T21")
    invoiced.run("contract change b --rate 3 --from 2026-09-28T23")
    assert "sledger correct --from 2026-09-28" in invoiced.draft(code=2).err
    invoiced.correct()
    assert (set(invoiced.audit()), check(invoiced)["records"]) == ({("warning", "outdated")}, "warning")
    invoiced.meter(3, until=27)

    kinds = invoiced.invoice(SECOND_DAY)

    assert kinds == [
        ("credit note", "-12.00"),
        ("debit note", "4.00"),
        ("invoice", "12.00"),
        ("invoice", "12.00"),
    ]
    assert (invoiced.due(), invoiced.audit()) == (["36.00", "28.00", "12.00", "12.00"], [])
    assert "SIM-1-000001-N1 changed that invoice from $48.00 to $36.00" in text_of("out/SIM-1-000003.pdf")
    assert "-$12.00" in text_of(f"{FIRST}-N1.pdf")
    assert (check(invoiced, f"{FIRST}-N1"), check(invoiced)["notes"]) == ({}, "warning")


def test_credit_note__on_an_invoice_that_was_paid_out__is_taken_from_that_machines_next_receipts(invoiced):
    invoiced.meter(3, 4, until=27)
    invoiced.pay(1)
    invoiced.wait_out_the_hold()
    assert invoiced.withdraw("A") == 42_120_000
    invoiced.run("contract change a --rate 1.50 --from 2026-09-28T21 --until 2026-09-29")
    invoiced.correct()
    assert invoiced.invoice(SECOND_DAY) == [
        ("credit note", "-12.00"),
        ("invoice", "32.00"),
        ("invoice", "16.00"),
    ]
    assert "To pay $20.00" in text_of("out/SIM-1-000003.pdf")
    invoiced.transfer(3, 20_000_000)
    invoiced.wait_out_the_hold()

    for _ in range(2):
        invoiced.run("settlement collect SIM-1 --bundles bundles", "C")

    # In all, the machine has received $36 and $32, and its power has cost $2.
    assert (invoiced.due()[::2], invoiced.withdraw("A")) == (["0.00", "0.00"], 59_400_000 - 42_120_000)
    assert invoiced.json("settlement collect SIM-1 --bundles bundles", "C")["transactions"] == []


def test_debit_note__undoing_a_credit_note_for_all_that_was_paid_out__clears_the_debt(invoiced):
    invoiced.pay(1)
    debts = []
    for rate in (None, 0, 2):
        if rate is not None:
            invoiced.run(f"contract change a --rate {rate} --from 2026-09-28T21 --yes")
            invoiced.correct()
            invoiced.invoice()
        invoiced.wait_out_the_hold()
        invoiced.run("settlement collect SIM-1 --bundles bundles", "C")
        debts.append(invoiced.contracts.invoicing.invoices.debtOf(pack_id("SIM-0001")).call())

    assert (debts, invoiced.withdraw("A")) == ([0, 48_000_000, 0], 42_120_000)


def test_draft__hours_voided_after_the_invoice__is_unknown_until_they_are_restated(invoiced):
    invoiced.rig.govern("revokeKey", invoiced.site.keys[0].address, 0)
    invoiced.rig.name_next_key()
    invoiced.post()
    assert set(invoiced.audit(code=2)) == {("unknown", "outdated")}

    invoiced.correct()

    assert (invoiced.audit(), invoiced.draft().json["drafts"]) == ([], [])


def test_cancel__within_seven_days__returns_the_money_to_the_next_invoice(invoiced):
    invoiced.pay(1)

    invoiced.run("invoice cancel SIM-1 1", "governance")
    invoiced.run("invoice cancel-power SIM-1 2026-09-28", "governance")

    assert check(invoiced, code=1) == {"issued": "failed"}
    assert sorted(invoiced.audit()) == [("warning", "power"), ("warning", "uninvoiced")]
    assert (invoiced.invoice(), invoiced.due(), invoiced.audit()) == (
        [("invoice", "48.00")],
        ["0.00", "24.00", "0.00"],
        [],
    )
    invoiced.wait_out_the_hold()
    assert "could be cancelled only until" in invoiced.run("invoice cancel SIM-1 3", "governance", code=2).err


def test_draft__minimum_with_no_usage__goes_to_the_agreements_machines(recorded):
    recorded.agree("C", "--rate 2 --minimum-gpus 5")
    assert "--machine ID" in recorded.draft(code=2).err
    recorded.run("contract change C --machine SIM-0001 --machine SIM-0002")

    assert ("invoice", "30.00") in recorded.invoice()

    assert json.loads(Path(f"{FIRST}.json").read_text())["bill"]["parts"] == {
        "SIM-0001": "15000000",
        "SIM-0002": "15000000",
    }
    assert recorded.audit() == []


def test_commands__too_early_or_out_of_date__are_refused_with_the_cure(business):
    assert "needs terms and an issuer" in business.draft(code=2).err
    business.open()
    business.agree("a", "--rate 2")
    business.meter(0, 1)
    assert "are not posted yet" in business.draft(code=2).err
    business.meter(2)
    assert "starts on 2026-09-28" in business.draft(SECOND_DAY, code=2).err
    assert "1 to 31 whole" in business.draft("", code=2).err
    assert "paid by invoice" in business.run(f"settlement pay SIM-1 1 {FIRST_DAY}", "a", code=2).err
    business.draft("--from 2026-09-01 --until 2026-09-29")
    business.agree("b", "--rate 2")
    business.correct()
    assert (
        "Batch 1 has changed hours"
        in business.run("invoice issue out --bundles bundles", "issuer", code=2).err
    )
    Path("bundles/SIM-1/2026-09-28T22").rename("elsewhere")
    assert "--without-unchecked" in business.draft(code=2).err
    assert business.draft(f"{FIRST_DAY} --without-unchecked").json["drafts"][0]["amountUsd"] == "32.00"


def test_draft__records_that_the_agreements_no_longer_give__is_refused_whichever_hour_it_is(business):
    business.open()
    business.agree("a", "--rate 2")
    business.meter(0, 1, 2)
    business.run("contract change a --rate 1 --from 2026-09-28T22 --until 2026-09-28T23")
    assert "$2.00 a GPU-hour for SIM-0001 in 2026-09-28T22" in business.draft(code=2).err
    business.correct()
    business.agree("b", "--rate 2")

    assert "b held GPUs in 2026-09-28T21" in business.draft(code=2).err

    business.correct()
    assert business.invoice() == [("invoice", "40.00"), ("invoice", "24.00")]


def test_draft__tenant_entered_after_its_period_was_closed__gets_that_invoice_too(business):
    business.open()
    business.agree("a", "--rate 2")
    business.meter(0, 1, 2)
    assert "enter its agreement with `sledger contract add --from 2026-09-28T21`" in business.draft().err
    business.invoice()
    business.agree("b", "--rate 2")
    business.run("contract change b --start 2026-09-28T23")
    business.correct()
    assert "`sledger contract change b --start 2026-09-28T21`" in business.draft().err
    business.run("contract change b --start 2026-09-28T21")
    business.correct()
    assert "Warning" not in business.draft().err
    business.post(27)

    assert (business.invoice(SECOND_DAY), business.audit()) == ([("invoice", "24.00")], [])


def test_draft__an_invoiced_periods_bundle_is_missing__credits_none_of_it(invoiced):
    invoiced.run("contract change b --rate 3 --from 2026-09-28T23")
    invoiced.correct()
    invoiced.post(27)
    Path("bundles/SIM-1/2026-09-28T22").rename("elsewhere")

    drafted = invoiced.draft(f"{SECOND_DAY} --without-unchecked")

    assert (drafted.json["drafts"], "left as it was invoiced" in drafted.err) == ([], True)


def test_issue__drafted_again_and_the_files_lost__still_writes_and_publishes_what_was_issued(recorded):
    recorded.draft()
    for file in recorded.json("invoice issue out --bundles bundles --safe-file issue.json")["files"]:
        execute_safe_file(recorded.site, file)
    assert recorded.draft().json["drafts"] == []
    for folder in Path("bundles/SIM-1").glob("bafy*"):
        shutil.rmtree(folder)
    assert "run `sledger invoice issue` again" in recorded.draft(code=2).err

    assert len(recorded.json("invoice issue out --bundles bundles", "issuer")["documents"]) == 2

    assert (check(recorded), recorded.audit()) == ({}, [])


def test_issue__draft_edited_or_paid_meanwhile__is_refused_or_prints_the_new_balance(invoiced):
    invoiced.meter(3, until=27)
    invoiced.draft(SECOND_DAY)
    text = (path := Path("out/draft.json")).read_text()
    deposit = json.loads(text)["documents"][0]["payment"]["deposit"]
    for old, new in ((deposit, invoiced.keys["C"].address), ('{"SIM-0001":"16000000"}', "{}")):
        path.write_text(text.replace(old, new))
        assert "has been changed" in invoiced.run("invoice issue out --bundles bundles", "issuer", 2).err
    path.write_text(text)
    invoiced.pay(1, "40")

    invoiced.run("invoice issue out --bundles bundles", "issuer")

    assert "To pay $24.00" in text_of("out/SIM-1-000003.pdf")


def test_pay_debts__tenant_has_left_with_a_taxed_credit_note__lets_it_be_refunded_in_full(recorded):
    recorded.run("settlement set-tax-payee SIM-1 @tax", "governance")
    recorded.run("contract change a --tax 10 --from 2026-09-28T21")
    recorded.invoice()
    recorded.transfer(1, 52_800_000)
    for rate in (2, 1):
        recorded.run(f"contract change a --rate {rate} --from 2026-09-28T21")
        recorded.correct()
        recorded.invoice()
        recorded.wait_out_the_hold()
        recorded.run("settlement collect SIM-1 --bundles bundles", "C")
    recorded.site.chain.send(recorded.token.mint(recorded.keys["C"].address, 10**8), recorded.keys["C"])
    assert "pay-debts" in recorded.run("invoice refund SIM-1 1", "a", code=2).err
    assert recorded.json("statement owner @A --bundles bundles --jobs 1")["total"]["noteDebtUsd"] == "24.00"

    for debtor in ("SIM-0001", "@tax"):
        recorded.run(f"settlement pay-debts {debtor} --bundles bundles", "C")
    recorded.run("invoice refund SIM-1 1", "a")

    assert recorded.tokens("a") == 26_400_000
