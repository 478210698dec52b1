"""A machine that is rented out, and the launcher that runs its workspaces."""

import secrets
import time
from pathlib import Path
from threading import Lock

from sledger.errors import SledgerError, UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.provider.config import MachineConfig
from sledger.system.processes import run_program
from sledger.wire.launcher import Guest, Inventory, Launched, Specification

_START_SECONDS, _STOP_SECONDS, _ANSWER_SECONDS = 540, 180, 30
_LOOK_SECONDS = 30
# A guest's kernel keeps some memory out of its own count.
_LEAST_MEMORY_PERCENT = 75


class Machine:
    """`inventory` is None while the launcher's is not known. The launcher runs in `folder`."""

    def __init__(self, config: MachineConfig, folder: Path, *, may_be_simulated: bool) -> None:
        self.config, self.id, self.folder = config, config.id, folder
        self.inventory: Inventory | None = None
        self.next_look, self.is_failing = time.monotonic(), False
        self._may_be_simulated = may_be_simulated
        self._one_look = Lock()

    @property
    def refusal(self) -> str | None:
        """Why it gives no shell, whoever asks."""
        if self.config.trusted_execution:
            return f"{self.id} has a trusted-execution role, and so gives no shells."
        if not self.config.launcher:
            return f"{self.id} has no launcher, and a shell runs only in a virtual machine."
        if self.inventory and self.inventory.simulated and not self._may_be_simulated:
            return f"{self.id} has simulated GPUs, which are offered only on a development chain."
        return None

    @property
    def workspaces(self) -> tuple[Launched, ...]:
        return inventory.workspaces if (inventory := self.inventory) else ()

    def is_running(self, name: str) -> bool:
        return any(each.name == name and each.running for each in self.workspaces)

    def look(self) -> Inventory:
        with self._one_look:
            self.next_look = time.monotonic() + _LOOK_SECONDS
            try:
                self.inventory = decode(Inventory, self._run("status", seconds=_ANSWER_SECONDS), self._origin)
            except SledgerError:
                self.inventory, self.is_failing = None, True
                raise
            self.is_failing = False
            return self.inventory

    def look_soon(self) -> None:
        """In a moment, since a guest that is shutting down closes its shells first."""
        self.next_look = min(self.next_look, time.monotonic() + 2)

    def start(self, name: str, image: str, gpus: tuple[int, ...], *, is_new: bool) -> None:
        """A new guest is destroyed unless it has what was sold."""
        config, count = self.config, len(gpus)
        cores, memory = count * config.cores_per_gpu, count * config.memory_mib_per_gpu
        wanted = encode(Specification(1, image, gpus, cores, memory, config.internet))
        seen = decode(Guest, self._run("start", name, given=wanted, seconds=_START_SECONDS), self._origin)
        has_its_memory = memory * _LEAST_MEMORY_PERCENT // 100 <= seen.memory_mib <= memory
        if is_new and ((seen.gpus, seen.cores) != (count, cores) or not has_its_memory):
            self.stop(name)
            raise UnreachableError(
                f"{self._origin}: the guest sees {seen.gpus} GPUs, {seen.cores} cores and "
                f"{seen.memory_mib} MiB, and should have {count}, {cores} and {memory}."
            )

    def try_shell(self, name: str) -> None:
        one, other = secrets.token_hex(8), secrets.token_hex(8)
        # In two halves, so that an echo of the input does not pass.
        answer = self._run("shell", name, given=f"echo {one}''{other}\n".encode(), seconds=_ANSWER_SECONDS)
        if (one + other).encode() not in answer:
            raise UnreachableError(f"{self._origin}: its shell did not run a command.")

    def stop(self, name: str) -> None:
        self._run("stop", name, seconds=_STOP_SECONDS)

    def command(self, *arguments: str) -> list[str]:
        if not self.config.launcher:
            raise UnreachableError(str(self.refusal))
        return [*self.config.launcher, *arguments]

    @property
    def _origin(self) -> str:
        return f"The launcher of {self.id}"

    def _run(self, *arguments: str, given: bytes = b"", seconds: float) -> bytes:
        try:
            return run_program(self.command(*arguments), given=given, seconds=seconds, folder=self.folder)
        except UnreachableError as error:
            raise UnreachableError(f"{self._origin} failed to {' '.join(arguments)}: {error}") from None
