"""From a controller's jobs and hosts, in Slurm's notation, to each host's holders."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

# A few characters can stand for many names, and a user can put any in a job's comment.
_MOST_NAMES = 100_000
_MOST_RANGES_IN_A_NAME = 8
_LONGEST_NAME = 253
_MOST_INDEXES = 1024
_SHARING = ("shard", "mps")


class Gres(NamedTuple):
    """The GPUs in a GRES string. `indexes` is None if it only counts them."""

    gpus: int
    indexes: frozenset[int] | None
    shared: bool


def expand_hosts(hostlist: str, most: int = _MOST_NAMES) -> list[str]:
    """In Slurm's order: `a[08-09],b` is a08, a09 and b."""
    hosts: list[str] = []
    for pattern in _split(hostlist):
        names = [""]
        for position, part in enumerate(re.split(r"\[([^\[\]]*)\]", pattern)):
            endings = _numbers(part, most) if position % 2 else [part]
            if (
                "[" in part
                or position > 2 * _MOST_RANGES_IN_A_NAME
                or len(names[-1]) + len(endings[-1]) > _LONGEST_NAME
                or len(hosts) + len(names) * len(endings) > most
            ):
                raise ValueError("a host list is malformed or too long")
            names = [name + ending for name in names for ending in endings]
        hosts += names
    return hosts


def parse_gres(text: str) -> Gres:
    count, shared = 0, False
    indexes: list[int] = []
    for item in _split(text):
        # "(null)" stands where the type would be, if there is none.
        head, _, detail = item.replace(":(null)", "").removesuffix(")").partition("(")
        name, *rest = re.split("[:=]", re.sub("^gres[:/]", "", head))
        stated = int(rest[-1]) if rest and rest[-1].isdecimal() else None
        if name in _SHARING:
            shared |= stated != 0
        elif name == "gpu":
            is_listed = detail.startswith("IDX:") and detail != "IDX:N/A"
            listed = _numbers(detail[4:], _MOST_INDEXES - len(indexes)) if is_listed else []
            indexes += map(int, listed)
            if stated is None:
                stated = int(detail[4:]) if detail.startswith("CNT:") else len(listed) or 1
            if stated < 0:
                raise ValueError("a count of GPUs is negative")
            count += stated
    distinct = frozenset(indexes)
    return Gres(count, distinct if len(distinct) == count else None, shared)


def _split(text: str) -> list[str]:
    """At the commas outside brackets."""
    return re.findall(r"(?:\([^()]*\)|\[[^\[\]]*\]|[^,])+", text.strip())


def _numbers(ranges: str, most: int) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span)
        values = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not match or not values or len(numbers) + len(values) > most:
            raise ValueError("a range of numbers is malformed or too long")
        numbers += (str(value).zfill(len(match[1])) for value in values)
    return numbers


# A job may be on nodes that joined after the list was made. One that names far more is forged.
_MOST_UNLISTED_NODES = 1000


class Allocation(NamedTuple):
    """What one job has on each of some nodes, in Slurm's notation."""

    account: str
    running: bool
    hosts: str
    gres: str
    suspended: bool = False


class Node(NamedTuple):
    gres: str
    gres_used: str


class Controller(Protocol):
    def allocations(self) -> list[Allocation]: ...

    def nodes(self) -> dict[str, Node]: ...


class Held(NamedTuple):
    """How many GPUs Slurm has on a node, and the account on each index that is held."""

    gpus: int
    accounts: dict[int, str]


class Unknown(NamedTuple):
    """The reason names no account, since the relay shows it to anyone."""

    reason: str


def read_cluster(controller: Controller, *, skip_shared: bool = False) -> dict[str, Held | Unknown]:
    """Jobs are believed only where their node agrees: hidden jobs look like none, and text can be forged."""
    before = controller.nodes()
    jobs = _by_node(controller.allocations(), before)

    def states(after: Mapping[str, Node]) -> dict[str, Held | Unknown]:
        return {
            name: _state(jobs[name], node, after.get(name, node), skip_shared)
            for name, node in before.items()
        }

    found = states(before)
    # A job may have started or ended between the two questions.
    return states(controller.nodes()) if _DISAGREE in found.values() else found


_DISAGREE = Unknown(
    "its jobs do not match the GPUs that it has in use. "
    "If Slurm has PrivateData=jobs, run the relay as a Slurm operator"
)


def _by_node(allocations: Sequence[Allocation], nodes: Mapping[str, Node]) -> dict[str, list[Allocation]]:
    jobs = defaultdict(list)
    for allocation in allocations:
        try:
            hosts = expand_hosts(allocation.hosts, most=len(nodes) + _MOST_UNLISTED_NODES)
        except ValueError:
            # If it is a real job, its nodes have GPUs in use that nothing explains.
            continue
        for host in hosts:
            if host in nodes:
                jobs[host].append(allocation)
    return jobs


def _state(jobs: Sequence[Allocation], before: Node, after: Node, skip_shared: bool) -> Held | Unknown:
    try:
        gpus = parse_gres(before.gres).gpus
        used_before, used_after = (parse_gres(node.gres_used).indexes for node in (before, after))
        claims = [(job, parse_gres(job.gres)) for job in jobs]
    except ValueError:
        return Unknown("its GRES cannot be read. Compare `scontrol --details show job` with the manual")
    running = [(job.account, gres) for job, gres in claims if job.running]
    if used_before is None or used_after is None or any(gres.indexes is None for _, gres in running):
        return Unknown("Slurm counts its GPUs without saying which. Give each a File in gres.conf")
    if not skip_shared and any(gres.shared for _, gres in running):
        return Unknown("a job has part of a GPU. Set skip_shared in the relay to leave such GPUs unbilled")

    accounts: dict[int, str] = {}
    # Slurm gives a suspended job's GPUs to no other, so a job that claims one is forged.
    kept = {index: job.account for job, gres in claims if job.suspended for index in gres.indexes or ()}
    for account, gres in running:
        for index in gres.indexes or ():
            if not account:
                return Unknown(f"the job on GPU {index} has no account. Set AccountingStorageEnforce")
            if accounts.setdefault(index, kept.get(index, account)) != account:
                return Unknown(f"two accounts have GPU {index}. Look at its jobs, and at their names")
    explained = {index for _, gres in claims for index in gres.indexes or ()}
    if not used_before & used_after <= explained or not accounts.keys() <= used_before | used_after:
        return _DISAGREE
    return Held(gpus, accounts)
