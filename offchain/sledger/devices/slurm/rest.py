"""A controller's jobs and nodes, from slurmrestd."""

import re
from dataclasses import dataclass
from typing import Annotated, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from sledger.devices.endpoint import Endpoint, header_token, request
from sledger.devices.slurm.cluster import Allocation, Node
from sledger.devices.slurm.notation import expand_hosts
from sledger.errors import UnreachableError
from sledger.protocol.codec import decode
from sledger.system.config import RelativePath
from sledger.system.files import MIB
from sledger.system.http import origin
from sledger.system.secrets import read_password

_LIMIT = 512 * MIB
_SECONDS = 30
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

    token_file: RelativePath
    user: Annotated[str, Field(pattern=r"^[!-~]+$")] | None = None

    @model_validator(mode="after")
    def _check_url(self) -> Self:
        if not re.search(r"/slurm/v[0-9.]+/?$", self.url):
            raise ValueError("end `url` with the API's version, like https://HOST:6820/slurm/v0.0.41")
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
        path = f"{urlsplit(self.url).path.rstrip('/')}/{name}"
        reply = request(self, "GET", path, headers, limit=_LIMIT, seconds=_SECONDS)
        if reply.status != 200:
            raise UnreachableError(
                f"{origin(self.url)} answered HTTP {reply.status}. "
                f"Check that the token in {self.token_file} has not expired, and the API version in `url`."
            )
        answer = decode(shape, reply.body, f"The {name} from {origin(self.url)}")
        if answer.errors:
            raise UnreachableError(f"{origin(self.url)} reported errors with its {name}. See its log.")
        return answer


def _allocations(job: _Job) -> list[Allocation]:
    states = {job.job_state} if isinstance(job.job_state, str) else set(job.job_state)
    running = "RUNNING" in states and not states & _NOT_AT_WORK
    try:
        pairs = list(zip(expand_hosts(job.nodes or ""), job.gres_detail or (), strict=True))
    except ValueError:
        # It has no GRES, or else its nodes have GPUs in use that nothing explains.
        return []
    return [Allocation((job.account or "").strip(), running, host, gres) for host, gres in pairs]
