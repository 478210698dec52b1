"""The allocation database. Writers take turns, and a reader sees one moment."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from sledger.allocations.schema import FORMAT
from sledger.system.sql import Store

# Any number that no other program uses for a lock of PostgreSQL's.
_WRITERS_LOCK = 0x736C6564_616C6C6F


class Database(Store):
    @classmethod
    def open(cls, where: str, *, create: bool) -> "Database":
        """`where` is a file, `sqlite:///FILE`, or a PostgreSQL URL."""
        return cls.at(where.removeprefix("sqlite:///"), FORMAT, create=create)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self.changing() as db:
            if db.dialect.name == "postgresql":
                db.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITERS_LOCK})")
            yield db

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with self.reading() as db:
            if db.dialect.name == "postgresql":
                db.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield db
