"""Each test starts an hour before two sites' first midnight, and the clock moves only when the test moves it.

Both sites have an issuer and two tenants' accounts, and no listed owners. Power costs $0.10 a kWh, with a cap
of 4 kW, and the fee is 10%. Only the first site has a tax payee.
"""

from typing import NamedTuple

import pytest

from sledger.protocol.units import DAY, HOUR
from tests.contracts.billing.helpers import FAR, FEE, OTHER_REF, OWNER, POWER, TAX, Books
from tests.contracts.calls import clock_stopped, now
from tests.contracts.helpers import (
    MACHINE_IDS,
    OTHER_SITE,
    SITE,
    TENANT_REF,
    ZERO_ADDRESS,
    Enrolment,
    Terms,
    deploy_settlement,
    mine_at,
    pack,
    parts_of,
)


class World(NamedTuple):
    start: int
    registry: object
    dollar: object
    settlement: object
    payouts: object
    invoices: object


@pytest.fixture(scope="package")
def tenant(accounts):
    """It pays for both accounts, and is their refund address."""
    return accounts[5]


@pytest.fixture(scope="package")
def issuer(accounts):
    return accounts[6]


@pytest.fixture(scope="package")
def other_issuer(accounts):
    return accounts[7]


@pytest.fixture(scope="package")
def alice(accounts):
    return accounts[8]


@pytest.fixture(scope="package")
def bob(accounts):
    return accounts[9]


@pytest.fixture(scope="package")
def terms():
    return Terms(OWNER, 100_000, 4000, 1000, POWER, FEE)


@pytest.fixture(scope="package", autouse=True)
def world(chain, project, governance, operator, custodian, tenant, issuer, other_issuer, terms):
    with clock_stopped():
        start = (now() // DAY + 2) * DAY
        mine_at(start - HOUR)
        registry = governance.deploy(project.Registry, governance)
        dollar = governance.deploy(project.CallingDollar)
        settlement = deploy_settlement(governance, governance.deploy(project.Ledger, registry), dollar)
        payouts, invoices = parts_of(settlement)
        for site, names, key, named in (
            (SITE, MACHINE_IDS, custodian, issuer),
            (OTHER_SITE, [FAR], ZERO_ADDRESS, other_issuer),
        ):
            registry.addSite(site, start, operator, key, sender=governance)
            registry.enrolMachines(site, [Enrolment(pack(name)) for name in names], sender=governance)
            payouts.setIssuer(site, named, sender=governance)
            settlement.setTerms(site, 0, terms, sender=governance)
            for ref in (TENANT_REF, OTHER_REF):
                invoices.openAccount(site, ref, tenant, sender=named)
        registry.acceptKey(SITE, sender=custodian)
        payouts.setTaxPayee(SITE, TAX, sender=governance)
        dollar.mint(tenant, 2**100, sender=tenant)
        dollar.approve(settlement, 2**100, sender=tenant)
        yield World(start, registry, dollar, settlement, payouts, invoices)


@pytest.fixture
def start(world):
    """Of the first period."""
    return world.start


@pytest.fixture
def registry(world):
    return world.registry


@pytest.fixture
def dollar(world):
    return world.dollar


@pytest.fixture
def settlement(world):
    return world.settlement


@pytest.fixture
def payouts(world):
    return world.payouts


@pytest.fixture
def invoices(world):
    return world.invoices


@pytest.fixture
def books(world, issuer, tenant):
    return Books(world, SITE, list(MACHINE_IDS), issuer, tenant)


@pytest.fixture
def other_books(world, other_issuer, tenant):
    return Books(world, OTHER_SITE, [FAR], other_issuer, tenant)


@pytest.fixture
def credits(settlement):
    """Of these payees, or else of the power payee, the fee payee and the owner in the terms."""
    return lambda *payees: [settlement.creditOf(payee) for payee in payees or (POWER, FEE, OWNER)]


@pytest.fixture
def own(payouts, governance):
    return lambda machine, *owners: payouts.setOwners(SITE, [pack(machine)], list(owners), sender=governance)


@pytest.fixture
def new_site(registry, governance, operator, start):
    """With no terms, no issuer and no machine."""
    registry.addSite(pack("NEW-1"), start, operator, ZERO_ADDRESS, sender=governance)
    return pack("NEW-1")
