import pytest

from sledger.protocol.units import HOUR
from tests.contracts.helpers import (
    MACHINE,
    NO_LAST_HOUR,
    SITE,
    Enrolment,
    logged,
    next_block_at,
    pack,
    post_counts,
    reverts,
)


@pytest.fixture
def takes_counts(ledger, custodian, first_hour):
    """Whether the site's first hours can be posted with these numbers of records."""
    return lambda counts: len(post_counts(ledger, custodian, first_hour, counts).events) == len(counts)


def test_retire_machine__future_hour__is_its_last(registry, governance, first_hour, takes_counts):
    last = first_hour + HOUR

    receipt = registry.retireMachine(MACHINE, last, sender=governance)

    assert logged(receipt) == [("MachineRetired", SITE, MACHINE, last)]
    assert [registry.gpusInService(SITE, MACHINE, hour) for hour in (last, last + HOUR)] == [8, 0]
    assert takes_counts([3, 3, 2])


@pytest.mark.parametrize(("now", "counts"), [(HOUR - 1, [3, 2, 2]), (HOUR, [3, 3, 2])])
def test_retire_machine__past_hour__keeps_the_hour_under_way(
    registry, governance, first_hour, takes_counts, now, counts
):
    next_block_at(first_hour + now)

    registry.retireMachine(MACHINE, 0, sender=governance)

    assert registry.getMachine(MACHINE).lastHour == first_hour + now // HOUR * HOUR
    assert takes_counts(counts)


def test_retire_machine__before_it_starts__leaves_it_no_hour(registry, governance, first_hour, takes_counts):
    start = first_hour + 2 * HOUR
    registry.enrolMachines(SITE, [Enrolment(pack("unsent"), first_hour=start)], sender=governance)

    registry.retireMachine(pack("unsent"), 0, sender=governance)

    assert [registry.gpusInService(SITE, pack("unsent"), hour) for hour in (start - HOUR, start)] == [0, 0]
    assert takes_counts([3, 3, 3, 3])


@pytest.mark.parametrize(("last", "counts"), [(0, [3, 2, 2, 2]), (1, [3, 3, 2, 2]), (2, [3, 3, 3, 2])])
def test_retire_machine__again__moves_the_end(registry, governance, first_hour, takes_counts, last, counts):
    registry.retireMachine(MACHINE, first_hour + HOUR, sender=governance)

    registry.retireMachine(MACHINE, first_hour + last * HOUR, sender=governance)

    assert takes_counts(counts)


def test_retire_machine__in_its_last_second__can_be_extended(registry, governance, first_hour, takes_counts):
    registry.retireMachine(MACHINE, first_hour, sender=governance)
    next_block_at(first_hour + HOUR - 1)

    registry.retireMachine(MACHINE, first_hour + HOUR, sender=governance)

    assert takes_counts([3, 3, 2])


def test_retire_machine__last_hour_has_passed__reverts(registry, governance, first_hour):
    registry.retireMachine(MACHINE, first_hour, sender=governance)
    next_block_at(first_hour + HOUR)

    with reverts(registry.AlreadyRetired, MACHINE, first_hour):
        registry.retireMachine(MACHINE, first_hour + 9 * HOUR, sender=governance)


def test_retire_machine__latest_hour_that_fits__can_be_set_and_moved_back(
    registry, governance, first_hour, takes_counts
):
    latest = NO_LAST_HOUR // HOUR * HOUR

    registry.retireMachine(MACHINE, latest, sender=governance)
    assert registry.getMachine(MACHINE).lastHour == latest
    registry.retireMachine(MACHINE, first_hour, sender=governance)

    assert takes_counts([3, 2])


@pytest.mark.parametrize("last_hour", [1, NO_LAST_HOUR])
def test_retire_machine__partial_hour__reverts(registry, governance, last_hour):
    with reverts(registry.NotWholeHour, last_hour):
        registry.retireMachine(MACHINE, last_hour, sender=governance)


def test_retire_machine__unknown_machine__reverts(registry, governance):
    with reverts(registry.UnknownMachine, pack("sled-9")):
        registry.retireMachine(pack("sled-9"), 0, sender=governance)


def test_retire_machine__any_hour__raises_the_revision(registry, governance):
    revision = registry.getSite(SITE).revision

    registry.retireMachine(MACHINE, 0, sender=governance)

    assert registry.getSite(SITE).revision == revision + 1


def test_retire_machine__before_anothers_end__keeps_both_changes(
    registry, governance, first_hour, takes_counts
):
    registry.retireMachine(MACHINE, first_hour + 2 * HOUR, sender=governance)

    registry.retireMachine(pack("sled-2"), first_hour, sender=governance)

    assert takes_counts([3, 2, 2, 1, 1])


def test_retire_machine__after_the_year_3883__still_changes_the_count(registry, governance):
    ends = [(2**24 + n) * HOUR for n in (-1, 0, 1)]

    for number, end in enumerate(ends, 1):
        registry.retireMachine(pack(f"sled-{number}"), end - HOUR, sender=governance)

    assert [registry.postingTerms(SITE, end).countChange for end in ends] == [-1, -1, -1]
