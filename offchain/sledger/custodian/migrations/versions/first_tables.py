"""Format 1."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "builds",
        sa.Column("bundle", sa.String(length=32), nullable=False),
        sa.Column("summary", sa.LargeBinary(), nullable=False),
        sa.Column("key", sa.String(length=42), nullable=False),
        sa.PrimaryKeyConstraint("bundle", "summary"),
    )
    op.create_table(
        "chains",
        sa.Column("machine_id", sa.String(length=32), nullable=False),
        sa.Column("hour_start", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("meter", sa.String(length=42), nullable=False),
        sa.Column("head", sa.LargeBinary(), nullable=False),
        sa.Column("length", sa.Integer(), nullable=False),
        sa.Column("minute", sa.Integer(), nullable=False),
        sa.Column("ended", sa.Boolean(), nullable=False),
        sa.Column("signature", sa.LargeBinary(), nullable=False),
        sa.Column("watt_minutes", sa.Integer(), nullable=False),
        sa.Column("gpu_minutes", sa.LargeBinary(), nullable=False),
        sa.Column("billed", sa.Integer(), nullable=True),
        sa.PrimaryKeyConstraint("machine_id", "hour_start"),
    )
    op.create_index(op.f("ix_chains_hour_start"), "chains", ["hour_start"], unique=False)
    op.create_table(
        "entries",
        sa.Column("bundle", sa.String(length=32), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("machine_id", sa.String(length=32), nullable=False),
        sa.Column("record", sa.LargeBinary(), nullable=False),
        sa.Column("leases", sa.LargeBinary(), nullable=False),
        sa.Column("evidence", sa.LargeBinary(), nullable=False),
        sa.Column("stored_samples", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("bundle", "position"),
    )
    op.create_table(
        "frozen", sa.Column("bundle", sa.String(length=32), nullable=False), sa.PrimaryKeyConstraint("bundle")
    )
    op.create_table(
        "identity",
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("leader", sa.Text(), nullable=True),
        sa.Column("term", sa.BigInteger(), nullable=False),
        sa.Column("beats", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "links",
        sa.Column("hour_start", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("hashes", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("hour_start"),
    )
    op.create_table(
        "marks",
        sa.Column("name", sa.String(length=32), nullable=False),
        sa.Column("value", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "meters",
        sa.Column("machine_id", sa.String(length=32), nullable=False),
        sa.Column("heard_at", sa.BigInteger(), nullable=False),
        sa.Column("skew", sa.BigInteger(), nullable=True),
        sa.PrimaryKeyConstraint("machine_id"),
    )
    op.create_table(
        "samples",
        sa.Column("hour_start", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("machine_id", sa.String(length=32), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("hour_start", "machine_id", "position"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "supplemented",
        sa.Column("machine_id", sa.String(length=32), nullable=False),
        sa.Column("hour_start", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("batch", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("machine_id", "hour_start"),
    )
    op.create_index(op.f("ix_supplemented_batch"), "supplemented", ["batch"], unique=False)
    op.create_table(
        "transactions",
        sa.Column("sender", sa.String(length=42), nullable=False),
        sa.Column("nonce", sa.BigInteger(), nullable=False),
        sa.Column("max_fee", sa.BigInteger(), nullable=False),
        sa.Column("tip", sa.BigInteger(), nullable=False),
        sa.Column("gas", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.Text(), nullable=False),
        sa.Column("raw", sa.LargeBinary(), nullable=False),
        sa.Column("signed_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("sender", "nonce", "max_fee"),
    )
