import pytest

from tests.contracts.helpers import (
    MACHINE,
    METER_KEY,
    OTHER_SITE,
    SITE,
    Enrolment,
    address_for,
    logged,
    pack,
    reverts,
    view_reverts,
)

SOMEONE = address_for("someone")
GOVERNED = {
    "addSite": (OTHER_SITE, 0, SOMEONE, address_for("key")),
    "setOperator": (SITE, SOMEONE),
    "nameKey": (SITE, SOMEONE),
    "resumeKey": (SITE, SOMEONE),
    "revokeKey": (SOMEONE, 0),
    "enrolMachines": (SITE, [Enrolment(pack("sled-4"))]),
    "retireMachine": (MACHINE, 0),
    "setMeterKey": (MACHINE, METER_KEY, 0),
    "transferOwnership": (SOMEONE,),
}


@pytest.mark.parametrize("function", GOVERNED)
def test_governed_call__operator_or_custodian__reverts(registry, operator, custodian, function):
    for caller in operator, custodian:
        with reverts(registry.OwnableUnauthorizedAccount, caller):
            getattr(registry, function)(*GOVERNED[function], sender=caller)


def test_transfer_ownership__two_steps__hands_over_on_the_second(registry, governance, stranger):
    offered = registry.transferOwnership(stranger, sender=governance)
    assert (registry.owner(), registry.pendingOwner()) == (governance, stranger)

    accepted = registry.acceptOwnership(sender=stranger)

    assert logged(offered) == [("OwnershipTransferStarted", governance, stranger)]
    assert logged(accepted) == [("OwnershipTransferred", governance, stranger)]
    assert registry.owner() == stranger
    with reverts(registry.OwnableUnauthorizedAccount, governance):
        registry.nameKey(SITE, SOMEONE, sender=governance)


def test_accept_ownership__not_offered__reverts(registry, stranger):
    with reverts(registry.OwnableUnauthorizedAccount, stranger):
        registry.acceptOwnership(sender=stranger)


def test_accept_ownership__custodian_key__reverts(registry, governance, custodian):
    registry.transferOwnership(custodian, sender=governance)

    with reverts(registry.RoleConflict, custodian):
        registry.acceptOwnership(sender=custodian)


def test_name_key__former_or_new_governance__reverts(registry, governance, stranger):
    registry.transferOwnership(stranger, sender=governance)
    registry.acceptOwnership(sender=stranger)

    for account in governance, stranger:
        with reverts(registry.RoleConflict, account):
            registry.nameKey(SITE, account, sender=stranger)


def test_renounce_ownership__governance__reverts(registry, governance):
    with view_reverts(registry.GovernanceRequired):
        registry.renounceOwnership(sender=governance)
