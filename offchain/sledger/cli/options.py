"""Options and argument types that commands share."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import click

from sledger.protocol import units
from sledger.system import typed

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)


def example(*lines: str) -> str:
    """An epilog that click does not rewrap."""
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


def group_with_example(line: str, **settings: Any) -> Callable[[Callable[..., Any]], click.Group]:
    return click.group(epilog=example(line), **settings)


class Parsed(click.ParamType):
    """Converts with a function that raises ValueError."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            # The next option's name is taken as the value if a shell variable was empty.
            lacking = str(value).startswith("--")
            self.fail("its value is missing" if lacking else str(error), param, ctx)


def _fields() -> Any:
    """It loads pydantic, for which a command that takes no id or address should not wait."""
    return import_module("sledger.protocol.fields")


def _parse_term(text: str) -> int:
    hours, rest = divmod(typed.parse_duration(text), units.HOUR)
    if rest or hours >= 2**16:
        raise ValueError("a term is from 1 to 65,535 whole hours, like 12h, 3d or 2w")
    return hours


def _parse_notice(text: str) -> int:
    hours, rest = divmod(
        0 if re.fullmatch(r"0 *h?", text.strip()) else typed.parse_duration(text), units.HOUR
    )
    if rest:
        raise ValueError("a notice is in whole hours, like 0h, 12h or 2d")
    return hours


def _parse_urls(text: str) -> list[str]:
    # A URL's own query may hold a comma.
    return [typed.parse_url(url) for url in re.split(r"[\s,;]+(?=\w+://)", text.strip(" ,;"))]


def _parse_owner(text: str) -> tuple[str, int | None]:
    address, _, share = text.partition("=")
    return _fields().parse_address(address.strip()), typed.parse_parts_per_million(share) if share else None


def _parse_gwei(text: str) -> Decimal:
    complaint = "gwei above 0 and at most a million; write it like 0.05 or 100"
    return Decimal(typed.parse_fixed(str(text), 9, range(1, 10**15 + 1), complaint)).scaleb(-9)


_MOST_ENDPOINTS = 16
URLS = Parsed("url", _parse_urls)
_GWEI = Parsed("gwei", _parse_gwei)
ID = Parsed("id", lambda text: _fields().parse_id(text))
ADDRESS = Parsed("address", lambda text: _fields().parse_address(text))
ID_OR_ADDRESS = Parsed(
    "id", lambda text: (_fields().parse_address if len(text) > 32 else _fields().parse_id)(text)
)
HASH = Parsed("hash", lambda text: _fields().parse_hash(text))
URL = Parsed("url", typed.parse_url)
NODE_URL = Parsed("url", typed.parse_node_url)
GIBIBYTES = Parsed("size", typed.parse_gibibytes)
TIME = Parsed("time", typed.parse_time)
HOUR = Parsed("hour", typed.parse_hour)
RATE = Parsed("dollars", typed.parse_rate)
DOLLARS = Parsed("dollars", typed.parse_dollars)
PERCENT = Parsed("percent", typed.parse_percent)
SHARE = Parsed("percent", typed.parse_parts_per_million)
OWNER = Parsed("owner", _parse_owner)
DAY = Parsed("day", typed.parse_day)
DURATION = Parsed("duration", typed.parse_duration)
TERM = Parsed("duration", _parse_term)
NOTICE = Parsed("duration", _parse_notice)
NODE_URL_OR_NONE = Parsed("url", lambda text: text and typed.parse_node_url(text))
MONITOR = Parsed("host:port", lambda text: typed.parse_host_port(text, 8713))
# As it was typed, for a configuration file.
HOST_PORT = Parsed("host:port", lambda text: typed.parse_host_port(text, 8710) and text)
POSITIONS = Parsed("positions", typed.parse_positions)
MONTH = Parsed("month", typed.parse_month)


def one_of(*names: str) -> click.Choice:
    return click.Choice(names, case_sensitive=False)


def stack(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def from_environment(flag: str, kind: click.ParamType, text: str, **settings: Any) -> Callable[[F], F]:
    variable = "SLEDGER_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, type=kind, help=text, envvar=variable, show_envvar=True, **settings)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def password_option(command: F) -> F:
    text = "A file with the keystore's password. Without it, you are asked."
    return from_environment("--password-file", PATH, text)(command)


def rpc_option(text: str, **settings: Any) -> Callable[[F], F]:
    """Gives the command a tuple of URLs."""

    def flattened(_: click.Context, __: click.Parameter, given: Sequence[Sequence[str]]) -> tuple[str, ...]:
        urls = tuple(url for each in given for url in each)
        if len(urls) > _MOST_ENDPOINTS:
            raise click.BadParameter(f"give at most {_MOST_ENDPOINTS} endpoints")
        return urls

    text += " To have spares, give several with commas between them."
    return from_environment("--rpc", URLS, text, multiple=True, callback=flattened, **settings)


def fee_option(default: Decimal) -> Callable[[F], F]:
    text = "The most to pay for a unit of gas."
    return from_environment("--max-fee-gwei", _GWEI, text, default=str(default), show_default=True)


def chain_options(command: F) -> F:
    command = rpc_option("The chain's RPC endpoint.", required=True)(command)
    return from_environment(
        "--deployment", PATH, "The deployment file, with the contracts' addresses.", required=True
    )(command)


def range_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command `since` and `until`. With no option, they span all time."""

    @wraps(command)
    def with_range(
        month: tuple[int, int] | None, day: int | None, since: int | None, until: int | None, **options: Any
    ) -> Any:
        if bool(month) + bool(day) + bool(since or until) > 1:
            raise click.UsageError("Give only one of --month, --day, and --from with --until.")
        since, until = month or ((day, day + units.DAY) if day else (since or 0, until or units.YEAR_10000))
        if until <= since:
            raise click.UsageError("--until must come after --from, since it is the first hour left out.")
        return command(since=since, until=until, **options)

    return stack(
        click.option("--month", type=MONTH, help="One UTC month, like 2026-09."),
        click.option("--day", type=DAY, help="One UTC day, like 2026-09-27."),
        click.option("--from", "since", type=HOUR, help="The first hour. A date means its midnight, in UTC."),
        click.option("--until", type=HOUR, help="The first hour that is left out."),
    )(with_range)


def fetch_options(command: F) -> F:
    return stack(
        click.option(
            "--bundles",
            metavar="DIR|URL",
            help="Read the site's records from this folder of bundles, IPFS gateway or evidence file.",
        ),
        click.option("--kubo", type=URL, help="Read the site's records from the API of this Kubo IPFS node."),
    )(command)


def source_options(command: F) -> F:
    return fetch_options(chain_options(command))


price_index_option = from_environment(
    "--index",
    click.STRING,
    "The database that `sledger audit` keeps. Give it to work out the price index from your own audit.",
)
