"""The custodian's tables, and the conditions that say which of their samples are late."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    exists,
)

from sledger.protocol.units import DAY, HOUR
from sledger.system.formats import Format

metadata = MetaData()


def _hour_key(*, index: bool = False) -> Column[int]:
    return Column("hour_start", BigInteger, primary_key=True, autoincrement=False, index=index)


def _machine_key() -> Column[str]:
    return Column("machine_id", String(32), primary_key=True)


def _bundle_key() -> Column[str]:
    return Column("bundle", String(32), primary_key=True)


# One row. Its names are Alembic's, and older releases look here to refuse a newer database.
version = Table("alembic_version", metadata, Column("version_num", String(32), primary_key=True))

# One row: whose database this is, and which process leads.
identity = Table(
    "identity",
    metadata,
    Column("owner", Text, nullable=False),
    Column("leader", Text),
    Column("term", BigInteger, nullable=False),
    Column("beats", BigInteger, nullable=False),
)

# How far the custodian has come. See `Mark`.
marks = Table(
    "marks",
    metadata,
    Column("name", String(32), primary_key=True),
    Column("value", BigInteger, nullable=False),
)

meters = Table(
    "meters",
    metadata,
    _machine_key(),
    Column("heard_at", BigInteger, nullable=False),
    Column("skew", BigInteger),
)

# Where each meter's hour stands, and what it adds up to. `billed` is how many of its samples the hour's
# record holds, and null if that is not known.
chains = Table(
    "chains",
    metadata,
    _machine_key(),
    _hour_key(index=True),
    Column("meter", String(42), nullable=False),
    Column("head", LargeBinary, nullable=False),
    Column("length", Integer, nullable=False),
    Column("minute", Integer, nullable=False),
    Column("ended", Boolean, nullable=False),
    Column("signature", LargeBinary, nullable=False),
    Column("watt_minutes", Integer, nullable=False),
    Column("gpu_minutes", LargeBinary, nullable=False),
    Column("billed", Integer),
)

# One upload's samples from `position` on, spelled as in a bundle, so that closing an hour parses none.
samples = Table(
    "samples",
    metadata,
    _hour_key(),
    _machine_key(),
    Column("position", Integer, primary_key=True),
    Column("body", LargeBinary, nullable=False),
    sqlite_with_rowid=False,
)

# Each tally that `meter` signed at the end of the hour. `published_in` is the hour whose frozen content
# dealt with it, and null while it waits.
tallies = Table(
    "tallies",
    metadata,
    _machine_key(),
    _hour_key(),
    Column("holder", LargeBinary, primary_key=True),
    Column("meter", String(42), primary_key=True),
    Column("signature", LargeBinary, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Column("published_in", BigInteger, index=True),
)

# A bundle's content, written once and whole before anything is signed.
frozen = Table("frozen", metadata, _bundle_key())
entries = Table(
    "entries",
    metadata,
    _bundle_key(),
    Column("position", Integer, primary_key=True),
    Column("machine_id", String(32), nullable=False),
    Column("record", LargeBinary, nullable=False),
    Column("leases", LargeBinary, nullable=False),
    Column("evidence", LargeBinary, nullable=False),
    # How many samples `evidence` leaves in the table of samples.
    Column("stored_samples", Integer, nullable=False),
)

# An hour's machine ids and record hashes, for the next hour's `prevHash`.
links = Table("links", metadata, _hour_key(), Column("hashes", LargeBinary, nullable=False))

# Every summary that was built. A bundle has more than one if it was signed again.
builds = Table(
    "builds",
    metadata,
    _bundle_key(),
    Column("summary", LargeBinary, primary_key=True),
    Column("key", String(42), nullable=False),
)

# The machine-hours that have their one supplement.
supplemented = Table(
    "supplemented",
    metadata,
    _machine_key(),
    _hour_key(),
    Column("batch", Integer, nullable=False, index=True),
)

# What `sledger correct` has asked for, until it is frozen in a batch. `evidence` is compressed.
corrections = Table(
    "corrections",
    metadata,
    _hour_key(),
    _machine_key(),
    Column("record", LargeBinary, nullable=False),
    Column("evidence", LargeBinary, nullable=False),
)

# Every signed transaction, stored before it is sent. Fees are in wei for each unit of gas.
transactions = Table(
    "transactions",
    metadata,
    Column("sender", String(42), primary_key=True),
    Column("nonce", BigInteger, primary_key=True),
    Column("max_fee", BigInteger, primary_key=True),
    Column("tip", BigInteger, nullable=False),
    Column("gas", BigInteger, nullable=False),
    Column("data", Text, nullable=False),
    Column("raw", LargeBinary, nullable=False),
    Column("signed_at", BigInteger, nullable=False),
)


def _create(db: Connection, owner: str) -> None:
    metadata.create_all(db)
    db.execute(version.insert().values(version_num="0"))
    db.execute(identity.insert().values(owner=owner, term=0, beats=0))


FORMAT = Format(
    title="a custodian's database",
    setting="`data` or `database`",
    create=_create,
    migrations=(tallies.create, corrections.create),
    version_in=(version.name, "version_num"),
    owner_in=identity.name,
)

# A sample can be billed if its hour is no further than this before the next hour to post.
MAX_LATENESS = 90 * DAY
# How long an hour that its meter has not ended is waited for.
_PATIENCE = 7 * DAY

_SAME_MACHINE_HOUR = (supplemented.c.machine_id == chains.c.machine_id) & (
    supplemented.c.hour_start == chains.c.hour_start
)


def is_over(now: float) -> ColumnElement[bool]:
    """No more samples are expected for this chain."""
    return chains.c.ended | (chains.c.hour_start <= int(now) - HOUR - _PATIENCE)


def is_supplemented(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return exists().where(_SAME_MACHINE_HOUR, *conditions)


def is_late(next_hour: int) -> ColumnElement[bool]:
    """This chain of a posted hour may hold samples that nothing bills yet."""
    beyond_the_record = chains.c.billed.is_(None) | (chains.c.length > chains.c.billed)
    return (chains.c.hour_start < next_hour) & beyond_the_record & ~is_supplemented()


def has_tallies() -> ColumnElement[bool]:
    """No settled hour holds this chain's tallies yet."""
    return exists().where(
        tallies.c.machine_id == chains.c.machine_id, tallies.c.hour_start == chains.c.hour_start
    )


def has_chain() -> ColumnElement[bool]:
    """The samples of this supplemented machine-hour are not pruned yet."""
    return exists().where(_SAME_MACHINE_HOUR)
