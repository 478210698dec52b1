"""The custodian's database. Each change is on disk before its method returns."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import URL, ColumnElement, Connection, Table, create_engine, event, select
from sqlalchemy.exc import DBAPIError

from sledger.custodian import schema
from sledger.custodian.schema import chains, frozen_hours, frozen_records, identity, samples, summaries
from sledger.errors import InputError, UnreachableError
from sledger.protocol.billing import Evidence
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import keccak
from sledger.protocol.listings import Summary
from sledger.protocol.records import Record
from sledger.protocol.samples import Head, Sample
from sledger.protocol.signing import Domain, abi_words


class StoredChain(NamedTuple):
    head: Head
    ended: bool
    signature: bytes | None


class Store:
    def __init__(self, path: Path, domain: Domain, site: str) -> None:
        self._name = str(path)
        self._engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 60})
        event.listen(self._engine, "connect", _make_durable)
        owner = f"site {site} of Ledger {domain.ledger} on chain {domain.chain_id}"
        with self._transaction() as db:
            identity.create(db, checkfirst=True)
            stored = db.execute(select(identity.c.version, identity.c.owner)).first()
            if stored is None:
                schema.metadata.create_all(db)
                db.execute(identity.insert().values(version=schema.VERSION, owner=owner, checked_until=0))
            elif stored.version > schema.VERSION:
                raise InputError(
                    f"{path}: a newer Sledger wrote it (format {stored.version}). Upgrade Sledger."
                )
            elif stored.owner != owner:
                raise InputError(f"{path}: it belongs to {stored.owner}. Set `data` to a new folder.")

    def close(self) -> None:
        self._engine.dispose()

    def chain(self, machine_id: str, hour_start: int, meter: str) -> StoredChain | None:
        """What another key signed does not count: governance replaced it, and this custodian heard late."""
        query = select(chains).where(_of(chains, machine_id, hour_start), chains.c.meter == meter)
        with self._transaction() as db:
            row = db.execute(query).first()
        return StoredChain(Head(row.head, row.length, row.minute), row.ended, row.signature) if row else None

    def samples(self, machine_id: str, hour_start: int, count: int) -> tuple[Sample, ...]:
        """The hour's first `count` samples, which never change and so agree with any earlier `chain`."""
        query = select(samples.c.sample).where(
            _of(samples, machine_id, hour_start), samples.c.position < count
        )
        with self._transaction() as db:
            bodies = db.scalars(query.order_by(samples.c.position)).all()
        return tuple(decode(Sample, body, self._name) for body in bodies)

    def extend_chain(
        self, machine_id: str, hour_start: int, meter: str, added: Sequence[Sample], chain: StoredChain
    ) -> None:
        key = {"machine_id": machine_id, "hour_start": hour_start}
        head, length, minute = chain.head
        with self._transaction() as db:
            db.execute(chains.delete().where(_of(chains, machine_id, hour_start)))
            replaced = samples.c.position >= length - len(added)
            db.execute(samples.delete().where(_of(samples, machine_id, hour_start), replaced))
            state = {"head": head, "length": length, "minute": minute, "meter": meter}
            db.execute(chains.insert(), key | state | {"ended": chain.ended, "signature": chain.signature})
            for position, sample in enumerate(added, length - len(added)):
                db.execute(samples.insert(), key | {"position": position, "sample": encode(sample)})

    def ended_machines(self, hour_start: int) -> set[tuple[str, str]]:
        """Each with the meter key that ended its hour."""
        query = select(chains.c.machine_id, chains.c.meter).where(
            chains.c.hour_start == hour_start, chains.c.ended
        )
        with self._transaction() as db:
            return {(row.machine_id, row.meter) for row in db.execute(query)}

    def is_frozen(self, hour_start: int) -> bool:
        with self._transaction() as db:
            return db.scalar(select(frozen_hours).where(frozen_hours.c.hour_start == hour_start)) is not None

    def freeze(self, hour_start: int, content: Iterable[tuple[Record, Evidence]]) -> None:
        """All of the hour or none of it, and only once."""
        with self._transaction() as db:
            db.execute(frozen_hours.insert(), {"hour_start": hour_start})
            for record, evidence in content:
                key = {"hour_start": hour_start, "machine_id": record.machine_id}
                db.execute(
                    frozen_records.insert(), key | {"record": encode(record), "evidence": encode(evidence)}
                )

    def frozen_records(self, hour_start: int) -> list[Record]:
        return [decode(Record, body, self._name) for body in self._frozen("record", hour_start)]

    def frozen_evidence(self, hour_start: int) -> Iterator[Evidence]:
        return (decode(Evidence, body, self._name) for body in self._frozen("evidence", hour_start))

    def remember_summary(self, hour_start: int, summary: Summary) -> None:
        if not self.has_built(hour_start, summary):
            with self._transaction() as db:
                db.execute(
                    summaries.insert(), {"hour_start": hour_start, "fingerprint": _fingerprint(summary)}
                )

    def has_built(self, hour_start: int, summary: Summary) -> bool:
        query = select(summaries).filter_by(hour_start=hour_start, fingerprint=_fingerprint(summary))
        with self._transaction() as db:
            return db.scalar(query) is not None

    def checked_until(self) -> int:
        with self._transaction() as db:
            return int(db.execute(select(identity.c.checked_until)).scalar_one())

    def set_checked_until(self, hour_start: int) -> None:
        with self._transaction() as db:
            db.execute(
                identity.update()
                .where(identity.c.checked_until != hour_start)
                .values(checked_until=hour_start)
            )

    def _frozen(self, column: str, hour_start: int) -> Iterator[bytes]:
        # SQLite compares text bytewise, which is the order of the tree.
        query = select(frozen_records.c[column]).where(frozen_records.c.hour_start == hour_start)
        with self._transaction() as db:
            yield from db.scalars(query.order_by(frozen_records.c.machine_id))

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as db:
                yield db
        except DBAPIError as error:
            raise UnreachableError(
                f"{self._name}: {error.orig}. Check the disk and its permissions."
            ) from None


def _make_durable(connection: Any, _: object) -> None:
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")


def _of(table: Table, machine_id: str, hour_start: int) -> ColumnElement[bool]:
    return (table.c.hour_start == hour_start) & (table.c.machine_id == machine_id)


def _fingerprint(summary: Summary) -> bytes:
    return keccak(abi_words(*summary))
