import pytest

from sledger.protocol.units import HOUR
from sledger.protocol.verdicts import Verdict
from tests.contracts.helpers import (
    OTHER_SITE,
    SITE,
    ZERO_ADDRESS,
    logged,
    make_records,
    post,
    reverts,
    rotate,
    seal,
    verdict,
)


def test_name_key__not_yet_accepted__leaves_the_old_key_posting(
    registry, ledger, governance, custodian, successor, first_hour
):
    receipt = registry.nameKey(SITE, successor, sender=governance)

    assert logged(receipt) == [("KeyNamed", SITE, successor)]
    assert verdict(ledger, post(ledger, custodian, first_hour)[0]) == Verdict.Valid
    with reverts(ledger.NotPostingKey, SITE, successor):
        post(ledger, successor, first_hour + HOUR)


def test_name_key__again__withdraws_the_earlier_naming(registry, governance, successor, stranger):
    for replacement in stranger, ZERO_ADDRESS:
        registry.nameKey(SITE, successor, sender=governance)
        registry.nameKey(SITE, replacement, sender=governance)

        with reverts(registry.NotNamedKey, SITE, successor):
            registry.acceptKey(SITE, sender=successor)


@pytest.mark.parametrize("role", ["governance", "operator"])
def test_name_key__holder_of_another_role__reverts(request, registry, governance, role):
    account = request.getfixturevalue(role)

    with reverts(registry.RoleConflict, account):
        registry.nameKey(SITE, account, sender=governance)


def test_name_key__former_operator__reverts(registry, governance, operator, stranger):
    registry.setOperator(SITE, stranger, sender=governance)

    with reverts(registry.RoleConflict, operator):
        registry.nameKey(SITE, operator, sender=governance)


def test_name_key__current_or_former_key__reverts(registry, governance, custodian, successor):
    rotate(registry, governance, successor)

    for key in custodian, successor:
        with reverts(registry.KeyAlreadyUsed, key):
            registry.nameKey(SITE, key, sender=governance)


def test_name_key__unknown_site__reverts(registry, governance, successor):
    with reverts(registry.UnknownSite, OTHER_SITE):
        registry.nameKey(OTHER_SITE, successor, sender=governance)


def test_accept_key__named_key__joins_the_history(registry, governance, custodian, successor):
    receipt = rotate(registry, governance, successor)

    assert logged(receipt) == [("KeyAccepted", SITE, successor, 1)]
    site = registry.getSite(SITE)
    assert (site.key, site.keyCount, site.nextKey) == (successor, 2, ZERO_ADDRESS)
    assert registry.getKey(SITE, 0).key == custodian
    assert tuple(registry.getKey(SITE, 1)) == (successor, receipt.timestamp, 0)
    assert tuple(registry.getKey(SITE, 2)) == (ZERO_ADDRESS, 0, 0)


def test_accept_key__not_the_named_key__reverts(registry, governance, successor, stranger):
    registry.nameKey(SITE, successor, sender=governance)

    with reverts(registry.NotNamedKey, SITE, stranger):
        registry.acceptKey(SITE, sender=stranger)


def test_accept_key__twice__reverts(registry, custodian):
    with reverts(registry.NotNamedKey, SITE, custodian):
        registry.acceptKey(SITE, sender=custodian)


def test_accept_key__named_for_two_sites__serves_only_the_first(registry, governance, operator, successor):
    registry.addSite(OTHER_SITE, 0, operator, successor, sender=governance)
    rotate(registry, governance, successor)

    with reverts(registry.KeyAlreadyUsed, successor):
        registry.acceptKey(OTHER_SITE, sender=successor)


def test_accept_key__made_operator_since_it_was_named__reverts(registry, governance, successor):
    registry.nameKey(SITE, successor, sender=governance)
    registry.setOperator(SITE, successor, sender=governance)

    with reverts(registry.RoleConflict, successor):
        registry.acceptKey(SITE, sender=successor)


def test_rotation__hours_of_both_keys__verify(registry, ledger, governance, custodian, successor, first_hour):
    before = post(ledger, custodian, first_hour)
    rotate(registry, governance, successor)
    after = post(ledger, successor, first_hour + HOUR)

    assert [verdict(ledger, hour[0]) for hour in (before, after)] == [Verdict.Valid, Verdict.Valid]
    assert [ledger.getHour(SITE, first_hour + offset).key for offset in (0, HOUR)] == [custodian, successor]


def test_rotation__new_key_signing_an_old_post__has_the_wrong_signer(
    registry, ledger, governance, custodian, successor, first_hour
):
    post(ledger, custodian, first_hour)
    rotate(registry, governance, successor)

    _, signed_again = seal(ledger, successor, make_records(first_hour))

    assert verdict(ledger, signed_again[0]) == Verdict.WrongSigner


def test_rotation__retired_key__cannot_backdate(
    registry, ledger, governance, custodian, successor, first_hour
):
    # The old key was current for the whole of the second hour, which is still unposted when it retires.
    hour = first_hour + HOUR
    post(ledger, custodian, first_hour, at=hour + HOUR)
    rotate(registry, governance, successor)

    with reverts(ledger.NotPostingKey, SITE, custodian):
        post(ledger, custodian, hour, at=hour + 2 * HOUR)
    signed_by_new = post(ledger, successor, hour, at=hour + 3 * HOUR)
    _, signed_by_old = seal(ledger, custodian, make_records(hour))

    assert verdict(ledger, signed_by_new[0]) == Verdict.Valid
    assert verdict(ledger, signed_by_old[0]) == Verdict.WrongSigner
