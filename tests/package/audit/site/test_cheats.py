"""The site's first hour, 12:00, is honest. Its key then cheats on SIM-0002."""

import shutil
from dataclasses import replace
from functools import reduce

import pytest

from sledger.bundles.layout import Batch, folder_cid
from sledger.demo.site import SITE
from sledger.protocol.codec import encode
from sledger.protocol.listings import summarise
from sledger.protocol.records import record_hash
from sledger.protocol.samples import Head, SampleChain
from sledger.protocol.tree import root_of
from tests.support.forger import Draft, findings

VICTIM = "SIM-0002"


@pytest.fixture
def draft(rig):
    rig.meter(0)
    rig.work(1)
    return Draft.of_hour(rig, 1)


def inflate(draft):
    draft.change_record(gpu_seconds=28_800, rate_usdc_per_gpu_hour=900_000, gross_usdc=7_200_000)


def alter_a_sample(draft):
    first, *rest = draft.evidence[-1].samples
    draft.change_evidence(samples=(replace(first, watts=first.watts + 600), *rest))


def break_the_chain(draft):
    draft.change_record(prev_hash=b"\1" * 32)


def break_a_rule(draft):
    draft.change_record(gross_usdc=2**63)


@pytest.mark.parametrize(
    ("cheat", "cause"),
    [(inflate, "inflated"), (alter_a_sample, "samples"), (break_the_chain, "chain"), (break_a_rule, "rules")],
)
def test_audit__a_false_record__names_the_machine_the_hour_and_the_cause(draft, audit, cheat, cause):
    cheat(draft)
    draft.post()

    result = audit()

    assert (result.code, findings(result, "failed", "unknown")) == (1, {(VICTIM, 13, cause)})
    assert result.json["records"] == 3


def test_audit__an_invented_sample__is_named(rig, audit):
    rig.sample(0, [1], [*range(30), 59])
    draft = Draft.of_hour(rig, 0)
    *samples, last = draft.evidence[-1].samples
    draft.change_evidence(samples=(*samples, replace(last, minute=45), last))
    draft.post()

    assert findings(audit(), "failed") == {(VICTIM, 12, "samples")}


def test_audit__a_withheld_tail__is_named_though_every_signature_is_genuine(draft, site, audit):
    kept = draft.evidence[-1].samples[:40]
    rules = SampleChain(draft.domain, VICTIM, site.hour_start(1), 8)
    head = rules.start()
    for sample in kept:
        head = rules.extend(head, sample)
    # What the meter sent with its fortieth sample.
    signature = site.meter_keys[1].sign(rules.checkpoint(head, ended=False))
    draft.change_evidence(samples=kept, ended=False, signature=signature)
    draft.post()

    result = audit()

    assert (result.code, findings(result, "warning")) == (0, {(VICTIM, 13, "unfinished")})
    assert "40 samples and not the hour's end: minutes are withheld" in result.out


def test_audit__one_machine_twice_to_hide_another__names_the_hidden_one(draft, audit):
    twice = [draft.records[0]] * 2
    summary = summarise(twice, root_of([record_hash(record, draft.domain) for record in twice]), b"")
    (draft.folder / "_hour.json").write_bytes(encode(draft.bundle.cover(draft.domain, summary), indent=2))
    for part in ("", "proofs", "samples"):
        shutil.copy(draft.folder / part / "SIM-0001.json", draft.folder / part / f"{VICTIM}.json")
    draft.post(summary._replace(cid=folder_cid(draft.folder)))

    result = audit()

    assert (result.code, (VICTIM, 13, "machines") in findings(result, "failed")) == (1, True)
    assert "its file holds that of SIM-0001" in result.out


@pytest.mark.parametrize("total", ["gpu_seconds", "energy_wh", "gross_usdc"])
@pytest.mark.parametrize("depth", [(), ("--quick",)], ids=["full", "quick"])
def test_audit__false_totals__names_the_hour(draft, audit, total, depth):
    summary = draft.write()._replace(**{total: 1})
    (draft.folder / "_hour.json").write_bytes(encode(draft.bundle.cover(draft.domain, summary), indent=2))
    draft.post(summary._replace(cid=folder_cid(draft.folder)))

    assert findings(audit(*depth), "failed") == {(None, 13, "totals")}


def test_audit__bundle_swapped_after_its_post__names_the_hour_and_the_changed_machine(draft, audit):
    draft.post()
    proofs = shutil.copytree(draft.folder / "proofs", draft.rig.folder / "proofs")
    inflate(draft)
    draft.write()
    shutil.copytree(proofs, draft.folder / "proofs", dirs_exist_ok=True)

    result = audit()

    assert result.code == 1
    assert findings(result, "failed") == {(None, 13, each) for each in ("swapped", "root", "cover")} | {
        (VICTIM, 13, "proof")
    }


def test_audit__the_cid_of_another_hour_is_posted__names_every_machine(draft, rig, audit):
    summary = draft.write()._replace(cid=rig.summary(0).cid)
    shutil.copytree(rig.path(rig.hour(0)), draft.folder, dirs_exist_ok=True)
    draft.post(summary)

    assert {("SIM-0001", 13, "machines"), (VICTIM, 13, "machines")} <= findings(audit(), "failed")


def test_audit__range_starts_at_a_broken_link__still_checks_it(draft, audit):
    break_the_chain(draft)
    draft.post()

    assert findings(audit("--from", "2026-09-27T13", "--quick"), "failed") == {(VICTIM, 13, "chain")}
    assert audit("--until", "2026-09-27T13").code == 0


def test_audit__a_forged_hour_is_voided__is_a_warning_and_no_more(draft, rig, site, audit, index):
    inflate(draft)
    draft.post()
    assert audit("--index", index).code == 1
    rig.govern("revokeKey", site.keys[0].address, site.hour_start(2))

    result = audit("--index", index)

    assert (result.code, findings(result, "warning"), result.json["records"]) == (0, {(None, 13, "void")}, 2)


@pytest.fixture
def late(rig):
    """A batch that is written and not posted."""
    rig.cut_off()
    rig.deliver()
    rig.custodian.post(rig.custodian.look(rig.site.contracts, rig.site.now))
    return Draft(rig, Batch(SITE, 1))


def test_audit__one_supplement_in_two_batches__names_the_second(late, audit):
    late.post()
    late.bundle = Batch(SITE, 2)
    late.post()

    result = audit()

    assert (findings(result, "failed"), result.json["supplements"]) == ({(VICTIM, 12, "chain")}, 1)
    assert "batch 1 has already added" in result.out


def test_audit__a_supplement_repeats_its_records_minutes__is_named(rig, site, audit):
    rig.meter(0, [0])
    rig.meter(0, [1], range(20))
    rig.work(1)
    rig.sample(0, [1], [20, 59])
    rig.deliver()
    rig.custodian.post(rig.custodian.look(site.contracts, site.now))
    late, early = Draft(rig, Batch(SITE, 1)), Draft(rig, rig.hour(0)).evidence[-1]
    start = SampleChain(late.domain, VICTIM, site.first_hour, 8).start()
    late.change_evidence(
        samples=early.samples + late.evidence[-1].samples, after_count=0, after_head=start.hash
    )
    late.post()

    result = audit()

    assert findings(result, "failed") == {(VICTIM, 12, "chain")}
    assert "billed twice" in result.out


def test_audit__an_inflated_supplement__is_named(late, audit):
    late.change_record(energy_wh=late.records[-1].energy_wh + 1)
    late.post()

    assert findings(audit(), "failed") == {(VICTIM, 12, "inflated")}


def test_audit__a_supplement_leaves_out_all_but_the_last_minute__is_named(late, site, audit):
    whole = late.evidence[-1]
    rules = SampleChain(late.domain, VICTIM, site.first_hour, 8)
    head = reduce(rules.extend, whole.samples[:-1], Head(whole.after_head, 20, 19))
    late.change_evidence(samples=whole.samples[-1:], after_count=59, after_head=head.hash)
    late.post()

    assert findings(audit(), "failed", "warning") == {(VICTIM, 12, "chain"), (VICTIM, 12, "unfinished")}


@pytest.mark.parametrize(("part", "key"), [("", "samples"), ("samples", "watts"), ("proofs", "index")])
def test_audit__a_key_twice_to_show_readers_another_number__is_named(draft, audit, part, key):
    summary, path = draft.write(), draft.folder / part / f"{VICTIM}.json"
    path.write_text(path.read_text().replace(f'"{key}":', f'"{key}"\n:1,"{key}":', 1))
    draft.post(summary._replace(cid=folder_cid(draft.folder)))

    assert f"'{key}' appears 2 times" in audit().out
