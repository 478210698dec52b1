"""The queue of corrections. A command fills it, and the service, which alone holds the key, posts them."""

import time
import zlib
from collections.abc import Iterable
from itertools import islice

from sqlalchemy import bindparam, func, select

from sledger.bundles.layout import Batch
from sledger.chain.contracts import Contracts
from sledger.custodian import frozen
from sledger.custodian.database import Database
from sledger.custodian.frozen import Entry
from sledger.custodian.restating import Restatement
from sledger.custodian.schema import corrections, identity
from sledger.errors import InputError
from sledger.protocol.billing import Evidence
from sledger.protocol.codec import decode, encode
from sledger.protocol.records import Correction
from sledger.protocol.signing import Domain
from sledger.system.sql import upsert

_POSTING_SECONDS = 60


def queue(database: Database, restatements: Iterable[Restatement]) -> None:
    rows = (
        {
            "hour_start": entry.record.hour_start,
            "machine_id": entry.record.machine_id,
            "record": encode(entry.record),
            "evidence": zlib.compress(encode(entry.evidence), 1),
        }
        for entry, _ in restatements
    )
    # A page at a time, since intake waits for each.
    while page := list(islice(rows, frozen.MOST_IN_A_BATCH)):
        with database.changing() as db:
            upsert(db, corrections, page)


def waiting(database: Database) -> int:
    with database.reading() as db:
        return db.scalar(select(func.count()).select_from(corrections)) or 0


def _is_posting(database: Database, contracts: Contracts, site: str) -> bool:
    # In this order, since a correction goes from the queue to a frozen batch, and then to the chain.
    if waiting(database):
        return True
    batch = Batch(site, contracts.ledger.next_batch(site))
    with database.reading() as db:
        return frozen.is_frozen(db, batch)


def require_none_waiting(database: Database, contracts: Contracts, site: str) -> None:
    if _is_posting(database, contracts, site):
        raise InputError(
            "The custodian still has a batch to post, which may change these hours. Try again when it has. "
            "If it does not, see `sledger custodian doctor`."
        )


def wait_until_posted(database: Database, contracts: Contracts, site: str) -> bool:
    """False if the service is not running, or takes over a minute."""
    deadline = time.monotonic() + _POSTING_SECONDS
    while _is_posting(database, contracts, site):
        with database.reading() as db:
            if time.monotonic() > deadline or not db.scalar(select(identity.c.leader)):
                return False
        time.sleep(1)
    return True


def freeze_batch(database: Database, batch: Batch, domain: Domain) -> bool:
    with database.writing() as db:
        rows = db.execute(select(corrections).limit(frozen.MOST_IN_A_BATCH).with_for_update()).all()
        content = (
            Entry.of(
                decode(Correction, row.record, database.name),
                decode(Evidence, zlib.decompress(row.evidence), database.name),
            )
            for row in sorted(rows, key=lambda row: (row.machine_id, row.hour_start))
        )
        frozen.freeze(db, batch, domain, content)
        taken = corrections.delete().filter_by(hour_start=bindparam("hour"), machine_id=bindparam("machine"))
        db.execute(taken, [{"hour": row.hour_start, "machine": row.machine_id} for row in rows])
    return True
