"""The Registry's commands: `sledger site`, `machine`, `key` and `ownership`."""

from pathlib import Path
from typing import Any

import click

from sledger.chain.contracts import Contracts
from sledger.cli import LazyCommands
from sledger.cli.chain import reads, sends, site_argument
from sledger.cli.options import (
    ADDRESS,
    HOUR,
    ID,
    PATH,
    TIME,
    URL,
    Parsed,
    example,
    group_with_example,
    one_of,
    stack,
)
from sledger.cli.output import print_fields, print_list, warn
from sledger.governance import hardware, machines, sites
from sledger.governance.machines_file import parse_serial, read_machines_file
from sledger.governance.sending import Plan
from sledger.protocol.listings import STATUSES
from sledger.protocol.units import format_time, hour_of

_SERIAL = Parsed("serial", parse_serial)
_machine_argument = click.argument("machine_id", metavar="MACHINE", type=ID)
_log_options = stack(
    click.option("--photo", "photos", type=PATH, multiple=True, help="A photo to publish. Repeatable."),
    click.option(
        "--note", default="", help=f"Up to {machines.MAX_NOTE_LENGTH:,} characters, public forever."
    ),
    click.option("--kubo", type=URL, help="The Kubo API that publishes photos, like http://127.0.0.1:5001."),
)


@group_with_example("sledger site show IAD-4", commands=LazyCommands({"setup": "setup", "approve": "setup"}))
def site() -> None:
    """Set a site up, approve its meters, or show it."""


@site.command(epilog=example("sledger site add IAD-4 --operator 0xOPERATOR --key 0xKEY --safe-file add.json"))
@site_argument
@click.option("--operator", type=ADDRESS, required=True, help="Who logs status and may suspend the key.")
@click.option("--key", type=ADDRESS, required=True, help="The address of the first custodian key.")
@click.option(
    "--first-hour", type=HOUR, help="The first hour to post. The default is the earliest: the next."
)
@sends
def add(contracts: Contracts, site: str, operator: str, key: str, first_hour: int | None) -> Plan:
    """Add a site and name its first custodian key. For governance."""
    return sites.add_site(contracts.registry, site, operator, key, first_hour)


@site.command(epilog=example("sledger site set-operator IAD-4 0xOPERATOR --keystore governance.json"))
@site_argument
@click.argument("operator", type=ADDRESS)
@sends
def set_operator(contracts: Contracts, site: str, operator: str) -> Plan:
    """Replace a site's operator. For governance.

    On the market, this also ends the former operator's bookings, and starts returning its bond.
    """
    return sites.set_operator(contracts, site, operator)


@site.command(epilog=example("sledger site show IAD-4 --json"))
@site_argument
@reads
def show(contracts: Contracts, site: str, as_json: bool) -> None:
    """Show a site's accounts, and the next hour that it must post."""
    listed = contracts.registry.site(site)
    fields = {
        "site": site,
        "governance": contracts.registry.owner(),
        "operator": listed.operator,
        "key": listed.key,
        "suspended": listed.suspended,
        "nextKey": listed.next_key,
        "machinesEnrolled": listed.machine_count,
        "firstHour": format_time(listed.first_hour),
        "nextHour": format_time(contracts.ledger.next_hour(site)),
    }
    print_fields(fields, as_json)


@group_with_example("sledger machine list IAD-4")
def machine() -> None:
    """Enrol, move and retire machines, and log their status."""


@machine.command(epilog=example("sledger machine enrol IAD-4 machines.csv --safe-file enrol.json"))
@site_argument
@click.argument("file", type=PATH)
@sends
def enrol(contracts: Contracts, site: str, file: Path) -> Plan:
    """Enrol the machines in a CSV file. For governance.

    Its columns are machine_id, gpus, model, meter_key, serials and, optionally, first_hour, owners and
    shares. Machines that are already enrolled are left out, so the command can be run again.
    """
    return hardware.enrol(contracts, site, *read_machines_file(file, site), warn)


@machine.command(
    epilog=example("sledger machine replace-gpu CR-IAD4-07-04 --old 1322 --new 1654 --keystore operator.json")
)
@_machine_argument
@click.option("--old", type=_SERIAL, required=True, help="The serial number that was taken out.")
@click.option("--new", type=_SERIAL, required=True, help="The serial number that was put in.")
@sends
def replace_gpu(contracts: Contracts, machine_id: str, old: str, new: str) -> Plan:
    """Log a replaced GPU with its new serial number. For the operator."""
    return hardware.replace_gpu(contracts, machine_id, old, new, warn)


@machine.command(
    epilog=example("sledger machine move CR-IAD4-07-04 CR-FRA1-02-01 --site FRA-1 --safe-file move.json")
)
@click.argument("former_id", metavar="MACHINE", type=ID)
@click.argument("machine_id", metavar="NEW_ID", type=ID)
@click.option("--site", type=ID, help="The site that it moves to. By default, the same.")
@click.option("--meter-key", type=ADDRESS, help="Its meter's key there. By default, the same.")
@click.option("--first-hour", type=HOUR, help="Its first hour there. By default, the next.")
@sends
def move(contracts: Contracts, **moving: Any) -> Plan:
    """Move a machine to another slot or site, under a new id. For governance.

    Its serial numbers, its history, its owners and its debts go with it.
    """
    return hardware.move(contracts, **moving, warn=warn)


@machine.command("list", epilog=example("sledger machine list IAD-4 --json"))
@site_argument
@reads
def list_machines(contracts: Contracts, site: str, as_json: bool) -> None:
    """Show a site's machines and their meter keys."""
    this_hour = hour_of(contracts.node.time())
    rows = [
        {
            "machineId": machine_id,
            "gpus": listed.gpus,
            "model": listed.model,
            "status": listed.status,
            "firstHour": format_time(listed.first_hour),
            "lastHour": listed.last_hour and format_time(listed.last_hour),
            "meterKey": listed.meter_key_at(max(this_hour, listed.first_hour)),
        }
        for machine_id, listed in sorted(contracts.registry.machines(site).items())
    ]
    print_list("machines", rows, as_json)


@machine.command(epilog=example("sledger machine retire CR-IAD4-07-04 --safe-file retire.json"))
@_machine_argument
@click.option("--last-hour", type=HOUR, help="The last hour that has a record. By default, the current hour.")
@sends
def retire(contracts: Contracts, machine_id: str, last_hour: int | None) -> Plan:
    """Retire a machine, so that it gets no more records. For governance."""
    return machines.retire(contracts.registry, machine_id, last_hour)


@machine.command(epilog=example("sledger machine set-meter CR-IAD4-07-04 0xMETER --safe-file meter.json"))
@_machine_argument
@click.argument("address", type=ADDRESS)
@click.option("--from", "from_hour", type=HOUR, help="The first hour that it signs. By default, the next.")
@sends
def set_meter(contracts: Contracts, machine_id: str, address: str, from_hour: int | None) -> Plan:
    """Change a machine's meter key. For governance."""
    return machines.set_meter_key(contracts.registry, machine_id, address, from_hour)


@machine.command(epilog=example("sledger machine status CR-IAD4-07-04 gpu-fault --keystore operator.json"))
@_machine_argument
@click.argument("status", type=one_of(*STATUSES))
@_log_options
@sends
def status(contracts: Contracts, **entry: Any) -> Plan:
    """Log a change of a machine's status. For the operator.

    The machine gets records whatever its status is, but takes bookings only while it is in service.
    """
    return machines.log_status(contracts.registry, **entry)


@machine.command(
    epilog=example("sledger machine inspect CR-IAD4-07-04 intact --photo seal.jpg --keystore operator.json")
)
@_machine_argument
@click.argument("seal", type=one_of("intact", "broken"))
@_log_options
@sends
def inspect(contracts: Contracts, **entry: Any) -> Plan:
    """Log an inspection of the meter's seal. For the operator."""
    return machines.log_inspection(contracts.registry, **entry)


@group_with_example("sledger key list IAD-4")
def key() -> None:
    """List, rotate, suspend and revoke custodian keys."""


@key.command("list", epilog=example("sledger key list IAD-4 --json"))
@site_argument
@reads
def list_keys(contracts: Contracts, site: str, as_json: bool) -> None:
    """Show a site's past, current and next custodian keys."""
    listed = contracts.registry.site(site)
    rows = [
        {
            "key": past.address,
            "state": sites.key_state(past, listed),
            "acceptedAt": format_time(past.accepted_at),
            "voidSince": past.void_since and format_time(past.void_since),
        }
        for past in contracts.registry.keys(site)
    ]
    if listed.next_key:
        rows.append({"key": listed.next_key, "state": "named", "acceptedAt": None, "voidSince": None})
    print_list("keys", rows, as_json)


@key.command(epilog=example("sledger key rotate IAD-4 0xNEWKEY --safe-file rotate.json"))
@site_argument
@click.argument("address", type=ADDRESS)
@sends
def rotate(contracts: Contracts, site: str, address: str) -> Plan:
    """Name the next key, which takes over when it accepts. For governance."""
    return sites.rotate_key(contracts.registry, site, address)


@key.command("accept", epilog=example("sledger key accept IAD-4 --keystore new-key.json"))
@site_argument
@sends
def accept_key(contracts: Contracts, site: str) -> Plan:
    """Take over as the named key. A custodian that holds the key does this by itself."""
    return sites.accept_key(contracts.registry, site)


@key.command(epilog=example("sledger key suspend IAD-4 --keystore operator.json"))
@site_argument
@sends
def suspend(contracts: Contracts, site: str) -> Plan:
    """Stop the site's key from posting, at once. For the operator, or governance."""
    return sites.suspend_key(contracts.registry, site)


@key.command(epilog=example("sledger key resume IAD-4 --safe-file resume.json"))
@site_argument
@sends
def resume(contracts: Contracts, site: str) -> Plan:
    """Let a suspended key post again. For governance."""
    return sites.resume_key(contracts.registry, site)


@key.command(epilog=example("sledger key revoke 0xKEY --since 2026-09-27T14:20Z --safe-file revoke.json"))
@click.argument("address", type=ADDRESS)
@click.option(
    "--since", type=TIME, required=True, help="Void what it posted from this time on, at most seven days ago."
)
@sends
def revoke(contracts: Contracts, address: str, since: int) -> Plan:
    """End a key permanently, and void its recent posts. For governance.

    A void hour is billed only if `sledger correct` restates it.
    """
    return sites.revoke_key(contracts.registry, address, since)


@group_with_example("sledger ownership accept --safe-file accept.json")
def ownership() -> None:
    """Hand governance to another account, in two steps."""


@ownership.command(epilog=example("sledger ownership offer 0xSAFE --keystore governance.json"))
@click.argument("account", type=ADDRESS)
@sends
def offer(contracts: Contracts, account: str) -> Plan:
    """Offer governance to an account. Nothing changes until it accepts."""
    return sites.offer_governance(contracts.registry, account)


@ownership.command("accept", epilog=example("sledger ownership accept --safe-file accept.json"))
@sends
def accept_governance(contracts: Contracts) -> Plan:
    """Become governance. For the account that it was offered to."""
    return sites.accept_governance(contracts.registry)
