"""The commands of the pages for governance and deployers."""

from pathlib import Path

from sledger.demo.site import new_key
from tests.support.guides import follow
from tests.support.settled import png


def test_guide__governance__runs(site, enter, kubo):
    run = enter(site, operator=site.operator, governance=site.governance)
    for name in ("front.jpg", "seal.jpg"):
        Path(name).write_bytes(png())

    follow(
        "governance.md",
        run,
        {"http://127.0.0.1:5001": kubo.api, "GPU-0002": "SIMULATED-1", "CR-IAD4-07-05": "SIM-0002"},
    )


def test_guide__deployer__runs(site, enter):
    site.chain.send(site.contracts.registry.functions.transferOwnership(new_key().address), site.governance)

    follow(
        "deployer.md", enter(site), {"deployments/ethereum-sepolia.json": site.deployment, "URL": site.rpc}
    )
