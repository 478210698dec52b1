"""The custodian's database, on SQLite or PostgreSQL. A change is on disk when its transaction ends."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from threading import Lock
from typing import Any

from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError

from sledger.custodian.schema import identity, marks
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.signing import Domain

# A leader that froze in mid-transaction must not hold its locks against the standby.
_POSTGRESQL = {
    "connect_timeout": 10,
    "tcp_user_timeout": 30_000,
    "keepalives_idle": 15,
    "options": "-c idle_in_transaction_session_timeout=120s",
}
_MIGRATION_LOCK = 0x51ED6E2


class DeposedError(SledgerError):
    """Another custodian leads now."""


class Mark(StrEnum):
    # Each earlier hour, or batch, is anchored for good and pruned.
    UNSETTLED_HOUR = "unsettled_hour"
    UNSETTLED_BATCH = "unsettled_batch"
    # Earlier hours may have supplements in a batch whose bundle is lost.
    SUPPLEMENTS_FROM = "supplements_from"


class Database:
    def __init__(self, url: URL) -> None:
        self.name = (
            str(url.database) if url.get_backend_name() == "sqlite" else f"The database {url.database}"
        )
        self._engine = _sqlite(url) if url.get_backend_name() == "sqlite" else _postgresql(url)
        self._one_writer = Lock()
        # Set by the lease. Only the leader of the present term can write.
        self.term = 0

    @classmethod
    def in_file(cls, path: Path) -> "Database":
        return cls(URL.create("sqlite", database=str(path)))

    def close(self) -> None:
        self._engine.dispose()

    def prepare(self, domain: Domain, site: str) -> None:
        """Create or migrate the tables, all or nothing, and refuse another site's."""
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        with self.unfenced() as db:
            if db.dialect.name == "postgresql":
                db.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config = Config(attributes={"connection": db})
            config.set_main_option("script_location", "sledger.custodian:migrations")
            try:
                command.upgrade(config, "head")
            except CommandError:
                raise InputError(f"{self.name}: a newer Sledger wrote it. Upgrade Sledger.") from None
            if db.scalar(select(identity.c.owner)) is None:
                db.execute(identity.insert().values(owner=_owner(domain, site), term=0, beats=0))
        self.require_owner(domain, site)

    def require_owner(self, domain: Domain, site: str) -> None:
        with self.reading() as db:
            owner = db.scalar(select(identity.c.owner))
        if owner != _owner(domain, site):
            raise InputError(f"{self.name}: it belongs to {owner}. Give each site a database of its own.")

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._reporting(), self._engine.begin() as db:
            yield db

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One at a time, so that what a writer reads stays true. It commits only while this process leads."""
        with self._one_writer, self.unfenced() as db:
            yield db
            if db.scalar(select(identity.c.term).with_for_update(read=True)) != self.term:
                raise DeposedError("Another custodian has taken over this site.")

    @contextmanager
    def unfenced(self) -> Iterator[Connection]:
        with self._reporting(), self._engine.connect() as db, db.execution_options(writes=True).begin():
            yield db

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]
            raise UnreachableError(
                f"{self.name}: {cause}. Check that it can be reached and has free space."
            ) from None


def upsert(db: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    if not rows:
        return
    insert = (sqlite if db.dialect.name == "sqlite" else postgresql).insert(table)
    changes = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
    db.execute(insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes), rows)


def read_mark(db: Connection, mark: Mark) -> int:
    """Zero if it was never set."""
    return db.scalar(select(marks.c.value).where(marks.c.name == mark.value)) or 0


def set_mark(db: Connection, mark: Mark, value: int) -> None:
    upsert(db, marks, [{"name": mark.value, "value": value}])


def _owner(domain: Domain, site: str) -> str:
    return f"site {site} of Ledger {domain.ledger} on chain {domain.chain_id}"


def _sqlite(url: URL) -> Engine:
    # The driver's own transactions would leave out reads and changes of schema.
    engine = create_engine(url, connect_args={"timeout": 120, "isolation_level": None}, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def make_durable(connection: Any, _: object) -> None:
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -32000;"
        )

    @event.listens_for(engine, "begin")
    def begin(db: Connection) -> None:
        db.exec_driver_sql("BEGIN IMMEDIATE" if db.get_execution_options().get("writes") else "BEGIN")

    return engine


def _postgresql(url: URL) -> Engine:
    settings = {name: value for name, value in _POSTGRESQL.items() if name not in url.query}
    try:
        return create_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_args=settings,
            pool_pre_ping=True,
            hide_parameters=True,
        )
    except ImportError:
        raise InputError(
            "PostgreSQL needs its driver. In Sledger's folder, run `pip install '.[postgres]'`."
        ) from None
