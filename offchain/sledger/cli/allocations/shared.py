"""What the ledger's commands share."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import click

from sledger.allocations import Allocations, Query
from sledger.cli.options import from_environment, stack
from sledger.cli.output import printable
from sledger.system.processes import collect_rarely

Command = Callable[..., Any]

period_option = click.option("--period", help="One period, like 2026-09.")
tenant_option = click.option("--tenant", help="Only this tenant, by its id.")


def with_ledger(*, create: bool = False) -> Callable[[Command], Command]:
    """Gives the command the open ledger as its first argument."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def opened(db: str, **options: Any) -> Any:
            collect_rarely()
            with Allocations(db, create=create) as ledger:
                return command(ledger, **options)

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
        click.option("--hour", help="One hour. A time with no zone is in the ledger's."),
        click.option("--from", "since", help="The first hour."),
        click.option("--until", help="The first hour that is left out."),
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
