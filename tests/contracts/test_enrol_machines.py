import pytest

from sledger.protocol.fields import keccak
from sledger.protocol.signing import abi_words
from sledger.protocol.units import HOUR
from tests.contracts.helpers import (
    MACHINE,
    MACHINE_IDS,
    METER_KEY,
    NO_LAST_HOUR,
    OTHER_SITE,
    SITE,
    ZERO_ADDRESS,
    Enrolment,
    logged,
    next_block_at,
    pack,
    post_counts,
    reverts,
    view_reverts,
)

NEW = pack("sled-4")


def test_enrol_machines__new_machine__is_listed_and_logged(registry, governance, first_hour):
    start = first_hour + 2 * HOUR
    enrolment = Enrolment(NEW, 4, start, METER_KEY, "H200", ("chassis-4", "board-4"))

    receipt = registry.enrolMachines(SITE, [enrolment], sender=governance)

    assert logged(receipt) == [
        ("MachineEnrolled", SITE, NEW, 4, start, "H200", ["chassis-4", "board-4"]),
        ("MeterKeySet", SITE, NEW, METER_KEY, start),
    ]
    *machine, meter_keys = registry.getMachine(NEW)
    assert machine == [SITE, 4, start, NO_LAST_HOUR, 0, "H200"]
    assert [tuple(key) for key in meter_keys] == [(METER_KEY, start)]
    assert [registry.gpusInService(SITE, NEW, hour) for hour in (start - HOUR, start)] == [0, 4]


def test_enrol_machines__batch__raises_the_count_from_each_first_hour(
    registry, ledger, governance, custodian, first_hour
):
    starts = {"a": HOUR, "b": 3 * HOUR, "c": HOUR}
    batch = [Enrolment(pack(name), first_hour=first_hour + start) for name, start in starts.items()]

    registry.enrolMachines(SITE, batch, sender=governance)

    post_counts(ledger, custodian, first_hour, [3, 5, 5, 6])
    assert ledger.nextHour(SITE) == first_hour + 4 * HOUR


@pytest.mark.parametrize(("now", "start"), [(-1, 0), (0, HOUR)])
def test_enrol_machines__hour_has_begun__starts_with_the_next(registry, governance, first_hour, now, start):
    next_block_at(first_hour + now)

    registry.enrolMachines(SITE, [Enrolment(NEW, first_hour=first_hour)], sender=governance)

    assert registry.getMachine(NEW).firstHour == first_hour + start


def test_enrol_machines__during_a_backlog__leaves_its_counts(
    registry, ledger, governance, custodian, first_hour
):
    next_block_at(first_hour + 2 * HOUR)

    registry.enrolMachines(SITE, [Enrolment(NEW)], sender=governance)

    post_counts(ledger, custodian, first_hour, [3, 3, 3, 4])
    assert ledger.nextHour(SITE) == first_hour + 4 * HOUR


def test_enrol_machines__before_the_site_opens__starts_with_it(registry, governance, operator, first_hour):
    opening = first_hour + 9 * HOUR
    registry.addSite(OTHER_SITE, opening, operator, ZERO_ADDRESS, sender=governance)

    registry.enrolMachines(OTHER_SITE, [Enrolment(NEW, first_hour=first_hour)], sender=governance)

    assert registry.getMachine(NEW).firstHour == opening
    assert registry.postingTerms(OTHER_SITE, opening).countChange == 1


@pytest.mark.parametrize("gpus", [1, 64])
def test_enrol_machines__gpus_at_a_limit__is_accepted(registry, governance, gpus):
    registry.enrolMachines(SITE, [Enrolment(NEW, gpus)], sender=governance)

    assert registry.getMachine(NEW).gpus == gpus


@pytest.mark.parametrize("gpus", [0, 65])
def test_enrol_machines__gpus_beyond_a_limit__reverts(registry, governance, gpus):
    with reverts(registry.InvalidGpuCount, NEW, gpus):
        registry.enrolMachines(SITE, [Enrolment(NEW, gpus)], sender=governance)


@pytest.mark.parametrize("name", ["", "_hour", "a b"])
def test_enrol_machines__invalid_id__reverts(registry, governance, name):
    with reverts(registry.InvalidId, pack(name)):
        registry.enrolMachines(SITE, [Enrolment(pack(name))], sender=governance)


def test_enrol_machines__id_twice_in_a_batch__enrols_none(registry, governance):
    with reverts(registry.IdTaken, NEW):
        registry.enrolMachines(SITE, [Enrolment(NEW), Enrolment(NEW)], sender=governance)

    with view_reverts(registry.UnknownMachine):
        registry.getMachine(NEW)


def test_enrol_machines__id_retired_at_another_site__reverts(registry, governance, operator, first_hour):
    registry.retireMachine(MACHINE, 0, sender=governance)
    next_block_at(first_hour + HOUR)
    registry.addSite(OTHER_SITE, 0, operator, ZERO_ADDRESS, sender=governance)

    with reverts(registry.IdTaken, MACHINE):
        registry.enrolMachines(OTHER_SITE, [Enrolment(MACHINE)], sender=governance)


def test_enrol_machines__partial_hour__reverts(registry, governance):
    with reverts(registry.NotWholeHour, 1):
        registry.enrolMachines(SITE, [Enrolment(NEW, first_hour=1)], sender=governance)


def test_enrol_machines__no_meter_key__reverts(registry, governance):
    with reverts(registry.ZeroAddress):
        registry.enrolMachines(SITE, [Enrolment(NEW, meter_key=ZERO_ADDRESS)], sender=governance)


def test_enrol_machines__unknown_site__reverts(registry, governance):
    with reverts(registry.UnknownSite, OTHER_SITE):
        registry.enrolMachines(OTHER_SITE, [Enrolment(NEW)], sender=governance)


def test_enrol_machines__past_a_million__reverts(chain, registry, governance, operator):
    # Enrolling them all would take too long, so write the word that holds `operator` and `machineCount`.
    sites_slot = 2
    slot = int.from_bytes(keccak(abi_words(SITE, sites_slot))) + 1
    chain.provider.set_storage(registry.address, slot, abi_words(999_999 << 160 | int(operator.address, 16)))
    assert registry.getSite(SITE).machineCount == 999_999

    registry.enrolMachines(SITE, [Enrolment(NEW)], sender=governance)

    with reverts(registry.SiteFull, SITE):
        registry.enrolMachines(SITE, [Enrolment(pack("sled-5"))], sender=governance)


@pytest.mark.parametrize(
    ("offset", "limit"), [(0, 2), (1, 2**32 - 1), (3, 1), (2**32 - 1, 2**32 - 1), (0, 0)]
)
def test_get_machines__any_page__is_a_slice_in_order_of_enrolment(registry, offset, limit):
    machine_ids, machines = registry.getMachines(SITE, offset, limit)

    assert list(machine_ids) == [pack(name) for name in MACHINE_IDS[offset : offset + limit]]
    assert len(machines) == len(machine_ids)


def test_get_machines__machines_that_differ__shows_each_ones_own(registry, governance):
    registry.enrolMachines(SITE, [Enrolment(NEW, 4, model="H200")], sender=governance)

    _, machines = registry.getMachines(SITE, 2, 2)

    assert [(machine[1], machine[5]) for machine in machines] == [(8, "H100"), (4, "H200")]
