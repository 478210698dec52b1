import pytest

from sledger.protocol.fields import keccak
from sledger.protocol.records import LeaseLine
from sledger.protocol.units import HOUR
from tests.contracts.helpers import (
    MACHINE,
    ONE_LEASE,
    OTHER_SITE,
    SITE,
    TENANT_REF,
    WEEK,
    line_structs,
    logged,
    make_record,
    mine_at,
    post,
    reverts,
)

OTHER_LEASE = (LeaseLine(keccak(b"neighbour"), 14_400, 900_000),)
SHARED = sorted([LeaseLine(TENANT_REF, 4_260, 799_201), *OTHER_LEASE], key=lambda line: line.tenant_ref)


@pytest.fixture
def tally(project, ledger, stranger):
    return stranger.deploy(project.UsageTally, ledger, SITE, TENANT_REF)


@pytest.fixture
def count(tally, stranger):
    return lambda evidence, lines: tally.count(*evidence.arguments, line_structs(lines), sender=stranger)


@pytest.fixture
def hour(ledger, custodian, first_hour):
    """The tenant has the first machine, shares the second, and is not on the third."""
    leases = {"sled-1": ONE_LEASE, "sled-2": SHARED, "sled-3": OTHER_LEASE}
    return post(ledger, custodian, first_hour, [make_record(first_hour, *lease) for lease in leases.items()])


@pytest.fixture
def final_hour(hour, first_hour):
    mine_at(first_hour + HOUR + WEEK + 1)
    return hour


def test_count__final_record__adds_its_rent(tally, count, final_hour, first_hour):
    receipt = count(final_hour[0], ONE_LEASE)

    assert logged(receipt) == [("Counted", MACHINE, first_hour, 6_840_000)]
    assert tally.owed() == 6_840_000
    assert tally.counted(MACHINE, first_hour)


def test_count__shared_machine__adds_only_the_tenants_line(tally, count, final_hour):
    count(final_hour[0], ONE_LEASE)

    count(final_hour[1], SHARED)

    assert tally.owed() == 6_840_000 + 945_721


def test_count__replay__reverts(tally, count, final_hour):
    count(final_hour[0], ONE_LEASE)

    with reverts(tally.AlreadyCounted):
        count(final_hour[0], ONE_LEASE)
    assert tally.owed() == 6_840_000


def test_count__second_record_of_one_machine__reverts(ledger, tally, count, custodian, first_hour):
    twins = [make_record(first_hour, energy_wh=energy) for energy in (1, 2, 3)]
    hour = post(ledger, custodian, first_hour, twins)
    mine_at(first_hour + 2 * WEEK)
    count(hour[0], ONE_LEASE)

    with reverts(tally.AlreadyCounted):
        count(hour[1], ONE_LEASE)


def test_count__hour_not_final__reverts(tally, count, hour):
    with reverts(tally.HourNotFinal):
        count(hour[0], ONE_LEASE)


def test_count__altered_record__reverts(tally, count, final_hour):
    with reverts(tally.RecordInvalid):
        count(final_hour[0].altered(energy_wh=1), ONE_LEASE)


def test_count__void_hour__reverts(registry, tally, count, governance, custodian, hour, first_hour):
    registry.revokeKey(custodian, 0, sender=governance)
    mine_at(first_hour + 2 * WEEK)

    with reverts(tally.RecordInvalid):
        count(hour[0], ONE_LEASE)


def test_count__record_of_another_site__reverts(project, ledger, stranger, final_hour):
    tally = stranger.deploy(project.UsageTally, ledger, OTHER_SITE, TENANT_REF)

    with reverts(tally.OtherSite):
        tally.count(*final_hour[0].arguments, line_structs(ONE_LEASE), sender=stranger)


def test_count__lines_of_another_record__reverts(tally, count, final_hour):
    with reverts(tally.LinesDoNotMatch):
        count(final_hour[2], ONE_LEASE)


def test_count__another_tenants_record__reverts(tally, count, final_hour):
    with reverts(tally.NoLineForTenant):
        count(final_hour[2], OTHER_LEASE)


def test_count__shared_record_passed_off_as_one_line__does_not_use_up_the_hour(tally, count, final_hour):
    record = final_hour[1].record
    merged = LeaseLine(record.tenant_ref, record.gpu_seconds, record.rate_usdc_per_gpu_hour)

    with reverts(tally.NoLineForTenant):
        count(final_hour[1], [merged])
    count(final_hour[1], SHARED)

    assert tally.owed() == 945_721
