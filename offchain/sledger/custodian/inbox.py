"""The samples that no anchored bundle holds yet, and where each meter's hour stands."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from struct import Struct
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, select

from sledger.custodian.schema import chains, samples, tallies
from sledger.protocol.billing import Sums
from sledger.protocol.codec import decode, encode, encode_items
from sledger.protocol.samples import Head, Sample
from sledger.protocol.tallies import Tally
from sledger.system.sql import insert_many, upsert

_HOLDER_MINUTES = Struct(">32sH")


class Chain(NamedTuple):
    """One machine's hour. `signature` is `meter`'s, of the last checkpoint."""

    machine_id: str
    hour_start: int
    meter: str
    head: Head
    ended: bool = False
    signature: bytes | None = None
    sums: Sums = Sums()
    billed: int | None = None


def find_chains(db: Connection, *conditions: ColumnElement[bool]) -> Iterator[Chain]:
    for row in db.execute(select(chains).where(*conditions)):
        machine_id, hour_start, meter, head, length, minute, ended, signature, watts, holders, billed = row
        sums = Sums(length, watts, dict(_HOLDER_MINUTES.iter_unpack(holders)))
        yield Chain(machine_id, hour_start, meter, Head(head, length, minute), ended, signature, sums, billed)


def extend_chains(db: Connection, extended: Sequence[tuple[Chain, Sequence[Sample]]]) -> None:
    """Store each chain, and the samples that brought it there."""
    upsert(db, chains, [_row(chain) for chain, _ in extended])
    uploads = [
        {
            "hour_start": chain.hour_start,
            "machine_id": chain.machine_id,
            "position": chain.head.length - len(added),
            "body": encode_items(Sample, added),
        }
        for chain, added in extended
        if added
    ]
    if uploads:
        db.execute(samples.insert(), uploads)


def store_tallies(db: Connection, signed: Sequence[tuple[Tally, str]]) -> None:
    """Each with its signer. One that is here already stays as it is."""
    rows: list[tuple[object, ...]] = [
        (tally.machine_id, tally.last_hour, tally.holder, meter, tally.signature, encode(tally), None)
        for tally, meter in signed
    ]
    insert_many(db, tallies, rows, "ON CONFLICT DO NOTHING")


def drop_chains(db: Connection, hour_start: int, machine_ids: Collection[str]) -> None:
    for table in (samples, chains) if machine_ids else ():
        delete = table.delete().where(
            table.c.hour_start == hour_start, table.c.machine_id == bindparam("machine")
        )
        db.execute(delete, [{"machine": machine_id} for machine_id in machine_ids])


def spelled_samples(db: Connection, hour_start: int, counts: Mapping[str, int]) -> dict[str, bytes]:
    """Each machine's first so many samples, as the inside of a JSON list. A count never splits an upload."""
    query = (
        select(samples.c.machine_id, samples.c.position, samples.c.body)
        .where(samples.c.hour_start == hour_start, samples.c.machine_id.in_(counts))
        .order_by(samples.c.machine_id, samples.c.position)
    )
    bodies = defaultdict(list)
    for machine_id, position, body in db.execute(query).all():
        if position < counts[machine_id]:
            bodies[machine_id].append(body)
    return {machine_id: b",".join(bodies[machine_id]) for machine_id in counts}


def read_samples(db: Connection, chain: Chain) -> tuple[Sample, ...]:
    spelled = spelled_samples(db, chain.hour_start, {chain.machine_id: chain.head.length})
    return decode(tuple[Sample, ...], b"[%b]" % spelled[chain.machine_id], "The stored samples")


def oldest_hours(db: Connection, machine_ids: Collection[str]) -> dict[str, int]:
    query = select(chains.c.machine_id, func.min(chains.c.hour_start)).where(
        chains.c.machine_id.in_(machine_ids)
    )
    return {row[0]: row[1] for row in db.execute(query.group_by(chains.c.machine_id))}


def count_ended(db: Connection, hour_start: int) -> int:
    return db.scalar(select(func.count()).where(chains.c.hour_start == hour_start, chains.c.ended)) or 0


def any_unended(db: Connection, hour_start: int, since_minute: int) -> bool:
    unended = (chains.c.hour_start == hour_start, ~chains.c.ended, chains.c.minute >= since_minute)
    return bool(db.scalar(select(exists().where(*unended))))


def _row(chain: Chain) -> dict[str, Any]:
    return {
        "machine_id": chain.machine_id,
        "hour_start": chain.hour_start,
        "meter": chain.meter,
        "head": chain.head.hash,
        "length": chain.head.length,
        "minute": chain.head.minute,
        "ended": chain.ended,
        "signature": chain.signature,
        "watt_minutes": chain.sums.watt_minutes,
        "gpu_minutes": b"".join([_HOLDER_MINUTES.pack(*held) for held in chain.sums.gpu_minutes.items()]),
        "billed": chain.billed,
    }
