"""Copies a site's events into the index, whatever a node's limits, and through reorgs."""

import json
from functools import cache, reduce
from typing import Any

from eth_typing import HexStr
from eth_utils.address import to_checksum_address
from sqlalchemy import ColumnElement, Connection, select
from web3.exceptions import BlockNotFound
from web3.types import FilterParams, LogReceipt

from sledger.audit.site.index import Index
from sledger.audit.site.schema import cursors, events
from sledger.audit.site.sealing import Sealer
from sledger.chain.abi import describe
from sledger.chain.contracts import Contracts
from sledger.chain.node import Node, NodeError
from sledger.protocol.fields import pack_id, to_hex
from sledger.protocol.units import format_time

_FIRST_PAGE, _LARGEST_PAGE = 10_000, 1_000_000
_PAGES_BEFORE_GROWING = 8
# After a reorg that is deeper than all of these, the events are read from the start.
_KEPT_CURSORS = 256


def read_events(index: Index, sealer: Sealer, contracts: Contracts, site: str) -> None:
    node, size, streak = contracts.node, _FIRST_PAGE, 0
    head = node.height()
    while (last := _rewind(index, contracts, site)) < head:
        end = min(head, last + size)
        end_hash = _block_hash(node, end)
        if end_hash is None:
            raise NodeError(f"The node at {node.name} lost block {end} while it was read. Try again.")
        try:
            logs = _logs(contracts, site, last + 1, end)
        except NodeError:
            # Providers word their limits in too many ways to tell them from other failures.
            if end == last + 1:
                raise
            size, streak = (end - last) // 2, 0
            continue
        rows = _rows(node, site, logs)
        if _block_hash(node, end) != end_hash or _rewind(index, contracts, site) != last:
            continue
        with index.changing() as db:
            db.execute(events.delete().where(events.c.site == site, events.c.block > last))
            if rows:
                db.execute(events.insert(), rows)
            before = db.scalar(select(cursors.c.digest).filter_by(site=site, block=last)) or b""
            digest = reduce(sealer.seal, (tuple(row.values()) for row in rows), before)
            db.execute(cursors.insert().values((site, end, end_hash, digest, sealer.seal(site, end, digest))))
            kept = (
                select(cursors.c.block)
                .filter_by(site=site)
                .order_by(cursors.c.block.desc())
                .limit(_KEPT_CURSORS)
            )
            db.execute(cursors.delete().where(cursors.c.site == site, cursors.c.block.not_in(kept)))
        if (streak := streak + 1) % _PAGES_BEFORE_GROWING == 0:
            size = min(2 * size, _LARGEST_PAGE)


def is_sealed(index: Index, sealer: Sealer, site: str) -> bool:
    """Whether the site's events are just those that were read."""
    with index.reading() as db:
        last = db.execute(select(cursors).filter_by(site=site).order_by(cursors.c.block.desc())).first()
        rows = db.execute(select(events).filter_by(site=site).order_by(events.c.block, events.c.position))
        digest = reduce(sealer.seal, map(tuple, rows), b"")
    return bool(last and (last.digest, last.seal) == (digest, sealer.seal(site, last.block, digest)))


def forget_events(index: Index, site: str, after: int = -1) -> None:
    with index.changing() as db:
        for table in (cursors, events):
            db.execute(table.delete().where(table.c.site == site, table.c.block > after))


def _rewind(index: Index, contracts: Contracts, site: str) -> int:
    """Forget what a reorg took away, and return the last block that is read."""
    with index.reading() as db:
        query = select(cursors.c.block, cursors.c.hash).filter_by(site=site).order_by(cursors.c.block.desc())
        known = db.execute(query).all()
    standing = (block for block, digest in known if _block_hash(contracts.node, block) == digest)
    last: int = next(standing, contracts.deployment.block - 1)
    if known and known[0].block != last:
        forget_events(index, site, after=last)
    return last


def _block_hash(node: Node, number: int) -> bytes | None:
    with node.talking() as web3:
        try:
            return bytes(web3.eth.get_block(number)["hash"])
        except BlockNotFound:
            return None


def _logs(contracts: Contracts, site: str, first: int, last: int) -> list[LogReceipt]:
    known = contracts.deployment.contracts
    query: FilterParams = {
        "address": [to_checksum_address(known[name]) for name in ("Registry", "Settlement") if name in known],
        "topics": [None, HexStr(to_hex(pack_id(site)))],
        "fromBlock": first,
        "toBlock": last,
    }
    with contracts.node.talking() as web3:
        return list(web3.eth.get_logs(query))


def _rows(node: Node, site: str, logs: list[LogReceipt]) -> list[dict[str, object]]:
    @cache
    def time_of(block: int) -> str:
        with node.talking() as web3:
            return format_time(web3.eth.get_block(block)["timestamp"])

    rows = []
    for log in logs:
        if event := describe(log):
            where = {
                "time": time_of(log["blockNumber"]),
                "transaction": to_hex(bytes(log["transactionHash"])),
            }
            rows.append(
                {
                    "site": site,
                    "block": log["blockNumber"],
                    "position": log["logIndex"],
                    "machine_id": event.get("machineId", ""),
                    "name": event["event"],
                    "body": json.dumps(where | event),
                }
            )
    return rows


def site_events(db: Connection, *conditions: ColumnElement[bool]) -> list[dict[str, Any]]:
    query = select(events.c.body).where(*conditions).order_by(events.c.block, events.c.position)
    return [json.loads(body) for body in db.scalars(query)]
