"""A bundle's content in the database: fixed before anything is signed, and pruned once it is anchored."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from struct import Struct
from typing import NamedTuple

from sqlalchemy import Connection, select

from sledger.bundles.layout import Batch, Bundle, Hour, batched_shape
from sledger.bundles.writing import Companions
from sledger.custodian import inbox
from sledger.custodian.database import Database, Mark, read_mark, set_mark
from sledger.custodian.schema import (
    MAX_LATENESS,
    builds,
    chains,
    entries,
    frozen,
    has_chain,
    has_tallies,
    is_over,
    is_supplemented,
    links,
    supplemented,
    tallies,
)
from sledger.protocol.billing import Evidence, lease_lines
from sledger.protocol.codec import decode, encode, encode_items
from sledger.protocol.fields import pack_id, unpack_id
from sledger.protocol.listings import Summary
from sledger.protocol.records import Correction, LeaseLine, Record, Supplement, record_hash
from sledger.protocol.signing import Domain
from sledger.protocol.units import DAY, HOUR, MINUTE
from sledger.system.sql import upsert

# A batch is built in memory, with its samples.
MOST_IN_A_BATCH = 2000

_PAGE = 500
_LINK = Struct("32s32s")
_SUMMARY = Struct(">32s32sQQQQ")
_NO_SAMPLES = b'"samples":[]'


class Entry(NamedTuple):
    """With `stored_samples`, the evidence lists none: they are the machine's first so many in the inbox."""

    record: Record
    leases: tuple[LeaseLine, ...]
    evidence: Evidence
    stored_samples: int = 0

    @classmethod
    def of(cls, record: Record, evidence: Evidence) -> "Entry":
        return cls(record, lease_lines(evidence), evidence)


def is_frozen(db: Connection, bundle: Bundle) -> bool:
    return db.scalar(select(frozen).where(frozen.c.bundle == bundle.name)) is not None


def freeze(db: Connection, bundle: Bundle, domain: Domain, content: Iterable[Entry]) -> None:
    """The entries come in the order of the tree. A second call for one bundle fails."""
    db.execute(frozen.insert(), {"bundle": bundle.name})
    numbered = enumerate(content)
    hashes: dict[str, bytes] = {}
    while page := list(islice(numbered, _PAGE)):
        rows = [
            {
                "bundle": bundle.name,
                "position": position,
                "machine_id": entry.record.machine_id,
                "record": encode(entry.record),
                "leases": encode_items(LeaseLine, entry.leases),
                "evidence": encode(entry.evidence),
                "stored_samples": entry.stored_samples,
            }
            for position, entry in page
        ]
        db.execute(entries.insert(), rows)
        if isinstance(bundle, Batch):
            note_supplemented(db, bundle, [entry.record for _, entry in page])
        else:
            hashes |= {entry.record.machine_id: record_hash(entry.record, domain) for _, entry in page}
    if isinstance(bundle, Hour):
        packed = b"".join([_LINK.pack(pack_id(machine_id), digest) for machine_id, digest in hashes.items()])
        upsert(db, links, [{"hour_start": bundle.start, "hashes": packed}])


def note_supplemented(db: Connection, batch: Batch, supplements: Iterable[Record]) -> None:
    rows = [
        {"machine_id": each.machine_id, "hour_start": each.hour_start, "batch": batch.number}
        for each in supplements
        if not isinstance(each, Correction)
    ]
    upsert(db, supplemented, rows)


def read_links(db: Connection, hour_start: int) -> Mapping[str, bytes] | None:
    packed = db.scalar(select(links.c.hashes).where(links.c.hour_start == hour_start))
    return None if packed is None else {unpack_id(word): digest for word, digest in _LINK.iter_unpack(packed)}


def read_records(database: Database, bundle: Bundle) -> list[Record]:
    def shape(body: bytes) -> type[Record]:
        if isinstance(bundle, Hour):
            return Record
        return Correction if issubclass(batched_shape(body), Correction) else Supplement

    query = select(entries.c.record).where(entries.c.bundle == bundle.name).order_by(entries.c.position)
    with database.reading() as db:
        return [decode(shape(body), body, database.name) for body in db.scalars(query)]


def read_companions(database: Database, bundle: Bundle) -> Iterator[Companions]:
    """A page at a time, since a large site's hour does not fit in memory."""
    columns = select(entries.c.machine_id, entries.c.leases, entries.c.evidence, entries.c.stored_samples)
    for start in count(0, _PAGE):
        page = columns.where(
            entries.c.bundle == bundle.name, entries.c.position.between(start, start + _PAGE - 1)
        )
        with database.reading() as db:
            rows = db.execute(page.order_by(entries.c.position)).all()
            counts = {row.machine_id: row.stored_samples for row in rows if row.stored_samples}
            spelled = inbox.spelled_samples(db, bundle.start, counts) if isinstance(bundle, Hour) else {}
        if not rows:
            return
        for machine_id, leases, evidence, stored_samples in rows:
            whole = (
                evidence.replace(_NO_SAMPLES, b'"samples":[%b]' % spelled[machine_id])
                if stored_samples
                else evidence
            )
            yield Companions(decode(tuple[LeaseLine, ...], b"[%b]" % leases, database.name), whole)


def note_build(db: Connection, bundle: Bundle, summary: Summary, key: str) -> None:
    upsert(db, builds, [{"bundle": bundle.name, "summary": _SUMMARY.pack(*summary), "key": key}])


def read_builds(db: Connection, bundle: Bundle) -> dict[Summary, str]:
    """Each with the key that signed its records."""
    rows = db.execute(select(builds.c.summary, builds.c.key).where(builds.c.bundle == bundle.name))
    return {Summary(*_SUMMARY.unpack(summary)): key for summary, key in rows}


def move_up(db: Connection, old: Batch) -> None:
    """Free a batch's number, by giving it and each that follows the next."""
    if not is_frozen(db, old):
        return
    new = Batch(old.site, old.number + 1)
    move_up(db, new)
    for table in (frozen, entries):
        db.execute(table.update().where(table.c.bundle == old.name).values(bundle=new.name))
    db.execute(supplemented.update().where(supplemented.c.batch == old.number).values(batch=new.number))


def release_tallies(db: Connection, hour: Hour) -> None:
    """What was frozen for the hour is not what was posted, so its tallies wait again."""
    db.execute(tallies.update().where(tallies.c.published_in == hour.start).values(published_in=None))


def discard(db: Connection, bundle: Bundle) -> None:
    for table in (frozen, entries, builds):
        db.execute(table.delete().where(table.c.bundle == bundle.name))


# Longer than Ethereum takes to finalise. After a deeper reorg, the content is read back from the bundle.
SETTLING_SECONDS = 30 * MINUTE
# Intake waits while a page is deleted.
_PRUNING_PAGE = 1000


def settle(database: Database, bundle: Bundle) -> None:
    """The bundle is the oldest unsettled one of its kind, and its folder was checked."""
    with database.writing() as db:
        discard(db, bundle)
        if isinstance(bundle, Hour):
            set_mark(db, Mark.UNSETTLED_HOUR, bundle.start + HOUR)
            db.execute(links.delete().where(links.c.hour_start < bundle.start))
            db.execute(tallies.delete().where(tallies.c.published_in <= bundle.start))
            db.execute(
                supplemented.delete().where(
                    supplemented.c.hour_start < bundle.start - MAX_LATENESS - DAY, ~has_chain()
                )
            )
        else:
            set_mark(db, Mark.UNSETTLED_BATCH, bundle.number + 1)


def prune_samples(database: Database, now: float) -> bool:
    """Delete a page of the machine-hours that are billed in full, and say whether there was one."""
    with database.reading() as db:
        settled_hour = chains.c.hour_start < read_mark(db, Mark.UNSETTLED_HOUR)
        settled_batch = supplemented.c.batch < read_mark(db, Mark.UNSETTLED_BATCH)
        done = (
            settled_hour,
            is_over(now),
            (chains.c.length <= chains.c.billed) | is_supplemented(settled_batch),
            # While the chain stays, its meter offers the hour again to a new database.
            ~has_tallies(),
        )
        hour_start = db.scalar(select(chains.c.hour_start).where(*done).limit(1))
    if hour_start is None:
        return False
    with database.writing() as db:
        page = (
            select(chains.c.machine_id).where(chains.c.hour_start == hour_start, *done).limit(_PRUNING_PAGE)
        )
        inbox.drop_chains(db, hour_start, db.scalars(page).all())
    return True
