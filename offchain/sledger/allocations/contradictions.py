"""What cannot all be true. Each is found whichever of its two facts came first."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from sledger.allocations.exact import FOR_EVER, format_time
from sledger.allocations.facts import UNITS, Fact, Kind

# These may be given several times.
ESTIMATES = (Kind.SCHEDULE, Kind.TERMINATE, Kind.DEADLINE)


class ContradictionError(Exception):
    def __init__(self, what: str, one: Fact, other: Fact) -> None:
        self.what = what
        self.earlier, self.later = sorted((one, other), key=lambda fact: (fact.import_id, fact.line))


def standing_intervals(facts: Sequence[Fact]) -> list[Fact]:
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
    intervals = standing_intervals(facts)
    for one, other in pairwise(intervals):
        if one.time == other.time:
            raise ContradictionError(_two_shapes(one), one, other)
        if one.until > other.time:
            why = ", since the first has no end" if one.until == FOR_EVER else ""
            raise ContradictionError(
                f"two of its intervals overlap at {format_time(other.time)}{why}", one, other
            )
    _require_one_shape([fact for fact in facts if fact.kind == Kind.SCHEDULE])

    events = [fact for fact in facts if fact.kind != Kind.INTERVAL and fact.kind not in ESTIMATES]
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
