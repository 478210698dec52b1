"""Reads a machine's devices side by side, so that one that fails or hangs costs only its own reading."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, Generic, TypeVar

from sledger.chain.deployment import read_deployment
from sledger.devices.bmc import BmcReader, ChassisReading
from sledger.devices.exporters import Series, gpu_readings, metrics_url, scrape
from sledger.devices.gpus import GpuReading, GpuTracker, health_of
from sledger.devices.pci import on_bus, read_bus
from sledger.devices.pdu import Pdu, read_pdu
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.holders import Holder, Host
from sledger.holders.simulated import simulated_readings, simulated_watts
from sledger.meter.config import MeterConfig
from sledger.meter.sampler import Observation
from sledger.system import log
from sledger.system.clock import DEVELOPMENT_CHAINS
from sledger.system.health import Caution, Complaint, Finding, examine

T = TypeVar("T")

_READ_SECONDS = 20


class Device(Generic[T]):
    """Read on a daemon thread, since a call into a hung driver cannot be cancelled. It has one at most."""

    def __init__(self, name: str, read: Callable[[], T]) -> None:
        self.name, self.trouble = name, Complaint(log.warning, "source_failed")
        self._read = read
        self._running: Future[T] | None = None
        self._asked: Future[T] | None = None
        self._deadline = 0.0

    def ask(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        # The late answer to an earlier minute is not taken for this one's.
        self._asked = None
        if self._running is None or self._running.done():
            self._asked = self._running = Future()
            Thread(target=self._run, args=(self._asked,), daemon=True).start()

    def answer(self) -> T:
        if self._asked is None:
            raise UnreachableError("It has not answered since an earlier minute. Check that it is up.")
        try:
            return self._asked.result(max(0, self._deadline - time.monotonic()))
        except TimeoutError:
            raise UnreachableError("It did not answer in time. Check that it is up.") from None

    def _run(self, answer: Future[T]) -> None:
        try:
            answer.set_result(self._read())
        except SledgerError as error:
            answer.set_exception(error)
        except Exception as error:
            # A reader's defect, too, must cost only its own reading.
            self.trouble.make(f"{self.name} could not be read.", error)
            answer.set_exception(
                UnreachableError(f"Reading it failed ({type(error).__name__}). See the log.")
            )


class Sources:
    def __init__(self, config: MeterConfig, memory: Path | None = None) -> None:
        """`memory` is where the holder source may keep what it last saw."""
        is_simulated = "simulated" in (config.gpus.source, config.holders.source)
        if is_simulated and read_deployment(config.deployment).chain_id not in DEVELOPMENT_CHAINS:
            raise InputError(
                'source = "simulated" is only for a rehearsal. Set a real one in [gpus] and [holders].'
            )
        self._config, self.stale = config, Complaint(log.warning, "holders_stale")
        self._now, self._unbilled = 0.0, Complaint(log.error, "source_failed")
        # The GPUs that were at work with no holder in the last observation.
        self.unheld: list[str] = []
        self._unheld = Complaint(log.warning, "gpus_unheld")
        self._exporters: dict[str, Device[list[Series]]] = {}
        self._bmc: BmcReader | None = None
        self._chassis: Device[ChassisReading] | None = None
        self._bmc_gpus: Device[list[GpuReading]] | None = None
        if config.bmc:
            self._bmc = BmcReader(config.bmc)
            self._chassis = Device("BMC", partial(self._bmc.chassis, with_power=not config.pdu))
            if config.gpus.may_be_hidden:
                self._bmc_gpus = Device("BMC GPUs", partial(self._bmc.gpus, config.gpus.may_be_hidden))
        self._gpus = self._gpu_source()
        self._bus = Device("PCI bus", read_bus) if config.on_market and config.gpus.may_be_hidden else None
        self._host = Host(
            config.machine, config.deployment, config.gpus.uuids, self._bmc, self._exporter, memory
        )
        read = config.holders.reader(self._host)
        self._holders = Device("Leases", lambda: read(self._now))
        self._pdus = [Device(f"PDU {n}", partial(_outlet_watts, pdu)) for n, pdu in enumerate(config.pdu, 1)]

    def observe(self, now: float) -> Observation:
        self._ask_all(now)
        holders, chassis = self._holder_ids(), _or_null(self._chassis)
        seen = self._observe_gpus()
        self.unheld = self._busy_and_unheld(holders or (), seen.gpus)
        if self.unheld:
            self._unheld.make(_unheld_warning(self.unheld))
        elif seen.gpus is not None:
            self._unheld.settle("No GPU is busy without a holder.")
        if self._config.gpus.source == "simulated":
            return seen._replace(holders=holders, watts=simulated_watts(seen.gpus or ()))
        return seen._replace(
            holders=holders,
            watts=self._pdu_watts() if self._pdus else chassis.watts if chassis else None,
            power_source="pdu" if self._pdus else "bmc",
            intrusion=chassis.intrusion if chassis else None,
        )

    def holders(self, now: float) -> Mapping[str, Holder]:
        """The holder of each held GPU, by UUID. It raises if they are not known."""
        self._ask(now, self._holders)
        return self._holders.answer()

    def examine(self, now: float) -> Iterator[Finding]:
        """One finding for the holder source and for each device."""
        self._ask_all(now)
        yield _finding(self._holders, self._judge_holders)
        if self._gpus:
            yield _finding(self._gpus, self._judge_gpus)
        for pdu in self._pdus:
            yield _finding(pdu, "{:g} W.".format)
        if self._chassis:
            yield _finding(self._chassis, self._judge_chassis)
        if self._bmc_gpus:
            yield _finding(self._bmc_gpus, self._judge_bmc_gpus)
        if self._config.on_market:
            yield examine("Earning", self._judge_earning)
        if not self._config.has_power_source:
            yield Finding("Power", "warning", "No energy is recorded. Add a [[pdu]] or a [bmc] table.")

    def close(self) -> None:
        if self._bmc:
            self._bmc.close()

    def _ask_all(self, now: float) -> None:
        self._ask(now, self._holders, self._gpus, self._bus, self._chassis, self._bmc_gpus, *self._pdus)

    def _observe_gpus(self) -> Observation:
        settings, gpus, bus = self._config.gpus, _or_null(self._gpus), _or_null(self._bus)
        readings = {gpu.uuid: gpu for gpu in _or_null(self._bmc_gpus) or ()}
        in_a_vm = {*settings.may_be_hidden} - {gpu.uuid.lower() for gpu in gpus or ()}
        present = on_bus(in_a_vm, settings.pci, bus or ())
        if bus is not None:
            # The BMC may be slow to notice a GPU that has fallen off.
            readings |= {uuid: GpuReading(uuid, health="missing") for uuid in settings.pci.keys() - present}
        hidden = [readings.get(uuid, GpuReading(uuid)) for uuid in settings.may_be_hidden]
        return Observation(
            None, gpus, None, passed_through=hidden, on_market=self._config.on_market, on_bus=present
        )

    def _ask(self, now: float, *devices: Device[Any] | None) -> None:
        self._now = now
        for device in filter(None, (*self._exporters.values(), *devices)):
            device.ask(self._config.holders.read_seconds if device is self._holders else _READ_SECONDS)

    def _pdu_watts(self) -> float | None:
        outlets = [watts for pdu in self._pdus if (watts := _or_null(pdu)) is not None]
        # A sum with an outlet missing would understate the machine.
        return sum(outlets) if len(outlets) == len(self._pdus) else None

    def _holder_ids(self) -> dict[str, bytes] | None:
        holders: Mapping[str, Holder] | None
        try:
            holders = self._holders.answer()
            self.stale.settle("The holder source answers again.")
        except SledgerError as error:
            holders = self._config.holders.last_seen(self._host, self._now)
            if holders is None:
                self._unbilled.make(
                    f"No sample this minute, so nothing is billed. The holder source: {error}"
                )
                return None
            self.stale.make(f"It counts the bookings that it last saw, and misses any new one. {error}")
        if warning := self._strangers(holders):
            self._holders.trouble.make(warning)
        return {uuid: holder.id for uuid, holder in holders.items()}

    def _gpu_source(self) -> Device[list[GpuReading]] | None:
        if self._config.gpus.source == "nvml":
            # Only then, to keep other meters small.
            from sledger.devices.nvml import read_nvml

            return Device("GPUs", read_nvml)
        if self._config.gpus.source == "simulated":
            return Device("GPUs", lambda: simulated_readings(self._config.gpus.uuids, self._now))
        if self._config.gpus.source in ("dcgm", "amd"):
            page = self._exporter(None)
            return Device("GPUs", lambda: gpu_readings(page()))
        return None

    def _exporter(self, url: str | None) -> Callable[[], list[Series]]:
        """One scrape serves both the readings and the holders."""
        url = url or self._config.gpus.exporter_url
        return self._exporters.setdefault(metrics_url(url), Device("Exporter", partial(scrape, url))).answer

    def _strangers(self, holders: Mapping[str, Holder]) -> str | None:
        if strangers := sorted(holders.keys() - set(self._config.gpus.uuids)):
            return f"The holder source names GPUs that are not billed: {strangers[:8]!r}. Check gpus.uuids."
        return None

    def _busy_and_unheld(self, held: Collection[str], readings: Iterable[GpuReading] | None) -> list[str]:
        busy = {gpu.uuid.lower() for gpu in readings or () if gpu.is_busy}.difference(held)
        with suppress(SledgerError):
            busy.difference_update(self._config.holders.skipped(self._host))
        return [uuid for uuid in self._config.gpus.uuids if uuid in busy]

    def _judge_holders(self, holders: Mapping[str, Holder]) -> str:
        if warning := self._strangers(holders) or self._config.holders.caution():
            raise Caution(warning)
        if unheld := self._busy_and_unheld(holders, _or_null(self._gpus)):
            raise Caution(_unheld_warning(unheld))
        return f"{len(holders)} of {len(self._config.gpus.uuids)} GPUs are held."

    def _judge_gpus(self, readings: list[GpuReading]) -> str:
        gpus = self._config.gpus
        seen = {gpu.uuid.lower(): gpu for gpu in readings if gpu.uuid.lower() in gpus.uuids}
        if missing := [uuid for uuid in gpus.uuids if uuid not in seen and uuid not in gpus.passed_through]:
            raise UnreachableError(
                f"{gpus.source} does not list {', '.join(missing)}. Compare gpus.uuids with "
                f"`sledger probe {gpus.source}`, and list a GPU that is in a VM in gpus.passed_through."
            )
        if faulty := [uuid for uuid, gpu in seen.items() if health_of(gpu) == "fault"]:
            raise Caution(f"{', '.join(faulty)} reports a fault. Reset or replace it.")
        unknown = {
            "health": [uuid for uuid, gpu in seen.items() if health_of(gpu) is None],
            "power": [uuid for uuid, gpu in seen.items() if gpu.watts is None and gpu.millijoules is None],
        }
        if lacks := [f"no {name} for {', '.join(uuids)}" for name, uuids in unknown.items() if uuids]:
            raise Caution(
                f"{gpus.source} gives {' and '.join(lacks)}, which is recorded as unknown. "
                "If it is an exporter, turn on its metrics of power and of ECC errors."
            )
        return f"{gpus.source} lists {len(seen)} of {len(gpus.uuids)} GPUs."

    def _judge_earning(self) -> str:
        seen, uuids = self._observe_gpus(), self._config.gpus.uuids
        gpus = GpuTracker(uuids).sample(seen.gpus, self._now, seen.passed_through)
        unseen = [uuid for uuid, gpu in zip(uuids, gpus, strict=True) if not seen.counts(uuid, gpu)]
        if not unseen:
            return f"It sees all {len(uuids)} GPUs, so their bookings are paid."
        cure = (
            "Mend a faulty GPU. Set gpus.source for one that the host's driver has. For one that is bound to "
            "vfio, list it in gpus.passed_through, and give its address from `lspci -D` in gpus.pci."
        )
        if len(unseen) == len(uuids):
            raise UnreachableError(f"It sees no working GPU, so it would earn nothing on the market. {cure}")
        raise Caution(
            f"It does not see {', '.join(unseen)} working, and the market pays only if it does. {cure}"
        )

    def _judge_chassis(self, chassis: ChassisReading) -> str:
        if not self._pdus and chassis.watts is None:
            raise UnreachableError(
                "It gives no power. Set bmc.chassis to the server's chassis, bmc.power to the resource with "
                "its watts or bmc.power_property to a vendor's own property, or add a [[pdu]]."
            )
        if chassis.intrusion:
            raise Caution("The chassis has been opened. Inspect the seal, then re-arm the sensor.")
        if chassis.health not in (None, "OK"):
            raise Caution(f"The chassis's health is {chassis.health}. See the BMC's event log.")
        return "It answered." if self._pdus else f"{chassis.watts:g} W, from {chassis.power}."

    def _judge_bmc_gpus(self, readings: list[GpuReading]) -> str:
        if unmatched := sorted(set(self._config.gpus.may_be_hidden) - {gpu.uuid for gpu in readings}):
            raise Caution(
                f"{', '.join(unmatched)} will have null readings in a VM. "
                "Find the resources with `sledger probe redfish`, and give them in [bmc.gpus]."
            )
        return f"It has all {len(readings)} GPUs that may be in a VM."


def _unheld_warning(uuids: list[str]) -> str:
    return (
        f"Busy with no holder, and so not billed: {', '.join(uuids)}. Compare `sledger probe holders` with "
        "the scheduler. An exporter drops its pod labels when it cannot reach the kubelet."
    )


def _outlet_watts(pdu: Pdu) -> float:
    if (watts := read_pdu(pdu)) is None:
        raise UnreachableError(
            f"{pdu.address} has no reading for an outlet. Check its number with `sledger probe pdu`."
        )
    return watts


def _or_null(device: Device[T] | None) -> T | None:
    if device is None:
        return None
    try:
        return device.answer()
    except SledgerError as error:
        device.trouble.make(f"{device.name}: {error}")
        return None


def _finding(device: Device[T], judge: Callable[[T], str]) -> Finding:
    return examine(device.name, lambda: judge(device.answer()))
