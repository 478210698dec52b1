"""Copies a site's events into the index, newest first, and keeps track of the blocks that are still unread.

An endpoint that has pruned its logs may answer with an empty list. So blocks count as read only once the same
endpoint has given a log from further back, which the site's hourly posts provide.
"""

import json
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, select
from web3._utils.method_formatters import log_entry_formatter

from sledger.audit.index import Index, Sealer
from sledger.audit.schema import cursors, events, gaps
from sledger.chain.abi import describe
from sledger.chain.contracts import Contracts
from sledger.chain.node import Block, number
from sledger.chain.rpc import DeclinedError, NodeError
from sledger.protocol.fields import pack_id, to_hex
from sledger.protocol.listings import Machine
from sledger.protocol.units import HOUR, format_time
from sledger.system.sql import insert_many

# The most blocks in one call. Providers word their limits freely, so these are tried in turn.
_PAGES = (2**63, 10**7, 10**6, 10**5, 10_000, 5000, 2000, 1000, 500, 100, 50, 10, 5, 1)
_PAGES_BEFORE_GROWING = 32
_KEPT_CURSORS = 256
# No reorg is this deep, so a block this old stands even if the endpoint has dropped it.
_DEEPEST_REORG = 10_000
_REVISIONS = ("MachineRetired", "MeterKeySet")


class Gap(NamedTuple):
    """Blocks whose events are unknown. `endpoint` gave no log for those from `searched` on."""

    first: int
    last: int
    searched: int
    endpoint: str

    @classmethod
    def of(cls, first: int, last: int) -> "Gap":
        return cls(first, last, last + 1, "")


def site_events(db: Connection, *conditions: ColumnElement[bool]) -> list[dict[str, Any]]:
    query = select(events.c.body).where(*conditions).order_by(events.c.block, events.c.position)
    return [json.loads(body) for body in db.scalars(query)]


def read_gaps(db: Connection, site: str) -> list[Gap]:
    return [
        Gap(*row[1:]) for row in db.execute(select(gaps).filter_by(site=site).order_by(gaps.c.first_block))
    ]


class Events:
    """`calls_left` is how many more calls it may make for logs and their times."""

    def __init__(self, index: Index, sealer: Sealer, contracts: Contracts, site: str) -> None:
        self._index, self._sealer, self._node, self._site = index, sealer, contracts.node, site
        known = contracts.deployment.contracts
        addresses = [known[name] for name in ("Registry", "Ledger", "Settlement") if name in known]
        self._filter = {"address": addresses, "topics": [None, to_hex(pack_id(site))]}
        self._oldest = contracts.deployment.block
        self._page, self._pages_read, self.calls_left = 0, 0, 0
        self._digest, self.gaps, self._top = b"", list[Gap](), self._oldest - 1

    def open(self) -> None:
        """Takes what the index holds if it is sealed, and otherwise forgets it."""
        with self._index.changing() as db:
            last = db.execute(
                select(cursors).filter_by(site=self._site).order_by(cursors.c.block.desc())
            ).first()
            self._digest, self.gaps = self._digest_of(db), read_gaps(db, self._site)
            if last and (last.digest, last.seal) == (self._digest, self._seal(last.block)):
                self._top = last.block
                return
            for table in (cursors, events, gaps):
                db.execute(table.delete().filter_by(site=self._site))
        self._digest, self.gaps, self._top = b"", [], self._oldest - 1

    def rewind(self, head: Block) -> tuple[int, bool]:
        """Forgets what a reorg took away. Gives the time up to which the chain is known to be as it was, and
        whether there was a reorg.
        """
        with self._index.reading() as db:
            query = select(cursors.c.block, cursors.c.hash).filter_by(site=self._site)
            known, times = db.execute(query.order_by(cursors.c.block.desc())).all(), dict[int, int]()

        def stands(cursor: Any) -> bool:
            found = head if cursor.block == head.number else self._node.block(cursor.block)
            times[cursor.block] = found.time if found else 0
            return bool(found.hash == cursor.hash if found else cursor.block < head.number - _DEEPEST_REORG)

        lost = 0 if not known or stands(known[0]) else bisect_left(known, True, 1, key=stands)
        if lost:
            top = known[lost].block if lost < len(known) else self._oldest - 1
            kept = [Gap.of(gap.first, min(gap.last, top)) for gap in self.gaps if gap.first <= top]
            self._save(kept, top, replaced=(top + 1, self._top))
        return times.get(self._top, 0), bool(lost)

    def advance(self, head: Block, since: int) -> list[dict[str, Any]]:
        """Up to this block, from one of the time `since`. Gives the new events, if that was lately."""
        if head.number <= self._top:
            return []
        first = self._top + 1
        self._save([*self.gaps, Gap.of(first, head.number)], head.number, block_hash=head.hash)
        if head.time > since + HOUR:
            return []
        # No endpoint prunes so soon.
        self._fill(len(self.gaps) - 1, is_recent=True)
        with self._index.reading() as db:
            return site_events(db, events.c.site == self._site, events.c.block >= first)

    def fill(self) -> None:
        """Reads the gaps, from each endpoint in turn until one has them."""
        for _ in range(self._node.endpoint_count):
            for place in reversed(range(len(self.gaps))):
                if place < len(self.gaps):
                    self._fill(place, is_recent=False)
            if not self.gaps or self.calls_left <= 0:
                return
            self._node.move_on()

    def doubt(self, first: int = 0) -> None:
        """Reads the events from this block on again. Those that are held stay until they are replaced."""
        first = max(first, self._oldest)
        if first <= self._top:
            self._save([*(gap for gap in self.gaps if gap.last < first), Gap.of(first, self._top)], self._top)

    def compare(self, machines: Mapping[str, Machine], revision: int) -> None:
        """With the Registry's state in the last block. What it shows to be missing becomes a gap."""
        statuses, revisions = dict[str, tuple[int, str]](), 0
        query = select(events).filter_by(site=self._site).order_by(events.c.block, events.c.position)
        with self._index.reading() as db:
            for row in db.execute(query):
                revisions += row.name in _REVISIONS
                if row.name in ("MachineEnrolled", "StatusLogged"):
                    statuses[row.machine_id] = row.block, json.loads(row.body).get("status", "in-service")
        wrong = [0] if revisions < revision else []
        for name, machine in machines.items():
            block, status = statuses.get(name, (0, None))
            wrong += [block] if status != machine.status else []
        if unexplained := [block for block in wrong if all(gap.last < block for gap in self.gaps)]:
            self.doubt(min(unexplained))

    def _fill(self, place: int, *, is_recent: bool) -> None:
        with suppress(NodeError):
            while self.calls_left > 0:
                gap, endpoint = self.gaps[place], self._node.name
                high = (gap.searched if gap.endpoint == endpoint else gap.last + 1) - 1
                # Below the gap, a call only looks for a log that shows how far back the endpoint's logs go.
                low = max(gap.first if is_recent else self._oldest, high - _PAGES[self._page] + 1)
                logs = self._logs(low, high)
                if logs is None or self._node.name != endpoint:
                    if logs is None and low == high:
                        self._page = 0
                        return
                    continue
                rows, read_from = self._rows(logs, gap.first, low if is_recent else gap.last + 1)
                is_first = any(row["name"] == "SiteAdded" for row in rows)
                rest = Gap(
                    gap.first,
                    read_from - 1,
                    low if read_from > high or self.calls_left > 0 else read_from,
                    endpoint,
                )
                is_over = is_first or read_from <= gap.first or rest.searched <= self._oldest
                # The next search starts afresh, since the endpoint may have got its logs back by then.
                left = [] if is_first or read_from <= gap.first else [Gap.of(*rest[:2]) if is_over else rest]
                older = [] if is_first else self.gaps[:place]
                replaced = (max(read_from, gap.first), gap.last)
                self._save([*older, *left, *self.gaps[place + 1 :]], self._top, replaced=replaced, rows=rows)
                if is_over:
                    return

    def _logs(self, low: int, high: int) -> list[Any] | None:
        """None if the endpoint declined, after which fewer blocks are asked for."""
        self.calls_left -= 1
        found = self._node.attempt(
            "eth_getLogs", self._filter | {"fromBlock": hex(low), "toBlock": hex(high)}
        )
        if isinstance(found, DeclinedError):
            smaller = (place for place, size in enumerate(_PAGES) if size <= high - low)
            self._page, self._pages_read = next(smaller, self._page), 0
            return None
        self._pages_read += 1
        if self._page and self._pages_read % _PAGES_BEFORE_GROWING == 0:
            self._page -= 1
        with self._node.talking():
            return [log_entry_formatter(log) for log in found]

    def _rows(self, logs: list[Any], first: int, read_from: int) -> tuple[list[dict[str, Any]], int]:
        """The rows from the block `first` on, and the oldest block that is then read."""
        rows, times = list[dict[str, Any]](), dict[int, int]()
        with self._node.talking():
            for log in sorted(logs, key=lambda log: -log["blockNumber"]):
                block = log["blockNumber"]
                if block >= first and (event := describe(log)):
                    if block not in times and "blockTimestamp" not in log and self.calls_left <= 0 and rows:
                        return rows, block + 1
                    times[block] = times.get(block) or self._time_of(log)
                    where = {
                        "time": format_time(times[block]),
                        "transaction": to_hex(bytes(log["transactionHash"])),
                    }
                    row = self._site, block, log["logIndex"], event.get("machineId", ""), event["event"]
                    rows.append(dict(zip(events.c.keys(), (*row, json.dumps(where | event)), strict=True)))
                read_from = min(read_from, block)
        return rows, read_from

    def _time_of(self, log: Any) -> int:
        if seconds := number(log.get("blockTimestamp") or 0):
            return seconds
        self.calls_left -= 1
        if block := self._node.block(log["blockNumber"]):
            return block.time
        raise NodeError(f"The RPC endpoint {self._node.name} lacks block {log['blockNumber']}.")

    def _save(
        self,
        unread: list[Gap],
        top: int,
        *,
        block_hash: bytes | None = None,
        replaced: tuple[int, int] = (0, -1),
        rows: Iterable[dict[str, Any]] = (),
    ) -> None:
        site, digest, rows = self._site, self._digest, list(rows)
        with self._index.changing() as db:
            stale = events.c.site == site, events.c.block.between(*replaced)
            if rows or db.execute(select(events.c.block).where(*stale).limit(1)).first():
                is_intact = self._digest_of(db) == digest
                db.execute(events.delete().where(*stale))
                insert_many(db, events, [tuple(row.values()) for row in rows])
                # What another program has changed stays unsealed, so the next audit forgets it.
                digest = self._digest_of(db) if is_intact else digest
            db.execute(gaps.delete().filter_by(site=site))
            insert_many(db, gaps, [(site, *gap) for gap in unread])
            if block_hash:
                db.execute(cursors.insert().values(site=site, block=top, hash=block_hash))
            kept = (
                select(cursors.c.block)
                .filter_by(site=site)
                .order_by(cursors.c.block.desc())
                .limit(_KEPT_CURSORS)
            )
            db.execute(
                cursors.delete()
                .filter_by(site=site)
                .where((cursors.c.block > top) | cursors.c.block.not_in(kept))
            )
            seal = self._sealer.seal(site, top, digest, *map(tuple, unread))
            db.execute(cursors.update().filter_by(site=site, block=top).values(digest=digest, seal=seal))
        self._digest, self.gaps, self._top = digest, unread, top

    def _seal(self, block: int) -> bytes:
        return self._sealer.seal(self._site, block, self._digest, *map(tuple, self.gaps))

    def _digest_of(self, db: Connection) -> bytes:
        rows = db.execute(
            select(events).filter_by(site=self._site).order_by(events.c.block, events.c.position)
        )
        return reduce(self._sealer.seal, map(tuple, rows), b"")
