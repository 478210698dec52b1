import json
from dataclasses import replace
from pathlib import Path

import pytest
from eth_account import Account

from sledger.bundles.layout import Batch
from sledger.bundles.writing import Companions, write_bundle
from sledger.chain.signers import _typed_data
from sledger.custodian.archive import read_entries, read_signed
from sledger.protocol.billing import build_record
from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.listings import Summary
from sledger.protocol.records import sign_record
from tests.support.business import FIRST_DAY
from tests.support.gateways import folders_in, gateway
from tests.support.sites import edit_json
from tests.support.typescript import verdicts

CORRECTION = "bundles/SIM-1/supplements-000001/SIM-0002@2026-09-28T21.json"


@pytest.fixture
def mistyped(business):
    """tenant-b's first hour is billed $84 for $8.40, and then its agreement is mended."""
    business.open()
    business.agree("a", "--rate 2")
    business.agree("b", "--rate 21 --yes")
    business.meter(0)
    business.run("contract change b --rate 2.10 --from 2026-09-28T21")
    return business


def in_typescript(business):
    with gateway(folders_in("bundles")) as url:
        return verdicts(business.site, Path(CORRECTION), url=url)[0]["outcome"]


def owed(business, tenant, code=0, more=""):
    return business.json(
        f"statement tenant SIM-1 {tenant}.pdf --salt-file {tenant}.salt --bundles bundles {more}", code=code
    )


def test_correct__wrong_rate__shows_the_change_then_posts_it_and_everything_counts_it(mistyped):
    preview = mistyped.json(f"correct {FIRST_DAY} --dry-run")
    assert "give --yes" in mistyped.run(f"correct {FIRST_DAY}", code=2).err
    mistyped.post()
    assert mistyped.rig.batches_posted == 0

    mistyped.correct()

    assert [
        (each["tenant"], each["beforeUsd"], each["afterUsd"], each["changeUsd"])
        for each in preview["tenants"]
    ] == [("b", "84.00", "8.40", "-75.60")]
    assert (mistyped.rig.record(0, "SIM-0002")["grossUsdc"], mistyped.correct()["corrections"]) == (
        "84000000",
        0,
    )
    statement = owed(mistyped, "b", 1, "--invoice 84")
    assert [statement[name] for name in ("replacedUsd", "correctionUsd", "owedUsd")] == [
        "84.00",
        "8.40",
        "8.40",
    ]
    [row] = mistyped.json("statement machines SIM-1 --machine SIM-0002 --bundles bundles")["machines"]
    assert [row[name] for name in ("grossUsd", "correctionUsd", "earnedUsd")] == ["84.00", "-75.60", "8.40"]
    [day] = mistyped.json("statement days SIM-1 --bundles bundles")["days"]
    assert [day[name] for name in ("grossUsd", "correctionUsd", "gapUsd")] == ["100.00", "-75.60", "24.40"]
    assert mistyped.json("audit SIM-1 --bundles bundles --quick")["corrections"] == 1


def test_verify__a_correction_its_batch_and_its_record__are_valid_and_shown_together(mistyped):
    mistyped.correct(f"{FIRST_DAY} --reason 'A \"reason\": typed wrongly'")

    alone, batch = mistyped.json(f"verify {CORRECTION}"), mistyped.json(f"verify {Path(CORRECTION).parent}")
    for line in (
        "bundles/SIM-1/2026-09-28T21/SIM-0002.json",
        "--machine SIM-0002 --hour 2026-09-28T21 --bundles bundles",
    ):
        record = mistyped.json(f"verify {line}")
        assert [each["outcome"] for each in (record, *record["corrections"])] == ["valid"] * 2
        assert "replaces this record" in mistyped.run(f"verify {line}").out

    assert (alone["kind"], alone["reason"], len(batch["corrections"])) == (
        "correction",
        'A "reason": typed wrongly',
        1,
    )
    assert {each["status"] for each in alone["checks"] if each["name"] in ("samples", "link")} == {"passed"}
    edit_json(Path(CORRECTION), reason="Another")
    assert mistyped.json(f"verify {CORRECTION}", code=1)["outcome"] == "invalid"


def test_correction__as_a_remote_signer_is_asked_for_it__has_the_signature_that_eth_account_gives(mistyped):
    mistyped.correct()
    domain, batch = mistyped.contracts.domain, Batch("SIM-1", 1)
    [signed] = read_signed(mistyped.rig.path(batch), batch, domain)

    reference = Account.sign_typed_data(
        mistyped.site.keys[0].secret, full_message=_typed_data(signed, domain)
    )

    assert bytes(reference.signature) == signed.signature


def test_correct__twice_and_the_second_is_voided__counts_the_latest_that_stands(mistyped):
    mistyped.correct()
    mistyped.run("contract change b --rate 3 --from 2026-09-28T21")
    mistyped.site.advance_to(voided_from := mistyped.site.now + 600)
    mistyped.correct()
    assert owed(mistyped, "b")["owedUsd"] == "12.00"

    mistyped.rig.govern("revokeKey", mistyped.site.keys[0].address, voided_from)

    assert owed(mistyped, "b")["owedUsd"] == "8.40"


@pytest.mark.parametrize("supplement_first", [True, False])
def test_correct__hour_with_a_supplement__bills_each_minute_once(business, supplement_first):
    business.agree("a", "--rate 2")
    business.rig.cut_off(0, at=15)
    business.agree("b", "--rate 2")
    if not supplement_first:
        business.correct()
        assert owed(business, "b")["owedUsd"] == "2.00"
    business.rig.deliver()
    business.post(1)

    business.correct()

    assert (owed(business, "b")["owedUsd"], business.rig.batches_posted, business.audit()) == ("8.00", 2, [])


def test_correct__void_hours__restates_the_honest_one_and_the_one_that_a_thief_posted(business):
    rig, site = business.rig, business.site
    business.agree("a", "--rate 2")
    business.agree("b", "--rate 2")
    business.meter(0)
    rig.meter(1)
    site.advance_to(site.hour_start(2))
    rig.ledger.post_hour(*rig.hour(1), Summary(b"?" * 32, b"?" * 32, 2, 0, 0, 0), site.keys[0])
    rig.govern("revokeKey", site.keys[0].address, 0)
    rig.name_next_key()
    business.post(3)
    business.post(4)
    assert owed(business, "a")["owedUsd"] == "0.00"

    assert business.correct()["corrections"] == 4

    assert (owed(business, "a")["owedUsd"], owed(business, "b")["owedUsd"], business.audit()) == (
        "32.00",
        "16.00",
        [],
    )
    assert business.json(f"verify {CORRECTION}")["outcome"] == in_typescript(business) == "valid"


def test_correct__database_lost_before_the_post__posts_the_same_batch_and_still_takes_supplements(mistyped):
    rig = mistyped.rig
    mistyped.run(f"correct {FIRST_DAY} --yes")
    assert "still has a batch to post" in mistyped.run(f"correct {FIRST_DAY} --yes", code=2).err
    rig.custodian.post(rig.custodian.look(mistyped.contracts, mistyped.site.now))
    signed = json.loads(Path(CORRECTION).read_text())
    rig.lose_database()
    rig.restart()

    mistyped.post()

    assert (rig.batches_posted, json.loads(Path(CORRECTION).read_text()), mistyped.audit()) == (1, signed, [])


@pytest.mark.parametrize(
    ("forge", "cause"),
    [
        (
            lambda record, evidence: (replace(record, gpu_seconds=28_800, gross_usdc=16_800_000), evidence),
            "inflated",
        ),
        (lambda record, evidence: (replace(record, prev_hash=ZERO_HASH), evidence), "chain"),
        (
            lambda record, evidence: (
                build_record(
                    none := replace(evidence, samples=(), ended=False, signature=None),
                    "SIM-1",
                    record.prev_hash,
                    "Gone",
                ),
                none,
            ),
            "chain",
        ),
    ],
    ids=["above the signed samples", "of another record", "without the record's samples"],
)
def test_audit_and_verify__forged_correction__name_the_cause_and_do_not_count_it(mistyped, forge, cause):
    rig, batch, domain = mistyped.rig, Batch("SIM-1", 1), mistyped.contracts.domain
    mistyped.run(f"correct {FIRST_DAY} --yes")
    rig.custodian.post(rig.custodian.look(mistyped.contracts, mistyped.site.now))
    [entry] = read_entries(rig.path(batch), batch, domain)
    record, evidence = forge(entry.record, entry.evidence)
    signed = sign_record(record, domain, mistyped.site.keys[0], 1)
    summary = write_bundle(rig.path(batch), batch, domain, [signed], [Companions.of(evidence)])

    rig.ledger.post_supplements(*batch, summary, mistyped.site.keys[0])

    assert mistyped.audit(code=1) == [("failed", cause)]
    assert mistyped.json(f"verify {CORRECTION}", code=1)["outcome"] == "invalid"
    assert in_typescript(mistyped) == "invalid"
    assert owed(mistyped, "b", code=1)["owedUsd"] == "84.00"
