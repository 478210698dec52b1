"""`audit --challenge`. Which forgeries are slashed is in audit/test_forgeries.py."""

import shutil
from contextlib import closing

import pytest
from sqlalchemy import make_url

from sledger.demo.site import SITE
from sledger.market import Provider
from sledger.protocol.units import DAY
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


def slashed_for(fault):
    return [f"Challenge 2026-09-27T13 for {fault}"], 100 * 10**6, 20 * 10**6


def test_challenge__wrong_gross_with_the_proofs_withheld__slashes_once(rig, challenge):
    draft = Draft.of_hour(rig, 1)
    draft.change_record(gross_usdc=1)
    draft.post()
    shutil.rmtree(draft.folder / "proofs")

    assert challenge() == slashed_for("a broken rule in SIM-0002")
    assert challenge() == ([], 100 * 10**6, 20 * 10**6)


def test_challenge__a_lie_within_the_rules__is_reported_and_not_sent(rig, challenge):
    draft = Draft.of_hour(rig, 1)
    draft.change_record(energy_wh=draft.records[-1].energy_wh + 1)
    draft.post()

    assert challenge() == (["2026-09-27T13 has no fault of a kind that the chain can check"], 0, 0)


def test_challenge__honest_hours_or_a_fault_over_a_week_old__sends_nothing(rig, challenge):
    assert challenge() == ([], 0, 0)
    draft = Draft.of_hour(rig, 1)
    draft.change_record(gross_usdc=1)
    draft.post()
    rig.site.advance_to(rig.site.now + 7 * DAY + 60)

    assert challenge() == ([], 0, 0)
