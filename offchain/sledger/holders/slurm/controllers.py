"""A Slurm controller's jobs and hosts, from what `scontrol` prints or from slurmrestd."""

import re
import subprocess
from dataclasses import dataclass
from typing import Annotated, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from sledger.devices.endpoint import Endpoint, header_token
from sledger.errors import InputError, UnreachableError
from sledger.holders.slurm.cluster import Allocation, Node, expand_hosts
from sledger.protocol.codec import decode
from sledger.system.config import RelativePath
from sledger.system.files import MIB
from sledger.system.http import Reply, origin
from sledger.system.secrets import read_password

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
            Allocation(
                "" if account == "(null)" else account.strip(),
                state == "RUNNING",
                hosts,
                gres,
                state == "SUSPENDED",
            )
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


_LIMIT = 512 * MIB
# Those of Slurm 27.05 back to 21.08.
_VERSIONS = [f"v0.0.{number}" for number in range(47, 36, -1)]
# Flags that can stand beside RUNNING, and that scontrol prints in its place.
_NOT_AT_WORK = {"COMPLETING", "CONFIGURING", "STAGE_OUT", "STOPPED"}


@dataclass(frozen=True)
class _Job:
    # One word before API v0.0.40.
    job_state: list[str] | str
    account: str | None = None
    nodes: str | None = None
    gres_detail: list[str] | None = None


@dataclass(frozen=True)
class _Node:
    name: str
    gres: str | None
    gres_used: str | None


@dataclass(frozen=True)
class _Jobs:
    jobs: list[_Job]
    errors: tuple[object, ...] = ()


@dataclass(frozen=True)
class _Nodes:
    nodes: list[_Node]
    errors: tuple[object, ...] = ()


_List = TypeVar("_List", _Jobs, _Nodes)


class Slurmrestd(Endpoint):
    """The `[slurmrestd]` table."""

    #: A file that holds what `scontrol token` prints. It is read each minute, so renew it in place.
    token_file: RelativePath
    #: The Slurm user that the token belongs to.
    user: Annotated[str, Field(pattern=r"^[!-~]+$")] | None = None
    _version: str | None = None

    @model_validator(mode="after")
    def _check_url(self) -> Self:
        self.refuse_clear_text("token")
        return self

    def allocations(self) -> list[Allocation]:
        return [allocation for job in self._get("jobs", _Jobs).jobs for allocation in _allocations(job)]

    def nodes(self) -> dict[str, Node]:
        nodes = self._get("nodes", _Nodes).nodes
        return {node.name: Node(node.gres or "", node.gres_used or "") for node in nodes}

    def _get(self, name: str, shape: type[_List]) -> _List:
        # Read each time, since tokens expire. `scontrol token` prints the prefix.
        token = read_password(self.token_file).strip().removeprefix("SLURM_JWT=")
        headers = {"X-SLURM-USER-TOKEN": header_token(token, self.token_file)}
        if self.user:
            headers["X-SLURM-USER-NAME"] = self.user
        reply = self._ask(name, headers)
        if reply.status != 200:
            raise UnreachableError(
                f"{origin(self.url)} answered HTTP {reply.status}. "
                f"Check that the token in {self.token_file} has not expired, and see slurmrestd's log."
            )
        answer = decode(shape, reply.body, f"The {name} from {origin(self.url)}")
        if answer.errors:
            raise UnreachableError(f"{origin(self.url)} reported errors with its {name}. See its log.")
        return answer

    def _ask(self, name: str, headers: dict[str, str]) -> Reply:
        """Each release of Slurm drops a version of the API, so one that is gone gives way to the newest."""
        base, _, named = f"{urlsplit(self.url).path.rstrip('/')}/".partition("/slurm/")
        for version in dict.fromkeys(filter(None, (self._version, named.strip("/"), *_VERSIONS))):
            path = f"{base.rstrip('/')}/slurm/{version}/{name}"
            reply = self.send(path, headers=headers, limit=_LIMIT, seconds=_SECONDS)
            if reply.status != 404:
                self._version = version if reply.status == 200 else None
                return reply
        raise UnreachableError(
            f"{origin(self.url)} serves none of Slurm's API versions {_VERSIONS[-1]} to {_VERSIONS[0]}. "
            "Check that `url` is slurmrestd's address, and end it with /slurm/VERSION for a newer one."
        )


def _allocations(job: _Job) -> list[Allocation]:
    states = {job.job_state} if isinstance(job.job_state, str) else set(job.job_state)
    running = "RUNNING" in states and not states & _NOT_AT_WORK
    try:
        pairs = list(zip(expand_hosts(job.nodes or ""), job.gres_detail or (), strict=True))
    except ValueError:
        # It has no GRES, or else its nodes have GPUs in use that nothing explains.
        return []
    return [Allocation((job.account or "").strip(), running, host, gres) for host, gres in pairs]
