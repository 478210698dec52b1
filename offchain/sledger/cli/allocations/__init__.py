"""`sledger allocations`."""

from sledger.cli.allocations import adjusting, exporting, metering, reconciling, serving
from sledger.cli.options import group_with_example


@group_with_example("sledger allocations import intervals.csv --db ledger.db")
def allocations() -> None:
    """Report exactly what each tenant had reserved.

    It needs no chain and no network.
    """


for _module in (metering, exporting, adjusting, serving, reconciling):
    for _command in _module.COMMANDS:
        allocations.add_command(_command)
