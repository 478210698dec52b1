"""A scheduler states the same job or pod again and again, and not always as well. This says what stands."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

from sledger.allocations.facts import FOR_EVER, WHOLE, ContradictionError, Fact, Kind, number, spell

T = TypeVar("T")

# A step that changes what a pod holds, and does not start it.
RESHAPE = "reshape"

_RESIZABLE = ("vcpu", "memory", "storage")
_FIXED = ("name", "machine", "gpu")
_OF_PODS = (Kind.SCHEDULE, Kind.CLAIM, Kind.SEEN, Kind.TERMINATE, Kind.DEADLINE)


def standing_runs(facts: Sequence[Fact]) -> list[Fact]:
    """A job's facts, with an interval for each of its runs.

    Runs never overlap, so statements that do are of one run. One with an end beats one without. Of two with
    ends, the later import stands. It keeps any amount that it does not mention.
    """
    # Format 1 stored jobs as intervals.
    stated = [fact for fact in facts if fact.kind in (Kind.JOB, Kind.INTERVAL)]
    runs: list[Fact] = []
    for fact in sorted(stated, key=_authority, reverse=True):
        same = next((at for at, run in enumerate(runs) if _overlap(run, fact)), None)
        if same is None:
            runs.append(fact._replace(kind=Kind.INTERVAL))
            continue
        run = runs[same]
        if run.import_id == fact.import_id and run.time != fact.time and fact.until != FOR_EVER:
            raise ContradictionError("two of its runs overlap; give sacct the field Cluster", run, fact)
        if run.time == fact.time:
            runs[same] = run._replace(body=_enriched(run.body, fact.body))
    cancelled = [fact.time for fact in facts if fact.kind == Kind.DEADLINE]
    ended = (run._replace(until=_end_of_run(run, cancelled), body=run.body | {"isJob": True}) for run in runs)
    return sorted([*ended, *(fact for fact in facts if fact not in stated)], key=lambda fact: fact.time)


def overruled_runs(facts: Sequence[Fact], imports: Container[int]) -> list[Fact]:
    """The statements of a job's runs that a later one, from those imports, has restated."""
    runs = [fact for fact in facts if fact.kind == Kind.JOB]
    rivals = [run for run in runs if run.import_id in imports]
    return [
        run for run in runs if any(each.import_id > run.import_id and _overlap(each, run) for each in rivals)
    ]


def _enriched(standing: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    gpus = other.get("gpu", {})
    only_lacks_types = standing.get("gpu") == {WHOLE: spell(sum(map(number, gpus.values()), Fraction()))}
    return other | standing | ({"gpu": gpus} if only_lacks_types else {})


def _end_of_run(run: Fact, cancelled: Sequence[int]) -> int:
    if run.until == FOR_EVER:
        return min((time for time in cancelled if time > run.time), default=FOR_EVER)
    # sacct does not say when a job was suspended, so that time comes off its end.
    return max(run.time, run.until - int(run.body.get("suspended", 0)))


def _authority(fact: Fact) -> tuple[bool, int, int, int]:
    has_end = fact.until != FOR_EVER
    return has_end, 0 if has_end else fact.time, fact.import_id, fact.line


def _overlap(one: Fact, other: Fact) -> bool:
    return one.time == other.time or (one.time < other.until and other.time < one.until)


def split_pod(facts: Sequence[Fact]) -> tuple[list[Fact], list[Fact]]:
    """The steps that its sightings give, and the facts that came from elsewhere."""
    sightings = sorted((fact for fact in facts if fact.kind == Kind.SCHEDULE), key=_as_imported)
    # Format 1 stored a resize a second time, as an event.
    repeats = {(Kind.RESIZE, fact.body["resizedAt"]) for fact in sightings}
    others = [fact for fact in facts if fact.kind not in _OF_PODS and (fact.kind, fact.time) not in repeats]
    if not sightings:
        return [], others
    first = min(sightings, key=lambda fact: fact.time)
    end = _end(facts, first.time)
    # Format 1 read less of a pod, so its sightings give way to those of the same size.
    reread = {fact.body["resizedAt"] for fact in sightings if "devices" in fact.body}
    sightings = [each for each in sightings if "devices" in each.body or each.body["resizedAt"] not in reread]
    # No resize changes these, though a tenant can edit an annotation.
    fixed = next((fact.body for fact in sightings if "devices" in fact.body), sightings[0].body)
    sizes, labels, tenants = _sizes(sightings), _labels(sightings), _tenants(sightings)
    claims = _claims(facts) if fixed.get("claims") else []

    def held_at(time: int) -> dict[str, Any]:
        devices = Counter({name: number(amount) for name, amount in fixed.get("devices", {}).items()})
        for claim in (_at(each, time) for each in claims):
            devices.update(
                {name: number(count) / claim.get("sharers", 1) for name, count in claim["devices"].items()}
            )
        return {key: fixed[key] for key in _FIXED if key in fixed} | {
            **_at(sizes, time),
            "tenant": _at(tenants, time),
            "labels": _at(labels, time),
            "devices": {name: spell(Fraction(amount)) for name, amount in devices.items()},
            "unknownClaims": max(0, fixed.get("claims", 0) - len(claims)),
        }

    timelines: list[dict[int, Any]] = [sizes, labels, tenants, *claims]
    changes = {time for timeline in timelines for time in timeline if first.time < time < end}
    return [
        first._replace(body=held_at(first.time), until=FOR_EVER),
        *(first._replace(time=time, kind=RESHAPE, body=held_at(time)) for time in changes),
        *([first._replace(time=end, kind=Kind.TERMINATE)] if end != FOR_EVER else []),
    ], others


def _as_imported(fact: Fact) -> tuple[int, int]:
    return fact.import_id, fact.line


def _at(timeline: dict[int, T], time: int) -> T:
    """The earliest that was seen stands in for the time before it."""
    return timeline[max((since for since in timeline if since <= time), default=min(timeline))]


def _end(facts: Sequence[Fact], start: int) -> int:
    """It is never before the pod was last seen running."""

    def times(*kinds: Kind) -> list[int]:
        return [fact.time for fact in facts if fact.kind in kinds]

    running = max([start, *times(Kind.SEEN)])
    if finishes := [time for time in times(Kind.TERMINATE) if time >= running]:
        return min(finishes)
    if not (estimates := times(Kind.TERMINATE, Kind.DEADLINE)):
        return FOR_EVER
    return min((time for time in estimates if time > running), default=max([running, *times(Kind.DELETE)]))


def _sizes(sightings: Sequence[Fact]) -> dict[int, dict[str, str]]:
    """A resize counts from when it was asked for. One that had to wait counts from when it was seen done."""

    def size(fact: Fact) -> dict[str, str]:
        return {meter: fact.body[meter] for meter in _RESIZABLE if meter in fact.body}

    sized = [fact for fact in sightings if not fact.body.get("unsized")] or sightings[:1]
    timed = [size(fact) for fact in sized if fact.body["resizedAt"]]
    untimed = [fact for fact in sized if not fact.body["resizedAt"]]
    # A listing without managed fields shows a resized pod as if it had always been so.
    untimed = [fact for fact in untimed if size(fact) not in timed] or untimed
    for other in untimed[1:]:
        if size(other) != size(untimed[0]):
            what = "it was resized, and only kubectl's --show-managed-fields says when"
            raise ContradictionError(what, untimed[0], other)
    sizes = {0: size(untimed[0])} if untimed else {}
    waited = {fact.body["resizedAt"] for fact in sightings if fact.body.get("waiting")}
    for fact in sorted(sized, key=lambda fact: not fact.body.get("waiting")):
        if asked := fact.body["resizedAt"]:
            was_late = asked in waited and not fact.body.get("waiting")
            sizes[fact.body.get("changedAt", asked) if was_late else asked] = size(fact)
    return sizes


def _labels(sightings: Sequence[Fact]) -> dict[int, dict[str, str]]:
    """Of labels that nothing dates apart, the first that was seen stands."""
    timeline: dict[int, dict[str, str]] = {}
    for body in (fact.body for fact in sightings if "labels" in fact.body):
        timeline[body["labelledAt"]] = body["labels"] | timeline.get(body["labelledAt"], {})
    return timeline or {0: {}}


def _tenants(sightings: Sequence[Fact]) -> dict[int, str]:
    """A tenant's label beats the namespace. Of two at one time, the first by code point stands."""
    labelled = [fact.body for fact in sightings if not fact.body["unlabelled"]] or [sightings[0].body]
    return dict(sorted(((body.get("labelledAt", 0), body["tenant"]) for body in labelled), reverse=True))


def _claims(facts: Iterable[Fact]) -> list[dict[int, dict[str, Any]]]:
    """For each claim, its devices and how many pods shared them, by time."""
    timelines: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for fact in (fact for fact in facts if fact.kind == Kind.CLAIM):
        timelines[fact.body["claim"]][fact.time] = fact.body
    return list(timelines.values())


def sharers_of(facts: Iterable[Fact]) -> set[str]:
    """The other pods that were seen to use one of a pod's claims."""
    return {pod for fact in facts if fact.kind == Kind.CLAIM for pod in fact.body["others"]}


def with_sharers(facts: Sequence[Fact], facts_of: Callable[[str], Sequence[Fact]]) -> list[Fact]:
    """Each claim is restated whenever another of its pods starts or ends. One never seen is taken to run."""
    claims, restated = defaultdict(list), [fact for fact in facts if fact.kind != Kind.CLAIM]
    for fact in (fact for fact in facts if fact.kind == Kind.CLAIM):
        claims[fact.body["claim"]].append(fact)
    for stated in claims.values():
        lives = [_life(facts_of(pod)) for pod in sharers_of(stated)]
        for time in {0, *(time for life in lives for time in life)}:
            sharers = 1 + sum(start <= time < end for start, end in lives)
            restated.append(stated[0]._replace(time=time, body=stated[0].body | {"sharers": sharers}))
    return sorted(restated, key=lambda fact: fact.time)


def _life(facts: Sequence[Fact]) -> tuple[int, int]:
    start = min((fact.time for fact in facts if fact.kind == Kind.SCHEDULE), default=0)
    return start, _end(facts, start)
