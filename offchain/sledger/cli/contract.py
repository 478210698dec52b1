"""`sledger contract`: the rental contracts that a custodian bills by."""

import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import click

from sledger.cli.custodian import read_config
from sledger.cli.options import HOUR, PATH, RATE, example, group_with_example, json_option
from sledger.cli.output import print_fields, print_list
from sledger.custodian.agreements import add_agreement, agreement_ref, end_agreement, read_agreements
from sledger.errors import InputError
from sledger.holders.file import holder_id
from sledger.protocol.fields import to_hex
from sledger.protocol.units import dollars, format_time, hour_of
from sledger.system.secrets import read_secret

_config = click.option("--config", type=PATH, required=True, help="The custodian's TOML file.")


@group_with_example("sledger contract list --config custodian.toml")
def contract() -> None:
    """Enter tenants' agreements: who is billed, at what rate."""


@contract.command(
    epilog=example("sledger contract add lease.pdf --account research --rate 0.90 --config custodian.toml")
)
@click.argument("document", type=PATH)
@click.option(
    "--account", "accounts", multiple=True, required=True, help="As the scheduler spells it. Repeatable."
)
@click.option("--rate", type=RATE, required=True, help="Dollars per GPU-hour.")
@click.option("--from", "start", type=HOUR, help="The first hour billed. By default, the one under way.")
@click.option("--until", "end", type=HOUR, help="The first hour no longer billed.")
@click.option("--name", help="A name for your own use. By default, the document's.")
@_config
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
    """Bill accounts under a rental contract, and print the salt to give its tenant.

    DOCUMENT is the contract, in any format. Hours that are already closed do not change.
    """
    if not all(account.strip() for account in accounts):
        raise InputError("--account is empty. Give the account's name as the scheduler writes it.")
    settings, salt = read_config(config), secrets.token_bytes(32)
    holder_key = read_secret(settings.holder_key_file)
    holders = [holder_id(holder_key, account.strip()) for account in accounts]
    ref, name, start = agreement_ref(document, salt), name or document.stem, start or hour_of(time.time())
    add_agreement(settings.contracts, name, holders, ref, salt, rate, start, end)
    print_fields(
        {"name": name, "start": format_time(start), "tenantRef": to_hex(ref), "salt": to_hex(salt)}, as_json
    )
    if not as_json:
        click.echo(
            "Give the salt to the tenant alone. With it and the document, they can find their records."
        )


@contract.command(epilog=example("sledger contract end lease 2027-01-01T00 --config custodian.toml"))
@click.argument("name")
@click.argument("hour", type=HOUR)
@_config
def end(name: str, hour: int, config: Path) -> None:
    """Stop billing a contract. HOUR is the first hour no longer billed."""
    end_agreement(read_config(config).contracts, name, hour)
    click.echo(f"{name} is billed until {format_time(hour)}.")


@contract.command("list", epilog=example("sledger contract list --config custodian.toml"))
@_config
@json_option
def list_contracts(config: Path, as_json: bool) -> None:
    """Check the contracts file and show it, without the salts."""
    rows = [
        {
            "name": agreement.name,
            "rateUsd": str(dollars(agreement.rate)),
            "start": format_time(agreement.start),
            "end": agreement.end and format_time(agreement.end),
            "tenantRef": to_hex(agreement.tenant_ref),
        }
        for agreement in read_agreements(read_config(config).contracts).contract
    ]
    print_list("contracts", rows, as_json)


@contract.command(epilog=example("sledger contract ref lease.pdf --salt-file salt.txt"))
@click.argument("document", type=PATH)
@click.option("--salt-file", type=PATH, required=True, help="Holds the salt that the custodian gave you.")
@json_option
def ref(document: Path, salt_file: Path, as_json: bool) -> None:
    """Work out the tenantRef of your contract. For tenants."""
    print_fields({"tenantRef": to_hex(agreement_ref(document, read_secret(salt_file)))}, as_json)
