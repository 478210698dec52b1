"""Copies a site's state and events from the chain into the index, through reorgs and a provider's limits."""

import hmac
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, reduce
from typing import Any

from eth_typing import HexStr
from eth_utils.address import to_checksum_address
from sqlalchemy import ColumnElement, Connection, func, select
from web3.exceptions import BlockNotFound
from web3.types import FilterParams, LogReceipt

from sledger.audit import schema
from sledger.audit.flags import GpuModels
from sledger.audit.index import Index, SiteState, drop, read_bundles, read_site, store_findings
from sledger.audit.reading import find_post
from sledger.audit.report import Audited, Finding, Level
from sledger.audit.schema import cursors, events
from sledger.chain.abi import describe
from sledger.chain.contracts import Contracts
from sledger.chain.node import Node, NodeError
from sledger.protocol.codec import encode
from sledger.protocol.fields import pack_id, to_hex
from sledger.protocol.listings import Machine
from sledger.protocol.signing import Domain
from sledger.protocol.units import FINALITY, HOUR, POSTING_WINDOW, count, format_time, hour_name, hour_of
from sledger.system.sql import upsert


@dataclass(frozen=True)
class Sealer:
    domain: Domain
    key: bytes = field(repr=False)

    def seal(self, *values: object) -> bytes:
        """The values are plain numbers, text and bytes, and tuples and lists of those."""
        return hmac.digest(self.key, ascii((self.domain.separator, values)).encode(), "sha256")

    def of_bundle(self, audited: Audited, depth: str) -> bytes:
        summary, *post = audited.posted
        findings = sorted(tuple(map(str, finding)) for finding in audited.findings)
        entries = sorted(map(tuple, audited.entries))
        return self.seal(*audited.bundle, *summary, *post, str(audited.outcome), depth, entries, findings)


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
            raise NodeError(f"The RPC endpoint {node.name} lost block {end} while it was read. Try again.")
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


# The batch of the findings that come from the chain alone.
OF_THE_CHAIN = -1


class ChainState:
    def __init__(
        self, index: Index, sealer: Sealer, contracts: Contracts, site: str, models: GpuModels | None
    ) -> None:
        self._index, self._contracts, self._site, self._models = index, contracts, site, models
        self._sealer = sealer
        # The Registry's revision and the next hour, when the machines were read.
        self._listed_at: tuple[int, int] | None = None
        self.machines: Mapping[str, Machine] = {}

    def refresh(self) -> SiteState:
        contracts, site = self._contracts, self._site
        # All of one block, so that no post is judged by a listing from before it.
        checked_at, block = contracts.node.last_block_time(), contracts.node.height()
        next_hour, next_batch = (
            contracts.ledger.next_hour(site, block),
            contracts.ledger.next_batch(site, block),
        )
        listed = contracts.registry.site(site, block)
        self._drop_changed_posts()
        # Also for each new hour, since a reorg can move a change and leave the revision as it was.
        if self._listed_at != (listed.revision, next_hour):
            revision, self.machines = contracts.registry.listing(site, block)
            self._listed_at = (revision, next_hour)
            rows = [
                {"machine_id": name, "site": site, "body": encode(each).decode()}
                for name, each in self.machines.items()
            ]
            with self._index.changing() as db:
                db.execute(schema.machines.delete().filter_by(site=site))
                upsert(db, schema.machines, rows)

        keys = tuple(contracts.registry.keys(site))
        state = SiteState(
            site,
            checked_at,
            listed.first_hour,
            next_hour,
            next_batch,
            listed.operator,
            listed.key,
            listed.suspended,
            keys,
        )
        has_events = self._read_events()
        days = (
            contracts.settlement.days(site, 0, checked_at + 1)
            if "Settlement" in contracts.deployment.contracts
            else ()
        )
        day_rows = [{"site": site, "start": day.start, "body": json.dumps(day)} for day in days]
        with self._index.changing() as db:
            db.execute(schema.days.delete().filter_by(site=site))
            upsert(db, schema.days, day_rows)
            upsert(db, schema.sites, [{"site": site, "body": encode(state).decode()}])
            db.execute(schema.findings.delete().filter_by(site=site, batch=OF_THE_CHAIN))
            store_findings(db, site, list(self._findings(db, state, has_events)))
        return state

    def _drop_changed_posts(self) -> None:
        """Until it is final, a post can be voided, or replaced by a reorg."""
        with self._index.reading() as db:
            known = read_site(db, self._site)
            recent = schema.bundles.c.posted_at >= (known.checked_at - FINALITY if known else 0)
            unsettled = list(read_bundles(db, self._site, recent))
        for bundle, posted, *_ in unsettled:
            if find_post(self._contracts, bundle) != posted:
                with self._index.changing() as db:
                    drop(db, bundle)

    def _read_events(self) -> bool:
        """Whether they are whole, as far as the Registry's state can tell."""
        enrolments = (
            select(func.count()).select_from(schema.events).filter_by(site=self._site, name="MachineEnrolled")
        )
        read_events(self._index, self._sealer, self._contracts, self._site)
        with self._index.reading() as db:
            whole = (db.scalar(enrolments) or 0) >= len(self.machines)
        if not whole:
            forget_events(self._index, self._site)
        return whole

    def _findings(self, db: Connection, state: SiteState, has_events: bool) -> Iterator[Finding]:
        if not has_events:
            detail = (
                "the RPC endpoint left out logs, so seals are unchecked. Check it and the deployment's block"
            )
            yield Finding(OF_THE_CHAIN, 0, "", Level.UNKNOWN, "logs", detail)
        if state.checked_at >= state.next_hour + HOUR + POSTING_WINDOW:
            hours = count((state.checked_at - state.next_hour) // HOUR, "hour")
            detail = f"the site is {hours} behind, from {hour_name(state.next_hour)} on"
            yield Finding(OF_THE_CHAIN, state.next_hour, "", Level.WARNING, "overdue", detail)
        for model in sorted({each.model for each in self.machines.values()}):
            if self._models and not self._models.find(model):
                detail = f"there are no thresholds for the model {model[:64]!a}, so its work is not judged"
                yield Finding(OF_THE_CHAIN, 0, "", Level.FLAG, "unrated", detail)
        for event in site_events(
            db, schema.events.c.site == self._site, schema.events.c.name == "StatusLogged"
        ):
            if event["status"] == "seal-broken":
                hour = hour_of(datetime.fromisoformat(event["time"]).timestamp())
                detail = f"the operator logged a broken seal at {event['time']}"
                yield Finding(OF_THE_CHAIN, hour, event["machineId"], Level.FLAG, "seal", detail)
