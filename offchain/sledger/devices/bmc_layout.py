"""Where a BMC keeps its server's chassis and GPUs. Every make has them somewhere else."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sledger.devices.redfish import ROOT, Resource, Session, dig, links
from sledger.errors import UnreachableError

# These are a part of a server, such as its GPU tray, or hold several servers.
_NOT_A_SERVER = ("Card", "Component", "Enclosure", "Module", "Rack", "Zone")


class Layout(NamedTuple):
    """`gpus` gives each GPU resource's UUID, or None where it is not known for certain."""

    chassis: str | None
    gpus: dict[str, str | None]


def discover(session: Session) -> Layout:
    root = session.get(ROOT)
    if not links(root, "Chassis"):
        raise UnreachableError(f"{session.name} has no Redfish chassis. Check that it is a server's BMC.")
    systems = {path: session.get(path) for path in _members(session, root, "Systems")}
    chassis = session.bmc.chassis or _server_chassis(session, root, systems)
    found = dict(_processors(session, systems)) or dict(_pcie_devices(session, chassis))
    named = {path: uuid for uuid, path in session.bmc.gpus.items()}
    uuids = [*found.values(), *named.values()]
    return Layout(
        chassis, {path: uuid if uuids.count(uuid) == 1 else None for path, uuid in found.items()} | named
    )


def last_part(path: str) -> str:
    return path.rpartition("/")[2]


def _members(session: Session, resource: Resource | None, name: str) -> list[str]:
    return [member for collection in links(resource, name) for member in session.members(collection)]


def _server_chassis(
    session: Session, root: Resource | None, systems: dict[str, Resource | None]
) -> str | None:
    # The host is listed before a GPU baseboard that calls itself a system too.
    host = next(iter(systems), "")
    linked = links(systems.get(host), "Links", "Chassis")
    paths = _members(session, root, "Chassis")
    # Likeliest first, since a DGX lists dozens.
    for path in sorted(paths, key=lambda path: (last_part(path) != last_part(host), path not in linked)):
        chassis = session.get(path)
        holds_host = len(paths) == 1 or path in linked or host in links(chassis, "Links", "ComputerSystems")
        if chassis and holds_host and chassis.get("ChassisType") not in _NOT_A_SERVER:
            return path
    return None


def _processors(session: Session, systems: dict[str, Resource | None]) -> Iterator[tuple[str, str | None]]:
    for system in systems.values():
        for path in _members(session, system, "Processors"):
            processor = session.get(path)
            if dig(processor, "ProcessorType") == "GPU":
                yield path, _uuid(processor)


def _pcie_devices(session: Session, chassis: str | None) -> Iterator[tuple[str, str | None]]:
    """Supermicro's GPUs are not processors."""
    for path in _members(session, session.get(chassis) if chassis else None, "PCIeDevices"):
        if re.fullmatch(r"GPU[0-9]+", last_part(path)):
            yield path, _uuid(session.get(path))


def _uuid(resource: Resource | None) -> str | None:
    """As the driver spells it."""
    uuid = dig(resource, "UUID")
    if not isinstance(uuid, str) or not uuid.strip("0-"):
        return None
    return "gpu-" + uuid.lower().removeprefix("gpu-")
