"""Enrolling machines, in transactions that fit a block and can be run again after an interruption."""

from collections.abc import Iterator, Mapping, Sequence

from sledger.chain.abi import Action
from sledger.chain.registry import Registry
from sledger.errors import InputError
from sledger.governance.machines_file import Enrolment
from sledger.protocol.fields import pack_id
from sledger.protocol.units import HOUR, count, hour_name

# These keep a transaction under Ethereum's 16.7 million gas, and the 128 KiB that nodes relay.
_MOST_MACHINES = 25
_MOST_SERIALS = 500


def enrolment_actions(registry: Registry, site: str, enrolments: Sequence[Enrolment]) -> list[Action]:
    """Machines that are already enrolled as the file says are left out."""
    require_own_meter_keys(registry, site, {row.machine_id: row.meter_key for row in enrolments})
    require_near(registry, max(row.first_hour for row in enrolments))
    new = list(_not_yet_enrolled(registry, site, enrolments))
    size = min([_MOST_MACHINES, *(_MOST_SERIALS // len(row.serials) for row in new)])
    return [
        Action(
            f"Enrol {count(len(batch), 'machine')} at {site}, "
            f"{batch[0].machine_id} to {batch[-1].machine_id}",
            registry.functions.enrolMachines(pack_id(site), [(pack_id(row[0]), *row[1:]) for row in batch]),
        )
        for batch in (new[start : start + size] for start in range(0, len(new), size))
    ]


def require_own_meter_keys(registry: Registry, site: str, meter_keys: Mapping[str, str]) -> None:
    """Whoever else held a meter's key, the custodian or another machine, could invent its minutes."""
    in_use = meter_keys_in_use(registry, site)
    for machine_id, key in meter_keys.items():
        if in_use.get(key, machine_id) != machine_id:
            raise InputError(f"{key} is a meter key of {in_use[key]}. Make {machine_id} one of its own.")
    custodian_keys = {registry.site(site).next_key, *(key.address for key in registry.keys(site))}
    if shared := next((key for key in meter_keys.values() if key in custodian_keys), None):
        raise InputError(
            f"{shared} is a custodian key of {site}. Make a meter's with `sledger keygen meter`."
        )


def meter_keys_in_use(registry: Registry, site: str) -> dict[str, str]:
    machines = registry.machines(site).values()
    return {key.address: machine.machine_id for machine in machines for key in machine.meter_keys}


def require_near(registry: Registry, first_hour: int) -> None:
    """A mistyped year would use up the id for good."""
    if first_hour > registry.node.time() + 366 * 24 * HOUR:
        raise InputError(f"The first hour {hour_name(first_hour)} is over a year away. Check its year.")


def _not_yet_enrolled(registry: Registry, site: str, enrolments: Sequence[Enrolment]) -> Iterator[Enrolment]:
    for row in enrolments:
        listed = registry.find_machine(row.machine_id)
        if listed is None:
            yield row
            continue
        same_key = any(key.address == row.meter_key for key in listed.meter_keys)
        if (listed.site, listed.gpus, listed.model) != (site, row.gpus, row.model) or not same_key:
            raise InputError(
                f"{row.machine_id} is enrolled at {listed.site} with other details. Ids are never reused: "
                "give the machine a new one, or use `sledger machine set-meter`. Nothing was enrolled."
            )
