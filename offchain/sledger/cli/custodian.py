"""`sledger custodian`, and `sledger contract` for the agreements that it bills by."""

import time
from collections.abc import Sequence
from pathlib import Path

import click

from sledger.cli.options import HOUR, PATH, RATE, example, group_with_example, json_option
from sledger.cli.output import print_fields, print_json, print_list, print_table
from sledger.cli.services import (
    clock_option,
    config_option,
    init_options,
    open_clock,
    report_findings,
    run_options,
    start_service,
)
from sledger.custodian.agreements import agreement_ref, end_agreement, enter_agreement, read_agreements
from sledger.custodian.config import CustodianConfig, create_custodian
from sledger.custodian.doctor import examine_custodian
from sledger.custodian.service import Service
from sledger.custodian.status import site_status
from sledger.protocol.fields import to_hex
from sledger.protocol.units import dollars, format_time, hour_of
from sledger.system.config import read_toml
from sledger.system.secrets import read_secret

_MOST_METERS_SHOWN = 20


@group_with_example("sledger custodian run --config custodian.toml")
def custodian() -> None:
    """Run the service that signs and posts a site's hours."""


@custodian.command(
    epilog=example("sledger custodian init --config custodian.toml --site IAD-4 --deployment deployment.json")
)
@init_options
def init(config: Path, site: str, deployment: Path, rpc: Sequence[str], as_json: bool) -> None:
    """Write a commented configuration, and the keys and files that it names. Nothing is overwritten."""
    address = create_custodian(config, site, deployment, rpc)
    print_fields({"file": str(config), "address": address}, as_json)
    if not as_json:
        click.echo("Fund that address, give it to governance, and run `sledger custodian doctor`.")


@custodian.command(epilog=example("sledger custodian run --config custodian.toml"))
@run_options
def run(config: Path, clock_file: Path | None, log_format: str) -> None:
    """Take samples, and close, sign, publish and post each hour, until stopped."""
    stop = start_service(log_format)
    settings = read_toml(CustodianConfig, config)
    Service(config, settings, open_clock(clock_file, settings.deployment), stop).run()


@custodian.command(epilog=example("sledger custodian doctor --config custodian.toml"))
@config_option
@clock_option
@json_option
def doctor(config: Path, clock_file: Path | None, as_json: bool) -> int:
    """Check the RPC endpoints, keys, clock, gas, IPFS and storage, and say how to fix each."""
    settings = read_toml(CustodianConfig, config)
    return report_findings(
        examine_custodian(settings, open_clock(clock_file, settings.deployment).now()), as_json
    )


@custodian.command(epilog=example("sledger custodian status --config custodian.toml --json"))
@config_option
@clock_option
@json_option
def status(config: Path, clock_file: Path | None, as_json: bool) -> None:
    """Show the last hour posted, the backlog, and the meters that are silent or have a wrong clock."""
    settings = read_toml(CustodianConfig, config)
    fields, silent, skewed = site_status(settings, open_clock(clock_file, settings.deployment).now())
    tables = {"silentMeters": silent, "skewedMeters": skewed}
    if as_json:
        print_json(fields | tables)
        return
    print_fields(fields | {name: len(rows) for name, rows in tables.items()}, as_json=False)
    for rows in filter(None, tables.values()):
        click.echo()
        print_table(rows[:_MOST_METERS_SHOWN])
        if len(rows) > _MOST_METERS_SHOWN:
            click.echo(f"and {len(rows) - _MOST_METERS_SHOWN:,} more, which --json lists")


@group_with_example("sledger contract list --config custodian.toml")
def contract() -> None:
    """Enter tenants' agreements: who is billed, at what rate."""


@contract.command(
    epilog=example(
        "sledger contract add agreement.pdf --account research --rate 0.90 --config custodian.toml"
    )
)
@click.argument("document", type=PATH)
@click.option(
    "--account",
    "accounts",
    multiple=True,
    required=True,
    help="An account's name in the scheduler. Repeatable.",
)
@click.option("--rate", type=RATE, required=True, help="Dollars per GPU-hour.")
@click.option("--from", "start", type=HOUR, help="The first hour billed. By default, the current hour.")
@click.option("--until", "end", type=HOUR, help="The first hour no longer billed.")
@click.option("--name", help="A name for your own use. By default, the file's name.")
@config_option
@json_option
def add(
    document: Path,
    accounts: Sequence[str],
    rate: int,
    start: int | None,
    end: int | None,
    name: str | None,
    config: Path,
    as_json: bool,
) -> None:
    """Bill accounts under an agreement, and print the salt to give its tenant.

    DOCUMENT is the signed agreement, in any format. Hours that are already closed do not change.
    """
    settings = read_toml(CustodianConfig, config)
    name, start = name or document.stem, start or hour_of(time.time())
    holder_key = read_secret(settings.holder_key_file)
    ref, salt = enter_agreement(settings.contracts, holder_key, document, name, accounts, rate, start, end)
    print_fields(
        {"name": name, "start": format_time(start), "tenantRef": to_hex(ref), "salt": to_hex(salt)}, as_json
    )
    if not as_json:
        click.echo(
            "Give the salt to the tenant alone. With it and the document, they can find their records."
        )


@contract.command(epilog=example("sledger contract end agreement 2027-01-01T00 --config custodian.toml"))
@click.argument("name")
@click.argument("hour", type=HOUR)
@config_option
def end(name: str, hour: int, config: Path) -> None:
    """End an agreement. HOUR is the first hour that is not billed."""
    end_agreement(read_toml(CustodianConfig, config).contracts, name, hour)
    click.echo(f"{name} is billed until {format_time(hour)}.")


@contract.command("list", epilog=example("sledger contract list --config custodian.toml"))
@config_option
@json_option
def list_contracts(config: Path, as_json: bool) -> None:
    """Check the file of agreements and show it, without the salts."""
    rows = [
        {
            "name": agreement.name,
            "rateUsd": str(dollars(agreement.rate)),
            "start": format_time(agreement.start),
            "end": agreement.end and format_time(agreement.end),
            "tenantRef": to_hex(agreement.tenant_ref),
        }
        for agreement in read_agreements(read_toml(CustodianConfig, config).contracts).contract
    ]
    print_list("contracts", rows, as_json)


@contract.command(epilog=example("sledger contract ref agreement.pdf --salt-file salt.txt"))
@click.argument("document", type=PATH)
@click.option("--salt-file", type=PATH, required=True, help="Holds the salt that the custodian gave you.")
@json_option
def ref(document: Path, salt_file: Path, as_json: bool) -> None:
    """Work out the tenantRef that records name your agreement by. For tenants."""
    print_fields({"tenantRef": to_hex(agreement_ref(document, read_secret(salt_file)))}, as_json)
