"""`sledger machine`."""

from collections.abc import Sequence
from pathlib import Path

import click

from sledger.bundles.kubo import Kubo
from sledger.chain.contracts import Contracts
from sledger.chain.registry import Registry
from sledger.cli.chain import Plan, plan_one, reads, sends
from sledger.cli.options import ADDRESS, HOUR, ID, PATH, F, example, group_with_example, kubo_option, stack
from sledger.cli.output import print_list
from sledger.errors import InputError
from sledger.governance.enrolling import enrolment_actions, require_own_meter_keys
from sledger.governance.machines_file import read_enrolments
from sledger.governance.photos import publish_photos
from sledger.protocol.fields import pack_id
from sledger.protocol.listings import STATUSES
from sledger.protocol.units import format_time, hour_name, hour_of

_MAX_NOTE = 1000

_machine = click.argument("machine_id", metavar="MACHINE", type=ID)


@group_with_example("sledger machine list IAD-4")
def machine() -> None:
    """Enrol, list and retire machines, and log their status."""


@machine.command(epilog=example("sledger machine enrol IAD-4 machines.csv --safe-file enrol.json"))
@click.argument("site", type=ID)
@click.argument("file", type=PATH)
@sends
def enrol(registry: Registry, site: str, file: Path) -> Plan:
    """Enrol the machines in a CSV file. For governance.

    Its columns are machine_id, gpus, model, meter_key, serials and, if not the next hour, first_hour.
    Machines that are already enrolled are left out, so the command can be run again.
    """
    return Plan(enrolment_actions(registry, site, read_enrolments(file, site)), registry.owner())


@machine.command("list", epilog=example("sledger machine list IAD-4 --json"))
@click.argument("site", type=ID)
@reads
def list_machines(contracts: Contracts, site: str, as_json: bool) -> None:
    """Show a site's machines, each with the meter key that it has now or starts with."""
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
@_machine
@click.option("--last-hour", type=HOUR, help="The last hour with a record. By default, the one under way.")
@sends
def retire(registry: Registry, machine_id: str, last_hour: int | None) -> Plan:
    """End a machine's records. For governance."""
    # The Registry would move such an hour up, and a mistyped year would retire the machine for good.
    if last_hour and last_hour < hour_of(registry.node.time()):
        raise InputError(f"--last-hour: {hour_name(last_hour)} has passed. Leave it out to retire it now.")
    call = registry.functions.retireMachine(pack_id(machine_id), last_hour or 0)
    when = f"after the hour {hour_name(last_hour)}" if last_hour else "at the end of the hour"
    return plan_one(f"Retire {machine_id} {when}", call, registry.owner())


@machine.command(epilog=example("sledger machine set-meter CR-IAD4-07-04 0xMETER --safe-file meter.json"))
@_machine
@click.argument("address", type=ADDRESS)
@click.option("--from", "from_hour", type=HOUR, help="The first hour that it signs. By default, the next.")
@sends
def set_meter(registry: Registry, machine_id: str, address: str, from_hour: int | None) -> Plan:
    """Change a machine's meter key. For governance."""
    require_own_meter_keys(registry, registry.machine(machine_id).site, {machine_id: address})
    call = registry.functions.setMeterKey(pack_id(machine_id), address, from_hour or 0)
    return plan_one(f"Make {address} the meter key of {machine_id}", call, registry.owner())


def _log_options(command: F) -> F:
    return stack(
        click.option(
            "--photo", "photos", type=PATH, multiple=True, help="A photo to publish. Repeat for more."
        ),
        click.option("--note", default="", help=f"Up to {_MAX_NOTE:,} characters, public for good."),
        kubo_option,
    )(command)


@machine.command(epilog=example("sledger machine status CR-IAD4-07-04 gpu-fault --keystore operator.json"))
@_machine
@click.argument("status", type=click.Choice(STATUSES, case_sensitive=False))
@_log_options
@sends
def status(
    registry: Registry, machine_id: str, status: str, photos: Sequence[Path], note: str, kubo: str | None
) -> Plan:
    """Log a change of status, as the operator. Records go on, but only one in service takes bookings."""
    operator = registry.site(registry.machine(machine_id).site).operator
    call = registry.functions.logStatus(
        pack_id(machine_id), STATUSES.index(status), *_entry(photos, note, kubo)
    )
    return plan_one(f"Log {machine_id} as {status}", call, operator)


@machine.command(
    epilog=example("sledger machine inspect CR-IAD4-07-04 intact --photo seal.jpg --keystore operator.json")
)
@_machine
@click.argument("seal", type=click.Choice(["intact", "broken"], case_sensitive=False))
@_log_options
@sends
def inspect(
    registry: Registry, machine_id: str, seal: str, photos: Sequence[Path], note: str, kubo: str | None
) -> Plan:
    """Log an inspection of the meter's seal. For the operator."""
    operator = registry.site(registry.machine(machine_id).site).operator
    call = registry.functions.logInspection(
        pack_id(machine_id), seal == "intact", *_entry(photos, note, kubo)
    )
    return plan_one(f"Log the seal of {machine_id} as {seal}", call, operator)


def _entry(photos: Sequence[Path], note: str, kubo: str | None) -> tuple[bytes, str]:
    if len(note) > _MAX_NOTE:
        raise InputError(f"--note has {len(note):,} characters. Shorten it to {_MAX_NOTE:,}.")
    if note.encode(errors="replace").decode() != note:
        raise InputError("--note is not UTF-8 text. Set the terminal to UTF-8, and type it again.")
    if not photos:
        return bytes(32), note
    if kubo is None:
        raise InputError("Photos are published to IPFS. Give --kubo with a Kubo node's API address.")
    return publish_photos(photos, Kubo(kubo)), note
