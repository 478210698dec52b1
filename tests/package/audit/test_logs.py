"""Events, through endpoints that cap, prune and drop logs."""

import sqlite3
from contextlib import closing

import pytest

from sledger.audit.site import open_auditor
from sledger.demo.site import SITE
from sledger.protocol.fields import pack_id
from sledger.protocol.units import YEAR_10000
from tests.support.forger import findings
from tests.support.outside import outside
from tests.support.sites import edit_json

LOGS = {(None, None, "logs")}
SEAL = ("SIM-0001", 13, "seal")


def log_status(rig, status):
    call = rig.site.contracts.registry.functions.logStatus(pack_id("SIM-0001"), status, bytes(32), "")
    rig.site.chain.send(call, rig.site.operator)


@pytest.fixture
def proxy(rig, site):
    """A seal was broken and mended between two posts. `recent` is the block of the second."""
    enrolled = site.chain.node.head().number
    rig.work(1, 120)
    log_status(rig, 3)
    log_status(rig, 0)
    rig.work(2, 120)
    with outside(site.rpc, hole_after=enrolled) as proxy:
        proxy.recent = site.chain.node.head().number
        yield proxy


@pytest.fixture
def statement(sledger, site, proxy):
    chain = "--deployment", site.deployment, "--bundles", site.bundles, "--day", "2026-09-27", "--json"
    return lambda *options, rpc=proxy.url: sledger(
        "statement", "machines", SITE, *chain, "--rpc", rpc, *options
    )


@pytest.mark.parametrize("behaviour", [{"log_range": 10}, {"log_range": 3}, {"log_times": False}], ids=str)
def test_audit__logs_are_capped_or_have_no_times__finds_them_all(audit, proxy, behaviour):
    vars(proxy).update(behaviour)

    assert audit(rpc=proxy.url).json == audit().json
    assert SEAL in findings(audit(), "flag")


@pytest.mark.parametrize("expired", [False, True], ids=["empty", "4444"])
def test_audit__old_logs_are_gone__is_valid_says_so_and_fills_them_from_a_complete_endpoint(
    audit, site, proxy, statement, index, expired
):
    proxy.logs_from, proxy.expired = proxy.recent, expired

    pruned, sums = audit("--index", index, rpc=proxy.url), statement("--index", index)
    proxy.logs_from = 0
    filled, whole = audit("--index", index, rpc=proxy.url), statement("--index", index)

    assert (pruned.code, pruned.json["records"], findings(pruned, "unknown")) == (0, 4, LOGS)
    assert (sums.code, sums.json["total"], "are unknown" in sums.err) == (0, whole.json["total"], True)
    assert [each.json["machines"][0]["serials"] for each in (sums, whole)] == [None, ["SIMULATED-1"]]
    assert filled.json == audit().json


def test_audit__only_the_second_endpoint_has_old_logs__reads_them_there(audit, site, proxy):
    proxy.logs_from = proxy.recent

    assert audit("--rpc", site.rpc, rpc=proxy.url).json == audit().json


def test_audit__logs_were_pruned_while_it_was_away__keeps_what_it_had_and_reports_the_rest(
    rig, audit, proxy, tmp_path
):
    indexed = "--index", tmp_path / "index.db"
    audit(*indexed, rpc=proxy.url)
    rig.work(3, 120)
    # Nothing in the Registry's state shows afterwards that this happened.
    log_status(rig, 3)
    log_status(rig, 0)
    rig.work(5, 120)
    proxy.logs_from = rig.site.chain.node.head().number

    for options in ((), ("--again",)):
        pruned = audit(*indexed, *options, rpc=proxy.url)
        assert (findings(pruned, "unknown"), SEAL in findings(pruned, "flag")) == (LOGS, True)
    assert findings(audit(*indexed), "flag") >= {SEAL, ("SIM-0001", 15, "seal")}


def test_audit__seal_is_broken_and_its_event_is_gone__flags_it_from_the_state(rig, audit, proxy):
    log_status(rig, 3)
    proxy.logs_from = 10**6

    assert ("SIM-0001", None, "seal") in findings(audit(rpc=proxy.url), "flag")


@pytest.mark.parametrize("is_mended", [False, True], ids=["by the state", "by the overlap"])
def test_catch_up__an_endpoint_left_out_a_new_event__finds_it_later(rig, site, proxy, monkeypatch, is_mended):
    def seals():
        with auditor.index.reading() as db:
            return db.exec_driver_sql(
                "SELECT count(*) FROM audit_events WHERE body LIKE '%seal-broken%'"
            ).scalar()

    with open_auditor(SITE, site.deployment, proxy.url, bundles=site.bundles) as auditor:
        auditor.audit(0, YEAR_10000)
        log_status(rig, 3)
        proxy.logs_from = 10**6
        auditor.catch_up(0, YEAR_10000)
        lost, proxy.logs_from = seals(), 0
        if is_mended:
            log_status(rig, 0)
        else:
            monkeypatch.setattr("sledger.audit.logs._OVERLAP", 0)
        rig.work(4, 120)
        for _ in range(2):
            auditor.catch_up(0, YEAR_10000)

        assert (lost, seals()) == (1, 2)


@pytest.mark.parametrize("limit", ["log_range", "slow_range"])
def test_audit__more_blocks_than_one_run_may_read__gets_further_each_time(audit, proxy, tmp_path, limit):
    vars(proxy).update({"hole": 500_000, limit: 10_000})

    runs = [audit("--index", tmp_path / "index.db", "--log-calls", 25, rpc=proxy.url) for _ in range(3)]

    assert [(run.code, findings(run, "unknown")) for run in runs] == [(0, LOGS), (0, LOGS), (0, set())]


@pytest.mark.parametrize("log_range", [10, 10_000])
def test_statement__forty_million_blocks__has_the_same_sums_within_a_hundred_calls(
    site, proxy, statement, log_range
):
    proxy.hole, proxy.log_range = 40_000_000, log_range

    result = statement()

    assert (result.code, result.json["total"]) == (0, statement(rpc=site.rpc).json["total"])
    assert proxy.calls.total() <= 100 - 22


def test_audit__a_pruned_endpoint_was_searched_in_vain_and_then_gets_its_logs_back__finds_the_seal(
    audit, proxy, tmp_path
):
    proxy.hole, proxy.log_range, proxy.logs_from = 500_000, 10_000, proxy.recent + 500_000
    audit("--index", tmp_path / "index.db", "--log-calls", 20, rpc=proxy.url)
    proxy.logs_from = 0

    filled = audit("--index", tmp_path / "index.db", rpc=proxy.url)

    assert (SEAL in findings(filled, "flag"), findings(filled, "unknown")) == (True, set())


def test_audit__a_pruned_endpoint_comes_first_on_a_long_chain__leaves_calls_for_the_complete_one(
    audit, site, proxy
):
    chain = {"hole": 400_000, "hole_after": proxy.hole_after, "log_range": 10_000}
    vars(proxy).update(chain, logs_from=proxy.recent + 400_000)
    with outside(site.rpc, **chain) as complete:
        result = audit("--rpc", complete.url, "--log-calls", 30, rpc=proxy.url)

    assert SEAL in findings(result, "flag")


def test_audit__endpoint_is_a_block_behind_the_index__loses_no_event(
    audit, site, proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr("sledger.chain.node.DEVELOPMENT_CHAINS", ())
    monkeypatch.setattr("sledger.chain.rpc.COMMAND_PATIENCE", 0.05)
    edit_json(site.deployment, maxBlockAgeSeconds=10**9)
    audit("--index", tmp_path / "index.db")
    proxy.logs_from, proxy.stalled_at = proxy.recent, proxy.recent - 1

    behind = audit("--index", tmp_path / "index.db", rpc=proxy.url)
    proxy.stalled_at = None

    assert (behind.code, "is behind" in behind.err) == (2, True)
    assert SEAL in findings(audit("--index", tmp_path / "index.db", rpc=proxy.url), "flag")


def test_audit__a_gap_was_deleted_from_the_index__is_not_believed(audit, proxy, tmp_path):
    index, proxy.logs_from = tmp_path / "index.db", proxy.recent
    audit("--index", index, rpc=proxy.url)
    with closing(sqlite3.connect(index)) as db, db:
        db.execute("DELETE FROM audit_gaps")

    assert audit("--index", index).json == audit().json


def test_follow__started_again__reads_no_old_post_and_still_sees_a_revocation(rig, site, proxy, tmp_path):
    def start():
        proxy.calls.clear()
        with open_auditor(
            SITE, site.deployment, proxy.url, bundles=site.bundles, index=tmp_path / "index.db"
        ) as auditor:
            auditor.audit(0, YEAR_10000, resumes=True)
            with auditor.index.reading() as db:
                void = db.exec_driver_sql("SELECT count(*) FROM audit_findings WHERE cause = 'void'").scalar()
        return proxy.calls.total(), void

    def restart_after(hours):
        rig.work(hours, 120)
        site.advance_to(site.now + 60)
        start()
        return start()

    assert restart_after(3) == restart_after(20)
    rig.govern("revokeKey", site.keys[0].address, 0)
    assert start()[1] == 20
