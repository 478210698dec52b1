"""The custodian's database, on SQLite or PostgreSQL. A change is on disk when its transaction ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from threading import Lock

from sqlalchemy import URL, Connection, func, select

from sledger.custodian.schema import identity, marks
from sledger.errors import InputError, SledgerError
from sledger.protocol.signing import Domain
from sledger.system.sql import Store, upsert

_MIGRATION_LOCK = 0x51ED6E2


class DeposedError(SledgerError):
    """Another custodian leads now."""


class Mark(StrEnum):
    # Each earlier hour, or batch, is anchored for good and pruned.
    UNSETTLED_HOUR = "unsettled_hour"
    UNSETTLED_BATCH = "unsettled_batch"
    # Earlier hours may have supplements in a batch whose bundle is lost.
    SUPPLEMENTS_FROM = "supplements_from"
    # The time of the newest block that any node has shown, to the minute.
    BLOCK_TIME = "block_time"


class Database(Store):
    def __init__(self, url: URL) -> None:
        super().__init__(url)
        self._one_writer = Lock()
        # Set by the lease. Only the leader of the present term can write.
        self.term = 0

    @classmethod
    def in_file(cls, path: Path) -> "Database":
        return cls(URL.create("sqlite", database=str(path)))

    def prepare(self, domain: Domain, site: str) -> None:
        """Create or migrate the tables, all or nothing, and refuse another site's."""
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        with self.changing() as db:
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
