"""`audit --challenge`. Which forgeries are slashed is in audit/test_forgeries.py."""

import shutil
from contextlib import closing

import pytest
from sqlalchemy import make_url

from sledger.audit.index import Index
from sledger.bundles.sources import Folder
from sledger.demo.site import SITE
from sledger.market import Provider
from sledger.market.challenger import Challenger
from sledger.market.parties import Step
from sledger.protocol.units import DAY, YEAR_10000
from tests.support.forger import Draft
from tests.support.rig import Rig
from tests.support.sites import simulated_site, write_keystore

BOND = 1000 * 10**6


@pytest.fixture
def rig(tmp_path):
    """Bonded, with one honest hour posted."""
    with (
        simulated_site(tmp_path, machines=2, hours=100, market=True) as site,
        closing(Rig(site, tmp_path, make_url(f"sqlite:///{tmp_path}/custodian.db"))) as rig,
    ):
        mint = site.contracts.settlement.token().functions.mint(site.operator.address, BOND)
        site.chain.send(mint, site.operator)
        provider = Provider(site.contracts, site.operator)
        provider.deposit(BOND)
        provider.add_bond(SITE, BOND)
        rig.meter(0)
        rig.work(1)
        yield rig


@pytest.fixture
def challenge(sledger, rig, tmp_path):
    """Gives what the audit did, what the bond lost, and what the auditor gained."""
    key, market = rig.site.funded_key(), rig.site.contracts.market
    signing = (
        "--challenge",
        write_keystore(tmp_path / "key.json", key),
        "--password-file",
        tmp_path / "password.txt",
    )

    def challenge():
        result = sledger("audit", SITE, "--bundles", rig.site.bundles, *rig.site.options, *signing, "--json")
        steps = [step["error"] or step["description"] for step in result.json["challenges"]]
        return steps, BOND - market.bond(SITE).amount, market.balance(key.address).free

    return challenge


def post_a_fault(rig, hour):
    draft = Draft.of_hour(rig, hour)
    draft.change_record(gross_usdc=1)
    draft.post()
    return draft


def slashed_for(fault):
    return [f"Challenge 2026-09-27T13 for {fault}"], 100 * 10**6, 20 * 10**6


def test_challenge__wrong_gross_with_the_proofs_withheld__slashes_once(rig, challenge):
    shutil.rmtree(post_a_fault(rig, 1).folder / "proofs")

    assert challenge() == slashed_for("a broken rule in SIM-0002")
    assert challenge() == ([], 100 * 10**6, 20 * 10**6)


def test_challenge__a_lie_within_the_rules__is_reported_and_not_sent(rig, challenge):
    draft = Draft.of_hour(rig, 1)
    draft.change_record(energy_wh=draft.records[-1].energy_wh + 1)
    draft.post()

    assert challenge() == (["2026-09-27T13 has no fault of a kind that the chain can check"], 0, 0)


def test_challenge__honest_hours_or_a_fault_over_a_week_old__sends_nothing(rig, challenge):
    assert challenge() == ([], 0, 0)
    post_a_fault(rig, 1)
    rig.site.advance_to(rig.site.now + 7 * DAY + 60)

    assert challenge() == ([], 0, 0)


def test_challenge__two_faulty_posts_in_a_day__slashes_for_one_and_says_why_not_the_other(rig, challenge):
    post_a_fault(rig, 1)
    post_a_fault(rig, 2)

    (slashed, spared), lost, _ = challenge()

    assert (slashed, lost) == ("Challenge 2026-09-27T13 for a broken rule in SIM-0002", 100 * 10**6)
    assert spared.endswith("but the bond was slashed for another post within a day of it")


def test_round__no_bond_answers_for_the_key__says_so_once_without_an_error(
    sledger, rig, tmp_path, monkeypatch
):
    monkeypatch.setattr("sledger.market.challenger._RETRY_SECONDS", 0)
    site = rig.site
    Provider(site.contracts, site.operator).disown(SITE, site.keys[0].address)
    post_a_fault(rig, 1)
    sledger("audit", SITE, "--bundles", site.bundles, *site.options, "--index", tmp_path / "index.db")
    challenger = Challenger(site.contracts, site.funded_key(), SITE, Folder(site.bundles))

    with closing(Index.open(str(tmp_path / "index.db"), site.contracts.domain, create=False)) as index:
        rounds = [list(challenger.round(index, 0, YEAR_10000)) for _ in range(2)]

    told = "2026-09-27T13 has a broken rule in SIM-0002, but no bond answers for the key that posted it"
    assert (rounds, site.contracts.market.bond(SITE).amount) == ([[Step(told)], []], BOND)
