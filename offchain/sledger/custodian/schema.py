"""The custodian's tables."""

from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, MetaData, String, Table, Text

VERSION = 1

metadata = MetaData()


def _hour_key() -> Column[int]:
    return Column("hour_start", BigInteger, primary_key=True, autoincrement=False)


def _machine_key() -> Column[str]:
    return Column("machine_id", String(32), primary_key=True)


# One row. Every posted hour before `checked_until` was found to be this custodian's own, or void.
identity = Table(
    "identity",
    metadata,
    Column("version", Integer, nullable=False),
    Column("owner", Text, nullable=False),
    Column("checked_until", BigInteger, nullable=False),
)

# Where each meter's chain stands, with the last signature that was verified.
chains = Table(
    "chains",
    metadata,
    _hour_key(),
    _machine_key(),
    Column("head", LargeBinary, nullable=False),
    Column("length", Integer, nullable=False),
    Column("minute", Integer, nullable=False),
    Column("ended", Boolean, nullable=False),
    Column("signature", LargeBinary, nullable=False),
    Column("meter", String(42), nullable=False),
)

samples = Table(
    "samples",
    metadata,
    _hour_key(),
    _machine_key(),
    Column("position", Integer, primary_key=True),
    Column("sample", LargeBinary, nullable=False),
)

frozen_hours = Table("frozen_hours", metadata, _hour_key())

# Written once, with their row in `frozen_hours`, before anything is signed.
frozen_records = Table(
    "frozen_records",
    metadata,
    _hour_key(),
    _machine_key(),
    Column("record", LargeBinary, nullable=False),
    Column("evidence", LargeBinary, nullable=False),
)

# Every summary that was built. An hour has more than one if a new key signed it again.
summaries = Table("summaries", metadata, _hour_key(), Column("fingerprint", LargeBinary, primary_key=True))
