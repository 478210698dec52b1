"""Checking only what is yours, and saving it with its evidence. Python and TypeScript must agree."""

import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.support.business import FIRST_DAY
from tests.support.evidence import altered
from tests.support.forger import Draft
from tests.support.gateways import folders_in, gateway
from tests.support.typescript import verdicts

INVOICE = "out/SIM-1-000002.json"
STATEMENT = f"statement machines SIM-1 --machine SIM-0002 {FIRST_DAY}"


@pytest.fixture
def corrected(business):
    """Both tenants' rates were mistyped, and are corrected in one batch. Invoice 2 bills SIM-0002 $24."""
    business.open()
    for tenant in "ab":
        business.agree(tenant, "--rate 3")
    business.meter(0, 1, 2)
    for tenant in "ab":
        business.run(f"contract change {tenant} --rate 2 --from 2026-09-28T21")
    business.correct()
    business.invoice()
    return business


def outcomes(business, file, code):
    """With no source at all."""
    [theirs] = verdicts(business.site, Path(file))
    ours = business.run(f"verify {file} --json", code=code)
    return {ours.json["outcome"] if ours.out else "could not check", theirs["outcome"]}


def statement_of(business, command):
    business.run(f"{command} --bundles bundles --evidence saved.zip")
    return json.loads(Path(ZipFile("saved.zip").extract("statement.json")).read_text())


def test_commands__of_one_machine__fetch_none_of_the_others_files_and_say_so(corrected):
    asked, whole = [], corrected.json(f"{STATEMENT} --bundles bundles --index whole.db")

    with gateway(folders_in("bundles"), lambda path, content: asked.append(path) or content) as url:
        own = corrected.run(f"{STATEMENT} --bundles {url} --json")
        owner = corrected.run(f"statement owner @B {FIRST_DAY} --bundles {url} --json")
        invoice = corrected.run(f"invoice check {INVOICE} --bundles {url}")

    assert own.json | {"wholeSite": True} == whole
    assert (own.json["total"]["earnedUsd"], owner.json["total"]["earnedUsd"]) == ("24.00", "9.60")
    assert ["Only these machines were checked" in each for each in (own.err, owner.err, invoice.out)] == [
        True
    ] * 3
    assert {path.name[:8] for path in asked if path.is_file()} == {"SIM-0002"}
    assert not [path for path in asked if path.is_dir() and path.name.startswith("2026")]


def test_statement__every_other_machines_files_are_absent__is_valid_and_counts_its_corrections(corrected):
    for path in Path("bundles").rglob("SIM-0001*"):
        path.unlink()

    result = corrected.run(f"{STATEMENT} --bundles bundles --json")

    assert (result.json["audit"], result.json["total"]["earnedUsd"]) == ("valid", "24.00")
    assert "a correction or a supplement may be left out" in result.err
    corrected.run(f"statement machines SIM-1 {FIRST_DAY} --bundles bundles", code=2)
    # Nobody else could tell that the batch has no more of its corrections.
    assert "is not written" in corrected.run(f"{STATEMENT} --bundles bundles --evidence s.zip", code=2).err


@pytest.mark.parametrize("gone", ["SIM-0001*", "SIM-0002@*T22.json"])
def test_check__the_folder_holds_part_of_a_batch__is_neither_valid_nor_invalid(corrected, gone):
    statement_of(corrected, STATEMENT)
    for path in Path("bundles").rglob(gone):
        path.unlink()

    for file in (INVOICE, "statement.json"):
        assert corrected.json(f"verify {file} --bundles bundles", code=2)["outcome"] == "could not check"


@pytest.mark.parametrize(
    "command",
    [f"invoice check {INVOICE}", STATEMENT, f"statement owner @A {FIRST_DAY}"],
    ids=lambda it: it[:15],
)
def test_evidence__with_the_bundles_gone__verifies_and_any_change_to_it_does_not(corrected, command):
    corrected.run(f"{command} --bundles bundles --evidence saved.zip")
    assert "it exists" in corrected.run(f"{command} --bundles bundles --evidence saved.zip", code=2).err
    shutil.rmtree("bundles")
    subject, correction = "invoice.json" if "invoice" in command else "statement.json", "@2026-09-28T22.json"

    assert outcomes(corrected, "saved.zip", 0) == {"valid"}
    assert Path("saved.zip").stat().st_mode & 0o777 == 0o600
    dearer = altered("saved.zip", subject, lambda text: text.replace(b'"24000000"', b'"25000000"'))
    assert outcomes(corrected, dearer, 1) == {"invalid"}
    for name, change in [
        (f"SIM-0002{correction}", lambda _: None),
        ("_listing.car", lambda _: None),
        ("_listing.car", lambda car: car.replace(correction.encode(), b"@2026-09-28T02.json")),
        (f"samples/SIM-0002{correction}", lambda text: text.replace(b'"watts":4000', b'"watts":4001')),
        (subject, lambda text: text[:-9]),
    ]:
        assert outcomes(corrected, altered("saved.zip", name, change), 2) == {"could not check"}, name


def test_evidence__an_owners_share_is_raised__is_invalid(corrected):
    corrected.run(f"statement owner @B {FIRST_DAY} --bundles bundles --evidence saved.zip")

    larger = altered("saved.zip", "statement.json", lambda text: text.replace(b": 400000", b": 600000"))

    assert outcomes(corrected, larger, 1) == {"invalid"}


def test_statement__true_figures_that_would_mislead__is_invalid(corrected):
    given = statement_of(corrected, f"statement owner @B {FIRST_DAY}")
    [period] = given["periods"]

    def check(code=1, owner=given["owner"], times=1, **changes):
        Path("changed.json").write_text(json.dumps({"owner": owner, "periods": [period | changes] * times}))
        return corrected.check("changed.json", code=code)

    for changes in (
        {"times": 2},
        {"machines": period["machines"] * 2},
        {"owner": None},
        {"machines": [period["machines"][0] | {"share": None}]},
        {"start": "2026-09-28T00:30:00Z"},
        {"end": period["start"]},
    ):
        assert check(**changes) == {"form": "failed"}, changes
    # The same records, but no period of the site starts then, so nobody's share is known.
    for start in ("2026-09-28T21:00:00Z", "1970-01-01T00:00:00Z"):
        assert check(start=start) == {"shares": "failed"}
    assert check(2, end="9999-01-01T00:00:00Z") == {"posted": "unknown"}


def test_statement__the_share_was_sold_within_its_hours__is_invalid(business):
    business.open()
    business.agree("b", "--rate 2")
    business.run("owner sell SIM-0002 @C", "B")
    business.meter(0, 1, 2)
    business.invoice()
    business.meter(3)
    given = statement_of(business, "statement owner @A --month 2026-09")
    first, second = (
        {**it, "machines": [each for each in it["machines"] if each["machineId"] == "SIM-0002"]}
        for it in given["periods"]
    )
    [one], [other] = first["machines"], second["machines"]
    both = {key: type(one[key])(int(one[key]) + int(other[key])) for key in list(one)[1:-1]}

    def check(name, share, code):
        period = first | {"end": second["end"], "machines": [one | both | {"share": share}]}
        statement = {"owner": business.keys[name].address, "periods": [period]}
        Path("joined.json").write_text(json.dumps(statement))
        return business.check("joined.json", code=code)

    assert (check("A", 600_000, 0), check("B", 400_000, 1)) == ({}, {"shares": "failed"})


def test_statement__a_key_is_revoked_after_it_was_made__could_not_be_checked(corrected):
    statement_of(corrected, STATEMENT)

    corrected.rig.govern("revokeKey", corrected.site.keys[0].address, corrected.site.hour_start(2))

    assert corrected.check("statement.json", code=2) == {"figures": "unknown"}
    assert "may have been voided since" in corrected.said


def test_files__a_damaged_evidence_file_beside_them__does_not_spoil_their_check(corrected):
    corrected.run(f"invoice check {INVOICE} --bundles bundles --evidence saved.zip")
    damaged = altered("saved.zip", "samples/SIM-0002@2026-09-28T22.json", lambda text: text[:-9])

    found = verdicts(corrected.site, damaged, Path("saved.zip"), Path(INVOICE))

    assert [each["outcome"] for each in found] == ["could not check", "valid", "valid"]


def test_files__proofs_and_samples__are_paired_only_with_the_record_that_they_fit(corrected):
    hour = min(Path("bundles/SIM-1").glob("2*"))
    record, proof, samples = (hour / part / "SIM-0001.json" for part in ("", "proofs", "samples"))
    strangers = [each.with_name("SIM-0002.json") for each in (proof, samples)]
    for name, file in (("proof", proof), ("samples", samples)):
        fields = json.loads(file.read_text())
        change = {"leases": []} if name == "proof" else {"signature": "0x" + "11" * 65}
        Path(name).write_text(json.dumps(fields | change))

    def outcomes(*files):
        return [each["outcome"] for each in verdicts(corrected.site, record, *files)]

    assert outcomes(*strangers) == ["could not check"] * 3
    assert outcomes(proof, strangers[1]) == ["valid", "valid", "could not check"]
    assert outcomes(Path("proof"), Path("samples"), proof, samples) == [
        *("valid", "invalid", "invalid", "valid", "valid")
    ]


def test_evidence__a_correction_is_posted_since__stays_valid_with_a_warning(corrected):
    for command, name in ((f"invoice check {INVOICE}", "invoice"), (STATEMENT, "statement")):
        corrected.run(f"{command} --bundles bundles --evidence {name}.zip")
    Path("statement.json").write_bytes(ZipFile("statement.zip").read("statement.json"))
    corrected.run("contract change b --rate 1.5 --from 2026-09-28T21")

    corrected.correct()

    assert [corrected.check(f"{name}.zip") for name in ("invoice", "statement")] == [{"later": "warning"}] * 2
    assert corrected.check("statement.json") == {"figures": "warning"}
    assert "changed SIM-0002 to $18.00" in corrected.said


def test_evidence__the_site_posted_an_inflated_record__proves_that(business):
    business.agree("b", "--rate 2")
    draft = Draft.of_hour(business.rig, 0)
    draft.change_record(energy_wh=9999)
    draft.post()

    business.run(f"{STATEMENT} --bundles bundles --evidence saved.zip", code=1)

    assert outcomes(business, "saved.zip", 1) == {"invalid"}


def test_statement__a_supplement_and_a_void_hour__count_alike_in_both_languages(business):
    rig, site = business.rig, business.site
    business.agree("b", "--rate 2")
    rig.cut_off(0, at=15)
    rig.deliver()
    business.post(1)
    business.meter(1)
    rig.govern("revokeKey", site.keys[0].address, site.hour_start(2))

    business.run(f"{STATEMENT} --bundles bundles --evidence saved.zip")

    [stated] = json.loads(ZipFile("saved.zip").read("statement.json"))["periods"][0]["machines"]
    assert (stated["hours"], stated["earnedUsdc"], outcomes(business, "saved.zip", 0)) == (
        1,
        "8000000",
        {"valid"},
    )


def test_verify__a_zip_that_is_no_evidence__says_so(recorded):
    Path("cut.zip").write_bytes(b"PK\3\4" + bytes(99))
    with ZipFile("photos.zip", "w") as archive:
        archive.writestr("seal.png", b"")
    with ZipFile("two.zip", "w") as archive:
        for name in ("invoice.json", "statement.json"):
            archive.writestr(name, b"{}")
    with ZipFile("large.zip", "w", compression=8) as archive:
        archive.writestr("invoice.json", bytes(2**26 + 1))

    for name, said in (
        ("cut", "not a whole ZIP file"),
        ("photos", "so it is not evidence"),
        ("two", "so it is not evidence"),
        ("large", "is over"),
    ):
        [theirs] = verdicts(recorded.site, Path(f"{name}.zip"))
        assert said in recorded.run(f"verify {name}.zip", code=2).err
        assert (theirs["outcome"], said in theirs["checks"][0]["detail"]) == ("could not check", True)
