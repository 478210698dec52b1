"""Enrolling, mending and moving hardware, so that no serial number is in service twice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sledger.audit.auditor import LOG_CALLS
from sledger.audit.serials import MOVED_FROM, listed_twice, read_all_serials, replacement_note
from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.errors import InputError
from sledger.governance.machines import enrolment_actions, enrolment_call, require_near, retire
from sledger.governance.machines_file import Enrolment
from sledger.governance.owners import Shares, listing_actions
from sledger.governance.sending import Plan
from sledger.protocol.fields import ZERO_HASH, pack_id
from sledger.protocol.invoices import MILLION
from sledger.protocol.listings import STATUSES, Machine
from sledger.protocol.units import HOUR, YEAR_10000, day_of, hour_of

Warn = Callable[[str], None]


def enrol(
    contracts: Contracts, site: str, rows: Sequence[Enrolment], owners: Mapping[str, Shares], warn: Warn
) -> Plan:
    """Owners come first, since those of a machine that has started need 30 days' notice."""
    actions, serials = enrolment_actions(contracts.registry, site, rows), _serials(contracts, warn)
    for row in rows:
        if {*serials.get(row.machine_id, row.serials)} != {*row.serials}:
            raise InputError(
                f"{row.machine_id} has the serial numbers {' '.join(serials[row.machine_id])}. Mend "
                "the file, or log the change with `sledger machine replace-gpu`. Nothing was enrolled."
            )
    listed, next_hour = contracts.registry.machines(site), hour_of(contracts.node.time()) + HOUR
    new = {
        row.machine_id: Machine(
            row.machine_id, site, row.gpus, max(row.first_hour, next_hour), None, "", "", ()
        )
        for row in rows
        if row.machine_id not in listed
    }
    _require_single(contracts, serials | {row.machine_id: row.serials for row in rows}, new)
    return Plan([*listing_actions(contracts, site, owners), *actions], contracts.registry.owner())


def replace_gpu(contracts: Contracts, machine_id: str, old: str, new: str, warn: Warn) -> Plan:
    """The machine keeps its status, since only one in service takes bookings."""
    registry, serials = contracts.registry, _serials(contracts, warn)
    machine, own = registry.machine(machine_id), serials.get(machine_id, [old])
    if old not in own or new in own:
        raise InputError(f"{machine_id} has {' '.join(own)}. --old must be one of those, and --new another.")
    _require_single(contracts, serials | {machine_id: [new]}, {machine_id: machine})

    def log(status: str, note: str) -> Action:
        call = registry.functions.logStatus(pack_id(machine_id), STATUSES.index(status), ZERO_HASH, note)
        return Action(f"Log {machine_id} as {status}", call)

    actions = [log("module-replaced", replacement_note(old, new))]
    actions += [] if machine.status == "module-replaced" else [log(machine.status, "")]
    return Plan(actions, registry.site(machine.site).operator)


def move(
    contracts: Contracts,
    former_id: str,
    machine_id: str,
    site: str | None,
    meter_key: str | None,
    first_hour: int | None,
    warn: Warn,
) -> Plan:
    """Retires one id and enrols the other. What is done already is left out, so it can be run again."""
    registry, now = contracts.registry, contracts.node.time()
    former, serials = registry.machine(former_id), _serials(contracts, warn)
    site = site or former.site
    registry.site(site)
    if registry.find_machine(machine_id):
        raise InputError(f"The id {machine_id} has been used, and ids are never reused. Choose another.")
    if former_id not in serials:
        raise InputError(
            f"The RPC endpoint did not give the serial numbers of {former_id}. Use one with old logs."
        )
    require_near(registry, first_hour or 0)
    actions = [] if former.last_hour else list(retire(registry, former_id, None).actions)
    first_hour = max(first_hour or 0, (former.last_hour or hour_of(now)) + HOUR)
    moved = replace(former, machine_id=machine_id, site=site, first_hour=first_hour, last_hour=None)
    others = {name: own for name, own in serials.items() if name != former_id}
    _require_single(contracts, others | {machine_id: serials[former_id]}, {machine_id: moved})
    if contracts.has_invoices:
        actions += _carry_owners(contracts, former, moved, now)
    key = meter_key or former.meter_keys[-1].address
    row = Enrolment(
        machine_id, former.gpus, first_hour, key, former.model, (*serials[former_id], MOVED_FROM + former_id)
    )
    # A key of its own is checked as any enrolment's is. The former one stays with the hardware.
    actions += (
        enrolment_actions(registry, site, [row]) if meter_key else [enrolment_call(registry, site, [row])]
    )
    return Plan(actions, registry.owner())


def _carry_owners(contracts: Contracts, former: Machine, moved: Machine, now: int) -> list[Action]:
    invoicing, settlement = contracts.invoicing, contracts.settlement
    before, after = invoicing.standings([former.machine_id, moved.machine_id], YEAR_10000).values()
    actions = []
    if after.former_id != former.machine_id:
        call = invoicing.payouts.move(*map(pack_id, (former.machine_id, moved.site, moved.machine_id)))
        actions.append(
            Action(f"Carry the owners and debts of {former.machine_id} over", call, builds_on_the_last=True)
        )

    def unlisted_owner(site: str) -> str | None:
        first = settlement.first_day(site)
        return settlement.terms(site, max(first, day_of(now))).owner if first else None

    # At another site, a machine with no listed owner would pay that site's.
    owner = unlisted_owner(former.site)
    if owner and not before.owners and owner != unlisted_owner(moved.site):
        actions += listing_actions(contracts, moved.site, {moved.machine_id: {owner: MILLION}})
    return actions


def _serials(contracts: Contracts, warn: Warn) -> dict[str, Sequence[str]]:
    serials, is_whole = read_all_serials(contracts, LOG_CALLS)
    if not is_whole:
        warn("The RPC endpoint did not give all logs, so older serial numbers were not compared.")
    return dict(serials)


def _require_single(
    contracts: Contracts, serials: Mapping[str, Sequence[str]], new: Mapping[str, Machine]
) -> None:
    twice = listed_twice(
        serials, new, lambda name: new.get(name) or contracts.registry.machine(name), contracts.node.time()
    )
    for serial, *pair in twice:
        own, other = sorted(pair, key=lambda each: each.machine_id not in new)
        if own.machine_id in new:
            raise InputError(
                f"The serial number {serial} of {own.machine_id} is also that of {other.machine_id} at "
                f"{other.site}. Check it, or use `sledger machine move`. Nothing was sent."
            )
