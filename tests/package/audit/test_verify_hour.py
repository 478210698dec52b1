import shutil
from dataclasses import replace

import pytest

from sledger.audit import Verifier
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import Hour, hour_folder
from sledger.bundles.sources import bundle_limits
from sledger.bundles.writing import Companions, write_bundle
from sledger.demo.site import SITE
from sledger.protocol.billing import Evidence, build_record
from sledger.protocol.fields import ZERO_HASH, format_cid
from sledger.protocol.records import sign_record
from tests.support.devices import serve_folder
from tests.support.sites import edit_json

HOUR = "2026-09-27T13"


@pytest.fixture
def verify(sledger, posted_site):
    return lambda *arguments: sledger("verify", *arguments, *posted_site.options, "--json")


@pytest.fixture
def folder(bundles):
    return bundles / SITE / HOUR


def failures(report):
    return {check["name"] for check in report["checks"] if check["status"] == "failed"}


def test_verify__every_honest_hour_across_a_rotation__is_valid(verify, bundles):
    results = [verify(folder) for folder in sorted((bundles / SITE).iterdir())]

    assert [(result.code, len(result.json["records"])) for result in results] == [(0, 5)] * 3


def test_verify__hidden_files__are_ignored_as_ipfs_does(verify, folder):
    (folder / ".DS_Store").write_text("x")

    assert verify(folder).code == 0


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        (lambda folder: (folder / "notes.txt").write_text("x"), {"cid"}),
        (lambda folder: edit_json(folder / "_hour.json", recordCount=4), {"cid", "hour file"}),
        (lambda folder: (folder / "samples/SIM-0002.json").unlink(), {"cid", "records"}),
        (lambda folder: (folder / "proofs/SIM-0002.json").unlink(), {"cid", "records"}),
        (lambda folder: (folder / "SIM-0002.json").unlink(), {"cid", "machines", "root", "totals"}),
        (lambda folder: (folder / "SIM-0002.json").write_text("{"), {"cid", "machines", "root", "totals"}),
        (
            lambda folder: shutil.copy(folder / "SIM-0001.json", folder / "SIM-0002.json"),
            {"cid", "machines", "root", "totals"},
        ),
        (
            lambda folder: edit_json(folder / "SIM-0002.json", energyWh=1),
            {"cid", "root", "totals", "records"},
        ),
        (lambda folder: edit_json(folder / "_hour.json", hourStart="2030-01-01T00:00:00Z"), {"posted"}),
    ],
)
def test_verify__tampered_hour__exits_1_and_names_the_checks(verify, folder, change, failed):
    change(folder)

    result = verify(folder)

    assert (result.code, failures(result.json)) == (1, failed)


def test_verify__the_folder_of_all_hours__exits_2_with_the_cure(verify, bundles):
    result = verify(bundles)

    assert result.code == 2
    assert "bundles/SITE/HOUR" in result.err


def test_verify__machine_or_site_and_hour__from_a_folder_kubo_and_a_gateway(verify, bundles, kubo):
    for folder in (bundles / SITE).iterdir():
        Kubo(kubo.api).publish(folder, bundle_limits(5))

    for source in (("--bundles", bundles), ("--kubo", kubo.api), ("--bundles", kubo.gateway)):
        one = verify("--machine", "SIM-0002", "--hour", HOUR, *source)
        assert (one.code, {check["status"] for check in one.json["checks"]}) == (0, {"passed"})
        assert verify("--site", SITE, "--hour", HOUR, *source).code == 0


def test_verify__cid_of_a_bundle_that_was_not_posted__is_invalid(verify, folder, kubo):
    edit_json(folder / "SIM-0002.json", energyWh=1)
    cid = format_cid(Kubo(kubo.api).publish(folder, bundle_limits(5)))

    result = verify(cid, "--kubo", kubo.api)

    assert (result.code, failures(result.json)) == (1, {"cid"})


def test_verify__gateway_gives_another_valid_record__is_not_valid(verify, posted_site, folder, tmp_path):
    cid = format_cid(posted_site.contracts.ledger.hour(SITE, posted_site.hour_start(1)).summary.cid)
    served = shutil.copytree(folder, tmp_path / "gateway/ipfs" / cid)
    shutil.copy(served / "SIM-0001.json", served / "SIM-0002.json")

    with serve_folder(tmp_path / "gateway") as url:
        result = verify("--machine", "SIM-0002", "--hour", HOUR, "--bundles", url)

    assert (result.code, failures(result.json)) == (1, {"source"})


@pytest.mark.parametrize("target", [("--machine", "SIM-0001"), ("--site", SITE)])
def test_verify__source_lacks_the_bundle__could_not_check(verify, tmp_path, target):
    with serve_folder(tmp_path) as url:
        assert [verify(*target, "--hour", HOUR, "--bundles", source).code for source in (tmp_path, url)] == [
            2,
            2,
        ]


def post_silence(site, hour, *, prev_hash=ZERO_HASH, claimed_samples=0, false_totals=False):
    """What a dishonest custodian that holds the real key can get onto the Ledger."""
    hour_start, domain = site.hour_start(hour), site.contracts.domain
    evidence = [Evidence(1, name, hour_start, False, None, {}, ()) for name in ("SIM-0001", "SIM-0002")]
    records = [replace(build_record(each, SITE, prev_hash), samples=claimed_samples) for each in evidence]
    signed = [sign_record(record, domain, site.keys[0]) for record in records]
    summary = write_bundle(
        hour_folder(site.bundles, SITE, hour_start),
        Hour(SITE, hour_start),
        domain,
        signed,
        map(Companions.of, evidence),
    )
    site.advance_to(hour_start + 3600)
    site.contracts.ledger.post_hour(
        SITE, hour_start, summary._replace(gross_usdc=int(false_totals)), site.keys[0]
    )
    return Verifier(site.deployment, site.rpc).folder(hour_folder(site.bundles, SITE, hour_start))


def failed_names(report):
    checks = report.checks + tuple(check for record in report.records for check in record.checks)
    return {check.name for check in checks if check.status == "failed"}


@pytest.mark.parametrize(
    ("cheat", "failed"),
    [
        ({}, set()),
        ({"claimed_samples": 60}, {"records", "samples"}),
        ({"prev_hash": b"\1" * 32}, {"records", "link"}),
        ({"false_totals": True}, {"totals", "hour file"}),
    ],
)
def test_verify__anchored_lies_that_the_chain_cannot_see__are_caught(site, cheat, failed):
    assert failed_names(post_silence(site, 0, **cheat)) == failed


def test_verify__broken_chain_of_hours__is_caught(site):
    post_silence(site, 0)

    assert failed_names(post_silence(site, 1, prev_hash=ZERO_HASH)) == {"records", "link"}


def test_verify__hour_voided_afterwards__is_invalid(site):
    assert post_silence(site, 0).valid
    site.chain.node.send(
        site.contracts.registry.functions.revokeKey(site.keys[0].address, 0), site.governance
    )

    report = Verifier(site.deployment, site.rpc, bundles=site.bundles).machine_hour(
        "SIM-0001", site.first_hour
    )

    assert (report.outcome, report.verdict.name) == ("invalid", "HourVoid")


def test_verify__genuine_hour_under_another_hours_name__is_invalid(verify, folder):
    result = verify(folder.rename(folder.with_name("2026-09-28T00")))

    assert (result.code, failures(result.json)) == (1, {"path"})


def test_verify__linked_subfolder__could_not_check(verify, folder, tmp_path):
    (folder / "samples").symlink_to((folder / "samples").rename(tmp_path / "elsewhere"))

    assert verify(folder).code == 2
