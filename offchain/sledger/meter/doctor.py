"""Checks everything that a meter needs. It changes nothing, and is safe beside a running meter."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from http import HTTPStatus

from sledger.chain.deployment import read_deployment
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.meter.buffer import KEPT_HOURS, MOST_HOURS
from sledger.meter.config import MeterConfig, read_keys
from sledger.meter.courier import Uplink
from sledger.meter.sources import Sources
from sledger.meter.status import read_status
from sledger.meter.timekeeper import MOST_SKEW, NOTABLE_SKEW, describe_skew
from sledger.protocol.signing import Domain
from sledger.protocol.units import SAMPLES_PER_HOUR, count, format_time, hour_name, hour_of
from sledger.system.clock import Clock
from sledger.system.files import MIB, nearest_existing, reporting
from sledger.system.health import Caution, Finding, examine
from sledger.system.http import StatusError, origin
from sledger.wire.uplink import TOO_EARLY, Upload

# Generous sizes of a stored sample.
_SAMPLE_BYTES, _GPU_BYTES = 400, 100


def examine_meter(config: MeterConfig, clock: Clock, rpc: Sequence[str]) -> Iterator[Finding]:
    domain = read_deployment(config.deployment).domain
    yield examine("key", partial(_key, config, clock))
    yield examine("data", partial(_data, config, domain, clock))
    try:
        with closing(Sources(config)) as sources:
            yield from sources.examine(clock.now())
    except SledgerError as error:
        yield Finding("sources", "failed", str(error))

    skews: list[float] = []
    yield examine("custodian", partial(_custodian, config, clock, skews))
    if skews:
        yield examine("clock", partial(_clock, skews[0]))
    else:
        yield Finding("clock", "skipped", "No custodian answered, so there is nothing to compare it with.")
    if rpc:
        yield examine("listing", partial(_listing, config, clock, rpc))
    else:
        yield Finding("listing", "skipped", "Add --rpc to check the key and the GPUs against the Registry.")


def _key(config: MeterConfig, clock: Clock) -> str:
    key = read_keys(config)(hour_of(clock.now()))
    for path in (config.key_file, *([config.next_key.key_file] if config.next_key else [])):
        if path.stat().st_mode & 0o007:
            raise Caution(f"{path}: any user may read or change it. Run `chmod 600` on it.")
    return f"It signs as {key.address}."


def _data(config: MeterConfig, domain: Domain, clock: Clock) -> str:
    with reporting(config.data, "use"):
        data = config.data.resolve()
        folder = nearest_existing(data)
        free, exists = shutil.disk_usage(folder).free, config.database.exists()
    for path in (folder, *([config.database] if exists else [])):
        if not folder.is_dir() or not os.access(path, os.W_OK):
            raise InputError(f"{path}: this user cannot keep the buffer there. Change its owner, or `data`.")

    hour = SAMPLES_PER_HOUR * (_SAMPLE_BYTES + _GPU_BYTES * len(config.gpus.uuids))
    room = f"{folder} has {free // MIB:,} MiB free."
    if free < MOST_HOURS * hour:
        shortage = InputError if free < KEPT_HOURS * hour else Caution
        raise shortage(f"{room} A full buffer needs {MOST_HOURS * hour // MIB:,} MiB. Free some.")
    last_sample = read_status(config, domain).last_sample if exists else None
    if last_sample and last_sample > clock.now() + MOST_SKEW:
        raise Caution(f"It has a sample of {format_time(last_sample)}, which has not come. Check the clock.")
    return room


def _custodian(config: MeterConfig, clock: Clock, skews: list[float]) -> str:
    """Asks every address, so that a standby's fault shows before it is needed."""
    nothing = Upload(1, config.machine, hour_of(clock.now()), 0, (), None, clock.now())
    answers: list[str] = []
    standbys: list[str] = []
    faults: list[str] = []
    for url in config.custodian:
        uplink = Uplink([url], config.ca_file)
        try:
            receipt = uplink.ask(url, nothing)
        except SledgerError as error:
            waiting = isinstance(error, StatusError) and error.status == HTTPStatus.SERVICE_UNAVAILABLE
            (standbys if waiting else faults).append(str(error))
            continue
        finally:
            uplink.hang_up()
        skews.append(clock.now() - receipt.time)
        if receipt.refused == TOO_EARLY:
            raise Caution(f"{origin(url)} takes its samples only from its first hour on. Wait for that hour.")
        if receipt.refused:
            raise InputError(
                f"{origin(url)} would refuse this hour: {receipt.refused[:300]!r}. "
                "Check `machine` and the clock. If the machine is new, have governance approve or enrol it."
            )
        answers.append(f"{origin(url)} takes this machine's samples.")
    if not answers:
        raise UnreachableError(" ".join(faults + standbys))
    if faults:
        raise Caution(" ".join(answers + faults))
    return " ".join(answers)


def _clock(skew: float) -> str:
    if abs(skew) > MOST_SKEW:
        raise InputError(f"{describe_skew(skew)} The meter will not start signing. Turn on NTP on both.")
    if abs(skew) > NOTABLE_SKEW:
        raise Caution(f"{describe_skew(skew)} Turn on NTP on both.")
    return describe_skew(skew)


def _listing(config: MeterConfig, clock: Clock, rpc: Sequence[str]) -> str:
    # web3 is slow to import, and only this check needs it.
    from sledger.chain.contracts import Contracts

    machine = Contracts.open(config.deployment, rpc).registry.find_machine(config.machine)
    if machine is None:
        raise InputError(
            f"The Registry does not list {config.machine}. "
            "Check `machine`, or have governance run `sledger site approve` or `sledger machine enrol`."
        )
    this_hour = hour_of(clock.now())
    if machine.last_hour is not None and machine.last_hour < this_hour:
        raise InputError(f"Its last hour was {hour_name(machine.last_hour)}. Enrol it under a new id.")
    if machine.gpus != len(config.gpus.uuids):
        raise InputError(
            f"The Registry lists {machine.gpus} GPUs, and gpus.uuids has {len(config.gpus.uuids)}. "
            "List every GPU there."
        )

    key_at, first = read_keys(config), max(this_hour, machine.first_hour)
    changes = [key.from_hour for key in machine.meter_keys]
    changes += [config.next_key.from_hour] if config.next_key else []
    for hour_start in sorted({first, *(change for change in changes if change > first)}):
        listed, own = machine.meter_key_at(hour_start), key_at(hour_start).address
        if listed != own:
            raise (InputError if hour_start == first else Caution)(
                f"For {hour_name(hour_start)} the Registry lists the key {listed}, and this meter has {own}. "
                "Mend `key_file` or [next_key], or have governance run `sledger machine set-meter`."
            )
    if first > this_hour:
        raise Caution(f"Its first hour is {hour_name(first)}. Earlier samples will be refused.")
    return f"The Registry lists it at {machine.site}, with this key and {count(machine.gpus, 'GPU')}."
