"""Adds facts to the history, and brings the spans of the resources that they touch up to date."""

import json
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import count, islice
from typing import NamedTuple, TypeVar

from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, select, union

from sledger.allocations import schema
from sledger.allocations.facts import FOR_EVER, Fact, Kind, hour_after, hour_of
from sledger.allocations.metering import Range, mark_unfinished, merged, reach_of
from sledger.allocations.periods import closed_periods
from sledger.allocations.replay import (
    ContradictionError,
    Span,
    State,
    differences,
    is_waiting,
    replay,
    require_consistent,
)
from sledger.errors import InputError
from sledger.system.sql import insert_many

T = TypeVar("T")

MOST_PROBLEMS_SHOWN = 10

_FACTS_AT_ONCE, _RESOURCES_AT_ONCE = 5000, 500
_UNLESS_THERE = "ON CONFLICT DO NOTHING"
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Added(NamedTuple):
    """`waiting` counts the resources whose create has not arrived."""

    facts: int
    new: int
    waiting: int
    closed_periods: list[str]


def add(db: Connection, sources: Iterable[tuple[str, Iterable[Fact]]], now: int) -> Added:
    """It raises if they contradict each other or the history, and the transaction must then be dropped."""
    first_import, read = last_import(db) + 1, 0
    for import_id, (source, facts) in enumerate(sources, first_import):
        for chunk in _chunks(facts, _FACTS_AT_ONCE):
            insert_many(db, schema.facts, [_row(fact, import_id) for fact in chunk], _UNLESS_THERE)
            read += len(chunk)
        if db.scalar(select(schema.facts.c.import_id).filter_by(import_id=import_id).limit(1)):
            db.execute(schema.imports.insert().values((import_id, source, now)))
    is_new = schema.facts.c.import_id >= first_import
    new = db.execute(select(func.count()).where(is_new)).scalar_one()
    _analyse(db, schema.facts.name, new)
    reopened = _Rebuild(db).of(is_new) if new else []
    _analyse(db, schema.spans.name, new)
    return Added(
        read, new, db.execute(select(func.count()).select_from(schema.waiting)).scalar_one(), reopened
    )


def last_import(db: Connection) -> int:
    return db.scalar(select(func.max(schema.imports.c.id))) or 0


def running_pods(db: Connection, but_for: Container[str]) -> list[tuple[str, int]]:
    """Each with the start of its present shape."""
    spans, facts = schema.spans.c, schema.facts.c
    is_pod = exists().where(facts.resource_id == spans.resource_id, facts.kind == Kind.SCHEDULE.value)
    query = select(spans.resource_id, spans.since).where(
        spans.reach == FOR_EVER, spans.until == FOR_EVER, is_pod
    )
    return [(pod, since) for pod, since in db.execute(query) if pod not in but_for]


def read_facts(db: Connection, *conditions: ColumnElement[bool]) -> dict[tuple[str, str], list[Fact]]:
    """By resource and series, and then in order of time."""
    found = defaultdict(list)
    for row in db.execute(select(schema.facts).where(*conditions).order_by("time", "digest")):
        resource_id, series, time, _, kind, body, *rest = row
        found[resource_id, series].append(Fact(resource_id, series, time, kind, json.loads(body), *rest))
    return found


def read_sources(db: Connection, import_ids: Iterable[int]) -> dict[int, tuple[str, int]]:
    found = (
        select(schema.imports).where(schema.imports.c.id.in_(ids))
        for ids in _chunks(set(import_ids), _RESOURCES_AT_ONCE)
    )
    return {row.id: (row.source, row.imported_at) for query in found for row in db.execute(query)}


class _Rebuild:
    def __init__(self, db: Connection) -> None:
        self._db, self._closed = db, closed_periods(db).values()
        self._tenants = {
            tenant: facts for (_, tenant), facts in read_facts(db, schema.facts.c.resource_id == "").items()
        }
        self._ids = count((db.scalar(select(func.max(schema.spans.c.id))) or 0) + 1)
        self._changed: list[Range] = []
        self._reopened: set[str] = set()
        self._problems: list[str] = []

    def of(self, is_new: ColumnElement[bool]) -> list[str]:
        """Gives the closed periods in which something changed."""
        for facts in self._tenants.values():
            self._is_consistent(facts)
        columns, spans = schema.facts.c, schema.spans.c
        touched = select(columns.resource_id).where(is_new, columns.resource_id != "").distinct()
        if self._db.scalar(select(columns.series).where(is_new, columns.resource_id == "").limit(1)):
            of_tenants = spans.tenant.in_(select(columns.series).where(is_new, columns.resource_id == ""))
            touched = select(union(touched, select(spans.resource_id).where(of_tenants)).subquery())
        for resources in self._db.scalars(
            touched.execution_options(yield_per=_RESOURCES_AT_ONCE)
        ).partitions():
            self._rebuild(resources)
            if len(self._problems) >= MOST_PROBLEMS_SHOWN:
                break
        if self._problems:
            raise refusal(self._problems)
        mark_unfinished(self._db, self._changed)
        return sorted(self._reopened)

    def _rebuild(self, resources: Sequence[str]) -> None:
        db, spans = self._db, schema.spans.c
        stored: dict[tuple[str, str], dict[tuple[int, State], tuple[int, int]]] = defaultdict(dict)
        for row in db.execute(select(schema.spans).where(spans.resource_id.in_(resources))):
            if row.reach:
                stored[row.resource_id, row.series][row.since, State(*row[6:])] = row.id, row.until

        added: list[tuple[object, ...]] = []
        updated: list[dict[str, int | None]] = []
        changed: list[tuple[str, int, int]] = []
        waiting: list[tuple[str]] = []
        for series, facts in read_facts(db, schema.facts.c.resource_id.in_(resources)).items():
            if not self._is_consistent(facts):
                continue
            if is_waiting(facts):
                waiting.append((series[0],))
            old, new = stored[series], replay(facts, self._tenants)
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
        db.execute(schema.waiting.delete().where(schema.waiting.c.resource_id.in_(resources)))
        insert_many(db, schema.waiting, waiting)
        self._note(changed)

    def _note(self, changed: list[tuple[str, int, int]]) -> None:
        self._changed = merged(
            [*self._changed, *((hour_of(since), hour_after(until)) for _, since, until in changed)]
        )
        late = {
            (period.name, resource_id)
            for period in self._closed
            for resource_id, since, until in changed
            if since < period.until and until > period.since
        }
        insert_many(self._db, schema.late, list(late), _UNLESS_THERE)
        self._reopened |= {name for name, _ in late}

    def _is_consistent(self, facts: Sequence[Fact]) -> bool:
        try:
            require_consistent(facts)
        except ContradictionError as error:
            earlier, later = error.earlier, error.later
            sources = read_sources(self._db, (earlier.import_id, later.import_id))
            other = "" if earlier.import_id == later.import_id else f" of {sources[earlier.import_id][0]}"
            source, subject = sources[later.import_id][0], later.resource_id or later.series
            self._problems.append(
                f"{source}: line {later.line}: {subject!r}: {error.what}. "
                f"Compare line {earlier.line}{other}, and mend or remove this line."
            )
            return False
        return True


def refusal(problems: Sequence[str]) -> InputError:
    return InputError("\n".join([*problems[:MOST_PROBLEMS_SHOWN], "Nothing was imported."]))


def _row(fact: Fact, import_id: int) -> tuple[object, ...]:
    body, kind = _canonical(fact.body), str(fact.kind)
    digest = blake2b(f"{kind} {fact.until} {body}".encode(), digest_size=16).digest()
    return fact.resource_id, fact.series, fact.time, digest, kind, body, fact.until, fact.line, import_id


def _analyse(db: Connection, table: str, added: int) -> None:
    """PostgreSQL would go on planning for the table as it was."""
    if db.dialect.name == "postgresql" and added > _FACTS_AT_ONCE:
        db.exec_driver_sql(f"ANALYZE {table}")


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
