"""The custodian's database, on SQLite or PostgreSQL. A change is on disk when its transaction ends."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from threading import Lock

from sqlalchemy import URL, Connection, select, text

from sledger.custodian.schema import FORMAT, identity, marks, metadata
from sledger.errors import SledgerError
from sledger.protocol.signing import Domain
from sledger.system import log
from sledger.system.sql import Store, sqlite_url, upsert

# Every other session with an unfinished write to one of these tables. Readers and backups take weaker locks.
_END_WRITERS = text("""
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND relation IN (SELECT to_regclass(name) FROM unnest(CAST(:tables AS text[])) AS name)
      AND mode IN ('RowShareLock', 'RowExclusiveLock') AND pid <> pg_backend_pid()
""")


class DeposedError(SledgerError):
    """Another custodian leads now."""


class Mark(StrEnum):
    # Each earlier hour, or batch, is anchored for good and pruned.
    UNSETTLED_HOUR = "unsettled_hour"
    UNSETTLED_BATCH = "unsettled_batch"
    # Earlier hours may have supplements in a batch whose bundle is lost.
    SUPPLEMENTS_FROM = "supplements_from"
    # The time of the newest block that any RPC endpoint has shown, to the minute.
    BLOCK_TIME = "block_time"


class Database(Store):
    def __init__(self, url: URL) -> None:
        super().__init__(url)
        self._one_writer = Lock()
        # Set by `Leadership`. Only the leader of the present term can write.
        self.term = 0

    @classmethod
    def in_file(cls, path: Path) -> "Database":
        return cls(sqlite_url(path))

    def prepare(self, domain: Domain, site: str) -> None:
        self.upgrade(FORMAT, _owner(domain, site))

    def site_version(self, domain: Domain, site: str) -> int:
        """Zero if it has no tables yet. Another site's database is refused."""
        return self.version(FORMAT, _owner(domain, site))

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One at a time, so that what a writer reads stays true. It commits only while this process leads."""
        with self._one_writer, self.changing() as db:
            yield db
            if db.scalar(select(identity.c.term).with_for_update(read=True)) != self.term:
                raise DeposedError("Another custodian has taken over this site.")


def read_mark(db: Connection, mark: Mark) -> int:
    """Zero if it was never set."""
    return db.scalar(select(marks.c.value).where(marks.c.name == mark.value)) or 0


def set_mark(db: Connection, mark: Mark, value: int) -> None:
    upsert(db, marks, [{"name": mark.value, "value": value}])


def _owner(domain: Domain, site: str) -> str:
    return f"site {site} of Ledger {domain.ledger} on chain {domain.chain_id}"


class Leadership:
    """The leader counts beats. A standby takes over once that count has stood still for `seconds`."""

    def __init__(self, database: Database, name: str, seconds: float) -> None:
        self._database = database
        self._name = name
        self._seconds = seconds
        self.beat_seconds = seconds / 6
        self._just_started = True
        self._seen: object = None
        self._unchanged_since = 0.0

    def try_to_lead(self) -> bool:
        with self._database.reading() as db:
            state = db.execute(select(identity.c.leader, identity.c.term, identity.c.beats)).one()
        # The lock on the data folder shows that an earlier process of this name is dead.
        vacant = state.leader is None or (self._just_started and state.leader == self._name)
        expired = state == self._seen and time.monotonic() - self._unchanged_since >= self._seconds
        taken = (vacant or expired) and self._take(state.leader, state.term, state.beats)
        self._just_started = False
        if not taken and self._seen is None:
            log.info("standby", f"Standing by while {state.leader} leads.")
        if taken or state != self._seen:
            self._seen = None if taken else state
            self._unchanged_since = time.monotonic()
        return taken

    def beat(self) -> None:
        if not self._update(self._database.term, beats=identity.c.beats + 1):
            raise DeposedError("Another custodian has taken over this site.")

    def release(self) -> None:
        self._update(self._database.term, leader=None)

    def _take(self, leader: str | None, term: int, beats: int) -> bool:
        unchanged = identity.update().where(identity.c.term == term, identity.c.beats == beats)
        with self._database.changing() as db:
            if leader and db.dialect.name == "postgresql":
                # A leader that froze or was cut off before a commit would keep its locks for minutes.
                db.execute(_END_WRITERS, {"tables": list(metadata.tables)})
            taken = db.execute(unchanged.values(term=term + 1, leader=self._name)).rowcount == 1
        if taken:
            self._database.term = term + 1
        return taken

    def _update(self, term: int, **values: object) -> bool:
        with self._database.changing() as db:
            return db.execute(identity.update().where(identity.c.term == term).values(**values)).rowcount == 1
