"""A machine's watts, from the PDU outlets that feed it."""

import re
from contextlib import suppress
from decimal import Decimal
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from sledger.devices.snmp_agent import Agent
from sledger.devices.vendors import VENDORS, read_outlets, recognise
from sledger.errors import InputError
from sledger.protocol.units import MAX_WATTS
from sledger.system.config import one_of

if TYPE_CHECKING:
    from sledger.devices.snmp import Session

_SYS_OBJECT_ID = "1.3.6.1.2.1.1.2.0"

_Index = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
_PositiveIndex = Annotated[int, Field(strict=True, ge=1, lt=2**31)]


def _distinct(outlets: tuple[int, ...]) -> tuple[int, ...]:
    if not outlets or len(set(outlets)) < len(outlets):
        raise ValueError("list each outlet that feeds the machine once, like [3, 4]")
    return outlets


def _oid_template(text: str) -> str:
    oid = text.strip().removeprefix(".")
    if "{outlet}" not in oid or not re.fullmatch(r"1\.3(\.(0|[1-9][0-9]{0,9}|\{outlet\})){1,126}", oid):
        raise ValueError("write numbers and {outlet} between dots, like 1.3.6.1.4.1.99999.2.{outlet}")
    return oid


class Pdu(Agent):
    """One `[[pdu]]` table: some outlets of one unit and cord."""

    outlets: Annotated[tuple[_PositiveIndex, ...], AfterValidator(_distinct)]
    #: Which unit of a chain of PDUs has the outlets. The default is the first.
    unit: _Index | None = None
    #: Which of the unit's input cords has the outlets. The default is the first.
    cord: _PositiveIndex | None = None
    #: The PDU's make. Without it, the meter recognises the make by itself.
    vendor: Annotated[str, one_of(*VENDORS)] | None = None
    #: For any other make: the OID of an outlet's power, with `{outlet}` in place of its number.
    oid: Annotated[str, AfterValidator(_oid_template)] | None = None
    #: The watts for each count at `oid`, such as 0.1 for tenths of a watt. The default is 1.
    scale: Annotated[Decimal, Field(gt=0, le=MAX_WATTS)] | None = None

    @model_validator(mode="after")
    def _check_outlets(self) -> Self:
        if self.oid and (self.vendor, self.unit, self.cord) != (None, None, None):
            raise ValueError("`oid` replaces `vendor`, `unit` and `cord`; remove those, or `oid`")
        if self.scale and not self.oid:
            raise ValueError("`scale` has no effect without `oid`; add that, or remove it")
        if self.vendor and (problem := _misnumbered(self, self.vendor)):
            raise ValueError(problem)
        return self


def read_pdu(pdu: Pdu, community: str | None = None) -> float | None:
    """The outlets' total watts, or None if the PDU has no reading for one of them."""
    from sledger.devices.snmp import connect

    with connect(pdu, community) as session:
        readings = _custom(session, pdu, pdu.oid) if pdu.oid else _built_in(session, pdu)
    # Most makes write "no reading" as a negative number.
    known = [watts for watts in readings if watts is not None and watts >= 0]
    return float(sum(known)) if len(known) == len(readings) and sum(known) <= MAX_WATTS else None


def outlet_ids(pdu: Pdu) -> list[tuple[object, ...]]:
    """Identities that two tables share if they may name the same outlet.

    With neither `vendor` nor `unit`, only the PDU knows whether that is unit 0 or 1, so both are claimed.
    """
    host, port = pdu.host_port
    with suppress(ValueError):
        host = str(ip_address(host))
    agent = (host.lower().rstrip("."), port, pdu.context or "")
    if pdu.oid:
        return [(*agent, pdu.oid.format(outlet=outlet)) for outlet in pdu.outlets]
    vendors = [VENDORS[pdu.vendor]] if pdu.vendor else VENDORS.values()
    units = sorted({vendor.first_unit if pdu.unit is None else pdu.unit for vendor in vendors})
    return [(*agent, unit, pdu.cord or 1, outlet) for outlet in pdu.outlets for unit in units]


def _custom(session: "Session", pdu: Pdu, template: str) -> list[Decimal | None]:
    oids = [template.format(outlet=outlet) for outlet in pdu.outlets]
    numbers = session.numbers(oids)
    return [numbers[oid] * (pdu.scale or 1) if oid in numbers else None for oid in oids]


def _built_in(session: "Session", pdu: Pdu) -> list[Decimal | None]:
    name = pdu.vendor or _ask_vendor(session, pdu)
    if problem := _misnumbered(pdu, name):
        raise InputError(f"{pdu.address}: {problem}.")
    vendor = VENDORS[name]
    unit = vendor.first_unit if pdu.unit is None else pdu.unit
    return read_outlets(session, vendor, unit, pdu.cord or 1, pdu.outlets)


def _ask_vendor(session: "Session", pdu: Pdu) -> str:
    sys_object_id = session.identifier(_SYS_OBJECT_ID) or "absent"
    if name := recognise(sys_object_id):
        return name
    raise InputError(
        f"{pdu.address}: its make is not recognised (sysObjectID {sys_object_id}). "
        f"Set `vendor` to one of {', '.join(VENDORS)}, or `oid` to where it keeps an outlet's watts."
    )


def _misnumbered(pdu: Pdu, name: str) -> str | None:
    # Ignoring such a key would read another outlet than the one that was meant.
    vendor = VENDORS[name]
    for key, value in (("unit", pdu.unit), ("cord", pdu.cord)):
        if value not in (None, 1) and not vendor.has(key):
            return f"{name} outlets are not numbered by {key}; remove `{key}`"
    if pdu.unit is not None and pdu.unit < vendor.first_unit:
        return f"{name} units count from {vendor.first_unit}; raise `unit`, or remove it"
    return None
