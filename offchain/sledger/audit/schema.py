"""The index's tables. All of it can be rebuilt from the chain and the bundles."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

from sledger.system.formats import Format

metadata = MetaData()


def _key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _columns(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names.split()]


about = Table("audit_about", metadata, Column("version", Integer), Column("owner", Text))

# What the chain said. Each `body` is JSON.
sites = Table("audit_sites", metadata, _key("site"), Column("body", Text))
machines = Table(
    "audit_machines", metadata, _key("machine_id"), Column("site", Text, index=True), Column("body", Text)
)
days = Table("audit_days", metadata, _key("site"), _key("start", BigInteger), Column("body", Text))
events = Table(
    "audit_events",
    metadata,
    _key("site"),
    _key("block", BigInteger),
    _key("position", Integer),
    Column("machine_id", Text, index=True),
    *_columns(Text, "name body"),
)
# The chain's last block at each look. The newest has a digest of the events, and a seal of that and the gaps.
cursors = Table(
    "audit_cursors",
    metadata,
    _key("site"),
    _key("block", BigInteger),
    *_columns(LargeBinary, "hash digest seal"),
)
# The blocks whose events are unknown.
gaps = Table(
    "audit_gaps", metadata, _key("site"), _key("first_block", BigInteger), Column("last_block", BigInteger)
)

# What the audit made of each period that was closed for invoicing. `body` is JSON.
periods = Table("audit_periods", metadata, _key("site"), _key("start", BigInteger), Column("body", Text))

bundles = Table(
    "audit_bundles",
    metadata,
    _key("site"),
    _key("batch", BigInteger),
    _key("hour_start", BigInteger),
    Column("posted_at", BigInteger),
    Column("post", LargeBinary),
    *_columns(Text, "outcome depth"),
    Column("seal", LargeBinary),
)
# The fields of `Entry`.
entries = Table(
    "audit_entries",
    metadata,
    _key("machine_id"),
    _key("hour_start", BigInteger),
    _key("batch", BigInteger),
    Column("site", Text),
    *_columns(BigInteger, "samples gpu_seconds energy_wh rate gross"),
    *_columns(LargeBinary, "tenant_ref prev_hash hash"),
    Column("standing", Text),
    Column("packed_lines", LargeBinary),
    Column("ended", Boolean),
    Column("edge_head", LargeBinary),
    Column("edge_minute", Integer),
    Column("reason", Text),
    Column("unbilled", LargeBinary),
    Index("audit_entries_by_bundle", "site", "batch", "hour_start"),
)
# The site, and then the fields of `Finding`.
findings = Table(
    "audit_findings",
    metadata,
    Column("site", Text),
    *_columns(BigInteger, "batch hour_start"),
    *_columns(Text, "machine_id level cause detail"),
    Index("audit_findings_by_bundle", "site", "batch", "hour_start"),
    Index("audit_findings_by_machine", "machine_id", "hour_start"),
)
# The findings that have been passed on.
notified = Table(
    "audit_notified",
    metadata,
    _key("site"),
    _key("batch", BigInteger),
    _key("hour_start", BigInteger),
    _key("machine_id"),
    _key("level"),
    _key("cause"),
    _key("channel"),
)


def _create(db: Connection, owner: str) -> None:
    metadata.create_all(db)
    db.execute(about.insert().values(owner=owner))


def _add_billing(db: Connection) -> None:
    for column in (entries.c.reason, entries.c.unbilled):
        db.exec_driver_sql(
            f"ALTER TABLE {entries.name} ADD COLUMN {column.name} {column.type.compile(db.dialect)}"
        )
    periods.create(db)


FORMAT = Format(
    title="an audit's index",
    setting="--index",
    create=_create,
    migrations=(gaps.create, _add_billing),
    version_in=(about.name, "version"),
    owner_in=about.name,
)
