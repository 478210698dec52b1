"""Reads a machine's devices side by side, so that one that fails or hangs costs only its own reading."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from threading import Thread
from typing import Generic, TypeVar

from sledger.devices.dcgm import read_dcgm
from sledger.devices.holders import holder_id, read_holders
from sledger.devices.nvml import read_nvml
from sledger.devices.pdu import read_pdu
from sledger.errors import SledgerError
from sledger.meter.observation import Observation
from sledger.meter.source_config import SourceConfig
from sledger.system.findings import Finding
from sledger.system.secrets import read_secret

log = logging.getLogger(__name__)

T = TypeVar("T")

_READ_SECONDS = 20


class _Device(Generic[T]):
    """Read on a daemon thread, since a call into a hung driver cannot be cancelled."""

    def __init__(self, name: str, read: Callable[[], T | None]) -> None:
        self._name = name
        self._read = read
        self._thread = Thread()
        self._answer: list[T] = []

    def ask(self) -> None:
        # A new list, so that the late answer to an earlier minute is not taken for this one's.
        self._answer = []
        if not self._thread.is_alive():
            self._thread = Thread(target=self._run, args=(self._answer,), daemon=True)
            self._thread.start()

    def answer(self, deadline: float) -> T | None:
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive():
            log.warning("%s did not answer in %d s.", self._name, _READ_SECONDS)
        return self._answer[0] if self._answer else None

    def _run(self, answer: list[T]) -> None:
        try:
            reading = self._read()
        except SledgerError as error:
            log.warning("%s: %s", self._name, error)
            return
        if reading is None:
            log.warning("%s has no reading. Try `sledger probe` on it.", self._name)
        else:
            answer.append(reading)


class Sources:
    def __init__(self, config: SourceConfig) -> None:
        self._config = config
        self._holder_key = read_secret(config.holders.key_file)
        read_gpus = read_nvml if config.gpus.source == "nvml" else partial(read_dcgm, config.gpus.url)
        self._gpus = _Device("The GPU source", read_gpus)
        self._pdus = [
            _Device(f"PDU {number}", partial(read_pdu, pdu)) for number, pdu in enumerate(config.pdu, 1)
        ]

    def observe(self, now: float) -> Observation:
        deadline = time.monotonic() + _READ_SECONDS
        self._gpus.ask()
        for pdu in self._pdus:
            pdu.ask()
        holders = self._holders(now)
        watts = [watts for pdu in self._pdus if (watts := pdu.answer(deadline)) is not None]
        # A sum with an outlet missing would understate the sled.
        whole = watts and len(watts) == len(self._pdus)
        return Observation(holders, self._gpus.answer(deadline), sum(watts) if whole else None)

    def examine(self, now: float) -> Iterator[Finding]:
        """One finding for the lease source and for each device."""
        seen = self.observe(now)
        readings = {"Lease source": seen.holders, "GPU source": seen.gpus}
        for name, reading in (readings | ({"PDUs": seen.watts} if self._pdus else {})).items():
            if reading is None:
                yield Finding(name, "failed", "It has no reading. The log says why.")
            else:
                yield Finding(name, "passed", "It answered.")

    def close(self) -> None:
        """End whatever stays open between minutes."""

    def _holders(self, now: float) -> dict[str, bytes] | None:
        source = self._config.holders
        try:
            accounts = read_holders(source.file, now, source.max_age_seconds)
        except SledgerError as error:
            log.error("No sample this minute, so nothing is billed. %s", error)
            return None
        if strangers := sorted(accounts.keys() - set(self._config.gpus.uuids)):
            log.warning(
                "%s names GPUs that are not in gpus.uuids and not billed: %r", source.file, strangers[:8]
            )
        return {uuid: holder_id(self._holder_key, account) for uuid, account in accounts.items()}
