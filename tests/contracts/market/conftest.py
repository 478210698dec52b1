"""Each test starts at the top of the site's first hour, and the clock moves only when the test moves it.

The renter has `FUNDS` in the vault. The operator has bonded all of its own, and offers every GPU at `RATE`.
"""

from typing import NamedTuple

import pytest

from sledger.protocol.units import HOUR, hour_of
from tests.contracts.helpers import (
    MACHINE,
    MACHINE_IDS,
    SITE,
    Enrolment,
    Summary,
    line_structs,
    make_record,
    mine_at,
    next_block_at,
    pack,
    seal,
    undone_afterwards,
)
from tests.contracts.market.helpers import FUNDS, NO_LIMIT, Quote, deploy_market, fund, now, provide


class Core(NamedTuple):
    hour: int
    registry: object
    ledger: object
    dollar: object
    settlement: object


@pytest.fixture(scope="package")
def renter(accounts):
    return accounts[5]


@pytest.fixture(scope="package")
def treasury(accounts):
    return accounts[6]


@pytest.fixture(scope="package")
def agent(accounts):
    return accounts[7]


@pytest.fixture
def newcomer(accounts):
    """The site's next operator."""
    return accounts[8]


@pytest.fixture(scope="package")
def stopped_clock(chain):
    """Leases are billed by the second, so the wall clock must not move the chain's."""
    with undone_afterwards():
        chain.provider.make_request("anvil_setBlockTimestampInterval", [0])
        yield
        chain.provider.make_request("anvil_removeBlockTimestampInterval", [])


@pytest.fixture(scope="package")
def core(stopped_clock, project, governance, operator, custodian):
    hour = hour_of(now()) + HOUR
    registry = governance.deploy(project.Registry, governance)
    registry.addSite(SITE, hour, operator, custodian, sender=governance)
    registry.acceptKey(SITE, sender=custodian)
    registry.enrolMachines(SITE, [Enrolment(pack(name)) for name in MACHINE_IDS], sender=governance)
    mine_at(hour)
    ledger, dollar = governance.deploy(project.Ledger, registry), governance.deploy(project.TestDollar, 6)
    return Core(hour, registry, ledger, dollar, governance.deploy(project.Settlement, ledger, dollar))


@pytest.fixture(scope="package", autouse=True)
def deployment(core, governance, treasury, renter, operator, agent):
    deployment = deploy_market(governance, core.ledger, core.settlement, treasury)
    fund(deployment.market, core.dollar, renter, FUNDS)
    provide(deployment.market, core.dollar, operator)
    deployment.market.setAgent(SITE, agent, sender=operator)
    return deployment


@pytest.fixture
def hour(core):
    """The site's first."""
    return core.hour


@pytest.fixture
def registry(core):
    return core.registry


@pytest.fixture
def ledger(core):
    return core.ledger


@pytest.fixture
def dollar(core):
    return core.dollar


@pytest.fixture
def settlement(core):
    return core.settlement


@pytest.fixture
def market(deployment):
    return deployment.market


@pytest.fixture
def leases(deployment):
    return deployment.leases


@pytest.fixture
def rentals(deployment):
    return deployment.rentals


@pytest.fixture
def challenges(deployment):
    return deployment.challenges


@pytest.fixture
def quoted(leases, renter, operator):
    """The arguments of `open`, by default for one GPU and one hour."""

    def quoted(signer=operator, **changes):
        quote = Quote(renter.address, issued_at=now())._replace(**changes)
        return quote.struct, quote.signed_by(signer, leases).signature

    return quoted


@pytest.fixture
def open_lease(leases, quoted, renter):
    return lambda **changes: leases.open(*quoted(**changes), sender=renter)


@pytest.fixture
def start_lease(market, leases, open_lease, operator):
    def start_lease(at=None, **changes):
        if at:
            mine_at(at)
        open_lease(**changes)
        leases.reportReady(market.bookingCount(), sender=operator)

    return start_lease


@pytest.fixture
def book(rentals, renter):
    def book(epochs, gpus=1, machine=MACHINE):
        return rentals.book(machine, gpus, epochs, FUNDS, NO_LIMIT, sender=renter)

    return book


@pytest.fixture
def post_records(ledger, custodian):
    """Posts hours of these records, after any that were skipped, once they are over. Gives their evidence."""

    def post_records(hour_start, *hours, key=custodian):
        sealed = [seal(ledger, key, records) for records in hours]
        start = ledger.nextHour(SITE)
        summaries = [Summary()] * ((hour_start - start) // HOUR) + [summary for summary, _ in sealed]
        next_block_at(max(now(), hour_start + len(hours) * HOUR))
        ledger.postHours(SITE, start, summaries, sender=key)
        return [evidence for _, evidence in sealed]

    return post_records


@pytest.fixture
def post(post_records):
    """Posts hours in which the first machine has these lines. Gives each one's arguments for `prove`."""

    def post(hour_start, *usages, **options):
        usages = [sorted(lines, key=lambda line: line.tenant_ref) for lines in usages]
        hours = [
            [
                make_record(hour_start + n * HOUR, name, lines if name == MACHINE_IDS[0] else ())
                for name in MACHINE_IDS
            ]
            for n, lines in enumerate(usages)
        ]
        posted = post_records(hour_start, *hours, **options)
        return [
            (first.arguments, line_structs(lines)) for (first, *_), lines in zip(posted, usages, strict=True)
        ]

    return post


@pytest.fixture
def money(market, renter, operator, treasury):
    """What the provider was paid, the fees, and what is still locked. The rest must be the renter's again."""

    def money():
        free, locked = market.getBalance(renter)
        paid, fees = market.getBalance(operator).free, market.getBalance(treasury).free
        assert free == FUNDS - paid - fees - locked
        assert market.getBond(SITE).reserved == locked
        return paid, fees, locked

    return money


@pytest.fixture
def cover(market):
    """The bond's amount, what is reserved of that, and what is leaving."""

    def cover():
        bond = market.getBond(SITE)
        return bond.amount, bond.reserved, bond.leaving

    return cover


@pytest.fixture
def free_gpus(market):
    return lambda: market.availability(MACHINE, 0).freeGpus
