"""The allocation database. Writers take turns, and a reader sees one moment."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, inspect, select

from sledger.allocations import schema
from sledger.errors import InputError
from sledger.system.sql import Store, parse_location

# Any number that no other program uses for a lock of PostgreSQL's.
_WRITERS_LOCK = 0x736C6564_616C6C6F


class Database(Store):
    @classmethod
    def open(cls, where: str, *, create: bool) -> "Database":
        """`where` is a file, `sqlite:///FILE`, or a PostgreSQL URL."""
        where = where.removeprefix("sqlite:///")
        url = parse_location(where, "--db")
        if "://" not in where and not Path(where).is_file() and (not create or where in ("", ":memory:")):
            raise InputError(f"{where}: there is no such database. `sledger allocations import` makes one.")
        database = cls(url)
        try:
            database._prepare(create)
        except BaseException:
            database.close()
            raise
        return database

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

    def _prepare(self, create: bool) -> None:
        with self.writing() if create else self.snapshot() as db:
            if not inspect(db).has_table(schema.about.name):
                if not create or (db.dialect.name == "sqlite" and inspect(db).get_table_names()):
                    raise InputError(f"{self.name}: it is not an allocation ledger. Check --db.")
                schema.metadata.create_all(db)
                db.execute(schema.about.insert().values((schema.VERSION, "UTC", "month", 0)))
            if db.scalar(select(schema.about.c.version)) != schema.VERSION:
                raise InputError(f"{self.name}: a newer Sledger wrote it. Upgrade Sledger.")
