"""Writes what a collector has seen, and remembers which resources it last saw running."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, select

from sledger.allocations import history, schema
from sledger.allocations.database import Database
from sledger.allocations.facts import FOR_EVER, Fact, Kind, now
from sledger.allocations.readers.files import Reader, Reading
from sledger.allocations.schedulers import overruled_runs
from sledger.errors import InputError
from sledger.system import log
from sledger.system.health import Complaint
from sledger.system.sql import insert_many, upsert

_AT_ONCE = 500


class Recorder:
    """One pod or job that cannot be read never holds up the others. It stays in `refused` until it can."""

    def __init__(self, database: Database, name: str, reading: Reading) -> None:
        self._database, self._name, self._reading = database, name, reading
        self._source = f"the collector {name}"
        self.refused: dict[str, str] = {}
        self._warnings: dict[str, Complaint] = defaultdict(lambda: Complaint(log.warning, "not_counted"))

    def seen_until(self) -> int | None:
        with self._database.snapshot() as db:
            time: int | None = db.scalar(select(schema.collectors.c.seen_until).filter_by(name=self._name))
        return time

    def running(self) -> set[str]:
        with self._database.snapshot() as db:
            return set(db.scalars(select(schema.followed.c.resource_id).filter_by(collector=self._name)))

    def record(self, documents: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
        """Each document comes with its resource's id."""
        reader, facts = Reader(self._reading), defaultdict[str, list[Fact]](list)
        for resource_id, document in documents:
            try:
                facts[resource_id] += reader.of_objects([document], resource_id)
                self.refused.pop(resource_id, None)
            except InputError as error:
                self._refuse(resource_id, error)
        self._add(facts)
        for warning in reader.warnings:
            self._warnings[warning].make(warning)

    def end(self, resources: Iterable[str], time: int) -> None:
        self._add({each: [Fact(each, "", time, Kind.DEADLINE, {})] for each in resources})

    def mark_seen(self, time: int) -> None:
        with self._database.writing() as db:
            upsert(db, schema.collectors, [{"name": self._name, "seen_until": time}])

    def _add(self, facts: Mapping[str, list[Fact]]) -> None:
        resources = list(facts)
        for some in (resources[at : at + _AT_ONCE] for at in range(0, len(resources), _AT_ONCE)):
            try:
                with self._database.writing() as db:
                    stated = (fact for each in some for fact in facts[each])
                    # In the order of seeing, which decides between two that nothing else dates.
                    numbered = [fact._replace(line=line) for line, fact in enumerate(stated, 1)]
                    changed = history.add(db, [(self._source, numbered)], now()).closed_periods
                    if again := self._reinstated(db, numbered):
                        changed += history.add(
                            db, [(self._source, again)], now(), replacing=True
                        ).closed_periods
                    self._follow(db, some)
            except InputError as error:
                if len(some) == 1:
                    self._refuse(some[0], error)
                for each in some if len(some) > 1 else ():
                    self._add({each: facts[each]})
            else:
                for period in sorted({*changed}):
                    log.warning(
                        "late",
                        f"The cluster has restated hours of the closed period {period}. "
                        "`sledger allocations adjust list` shows the proposed adjustments.",
                    )

    def _reinstated(self, db: Connection, stated: Sequence[Fact]) -> list[Fact]:
        """The runs that Slurm restated and has now changed back. Unlike a file, its answer is never old."""
        runs, columns = [fact for fact in stated if fact.kind == Kind.JOB], schema.facts.c
        if not runs:
            return []
        stored = history.read_facts(
            db, columns.resource_id.in_({run[0] for run in runs}), history.IS_STANDING
        )
        sources = history.read_sources(db, (fact.import_id for facts in stored.values() for fact in facts))
        # What a person has corrected from a file stays so.
        own = {import_id for import_id, (source, _) in sources.items() if source == self._source}
        return [
            run for run in runs if any(run[:6] == old[:6] for old in overruled_runs(stored[run[:2]], own))
        ]

    def _follow(self, db: Connection, resources: Collection[str]) -> None:
        spans, followed = schema.spans.c, schema.followed
        db.execute(
            followed.delete().filter_by(collector=self._name).where(followed.c.resource_id.in_(resources))
        )
        running = select(spans.resource_id, spans.reach).where(
            spans.resource_id.in_(resources), spans.until == FOR_EVER
        )
        insert_many(db, followed, list({(self._name, each) for each, reach in db.execute(running) if reach}))

    def _refuse(self, resource_id: str, error: InputError) -> None:
        if resource_id not in self.refused:
            log.error("refused", str(error).partition("\n")[0], resource=resource_id)
        self.refused[resource_id] = str(error).partition("\n")[0]
