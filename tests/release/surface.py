"""The public names of the Sledger that is installed, and which of a release's are gone without a word.

A surface is {kind: {owner: [name]}}, such as {"commands": {"sledger audit": ["--quick"]}}.
"""

import hashlib
import inspect
import json
import pkgutil
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import get_args

import click
from eth_utils.abi import collapse_if_tuple
from pydantic import BaseModel

import sledger
from sledger.system.config import read_toml

PACKAGE = Path(sledger.__file__).parent
# Modules and classes may be renamed, so a file's model is known by a key that only it has.
TELLTALES = {
    "meter.toml": "next_key",
    "custodian.toml": "own_posts_before",
    "contracts.toml": "contract",
    "node.toml": "admin_token_file",
    "qemu.toml": "simulated_gpus",
    "relay.toml": "slurmrestd",
    "models.toml": "model",
}


def declared_surface():
    """What can be seen without running a command."""
    root = import_module("sledger.cli").sledger
    return {
        "commands": dict(_commands(root, "sledger")),
        "configuration": {file: sorted(set(_keys(model_of(file)))) for file in TELLTALES},
        "python": dict(_python_names()),
        "abi": {name: sorted(map(_signature, each["abi"])) for name, each in _artifacts().items()},
    }


def bytecode_digests():
    artifacts = _artifacts()
    return {
        name: hashlib.sha256(artifacts[name]["bytecode"].encode()).hexdigest()
        for name in ("Registry", "Ledger")
    }


@cache
def modules():
    names = [each.name for each in pkgutil.walk_packages([str(PACKAGE)], "sledger.")]
    return [
        import_module(name) for name in names if not name.endswith("__main__") and ".migrations." not in name
    ]


@cache
def model_of(file):
    (model,) = {
        each
        for module in modules()
        for each in vars(module).values()
        if _is_model(each) and {"version", TELLTALES[file]} <= each.model_fields.keys()
    }
    return model


def read_settings(file, path):
    return read_toml(model_of(file), path).model_dump(warnings=False)


def unannounced(released, today, changelog, version):
    """Each name that is gone, unless one entry of a newer version has it and its owner in backticks."""
    entries = list(_entries_after(changelog, version))

    def is_announced(*names):
        patterns = [rf"(?<![\w-]){re.escape(name)}(?![\w-])" for name in names]
        return any(all(re.search(pattern, entry) for pattern in patterns) for entry in entries)

    for kind, owners in released.items():
        present = today.get(kind, {})
        announced = [owner for owner in owners if owner not in present and is_announced(owner)]
        for owner, names in owners.items():
            if owner not in present:
                if not _is_under(owner, announced):
                    yield f"{kind}: `{owner}`"
                continue
            gone = [name for name in names if name not in present[owner]]
            named = [name for name in gone if is_announced(owner, name.partition("(")[0].rpartition(".")[2])]
            yield from (f"{kind}: `{name}` of `{owner}`" for name in gone if not _is_under(name, named))


def _is_under(name, others):
    """A group's commands go with the group, a class's methods with the class, and a table's keys with it."""
    return any(re.match(rf"{re.escape(other)}($|[ .])", name) for other in others)


def _entries_after(changelog, version):
    """The backticked words of each bullet or paragraph."""

    def numbers(text):
        return [int(part) for part in text.split(".")]

    for section in re.split(r"^## ", changelog, flags=re.MULTILINE)[1:]:
        heading = re.search(r"\d+\.\d+\.\d+", section.partition("\n")[0])
        if not heading or numbers(heading[0]) > numbers(version):
            for entry in re.split(r"\n\s*\n|\n[-*] ", section):
                yield "\n".join(" ".join(span.split()) for span in re.findall(r"`([^`]+)`", entry))


def _commands(command, path):
    context, names = click.Context(command), []
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
            names += [*parameter.opts, *parameter.secondary_opts, *variables]
        names += getattr(parameter.type, "choices", [])
    yield path, sorted(set(names))
    if isinstance(command, click.Group):
        for name in sorted(command.list_commands(context)):
            yield from _commands(command.get_command(context, name), f"{path} {name}")


def _is_model(value):
    return inspect.isclass(value) and not get_args(value) and issubclass(value, BaseModel)


def _keys(annotation, prefix=""):
    if _is_model(annotation):
        for name, field in annotation.model_fields.items():
            key = prefix + (field.alias or name)
            yield key
            yield from _keys(field.annotation, f"{key}.")
    for argument in get_args(annotation):
        yield from _keys(argument, prefix)


def _python_names():
    for module in modules():
        if exported := getattr(module, "__all__", None):
            yield module.__name__, sorted(exported)
        for name in exported or ():
            yield from _members(name, getattr(module, name))


def _members(name, value):
    if inspect.isfunction(value):
        yield name, _parameters(value)
    elif inspect.isclass(value):
        own = [each for each in value.__mro__ if each.__module__.startswith("sledger")]
        members = {
            member
            for each in own
            for member in [*vars(each), *inspect.get_annotations(each)]
            if not member.startswith("_")
        }
        constructed = any({"__init__", "_fields"} & vars(each).keys() for each in own)
        yield name, sorted(members.union(_parameters(value) if constructed else ()))
        for member in sorted(members):
            method = getattr(value, member, None)
            if inspect.isfunction(method) or inspect.ismethod(method):
                yield f"{name}.{member}", _parameters(method)


def _parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def _artifacts():
    return {path.stem: json.loads(path.read_text()) for path in sorted(PACKAGE.rglob("artifacts/*.json"))}


def _signature(item):
    def types(side):
        listed = (
            collapse_if_tuple(each) + " indexed" * each.get("indexed", 0) for each in item.get(side, [])
        )
        return f"({','.join(listed)})"

    return (
        item.get("name", item["type"]) + types("inputs") + (types("outputs") if item.get("outputs") else "")
    )
