"""`sledger allocations`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import click

from sledger.allocations import Allocations, Query, Reading
from sledger.allocations.caveats import Caveats
from sledger.allocations.declared import KINDS
from sledger.cli import LazyCommands
from sledger.cli.options import (
    PATH,
    example,
    from_environment,
    group_with_example,
    json_option,
    one_of,
    stack,
)
from sledger.cli.output import print_fields, print_json, print_list, print_table, printable, warn
from sledger.protocol.units import count
from sledger.system.processes import collect_rarely

Command = Callable[..., Any]

period_option = click.option("--period", help="Only this period, like 2026-09.")
resource_option = click.option("--resource", "resource_id", help="Only this resource, by its id.")
tenant_option = click.option("--tenant", help="Only this tenant, by its id.")


# Some of the lazy ones need a web server or the audit, which take longer to load than others take to run.
@group_with_example(
    "sledger allocations import intervals.csv --db allocations.db",
    commands=LazyCommands(
        {
            "serve": "tenants",
            "token": "tenants",
            "reconcile": "reconcile",
            "rates": "chargeback",
            "report": "chargeback",
            "adjust": "adjustments",
        }
    ),
)
def allocations() -> None:
    """Report exactly what each tenant had reserved, and price it.

    It works from your own records of VMs, jobs or pods, and needs no chain and no network.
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
        click.option("--hour", help="Only this hour. A time with no zone is in the database's time zone."),
        click.option("--from", "since", help="The first hour to include."),
        click.option("--until", help="The first hour to leave out."),
        tenant_option,
        resource_option,
        click.option("--meter", help="Only this kind of quantity, such as gpu, vcpu, memory or storage."),
        click.option("--profile", help="Only this kind of GPU, such as whole or 1g.10gb."),
        click.option("--basis", help="Only what was reserved, measured or reported."),
    )(with_query)


def pairs(flag: str, given: Sequence[str]) -> dict[str, str]:
    """Of a repeatable option that is written ONE=OTHER, or several of those with commas between."""
    found: dict[str, str] = {}
    for item in (item for text in given for item in (text.split(",") if text.count("=") > 1 else [text])):
        one, _, other = (part.strip() for part in item.partition("="))
        if not (one and other) or found.setdefault(one, other) != other:
            raise click.BadParameter(
                f"write {item!r} as NAME=VALUE, and give each name once", param_hint=flag
            )
    return found


def _warn_if_frozen(periods: Sequence[str]) -> None:
    if periods:
        warn(
            f"This affects {', '.join(periods)}, whose rows are closed and do not change. "
            "`sledger allocations adjust list` shows the proposed adjustments."
        )


@allocations.command(
    epilog=example("sledger allocations configure --timezone Europe/Berlin --db allocations.db")
)
@click.option("--timezone", help="The time zone in which periods start at midnight. At first it is UTC.")
@click.option(
    "--period-length",
    "period",
    type=one_of("month", "week", "day"),
    help="How long a period is. At first it is a month.",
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
@click.option("--timezone", help="The time zone of times that name none, like Europe/Berlin or UTC.")
@click.option(
    "--map",
    "mapping",
    multiple=True,
    metavar="OURS=YOURS",
    help="Read your column YOURS, given by name or by number, as Sledger's column OURS. Repeatable.",
)
@click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="[NAME=]COLUMN",
    help="Keep a column as a label, to group totals by. Repeatable.",
)
@click.option(
    "--dates",
    type=one_of("dmy", "mdy"),
    help="Whether the day or the month is first in 03/04/2026, if the file does not show it.",
)
@click.option("--encoding", help="The files' encoding, like cp1251, if it is not Unicode or Windows-1252.")
@click.option("--tenant", help="The tenant of rows that name none.")
@click.option(
    "--basis",
    type=one_of("reserved", "measured", "reported"),
    help="How the amounts were obtained, for rows that do not say. By default, reserved.",
)
@click.option("--tenant-label", help="The label that names a pod's tenant, in place of its namespace.")
@click.option(
    "--end-unlisted",
    metavar="TIME",
    help="End, at this time, every running pod that is missing from these listings.",
)
@click.option(
    "--replace", "replacing", is_flag=True, help="Withdraw any earlier entry that these files contradict."
)
@json_option
@with_database(create=True)
def import_files(
    allocations: Allocations,
    files: tuple[Path, ...],
    mapping: tuple[str, ...],
    labels: tuple[str, ...],
    end_unlisted: str | None,
    replacing: bool,
    as_json: bool,
    **reading: Any,
) -> None:
    """Add files to the history. If any line is wrong, nothing is added.

    A file can hold intervals, events, quantities, the output of `sacct -P`, or Kubernetes pods and claims.
    """
    paths = [Path("/dev/stdin") if str(path) == "-" else path for path in files]
    named = pairs("--label", [each if "=" in each else f"{each}={each}" for each in labels])
    how = Reading(columns=pairs("--map", mapping), labels=named, **reading)
    done = allocations.import_files(*paths, reading=how, end_unlisted=end_unlisted, replace=replacing)
    if as_json:
        print_json(done._asdict())
        return
    click.echo(f"Entries read: {done.read:,}. New: {done.new:,}.")
    if done.replaced:
        click.echo(f"Earlier entries replaced: {done.replaced:,}.")
    if done.ignored_columns:
        click.echo(printable(f"Ignored the columns {', '.join(done.ignored_columns[:30])}."))
    for path in done.read_as_windows_1252:
        warn(f"{path} is not Unicode, and was read as Windows-1252. For another code page, give --encoding.")
    if done.unlisted_pods:
        warn(
            f"This listing lacks {count(done.unlisted_pods, 'running pod')}. "
            "They go on counting until you import it again with --end-unlisted TIME."
        )
    for warning in (*done.warnings, *Caveats(not_counted=done.not_counted, waiting=done.waiting).sentences()):
        warn(warning)
    _warn_if_frozen(done.closed_periods)


@allocations.command(epilog=example("sledger allocations withdraw --resource vm-9 --db allocations.db"))
@resource_option
@click.option("--tenant", help="Take back the events of this tenant as a whole, such as an offboard.")
@click.option("--time", help="Only the event at this time, or the interval that starts then.")
@json_option
@with_database()
def withdraw(allocations: Allocations, as_json: bool, **whose: Any) -> None:
    """Take back entries that were imported by mistake. `import --replace` brings them back."""
    withdrawn, closed = allocations.withdraw(**whose)
    if as_json:
        print_json({"withdrawn": withdrawn, "closed_periods": closed})
    else:
        click.echo(f"Entries withdrawn: {withdrawn:,}.")
        _warn_if_frozen(closed)


@allocations.command(
    epilog=example(
        "sledger allocations declare example.com/l40s --as whole --profile L40S --db allocations.db"
    )
)
@click.argument("name", required=False)
@click.option(
    "--as",
    "kind",
    type=one_of(*KINDS),
    help="Count it as whole cards, as slices of a card, as a meter of its own, or not at all.",
)
@click.option("--profile", default="", help="The GPU profile that a resource is counted under.")
@json_option
@with_database(create=True)
def declare(
    allocations: Allocations, name: str | None, kind: str | None, profile: str, as_json: bool
) -> None:
    """Say how to count a scheduler's resource name or a GPU profile.

    The declaration also applies to past hours. With no NAME, the command lists the declarations, and the
    names that are not counted yet.
    """
    if name and kind:
        _warn_if_frozen(allocations.declare(name, kind, profile=profile))
    elif name or kind or profile:
        raise click.UsageError("Give both NAME and --as.")
    found = (each._replace(kind=each.kind or "not counted") for each in allocations.declarations())
    print_list("declarations", [each._asdict() for each in found], as_json)


@allocations.command(epilog=example("sledger allocations run --db allocations.db"))
@click.option(
    "--until",
    metavar="TIME",
    help="Meter up to this time, and not up to now. With no zone, it is in the database's time zone.",
)
@click.option("--recompute", metavar="PERIOD", help="Meter this open period again.")
@json_option
@with_database()
def run(allocations: Allocations, until: str | None, recompute: str | None, as_json: bool) -> None:
    """Turn the history into hourly rows.

    It meters the hours that are new, or that an import has changed. It is safe to repeat or interrupt.
    """
    if warning := allocations.long_run(until):
        warn(warning)
    done = allocations.run(until, recompute=recompute)
    if as_json:
        print_json(done._asdict())
    else:
        click.echo(
            f"Metered {count(done.hours, 'hour')}, with {count(done.pieces, 'allocation-hour')} in all."
        )


@allocations.command(epilog=example("sledger allocations periods --db allocations.db"))
@json_option
@with_database()
def periods(allocations: Allocations, as_json: bool) -> None:
    """List the periods, and say whether each is unfinished, complete or closed."""
    print_list("periods", [each._asdict() for each in allocations.periods()], as_json)


@allocations.command(epilog=example("sledger allocations close 2026-09 --db allocations.db"))
@click.argument("period")
@click.option(
    "--allow-unpriced", is_flag=True, help="Close it even if the rate card leaves something unpriced."
)
@json_option
@with_database()
def close(allocations: Allocations, period: str, allow_unpriced: bool, as_json: bool) -> None:
    """Freeze a period's rows and prices for good.

    All of its hours must be metered. The command records the period's digest, which is the SHA-256 of its
    NDJSON export.
    """
    print_fields(allocations.close_period(period, allow_unpriced=allow_unpriced)._asdict(), as_json)
    warn_of_caveats(allocations, Query(period=period), net=True)


@allocations.command(epilog=example("sledger allocations verify 2026-09 --db allocations.db"))
@click.argument("period")
@json_option
@with_database()
def verify(allocations: Allocations, period: str, as_json: bool) -> int:
    """Check that a closed period's rows still match its digest. Exits with 1 if they do not."""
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
    type=one_of("csv", "json", "ndjson", "focus"),
    default="csv",
    help="The format of the output. focus is FOCUS 1.2, as CSV.",
    show_default=True,
)
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
@click.option(
    "--group-by",
    metavar="COLUMNS",
    help="Give totals by these columns, such as tenant,day,label:project. "
    "Totals never mix meters, profiles, units or bases.",
)
@click.option(
    "--adjustments", is_flag=True, help="Give the adjustments to closed periods instead of the rows."
)
@click.option("--net", is_flag=True, help="Add the adjustments into the totals.")
@click.option("--priced", is_flag=True, help="Add each row's rate and cost.")
@click.option(
    "--provider",
    default="Sledger",
    help="The name of whoever charges, for --format focus.",
    show_default=True,
)
@with_database()
@query_options
def export(
    allocations: Allocations,
    query: Query,
    form: str,
    as_json: bool,
    group_by: str | None,
    adjustments: bool,
    net: bool,
    priced: bool,
    provider: str,
) -> None:
    """Write the hourly rows, or their totals, to standard output."""
    form = "json" if as_json else form
    if adjustments:
        if group_by or net or priced or replace(query, period=None, tenant=None) != Query():
            raise click.UsageError("With --adjustments, give only --period and --tenant.")
        chunks = allocations.export_adjustments(form, query.period, query.tenant)
    elif form == "focus":
        if group_by:
            raise click.UsageError("FOCUS has its own columns, so leave out --group-by.")
        warn_of_caveats(allocations, query, priced=True, net=True)
        chunks = allocations.export_focus(query, provider)
    else:
        warn_of_caveats(allocations, query, priced=priced, net=net)
        columns = None if group_by is None else group_by.split(",")
        chunks = allocations.export(form, query, columns, priced=priced, net=net)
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
    warn_of_caveats(allocations, query)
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


def warn_of_caveats(allocations: Allocations, query: Query, **view: bool) -> None:
    if since := allocations.unfinished_from(query):
        warn(
            f"Hours from {since} are unfinished, so rows may be missing or out of date. "
            "Run `sledger allocations run`."
        )
    for sentence in allocations.caveats(query, **view).sentences():
        warn(sentence)
