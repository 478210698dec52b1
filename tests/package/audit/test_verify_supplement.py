import json
import shutil
from dataclasses import replace
from functools import reduce

import pytest

from sledger.audit import Verdict, Verifier
from sledger.bundles.cids import folder_cid
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import Batch, Hour, Original, bundle_folder
from sledger.bundles.sources import bundle_limits
from sledger.bundles.writing import Companions, write_bundle
from sledger.demo.site import SITE
from sledger.protocol.billing import Evidence, LateEvidence, Terms, build_record
from sledger.protocol.cids import format_cid
from sledger.protocol.fields import ZERO_HASH, keccak
from sledger.protocol.ids import pack_id
from sledger.protocol.listings import summarise
from sledger.protocol.records import record_hash, sign_record
from sledger.protocol.samples import GpuSample, Sample, SampleChain
from sledger.protocol.tree import Tree
from tests.support.devices import serve_folder
from tests.support.sites import edit_json, simulated_site

MACHINES = ("SIM-0001", "SIM-0002")
HOUR, BATCH = "2026-09-27T12", "supplements-000001"
ENTRY = f"SIM-0001@{HOUR}.json"
HOLDER = keccak(b"holder")
CONTRACTS = {HOLDER: Terms(keccak(b"tenant"), 900_000)}


class Books:
    """Posts hours and batches straight to the Ledger, as a custodian that may be dishonest."""

    def __init__(self, site):
        self.site, self.key = site, site.keys[0]
        self.ledger, self.domain = site.contracts.ledger, site.contracts.domain
        self.originals = {}

    def samples(self, machine, hour, count, *, after=None, ended=False, watts=3000):
        """The hour's first `count` samples, or those of them that come `after` so many."""
        chain = SampleChain(self.domain, MACHINES[machine], self.site.hour_start(hour), 8)
        gpus = (GpuSample(90, 300, 60, "ok", 0),) * 8
        taken = tuple(Sample(n, watts, "pdu", None, {HOLDER: tuple(range(8))}, gpus) for n in range(count))
        checkpoint = chain.checkpoint(reduce(chain.extend, taken, chain.start()), ended=ended)
        signature = self.site.meter_keys[machine].sign(checkpoint) if count else None
        fields = (1, chain.machine_id, chain.hour_start, ended, signature, CONTRACTS)
        if after is None:
            return Evidence(*fields, taken)
        return LateEvidence(
            *fields, taken[after:], after, reduce(chain.extend, taken[:after], chain.start()).hash
        )

    def post_hour(self, hour, counts, *, ended=(False, False)):
        bundle, records = Hour(SITE, self.site.hour_start(hour)), []
        evidence = [self.samples(n, hour, count, ended=ended[n]) for n, count in enumerate(counts)]
        for machine, each in enumerate(evidence):
            before = self.originals.get((machine, hour - 1))
            prev_hash = record_hash(before.record, self.domain) if before else ZERO_HASH
            records.append(sign_record(build_record(each, SITE, prev_hash), self.domain, self.key))
        summary = write_bundle(
            self.folder(bundle), bundle, self.domain, records, map(Companions.of, evidence)
        )
        self.site.advance_to(bundle.start + 3600)
        self.ledger.post_hour(SITE, bundle.start, summary, self.key)
        tree = self.tree(records)
        self.originals |= {(n, hour): Original(each, n, tree.proof(n)) for n, each in enumerate(records)}

    def late(self, machine, hour, *, count=60, after=None, ended=True, watts=3000, **lies):
        """A supplement, and what lies beside it."""
        original = self.originals[machine, hour]
        after = original.record.samples if after is None else after
        evidence = self.samples(machine, hour, count, after=after, ended=ended, watts=watts)
        supplement = build_record(evidence, SITE, record_hash(original.record, self.domain))
        return replace(supplement, **lies), Companions.of(evidence, original)

    def post_batch(self, *entries, unwritten=(), **lies):
        """`unwritten` supplements are counted in the tree, and have no files."""
        bundle = Batch(SITE, self.ledger.next_batch(SITE))
        signed = [sign_record(each, self.domain, self.key, bundle.number) for each, _ in entries]
        folder = self.folder(bundle)
        cid = write_bundle(folder, bundle, self.domain, signed, [beside for _, beside in entries]).cid
        counted = [*signed, *unwritten]
        summary = summarise(counted, self.tree(counted).root, cid)._replace(**lies)
        self.site.chain.node.send(
            self.ledger.functions.postSupplements(pack_id(SITE), bundle.number, summary), self.key
        )
        return folder

    def rotate(self):
        functions, self.key = self.site.contracts.registry.functions, self.site.keys[1]
        self.site.chain.node.send(functions.nameKey(pack_id(SITE), self.key.address), self.site.governance)
        self.site.chain.node.send(functions.acceptKey(pack_id(SITE)), self.key)

    def revoke(self, key):
        revocation = self.site.contracts.registry.functions.revokeKey(key.address, 0)
        self.site.chain.node.send(revocation, self.site.governance)

    def folder(self, bundle):
        return bundle_folder(self.site.bundles, bundle)

    def tree(self, records):
        return Tree([record_hash(record, self.domain) for record in records])

    def verifier(self, **source):
        return Verifier(self.site.deployment, self.site.rpc, **source)


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """Three hours and two batches, the second under a new key. Tests must leave it as it is."""
    with simulated_site(tmp_path_factory.mktemp("late"), machines=2, hours=100) as site:
        books = Books(site)
        books.post_hour(0, (40, 0))
        books.post_hour(1, (10, 30))
        books.post_batch(books.late(0, 0), books.late(0, 1), books.late(1, 0))
        books.rotate()
        books.post_hour(2, (60, 20), ended=(True, False))
        books.post_batch(books.late(1, 1, count=45, ended=False))
        yield books


@pytest.fixture
def books(site):
    books = Books(site)
    books.post_hour(0, (40, 30), ended=(False, True))
    return books


@pytest.fixture
def bundles(honest, tmp_path):
    return shutil.copytree(honest.site.bundles, tmp_path / "bundles")


@pytest.fixture
def folder(bundles):
    return bundles / SITE / BATCH


@pytest.fixture
def supplement(folder):
    return folder / ENTRY


@pytest.fixture
def verify(sledger, honest):
    return lambda *arguments: sledger("verify", *arguments, *honest.site.options)


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def failures(report):
    return {name for name, status in statuses(report).items() if status == "failed"}


def failed_names(report):
    reports = (report, *report.supplements)
    return {check.name for each in reports for check in each.checks if check.status == "failed"}


def change_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_verify__honest_supplement__is_shown_apart_from_its_original(verify, supplement):
    result = verify(supplement)

    assert (result.code, result.out.count("\n  ok ")) == (0, 14)
    assert result.out.startswith(f"Supplement to SIM-0001 at SIM-1, hour {HOUR} UTC, in batch 1\n")
    assert "\nThis supplement adds 20 samples: 9,600 GPU-seconds" in result.out
    assert "\nThe original has 40 samples: 19,200 GPU-seconds" in result.out
    assert "\nTogether: 28,800 GPU-seconds in 60 samples are 8 GPU-hours, and make $7.20." in result.out


def test_verify__supplement_as_json__says_its_kind_and_has_calldata_that_the_ledger_accepts(
    verify, supplement, honest
):
    report = verify(supplement, "--calldata", "--json").json

    assert (report["kind"], report["batch"], report["verdict"]) == ("supplement", 1, "Valid")
    assert ["$2.40" in report["arithmetic"], "$4.80" in report["original"]] == [True, True]
    call = {"to": honest.domain.ledger, "data": report["calldata"]}
    assert int.from_bytes(honest.site.chain.node.web3.eth.call(call)) == 1
    assert "for the Ledger's verifySupplement:\n" + report["calldata"] in verify(supplement, "--calldata").out


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({"grossUsdc": "2400001"}, "rules"),
        ({"machineId": "nobody"}, "machine"),
        ({"samples": 19, "energyWh": 0}, "ceiling"),
        ({"samples": 0, "gpuSeconds": 0, "energyWh": 0, "grossUsdc": "0"}, "adds"),
        ({"batch": 0}, "posted"),
        ({"batch": 3}, "posted"),
        ({"batch": 2}, "signature"),
        ({"energyWh": 1}, "signature"),
        ({"hourStart": "2030-01-01T00:00:00Z"}, "signature"),
        ({"prevHash": "0x" + "11" * 32}, "signature"),
        ({"custodian": "0x" + "11" * 20}, "custodian"),
    ],
)
def test_verify__changed_field__exits_1_and_names_the_check(verify, supplement, changes, failed):
    edit_json(supplement, **changes)

    result = verify(supplement, "--json")

    assert (result.code, failures(result.json)) == (1, {failed})


@pytest.mark.parametrize(
    ("file", "change", "failed"),
    [
        ("proofs", lambda proof: proof.update(index=1), {"proof"}),
        ("proofs", lambda proof: proof["original"].update(index=1), {"original"}),
        ("proofs", lambda proof: proof["original"]["record"].update(energyWh=1), {"original"}),
        ("proofs", lambda proof: proof["original"]["record"].update(signature="0x"), {"original"}),
        ("proofs", lambda proof: proof["leases"][0].update(rateUsdcPerGpuHour="1"), {"leases", "samples"}),
        ("samples", lambda late: late["samples"].pop(), {"samples"}),
        ("samples", lambda late: late.update(afterCount=39), {"samples"}),
        ("samples", lambda late: late.update(afterCount=255), {"samples"}),
        ("samples", lambda late: late.update(afterHead="0x" + "11" * 32), {"samples"}),
        ("samples", lambda late: late.update(samples=[], ended=False, signature=None), {"samples"}),
        ("samples", lambda late: late.update(contracts={}), {"samples"}),
    ],
)
def test_verify__changed_companion_file__exits_1(verify, folder, file, change, failed):
    change_json(folder / file / ENTRY, change)

    result = verify(folder / ENTRY, "--json")

    assert (result.code, failures(result.json)) == (1, failed)
    assert (result.json["together"] is None) == (result.json["verdict"] != "Valid")


def test_verify__supplement_without_its_proof__could_not_check_until_a_source_is_given(
    verify, supplement, bundles, tmp_path
):
    alone = shutil.copy(supplement, tmp_path / "emailed.json")

    result = verify(alone, "--json")

    assert (result.code, result.json["verdict"], statuses(result.json)["proof"]) == (2, None, "unknown")
    assert set(statuses(verify(alone, "--bundles", bundles, "--json").json).values()) == {"passed"}


@pytest.mark.parametrize(
    "change", [lambda path: path.unlink(), lambda path: edit_json(path, signature="0x" + "11" * 65)]
)
def test_verify__originals_samples_missing_or_forged__skips_the_link(verify, supplement, bundles, change):
    change(bundles / SITE / HOUR / "samples/SIM-0001.json")

    result = verify(supplement)

    assert (result.code, result.out.splitlines()[-1]) == (0, "VALID, without the check of link")


def test_verify__supplement_as_a_record_or_the_reverse__is_invalid(verify, supplement, bundles, tmp_path):
    as_record = shutil.copy(supplement, tmp_path / "a.json")
    change_json(as_record, lambda fields: fields.pop("batch"))
    as_supplement = shutil.copy(bundles / SITE / HOUR / "SIM-0001.json", tmp_path / "b.json")
    edit_json(as_supplement, batch=1)

    reports = [verify(file, "--bundles", bundles, "--json").json for file in (as_record, as_supplement)]

    assert [(each["kind"], each["verdict"]) for each in reports] == [
        ("record", "WrongSigner"),
        ("supplement", "WrongSigner"),
    ]


@pytest.mark.parametrize(
    "place", [f"{BATCH}/SIM-0002@{HOUR}.json", f"supplements-000002/{ENTRY}", f"{HOUR}/SIM-0001.json"]
)
def test_verify__genuine_supplement_in_anothers_place__is_invalid(verify, supplement, bundles, place):
    result = verify(shutil.copy(supplement, bundles / SITE / place), "--bundles", bundles, "--json")

    assert (result.code, failures(result.json)) == (1, {"path"})


def test_verify__bad_input__exits_2_with_the_cause(verify, folder, bundles, tmp_path):
    fetch, other = ("--bundles", bundles), folder / f"SIM-0002@{HOUR}.json"
    change_json(other, lambda fields: fields.pop("batch"))
    edit_json(folder / ENTRY, batch="1")
    results = {
        f"{other}: batch: it is missing": verify(other),
        f"{folder / ENTRY}: batch: ": verify(folder / ENTRY),
        "it is not a record": verify(folder / "_batch.json"),
        "has posted batches 1 to 2": verify("--site", SITE, "--batch", 2**40, *fetch),
        "lists no site": verify("--site", "typo", "--batch", 1, *fetch),
        "--batch with --site": verify("--machine", "SIM-0001", "--batch", 1, *fetch),
        "or else --hour": verify("--site", SITE, "--batch", 1, "--hour", HOUR, *fetch),
        "Say where to fetch from": verify("--site", SITE, "--batch", 1),
        "cannot read it": verify("--site", SITE, "--batch", 2, "--bundles", folder),
    }

    assert [said for said, result in results.items() if result.code != 2 or said not in result.err] == []


def test_verify__honest_batch__lists_its_supplements_by_machine_then_hour(verify, folder):
    result, text = verify(folder, "--json"), verify(folder).out

    assert (result.code, result.json["kind"], result.json.keys() & {"records", "hourStart"}) == (
        0,
        "batch",
        set(),
    )
    assert [
        (each["kind"], each["machineId"], each["hourStart"][11:13]) for each in result.json["supplements"]
    ] == [
        ("supplement", "SIM-0001", "12"),
        ("supplement", "SIM-0001", "13"),
        ("supplement", "SIM-0002", "12"),
    ]
    assert text.startswith("SIM-1, batch 1 of supplements\n")
    assert "62,400 GPU-seconds in 3 supplements" in text


def test_verify__supplement_that_does_not_end_the_hour__is_valid_with_a_warning(verify, bundles):
    result = verify(bundles / SITE / "supplements-000002")

    assert result.code == 0
    assert "warning  SIM-0002@2026-09-27T13 samples: the meter signed 15 samples" in result.out


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        (lambda folder: (folder / "notes.txt").write_text("x"), {"cid"}),
        (lambda folder: shutil.copy(folder / ENTRY, folder / "again.json"), {"cid", "files"}),
        (lambda folder: edit_json(folder / "_batch.json", recordCount=4), {"cid", "batch file"}),
        (lambda folder: edit_json(folder / "_batch.json", batch=9), {"posted"}),
        (lambda folder: (folder / "samples" / ENTRY).unlink(), {"cid", "supplements"}),
        (lambda folder: (folder / "proofs" / ENTRY).unlink(), {"cid", "supplements"}),
        (lambda folder: (folder / ENTRY).unlink(), {"cid", "files", "root", "totals"}),
        (lambda folder: (folder / ENTRY).write_text("{"), {"cid", "files", "root", "totals"}),
        (lambda folder: edit_json(folder / ENTRY, batch=2), {"cid", "files", "root", "totals"}),
        (lambda folder: edit_json(folder / ENTRY, energyWh=1), {"cid", "root", "totals", "supplements"}),
    ],
)
def test_verify__tampered_batch__exits_1_and_names_the_checks(verify, folder, change, failed):
    change(folder)

    result = verify(folder, "--json")

    assert (result.code, failures(result.json)) == (1, failed)


def test_verify__genuine_batch_under_another_number__is_invalid(verify, folder):
    result = verify(folder.rename(folder.with_name("supplements-000007")), "--json")

    assert (result.code, failures(result.json)) == (1, {"path"})


def test_verify__by_number_cid_or_machine__from_a_folder_kubo_and_a_gateway(verify, bundles, folder, kubo):
    for each in (bundles / SITE).iterdir():
        Kubo(kubo.api).publish(each, bundle_limits(5))

    for source in (("--kubo", kubo.api), ("--bundles", kubo.gateway), ("--bundles", bundles)):
        whole = verify("--site", SITE, "--batch", 1, *source, "--json")
        assert whole.code == 0
        assert {status for each in whole.json["supplements"] for status in statuses(each).values()} == {
            "passed"
        }
        # This one is in the second batch, so the first must be passed over.
        one = verify("--machine", "SIM-0002", "--hour", "2026-09-27T13", *source, "--json").json
        assert [(each["batch"], each["valid"]) for each in one["supplements"]] == [(2, True)]
        if source[1] != bundles:
            assert verify(format_cid(folder_cid(folder)), *source, "--json").json == whole.json


def test_verify__cid_of_a_batch_that_was_not_posted__is_invalid(verify, folder, kubo):
    edit_json(folder / ENTRY, energyWh=1)

    result = verify(
        format_cid(Kubo(kubo.api).publish(folder, bundle_limits(5))), "--kubo", kubo.api, "--json"
    )

    assert (result.code, result.json["kind"], failures(result.json)) == (1, "batch", {"cid"})


def test_verify__gateway_lacks_the_batch__could_not_check(verify, folder, tmp_path):
    with serve_folder(tmp_path) as url:
        by_cid = verify(format_cid(folder_cid(folder)), "--bundles", url)
        by_number = verify("--site", SITE, "--batch", 1, "--bundles", url)

    assert (by_cid.code, by_number.code) == (2, 2)
    assert "neither _hour.json nor _batch.json" in by_cid.err


def test_verify__unfinished_hour_of_a_machine__shows_its_supplement_after_the_record(verify, bundles):
    result = verify("--machine", "SIM-0001", "--hour", HOUR, "--bundles", bundles)

    record, supplement = result.out.split("\n\n")
    assert result.code == 0
    assert "batch 1 has one, shown apart: valid\n19,200 GPU-seconds" in record
    assert supplement.startswith("Supplement to SIM-0001")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda folder: edit_json(folder / ENTRY, energyWh=1), "shown apart: invalid"),
        (lambda folder: (folder / ENTRY).write_text("{"), "the search for it stopped"),
        (lambda folder: (folder / ENTRY).unlink(), "none from batches 1 to 2"),
        (lambda folder: shutil.copy(folder / f"SIM-0002@{HOUR}.json", folder / ENTRY), "verify that batch"),
        (shutil.rmtree, "the search for it stopped"),
    ],
)
def test_verify__supplement_bad_or_not_found__warns_and_leaves_the_record_valid(
    verify, bundles, folder, change, said
):
    change(folder)

    result = verify("--machine", "SIM-0001", "--hour", HOUR, "--bundles", bundles, "--json")

    [check] = [check for check in result.json["checks"] if check["name"] == "supplement"]
    assert (result.code, check["status"], said in check["detail"]) == (0, "warning", True)


def test_verify__search__skips_a_finished_hour_and_earlier_batches_and_is_bounded(
    verify, bundles, monkeypatch
):
    def checks(machine, hour):
        report = verify("--machine", machine, "--hour", hour, "--bundles", bundles, "--json").json
        return {check["name"]: check["detail"] for check in report["checks"]}

    monkeypatch.setattr("sledger.audit.supplement_search._MOST_BATCHES", 1)

    assert "supplement" not in checks("SIM-0001", "2026-09-27T14")
    assert checks("SIM-0002", "2026-09-27T14")["supplement"].endswith("none from batches 2 to 2")
    assert checks("SIM-0002", "2026-09-27T13")["supplement"].endswith("later ones were not searched")


@pytest.mark.parametrize(
    ("post", "failed"),
    [
        (lambda b: b.post_batch(b.late(0, 0)), set()),
        (lambda b: b.post_batch(b.late(0, 0), gross_usdc=1), {"totals", "batch file"}),
        (lambda b: b.post_batch(b.late(0, 0, energy_wh=1)), {"supplements", "samples"}),
        # Minutes that the original has billed, and a gap after it.
        (lambda b: b.post_batch(b.late(0, 0, count=50, after=30, ended=False)), {"supplements", "link"}),
        (lambda b: b.post_batch(b.late(0, 0, after=41)), {"supplements", "link"}),
        # A meter that signed another hour than the original's, and one that went on after its end.
        (lambda b: b.post_batch(b.late(0, 0, watts=1)), {"supplements", "link"}),
        (lambda b: b.post_batch(b.late(1, 0)), {"supplements", "link"}),
        (lambda b: b.post_batch(b.late(0, 0, after=39)), {"supplements", "together"}),
        (lambda b: b.post_batch(b.late(0, 0, prev_hash=ZERO_HASH)), {"supplements", "original"}),
    ],
)
def test_verify__anchored_lies__are_caught(books, post, failed):
    assert failed_names(books.verifier().folder(post(books))) == failed


def test_verify__anchored_batch_out_of_order__fails_the_root_alone(books):
    books.post_hour(1, (10, 10))

    assert failed_names(books.verifier().folder(books.post_batch(books.late(0, 1), books.late(0, 0)))) == {
        "root"
    }


def test_verify__anchored_batch_with_a_machine_hour_twice__fails_the_files(books):
    folder = books.post_batch(books.late(0, 0), unwritten=[books.late(0, 0, count=50)[0]])

    assert "files" in failed_names(books.verifier().folder(folder))


@pytest.mark.parametrize(
    ("revoked", "verdict", "said"),
    [(0, Verdict.OriginalInvalid, "the hour is void"), (1, Verdict.BatchVoid, "the batch is void")],
)
def test_verify__hour_or_batch_voided_afterwards__is_invalid(books, revoked, verdict, said):
    books.rotate()
    file = books.post_batch(books.late(0, 0)) / ENTRY
    assert books.verifier().record(file)
    books.revoke(books.site.keys[revoked])

    report = books.verifier().record(file)

    assert (report.outcome, report.verdict) == ("invalid", verdict)
    assert [said in check.detail for check in report.checks if check.status == "failed"] == [True]
    assert books.verifier(bundles=books.site.bundles).machine_hour("SIM-0001", HOUR).supplements == ()
