"""Adds facts to the history, and brings the spans of the resources that they touch up to date."""

import gc
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import count, islice
from json import JSONEncoder
from typing import Any, NamedTuple, TypeVar

from msgspec.json import Encoder, decode
from sqlalchemy import BindParameter, ColumnElement, Connection, bindparam, case, exists, false, func, select

from sledger.allocations import schema
from sledger.allocations.consistency import require_consistent
from sledger.allocations.declared import Declaration, Declared, as_stored
from sledger.allocations.facts import FOR_EVER, ContradictionError, Fact, Kind, hour_after, hour_of
from sledger.allocations.metering import REACHES, Range, mark_unfinished, merged, reach_of
from sledger.allocations.periods import closed_periods
from sledger.allocations.replay import UNKNOWN_CLAIMS, Span, State, differences, is_waiting, replay
from sledger.allocations.schedulers import sharers_of, with_sharers
from sledger.errors import InputError
from sledger.system.sql import insert_many, sorting_on_disk, upsert

T = TypeVar("T")

MOST_PROBLEMS_SHOWN = 10
IS_STANDING = schema.facts.c.withdrawn_at.is_(None)

END_UNLISTED = "--end-unlisted"
IS_UNLISTED = schema.facts.c.import_id.in_(select(schema.imports.c.id).filter_by(source=END_UNLISTED))

_FACTS_AT_ONCE, _RESOURCES_AT_ONCE = 5000, 500
_UNLESS_THERE = "ON CONFLICT DO NOTHING"
_RESTATING = (
    "ON CONFLICT (resource_id, series, time, digest) DO UPDATE"
    " SET restated_line = excluded.line, restated_by = excluded.import_id, withdrawn_at = NULL"
)
_canonical = JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode
_quickly = Encoder(order="sorted").encode


class Added(NamedTuple):
    """`waiting` counts the resources whose create has not arrived."""

    facts: int
    new: int
    waiting: int
    closed_periods: list[str]
    replaced: int
    with_unknown_claims: int


def add(
    db: Connection, sources: Iterable[tuple[str, Iterable[Fact]]], now: int, *, replacing: bool = False
) -> Added:
    """It raises if they contradict each other or the history, and the transaction must then be dropped.

    If they are `replacing`, the history's facts that they contradict are withdrawn instead.
    """
    first_import, read = last_import(db) + 1, 0
    for import_id, (source, facts) in enumerate(sources, first_import):
        for chunk in _chunks(facts, _FACTS_AT_ONCE):
            rows = [_row(fact, import_id) for fact in chunk]
            insert_many(db, schema.facts, rows, _RESTATING if replacing else _UNLESS_THERE)
            read += len(chunk)
        if replacing or db.scalar(select(schema.facts.c.import_id).filter_by(import_id=import_id).limit(1)):
            db.execute(schema.imports.insert().values((import_id, source, now)))
    is_new = schema.facts.c.import_id >= first_import
    new = db.execute(select(func.count()).where(is_new)).scalar_one()
    _analyse(db, schema.facts.name, new)
    rebuild = _Rebuild(db, now, first_import if replacing else 0)
    is_new |= schema.facts.c.restated_by >= first_import if replacing else false()
    reopened = rebuild.of(is_new) if new or replacing else []
    _analyse(db, schema.spans.name, new)
    return Added(read, new, count_waiting(db), reopened, rebuild.replaced, rebuild.with_unknown_claims)


def withdraw(db: Connection, wrong: ColumnElement[bool], now: int) -> tuple[int, list[str]]:
    """How many facts stood, and the closed periods in which something changed."""
    withdrawn = db.execute(schema.facts.update().where(wrong, IS_STANDING).values(withdrawn_at=now)).rowcount
    return withdrawn, _Rebuild(db, now).of(wrong)


def declare(db: Connection, declaration: Declaration, now: int) -> list[str]:
    """Gives the closed periods in which something changed."""
    name, declared = declaration.name.lower(), schema.declared
    db.execute(declared.delete().where(func.lower(declared.c.name) == name))
    upsert(db, declared, [declaration._asdict()])
    # As a profile, it may be the end of a resource's name.
    mentions = func.lower(schema.facts.c.body).contains(_canonical(as_stored(name))[1:], autoescape=True)
    return _Rebuild(db, now).of(mentions)


def count_waiting(db: Connection) -> int:
    return db.execute(select(func.count()).select_from(schema.waiting)).scalar_one()


def last_import(db: Connection) -> int:
    return db.scalar(select(func.max(schema.imports.c.id))) or 0


def still_running(db: Connection, kind: Kind, but_for: Container[str]) -> list[tuple[str, int]]:
    """The pods or the jobs, each with the start of its present shape."""
    spans, facts = schema.spans.c, schema.facts.c
    is_one = exists().where(facts.resource_id == spans.resource_id, facts.kind == kind.value)
    query = select(spans.resource_id, spans.since).where(
        spans.reach == FOR_EVER, spans.until == FOR_EVER, is_one
    )
    return [(name, since) for name, since in db.execute(query) if name not in but_for]


def ended_as_unlisted(db: Connection, pods: Container[str]) -> list[str]:
    query = select(schema.facts.c.resource_id).where(IS_UNLISTED, IS_STANDING)
    return [pod for pod in db.scalars(query) if pod in pods]


def read_facts(
    db: Connection, *conditions: ColumnElement[bool], as_first_stated: bool = False
) -> dict[tuple[str, str], list[Fact]]:
    """By resource and series, and then in order of time."""
    found, columns = defaultdict(list), schema.facts.c
    source = columns.line, columns.import_id
    restated = (
        func.coalesce(columns.restated_line, columns.line),
        func.coalesce(columns.restated_by, columns.import_id),
    )
    query = select(
        *columns["resource_id", "series", "time", "kind", "body", "until"],
        *(source if as_first_stated else restated),
        columns.withdrawn_at,
    )
    rows: Sequence[Any] = db.execute(query.where(*conditions).order_by(*schema.facts.primary_key)).all()
    for row in rows:
        resource_id, series, time, kind, body, until, line, import_id, withdrawn = row
        fact = resource_id, series, time, kind, decode(body), until, line, import_id, withdrawn
        found[resource_id, series].append(Fact._make(fact))
    return found


def read_sources(db: Connection, import_ids: Iterable[int]) -> dict[int, tuple[str, int]]:
    found = (
        select(schema.imports).where(schema.imports.c.id.in_(ids))
        for ids in _chunks(set(import_ids), _RESOURCES_AT_ONCE)
    )
    return {row.id: (row.source, row.imported_at) for query in found for row in db.execute(query)}


class _Rebuild:
    def __init__(self, db: Connection, now: int, replacing_from: int = 0) -> None:
        """The facts of the imports from `replacing_from` on win their contradictions with earlier ones."""
        self._db, self._now, self._replacing_from = db, now, replacing_from
        self._closed, self._declared = closed_periods(db).values(), Declared.read(db)
        self._tenants: dict[str, list[Fact]] = {}
        self._ids = count((db.scalar(select(func.max(schema.spans.c.id))) or 0) + 1)
        self._some_wait = bool(db.scalar(select(schema.waiting).limit(1)))
        self._changed: list[Range] = []
        self._reopened: set[str] = set()
        self._problems: list[str] = []
        # Pods whose part of a claim may have changed with another pod's start or end.
        self._sharers: set[str] = set()
        self.replaced = self.with_unknown_claims = 0

    def of(self, is_changed: ColumnElement[bool]) -> list[str]:
        """Gives the closed periods in which something changed."""
        db, columns, spans = self._db, schema.facts.c, schema.spans.c
        for (_, tenant), facts in read_facts(db, columns.resource_id == "", IS_STANDING).items():
            self._tenants[tenant] = facts
            self._replay(facts)
        of_tenants = select(columns.series).where(is_changed, columns.resource_id == "")
        if db.scalar(of_tenants.limit(1)):
            is_changed |= columns.resource_id.in_(
                select(spans.resource_id).where(spans.tenant.in_(of_tenants))
            )
        touched = select(columns.resource_id).where(is_changed, columns.resource_id != "")
        # Spans that are numbered by reach and start are metered in two thirds of the time.
        reach = case(*((columns.until - columns.time <= each, each) for each in REACHES))
        touched = touched.group_by(columns.resource_id).order_by(func.min(reach), func.min(columns.time))
        with sorting_on_disk(db):
            found = db.scalars(touched.execution_options(yield_per=_RESOURCES_AT_ONCE))
        for resources in found.partitions():
            self._rebuild(resources)
            # Each statement is a cycle that holds its ids, and a command looks for cycles only rarely.
            gc.collect(0)
            if len(self._problems) >= MOST_PROBLEMS_SHOWN:
                break
        for resources in _chunks(sorted(self._sharers), _RESOURCES_AT_ONCE):
            self._rebuild(resources)
        if self._problems:
            raise refusal(self._problems)
        insert_many(
            db, schema.declared, [(name, None, "") for name in self._declared.not_counted], _UNLESS_THERE
        )
        mark_unfinished(db, self._changed)
        return sorted(self._reopened)

    def _rebuild(self, resources: Sequence[str]) -> None:
        db, spans = self._db, schema.spans.c
        these: BindParameter[Any] = bindparam("these", resources, expanding=True)
        stored: dict[tuple[str, str], dict[tuple[int, State], tuple[int, int]]] = defaultdict(dict)
        for row in db.execute(select(schema.spans).where(spans.resource_id.in_(these))):
            if row.reach:
                stored[row.resource_id, row.series][row.since, State(*row[6:])] = row.id, row.until

        added: list[tuple[object, ...]] = []
        updated: list[dict[str, int | None]] = []
        changed: list[tuple[str, int, int]] = []
        waiting: set[tuple[str]] = set()
        standing = read_facts(db, schema.facts.c.resource_id.in_(these), IS_STANDING)
        order = {resource_id: place for place, resource_id in enumerate(resources)}
        reserved: dict[str, list[Span]] = {}
        for series in sorted(standing | stored, key=lambda series: (order[series[0]], series[1])):
            facts = standing[series]
            new = self._replay(facts, reserved.get(series[0], ())) if facts else []
            if not series[1]:
                reserved[series[0]] = new
            if new:
                self.with_unknown_claims += UNKNOWN_CLAIMS.unit in new[-1].state.shape
            elif facts and is_waiting(facts):
                waiting.add((series[0],))
            if not (old := stored.get(series)):
                for since, until, state in new:
                    added.append((next(self._ids), *series, since, until, reach_of(since, until), *state))
                    changed.append((series[0], since, until))
                continue
            before = (Span(since, until, state) for (since, state), (_, until) in old.items())
            changed += [(series[0], *each) for each in differences(before, new)]
            for since, until, state in new:
                span_id, old_until = old.pop((since, state), (None, since))
                if span_id is None:
                    added.append((next(self._ids), *series, since, until, reach_of(since, until), *state))
                elif until != old_until:
                    updated.append({"span": span_id, "until": until, "reach": reach_of(since, until)})
            updated += [{"span": span_id, "until": until, "reach": None} for span_id, until in old.values()]

        insert_many(db, schema.spans, added)
        if updated:
            db.execute(schema.spans.update().where(spans.id == bindparam("span")), updated)
        if self._some_wait:
            db.execute(schema.waiting.delete().where(schema.waiting.c.resource_id.in_(these)))
        insert_many(db, schema.waiting, list(waiting), _UNLESS_THERE)
        self._note(changed)

    def _note(self, changed: list[tuple[str, int, int]]) -> None:
        exact = merged([(since, until) for _, since, until in changed])
        self._changed = merged(
            [*self._changed, *((hour_of(since), hour_after(until)) for since, until in exact)]
        )
        late = {
            (period.name, resource_id)
            for period in self._closed
            for resource_id, since, until in changed
            if since < period.until and until > period.since
        }
        insert_many(self._db, schema.late, list(late), _UNLESS_THERE)
        self._reopened |= {name for name, _ in late}

    def _replay(self, facts: list[Fact], reserved: Sequence[Span] = ()) -> list[Span]:
        """It takes the facts that it withdraws out of the list. A tenant's own facts are only checked."""
        if self._replacing_from:
            # A row that reopens or empties an interval contradicts nothing, and still replaces it.
            intervals = [fact for fact in facts if fact.kind == Kind.INTERVAL]
            starts = {fact.time for fact in intervals if fact.import_id >= self._replacing_from}
            for fact in intervals:
                if fact.import_id < self._replacing_from and fact.time in starts:
                    self._withdraw(fact, facts)
        if facts[0].kind == Kind.CLAIM and (sharers := sharers_of(facts)):
            self._sharers |= sharers
            theirs = read_facts(self._db, schema.facts.c.resource_id.in_(sharers), IS_STANDING)
            facts = with_sharers(facts, lambda pod: theirs[pod, ""])
        while True:
            try:
                if facts[0].resource_id:
                    return replay(facts, self._tenants, self._declared, reserved)
                require_consistent(facts)
            except ContradictionError as error:
                if error.earlier.import_id < self._replacing_from <= error.later.import_id:
                    self._withdraw(error.earlier, facts)
                    continue
                self._complain(error)
            return []

    def _withdraw(self, wrong: Fact, facts: list[Fact]) -> None:
        # A job's run is restated before it is compared, so its place in its file says which fact it was.
        (fact,) = [wrong] if wrong in facts else [each for each in facts if each[6:] == wrong[6:]][:1]
        its_labels = [
            each
            for each in facts
            if (each.kind, each.time, each[6:]) == (Kind.LABEL, fact.time, fact[6:]) and each != fact
        ]
        for each in (fact, *its_labels):
            facts.remove(each)
            key = dict(zip(("resource_id", "series", "time", "digest"), _row(each, 0), strict=False))
            self._db.execute(schema.facts.update().filter_by(**key).values(withdrawn_at=self._now))
        self.replaced += 1

    def _complain(self, error: ContradictionError) -> None:
        earlier, later = error.earlier, error.later
        sources = read_sources(self._db, (earlier.import_id, later.import_id))
        source, subject = sources[later.import_id][0], later.resource_id or later.series
        cure = ", and mend or remove this line"
        if earlier.import_id != later.import_id:
            cure = (
                f" of {sources[earlier.import_id][0]}{cure}. If the earlier import was wrong, give --replace"
            )
        self._problems.append(
            f"{source}: line {later.line}: {subject!r}: {error.what}. Compare line {earlier.line}{cure}."
        )


def refusal(problems: Sequence[str]) -> InputError:
    return InputError("\n".join([*problems[:MOST_PROBLEMS_SHOWN], "Nothing was imported."]))


def _row(fact: Fact, import_id: int) -> tuple[object, ...]:
    resource_id, series, time, kind, said, until, line, _, _ = fact
    # The stored spelling escapes all but ASCII, which the quicker encoder cannot do.
    body = quick if (quick := _quickly(said).decode()).isascii() else _canonical(said)
    digest = blake2b(f"{kind} {until} {body}".encode(), digest_size=16).digest()
    return resource_id, series, time, digest, str(kind), body, until, line, import_id, None, None, None


def _analyse(db: Connection, table: str, added: int) -> None:
    """PostgreSQL would go on planning for the table as it was."""
    if db.dialect.name == "postgresql" and added > _FACTS_AT_ONCE:
        db.exec_driver_sql(f"ANALYZE {table}")


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
