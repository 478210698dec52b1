"""The events that the index holds for a site, and the blocks that are still unread."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from sledger.audit.index import Index, Sealer
from sledger.audit.schema import cursors, events, gaps
from sledger.chain.contracts import Contracts
from sledger.chain.node import Block
from sledger.chain.rpc import NodeError
from sledger.protocol.listings import Machine
from sledger.system.sql import insert_many, upsert

_KEPT_CURSORS = 256
# No reorg is this deep, so a block this old stands even if the endpoint has dropped it.
_DEEPEST_REORG = 10_000
_REVISIONS = ("MachineRetired", "MeterKeySet")


class Gap(NamedTuple):
    """Blocks whose events are unknown."""

    first: int
    last: int


def site_events(db: Connection, *conditions: ColumnElement[bool]) -> list[dict[str, Any]]:
    query = select(events.c.body).where(*conditions).order_by(events.c.block, events.c.position)
    return [json.loads(body) for body in db.scalars(query)]


class Events:
    """They are sealed together with the gaps. `top` is the chain's last block at the last look."""

    def __init__(self, index: Index, sealer: Sealer, contracts: Contracts, site: str) -> None:
        self._index, self._sealer, self._node, self._site = index, sealer, contracts.node, site
        self._oldest = contracts.deployment.block
        self._digest, self.gaps, self.top = b"", list[Gap](), self._oldest - 1

    def open(self) -> None:
        """Takes what the index holds if it is sealed, and otherwise forgets it."""
        with self._index.changing() as db:
            last = db.execute(
                select(cursors).filter_by(site=self._site).order_by(cursors.c.block.desc())
            ).first()
            unread = db.execute(select(gaps).filter_by(site=self._site).order_by(gaps.c.first_block))
            self.gaps = [Gap(*row[1:]) for row in unread]
            self._digest = self._digest_of(db)
            if last and (last.digest, last.seal) == (
                self._digest,
                self._seal(last.block, self._digest, self.gaps),
            ):
                self.top = last.block
                return
            for table in (cursors, events, gaps):
                db.execute(table.delete().filter_by(site=self._site))
        self._digest, self.gaps, self.top = b"", [], self._oldest - 1

    def rewind(self, head: Block) -> tuple[int, bool]:
        """Forgets what a reorg took away. Gives the time up to which the chain is known to be as it was, and
        whether there was a reorg.
        """
        with self._index.reading() as db:
            query = select(cursors.c.block, cursors.c.hash).filter_by(site=self._site)
            known, times = db.execute(query.order_by(cursors.c.block.desc())).all(), dict[int, int]()

        def stands(cursor: Any) -> bool:
            found = head if cursor.block == head.number else self._node.block(cursor.block)
            is_beyond_reorgs = cursor.block < head.number - _DEEPEST_REORG
            if not (found or self._node.is_development or is_beyond_reorgs):
                raise NodeError(f"The RPC endpoint {self._node.name} lacks block {cursor.block}. Try again.")
            times[cursor.block] = found.time if found else 0
            return bool(found.hash == cursor.hash if found else is_beyond_reorgs)

        lost = 0 if not known or stands(known[0]) else bisect_left(known, True, 1, key=stands)
        if lost:
            deepest = 0 if self._node.is_development else known[-1].block - _DEEPEST_REORG
            top = known[lost].block if lost < len(known) else max(self._oldest - 1, deepest)
            kept = [Gap(gap.first, min(gap.last, top)) for gap in self.gaps if gap.first <= top]
            self.save(kept, top, block_hash=None if lost < len(known) else b"?", replaced=(top + 1, self.top))
        return times.get(self.top, 0), bool(lost)

    def since(self, block: int) -> list[dict[str, Any]]:
        with self._index.reading() as db:
            return site_events(db, events.c.site == self._site, events.c.block >= block)

    def doubt(self, first: int = 0) -> None:
        """Reads the events from this block on again. Those that are held stay until they are replaced."""
        first = max(first, self._oldest)
        if first <= self.top:
            self.save([*(gap for gap in self.gaps if gap.last < first), Gap(first, self.top)], self.top)

    def compare(self, machines: Mapping[str, Machine], revision: int) -> None:
        """With the Registry's state in the last block. What it shows to be missing becomes a gap."""
        statuses, revisions = dict[str, tuple[int, str]](), 0
        with self._index.reading() as db:
            for row in self._rows(db):
                revisions += row.name in _REVISIONS
                if row.name in ("MachineEnrolled", "StatusLogged"):
                    statuses[row.machine_id] = row.block, json.loads(row.body).get("status", "in-service")
        wrong = [0] if revisions < revision else []
        for name, machine in machines.items():
            block, status = statuses.get(name, (0, None))
            wrong += [block] if status != machine.status else []
        if unexplained := [block for block in wrong if all(gap.last < block for gap in self.gaps)]:
            self.doubt(min(unexplained))

    def save(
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
                upsert(db, events, rows)
                # What another program has changed stays unsealed, so the next audit forgets it.
                digest = self._digest_of(db) if is_intact else digest
            db.execute(gaps.delete().filter_by(site=site))
            insert_many(db, gaps, [(site, *gap) for gap in unread])
            if block_hash:
                upsert(db, cursors, [{"site": site, "block": top, "hash": block_hash}])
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
            seal = self._seal(top, digest, unread)
            db.execute(cursors.update().filter_by(site=site, block=top).values(digest=digest, seal=seal))
        self._digest, self.gaps, self.top = digest, unread, top

    def _seal(self, block: int, digest: bytes, unread: list[Gap]) -> bytes:
        return self._sealer.seal(self._site, block, digest, *map(tuple, unread))

    def _digest_of(self, db: Connection) -> bytes:
        return reduce(self._sealer.seal, map(tuple, self._rows(db)), b"")

    def _rows(self, db: Connection) -> Iterable[Any]:
        query = select(events).filter_by(site=self._site).order_by(events.c.block, events.c.position)
        return db.execute(query)
