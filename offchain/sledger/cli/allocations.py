"""`sledger allocations`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import click

from sledger.allocations import Allocations, Query, Reading
from sledger.cli import LazyCommands
from sledger.cli.options import (
    PATH,
    F,
    example,
    from_environment,
    group_with_example,
    json_option,
    one_of,
    stack,
)
from sledger.cli.output import print_fields, print_json, print_list, print_table, printable
from sledger.system.processes import collect_rarely

Command = Callable[..., Any]

period_option = click.option("--period", help="One period, like 2026-09.")
tenant_option = click.option("--tenant", help="Only this tenant, by its id.")


# The lazy ones need a web server or the audit, which take longer to load than the others take to run.
@group_with_example(
    "sledger allocations import intervals.csv --db allocations.db",
    commands=LazyCommands({"serve": "tenants", "token": "tenants", "reconcile": "reconcile"}),
)
def allocations() -> None:
    """Report exactly what each tenant had reserved.

    It needs no chain and no network.
    """


def with_database(*, create: bool = False) -> Callable[[Command], Command]:
    """Gives the command the open allocation database as its first argument."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def opened(db: str, **options: Any) -> Any:
            collect_rarely()
            with Allocations(db, create=create) as allocations:
                return command(allocations, **options)

        text = "An SQLite file, or a URL like postgresql://USER@HOST/DATABASE."
        return from_environment("--db", click.STRING, text, required=True)(opened)

    return decorate


def query_options(command: Command) -> Command:
    """Gives the command `query`."""

    @wraps(command)
    def with_query(*arguments: Any, **options: Any) -> Any:
        query = Query(**{name: options.pop(name) for name in Query.__dataclass_fields__})
        return command(*arguments, query=query, **options)

    return stack(
        period_option,
        click.option("--hour", help="One hour. A time with no zone is in the database's."),
        click.option("--from", "since", help="The first hour."),
        click.option("--until", help="The first hour after the range."),
        tenant_option,
        click.option("--resource", "resource_id", help="Only this resource, by its id."),
        click.option("--meter", help="Such as gpu, vcpu, memory, storage or public_ip."),
        click.option("--profile", help="Such as whole or 1g.10gb."),
        click.option("--basis", help="reserved, measured or reported."),
    )(with_query)


def pairs(flag: str, given: Sequence[str]) -> dict[str, str]:
    """Of a repeatable option that is written ONE=OTHER, or several of those with commas between."""
    found: dict[str, str] = {}
    for item in (item for text in given for item in (text.split(",") if text.count("=") > 1 else [text])):
        one, _, other = (part.strip() for part in item.partition("="))
        if not (one and other) or found.setdefault(one, other) != other:
            raise click.BadParameter(f"write {item!r} as ONE=OTHER, and each only once", param_hint=flag)
    return found


def warn(message: str) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)


@allocations.command(
    epilog=example("sledger allocations configure --timezone Europe/Berlin --db allocations.db")
)
@click.option("--timezone", help="The zone in which periods start at midnight. A new database has UTC.")
@click.option(
    "--period-length",
    "period",
    type=one_of("month", "week", "day"),
    help="How long a period is. A new database has month.",
)
@json_option
@with_database(create=True)
def configure(allocations: Allocations, timezone: str | None, period: str | None, as_json: bool) -> None:
    """Set or show the periods' length and time zone.

    They cannot change once a period is closed.
    """
    print_fields(
        dict(
            zip(("timezone", "period"), allocations.configure(timezone=timezone, period=period), strict=True)
        ),
        as_json,
    )


@allocations.command(
    "import",
    epilog=example(
        "sledger allocations import events.ndjson pods.json --db allocations.db",
        "sledger allocations import vms.csv --map resource_id=uuid --map memory_gib=ram_mib/1024"
        " --timezone UTC --db allocations.db",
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
    "--dates", type=one_of("dmy", "mdy"), help="How to read 03/04/2026, if the file does not show it."
)
@click.option("--encoding", help="Such as cp1251, if it is not Unicode or Windows-1252.")
@click.option("--tenant", help="The tenant of rows that name none.")
@click.option(
    "--basis", type=one_of("reserved", "measured", "reported"), help="The basis of rows that name none."
)
@click.option("--tenant-label", help="The label that names a pod's tenant, in place of its namespace.")
@click.option(
    "--end-unlisted", metavar="TIME", help="End the running pods that these listings lack, at this time."
)
@json_option
@with_database(create=True)
def import_files(
    allocations: Allocations,
    files: tuple[Path, ...],
    mapping: tuple[str, ...],
    end_unlisted: str | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Add events, intervals, quantities, `sacct -P` output or pods to the history, all or nothing."""
    paths = [Path("/dev/stdin") if str(path) == "-" else path for path in files]
    done = allocations.import_files(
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


@allocations.command(epilog=example("sledger allocations run --db allocations.db"))
@click.option("--until", metavar="TIME", help="By default now. A time with no zone is in the database's.")
@click.option("--recompute", metavar="PERIOD", help="Meter this open period again.")
@json_option
@with_database()
def run(allocations: Allocations, until: str | None, recompute: str | None, as_json: bool) -> None:
    """Meter every hour that is due, or that an import has touched. It is safe to repeat or interrupt."""
    done = allocations.run(until, recompute=recompute)
    if as_json:
        print_json(done._asdict())
    else:
        click.echo(f"Metered {done.pieces:,} allocation-hours in {done.hours:,} hours.")


@allocations.command(epilog=example("sledger allocations periods --db allocations.db"))
@json_option
@with_database()
def periods(allocations: Allocations, as_json: bool) -> None:
    """Show each period: unfinished, complete, or closed with its digest."""
    print_list("periods", [each._asdict() for each in allocations.periods()], as_json)


@allocations.command(epilog=example("sledger allocations close 2026-09 --db allocations.db"))
@click.argument("period")
@json_option
@with_database()
def close(allocations: Allocations, period: str, as_json: bool) -> None:
    """Freeze a complete period's rows for good, and record the SHA-256 of its NDJSON export."""
    print_fields(allocations.close_period(period)._asdict(), as_json)


@allocations.command(epilog=example("sledger allocations verify 2026-09 --db allocations.db"))
@click.argument("period")
@json_option
@with_database()
def verify(allocations: Allocations, period: str, as_json: bool) -> int:
    """Check that a closed period's rows still give its digest. Exits with 1 if they do not."""
    valid = allocations.verify(period)
    if as_json:
        print_json({"valid": valid})
    else:
        click.echo("VALID" if valid else "INVALID: the rows have changed since the period was closed.")
    return 0 if valid else 1


@allocations.command(
    epilog=example(
        "sledger allocations export --period 2026-09 --tenant research --db allocations.db",
        "sledger allocations export --format json --group-by tenant,meter,profile --db allocations.db",
    )
)
@click.option(
    "--format",
    "form",
    type=one_of("csv", "json", "ndjson"),
    default="csv",
    help="The format of the output.",
    show_default=True,
)
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
@click.option(
    "--group-by",
    metavar="COLUMNS",
    help="Give totals by these columns. Totals never mix meters, profiles, units or bases.",
)
@click.option(
    "--adjustments", is_flag=True, help="Give the adjustments to closed periods instead of the rows."
)
@with_database()
@query_options
def export(
    allocations: Allocations, query: Query, form: str, as_json: bool, group_by: str | None, adjustments: bool
) -> None:
    """Write the hourly rows, or their totals, to standard output."""
    form = "json" if as_json else form
    if not adjustments:
        _warn_if_unfinished(allocations, query)
        chunks = allocations.export(form, query, None if group_by is None else group_by.split(","))
    elif group_by is None and replace(query, period=None, tenant=None) == type(query)():
        chunks = allocations.export_adjustments(form, query.period, query.tenant)
    else:
        raise click.UsageError("With --adjustments, give only --period and --tenant.")
    sys.stdout.buffer.writelines(chunks)
    sys.stdout.buffer.flush()


@allocations.command(
    epilog=example(
        "sledger allocations explain --resource vm-7 --hour 2026-09-27T14:00Z --meter gpu --db allocations.db"
    )
)
@json_option
@with_database()
@query_options
def explain(allocations: Allocations, query: Query, as_json: bool) -> None:
    """Show the sums and the events behind an export's rows."""
    _warn_if_unfinished(allocations, query)
    found = allocations.explain(query)
    if as_json:
        print_json(found._asdict())
        return
    for event in found.events:
        event["says"] = " ".join(f"{key}={_spelled(value)}" for key, value in event["says"].items())
    for title, rows in found._asdict().items():
        click.secho(title.capitalize(), bold=True)
        print_table(rows)
        click.echo()


def _spelled(value: object) -> str:
    if isinstance(value, dict):
        return (
            "+".join(f"{amount}({profile})" if profile else amount for profile, amount in value.items())
            or "0"
        )
    return str(value)


def _warn_if_unfinished(allocations: Allocations, query: Query) -> None:
    if since := allocations.unfinished_from(query):
        warn(f"Hours from {since} are unfinished, so rows may be missing or old. See `allocations run`.")


def _signed(command: F) -> F:
    return stack(
        click.argument("period"),
        click.option("--author", required=True, help="Who makes this decision."),
        click.option("--reason", required=True, help="Why it is made. The tenant can read this."),
        json_option,
    )(command)


_resource = click.option("--resource", "resource_id", help="Only this resource, by its id.")


@allocations.group(epilog=example("sledger allocations adjust list --db allocations.db"))
def adjust() -> None:
    """Correct a closed period without changing its rows."""


@adjust.command(
    "list", epilog=example("sledger allocations adjust list --period 2026-09 --db allocations.db")
)
@period_option
@tenant_option
@json_option
@with_database()
def list_adjustments(allocations: Allocations, period: str | None, tenant: str | None, as_json: bool) -> None:
    """Show the adjustments, and those that late events propose."""
    found = [*allocations.adjustments(period, tenant), *allocations.proposals(period, tenant)]
    print_list("adjustments", [each._asdict() for each in found], as_json)


@adjust.command(
    epilog=example(
        "sledger allocations adjust accept 2026-09 --author finance --reason Overrun --db allocations.db"
    )
)
@_signed
@tenant_option
@_resource
@with_database()
def accept(allocations: Allocations, as_json: bool, **options: Any) -> None:
    """Turn a period's proposals into adjustments."""
    print_list(
        "adjustments", [each._asdict() for each in allocations.decide(accept=True, **options)], as_json
    )


@adjust.command(
    epilog=example(
        "sledger allocations adjust decline 2026-09 --author finance --reason Waived --db allocations.db"
    )
)
@_signed
@tenant_option
@_resource
@with_database()
def decline(allocations: Allocations, as_json: bool, **options: Any) -> None:
    """Decline a period's proposals, and record that."""
    print_list(
        "adjustments", [each._asdict() for each in allocations.decide(accept=False, **options)], as_json
    )


@adjust.command(
    epilog=example(
        "sledger allocations adjust add 2026-09 --tenant research --meter gpu --quantity -2.5"
        " --author finance --reason Outage --db allocations.db"
    )
)
@_signed
@click.option("--tenant", required=True, help="The tenant's id.")
@click.option("--resource", "resource_id", default="", help="The resource that it concerns, if one does.")
@click.option(
    "--meter",
    type=one_of("gpu", "vcpu", "memory", "storage", "public_ip"),
    required=True,
    help="What is adjusted.",
)
@click.option("--profile", default="", help="The GPU profile, like 1g.10gb. By default, whole.")
@click.option("--quantity", required=True, help="In the meter's unit, and below zero for a credit.")
@with_database()
def add(allocations: Allocations, as_json: bool, **options: Any) -> None:
    """Make an adjustment that no event proposes."""
    print_list("adjustments", [allocations.adjust(**options)._asdict()], as_json)
