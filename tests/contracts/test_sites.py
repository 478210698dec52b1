import pytest

from sledger.protocol.units import HOUR
from tests.contracts.helpers import (
    OTHER_SITE,
    SITE,
    ZERO_ADDRESS,
    logged,
    next_block_at,
    pack,
    reverts,
    view_reverts,
)


def test_add_site__new_id__is_listed_and_logged(
    registry, ledger, governance, operator, successor, first_hour
):
    start = first_hour + 5 * HOUR

    receipt = registry.addSite(OTHER_SITE, start, operator, successor, sender=governance)

    assert logged(receipt) == [
        ("SiteAdded", OTHER_SITE, start),
        ("OperatorSet", OTHER_SITE, operator),
        ("KeyNamed", OTHER_SITE, successor),
    ]
    assert tuple(registry.getSite(OTHER_SITE)) == (ZERO_ADDRESS, 0, start, False, operator, 0, 0, successor)
    assert ledger.nextHour(OTHER_SITE) == start


@pytest.mark.parametrize(("now", "start"), [(-1, 0), (0, HOUR), (5 * HOUR + 1, 6 * HOUR)])
def test_add_site__hour_has_begun__starts_with_the_next(
    registry, governance, operator, first_hour, now, start
):
    next_block_at(first_hour + now)

    registry.addSite(OTHER_SITE, first_hour, operator, ZERO_ADDRESS, sender=governance)

    assert registry.getSite(OTHER_SITE).firstHour == first_hour + start


def test_add_site__partial_hour__reverts(registry, governance, operator, first_hour):
    with reverts(registry.NotWholeHour, first_hour + 1):
        registry.addSite(OTHER_SITE, first_hour + 1, operator, ZERO_ADDRESS, sender=governance)


@pytest.mark.parametrize("name", ["", "..", "IAD/4", "IAD\x004"])
def test_add_site__invalid_id__reverts(registry, governance, operator, name):
    with reverts(registry.InvalidId, pack(name)):
        registry.addSite(pack(name), 0, operator, ZERO_ADDRESS, sender=governance)


def test_add_site__taken_id__reverts(registry, governance, operator):
    with reverts(registry.IdTaken, SITE):
        registry.addSite(SITE, 0, operator, ZERO_ADDRESS, sender=governance)


def test_add_site__no_operator__reverts(registry, governance, successor):
    with reverts(registry.ZeroAddress):
        registry.addSite(OTHER_SITE, 0, ZERO_ADDRESS, successor, sender=governance)


def test_add_site__operator_as_its_key__reverts(registry, governance, stranger):
    with reverts(registry.RoleConflict, stranger):
        registry.addSite(OTHER_SITE, 0, stranger, stranger, sender=governance)


def test_add_site__key_of_another_site__reverts(registry, governance, operator, custodian):
    with reverts(registry.KeyAlreadyUsed, custodian):
        registry.addSite(OTHER_SITE, 0, operator, custodian, sender=governance)


def test_set_operator__new_address__takes_the_role(registry, governance, operator, stranger):
    receipt = registry.setOperator(SITE, stranger, sender=governance)

    assert logged(receipt) == [("OperatorSet", SITE, stranger)]
    with reverts(registry.NotOperator, SITE, operator):
        registry.suspendKey(SITE, sender=operator)
    registry.suspendKey(SITE, sender=stranger)
    assert registry.getSite(SITE).suspended


def test_set_operator__custodian_key_even_revoked__reverts(registry, governance, custodian):
    registry.revokeKey(custodian, 0, sender=governance)

    with reverts(registry.RoleConflict, custodian):
        registry.setOperator(SITE, custodian, sender=governance)


def test_set_operator__unknown_site__reverts(registry, governance, operator):
    with reverts(registry.UnknownSite, OTHER_SITE):
        registry.setOperator(OTHER_SITE, operator, sender=governance)


def test_get_site__unknown_site__reverts(registry):
    with view_reverts(registry.UnknownSite):
        registry.getSite(OTHER_SITE)


def test_next_hour__unknown_site__reverts(registry, ledger):
    with view_reverts(registry.UnknownSite):
        ledger.nextHour(OTHER_SITE)
