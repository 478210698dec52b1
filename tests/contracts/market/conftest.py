"""Each test starts at the top of the site's first hour, and the clock moves only when the test moves it.

The renter has `FUNDS` in the vault. The operator has bonded all of its own, and offers every GPU at `RATE`.
"""

from typing import NamedTuple

import pytest

from sledger.protocol.units import HOUR, hour_of
from tests.contracts.calls import clock_stopped, now
from tests.contracts.helpers import (
    MACHINE,
    MACHINE_IDS,
    SITE,
    Enrolment,
    Summary,
    deploy_settlement,
    make_record,
    mine_at,
    next_block_at,
    pack,
    seal,
)
from tests.contracts.market.helpers import (
    BOND,
    FUNDS,
    METER,
    MODEL,
    NO_LIMIT,
    NOTICE,
    RATE,
    Money,
    Policy,
    Quote,
    deploy_market,
    fund,
    leaf,
    provide,
    signed_tally,
)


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
    with clock_stopped():
        yield


@pytest.fixture(scope="package")
def core(stopped_clock, project, governance, operator, custodian):
    hour = hour_of(now()) + HOUR
    registry = governance.deploy(project.Registry, governance)
    registry.addSite(SITE, hour, operator, custodian, sender=governance)
    registry.acceptKey(SITE, sender=custodian)
    machines = [Enrolment(pack(name), meter_key=METER.address) for name in MACHINE_IDS]
    registry.enrolMachines(SITE, machines, sender=governance)
    mine_at(hour)
    ledger, dollar = governance.deploy(project.Ledger, registry), governance.deploy(project.TestDollar, 6)
    return Core(hour, registry, ledger, dollar, deploy_settlement(governance, ledger, dollar))


@pytest.fixture(scope="package", autouse=True)
def deployment(core, governance, treasury, renter, operator, agent):
    deployment = deploy_market(governance, core.ledger, core.settlement, treasury)
    fund(deployment.market, core.dollar, renter, FUNDS)
    provide(deployment.market, core, operator)
    deployment.market.setAgent(SITE, agent, sender=operator)
    return deployment


@pytest.fixture
def hour(core):
    """The site's first."""
    return core.hour


@pytest.fixture
def start(hour):
    """When a rental starts that is booked at once."""
    return hour + HOUR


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
def admissions(deployment):
    return deployment.admissions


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
def vouch(admissions, registry, operator, custodian):
    """Vouches for a custodian key, and for the meter keys that are listed now."""

    def vouch(key=custodian, provider=operator):
        return admissions.vouch(SITE, provider, key, registry.getSite(SITE).revision, sender=provider)

    return vouch


@pytest.fixture
def offer(market, operator):
    """Changes the offer, by default to a fixed rate."""

    def offer(rate=RATE, notice=NOTICE, **changes):
        policy = Policy(floor=rate, ceiling=rate)._replace(**changes)
        return market.setOffer(SITE, MODEL, rate, policy, notice, "", sender=operator)

    return offer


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
    def book(epochs, gpus=1, machine=MACHINE, notice=NOTICE):
        return rentals.book(machine, gpus, epochs, FUNDS, NO_LIMIT, notice, sender=renter)

    return book


@pytest.fixture(params=["leases", "rentals"])
def rule(request, leases, rentals, start_lease, book, start):
    """Each rule in turn. Booking 1 is its own, for one GPU and three hours from `start`, which is now."""
    if request.param == "leases":
        start_lease(start, duration=3 * HOUR)
        return leases
    book(3)
    mine_at(start)
    return rentals


@pytest.fixture
def claim(ledger, stranger):
    """Claims the meter's count for each hour from `first_hour`, once those hours are over."""

    def claim(rule, first_hour, *gpu_minutes, number=1, **signing):
        next_block_at(max(now(), first_hour + len(gpu_minutes) * HOUR))
        return rule.claim(
            [signed_tally(ledger, rule, number, first_hour, gpu_minutes, **signing)], sender=stranger
        )

    return claim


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
def cheat(post_records):
    """Posts an hour that breaks a rule, and gives the arguments that prove it."""

    def cheat(hour_start, at=None, **options):
        if at:
            mine_at(at)
        records = [make_record(hour_start, name, version=2) for name in MACHINE_IDS]
        [(bad, *_)] = post_records(hour_start, records, **options)
        return SITE, hour_start, leaf(bad)

    return cheat


@pytest.fixture
def money(market, renter, operator, treasury):
    """Where the money is, if nothing has been slashed. The rest must be the renter's again."""

    def money():
        (free, locked), (paid, bonded) = market.getBalance(renter), market.getBalance(operator)
        fees, penalty, bond = market.getBalance(treasury).free, BOND - bonded, market.bondOf(SITE, operator)
        assert free == FUNDS - paid - fees - locked + penalty
        assert (bond.reserved, bond.amount + bond.leaving) == (locked, bonded)
        return Money(paid, fees, locked, penalty)

    return money


@pytest.fixture
def epochs(rentals):
    return lambda number=1: rentals.getEpochs(number, 0, 999)


@pytest.fixture
def cover(market):
    """The bond's amount, what is reserved of that, and what is leaving."""

    def cover():
        bond = market.getBond(SITE)
        return bond.amount, bond.reserved, bond.leaving

    return cover


@pytest.fixture
def holders(market):
    """The ref that each of the first machine's GPUs is metered for, or None."""
    return lambda: [ref if any(ref) else None for ref, _, _ in market.holdersOf(MACHINE).holders]


@pytest.fixture
def free_gpus(market):
    return lambda: market.availability(MACHINE, 0).freeGpus
