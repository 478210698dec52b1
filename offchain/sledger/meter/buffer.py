"""The meter's SQLite file: signed samples and tallies, and how much of them the custodian has."""

import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from sledger.errors import InputError, UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.protocol.samples import Head, Sample
from sledger.protocol.signing import Domain
from sledger.protocol.tallies import TALLY_HOURS, Tally
from sledger.protocol.units import HOUR
from sledger.system.formats import Format
from sledger.wire.uplink import Receipt, SignedSample, Upload

# Both count metered hours, and not time, so that no jump of the clock can empty the buffer.
KEPT_HOURS = 7 * 24
MOST_HOURS = 30 * 24

_SCHEMA = """
CREATE TABLE identity (owner TEXT NOT NULL);
CREATE TABLE hours (
    hour_start INTEGER PRIMARY KEY,
    head BLOB NOT NULL,
    length INTEGER NOT NULL,
    minute INTEGER NOT NULL,
    end_signature BLOB,
    delivered INTEGER NOT NULL DEFAULT 0,
    end_delivered INTEGER NOT NULL DEFAULT 0,
    refusal TEXT,
    -- Delivered to an earlier run of the custodian, and not yet offered to this one.
    in_doubt INTEGER NOT NULL DEFAULT 0,
    -- Signed by a clock that ran ahead, and so never to be billed.
    withheld INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE samples (
    hour_start INTEGER NOT NULL REFERENCES hours ON DELETE CASCADE,
    position INTEGER NOT NULL,
    sample BLOB NOT NULL,
    signature BLOB NOT NULL,
    PRIMARY KEY (hour_start, position)
);
-- So that a clock which steps back cannot sign these again.
CREATE TABLE forgotten (hour_start INTEGER PRIMARY KEY);
CREATE TABLE last_receipt (run TEXT, oldest_held INTEGER, time REAL, skew REAL, custodian TEXT);
INSERT INTO last_receipt DEFAULT VALUES;
"""
# A row for each booking that held a GPU in the hour. It gets its tally as the hour ends.
_BOOKINGS = """
CREATE TABLE bookings (
    hour_start INTEGER NOT NULL REFERENCES hours ON DELETE CASCADE,
    holder BLOB NOT NULL,
    tally BLOB,
    PRIMARY KEY (hour_start, holder)
)"""
# The condition that an hour has something left to deliver.
OWED = "(delivered < length OR (end_signature IS NOT NULL AND NOT end_delivered) OR in_doubt)"


def _create(db: sqlite3.Connection, owner: str) -> None:
    # One by one, since `executescript` would end the transaction.
    for statement in _SCHEMA.split(";"):
        db.execute(statement)
    db.execute("INSERT INTO identity VALUES (?)", (owner,))
    _add_bookings(db)


def _add_bookings(db: sqlite3.Connection) -> None:
    db.execute(_BOOKINGS)


FORMAT = Format(
    title="a meter's buffer",
    setting="`data`",
    create=_create,
    migrations=(_add_bookings,),
    owner_in="identity",
)


class BufferedHour(NamedTuple):
    head: Head
    ended: bool


class Buffer:
    """Each change is on disk before its method returns."""

    def __init__(self, path: Path, domain: Domain, machine_id: str) -> None:
        self._path = path
        self._machine_id = machine_id
        self._lock = Lock()
        with _reporting(path):
            self._db = sqlite3.connect(path, check_same_thread=False)
        owner = _owner(domain, machine_id)
        with self._transaction() as db:
            stored = _version(db, path, owner)
            db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
            )
            if stored != FORMAT.version:
                db.execute("BEGIN IMMEDIATE")
                FORMAT.upgrade(db, db.execute, stored, owner)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def open_hour(self, hour_start: int, start: Head) -> BufferedHour:
        """The hour as it stands, begun at `start` if it is new."""
        with self._transaction() as db:
            if db.execute("SELECT 1 FROM forgotten WHERE hour_start = ?", (hour_start,)).fetchone():
                return BufferedHour(start, ended=True)
            db.execute(
                "INSERT OR IGNORE INTO hours (hour_start, head, length, minute) VALUES (?, ?, ?, ?)",
                (hour_start, *start),
            )
            *head, end, withheld = db.execute(
                "SELECT head, length, minute, end_signature, withheld FROM hours WHERE hour_start = ?",
                (hour_start,),
            ).fetchone()
        return BufferedHour(Head(*head), bool(end or withheld))

    def append(self, hour_start: int, signed: SignedSample, head: Head, bookings: Collection[bytes]) -> None:
        with self._transaction() as db:
            db.executemany(
                "INSERT OR IGNORE INTO bookings VALUES (?, ?, NULL)", [(hour_start, ref) for ref in bookings]
            )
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

    def booked_minutes(self, hour_start: int) -> dict[bytes, int]:
        """The GPU-minutes that the hour's samples give each of its bookings. A withheld hour has none."""
        with self._transaction() as db:
            booked = db.execute(
                "SELECT holder FROM bookings JOIN hours USING (hour_start)"
                " WHERE hour_start = ? AND NOT withheld ORDER BY 1",
                (hour_start,),
            ).fetchall()
            minutes, query = Counter[bytes](), "SELECT sample FROM samples WHERE hour_start = ?"
            for (body,) in db.execute(query, (hour_start,)) if booked else ():
                # A damaged sample counts for nothing, and must not keep the hour from ending.
                with suppress(InputError):
                    minutes.update({ref: len(gpus) for ref, gpus in decode(Sample, body, "").holders.items()})
        return {ref: minutes[ref] for (ref,) in booked}

    def reach(self, hour_start: int) -> int:
        """How many hours a tally that ends with this one may cover: none that is gone or withheld."""
        with self._transaction() as db:
            rows = db.execute("SELECT hour_start FROM hours WHERE NOT withheld")
            kept = {start for (start,) in rows}
        return next((n for n in range(1, TALLY_HOURS) if hour_start - n * HOUR not in kept), TALLY_HOURS)

    def tally(self, hour_start: int, holder: bytes) -> Tally | None:
        """The one that ends with this hour, unless it is damaged."""
        query = "SELECT tally FROM bookings WHERE hour_start = ? AND holder = ? AND tally NOTNULL"
        with self._transaction() as db, suppress(InputError):
            for (body,) in db.execute(query, (hour_start, holder)).fetchall():
                return decode(Tally, body, "")
        return None

    def end_hour(self, hour_start: int, signature: bytes, tallies: Sequence[Tally]) -> None:
        with self._transaction() as db:
            db.executemany(
                "UPDATE bookings SET tally = ? WHERE hour_start = ? AND holder = ?",
                [(encode(tally), hour_start, tally.holder) for tally in tallies],
            )
            db.execute("UPDATE hours SET end_signature = ? WHERE hour_start = ?", (signature, hour_start))

    def withhold(self, after: float) -> int:
        """Never deliver, nor add to, the hours signed so far that begin after this time. Return how many."""
        with self._transaction() as db:
            return db.execute(
                "UPDATE hours SET withheld = 1"
                " WHERE hour_start > ? AND length > 0 AND delivered = 0 AND NOT withheld",
                (after,),
            ).rowcount

    def undelivered_hours(self) -> list[int]:
        with self._transaction() as db:
            rows = db.execute(f"SELECT hour_start FROM hours WHERE {OWED} AND NOT withheld ORDER BY 1")
            return [hour_start for (hour_start,) in rows]

    def undelivered(self, hour_start: int) -> Upload:
        """What the custodian lacks of the hour, which may be nothing."""
        with self._transaction() as db:
            hour = db.execute(
                "SELECT delivered, end_signature FROM hours WHERE hour_start = ? AND NOT withheld",
                (hour_start,),
            ).fetchone()
            if hour is None:
                return Upload(1, self._machine_id, hour_start, 0, (), None)
            offset, end = hour
            rows = db.execute(
                "SELECT sample, signature FROM samples"
                " WHERE hour_start = ? AND position >= ? ORDER BY position",
                (hour_start, offset),
            ).fetchall()
            query = "SELECT tally FROM bookings WHERE hour_start = ? AND tally NOTNULL ORDER BY holder"
            tallies = tuple(
                decode(Tally, body, str(self._path)) for (body,) in db.execute(query, (hour_start,))
            )
        samples = tuple(SignedSample(decode(Sample, body, str(self._path)), signed) for body, signed in rows)
        return Upload(1, self._machine_id, hour_start, offset, samples, end, tallies=tallies)

    def acknowledge(
        self, hour_start: int, receipt: Receipt, custodian: str | None = None, skew: float | None = None
    ) -> None:
        """A receipt from a new run puts in doubt every hour that the run before had not anchored."""
        with self._transaction() as db:
            db.execute(
                "UPDATE hours SET in_doubt = 1"
                " WHERE hour_start >= (SELECT oldest_held FROM last_receipt WHERE run != ?)",
                (receipt.run,),
            )
            db.execute(
                "UPDATE hours SET delivered = min(?, length), end_delivered = ?, refusal = ?, in_doubt = 0"
                " WHERE hour_start = ?",
                (receipt.count, receipt.ended, receipt.refused and receipt.refused[:300], hour_start),
            )
            db.execute(
                "UPDATE last_receipt SET run = ?, oldest_held = ?, time = ?, skew = ?, custodian = ?",
                (receipt.run, receipt.oldest_held, receipt.time, skew, custodian),
            )

    def last_run(self) -> str | None:
        with self._transaction() as db:
            run: str | None = db.execute("SELECT run FROM last_receipt").fetchone()[0]
        return run

    def forget(self, this_hour: int) -> list[int]:
        """Drop anchored hours beyond those kept, and any beyond the cap. Return those still owed."""
        with self._transaction() as db:
            anchored = db.execute(
                f"SELECT hour_start FROM hours WHERE end_delivered AND NOT {OWED}"
                " AND hour_start < (SELECT coalesce(oldest_held, :now) FROM last_receipt)"
                " AND hour_start < (SELECT hour_start FROM hours WHERE hour_start < :now"
                "  ORDER BY 1 DESC LIMIT 1 OFFSET :kept - 1)",
                {"now": this_hour, "kept": KEPT_HOURS},
            ).fetchall()
            _drop(db, [hour_start for (hour_start,) in anchored])
            # The first test ages out a refused hour. The second holds even if the clock is far behind.
            excess = db.execute(
                f"SELECT hour_start, {OWED} AND NOT withheld FROM hours WHERE hour_start < ("
                "  SELECT hour_start FROM hours WHERE hour_start <= :now"
                "  UNION ALL SELECT hour_start FROM forgotten WHERE hour_start <= :now"
                "  ORDER BY 1 DESC LIMIT 1 OFFSET :most - 1"
                ") OR hour_start IN ("
                "  SELECT hour_start FROM hours ORDER BY abs(hour_start - :now) LIMIT -1 OFFSET :most)",
                {"now": this_hour, "most": MOST_HOURS},
            ).fetchall()
            _drop(db, [hour_start for hour_start, _ in excess])
        return sorted(hour_start for hour_start, owed in excess if owed)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, _reporting(self._path), self._db:
            yield self._db


@contextmanager
def reading(
    path: Path, domain: Domain, machine_id: str, *, any_version: bool = False
) -> Iterator[sqlite3.Connection]:
    """One moment of a buffer that a running meter may be writing. `any_version` is for version 1's tables."""
    uri = f"{path.resolve().as_uri()}?mode=ro"
    with _reporting(path), closing(sqlite3.connect(uri, uri=True)) as db:
        db.execute("BEGIN")
        stored = _version(db, path, _owner(domain, machine_id))
        if not (stored and any_version):
            FORMAT.require_current(stored, str(path))
        yield db


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise UnreachableError(
            f"{path}: {error}. Check the disk, its free space and the file's permissions."
        ) from None


def _version(db: sqlite3.Connection, path: Path, owner: str) -> int:
    tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master")]
    return FORMAT.stored_version(db.execute, tables, str(path), owner)


def _owner(domain: Domain, machine_id: str) -> str:
    return f"machine {machine_id} of Ledger {domain.ledger} on chain {domain.chain_id}"


def _drop(db: sqlite3.Connection, hours: list[int]) -> None:
    for hour_start in hours:
        db.execute("DELETE FROM hours WHERE hour_start = ?", (hour_start,))
        db.execute("INSERT INTO forgotten VALUES (?)", (hour_start,))
