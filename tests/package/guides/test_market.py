"""The commands of the market's page."""

from sledger.demo.workload import MODEL
from tests.support.guides import follow
from tests.support.sites import simulated_site


def test_guide__market__runs(tmp_path, enter):
    with simulated_site(tmp_path, machines=1, hours=1, market=True) as site:
        keys = {role: site.funded_key() for role in ("renter", "agent")} | {"operator": site.operator}
        for key in keys.values():
            site.chain.send(site.contracts.settlement.token().functions.mint(key.address, 10**10), key)
        list(site.run())
        names = {"0xRENTER": keys["renter"].address, "0xAGENT": keys["agent"].address, "NVIDIA L40S": MODEL}

        follow("market.md", enter(site, **keys), names)
