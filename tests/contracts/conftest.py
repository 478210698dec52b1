"""Each module starts with one site of three machines, early in the hour before the site's first.

Ape's own pytest plugin is off, because it would start a chain for every test of the package too.
"""

import time

import ape
import pytest

from sledger.demo.chain import anvil
from sledger.protocol.units import HOUR, hour_of
from tests.contracts.helpers import MACHINE_IDS, SITE, Enrolment, next_block_at, pack, undone_afterwards
from tests.contracts.shortcuts import connected_to


@pytest.fixture(scope="session")
def chain():
    # The mutation tool brings a chain of its own.
    if ape.networks.connected:
        yield ape.chain
        return
    free_gas = "--base-fee", "0", "--gas-price", "0"
    with anvil(int(time.time()), "--hardfork", "cancun", *free_gas) as url, connected_to(url):
        yield ape.chain


@pytest.fixture(scope="session")
def accounts(chain):
    return [ape.accounts.test_accounts[number] for number in range(10)]


@pytest.fixture(scope="session")
def project():
    return ape.project


@pytest.fixture(scope="module", autouse=True)
def module_undone(chain):
    with undone_afterwards():
        yield


@pytest.fixture(autouse=True)
def each_test_undone(chain):
    with undone_afterwards():
        yield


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
