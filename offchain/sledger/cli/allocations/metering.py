"""From files to closed periods."""

from pathlib import Path
from typing import Any

import click

from sledger.allocations import Allocations, Reading
from sledger.cli.allocations.shared import pairs, warn, with_ledger
from sledger.cli.options import PATH, example, json_option
from sledger.cli.output import print_fields, print_json, print_list, printable


@click.command(epilog=example("sledger allocations configure --timezone Europe/Berlin --db ledger.db"))
@click.option("--timezone", help="Where periods start at midnight. At first UTC.")
@click.option(
    "--period-length",
    "period",
    type=click.Choice(["month", "week", "day"], case_sensitive=False),
    help="At first month.",
)
@json_option
@with_ledger(create=True)
def configure(ledger: Allocations, timezone: str | None, period: str | None, as_json: bool) -> None:
    """Set or show what a period is. It is fixed once one is closed."""
    print_fields(
        dict(zip(("timezone", "period"), ledger.configure(timezone=timezone, period=period), strict=True)),
        as_json,
    )


@click.command(
    "import",
    epilog=example(
        "sledger allocations import events.ndjson pods.json --db ledger.db",
        "sledger allocations import vms.csv --map resource_id=uuid --map memory_gib=ram_mib/1024"
        " --timezone UTC --db ledger.db",
    ),
)
@click.argument("files", type=PATH, nargs=-1, required=True)
@click.option("--timezone", help="The zone of times that have none, like Europe/Berlin or UTC.")
@click.option(
    "--map",
    "mapping",
    multiple=True,
    metavar="OURS=YOURS",
    help="Read a column under your name for it, or by number. Repeatable.",
)
@click.option(
    "--dates",
    type=click.Choice(["dmy", "mdy"], case_sensitive=False),
    help="How to read 03/04/2026, if the file does not show it.",
)
@click.option("--encoding", help="Such as cp1251, if it is not Unicode or Windows-1252.")
@click.option("--tenant", help="The tenant of rows that name none.")
@click.option(
    "--basis",
    type=click.Choice(["reserved", "measured", "reported"], case_sensitive=False),
    help="Of rows that name none.",
)
@click.option("--tenant-label", help="The label that names a pod's tenant, in place of its namespace.")
@click.option(
    "--end-unlisted", metavar="TIME", help="End the running pods that these listings lack, at this time."
)
@json_option
@with_ledger(create=True)
def import_files(
    ledger: Allocations,
    files: tuple[Path, ...],
    mapping: tuple[str, ...],
    end_unlisted: str | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Add events, intervals, quantities, `sacct -P` output or pods to the history, all or nothing."""
    paths = [Path("/dev/stdin") if str(path) == "-" else path for path in files]
    done = ledger.import_files(
        *paths, reading=Reading(columns=pairs("--map", mapping), **reading), end_unlisted=end_unlisted
    )
    if as_json:
        print_json(done._asdict())
        return
    click.echo(f"Read {done.read:,} entries, of which {done.new:,} are new.")
    if done.ignored_columns:
        click.echo(printable(f"Ignored the columns {', '.join(done.ignored_columns[:30])}."))
    for path in done.read_as_windows_1252:
        warn(f"{path} is not Unicode, and was read as Windows-1252. For another code page, give --encoding.")
    if done.waiting:
        warn(f"{done.waiting:,} resources have events and no create. They count once it is imported.")
    if done.unlisted_pods:
        warn(
            f"{done.unlisted_pods:,} pods still count, and are not in this listing. "
            "If they are gone, see --end-unlisted."
        )
    if done.closed_periods:
        warn(
            f"It reaches into {', '.join(done.closed_periods)}, whose rows are frozen. "
            "See `sledger allocations adjust list`."
        )


@click.command(epilog=example("sledger allocations run --db ledger.db"))
@click.option("--until", metavar="TIME", help="By default now. A time with no zone is in the ledger's.")
@click.option("--recompute", metavar="PERIOD", help="Meter this open period anew.")
@json_option
@with_ledger()
def run(ledger: Allocations, until: str | None, recompute: str | None, as_json: bool) -> None:
    """Meter every hour that is due, or that an import has touched. It is safe to repeat or interrupt."""
    done = ledger.run(until, recompute=recompute)
    if as_json:
        print_json(done._asdict())
    else:
        click.echo(f"Metered {done.pieces:,} allocation-hours in {done.hours:,} hours.")


@click.command(epilog=example("sledger allocations periods --db ledger.db"))
@json_option
@with_ledger()
def periods(ledger: Allocations, as_json: bool) -> None:
    """Show each period: unfinished, complete, or closed with its digest."""
    print_list("periods", [each._asdict() for each in ledger.periods()], as_json)


@click.command(epilog=example("sledger allocations close 2026-09 --db ledger.db"))
@click.argument("period")
@json_option
@with_ledger()
def close(ledger: Allocations, period: str, as_json: bool) -> None:
    """Freeze a complete period's rows for good, and record the SHA-256 of its NDJSON export."""
    print_fields(ledger.close_period(period)._asdict(), as_json)


@click.command(epilog=example("sledger allocations verify 2026-09 --db ledger.db"))
@click.argument("period")
@json_option
@with_ledger()
def verify(ledger: Allocations, period: str, as_json: bool) -> int:
    """Check that a closed period's rows still give its digest. Exits with 1 if they do not."""
    valid = ledger.verify(period)
    if as_json:
        print_json({"valid": valid})
    else:
        click.echo("VALID" if valid else "INVALID: the rows have changed since the period was closed.")
    return 0 if valid else 1


COMMANDS = (configure, import_files, run, periods, close, verify)
