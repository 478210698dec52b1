import pytest

from sledger.protocol.units import HOUR
from sledger.protocol.verdicts import Verdict
from tests.contracts.helpers import (
    SITE,
    WEEK,
    ZERO_ADDRESS,
    logged,
    mine_at,
    next_block_at,
    post,
    reverts,
    rotate,
    verdict,
)

FAR_FUTURE = 2**40 - 1


@pytest.fixture
def posted_at(first_hour):
    return first_hour + HOUR


@pytest.fixture
def evidence(ledger, custodian, first_hour, posted_at):
    return post(ledger, custodian, first_hour, at=posted_at)[0]


def test_revoke_key__current_key__leaves_the_site_without_one(
    registry, ledger, governance, custodian, first_hour
):
    since = first_hour - WEEK // 2

    receipt = registry.revokeKey(custodian, since, sender=governance)

    assert logged(receipt) == [("KeyRevoked", SITE, custodian, since)]
    assert registry.getSite(SITE).key == ZERO_ADDRESS
    assert registry.getKey(SITE, 0).voidSince == since
    with reverts(ledger.NotPostingKey, SITE, custodian):
        post(ledger, custodian, first_hour)


@pytest.mark.parametrize(("offset", "expected"), [(-1, "HourVoid"), (0, "HourVoid"), (1, "Valid")])
def test_revoke_key__since_around_the_post__voids_from_that_second(
    registry, ledger, governance, custodian, first_hour, posted_at, evidence, offset, expected
):
    next_block_at(posted_at + HOUR)

    registry.revokeKey(custodian, posted_at + offset, sender=governance)

    assert verdict(ledger, evidence) == Verdict[expected]
    assert ledger.getHour(SITE, first_hour).voided is (expected == "HourVoid")


@pytest.mark.parametrize(("since", "held_to"), [(0, -WEEK), (FAR_FUTURE, 0)])
def test_revoke_key__since_out_of_range__is_held_to_the_last_week(
    registry, governance, custodian, first_hour, since, held_to
):
    next_block_at(first_hour)

    receipt = registry.revokeKey(custodian, since, sender=governance)

    assert logged(receipt) == [("KeyRevoked", SITE, custodian, first_hour + held_to)]


@pytest.mark.parametrize(("age", "expected"), [(WEEK, "HourVoid"), (WEEK + 1, "Valid")])
def test_revoke_key__old_post__is_out_of_reach_once_final(
    registry, ledger, governance, custodian, first_hour, posted_at, evidence, age, expected
):
    next_block_at(posted_at + age)

    registry.revokeKey(custodian, 0, sender=governance)

    assert verdict(ledger, evidence) == Verdict[expected]
    assert ledger.isFinal(SITE, first_hour) is (expected == "Valid")


def test_revoke_key__old_hour_posted_lately__is_judged_by_the_post(
    registry, ledger, governance, custodian, first_hour
):
    stolen_at = first_hour + 2 * WEEK
    [backdated, *_] = post(ledger, custodian, first_hour, at=stolen_at)
    assert not ledger.isFinal(SITE, first_hour)

    registry.revokeKey(custodian, stolen_at, sender=governance)

    assert verdict(ledger, backdated) == Verdict.HourVoid


def test_revoke_key__former_key__spares_its_successor(
    registry, ledger, governance, custodian, successor, first_hour, evidence
):
    rotate(registry, governance, successor)
    [later, *_] = post(ledger, successor, first_hour + HOUR)

    registry.revokeKey(custodian, 0, sender=governance)

    assert (verdict(ledger, evidence), verdict(ledger, later)) == (Verdict.HourVoid, Verdict.Valid)
    assert registry.getSite(SITE).key == successor


def test_revoke_key__former_key__keeps_its_successor_suspended(
    registry, governance, operator, custodian, successor
):
    rotate(registry, governance, successor)
    registry.suspendKey(SITE, sender=operator)

    registry.revokeKey(custodian, 0, sender=governance)

    assert registry.getSite(SITE).suspended


def test_revoke_key__void_hour__stays_visible_and_is_not_replaced(
    registry, ledger, governance, custodian, successor, first_hour, evidence
):
    summary = tuple(ledger.getHour(SITE, first_hour).summary)
    registry.revokeKey(custodian, 0, sender=governance)
    rotate(registry, governance, successor)

    with reverts(ledger.HourOutOfOrder, first_hour + HOUR, first_hour):
        post(ledger, successor, first_hour, at=first_hour + 2 * HOUR)
    [later, *_] = post(ledger, successor, first_hour + HOUR, at=first_hour + 3 * HOUR)

    assert tuple(ledger.getHour(SITE, first_hour).summary) == summary
    assert verdict(ledger, evidence._replace(signature=b"")) == Verdict.HourVoid
    assert verdict(ledger, later) == Verdict.Valid


def test_revoke_key__again_and_further_back__voids_more(
    registry, ledger, governance, custodian, posted_at, evidence
):
    next_block_at(posted_at + HOUR)
    registry.revokeKey(custodian, FAR_FUTURE, sender=governance)
    assert verdict(ledger, evidence) == Verdict.Valid

    registry.revokeKey(custodian, posted_at, sender=governance)

    assert verdict(ledger, evidence) == Verdict.HourVoid


@pytest.mark.parametrize("offset", [0, 1])
def test_revoke_key__again_and_no_further_back__reverts(registry, governance, custodian, first_hour, offset):
    since = first_hour - 5 * HOUR
    registry.revokeKey(custodian, since, sender=governance)

    with reverts(registry.AlreadyRevoked, custodian, since):
        registry.revokeKey(custodian, since + offset, sender=governance)


def test_revoke_key__again_after_a_week__cannot_restore_a_void_hour(
    registry, governance, custodian, posted_at, evidence
):
    registry.revokeKey(custodian, posted_at, sender=governance)
    next_block_at(posted_at + 2 * WEEK)

    with reverts(registry.AlreadyRevoked, custodian, posted_at):
        registry.revokeKey(custodian, 0, sender=governance)


def test_revoke_key__named_but_never_accepted__reverts(registry, governance, successor):
    registry.nameKey(SITE, successor, sender=governance)

    with reverts(registry.UnknownKey, successor):
        registry.revokeKey(successor, 0, sender=governance)


@pytest.mark.parametrize(("age", "final"), [(WEEK, False), (WEEK + 1, True)])
def test_is_final__posted_hour__turns_true_after_seven_days(
    ledger, first_hour, posted_at, evidence, age, final
):
    mine_at(posted_at + age)

    assert ledger.isFinal(SITE, first_hour) is final


def test_is_final__void_or_unposted_hour__is_never_true(
    registry, ledger, governance, custodian, first_hour, posted_at, evidence
):
    registry.revokeKey(custodian, 0, sender=governance)

    mine_at(posted_at + 2 * WEEK)

    assert not ledger.isFinal(SITE, first_hour)
    assert not ledger.isFinal(SITE, first_hour + HOUR)


def test_revoke_key__suspended_key__ends_the_suspension(registry, governance, operator, custodian):
    registry.suspendKey(SITE, sender=operator)
    assert registry.postingTerms(SITE, 0).key == ZERO_ADDRESS

    registry.revokeKey(custodian, 0, sender=governance)

    site = registry.getSite(SITE)
    assert (site.key, site.suspended) == (ZERO_ADDRESS, False)
