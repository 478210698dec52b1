"""A machine's serial numbers and former id, which only the Registry's events hold."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from eth_utils.abi import event_abi_to_log_topic

from sledger.chain.abi import describe
from sledger.chain.contracts import Contracts
from sledger.chain.logs import newest_logs
from sledger.protocol.fields import to_hex
from sledger.protocol.listings import Machine
from sledger.protocol.units import YEAR_10000, hour_of

SERIAL_EVENTS = ("MachineEnrolled", "StatusLogged")
# An enrolment's entry that starts so is no serial number. The rest of it is the machine's former id.
MOVED_FROM = "moved-from:"

_REPLACEMENT = re.compile(r"Serial (\S+) replaced by (\S+)")


def replacement_note(old: str, new: str) -> str:
    return f"Serial {old} replaced by {new}"


def serials_of(events: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Each machine's present ones. The events come oldest first."""
    serials: dict[str, list[str]] = {}
    for event in events:
        name = event.get("machineId", "")
        if "serials" in event:
            serials[name] = [each for each in event["serials"] if not each.startswith(MOVED_FROM)]
        elif (
            event.get("status") == "module-replaced"
            and name in serials
            and (replaced := _REPLACEMENT.match(event["note"]))
        ):
            serials[name] = [*(each for each in serials[name] if each != replaced[1]), replaced[2]]
    return serials


def former_id(events: Iterable[Mapping[str, Any]]) -> str | None:
    entries = (each for event in events for each in event.get("serials", ()))
    return next((each.removeprefix(MOVED_FROM) for each in entries if each.startswith(MOVED_FROM)), None)


def read_all_serials(contracts: Contracts, calls: int) -> tuple[dict[str, list[str]], bool]:
    """Those of every site, and whether the logs reached back to the Registry's creation."""
    registry = contracts.registry.contract
    wanted: list[Any] = [
        each for each in registry.abi if each.get("name") in (*SERIAL_EVENTS, "OwnershipTransferred")
    ]
    query = {
        "address": [registry.address],
        "topics": [[to_hex(event_abi_to_log_topic(each)) for each in wanted]],
    }
    with contracts.node.talking():
        logs = newest_logs(contracts.node, query, contracts.deployment.block, calls)
        events = list(filter(None, map(describe, logs)))[::-1]
    return serials_of(events), bool(events) and not int(events[0].get("previousOwner", "0x1"), 16)


def listed_twice(
    serials: Mapping[str, Sequence[str]], of: Iterable[str], listing: Callable[[str], Machine], now: int
) -> Iterator[tuple[str, Machine, Machine]]:
    """Each serial number of those machines that two machines have in one hour, from now on."""
    wanted, holders = {serial.upper() for name in of for serial in serials.get(name, ())}, defaultdict(set)
    for name, own in serials.items():
        for serial in wanted.intersection(map(str.upper, own)):
            holders[serial].add(name)
    for serial, names in sorted(holders.items()):
        machines = (
            sorted(map(listing, names), key=lambda each: (each.first_hour, each.machine_id))
            if len(names) > 1
            else []
        )
        longest = None
        for machine in machines:
            if longest and min(_end(longest), _end(machine)) >= max(machine.first_hour, hour_of(now)):
                yield serial, longest, machine
            longest = max(longest or machine, machine, key=_end)


def _end(machine: Machine) -> int:
    return YEAR_10000 if machine.last_hour is None else machine.last_hour
