"""The commands of the pages about checking and billing."""

from pathlib import Path

import pytest

from sledger.demo.site import rental_contract
from sledger.demo.workload import RATES
from tests.support.business import TERMS
from tests.support.guides import follow, in_this_process
from tests.support.sites import simulated_site

WHOLE_HOUR = "36,960 GPU-seconds on 2 machines are about 10.2666 GPU-hours, and make $9.24"
PRINTS = {
    "verifying.md": {
        "verify bundles/IAD-4/2026-09-27T14": "VALID",
        "--machine": "make $6.84",
        "--kubo": WHOLE_HOUR,
    },
    # This site has no terms. The page about the Settlement shows the rows.
    "statements.md": {"statement days": "No day in that range has terms"},
}


@pytest.mark.parametrize("page", ["checking.md", "verifying.md", "audit.md", "explorer.md", "statements.md"])
def test_guide__for_those_who_check__runs(published, enter, monkeypatch, page):
    run, account = enter(published), next(iter(RATES))
    Path("agreement.pdf").write_bytes(rental_contract(account))
    Path("salt.txt").write_text(f"0x{published.salts[account].hex()}")
    if page == "explorer.md":
        monkeypatch.setenv("SLEDGER_INDEX", "index.db")

    follow(page, run, published.names | {"CR-IAD4-07-05": "SIM-0002"}, prints=PRINTS.get(page))


def test_guides__closing_a_month_and_owners__run(business, sledger):
    run, keys, rig = in_this_process(sledger), business.keys, business.rig
    people = {"0xOWNER": "A", "0xPARTNER": "B", "0xBUYER": "C", "0xTENANT": "a"}
    names = {
        **{shown: keys[name].address for shown, name in people.items()},
        "owner.json": "A.json",
        "partner.json": "B.json",
        "tenant.json": "a.json",
        "research": "tenant-a",
        "contracts.toml": business.site.contracts_file,
        "http://127.0.0.1:8080": "bundles",
    }
    Path("labs.pdf").write_text("A simulated agreement")
    business.site.chain.send(business.token.mint(keys["a"].address, 10**10), keys["a"])
    business.meter(0, until=51)

    def open_the_site():
        business.post()
        business.run(f"settlement set-terms SIM-1 {TERMS} --issuer @issuer", "governance")

    def close_the_month():
        follow("invoices.md", run, names, {"invoice draft": open_the_site})
        business.wait_out_the_hold()

    follow("owners.md", run, names, {"statement owner": close_the_month})

    # The minimum is 8 GPUs at $1.80 for 51 hours. Power took $0.40 and the fee a tenth.
    assert (rig.batches_posted, business.tokens("A")) == (1, 396_360_000)


def test_guide__settlement__runs(tmp_path, enter):
    with simulated_site(tmp_path, machines=1, hours=1, settles=True) as site:
        list(site.run())
        tenant, payees = site.funded_key(), site.payees
        site.chain.send(site.contracts.settlement.token().functions.mint(tenant.address, 10**10), tenant)
        run = enter(site, governance=site.governance, tenant=tenant, anyone=tenant, owner=payees["owner"])
        names = {
            "0xOWNER": payees["owner"].address,
            "0xHOST": payees["power"].address,
            "0xMANAGER": payees["fee"].address,
        }

        follow("settlement.md", run, names)
