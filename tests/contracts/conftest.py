"""Each module starts with one site of three machines, early in the hour before the site's first."""

import os

import pytest

from sledger.protocol.units import HOUR, hour_of
from tests.contracts.helpers import MACHINE_IDS, SITE, Enrolment, next_block_at, pack
from tests.support.programs import closed_port

# Left to itself, Ape starts anvil on a random port without asking whether it is free.
with closed_port() as port:
    os.environ.setdefault("APE_FOUNDRY_HOST", f"http://127.0.0.1:{port}")


@pytest.fixture(scope="session")
def governance(accounts):
    return accounts[0]


@pytest.fixture(scope="session")
def custodian(accounts):
    return accounts[1]


@pytest.fixture(scope="session")
def operator(accounts):
    return accounts[2]


@pytest.fixture
def successor(accounts):
    """The custodian key that takes over in a rotation."""
    return accounts[3]


@pytest.fixture
def stranger(accounts):
    return accounts[4]


@pytest.fixture(scope="module")
def registry(chain, project, governance, operator, custodian):
    # Anvil follows the wall clock, so start on the hour lest one end in the middle of a test.
    next_block_at(hour_of(chain.blocks.head.timestamp) + 2 * HOUR)
    registry = governance.deploy(project.Registry, governance)
    registry.addSite(SITE, 0, operator, custodian, sender=governance)
    registry.acceptKey(SITE, sender=custodian)
    registry.enrolMachines(SITE, [Enrolment(pack(name)) for name in MACHINE_IDS], sender=governance)
    return registry


@pytest.fixture(scope="module")
def ledger(project, governance, registry):
    return governance.deploy(project.Ledger, registry)


@pytest.fixture
def first_hour(registry):
    return registry.getSite(SITE).firstHour
