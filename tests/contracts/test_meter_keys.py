import pytest

from sledger.protocol.units import HOUR
from tests.contracts.helpers import (
    MACHINE,
    METER_KEY,
    SITE,
    ZERO_ADDRESS,
    Enrolment,
    address_for,
    logged,
    next_block_at,
    pack,
    reverts,
)

SECOND_KEY = address_for("second meter")
THIRD_KEY = address_for("third meter")


def meter_keys(registry, machine=MACHINE):
    return [tuple(key) for key in registry.getMachine(machine).meterKeys]


def test_set_meter_key__future_hour__is_appended_and_logged(registry, governance, first_hour):
    revision = registry.getSite(SITE).revision

    receipt = registry.setMeterKey(MACHINE, SECOND_KEY, first_hour + HOUR, sender=governance)

    assert logged(receipt) == [("MeterKeySet", SITE, MACHINE, SECOND_KEY, first_hour + HOUR)]
    assert meter_keys(registry) == [(METER_KEY, first_hour), (SECOND_KEY, first_hour + HOUR)]
    assert registry.getSite(SITE).revision == revision + 1


def test_set_meter_key__hour_has_begun__keeps_its_key(registry, governance, first_hour):
    next_block_at(first_hour)

    registry.setMeterKey(MACHINE, SECOND_KEY, first_hour, sender=governance)

    assert meter_keys(registry) == [(METER_KEY, first_hour), (SECOND_KEY, first_hour + HOUR)]


def test_set_meter_key__last_second_before_the_hour__replaces_its_key(registry, governance, first_hour):
    next_block_at(first_hour - 1)

    registry.setMeterKey(MACHINE, SECOND_KEY, 0, sender=governance)

    assert meter_keys(registry) == [(SECOND_KEY, first_hour)]


@pytest.mark.parametrize("start", [HOUR, 2 * HOUR])
def test_set_meter_key__keys_set_for_then_or_later__are_dropped(registry, governance, first_hour, start):
    for later in 2 * HOUR, 3 * HOUR:
        registry.setMeterKey(MACHINE, SECOND_KEY, first_hour + later, sender=governance)

    registry.setMeterKey(MACHINE, THIRD_KEY, first_hour + start, sender=governance)

    assert meter_keys(registry) == [(METER_KEY, first_hour), (THIRD_KEY, first_hour + start)]


def test_set_meter_key__before_the_machine_starts__starts_with_it(registry, governance, first_hour):
    machine, start = pack("sled-4"), first_hour + 5 * HOUR
    registry.enrolMachines(SITE, [Enrolment(machine, first_hour=start)], sender=governance)

    registry.setMeterKey(machine, SECOND_KEY, first_hour, sender=governance)

    assert meter_keys(registry, machine) == [(SECOND_KEY, start)]


def test_set_meter_key__zero_address__reverts(registry, governance):
    with reverts(registry.ZeroAddress):
        registry.setMeterKey(MACHINE, ZERO_ADDRESS, 0, sender=governance)


def test_set_meter_key__partial_hour__reverts(registry, governance, first_hour):
    with reverts(registry.NotWholeHour, first_hour + 60):
        registry.setMeterKey(MACHINE, SECOND_KEY, first_hour + 60, sender=governance)


def test_set_meter_key__unknown_machine__reverts(registry, governance):
    with reverts(registry.UnknownMachine, pack("sled-9")):
        registry.setMeterKey(pack("sled-9"), SECOND_KEY, 0, sender=governance)
