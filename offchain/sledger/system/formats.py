"""A database's format: which version it has, whose it is, and the steps from each older version.

It knows no driver, since a meter uses `sqlite3` itself to save SQLAlchemy's memory.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sledger.errors import InputError

Connection = TypeVar("Connection")
Execute = Callable[[str], Any]


@dataclass(frozen=True, kw_only=True)
class Format(Generic[Connection]):
    """To change a database's tables, change `create` and add a migration that makes the same change."""

    title: str
    # The option or key with which a person chooses the database.
    setting: str
    # Makes today's tables and their first rows, for an owner.
    create: Callable[[Connection, str], None]
    # The first takes version 1 to version 2, and so on.
    migrations: Sequence[Callable[[Connection], None]] = ()
    # A table and a column. Without them, the version is SQLite's `user_version`.
    version_in: tuple[str, str] | None = None
    # The table whose column `owner` says what the database belongs to.
    owner_in: str | None = None

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def stored_version(
        self, execute: Execute, tables: Collection[str], name: str, owner: str, *, shared: bool = False
    ) -> int:
        """Zero if it has not been made. Only a `shared` database may hold another program's tables."""
        table, column = self.version_in or ("pragma_user_version", "user_version")
        has_version = not self.version_in or table in tables
        stored = str(execute(f"SELECT max({column}) FROM {table}").fetchone()[0]) if has_version else "0"
        if stored == "0" and (shared or not tables):
            return 0
        if not stored.isdecimal() or int(stored) > self.version:
            raise InputError(f"{name}: a newer Sledger wrote it (format {stored[:32]}). Upgrade Sledger.")
        if stored == "0" or (self.owner_in and self.owner_in not in tables):
            raise self.refusal(name)
        for (found,) in execute(f"SELECT owner FROM {self.owner_in}").fetchall() if self.owner_in else ():
            if found != owner:
                raise InputError(f"{name}: it belongs to {found}. Choose another with {self.setting}.")
        return int(stored)

    def upgrade(self, db: Connection, execute: Execute, stored: int, owner: str) -> None:
        """Call it in a transaction that keeps other writers out, so that it does all or nothing."""
        if not stored:
            self.create(db, owner)
        for migrate in self.migrations[stored - 1 :] if stored else ():
            migrate(db)
        if self.version_in:
            execute("UPDATE {} SET {} = '{}'".format(*self.version_in, self.version))
        else:
            execute(f"PRAGMA user_version = {self.version}")

    def require_current(self, stored: int, name: str) -> None:
        """For a command that only looks, and must not change the tables under a running service."""
        if stored != self.version:
            raise InputError(f"{name}: an older Sledger wrote it. Restart its service, which migrates it.")

    def refusal(self, name: str) -> InputError:
        return InputError(f"{name}: it is not {self.title}. Check {self.setting}.")
