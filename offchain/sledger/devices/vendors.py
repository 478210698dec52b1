"""Where each make of PDU keeps an outlet's watts, and how it says that it has none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sledger.devices.snmp import Session

_ENTERPRISES = "1.3.6.1.4.1"
_APC_OUTLETS = f"{_ENTERPRISES}.318.1.1.26.9.4.3.1"
_RARITAN_SENSORS = f"{_ENTERPRISES}.13742.6.5.4.3.1"
_SENTRY4_OUTLETS = f"{_ENTERPRISES}.1718.4.1.8.3.1"
# Normal, and the four threshold alarms, during which the outlet is still measured.
_SENTRY4_MEASURING = (0, 14, 15, 16, 17)


@dataclass(frozen=True)
class Vendor:
    """`watts`, `digits` and the keys of `checks` are columns, which an outlet's row completes."""

    sys_object_id: str
    watts: str
    # The row, as a template, or else the columns in which to look up its unit and its outlet.
    row: str | tuple[str, str]
    first_unit: int = 1
    digits: str | None = None
    # Not every model has these columns. Where one is present, it must pass.
    checks: Mapping[str, Callable[[Decimal], bool]] = field(default_factory=dict)

    def has(self, key: str) -> bool:
        """Whether its outlets are also numbered by "unit", or by "cord"."""
        return f"{{{key}}}" in self.row if isinstance(self.row, str) else key == "unit"


VENDORS = {
    "apc": Vendor(
        f"{_ENTERPRISES}.318", watts=f"{_APC_OUTLETS}.7", row=(f"{_APC_OUTLETS}.2", f"{_APC_OUTLETS}.4")
    ),
    "raritan": Vendor(
        f"{_ENTERPRISES}.13742.6",
        watts=f"{_RARITAN_SENSORS}.4",
        row="{unit}.{outlet}.5",  # Sensor 5 is active power; 6 is volt-amperes.
        digits=f"{_ENTERPRISES}.13742.6.3.5.4.1.7",
        checks={
            f"{_RARITAN_SENSORS}.2": lambda available: available == 1,
            f"{_RARITAN_SENSORS}.3": lambda state: state != -1,
        },
    ),
    "raritan-px1": Vendor(
        f"{_ENTERPRISES}.13742.4", watts=f"{_ENTERPRISES}.13742.4.1.2.2.1.7", row="{outlet}"
    ),
    "eaton": Vendor(
        f"{_ENTERPRISES}.534.6.6.7",
        watts=f"{_ENTERPRISES}.534.6.6.7.6.5.1.3",
        row="{unit}.{outlet}",
        first_unit=0,
    ),
    "sentry3": Vendor(
        f"{_ENTERPRISES}.1718.3", watts=f"{_ENTERPRISES}.1718.3.2.3.1.14", row="{unit}.{cord}.{outlet}"
    ),
    "sentry4": Vendor(
        f"{_ENTERPRISES}.1718.4",
        watts=f"{_SENTRY4_OUTLETS}.7",
        row="{unit}.{cord}.{outlet}",
        checks={f"{_SENTRY4_OUTLETS}.8": lambda status: status in _SENTRY4_MEASURING},
    ),
    "vertiv": Vendor(f"{_ENTERPRISES}.21239", watts=f"{_ENTERPRISES}.21239.5.2.3.6.1.12", row="{outlet}"),
}


def recognise(sys_object_id: str) -> str | None:
    names = (
        name for name, vendor in VENDORS.items() if f"{sys_object_id}.".startswith(f"{vendor.sys_object_id}.")
    )
    return next(names, None)


def read_outlets(
    session: "Session", vendor: Vendor, unit: int, cord: int, outlets: tuple[int, ...]
) -> list[Decimal | None]:
    """Each outlet's watts, or None where the PDU has no row for it or marks it as not measured."""
    rows = _rows(session, vendor, unit, cord, outlets)
    columns = [column for column in (vendor.watts, vendor.digits, *vendor.checks) if column]
    numbers = session.numbers([f"{column}.{row}" for row in rows if row for column in columns])
    return [_watts(vendor, numbers, row) if row else None for row in rows]


def _rows(
    session: "Session", vendor: Vendor, unit: int, cord: int, outlets: tuple[int, ...]
) -> list[str | None]:
    if isinstance(vendor.row, str):
        return [vendor.row.format(unit=unit, cord=cord, outlet=outlet) for outlet in outlets]
    # Chained units share one table, and may differ in size.
    units, numbers = map(session.column, vendor.row)
    if not numbers and unit == vendor.first_unit:
        return [str(outlet) for outlet in outlets]
    rows = {number: row for row, number in numbers.items() if units.get(row) == unit}
    return [rows.get(Decimal(outlet)) for outlet in outlets]


def _watts(vendor: Vendor, numbers: Mapping[str, Decimal], row: str) -> Decimal | None:
    for column, passes in vendor.checks.items():
        if (status := numbers.get(f"{column}.{row}")) is not None and not passes(status):
            return None
    value = numbers.get(f"{vendor.watts}.{row}")
    digits = numbers.get(f"{vendor.digits}.{row}") if vendor.digits else Decimal(0)
    if value is None or digits is None or digits not in range(10):
        return None
    return value.scaleb(-int(digits))
