"""Printing. Text from files, devices and the chain never reaches a terminal as control codes."""

import json
import sys
from collections.abc import Mapping, Sequence

import click

_MARKS = {
    "passed": ("ok", "green"),
    "warning": ("warning", "yellow"),
    "failed": ("FAILED", "red"),
    "unknown": ("UNKNOWN", "red"),
    "flag": ("flag", "cyan"),
    "skipped": ("skipped", None),
}

EXIT = {"valid": 0, "invalid": 1, "could not check": 2}


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def print_check(name: str, status: str, detail: str) -> None:
    mark, colour = _MARKS[status]
    click.echo(f"  {click.style(f'{mark:<8}', fg=colour)} {name:<10} {printable(detail)}")


def cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return " ".join(map(cell, value))
    return "-" if value is None else printable(str(value))


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    if not rows:
        click.echo("None.")
        return
    lines = [list(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def print_list(name: str, rows: Sequence[Mapping[str, object]], as_json: bool) -> None:
    if as_json:
        print_json({name: rows})
    else:
        print_table(rows)


def print_fields(fields: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        print_json(fields)
        return
    width = max(map(len, fields))
    for name, value in fields.items():
        click.echo(f"{name:<{width}}  {cell(value)}")


def print_error(message: str) -> None:
    for line in message.splitlines():
        click.echo(f"Error: {printable(line)}", err=True)


def confirm(question: str, yes: bool) -> None:
    """Stops the command unless the user agrees, or has given --yes."""
    if not (yes or sys.stdin.isatty()):
        raise click.UsageError(f"{question} There is no terminal to answer on, so give --yes to go on.")
    if not yes:
        click.confirm(question, abort=True, err=True)


def warn(message: str) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)
