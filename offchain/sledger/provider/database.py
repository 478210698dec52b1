"""What the node keeps. It holds no secret, and nothing that was typed in a shell."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from sqlalchemy import JSON, Column, Connection, Integer, LargeBinary, MetaData, Table, Text, select, text

from sledger.system.formats import Format
from sledger.system.sql import Store, sqlite_url
from sledger.wire.node_api import Access, ShellReceipt

T = TypeVar("T")

MOST_LISTED = 1000
_tables = MetaData()

identity = Table("identity", _tables, Column("owner", Text, nullable=False))

# One for each booking that the node has taken on.
workspaces = Table(
    "workspaces",
    _tables,
    Column("name", Text, primary_key=True),
    Column("image", Text, nullable=False),
    # Null for a rental, and for a lease that the operator took on.
    Column("quote", LargeBinary),
    # When the guest was seen to have what was sold.
    Column("checked_at", Integer),
    # When the node gave up on it, and so began to end its booking.
    Column("failed_at", Integer),
)

access = Table(
    "access",
    _tables,
    Column("name", Text, primary_key=True),
    Column("booking_id", Integer, nullable=False),
    # SHA-256 will do, since the node draws 256 random bits for each key.
    Column("key_hash", LargeBinary, nullable=False),
    Column("wallets", JSON, nullable=False),
    Column("opened_at", Integer, nullable=False),
    Column("opened_by", Text, nullable=False),
    Column("revoked_at", Integer),
    Column("revoked_by", Text),
)

passkeys = Table(
    "passkeys",
    _tables,
    Column("wallet", Text, primary_key=True),
    Column("id", LargeBinary, primary_key=True),
    Column("credential_id", LargeBinary, nullable=False),
    Column("public_key", LargeBinary, nullable=False),
    Column("sign_count", Integer, nullable=False),
    Column("signature", LargeBinary, nullable=False),
    Column("added_at", Integer, nullable=False),
)

shells = Table(
    "shells",
    _tables,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("booking_id", Integer, nullable=False),
    Column("wallet", Text, nullable=False),
    Column("passkey", LargeBinary, nullable=False),
    Column("opened_at", Integer, nullable=False),
    Column("closed_at", Integer),
    Column("ending", Text),
)


def _create(db: Connection, owner: str) -> None:
    _tables.create_all(db)
    db.execute(identity.insert().values(owner=owner))


FORMAT = Format(title="a node's database", setting="`data`", create=_create, owner_in=identity.name)


def open_database(path: Path, owner: str) -> Store:
    store = Store(sqlite_url(path))
    store.upgrade(FORMAT, owner)
    with store.changing() as db:
        db.execute(shells.update().filter_by(ending=None).values(ending="node stopped"))
    return store


def read_image(store: Store, name: str) -> str:
    with store.reading() as db:
        return str(db.execute(select(workspaces.c.image).filter_by(name=name)).scalar_one())


def read_access(store: Store, **equal: object) -> tuple[Access, ...]:
    return _newest(store, Access, access, equal)


def read_shells(store: Store, **equal: object) -> tuple[ShellReceipt, ...]:
    return _newest(store, ShellReceipt, shells, equal)


def _newest(store: Store, shape: type[T], table: Table, equal: Mapping[str, object]) -> tuple[T, ...]:
    query = select(*(table.c[name] for name in shape.__annotations__)).filter_by(**equal)
    with store.reading() as db:
        rows = db.execute(query.order_by(table.c.opened_at.desc(), text("rowid DESC")).limit(MOST_LISTED))
        return tuple(
            shape(*(tuple(each) if isinstance(each, list) else each for each in row)) for row in rows
        )
