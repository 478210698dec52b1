"""Kubernetes pods, as kubectl lists or watches them in JSON. A pod counts from scheduling to termination."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from sledger.allocations.facts import SHARE, WHOLE, Fact, Kind, profile_named, spell
from sledger.allocations.readers.records import without_zeros
from sledger.allocations.readers.values import parse_instant, parse_text
from sledger.protocol.codec import explain
from sledger.system.typed import MAX_AMOUNT

_SUFFIXES = {"": Fraction(1)} | {
    suffix: Fraction(1000) ** power for power, suffix in enumerate("num kMGTPE", -3)
}
_SUFFIXES |= {f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)}
_WHOLE_CARDS = ("nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe")


def _quantity(value: object) -> Fraction:
    match = re.fullmatch(
        r"\+?([0-9]{1,20}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})(?:([eE][+-]?[0-9]{1,2})|([numkMGTPE]|[KMGTPE]i))?",
        str(value),
    )
    if not match:
        raise ValueError("write a quantity like 500m or 16Gi")
    if (amount := Fraction(match[1] + (match[2] or "")) * _SUFFIXES[match[3] or ""]) > MAX_AMOUNT:
        raise ValueError("it is above the limit of 10^18")
    return amount


_Text = Annotated[str, AfterValidator(parse_text)]
_Time = Annotated[int | None, BeforeValidator(lambda text: parse_instant(str(text), None) if text else None)]
_Amounts = dict[str, Annotated[Fraction, BeforeValidator(_quantity)]]


class _Object(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class _Resources(_Object):
    requests: _Amounts = {}
    limits: _Amounts = {}

    def reserved(self) -> Counter[str]:
        """A limit with no request is reserved too."""
        return Counter(self.limits | self.requests)


class _Container(_Object):
    resources: _Resources = _Resources()
    restart_policy: str = ""


class _Spec(_Object):
    node_name: str = ""
    containers: list[_Container]
    init_containers: list[_Container] = []
    resources: _Resources = _Resources()
    overhead: _Amounts = {}


class _Condition(_Object):
    type: str
    status: str
    last_transition_time: _Time = None


class _Terminated(_Object):
    finished_at: _Time = None


class _ContainerStatus(_Object):
    state: dict[str, _Terminated] = {}


class _Status(_Object):
    phase: str = ""
    start_time: _Time = None
    conditions: list[_Condition] = []
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []


class _Change(_Object):
    subresource: str = ""
    time: _Time = None


class _Metadata(_Object):
    uid: _Text
    name: _Text
    namespace: _Text
    labels: dict[str, str] = {}
    deletion_timestamp: _Time = None
    managed_fields: list[_Change] = []


class _Pod(_Object):
    metadata: _Metadata
    spec: _Spec
    status: _Status = _Status()


def is_kubernetes(document: Mapping[str, Any]) -> bool:
    return "apiVersion" in document or any(
        isinstance(document.get(key), dict | list) for key in ("items", "object", "spec")
    )


def read_pods(document: Mapping[str, Any], tenant_label: str | None) -> Iterator[Fact]:
    """Of a pod, a list, or a watch's event. Raises ValueError."""
    if document.get("type") == "ERROR":
        raise ValueError("the watch failed here; remove this event, and import a new listing too")
    items = document.get("items")
    for item in items if isinstance(items, list) else [document.get("object", document)]:
        if document.get("type") == "BOOKMARK":
            continue
        if isinstance(item, dict) and item.get("kind", "Pod") != "Pod":
            raise ValueError(f"it has a {str(item['kind'])[:40]!r}; list only pods")
        try:
            pod = _Pod.model_validate(item)
        except ValidationError as error:
            raise ValueError(str(explain(error, _described(item))).partition("\n")[0]) from None
        yield from _facts(pod, tenant_label, is_deleted=document.get("type") == "DELETED")


def _described(item: Any) -> str:
    """A listing may be all on one line."""
    match item:
        case {"metadata": {"name": str(name)}}:
            return f"the pod {name[:80]!r}"
    return "the pod"


def _facts(pod: _Pod, tenant_label: str | None, *, is_deleted: bool) -> Iterator[Fact]:
    about, status = pod.metadata, pod.status
    scheduled = [
        each.last_transition_time
        for each in status.conditions
        if (each.type, each.status) == ("PodScheduled", "True")
    ]
    # A pod that its node refused may have lost its conditions.
    start = next(filter(None, (*scheduled, status.start_time)), None)
    if start is None:
        return
    label, node, shape = about.labels.get(tenant_label or ""), pod.spec.node_name, _shape(_reserved(pod.spec))
    names = {"tenant": parse_text(label or about.namespace), "name": about.name} | (
        {"machine": parse_text(node)} if node else {}
    )
    resized = max(
        (each.time or 0 for each in about.managed_fields if each.subresource == "resize"), default=0
    )
    seen = {"resizedAt": resized if resized > start else 0, "unlabelled": not label}
    yield Fact(about.uid, "", start, Kind.SCHEDULE, names | without_zeros(shape) | seen)
    if resized > start:
        yield Fact(about.uid, "", resized, Kind.RESIZE, shape)
    if ending := _ending(pod, is_deleted=is_deleted):
        yield Fact(about.uid, "", max(start, ending[0]), ending[1], {})


def _ending(pod: _Pod, *, is_deleted: bool) -> tuple[int, Kind] | None:
    status, deadline = pod.status, pod.metadata.deletion_timestamp
    states = [each.state for each in (*status.container_statuses, *status.init_container_statuses)]
    # One that is running, or that an eviction lost track of, has no time.
    finished = [
        state.get("terminated", _Terminated()).finished_at or 0 for state in states if "waiting" not in state
    ]
    is_over = status.phase in ("Succeeded", "Failed")
    if finished and all(finished) and (is_over or (is_deleted and len(finished) == len(states))):
        return max(finished), Kind.TERMINATE
    if deadline and not is_over:
        return deadline, Kind.DEADLINE
    last_seen = max([0, *finished, *(each.last_transition_time or 0 for each in status.conditions)])
    return (last_seen, Kind.DEADLINE) if is_over or is_deleted else None


def _reserved(spec: _Spec) -> Counter[str]:
    """As the scheduler counts it: init containers run one at a time, and sidecars go on running."""
    sidecars: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += container.resources.reserved()
        else:
            starting |= sidecars + container.resources.reserved()
    running = sum((container.resources.reserved() for container in spec.containers), sidecars)
    return Counter({**(running | starting), **spec.resources.requests}) + Counter(spec.overhead)


def _shape(reserved: Counter[str]) -> dict[str, Any]:
    gpus: Counter[str] = Counter()
    for name, amount in reserved.items():
        if name in _WHOLE_CARDS:
            gpus[WHOLE] += amount
        elif name.startswith("nvidia.com/mig-") or name == "nvidia.com/gpu.shared":
            gpus[
                SHARE if name.endswith("gpu.shared") else profile_named(parse_text(name.partition("/")[2]))
            ] += amount
    return {
        "gpu": {profile: spell(Fraction(amount)) for profile, amount in gpus.items()},
        "vcpu": spell(Fraction(reserved["cpu"])),
        "memory": spell(Fraction(reserved["memory"]) / 2**30),
        "storage": spell(Fraction(reserved["ephemeral-storage"]) / 2**30),
    }
