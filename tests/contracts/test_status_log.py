import pytest

from sledger.protocol.fields import ZERO_HASH, keccak
from sledger.protocol.verdicts import Verdict
from tests.contracts.helpers import MACHINE, SITE, logged, pack, post, reverts, verdict

IN_SERVICE, MAINTENANCE, GPU_FAULT, SEAL_BROKEN, MODULE_REPLACED, RETIRED = range(6)
PHOTOS = keccak(b"photos")


def test_log_status__each_status__is_kept_and_logged(registry, operator):
    for status in MAINTENANCE, GPU_FAULT, SEAL_BROKEN, MODULE_REPLACED, RETIRED, IN_SERVICE:
        receipt = registry.logStatus(MACHINE, status, PHOTOS, "rack 7", sender=operator)

        assert logged(receipt) == [("StatusLogged", SITE, MACHINE, status, PHOTOS, "rack 7")]
        assert registry.getMachine(MACHINE).status == status


def test_log_status__retired__does_not_end_the_records(registry, ledger, operator, custodian, first_hour):
    registry.logStatus(MACHINE, RETIRED, ZERO_HASH, "", sender=operator)

    assert verdict(ledger, post(ledger, custodian, first_hour)[0]) == Verdict.Valid


def test_log_inspection__broken_seal__also_sets_the_status(registry, operator):
    receipt = registry.logInspection(MACHINE, False, PHOTOS, "torn", sender=operator)

    assert logged(receipt) == [
        ("SealInspected", SITE, MACHINE, False, PHOTOS, "torn"),
        ("StatusLogged", SITE, MACHINE, SEAL_BROKEN, PHOTOS, "torn"),
    ]
    assert registry.getMachine(MACHINE).status == SEAL_BROKEN


def test_log_inspection__intact_seal__leaves_the_status(registry, operator):
    registry.logStatus(MACHINE, GPU_FAULT, ZERO_HASH, "", sender=operator)

    receipt = registry.logInspection(MACHINE, True, PHOTOS, "monthly", sender=operator)

    assert logged(receipt) == [("SealInspected", SITE, MACHINE, True, PHOTOS, "monthly")]
    assert registry.getMachine(MACHINE).status == GPU_FAULT


@pytest.mark.parametrize("role", ["governance", "custodian", "stranger"])
def test_log__not_the_operator__reverts(request, registry, role):
    caller = request.getfixturevalue(role)

    with reverts(registry.NotOperator, SITE, caller):
        registry.logStatus(MACHINE, MAINTENANCE, PHOTOS, "", sender=caller)
    with reverts(registry.NotOperator, SITE, caller):
        registry.logInspection(MACHINE, True, PHOTOS, "", sender=caller)


def test_log__unknown_machine__reverts(registry, operator):
    unknown = pack("sled-9")

    with reverts(registry.UnknownMachine, unknown):
        registry.logStatus(unknown, MAINTENANCE, PHOTOS, "", sender=operator)
    with reverts(registry.UnknownMachine, unknown):
        registry.logInspection(unknown, True, PHOTOS, "", sender=operator)
