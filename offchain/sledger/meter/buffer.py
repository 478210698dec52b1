"""The meter's SQLite file: signed samples, and how many of them the custodian has."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from sledger.errors import InputError, UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.protocol.samples import Head, Sample
from sledger.protocol.signing import Domain
from sledger.protocol.uplink import Receipt, SignedSample, Upload

_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE identity (owner TEXT NOT NULL);
CREATE TABLE hours (
    hour_start INTEGER PRIMARY KEY,
    head BLOB NOT NULL,
    length INTEGER NOT NULL,
    minute INTEGER NOT NULL,
    end_signature BLOB,
    delivered INTEGER NOT NULL DEFAULT 0,
    end_delivered INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE samples (
    hour_start INTEGER NOT NULL REFERENCES hours ON DELETE CASCADE,
    position INTEGER NOT NULL,
    sample BLOB NOT NULL,
    signature BLOB NOT NULL,
    PRIMARY KEY (hour_start, position)
);
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class BufferedHour(NamedTuple):
    head: Head
    ended: bool


class Buffer:
    """Each change is on disk before its method returns."""

    def __init__(self, path: Path, domain: Domain, machine_id: str) -> None:
        self._path = path
        self._machine_id = machine_id
        self._lock = Lock()
        with self._reporting():
            self._db = sqlite3.connect(path, check_same_thread=False)
        owner = f"machine {machine_id} of Ledger {domain.ledger} on chain {domain.chain_id}"
        with self._transaction() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > _VERSION:
                raise InputError(f"{path}: a newer Sledger wrote it (format {version}). Upgrade Sledger.")
            db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
            )
            if version == 0:
                db.executescript(_SCHEMA)
            db.execute("INSERT INTO identity SELECT ? WHERE NOT EXISTS (SELECT * FROM identity)", (owner,))
            (stored,) = db.execute("SELECT owner FROM identity").fetchone()
        if stored != owner:
            raise InputError(f"{path}: it belongs to {stored}. Set `data` to a new folder.")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def open_hour(self, hour_start: int, start: Head) -> BufferedHour:
        """The hour as it stands, begun at `start` if it is new."""
        with self._transaction() as db:
            db.execute(
                "INSERT OR IGNORE INTO hours (hour_start, head, length, minute) VALUES (?, ?, ?, ?)",
                (hour_start, *start),
            )
            *head, end = db.execute(
                "SELECT head, length, minute, end_signature FROM hours WHERE hour_start = ?", (hour_start,)
            ).fetchone()
        return BufferedHour(Head(*head), end is not None)

    def append(self, hour_start: int, signed: SignedSample, head: Head) -> None:
        with self._transaction() as db:
            db.execute(
                "INSERT INTO samples VALUES (?, ?, ?, ?)",
                (hour_start, head.length - 1, encode(signed.sample), signed.signature),
            )
            db.execute(
                "UPDATE hours SET head = ?, length = ?, minute = ? WHERE hour_start = ?", (*head, hour_start)
            )

    def unended_hours(self, before: int) -> dict[int, Head]:
        with self._transaction() as db:
            rows = db.execute(
                "SELECT hour_start, head, length, minute FROM hours"
                " WHERE end_signature IS NULL AND hour_start < ?",
                (before,),
            )
            return {hour_start: Head(*head) for hour_start, *head in rows}

    def end_hour(self, hour_start: int, signature: bytes) -> None:
        with self._transaction() as db:
            db.execute("UPDATE hours SET end_signature = ? WHERE hour_start = ?", (signature, hour_start))

    def undelivered_hours(self) -> list[int]:
        with self._transaction() as db:
            rows = db.execute(
                "SELECT hour_start FROM hours"
                " WHERE delivered < length OR (end_signature IS NOT NULL AND NOT end_delivered) ORDER BY 1"
            )
            return [hour_start for (hour_start,) in rows]

    def undelivered(self, hour_start: int) -> Upload:
        with self._transaction() as db:
            offset, end = db.execute(
                "SELECT delivered, end_signature FROM hours WHERE hour_start = ?", (hour_start,)
            ).fetchone()
            rows = db.execute(
                "SELECT sample, signature FROM samples"
                " WHERE hour_start = ? AND position >= ? ORDER BY position",
                (hour_start, offset),
            ).fetchall()
        samples = tuple(SignedSample(decode(Sample, body, str(self._path)), signed) for body, signed in rows)
        return Upload(1, self._machine_id, hour_start, offset, samples, end)

    def acknowledge(self, hour_start: int, receipt: Receipt) -> None:
        with self._transaction() as db:
            db.execute(
                "UPDATE hours SET delivered = min(?, length), end_delivered = ? WHERE hour_start = ?",
                (receipt.count, receipt.ended, hour_start),
            )

    def forget_delivered(self, before: int) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM hours WHERE end_delivered AND hour_start < ?", (before,))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._reporting(), self._db:
            yield self._db

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise UnreachableError(
                f"{self._path}: {error}. Check the disk and the file's permissions."
            ) from None
