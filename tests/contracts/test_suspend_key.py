import pytest

from sledger.protocol.units import HOUR
from sledger.protocol.verdicts import Verdict
from tests.contracts.helpers import OTHER_SITE, SITE, ZERO_ADDRESS, logged, post, reverts, rotate, verdict


@pytest.mark.parametrize("role", ["operator", "governance"])
def test_suspend_key__by_either_role__stops_posts_at_once(
    request, registry, ledger, custodian, first_hour, role
):
    caller = request.getfixturevalue(role)

    receipt = registry.suspendKey(SITE, sender=caller)

    assert logged(receipt) == [("KeySuspended", SITE, custodian, caller)]
    with reverts(ledger.NotPostingKey, SITE, custodian):
        post(ledger, custodian, first_hour)


def test_suspend_key__posted_hours__stay_valid(registry, ledger, operator, custodian, first_hour):
    hour = post(ledger, custodian, first_hour)

    registry.suspendKey(SITE, sender=operator)

    assert verdict(ledger, hour[0]) == Verdict.Valid


def test_suspend_key__next_key_named__withdraws_it(registry, governance, operator, custodian, successor):
    registry.nameKey(SITE, successor, sender=governance)

    receipt = registry.suspendKey(SITE, sender=operator)

    assert logged(receipt) == [("KeySuspended", SITE, custodian, operator), ("KeyNamed", SITE, ZERO_ADDRESS)]
    with reverts(registry.NotNamedKey, SITE, successor):
        registry.acceptKey(SITE, sender=successor)


def test_suspend_key__the_key_itself__reverts(registry, custodian):
    with reverts(registry.NotOperator, SITE, custodian):
        registry.suspendKey(SITE, sender=custodian)


def test_suspend_key__operator_of_another_site__reverts(registry, governance, stranger):
    registry.addSite(OTHER_SITE, 0, stranger, ZERO_ADDRESS, sender=governance)

    with reverts(registry.NotOperator, SITE, stranger):
        registry.suspendKey(SITE, sender=stranger)


def test_suspend_key__already_suspended__cannot_block_the_replacement(
    registry, ledger, governance, operator, successor, first_hour
):
    registry.suspendKey(SITE, sender=operator)
    registry.nameKey(SITE, successor, sender=governance)

    with reverts(registry.NoKeyToSuspend, SITE):
        registry.suspendKey(SITE, sender=operator)
    registry.acceptKey(SITE, sender=successor)

    assert verdict(ledger, post(ledger, successor, first_hour)[0]) == Verdict.Valid


def test_suspend_key__no_key_yet__reverts(registry, governance, operator, successor):
    registry.addSite(OTHER_SITE, 0, operator, successor, sender=governance)

    with reverts(registry.NoKeyToSuspend, OTHER_SITE):
        registry.suspendKey(OTHER_SITE, sender=operator)


def test_resume_key__suspended_key__posts_the_backlog(
    registry, ledger, governance, operator, custodian, first_hour
):
    registry.suspendKey(SITE, sender=operator)

    receipt = registry.resumeKey(SITE, custodian, sender=governance)

    assert logged(receipt) == [("KeyResumed", SITE, custodian)]
    assert verdict(ledger, post(ledger, custodian, first_hour, at=first_hour + 9 * HOUR)[0]) == Verdict.Valid


def test_resume_key__not_suspended__reverts(registry, governance, custodian):
    with reverts(registry.NotSuspended, SITE, custodian):
        registry.resumeKey(SITE, custodian, sender=governance)


def test_resume_key__revoked_since__reverts(registry, governance, operator, custodian):
    registry.suspendKey(SITE, sender=operator)
    registry.revokeKey(custodian, 0, sender=governance)

    with reverts(registry.NotSuspended, SITE, custodian):
        registry.resumeKey(SITE, custodian, sender=governance)


def test_resume_key__replaced_since__reverts(registry, governance, operator, custodian, successor):
    registry.suspendKey(SITE, sender=operator)
    rotate(registry, governance, successor)

    with reverts(registry.NotSuspended, SITE, custodian):
        registry.resumeKey(SITE, custodian, sender=governance)


def test_resume_key__its_successor_is_suspended_now__reverts(
    registry, governance, operator, custodian, successor
):
    registry.suspendKey(SITE, sender=operator)
    rotate(registry, governance, successor)
    registry.suspendKey(SITE, sender=operator)

    with reverts(registry.NotSuspended, SITE, custodian):
        registry.resumeKey(SITE, custodian, sender=governance)
