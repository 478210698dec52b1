"""Enrolling and retiring machines, their meter keys, and the log of their status."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from io import BytesIO
from pathlib import Path

from sledger.bundles.copies import Limits
from sledger.bundles.kubo import Kubo
from sledger.chain.abi import Action
from sledger.chain.registry import Registry
from sledger.errors import InputError
from sledger.governance.machines_file import Enrolment
from sledger.governance.sending import Plan, plan_one
from sledger.protocol.fields import pack_id
from sledger.protocol.listings import STATUSES
from sledger.protocol.units import HOUR, count, hour_name, hour_of
from sledger.system.files import MIB, read_bytes

# These keep a transaction under Ethereum's 16.7 million gas, and the 128 KiB that nodes relay.
_MOST_MACHINES = 25
_MOST_SERIALS = 500

MAX_NOTE_LENGTH = 1000
_LIMITS = Limits(files=100, file_bytes=64 * MIB)


def enrolment_actions(registry: Registry, site: str, enrolments: Sequence[Enrolment]) -> list[Action]:
    """Machines that are already enrolled as the file says are left out, so it can be run again."""
    _require_own_meter_keys(registry, site, {row.machine_id: row.meter_key for row in enrolments})
    require_near(registry, max(row.first_hour for row in enrolments))
    new = list(_not_yet_enrolled(registry, site, enrolments))
    size = min([_MOST_MACHINES, *(_MOST_SERIALS // len(row.serials) for row in new)])
    return [enrolment_call(registry, site, new[start : start + size]) for start in range(0, len(new), size)]


def enrolment_call(registry: Registry, site: str, rows: Sequence[Enrolment]) -> Action:
    return Action(
        f"Enrol {count(len(rows), 'machine')} at {site}, {rows[0].machine_id} to {rows[-1].machine_id}",
        registry.functions.enrolMachines(pack_id(site), [(pack_id(row[0]), *row[1:]) for row in rows]),
    )


def retire(registry: Registry, machine_id: str, last_hour: int | None) -> Plan:
    # The Registry would move such an hour up, and a mistyped year would retire the machine for good.
    if last_hour and last_hour < hour_of(registry.node.time()):
        raise InputError(f"--last-hour: {hour_name(last_hour)} has passed. Leave it out to retire it now.")
    call = registry.functions.retireMachine(pack_id(machine_id), last_hour or 0)
    when = f"after the hour {hour_name(last_hour)}" if last_hour else "at the end of the hour"
    return plan_one(f"Retire {machine_id} {when}", call, registry.owner())


def set_meter_key(registry: Registry, machine_id: str, address: str, from_hour: int | None) -> Plan:
    _require_own_meter_keys(registry, registry.machine(machine_id).site, {machine_id: address})
    call = registry.functions.setMeterKey(pack_id(machine_id), address, from_hour or 0)
    return plan_one(f"Make {address} the meter key of {machine_id}", call, registry.owner())


def log_status(
    registry: Registry, machine_id: str, status: str, photos: Sequence[Path], note: str, kubo: str | None
) -> Plan:
    operator = registry.site(registry.machine(machine_id).site).operator
    entry = _log_entry(photos, note, kubo)
    call = registry.functions.logStatus(pack_id(machine_id), STATUSES.index(status), *entry)
    return plan_one(f"Log {machine_id} as {status}", call, operator)


def log_inspection(
    registry: Registry, machine_id: str, seal: str, photos: Sequence[Path], note: str, kubo: str | None
) -> Plan:
    operator = registry.site(registry.machine(machine_id).site).operator
    entry = _log_entry(photos, note, kubo)
    call = registry.functions.logInspection(pack_id(machine_id), seal == "intact", *entry)
    return plan_one(f"Log the seal of {machine_id} as {seal}", call, operator)


def _log_entry(photos: Sequence[Path], note: str, kubo: str | None) -> tuple[bytes, str]:
    if len(note) > MAX_NOTE_LENGTH:
        raise InputError(f"--note has {len(note):,} characters. Shorten it to {MAX_NOTE_LENGTH:,}.")
    if note.encode(errors="replace").decode() != note:
        raise InputError("--note is not UTF-8 text. Set the terminal to UTF-8, and type it again.")
    if not photos:
        return bytes(32), note
    if kubo is None:
        raise InputError("Photos are published to IPFS. Give --kubo with the address of Kubo's API.")
    return _publish_photos(photos, Kubo(kubo)), note


def _require_own_meter_keys(registry: Registry, site: str, meter_keys: Mapping[str, str]) -> None:
    """Whoever else held a meter's key, the custodian or another machine, could invent its minutes."""
    in_use = meter_keys_in_use(registry, site)
    for machine_id, key in meter_keys.items():
        if in_use.get(key, machine_id) != machine_id:
            raise InputError(f"{key} is a meter key of {in_use[key]}. Make {machine_id} one of its own.")
    custodian_keys = {registry.site(site).next_key, *(key.address for key in registry.keys(site))}
    if shared := next((key for key in meter_keys.values() if key in custodian_keys), None):
        raise InputError(
            f"{shared} is a custodian key of {site}. Make a meter's with `sledger keygen meter`."
        )


def meter_keys_in_use(registry: Registry, site: str) -> dict[str, str]:
    machines = registry.machines(site).values()
    return {key.address: machine.machine_id for machine in machines for key in machine.meter_keys}


def require_near(registry: Registry, first_hour: int) -> None:
    """A mistyped year would use up the id for good."""
    if first_hour > registry.node.time() + 366 * 24 * HOUR:
        raise InputError(f"The first hour {hour_name(first_hour)} is over a year away. Check its year.")


def _not_yet_enrolled(registry: Registry, site: str, enrolments: Sequence[Enrolment]) -> Iterator[Enrolment]:
    for row in enrolments:
        listed = registry.find_machine(row.machine_id)
        if listed is None:
            yield row
            continue
        same_key = any(key.address == row.meter_key for key in listed.meter_keys)
        if (listed.site, listed.gpus, listed.model) != (site, row.gpus, row.model) or not same_key:
            raise InputError(
                f"{row.machine_id} is enrolled at {listed.site} with other details. Ids are never reused: "
                "give the machine a new one, or use `sledger machine set-meter`. Nothing was enrolled."
            )


def _publish_photos(photos: Sequence[Path], kubo: Kubo) -> bytes:
    """Publishes them as one IPFS folder, and gives the digest in its CID."""
    if len(photos) > _LIMITS.files:
        raise InputError(f"{len(photos)} photos are over the limit of {_LIMITS.files}. Log them in parts.")
    with tempfile.TemporaryDirectory() as folder:
        for photo in photos:
            copy = Path(folder, photo.name.lstrip("."))
            if copy.exists():
                raise InputError(f"{photo}: another photo has the same name. Rename one.")
            _save_the_picture_alone(photo, copy)
        return kubo.publish(Path(folder), _LIMITS)


def _save_the_picture_alone(photo: Path, copy: Path) -> None:
    """A camera also records where it stood and whose it is, and this is public for good."""
    # Only here, since few commands have photos.
    from PIL import Image, ImageOps

    content = BytesIO(read_bytes(photo, _LIMITS.file_bytes))
    try:
        with Image.open(content, formats=("JPEG", "PNG", "WEBP")) as original:
            picture = ImageOps.exif_transpose(original)
            picture.info = {key: picture.info[key] for key in picture.info.keys() & {"transparency"}}
            picture.save(copy, original.format, quality=95)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise InputError(
            f"{photo}: it is not a JPEG, PNG or WebP picture of up to 178 megapixels. Save it as a JPEG."
        ) from None
