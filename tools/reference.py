"""Writes the references of commands and settings from the code. With --check, it fails if they are stale.

A setting's explanation is the comment right above it in the file's template. A setting that no template
explains has a `#:` comment right above its field.
"""

import inspect
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from sledger.allocations.collector import config as collector
from sledger.audit.flags import GpuModels
from sledger.billing.agreements import Agreements
from sledger.cli import SECTIONS, sledger
from sledger.custodian import config as custodian
from sledger.holders.slurm.relay import RelayConfig
from sledger.meter import template as meter
from sledger.meter.config import MeterConfig
from sledger.protocol.fields import Address, Hash, Id
from sledger.provider import config as node
from sledger.qemu.config import QemuConfig
from sledger.system.config import ONE_OR_MORE, Section

ROOT = Path(__file__).parents[1]

_COMMANDS = """\
# Commands

This page lists every `sledger` command with its options. Each command's `--help` prints the same text.
`make docs` writes this page from the code, so do not edit it.

A command exits with 0 on success, with 1 if a check failed, and with 2 if the input was wrong or something
could not be reached. [Input](input.md) says how to write times, amounts and ids.
"""
_SETTINGS = """\
# Settings

This page lists every key of every configuration file, for whoever edits one. `make docs` writes it from the
code, so do not edit it.

The files are TOML, and each begins with `version = 1`. A relative path counts from the folder that holds the
file, and an unknown key is an error. [Input](input.md) says how to write times, amounts and ids, and the
[glossary](../glossary.md) explains the terms. The deployment file is JSON, and has
[its own page](../../deployments/README.md).
"""
# An option that this many commands have is explained once.
_SHARED_BY = 40

# Each file's heading, its introduction, its model, and the text whose comments explain its keys.
_FILES: list[tuple[str, str, type[Section], str]] = [
    (
        "Meter",
        "`sledger meter init` writes this file. See the [meter's guide](../guides/meter.md).",
        MeterConfig,
        meter._METER_TOML + meter.SOURCES_TOML + meter._NEXT_KEY_TOML,
    ),
    (
        "Slurm relay",
        "You write this file for `sledger slurm relay`. See [who holds a GPU](holders.md).",
        RelayConfig,
        "",
    ),
    (
        "Custodian",
        "`sledger custodian init` writes this file. See the [custodian's guide](../guides/custodian.md).",
        custodian.CustodianConfig,
        custodian._TEMPLATE,
    ),
    (
        "Agreements",
        "The `sledger contract` commands write `contracts.toml`. See [invoices](../guides/invoices.md).",
        Agreements,
        "",
    ),
    (
        "Provider's node",
        "`sledger node init` writes this file. See the [provider's guide](../guides/providers.md).",
        node.NodeConfig,
        node._TEMPLATE,
    ),
    (
        "QEMU launcher",
        "Start from a copy of `ops/qemu.toml`. See [launchers](launchers.md).",
        QemuConfig,
        (ROOT / "ops/qemu.toml").read_text(),
    ),
    (
        "Collector",
        "`sledger collector init` writes this file. See the [collector's guide](../guides/collector.md).",
        collector.CollectorConfig,
        collector._TEMPLATE + collector._KUBERNETES + collector._SLURM,
    ),
    (
        "GPU models",
        "`sledger audit --models` takes a changed copy of `offchain/sledger/audit/gpu_models.toml`.",
        GpuModels,
        (ROOT / "offchain/sledger/audit/gpu_models.toml").read_text(),
    ),
]

# What a value is called, by the name of the function that reads it or else of its type.
_KINDS = {
    "parse_url": "URL",
    "parse_node_url": "URL",
    "parse_hour": "hour",
    "parse_time": "time",
    "parse_duration": "duration",
    "parse_rate": "dollars",
    "parse_parts_per_million": "percent",
    "_property_keys": "text",
    "URL": "URL",
    "Path": "path",
    "str": "text",
    "bool": "`true` or `false`",
    "int": "whole number",
    "float": "number",
    "Decimal": "number",
    "IPv4Address": "IPv4 address",
    "IPv4Network": "IPv4 network",
}
_HEADERS: dict[object, str] = {tuple: "[[{}]]", dict: '[{}."NAME"]'}
_BOUNDS = {"ge": "at least", "gt": "over", "le": "at most", "lt": "under"}


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _table(heads: str, rows: list[str]) -> list[str]:
    return ["\n".join([_row(*heads.split()), "|---" * len(heads.split()) + "|", *rows])] if rows else []


def _prose(text: str | None) -> Iterator[str]:
    for paragraph in filter(None, inspect.cleandoc(text or "").split("\n\n")):
        if paragraph.startswith("\b\n"):
            yield f"```text\n{textwrap.dedent(paragraph[2:].removeprefix('Example:' + chr(10)))}\n```"
        else:
            yield textwrap.fill(paragraph, 130, break_long_words=False, break_on_hyphens=False)


def _family(context: click.Context) -> Iterator[click.Context]:
    yield context
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if not group.commands[name].hidden:
                yield from _family(click.Context(group.commands[name], context, name))


def _options(context: click.Context) -> dict[str, str]:
    """Each option's row, and its flag."""
    options = (each for each in context.command.params if isinstance(each, click.Option))
    records = filter(None, (each.get_help_record(context) for each in options))
    return {_row(f"`{flag}`", " ".join(text.split())): flag.split()[0] for flag, text in records}


def _command(context: click.Context, shared: list[str]) -> Iterator[str]:
    command, path, options = context.command, context.command_path, _options(context)
    yield f"{'###' if path.count(' ') == 1 else '####'} {path}"
    yield from _prose(command.help)
    if not isinstance(command, click.Group):
        yield f"Usage: `{' '.join([path, *command.collect_usage_pieces(context)])}`"
    yield from _table("Option Meaning", [row for row in options if row not in shared])
    if flags := [f"`{flag}`" for row, flag in options.items() if row in shared]:
        yield f"[Shared options](#shared-options): {', '.join(flags)}."
    if not isinstance(command, click.Group):
        yield from _prose(command.epilog)


def commands() -> Iterator[str]:
    root = click.Context(sledger, info_name="sledger")
    counts = Counter(row for context in _family(root) for row in _options(context))
    shared = sorted(row for row, times in counts.items() if times >= _SHARED_BY)
    yield _COMMANDS.strip()
    links = {title: ", ".join(f"[{name}](#sledger-{name})" for name in SECTIONS[title]) for title in SECTIONS}
    yield from _table("Task Commands", [_row(*each) for each in links.items()])
    yield from ("## Shared options", *_table("Option Meaning", shared))
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names:
            for context in _family(click.Context(sledger.commands[name], root, name)):
                yield from _command(context, shared)


def _comments(template: str) -> dict[str, str]:
    """By dotted key. In `[holders]`, each `source` line begins the table of that source."""
    found: dict[str, str] = {}
    table, above = "", list[str]()
    for line in template.splitlines():
        bare, key = line.removeprefix("# "), None
        if header := re.fullmatch(r'\[\[?(\w+)(\.".*")?]]?', bare):
            key, table = header[1], f"{header[1]}."
        elif table.startswith("holders.") and (source := re.match(r'source = "(\w+)"', bare)):
            key, table = f"holders.{source[1]}", f"holders.{source[1]}."
        elif setting := re.match(r"(\w+) = ", bare):
            key = table + setting[1]
        if key and above:
            found.setdefault(key, " ".join(above))
        above = [*above, bare] if line.startswith("# ") and not key else []
    return found


def _field_comment(model: type[Section], name: str) -> str:
    owner = next(each for each in model.__mro__ if name in inspect.get_annotations(each))
    found = re.search(rf"((?: +#: .*\n)+) +{name}:", inspect.getsource(owner))
    return " ".join(found[1].replace("#:", "").split()) if found else ""


def _models(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [model for each in get_args(annotation) for model in _models(each)]


def _kind(annotation: Any, marks: list[Any]) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    for known, name in ((Id, "id"), (Address, "address"), (Hash, "hash")):
        if any(mark is get_args(known)[1] for mark in marks):
            return name
    if origin is Annotated:
        more = [
            mark for each in parts[1:] for mark in (each.metadata if isinstance(each, FieldInfo) else [each])
        ]
        return _kind(parts[0], marks + more)
    if origin in (Union, UnionType):
        return _kind(next(each for each in parts if each is not NoneType), marks)
    choices = parts if origin is Literal else ()
    for reader in (mark.func for mark in marks if hasattr(mark, "func")):
        if reader.__name__ in _KINDS:
            return _KINDS[reader.__name__]
        given = inspect.getclosurevars(inspect.unwrap(reader)).nonlocals
        if "default_port" in given:
            return f"host:port (the port is {given['default_port']} if left out)"
        choices = given.get("names", choices)
    if choices:
        return ", ".join(map(_spelled, choices))
    if origin is tuple:
        return f"{'one or a list' if ONE_OR_MORE in marks else 'list'}: {_kind(parts[0], [])}"
    if origin is dict:
        return "table"
    bounds = [
        f"{words} {getattr(mark, key):,}"
        for mark in marks
        for key, words in _BOUNDS.items()
        if hasattr(mark, key)
    ]
    return re.sub(r"at least (\S+), at most", r"\1 to", ", ".join([_KINDS[annotation.__name__], *bounds]))


def _spelled(value: object) -> str:
    if isinstance(value, str) and value:
        return f'`"{value}"`'
    return f"`{value}`".lower() if isinstance(value, int | float | Decimal) else ""


def _settings(model: type[Section], comments: dict[str, str], table: str = "") -> Iterator[str]:
    rows, tables = [], list[str]()
    for name, field in sorted(model.model_fields.items(), key=lambda each: not each[1].is_required()):
        key, inner = field.alias or name, _models(field.annotation)
        if key == "version" or (key == "source" and table.startswith("holders.")):
            continue
        meaning = comments.get(table + key) or _field_comment(model, name)
        # A key above the first `source` line belongs to every source.
        meaning = meaning or (table.startswith("holders.") and comments.get(f"holders.{key}")) or ""
        if not meaning:
            sys.exit(
                f"{inspect.getfile(model)}: nothing explains `{table}{key}`. Put a comment right above it in "
                f"the file's template, or a `#:` comment right above that field of {model.__name__}."
            )
        if not inner:
            default = "required" if field.is_required() else _spelled(field.default)
            rows.append(_row(f"`{key}`", _kind(field.annotation, field.metadata), default, meaning))
            continue
        form = _HEADERS.get(get_origin(field.annotation), "[{}]")
        need = "Required." if field.is_required() else "Optional."
        tables += [f"### `{form.format(table + key)}`", *_prose(f"{need} {meaning}")]
        for each in inner:
            source = each.__name__.removesuffix("Source").lower() if len(inner) > 1 else ""
            if source:
                tables += [f'#### `source = "{source}"`', *_prose(comments[f"{key}.{source}"])]
            tables += _settings(each, comments, f"{table}{key}.{source}".rstrip(".") + ".")
    yield from _table("Key Value Default Meaning", rows) + tables


def settings() -> Iterator[str]:
    yield _SETTINGS.strip()
    yield " · ".join(
        f"[{title}](#{title.lower().replace(' ', '-').replace(chr(39), '')})" for title, *_ in _FILES
    )
    for title, introduction, model, template in _FILES:
        yield from (f"## {title}", introduction, *_settings(model, _comments(template)))


if __name__ == "__main__":
    for write in (commands, settings):
        page, text = ROOT / f"docs/reference/{write.__name__}.md", "\n\n".join(write()) + "\n"
        if "--check" not in sys.argv:
            page.write_text(text, encoding="utf-8")
        elif not page.exists() or page.read_text(encoding="utf-8") != text:
            sys.exit(f"{page.relative_to(ROOT)} is not what the code gives. Run `make docs`, and commit it.")
