"""Reads a machine's devices side by side, so that one that fails or hangs costs only its own reading.

A reader is imported where it is configured, to keep the meter small.
"""

import logging
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from threading import Thread
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from sledger.chain.deployment import read_deployment
from sledger.devices.gpus import GpuReading, health_of
from sledger.devices.pdu import Pdu, read_pdu
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.holders.file import holder_id, read_holders
from sledger.holders.market import MarketTable
from sledger.meter.config import MeterConfig
from sledger.meter.sampler import Observation
from sledger.system.health import Caution, Finding, examine
from sledger.system.secrets import read_secret

log = logging.getLogger(__name__)

T = TypeVar("T")


class Device(Generic[T]):
    """It has one thread at most, however long it hangs."""

    def __init__(self, name: str, read: Callable[[], T]) -> None:
        self.name = name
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
            log.exception("%s could not be read.", self.name)
            answer.set_exception(
                UnreachableError(f"Reading it failed ({type(error).__name__}). See the log.")
            )


if TYPE_CHECKING:
    from prometheus_client.samples import Sample

    from sledger.devices.bmc import BmcReader, ChassisReading

_READ_SECONDS = 20


class Holder(NamedTuple):
    """The Slurm relay and the market give no account."""

    id: bytes
    account: str | None = None


class Sources:
    def __init__(self, config: MeterConfig) -> None:
        self._config = config
        self._holder_key = read_secret(config.holders.key_file) if config.holders.key_file else b""
        self._now = 0.0
        self._exporters: dict[str, Device[list[Sample]]] = {}
        self._bmc: BmcReader | None = None
        self._chassis: Device[ChassisReading] | None = None
        self._bmc_gpus: Device[list[GpuReading]] | None = None
        if config.bmc:
            from sledger.devices import bmc

            self._bmc = bmc.BmcReader(config.bmc)
            self._chassis = Device("BMC", partial(self._bmc.chassis, with_power=not config.pdu))
            if config.gpus.may_be_hidden:
                self._bmc_gpus = Device("BMC GPUs", partial(self._bmc.gpus, config.gpus.may_be_hidden))
        self._gpus = self._gpu_source()
        self._leases = Device("Leases", self._lease_source())
        self._pdus = [Device(f"PDU {n}", partial(_outlet_watts, pdu)) for n, pdu in enumerate(config.pdu, 1)]

    def observe(self, now: float) -> Observation:
        self._ask(now, self._leases, self._gpus, self._chassis, self._bmc_gpus, *self._pdus)
        holders, gpus, chassis = self._holder_ids(), _or_null(self._gpus), _or_null(self._chassis)
        from_bmc = {gpu.uuid: gpu for gpu in _or_null(self._bmc_gpus) or ()}
        hidden = [from_bmc.get(uuid, GpuReading(uuid)) for uuid in self._config.gpus.may_be_hidden]
        return Observation(
            holders,
            gpus,
            watts=self._pdu_watts() if self._pdus else chassis.watts if chassis else None,
            power_source="pdu" if self._pdus else "bmc",
            intrusion=chassis.intrusion if chassis else None,
            passed_through=hidden,
            bills_faults=self._config.holders.source != "market",
        )

    def holders(self, now: float) -> Mapping[str, Holder]:
        """The holder of each held GPU, by UUID. It raises if the lease state is not known."""
        self._ask(now, self._leases)
        return self._leases.answer()

    def examine(self, now: float) -> Iterator[Finding]:
        """One finding for the lease source and for each device."""
        self._ask(now, self._leases, self._gpus, self._chassis, self._bmc_gpus, *self._pdus)
        yield _finding(self._leases, self._judge_leases)
        if self._gpus:
            yield _finding(self._gpus, self._judge_gpus)
        for pdu in self._pdus:
            yield _finding(pdu, "{:g} W.".format)
        if self._chassis:
            yield _finding(self._chassis, self._judge_chassis)
        if self._bmc_gpus:
            yield _finding(self._bmc_gpus, self._judge_bmc_gpus)
        if not self._config.has_power_source:
            yield Finding("Power", "warning", "No energy is recorded. Add a [[pdu]] or a [bmc] table.")

    def close(self) -> None:
        if self._bmc:
            self._bmc.close()

    def _ask(self, now: float, *devices: Device[Any] | None) -> None:
        self._now = now
        for device in filter(None, (*self._exporters.values(), *devices)):
            device.ask(_READ_SECONDS)

    def _pdu_watts(self) -> float | None:
        outlets = [watts for pdu in self._pdus if (watts := _or_null(pdu)) is not None]
        # A sum with an outlet missing would understate the sled.
        return sum(outlets) if len(outlets) == len(self._pdus) else None

    def _holder_ids(self) -> dict[str, bytes] | None:
        try:
            holders = self._leases.answer()
        except SledgerError as error:
            log.error("No sample this minute, so nothing is billed. The lease source: %s", error)
            return None
        if warning := self._strangers(holders):
            log.warning("%s", warning)
        return {uuid: holder.id for uuid, holder in holders.items()}

    def _gpu_source(self) -> Device[list[GpuReading]] | None:
        gpus = self._config.gpus
        if gpus.source == "nvml":
            from sledger.devices.nvml import read_nvml

            return Device("GPUs", read_nvml)
        if gpus.source == "dcgm":
            from sledger.devices.dcgm import gpu_readings

            exporter = self._exporter(gpus.url)
            return Device("GPUs", lambda: gpu_readings(exporter.answer()))
        return None

    def _exporter(self, url: str) -> "Device[list[Sample]]":
        """One scrape serves both the readings and the holders."""
        from sledger.devices.dcgm import metrics_url, scrape

        return self._exporters.setdefault(metrics_url(url), Device("dcgm-exporter", partial(scrape, url)))

    def _lease_source(self) -> Callable[[], Mapping[str, Holder]]:
        table, uuids, bmc = self._config.holders, self._config.gpus.uuids, self._bmc
        if path := table.file:
            return lambda: self._hashed(read_holders(path, self._now, table.max_age_seconds))
        if table.rpc:
            market = self._market_table(table.rpc)
            return lambda: {uuid: Holder(ref) for uuid, ref in market.holders(self._now).items()}
        if bmc and (keys := table.property):
            return lambda: self._hashed(bmc.accounts(uuids, keys, table.resource))
        if table.source == "slurm" and table.url:
            from sledger.holders.slurm import node_holders

            node = table.node or socket.gethostname().partition(".")[0]
            ask = partial(node_holders, table.url, node, self._holder_key, table.gpu_order or ("minor",))
            return lambda: {uuid: Holder(holder) for uuid, holder in ask().items()}
        from sledger.holders.kubernetes import namespaces

        exporter = self._exporter(table.url or self._config.gpus.url)
        read = partial(namespaces, uuids=uuids, trust_idle=table.trust_idle, skip_shared=table.skip_shared)
        return lambda: self._hashed(read(exporter.answer()))

    def _market_table(self, urls: Sequence[str]) -> MarketTable:
        config = self._config
        market = read_deployment(config.deployment).contracts.get("Market")
        if market is None:
            raise InputError(
                f"{config.deployment}: contracts.Market: it is missing; use the file that has the market"
            )
        return MarketTable(urls, market, config.machine, config.gpus.uuids, config.holders.max_age_seconds)

    def _hashed(self, accounts: Mapping[str, str]) -> dict[str, Holder]:
        return {
            uuid: Holder(holder_id(self._holder_key, account), account)
            for uuid, account in accounts.items()
            if account and account not in self._config.holders.free
        }

    def _strangers(self, holders: Mapping[str, Holder]) -> str | None:
        if strangers := sorted(holders.keys() - set(self._config.gpus.uuids)):
            return f"The lease source names GPUs that are not billed: {strangers[:8]!r}. Check gpus.uuids."
        return None

    def _judge_leases(self, holders: Mapping[str, Holder]) -> str:
        table = self._config.holders
        if warning := self._strangers(holders):
            raise Caution(warning)
        if table.source == "slurm" and not table.gpu_order:
            from sledger.holders.slurm import driver_order

            if driver_order("minor") != driver_order("pci"):
                raise Caution(
                    "The GPUs' minor numbers are not in PCI order. Set holders.gpu_order to "
                    '"pci" if gres.conf has AutoDetect=nvml, and to "minor" if it lists the files.'
                )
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
        return f"{gpus.source} lists {len(seen)} of {len(gpus.uuids)} GPUs."

    def _judge_chassis(self, chassis: "ChassisReading") -> str:
        if not self._pdus and chassis.watts is None:
            raise UnreachableError(
                "It gives no power. Set bmc.power to the sensor that does, or add a [[pdu]]."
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
        log.warning("%s: %s", device.name, error)
        return None


def _finding(device: Device[T], judge: Callable[[T], str]) -> Finding:
    return examine(device.name, lambda: judge(device.answer()))
