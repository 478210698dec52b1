import pytest

from sledger.protocol.fields import ZERO_HASH, keccak
from sledger.protocol.units import HOUR, MAX_GPUS, MAX_RATE, MAX_WATTS, MINUTE
from tests.contracts.helpers import (
    CID,
    MACHINE_IDS,
    OTHER_SITE,
    SITE,
    ZERO_ADDRESS,
    Summary,
    logged,
    mine_at,
    next_block_at,
    pack,
    post,
    post_counts,
    reverts,
)


def test_post_hour__finished_hour__is_stored_and_logged(ledger, custodian, first_hour):
    summary = Summary(keccak(b"root"), CID, 3, 46_020, 5_892, 11_385_715)
    next_block_at(first_hour + HOUR + 5)

    receipt = ledger.postHour(SITE, first_hour, summary, sender=custodian)

    [(*event, logged_summary)] = logged(receipt)
    assert event == ["HourPosted", SITE, first_hour, custodian]
    assert tuple(logged_summary) == summary
    hour = ledger.getHour(SITE, first_hour)
    assert tuple(hour.summary) == summary
    assert (hour.postedAt, hour.key, hour.late, hour.voided) == (
        first_hour + HOUR + 5,
        custodian,
        False,
        False,
    )
    assert ledger.nextHour(SITE) == first_hour + HOUR


def test_post_hour__totals_of_the_largest_site__fit(ledger, custodian, first_hour):
    machines = 1_000_000
    summary = Summary(
        gpu_seconds=machines * MAX_GPUS * HOUR,
        energy_wh=machines * MAX_WATTS,
        gross_usdc=machines * MAX_GPUS * MAX_RATE,
    )
    next_block_at(first_hour + HOUR)

    ledger.postHour(SITE, first_hour, summary, sender=custodian)

    assert tuple(ledger.getHour(SITE, first_hour).summary) == summary


@pytest.mark.parametrize(("delay", "late"), [(0, False), (10 * MINUTE, False), (10 * MINUTE + 1, True)])
def test_post_hour__delay__is_late_after_ten_minutes(ledger, custodian, first_hour, delay, late):
    post(ledger, custodian, first_hour, at=first_hour + HOUR + delay)

    assert ledger.getHour(SITE, first_hour).late is late


def test_post_hour__last_second_of_the_hour__reverts(ledger, custodian, first_hour):
    with reverts(ledger.HourNotOver, first_hour):
        post(ledger, custodian, first_hour, at=first_hour + HOUR - 1)


@pytest.mark.parametrize("role", ["governance", "operator", "stranger"])
def test_post_hour__not_the_key__reverts(request, ledger, first_hour, role):
    caller = request.getfixturevalue(role)

    with reverts(ledger.NotPostingKey, SITE, caller):
        post(ledger, caller, first_hour)


def test_post_hour__unknown_site__reverts(ledger, custodian, first_hour):
    with reverts(ledger.NotPostingKey, OTHER_SITE, custodian):
        post(ledger, custodian, first_hour, site=OTHER_SITE)


def test_post_hour__key_of_another_site__reverts(
    registry, ledger, governance, operator, successor, first_hour
):
    registry.addSite(OTHER_SITE, 0, operator, successor, sender=governance)
    registry.acceptKey(OTHER_SITE, sender=successor)

    with reverts(ledger.NotPostingKey, SITE, successor):
        post(ledger, successor, first_hour)


def test_post_hour__skipped_hour__reverts(ledger, custodian, first_hour):
    post(ledger, custodian, first_hour)

    with reverts(ledger.HourOutOfOrder, first_hour + HOUR, first_hour + 2 * HOUR):
        post(ledger, custodian, first_hour + 2 * HOUR)


@pytest.mark.parametrize("offset", [-HOUR, 1, HOUR])
def test_post_hour__opening_with_another_hour__reverts(ledger, custodian, first_hour, offset):
    with reverts(ledger.HourOutOfOrder, first_hour, first_hour + offset):
        post(ledger, custodian, first_hour + offset, at=first_hour + 3 * HOUR)


@pytest.mark.parametrize("offset", [0, HOUR, HOUR + 1, 2 * HOUR + 1])
def test_post_hour__posted_or_partial_hour__reverts(ledger, custodian, first_hour, offset):
    post_counts(ledger, custodian, first_hour, [3, 3])

    with reverts(ledger.HourOutOfOrder, first_hour + 2 * HOUR, first_hour + offset):
        post(ledger, custodian, first_hour + offset, at=first_hour + 5 * HOUR)


@pytest.mark.parametrize("hour_start", [0, HOUR, 2**64 - 1])
def test_post_hour__extreme_hour__reverts_without_a_panic(ledger, custodian, first_hour, hour_start):
    with reverts(ledger.HourOutOfOrder, first_hour, hour_start):
        ledger.postHour(SITE, hour_start, Summary(), sender=custodian)


@pytest.mark.parametrize("count", [0, 2, 4])
def test_post_hour__wrong_count__reverts(ledger, custodian, first_hour, count):
    with reverts(ledger.WrongCount, 3, count):
        post_counts(ledger, custodian, first_hour, [count])


def test_post_hour__no_machines__takes_an_empty_hour(registry, ledger, governance, custodian, first_hour):
    for name in MACHINE_IDS:
        registry.retireMachine(pack(name), 0, sender=governance)

    post(ledger, custodian, first_hour, [])
    post(ledger, custodian, first_hour + HOUR, [])

    assert ledger.getHour(SITE, first_hour).key == custodian
    assert ledger.nextHour(SITE) == first_hour + 2 * HOUR


def test_post_hours__backlog__posts_each_hour_with_its_own_lateness(ledger, custodian, first_hour):
    hours = [first_hour + number * HOUR for number in range(3)]
    summaries = [Summary(root=keccak(bytes([number]))) for number in range(3)]
    next_block_at(first_hour + 3 * HOUR)

    receipt = ledger.postHours(SITE, first_hour, summaries, sender=custodian)

    assert [log.hourStart for log in receipt.events] == hours
    posted = [ledger.getHour(SITE, hour) for hour in hours]
    assert [tuple(hour.summary) for hour in posted] == summaries
    assert [hour.late for hour in posted] == [True, True, False]


def test_post_hours__one_wrong_count__posts_none(ledger, custodian, first_hour):
    with reverts(ledger.WrongCount, 3, 2):
        post_counts(ledger, custodian, first_hour, [3, 3, 2])

    assert ledger.nextHour(SITE) == first_hour


def test_post_hours__running_into_the_present_hour__reverts(ledger, custodian, first_hour):
    next_block_at(first_hour + 2 * HOUR - 1)

    with reverts(ledger.HourNotOver, first_hour + HOUR):
        ledger.postHours(SITE, first_hour, [Summary(), Summary()], sender=custodian)


def test_post_hours__stranger__reverts(ledger, stranger, first_hour):
    with reverts(ledger.NotPostingKey, SITE, stranger):
        post_counts(ledger, stranger, first_hour, [3])


def test_next_hour__any_part_of_a_backlog_posted__finds_its_end(ledger, custodian, first_hour):
    assert ledger.nextHour(SITE) == first_hour
    mine_at(first_hour + 7 * HOUR)

    for hour in range(first_hour, first_hour + 7 * HOUR, HOUR):
        ledger.postHour(SITE, hour, Summary(), sender=custodian)
        assert ledger.nextHour(SITE) == hour + HOUR


def test_get_hour__not_posted__is_all_zeros(ledger, first_hour):
    hour = ledger.getHour(SITE, first_hour)

    assert tuple(hour.summary) == (ZERO_HASH, ZERO_HASH, 0, 0, 0, 0)
    assert (hour.postedAt, hour.key, hour.late, hour.voided) == (0, ZERO_ADDRESS, False, False)


def test_registry__deployed_ledger__names_it(registry, ledger):
    assert ledger.registry() == registry.address
