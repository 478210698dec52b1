"""Every forgery through every entry point. The victim is SIM-0001.

A posted cheat is invalid everywhere. A changed copy is invalid where it is handed over as the thing to be
checked, and could not be checked where it comes from a source.
"""

import json
import shutil
from dataclasses import replace
from typing import NamedTuple

import pytest

from sledger.audit import SledgerError, Verdict, Verifier, audit_site
from sledger.bundles.layout import Batch, Hour
from sledger.demo.site import SITE, new_key
from sledger.market import Provider
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.records import SignedRecord, sign_record
from tests.package.audit.books import ENTRY, HOUR, SECOND_HOLDER, change_json, tally
from tests.package.audit.entry_points import INVALID, UNKNOWN, VALID, Judged, branch, gateway, shared_site
from tests.support.outside import outside
from tests.support.sites import edit_json

VICTIM, FILE, LATE = "SIM-0001", "SIM-0001.json", "SIM-0001@2026-09-27T13"
OF_THE_WHOLE = ("folder", "site", "audit", "quick")
AUDITS = OF_THE_WHOLE[2:]
OF_ONE = ("file", "machine", "page", "upload")
OTHER_HASH = "0x" + "11" * 32


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_site(tmp_path_factory.mktemp("shared")) as books:
        yield books


@pytest.fixture
def books(shared, tmp_path):
    with branch(shared, tmp_path) as books:
        yield books


def everywhere(outcome, **but):
    return dict.fromkeys(OF_THE_WHOLE + OF_ONE, outcome) | but


def table(rows):
    return pytest.mark.parametrize("row", rows.values(), ids=rows)


def hour(spoil=lambda folder: None, summary=None, **record):
    """Posts hour 2, with these lies in the victim's record."""
    return lambda b: b.post_records(
        2, b.record(0, 2, **record), b.record(1, 2), b.record(2, 2), spoil=spoil, **summary or {}
    )


def batch(spoil=lambda folder: None, summary=None, **supplement):
    """Posts batch 2, with these lies in the victim's supplement to hour 1."""
    return lambda b: b.post_batch(b.late(0, 1, **supplement), spoil=spoil, **summary or {})


def fields(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


def inside(name, change):
    return lambda folder: change_json(folder / name, change)


def text(name, change):
    return lambda folder: (folder / name).write_text(change((folder / name).read_text()))


def gone(name):
    return lambda folder: (folder / name).unlink()


def copied(name, over):
    return lambda folder: shutil.copy(folder / name, folder / over)


def twice(name, key):
    return text(name, lambda old: old.replace(f'"{key}":', f'"{key}"\n:1,"{key}":', 1))


def as_one_line(folder):
    record = json.loads((folder / FILE).read_text())
    line = {name: record[name] for name in ("tenantRef", "gpuSeconds", "rateUsdcPerGpuHour")}
    edit_json(folder / "proofs" / FILE, leases=[line])


def signed_again(key, **changes):
    def sign(folder, books):
        record = replace(decode(SignedRecord, (folder / FILE).read_bytes(), FILE), **changes)
        (folder / FILE).write_bytes(encode(sign_record(record, books.domain, key(books))))

    return sign


def one_machine_twice(b):
    other, third = b.record(1, 2), b.record(2, 2)

    def hide(folder):
        shutil.copy(folder / "SIM-0002.json", folder / FILE)
        edit_json(folder / "proofs/SIM-0002.json", proof=[])

    return b.post_records(2, b.record(0, 2), other, third, spoil=hide, tree=[other[0], other[0], third[0]])


def filed_as_the_victim(**lies):
    """The record's own id names its files, so they are renamed."""

    def rename(folder):
        for part in ("", "proofs", "samples"):
            (folder / part / f"{lies['machine_id']}.json").rename(folder / part / FILE)

    return hour(rename, **lies)


def files_of_hour_1(b):
    def swap(folder):
        shutil.rmtree(folder)
        shutil.copytree(b.folder(Hour(SITE, b.site.hour_start(1))), folder)

    return hour(swap)(b)


def next_hour(*tallies):
    """Hour 2 is honest, and gives the first holder 60 GPU-minutes. Hour 3 has these tallies, and as many."""

    def post(b):
        hour(tallies=[tally(1, 240, 60)])(b)
        return b.post_records(3, b.record(0, 3, tallies=tallies), b.record(1, 3), b.record(2, 3))

    return post


class Cheat(NamedTuple):
    """`checks` fail in `verify` of the whole bundle, and `causes` in an audit."""

    post: object
    checks: set
    causes: set
    contract: str | None = "Valid"
    slashed_for: str | None = None
    # The entry points that cannot see it, and what they say instead.
    but: dict = {}  # noqa: RUF012


def of_a_record(post, check, cause, contract="Valid", slashed_for=None, **but):
    return Cheat(post, {"records", check}, {(VICTIM, cause)}, contract, slashed_for, but)


def of_a_supplement(post, check, cause, contract="Valid", **but):
    return Cheat(post, {"supplements", check}, {(VICTIM, cause)}, contract, None, but)


def of_the_bundle(post, checks, causes, **but):
    """The victim's own entry is right."""
    return Cheat(post, checks, {("", cause) for cause in causes}, but=dict.fromkeys(OF_ONE, VALID) | but)


def broken_rule(check, verdict, **lies):
    return of_a_record(hour(**lies), check, "rules", verdict, f"a broken rule in {VICTIM}")


def not_in_its_file(post, checks, causes, slashed_for=None, contract=None, **but):
    """A lone file is judged as the record that it holds, if it holds one."""
    but = {"file": UNKNOWN, "upload": UNKNOWN} | but
    return Cheat(post, {"machines", *checks}, {(VICTIM, "machines"), *causes}, contract, slashed_for, but)


def of_a_tally(post):
    return of_a_record(post, "tallies", "tallies", **UNSEEN)


UNSEEN = {"quick": VALID}
NO_TREE = {"root", "totals"}, {("", "root"), ("", "totals")}
PROOF, SAMPLES = f"proofs/{FILE}", f"samples/{FILE}"
CHEATS = {
    "another version": broken_rule("rules", "WrongVersion", version=2),
    "61 samples": broken_rule("rules", "TooManySamples", samples=61),
    "a gross too large to store": broken_rule("rules", "WrongGross", gross_usdc=2**63),
    "above the ceiling": broken_rule("ceiling", "AboveCeiling", samples=9, energy_wh=0),
    "a broken chain": of_a_record(
        hour(prev_hash=b"\1" * 32), "link", "chain", slashed_for=f"a broken chain of {VICTIM}"
    ),
    "a chain cut to zero": of_a_record(
        hour(prev_hash=ZERO_HASH), "link", "chain", slashed_for=f"a broken chain of {VICTIM}"
    ),
    "more samples claimed": of_a_record(hour(samples=60), "samples", "inflated", **UNSEEN),
    "samples claimed of a silent meter": of_a_record(
        hour(count=0, ended=False, samples=60), "samples", "inflated", **UNSEEN
    ),
    "a dearer rate": Cheat(
        hour(rate_usdc_per_gpu_hour=1_800_000, gross_usdc=2_400_000),
        {"records", "leases", "samples"},
        {(VICTIM, "inflated")},
        but=UNSEEN,
    ),
    "less energy": of_a_record(hour(energy_wh=1), "samples", "misstated", **UNSEEN),
    "an altered sample": of_a_record(
        hour(forge=lambda all_: (replace(all_[0], watts=3600), *all_[1:])), "samples", "samples", **UNSEEN
    ),
    "an invented sample": of_a_record(
        hour(forge=lambda all_: (*all_, replace(all_[0], minute=45))), "samples", "samples", **UNSEEN
    ),
    "two tenants as one line": of_a_record(hour(as_one_line), "samples", "leases", **UNSEEN),
    "no signature": of_a_record(
        hour(fields(FILE, signature="0x")), "signature", "signature", "MalformedSignature"
    ),
    "another custodian named": of_a_record(
        hour(fields(FILE, custodian="0x" + "11" * 20)), "custodian", "signature"
    ),
    "a wrong proof": of_a_record(hour(fields(PROOF, index=1)), "proof", "proof", "BadProof", **UNSEEN),
    "a proof left out": of_a_record(hour(gone(PROOF)), "proof", "proof", None, **UNSEEN),
    "samples left out": of_a_record(hour(gone(SAMPLES)), "samples", "samples", file=VALID, **UNSEEN),
    "a key twice in a proof": of_a_record(
        hour(twice(PROOF, "index")), "proof", "proof", None, file=UNKNOWN, **UNSEEN
    ),
    "a key twice in a sample": of_a_record(
        hour(twice(SAMPLES, "watts")), "samples", "samples", file=UNKNOWN, **UNSEEN
    ),
    "a key twice in a record": not_in_its_file(hour(twice(FILE, "samples")), *NO_TREE),
    "a record left out": not_in_its_file(hour(gone(FILE)), *NO_TREE),
    "one machine twice to hide another": not_in_its_file(
        one_machine_twice,
        {"totals", "records", "proof"},
        {("", "totals"), ("SIM-0002", "proof"), ("SIM-0003", "proof")},
        "two records of SIM-0002",
        "BadProof",
        file=INVALID,
        upload=INVALID,
    ),
    "a machine that is not listed": not_in_its_file(
        filed_as_the_victim(machine_id="SIM-0000"),
        {"totals"},
        {("", "totals")},
        "a broken rule in SIM-0000",
        "MachineNotListed",
        file=INVALID,
        upload=INVALID,
    ),
    "false GPU time in the totals": of_the_bundle(hour(summary={"gpu_seconds": 1}), {"totals"}, ["totals"]),
    "false energy in the totals": of_the_bundle(hour(summary={"energy_wh": 1}), {"totals"}, ["totals"]),
    "a false gross in the totals": of_the_bundle(hour(summary={"gross_usdc": 1}), {"totals"}, ["totals"]),
    "a false hour file": of_the_bundle(hour(fields("_hour.json", recordCount=4)), {"hour file"}, ["cover"]),
    # Tallies
    "a tally of more minutes than the samples": of_a_tally(hour(tallies=[tally(2, 61)])),
    "a tally of a booking that the samples lack": of_a_tally(hour(tallies=[tally(2, 60, holder=b"\1" * 32)])),
    "a tally that the custodian signed": of_a_tally(hour(tallies=[tally(2, 60, key=lambda b: b.key)])),
    "a tally of another machine": of_a_tally(hour(tallies=[tally(2, 60, machine=1)])),
    "a tally of an hour to come": of_a_tally(hour(tallies=[tally(2, 60, 60)])),
    "two tallies that differ on a late hour": of_a_tally(hour(tallies=[tally(1, 300), tally(1, 360, 60)])),
    "a tally that inflates the hour before": of_a_tally(next_hour(tally(1, 240, 66, 60))),
    "a tally that changes an earlier hour": of_a_tally(next_hour(tally(1, 246, 60, 60))),
    "a key twice in a tally": of_a_record(
        hour(twice(SAMPLES, "holder"), tallies=[tally(2, 60)]), "samples", "samples", file=UNKNOWN, **UNSEEN
    ),
    # Supplements
    "another machine's record as the original": of_a_supplement(
        lambda b: batch(original=b.originals[1, 1])(b), "original", "original", "WrongOriginal"
    ),
    "an original with a wrong proof": of_a_supplement(
        lambda b: batch(original=replace(b.originals[0, 1], index=1))(b),
        "original",
        "original",
        "OriginalInvalid",
    ),
    "a supplement to no record": of_a_supplement(
        batch(prev_hash=ZERO_HASH), "original", "original", "WrongOriginal"
    ),
    "61 samples together": of_a_supplement(batch(after=39), "together", "original", "TooManyTogether"),
    "a supplement of nothing": of_a_supplement(batch(count=40), "adds", "rules", "NothingAdded"),
    "an inflated supplement": of_a_supplement(batch(energy_wh=1001), "samples", "inflated", **UNSEEN),
    "minutes billed twice": of_a_supplement(
        batch(count=50, after=30, ended=False), "link", "chain", **UNSEEN
    ),
    "a minute left out": of_a_supplement(batch(after=41), "link", "chain", **UNSEEN),
    "all but the last minute left out": of_a_supplement(batch(after=59), "link", "chain", **UNSEEN),
    "a meter that signed two hours": of_a_supplement(batch(watts=1), "link", "chain", **UNSEEN),
    "false totals of a batch": of_the_bundle(batch(summary={"gross_usdc": 1}), {"totals"}, ["totals"]),
    "a false batch file": of_the_bundle(
        batch(fields("_batch.json", recordCount=4)), {"batch file"}, ["cover"]
    ),
    "a batch out of order": of_the_bundle(
        lambda b: b.post_batch(b.late(1, 1, count=20, ended=False), b.late(0, 1)),
        {"root", "supplements", "link"},
        ["root"],
    )._replace(causes={("", "root"), ("SIM-0002", "chain")}),
    "a machine-hour twice in a batch": Cheat(
        lambda b: b.post_batch(b.late(0, 1), tree=[b.late(0, 1)[0], b.late(0, 1, count=50)[0]]),
        {"files", "root", "totals", "supplements", "proof"},
        {("", "files"), ("", "root"), ("", "totals"), (VICTIM, "proof")},
        "BadProof",
    ),
}


def name_in(folder):
    return LATE if folder.name.startswith("supplements") else VICTIM


@pytest.mark.parametrize("post", [hour(), batch()], ids=["hour", "batch"])
def test_honest_post__is_valid_everywhere(books, post):
    judged = Judged(books, folder := post(books), name_in(folder))

    assert (judged.outcomes, judged.contract, judged.slashed_for) == (everywhere(VALID), "Valid", [])


@table(CHEATS)
def test_posted_cheat__is_invalid_everywhere(books, row):
    judged = Judged(books, folder := row.post(books), name_in(folder))

    assert judged.outcomes == everywhere(INVALID, **row.but)
    assert (judged.failed("site"), judged.failed("folder")) == (row.checks, row.checks)
    assert (judged.causes("failed"), judged.contract) == (row.causes, row.contract)
    assert judged.slashed_for == ([row.slashed_for] if row.slashed_for else [])


@pytest.mark.parametrize(
    "post",
    [
        next_hour(tally(1, 240, 60, 60), tally(3, 20, holder=SECOND_HOLDER)),
        # Hour 1 was posted unfinished, with 240 GPU-minutes.
        hour(tallies=[tally(1, 360), tally(1, 360, 60)]),
        hour(ended=False, tallies=[tally(2, 360)]),
    ],
    ids=["on time", "late", "of an unfinished hour"],
)
def test_honest_tallies__are_valid_everywhere(books, post):
    judged = Judged(books, post(books))

    assert judged.outcomes == everywhere(VALID)
    assert ("tallies", "passed") in [check[:2] for check in judged.reports["machine"].checks]
    assert (VICTIM, "uncompared") not in judged.causes("warning")


@pytest.mark.parametrize(
    ("damage", "warns"),
    [
        (gone(SAMPLES), True),
        (inside(SAMPLES, lambda it: it["samples"].pop()), True),
        (copied("samples/SIM-0002.json", SAMPLES), True),
        (inside(SAMPLES, lambda it: it["tallies"][0].update(gpuMinutes=[1, 60])), False),
    ],
    ids=["left out", "a sample dropped", "another machine's", "a tally changed"],
)
def test_source_damages_the_hour_before__that_is_not_held_against_a_tally(books, damage, warns):
    folder = next_hour(tally(1, 240, 60, 60))(books)
    damage(books.folder(Hour(SITE, books.site.hour_start(2))))

    judged = Judged(books, folder)

    assert judged.outcomes == everywhere(VALID, audit=UNKNOWN)
    assert ((VICTIM, "uncompared") in judged.causes("warning")) == warns


def test_changed_tally_in_a_copy__is_invalid_itself_and_says_nothing_of_the_site(books):
    row = beside(SAMPLES, lambda it: it["tallies"][0].update(gpuMinutes=[61]), "tallies")
    row.change(folder := hour(tallies=[tally(2, 60)])(books))

    judge_damage(books, row, folder, VICTIM)


def test_audit__in_several_processes__compares_tallies_with_the_hour_before(books, monkeypatch):
    next_hour(tally(1, 246, 60, 60))(books)
    monkeypatch.setattr("sledger.audit.auditor._WORTH_WORKERS", 0)

    with audit_site(SITE, books.site.deployment, books.site.rpc, bundles=books.bundles, jobs=2) as audit:
        (failed,) = [each for each in audit.findings() if each.level == "failed"]

    assert failed.detail.endswith("246 GPU-minutes in 2026-09-27T13, and another tally gives 240")


def test_first_hour_with_a_prev_hash__is_invalid_everywhere_and_slashed(books):
    entries = books.record(0, 2), books.record(1, 2), books.record(2, 2, prev_hash=b"\1" * 32)

    judged = Judged(books, books.post_records(2, *entries), "SIM-0003")

    assert (judged.outcomes, judged.failed("file")) == (everywhere(INVALID), {"link"})
    assert judged.slashed_for == ["a broken rule in SIM-0003"]


def test_supplement_after_the_hours_end__is_invalid_wherever_samples_are_read(books):
    judged = Judged(books, books.post_batch(books.late(1, 1)), "SIM-0002@2026-09-27T13")

    # An hour that has ended is not searched for a supplement.
    assert judged.outcomes == everywhere(INVALID, quick=VALID, machine=UNKNOWN)
    assert (judged.failed("file"), judged.causes("failed")) == ({"link"}, {("SIM-0002", "chain")})


def test_files_of_another_hour_under_the_posted_cid__are_invalid_and_name_every_machine(books):
    judged = Judged(books, files_of_hour_1(books))

    # By itself, the file is the genuine record of hour 1.
    assert judged.outcomes == everywhere(INVALID, upload=VALID)
    assert {(f"SIM-000{n}", "machines") for n in (1, 2, 3)} <= judged.causes("failed")


def test_one_supplement_in_two_batches__is_seen_only_by_an_audit(books):
    judged = Judged(books, books.post_batch(books.late(0, 0)), ENTRY.removesuffix(".json"))

    assert judged.outcomes == everywhere(VALID, **dict.fromkeys(AUDITS, INVALID))
    assert [each.detail for each in judged.findings if each.level == "failed"] == [
        "batch 1 has already added to this record"
    ]


def test_withheld_minutes__are_valid_everywhere_with_a_warning(books):
    judged = Judged(books, hour(count=40, ended=False)(books))

    assert (judged.outcomes, judged.slashed_for) == (everywhere(VALID), [])
    assert (books.site.hour_start(2), "unfinished") in [
        (each.hour_start, each.cause) for each in judged.findings
    ]


@pytest.mark.parametrize(
    ("lies", "withhold", "slashed_for"),
    [
        ({"gross_usdc": 1}, lambda folder: shutil.rmtree(folder / "proofs"), "a broken rule in"),
        ({"gross_usdc": 1}, gone("SIM-0002.json"), "a broken rule in"),
        ({"prev_hash": ZERO_HASH}, gone("SIM-0002.json"), "a broken chain of"),
        ({"prev_hash": ZERO_HASH}, gone(SAMPLES), "a broken chain of"),
        ({"prev_hash": ZERO_HASH}, fields(FILE, signature="0x"), "a broken chain of"),
    ],
)
def test_cheat_that_the_tree_proves__stays_invalid_though_the_source_is_damaged(
    books, lies, withhold, slashed_for
):
    folder = hour(**lies)(books)
    withhold(folder)

    judged = Judged(books, folder)

    assert [judged.outcomes[name] for name in OF_THE_WHOLE] == [INVALID] * len(OF_THE_WHOLE)
    assert judged.slashed_for == [f"{slashed_for} {VICTIM}"]


def test_broken_link_to_a_record_that_itself_fails__is_invalid_everywhere(books):
    hour(energy_wh=1)(books)
    entries = books.record(0, 3, prev_hash=ZERO_HASH), books.record(1, 3), books.record(2, 3)

    judged = Judged(books, books.post_records(3, *entries))

    assert (judged.outcomes, judged.causes("failed")) == (
        everywhere(INVALID),
        {(VICTIM, "misstated"), (VICTIM, "chain")},
    )


class Damage(NamedTuple):
    """`checks` fail when the changed folder is handed over, and `file` when the victim's file is."""

    change: object
    checks: set
    file: set | str
    contract: str | None = "Valid"
    but: dict = {}  # noqa: RUF012


def in_a_record(check, verdict, **changes):
    in_place = not changes.keys() & {"machineId", "site", "hourStart"}
    is_signed = not changes.keys() & {"signature", "custodian"}
    checks = {"records", check} if in_place else {"machines", "totals"}
    checks |= {"root"} if is_signed else set()
    checks |= {"totals"} if changes.keys() & {"gpuSeconds", "energyWh", "grossUsdc"} else set()
    return Damage(fields(FILE, **changes), checks, {check}, verdict, {"upload": INVALID})


def in_a_supplement(check, verdict, **changes):
    return in_a_record(check, verdict)._replace(change=fields(ENTRY, **changes), checks=None)


def beside(name, change, *checks, contract="Valid"):
    is_late = "@" in name
    whole = {"supplements" if is_late else "records", *checks}
    return Damage(inside(name, change), whole, {*checks}, contract, {} if is_late else UNSEEN)


def elsewhere(change, *checks, **but):
    """The victim's own files are whole."""
    return Damage(change, {*checks}, VALID, but=dict.fromkeys(OF_ONE, VALID) | but)


def hold_nothing(hour):
    for sample in hour["samples"]:
        sample["holders"] = {holder: [] for holder in sample["holders"]}


LOST = {"machines", "root", "totals"}
LATE_PROOF, LATE_SAMPLES = f"proofs/{ENTRY}", f"samples/{ENTRY}"
HOUR_DAMAGE = {
    "version": in_a_record("rules", "WrongVersion", version=2),
    "half an hour": in_a_record("rules", "PartialHour", hourStart="2026-09-27T13:30:00Z"),
    "61 samples": in_a_record("rules", "TooManySamples", samples=61),
    "a part of a minute": in_a_record("rules", "PartialMinute", gpuSeconds=19_201),
    "the rate": in_a_record("rules", "RateAboveLimit", rateUsdcPerGpuHour="99999999999"),
    "far more energy": in_a_record("rules", "EnergyAboveLimit", energyWh=10**6),
    "the gross": in_a_record("rules", "WrongGross", grossUsdc="4800001"),
    "an unknown machine": in_a_record("machine", "MachineNotListed", machineId="nobody"),
    "an unknown site": in_a_record("machine", "MachineNotListed", site="elsewhere"),
    "before the machine's start": in_a_record(
        "machine", "MachineNotListed", hourStart="1970-01-01T00:00:00Z"
    ),
    "fewer samples": in_a_record("ceiling", "AboveCeiling", samples=10),
    "another machine": in_a_record("signature", "WrongSigner", machineId="SIM-0002"),
    "the energy": in_a_record("signature", "WrongSigner", energyWh=1),
    "the tenant": in_a_record("signature", "WrongSigner", tenantRef=OTHER_HASH),
    "prevHash": in_a_record("signature", "WrongSigner", prevHash=OTHER_HASH),
    "the signature": in_a_record("signature", "MalformedSignature", signature="0x1234"),
    "the custodian": in_a_record("custodian", "Valid", custodian="0x" + "11" * 20),
    "an hour to come": Damage(fields(FILE, hourStart="2030-01-01T00:00:00Z"), LOST, UNKNOWN, "HourNotPosted"),
    "the proof's index": beside(PROOF, lambda it: it.update(index=1), "proof", contract="BadProof"),
    "a short proof": beside(PROOF, lambda it: it["proof"].pop(), "proof", contract="BadProof"),
    "a line's rate": beside(
        PROOF, lambda it: it["leases"][0].update(rateUsdcPerGpuHour="1"), "leases", "samples"
    ),
    "two tenants as one line": Damage(as_one_line, {"records", "samples"}, {"samples"}, but=UNSEEN),
    "a sample dropped": beside(SAMPLES, lambda it: it["samples"].pop(), "samples"),
    "a reading": beside(SAMPLES, lambda it: it["samples"][3]["gpus"][0].__setitem__(0, 1), "samples"),
    "the hour's end": beside(SAMPLES, lambda it: it.update(ended=True), "samples"),
    "the meter's signature": beside(SAMPLES, lambda it: it.update(signature=None), "samples"),
    "the agreements": beside(SAMPLES, lambda it: it.update(contracts={}), "samples"),
    "a holder of nothing": beside(SAMPLES, hold_nothing, "samples"),
    "another machine's samples": Damage(
        copied("samples/SIM-0002.json", SAMPLES), {"records", "samples"}, {"samples"}, but=UNSEEN
    ),
    "the samples left out": Damage(gone(SAMPLES), {"records", "samples"}, VALID, but=UNSEEN),
    "the proof left out": Damage(gone(PROOF), {"records", "proof"}, UNKNOWN, None, UNSEEN),
    "the record left out": Damage(gone(FILE), LOST, UNKNOWN, None),
    "the record cut short": Damage(text(FILE, lambda _: "{"), LOST, UNKNOWN, None),
    "another record in its place": Damage(
        copied("SIM-0002.json", FILE), LOST, {"path"}, but={"upload": VALID}
    ),
    "another record left out": elsewhere(gone("SIM-0002.json"), *LOST),
    "a stray file": elsewhere(lambda folder: (folder / "notes.txt").write_text("x"), **UNSEEN),
    "the hour file": elsewhere(fields("_hour.json", recordCount=4), "hour file"),
}
BATCH_DAMAGE = {
    "the gross": in_a_supplement("rules", "WrongGross", grossUsdc="2400001"),
    "an unknown machine": in_a_supplement("machine", "MachineNotListed", machineId="nobody"),
    "fewer samples": in_a_supplement("ceiling", "AboveCeiling", samples=19, energyWh=0),
    "no samples": in_a_supplement("adds", "NothingAdded", samples=0, gpuSeconds=0, energyWh=0, grossUsdc="0"),
    "the energy": in_a_supplement("signature", "WrongSigner", energyWh=1),
    "the hour": in_a_supplement("signature", "WrongSigner", hourStart="2030-01-01T00:00:00Z"),
    "prevHash": in_a_supplement("signature", "WrongSigner", prevHash=OTHER_HASH),
    "the custodian": in_a_supplement("custodian", "Valid", custodian="0x" + "11" * 20),
    "a batch to come": Damage(fields(ENTRY, batch=3), {"files", "totals"}, UNKNOWN, "BatchNotPosted"),
    "the proof's index": beside(LATE_PROOF, lambda it: it.update(index=1), "proof", contract="BadProof"),
    "the original's index": beside(
        LATE_PROOF, lambda it: it["original"].update(index=1), "original", contract="OriginalInvalid"
    ),
    "the original's energy": beside(
        LATE_PROOF,
        lambda it: it["original"]["record"].update(energyWh=1),
        "original",
        contract="WrongOriginal",
    ),
    "the original's signature": beside(
        LATE_PROOF,
        lambda it: it["original"]["record"].update(signature="0x"),
        "original",
        contract="OriginalInvalid",
    ),
    "a line's rate": beside(
        LATE_PROOF, lambda it: it["leases"][0].update(rateUsdcPerGpuHour="1"), "leases", "samples"
    ),
    "a sample dropped": beside(LATE_SAMPLES, lambda it: it["samples"].pop(), "samples"),
    "afterCount": beside(LATE_SAMPLES, lambda it: it.update(afterCount=39), "samples"),
    "an absurd afterCount": beside(LATE_SAMPLES, lambda it: it.update(afterCount=255), "samples"),
    "afterHead": beside(LATE_SAMPLES, lambda it: it.update(afterHead=OTHER_HASH), "samples"),
    "a silent meter": beside(
        LATE_SAMPLES, lambda it: it.update(samples=[], ended=False, signature=None), "samples"
    ),
    "the agreements": beside(LATE_SAMPLES, lambda it: it.update(contracts={}), "samples"),
    "the samples left out": Damage(gone(LATE_SAMPLES), {"supplements", "samples"}, VALID),
    "the proof left out": Damage(gone(LATE_PROOF), {"supplements", "proof"}, UNKNOWN, None),
    "the supplement left out": Damage(gone(ENTRY), {"files", "root", "totals"}, UNKNOWN, None),
    "the supplement cut short": Damage(
        text(ENTRY, lambda _: "{"), {"files", "root", "totals"}, UNKNOWN, None
    ),
    "the supplement again": elsewhere(copied(ENTRY, "again.json"), "files", "root"),
    "a stray file": elsewhere(lambda folder: (folder / "notes.txt").write_text("x")),
    "the batch file": elsewhere(fields("_batch.json", recordCount=4), "batch file"),
}


def judge_damage(books, row, folder, name, url=None):
    judged, file = Judged(books, folder, name, url), INVALID if isinstance(row.file, set) else row.file

    assert judged.outcomes == everywhere(UNKNOWN, folder=INVALID, file=file) | row.but
    assert "cid" in judged.failed("folder")
    assert row.checks is None or judged.failed("folder") == {"cid", *row.checks}
    assert file != INVALID or judged.failed("file") == row.file
    assert (judged.contract, judged.slashed_for) == (row.contract, [])
    assert (judged.causes("failed"), ("", "swapped") in judged.causes("unknown")) == (set(), True)


@table(HOUR_DAMAGE)
def test_changed_copy_of_an_hour__is_invalid_itself_and_says_nothing_of_the_site(books, row):
    row.change(folder := books.folder(Hour(SITE, books.site.hour_start(1))))

    judge_damage(books, row, folder, VICTIM)


@table(BATCH_DAMAGE)
def test_changed_copy_of_a_batch__is_invalid_itself_and_says_nothing_of_the_site(books, row):
    row.change(folder := books.folder(Batch(SITE, 1)))

    judge_damage(books, row, folder, ENTRY.removesuffix(".json"))


@pytest.mark.parametrize(
    "name", ["the energy", "the record left out", "the samples left out", "a stray file"]
)
def test_gateway_changes_an_honest_hour__says_nothing_of_the_site(books, name):
    row, folder = HOUR_DAMAGE[name], books.folder(Hour(SITE, books.site.hour_start(1)))
    row.change(folder)

    with gateway(books) as url:
        # Even a quick audit hashes what it has had to download.
        judge_damage(books, row._replace(but=row.but | {"quick": UNKNOWN}), folder, VICTIM, url)


@pytest.mark.parametrize(
    "name", ["less energy", "a record left out", "another machine's record as the original"]
)
def test_gateway_gives_a_posted_cheat__it_is_invalid_everywhere(books, name):
    folder = CHEATS[name].post(books)

    with gateway(books) as url:
        assert Judged(books, folder, name_in(folder), url).outcomes == everywhere(INVALID, **CHEATS[name].but)


@pytest.mark.parametrize(
    ("key", "check", "verdict"),
    [(lambda books: books.key, "proof", "BadProof"), (lambda _: new_key(), "signature", "WrongSigner")],
    ids=["the site's key", "another key"],
)
def test_record_signed_after_the_post__is_invalid_itself_and_says_nothing_of_the_site(
    books, key, check, verdict
):
    folder = books.folder(Hour(SITE, books.site.hour_start(1)))
    genuine = shutil.copytree(books.bundles, books.bundles.with_name("genuine"))
    signed_again(key, energy_wh=1)(folder, books)
    # The upload's proof comes from the damaged source, so only a wrong signer is its own fault.
    but = {"upload": INVALID if check == "signature" else UNKNOWN}

    judge_damage(
        books, Damage(None, {"root", "totals", "records", check}, {check}, verdict, but), folder, VICTIM
    )
    alone = shutil.copy(folder / FILE, books.bundles.with_name("emailed.json"))
    assert books.verifier(bundles=genuine).record(alone).verdict.name == verdict


@pytest.mark.parametrize(
    "damage", [shutil.rmtree, gone(FILE), fields(FILE, energyWh=1)], ids=["all", "left out", "changed"]
)
def test_source_lacks_the_hour_before__the_link_could_not_be_checked(books, damage):
    folder = hour()(books)
    damage(books.folder(Hour(SITE, books.site.hour_start(1))))

    judged = Judged(books, folder)

    assert (judged.outcomes, judged.slashed_for) == (everywhere(UNKNOWN), [])
    # With no source, only the files that are handed over are asked about.
    assert [
        check.name for check in books.verifier().record(folder / FILE).checks if check.status == "skipped"
    ] == ["link"]


@pytest.mark.parametrize("damage", [gone(SAMPLES), fields(SAMPLES, signature="0x" + "11" * 65)])
def test_source_lacks_the_originals_samples__the_link_could_not_be_checked(books, damage):
    folder = batch()(books)
    damage(books.folder(Hour(SITE, books.site.hour_start(1))))

    assert Judged(books, folder, LATE).outcomes == everywhere(UNKNOWN, quick=VALID)
    assert books.verifier().record(folder / f"{LATE}.json").valid


def test_source_lacks_the_bundle__could_not_check(books):
    shutil.rmtree(folder := books.folder(Hour(SITE, books.site.hour_start(1))))

    judged = Judged(books, folder)

    assert (judged.outcomes, judged.causes("unknown")) == (everywhere(UNKNOWN), {("", "missing")})


@pytest.mark.parametrize(
    ("post", "verdict"), [(hour, "HourNotPosted"), (batch, "BatchNotPosted")], ids=["hour", "batch"]
)
def test_not_posted_yet__could_not_check(books, post, verdict):
    judged = Judged(books, folder := post(summary={"sent": False})(books), name_in(folder))

    # An audit is of what is posted.
    assert judged.outcomes == everywhere(UNKNOWN, **dict.fromkeys(AUDITS, VALID))
    assert judged.contract == verdict


def test_supplement_to_an_hour_that_is_not_posted_yet__could_not_check(books):
    hour(count=5, ended=False, summary={"sent": False})(books)

    judged = Judged(books, books.post_batch(books.late(0, 2)), "SIM-0001@2026-09-27T14")

    assert (judged.outcomes, judged.contract) == (everywhere(UNKNOWN), "OriginalInvalid")


def test_rpc_endpoint_is_behind__could_not_check_even_a_machine_that_it_has_not_seen(books):
    folder, site = hour()(books), books.site
    with outside(site.rpc, stalled_at=site.early_block) as behind:
        verifier = Verifier(site.deployment, rpc := behind.url, bundles=books.bundles)
        reports = [verifier.folder(folder), *(verifier.record(folder / f"SIM-000{n}.json") for n in (1, 3))]
        with pytest.raises(SledgerError, match="is not posted"):
            verifier.site_hour(SITE, folder.name)
        options = {"bundles": books.bundles, "since": folder.name}
        with pytest.raises(SledgerError, match="No hour"), audit_site(SITE, site.deployment, rpc, **options):
            pass

    assert [(each.outcome, each.verdict) for each in reports] == [
        (UNKNOWN, None),
        (UNKNOWN, Verdict.HourNotPosted),
        (UNKNOWN, Verdict.MachineNotListed),
    ]


def test_gateway_answers_a_cid_with_another_hour__could_not_check(books):
    first, second = (books.folder(Hour(SITE, books.site.hour_start(n))) for n in (0, 1))
    cid = next(check.detail for check in books.verifier().folder(second).checks if check.name == "cid")
    shutil.copytree(first, second, dirs_exist_ok=True)

    with gateway(books) as url:
        assert books.verifier(bundles=url).cid(cid).outcome == UNKNOWN


@pytest.mark.parametrize(
    ("post", "revoked", "verdict"),
    [
        (hour(samples=61), 1, "TooManySamples"),
        (hour(), 1, "HourVoid"),
        (batch(), 1, "BatchVoid"),
        (batch(), 0, "OriginalInvalid"),
    ],
)
def test_voided_afterwards__is_invalid_itself_and_is_not_counted_in_the_site(books, post, revoked, verdict):
    books.rotate()
    Provider(books.site.contracts, books.site.operator).vouch(SITE)
    folder = post(books)
    books.govern("revokeKey", books.site.keys[revoked].address, 0)

    judged = Judged(books, folder, name_in(folder))

    # A void batch, or a void hour, is not searched for a supplement.
    search = {"machine": UNKNOWN} if name_in(folder) == LATE else {}
    assert judged.outcomes == everywhere(INVALID, **search, **dict.fromkeys(AUDITS, VALID))
    assert (judged.contract, ("", "void") in judged.causes("warning")) == (verdict, True)
    assert judged.slashed_for == [f"a broken rule in {VICTIM}"] * (verdict == "TooManySamples")


def test_commands__exit_alike_on_a_wrong_original_and_on_a_gateway_that_leaves_out_a_file(books, sledger):
    def exits(source, *target):
        options = ("--bundles", source, *books.site.options)
        return sledger("verify", "--site", SITE, *target, *options).code, sledger(
            "audit", SITE, *options
        ).code

    (file := books.bundles / SITE / HOUR / "SIM-0002.json").rename(kept := books.bundles / "kept")
    with gateway(books) as url:
        assert exits(url, "--hour", HOUR) == (2, 2)
    kept.rename(file)
    batch(original=books.originals[1, 1])(books)
    assert exits(books.bundles, "--batch", 2) == (1, 1)
