"""From a resource's facts to the spans in which it had one shape and one name."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

from sledger.allocations.facts import (
    FOR_EVER,
    KEPT_WHILE_STOPPED,
    RESERVED,
    UNITS,
    WHOLE,
    Fact,
    Kind,
    default_profile,
    format_time,
    number,
    unit_of,
)

_RELEASE = "release"
_ORDER = {kind: place for place, kind in enumerate((_RELEASE, *Kind))}
# These may be given several times.
_ESTIMATES = (Kind.SCHEDULE, Kind.TERMINATE, Kind.DEADLINE)


class ContradictionError(Exception):
    """Two facts that cannot both be true. It is found whichever of them came first."""

    def __init__(self, what: str, one: Fact, other: Fact) -> None:
        self.what = what
        self.earlier, self.later = sorted((one, other), key=lambda fact: (fact.import_id, fact.line))


def _standing_intervals(facts: Sequence[Fact]) -> list[Fact]:
    """In order. One that was still running gives way to its later version, which has an end."""
    intervals = [fact for fact in facts if fact.kind == Kind.INTERVAL]
    if len(intervals) > 1:
        ended = {(fact.time, repr(fact.body)) for fact in intervals if fact.until != FOR_EVER}
        intervals = [
            fact for fact in intervals if fact.until != FOR_EVER or (fact.time, repr(fact.body)) not in ended
        ]
    return [fact for fact in intervals if fact.time < fact.until]


def require_consistent(facts: Sequence[Fact]) -> None:
    """`facts` are of one series, in order of time."""
    if len(facts) == 1:
        return
    intervals = _standing_intervals(facts)
    for one, other in pairwise(intervals):
        if one.time == other.time:
            raise ContradictionError(_two_shapes(one), one, other)
        if one.until > other.time:
            why = ", since the first has no end" if one.until == FOR_EVER else ""
            raise ContradictionError(
                f"two of its intervals overlap at {format_time(other.time)}{why}", one, other
            )
    _require_one_shape([fact for fact in facts if fact.kind == Kind.SCHEDULE])

    events = [fact for fact in facts if fact.kind != Kind.INTERVAL and fact.kind not in _ESTIMATES]
    for (time, kind), alike in groupby(sorted(events, key=_instant), _instant):
        for one, other in pairwise(alike):
            if _said(one) != _said(other):
                raise ContradictionError(
                    f"it has two different {kind} events at {format_time(time)}", one, other
                )
    for bound in events:
        if bound.kind in (Kind.CREATE, Kind.DELETE):
            for fact in (*events, *intervals):
                _require_within(bound, fact)
        for interval in intervals if "tenant" in bound.body else ():
            if (
                interval.time < bound.time <= interval.until
                and interval.body["tenant"] != bound.body["tenant"]
            ):
                raise ContradictionError("it has two tenants", interval, bound)


def _require_one_shape(sightings: Sequence[Fact]) -> None:
    for one, other in pairwise(sorted(sightings, key=lambda fact: fact.body["resizedAt"])):
        if one.body["resizedAt"] == other.body["resizedAt"] and any(
            one.body.get(meter) != other.body.get(meter) for meter in UNITS
        ):
            raise ContradictionError(
                "it was resized, and only kubectl's --show-managed-fields says when", one, other
            )


def _require_within(bound: Fact, fact: Fact) -> None:
    when = format_time(bound.time)
    if fact.kind == bound.kind and fact.time != bound.time:
        raise ContradictionError(f"it is {bound.kind}d twice, and an id is never used again", bound, fact)
    if bound.kind == Kind.DELETE:
        if bound.time < (fact.time if fact.until == FOR_EVER else fact.until):
            raise ContradictionError(f"it has a {fact.kind} after it is deleted at {when}", bound, fact)
    elif fact.time < bound.time:
        raise ContradictionError(f"it has a {fact.kind} before it is created at {when}", bound, fact)
    elif fact.kind == Kind.INTERVAL:
        if fact.time == bound.time and fact.body != bound.body:
            raise ContradictionError(_two_shapes(fact), bound, fact)
    elif fact.body.get("tenant", bound.body["tenant"]) != bound.body["tenant"]:
        raise ContradictionError("it has two tenants", bound, fact)


def _two_shapes(fact: Fact) -> str:
    return f"it has two different intervals from {format_time(fact.time)}"


def _instant(fact: Fact) -> tuple[int, str]:
    return fact.time, fact.kind


def _said(fact: Fact) -> object:
    """After the create, an event may or may not repeat the tenant."""
    return fact.body if fact.kind == Kind.CREATE else fact.body | {"tenant": None}


class State(NamedTuple):
    tenant: str
    tenant_name: str
    name: str
    machine: str
    basis: str
    # JSON: for each thing held, its meter, profile, unit and amount.
    shape: str


class Span(NamedTuple):
    since: int
    until: int
    state: State


def replay(facts: Sequence[Fact], tenants: Mapping[str, Sequence[Fact]]) -> list[Span]:
    """`facts` are of one series, consistent and in order of time. `tenants` has each tenant's own facts."""
    spans: list[Span] = []
    since, current = 0, None
    for time, state in _changes(facts, tenants):
        if state != current:
            if current:
                spans.append(Span(since, time, current))
            since, current = time, state
    return [*spans, Span(since, FOR_EVER, current)] if current else spans


def differences(old: Iterable[Span], new: Iterable[Span]) -> Iterator[tuple[int, int]]:
    """The times in which the two have another state, however each is cut into spans."""
    edges: dict[State, set[int]] = defaultdict(set)
    for since, until, state in chain(old, new):
        edges[state] ^= {since, until}
    for times in map(sorted, edges.values()):
        yield from zip(times[::2], times[1::2], strict=True)


def is_waiting(facts: Sequence[Fact]) -> bool:
    """Its create has not arrived."""
    return not any(fact.kind in (Kind.CREATE, Kind.INTERVAL, Kind.SCHEDULE) for fact in facts)


def _changes(
    facts: Sequence[Fact], tenants: Mapping[str, Sequence[Fact]]
) -> Iterator[tuple[int, State | None]]:
    held: dict[str, Any] = {}
    name, stopped, tenant_names = facts[0].resource_id, False, {}
    for time, at_once in groupby(_steps(facts, tenants), lambda fact: fact.time):
        switches = set()
        for fact in at_once:
            match fact.kind:
                case Kind.RENAME if not fact.resource_id:
                    tenant_names[fact.series] = fact.body["name"]
                case Kind.OFFBOARD:
                    if held.get("tenant") == fact.series and "observed" not in held:
                        held = {}
                case Kind.CREATE | Kind.INTERVAL | Kind.SCHEDULE:
                    held, stopped, name = fact.body, False, fact.body.get("name", name)
                case Kind.RENAME:
                    name = fact.body["name"]
                case Kind.RESIZE:
                    held = held and _resized(held, fact.body)
                case Kind.STOP | Kind.START:
                    switches.add(fact.kind)
                    held = held and held | {key: fact.body[key] for key in fact.body.keys() & {"machine"}}
                case _:
                    held = {}
        # Both at one instant are a restart, in whichever order.
        if len(switches) == 1:
            stopped = Kind.STOP in switches
        yield time, _state(held, name, stopped, tenant_names) if held else None


def _steps(facts: Sequence[Fact], tenants: Mapping[str, Sequence[Fact]]) -> list[Fact]:
    starts = _standing_intervals(facts)
    if sightings := [fact for fact in facts if fact.kind == Kind.SCHEDULE]:
        first_shape = min(sightings, key=lambda fact: fact.body["resizedAt"])
        _, tenant = min((fact.body["unlabelled"], fact.body["tenant"]) for fact in sightings)
        starts.append(sightings[0]._replace(body=first_shape.body | {"tenant": tenant}))
    ends = [fact for kind in (Kind.TERMINATE, Kind.DEADLINE) for fact in facts if fact.kind == kind]
    events = [fact for fact in facts if fact.kind not in (Kind.INTERVAL, *_ESTIMATES)]
    releases = [fact._replace(time=fact.until, kind=_RELEASE) for fact in starts if fact.until != FOR_EVER]
    owners = {fact.body["tenant"] for fact in facts if "tenant" in fact.body}
    steps = [
        *starts,
        *releases,
        *events,
        *ends[:1],
        *(fact for owner in owners for fact in tenants.get(owner, ())),
    ]
    return sorted(steps, key=lambda fact: (fact.time, _ORDER[fact.kind]))


def _resized(held: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    if (gpus := change.get("gpu", {}).get("")) is not None:
        named = sorted(held.get("gpu", {}).keys() - {WHOLE})
        change = change | {"gpu": {named[0] if named else default_profile(number(gpus)): gpus}}
    return held | change | {"tenant": held["tenant"]}


def _state(held: dict[str, Any], name: str, stopped: bool, tenant_names: Mapping[str, str]) -> State | None:
    basis, *shape = held.get("observed", [RESERVED])
    if basis == RESERVED:
        shape = [
            (meter, profile, unit_of(meter, profile), amount)
            for meter in (KEPT_WHILE_STOPPED if stopped else UNITS)
            if meter in held
            for profile, amount in (sorted(held[meter].items()) if meter == "gpu" else [("", held[meter])])
            if amount != "0"
        ]
    tenant = held["tenant"]
    names = tenant, tenant_names.get(tenant, tenant), name, held.get("machine", "")
    return State(*names, basis, json.dumps(shape)) if shape else None
