"""A controller's jobs and nodes, from what `scontrol` prints."""

import re
import subprocess
from dataclasses import dataclass

from sledger.devices.slurm.cluster import Allocation, Node
from sledger.errors import InputError, UnreachableError

_SECONDS = 30

# A job's name and comment are printed as typed, line breaks included. So a job is taken to start after
# the first of these and to end before the second, at lines that Slurm writes itself.
_JOB = re.compile(r"^ +Priority=\S+ Nice=\S+ Account=(?>(.*) QOS=).*\n +JobState=(\S+)", re.MULTILINE)
_JOB_END = re.compile(r"^ +MinCPUsNode=", re.MULTILINE)
_ALLOCATION = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES(?:_IDX)?=(\S*)", re.MULTILINE)


@dataclass(frozen=True)
class Scontrol:
    program: str

    def allocations(self) -> list[Allocation]:
        text = self._show("job")
        if not text.startswith(("JobId=", "No jobs in the system")):
            raise UnreachableError(f"{self.program} printed no list of jobs. Check that it is Slurm's.")
        parts = _JOB.split(text)
        return [
            Allocation("" if account == "(null)" else account.strip(), state == "RUNNING", hosts, gres)
            for account, state, rest in zip(parts[1::3], parts[2::3], parts[3::3], strict=True)
            for hosts, gres in _ALLOCATION.findall(_JOB_END.split(rest, maxsplit=1)[0])
        ]

    def nodes(self) -> dict[str, Node]:
        parts = re.split(r"^NodeName=(\S+)", self._show("node"), flags=re.MULTILINE)
        if len(parts) == 1:
            raise UnreachableError(f"{self.program} printed no nodes. Check that this user may see them.")
        return {
            name: Node(_field("Gres", rest), _field("GresUsed", rest))
            for name, rest in zip(parts[1::2], parts[2::2], strict=True)
        }

    def _show(self, what: str) -> str:
        command = [self.program, "--all", "--details", "show", what]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise UnreachableError(
                f"{self.program} took more than {_SECONDS} s. Try `scontrol ping`."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.program}: cannot run it: {error.strerror}. Set `scontrol` to its full path."
            ) from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[-200:]
            raise UnreachableError(f"{self.program} failed: {said!r}. Try `scontrol ping`.")
        return done.stdout.decode(errors="replace")


def _field(name: str, node: str) -> str:
    match = re.search(rf"^ +{name}=(\S*)", node, re.MULTILINE)
    return match[1] if match else ""
