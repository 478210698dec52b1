"""Where a site stands, read from the chain and the database without disturbing the service."""

import os
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from sledger.chain.contracts import Contracts
from sledger.chain.deployment import read_deployment
from sledger.chain.fees import read_prices
from sledger.chain.node import Node
from sledger.chain.sending import next_nonce
from sledger.custodian.config import CustodianConfig
from sledger.custodian.database import Database
from sledger.custodian.intake import Roster
from sledger.custodian.schema import FORMAT, chains, identity, is_late, meters
from sledger.custodian.transactions import Transactions
from sledger.errors import InputError
from sledger.protocol.units import HOUR, MINUTE, format_time, hour_of
from sledger.system.files import nearest_existing, reporting

# The gas of one post, with room to spare.
_POST_GAS, _POST_BYTES = 130_000, 260
_SILENT_AFTER = 5 * MINUTE
_MOST_SKEW = 30
_MEAN_FILE_BYTES = 7000

_Rows = list[dict[str, object]]


class MeterStates(NamedTuple):
    # When each was last heard, if ever.
    silent: dict[str, int | None]
    # How many seconds each was then ahead.
    skewed: dict[str, int]


def meter_states(db: Connection, in_service: Collection[str], now: float) -> MeterStates:
    heard = {row.machine_id: row for row in db.execute(select(meters)) if row.machine_id in in_service}
    heard_at = {name: heard[name].heard_at if name in heard else None for name in in_service}
    return MeterStates(
        {name: time for name, time in heard_at.items() if time is None or now - time > _SILENT_AFTER},
        {
            name: row.skew
            for name, row in heard.items()
            if row.skew is not None and abs(row.skew) > _MOST_SKEW
        },
    )


def site_status(config: CustodianConfig, now: float) -> tuple[dict[str, object], _Rows, _Rows]:
    """The site's figures, its silent meters and its skewed ones."""
    deployment, roster = read_deployment(config.deployment), Roster(config.site)
    contracts = Contracts(Node.at(config.rpc, config.rpc_seconds), deployment)
    head, site, _, next_batch = position = contracts.position(config.site, contracts.node.head())
    roster.follow(contracts, position)
    nonce = next_nonce(contracts.node, site.key, head) if site.key else 0
    if config.lacks_database_file:
        raise InputError(
            f"{config.data}: the custodian has not run here yet. Start it with `sledger custodian run`."
        )

    in_service = roster.meters_in(hour_of(now))
    with closing(Database(config.database_url)) as database:
        # Every version has the tables that are read here, so only an empty database is refused.
        if not (stored := database.site_version(deployment.domain, config.site)):
            FORMAT.require_current(stored, database.name)
        pending = Transactions(database).last(site.key or "", nonce)
        with database.reading() as db:
            states = meter_states(db, in_service, now)
            fields: dict[str, object] = {
                "site": config.site,
                "leader": db.scalar(select(identity.c.leader)),
                "key": site.key,
                "lastHourPosted": format_time(roster.next_hour - HOUR)
                if roster.next_hour > site.first_hour
                else None,
                "hoursBehind": max(0, (hour_of(now) - roster.next_hour) // HOUR),
                "pendingTransaction": pending.hash if pending else None,
                "batchesPosted": next_batch - 1,
                "supplementsWaiting": db.scalar(
                    select(func.count()).select_from(chains).where(is_late(roster.next_hour))
                ),
                "machines": len(in_service),
            }
    silent: _Rows = [
        {"machineId": name, "lastHeard": time and format_time(time)} for name, time in states.silent.items()
    ]
    return (
        fields,
        silent,
        [{"machineId": name, "secondsAhead": skew} for name, skew in sorted(states.skewed.items())],
    )


def posts_affordable(node: Node, address: str) -> int:
    return node.balance(address) // max(1, read_prices(node, _POST_BYTES).cost(_POST_GAS))


def free_bytes(folder: Path) -> int:
    """A bundle's files are small, so inodes can run out first."""
    with reporting(folder, "read"):
        disk = os.statvfs(nearest_existing(folder))
    free = disk.f_bavail * disk.f_frsize
    return min(free, disk.f_favail * _MEAN_FILE_BYTES) if disk.f_files else free
