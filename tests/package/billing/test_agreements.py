from sledger.billing.agreements import read_agreements
from tests.support.business import FIRST_DAY


def test_change__of_rate__keeps_the_ref_and_bills_from_that_hour(business):
    ref = business.agree("a", "--rate 2").json["tenantRef"]
    path = business.site.contracts_file
    path.write_text(f"# Agreed by phone\n{path.read_text()}")
    business.agree("b", "--rate 2")

    business.run("contract change a --rate 1.80 --from 2026-09-28T22")
    terms = business.json("contract change a --rate 1 --from 2026-09-28T23 --until 2026-09-29")["terms"]
    business.meter(0, 1, 2)

    records = [business.rig.record(hour) for hour in range(3)]
    assert [(each["tenantRef"], each["grossUsdc"]) for each in records] == [
        (ref, "16000000"),
        (ref, "14400000"),
        (ref, "8000000"),
    ]
    assert [each["rateUsd"] for each in terms] == ["2.00", "1.80", "1.00", "1.80"]
    assert path.read_text().startswith("# Agreed by phone\n")
    assert [len(each.change) for each in read_agreements(path).contract] == [2, 0]


def test_add__rate_far_from_the_others__needs_confirmation(business):
    business.agree("a", "--rate 2")
    before = business.site.contracts_file.read_text()

    for line in ("add a.pdf --name b --account b --rate 21", "change a --rate 0.20"):
        assert "far from this site's other rates, $2.00" in business.run(f"contract {line}", code=2).err

    assert business.site.contracts_file.read_text() == before
    assert business.agree("b", "--rate 21 --yes").code == 0


def test_add__start_has_closed__names_the_hours_and_the_correction(business):
    business.meter(0, 1)

    said = business.agree("a", "--rate 2").err

    assert "2 closed hours, 2026-09-28T21 to 2026-09-28T22" in said
    assert "sledger correct --from 2026-09-28T21 --until 2026-09-28T23" in said
    assert "closed hour" not in business.run("contract change a --party 'Another name'").err
    assert "1 closed hour" in business.run("contract end a 2026-09-28T22").err


def test_status_and_doctor__gpus_with_no_agreement_and_one_that_expires__show_both(business):
    business.agree("a", "--rate 2 --until 2026-10-05")
    business.rig.meter(0, minutes=range(5))

    def checks():
        return {each["name"]: each for each in business.json("custodian doctor", code=1)["checks"]}

    status, doctor = business.json("custodian status"), checks()
    assert [(each["gpus"], each["machines"]) for each in status["unbilledHolders"]] == [(4, ["SIM-0002"])]
    assert status["expiringAgreements"] == [{"name": "a", "end": "2026-10-05T00:00:00Z"}]
    assert (doctor["billing"]["status"], doctor["expiry"]["status"]) == ("failed", "warning")

    business.agree("b", "--rate 0")
    business.run("contract end a 2027-10-05")

    assert {checks()[name]["status"] for name in ("billing", "expiry")} == {"passed"}


def test_commands__bad_input__exit_2_with_the_cure(business):
    business.agree("a", "--rate 2")
    for line, cure in [
        ("contract change a", "Say what to change"),
        ("contract change a --party X --from 2026-10-01", "--from and --until go with"),
        ("contract change nobody --rate 2", "no agreements are named"),
        ("contract change a --rate 2 --from 2026-10-02 --until 2026-10-01", "end is not after start"),
        ("contract change a --tax 101", "a percentage"),
        ("correct", "Say which hours"),
        (f"correct {FIRST_DAY} --reason 'tenant a typed it'", "it names Tenant A"),
        (f"correct {FIRST_DAY} --reason ''", "1 to 200"),
    ]:
        assert cure in business.run(line, code=2).err
