"""Where a site stands, read from the chain and the database without disturbing the service."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from math import ceil
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from sledger.billing.agreements import Agreements, read_agreements
from sledger.chain.contracts import Contracts
from sledger.chain.deployment import read_deployment
from sledger.chain.fees import read_prices
from sledger.chain.node import Node
from sledger.chain.sending import next_nonce
from sledger.custodian.config import CustodianConfig
from sledger.custodian.database import Database
from sledger.custodian.inbox import find_chains
from sledger.custodian.intake import Roster
from sledger.custodian.schema import FORMAT, chains, corrections, identity, is_late, meters
from sledger.custodian.transactions import Transactions
from sledger.errors import InputError, SledgerError
from sledger.protocol.fields import to_hex
from sledger.protocol.signing import Domain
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


class Unbilled(NamedTuple):
    holder: bytes
    gpus: int
    machines: list[str]


class UnbilledGpus:
    """Finds who has held GPUs in this hour or the last, and is billed by no agreement."""

    def __init__(self) -> None:
        # A booking on the market needs no agreement. Each holder is asked about once an hour.
        self._is_booking: dict[tuple[bytes, int], bool] = {}

    def find(
        self, database: Database, contracts: Contracts, agreements: Agreements, now: float
    ) -> list[Unbilled]:
        held: dict[bytes, Counter[str]] = defaultdict(Counter)
        hours = hour_of(now) - HOUR, hour_of(now)
        self._is_booking = {key: it for key, it in self._is_booking.items() if key[1] in hours}
        for hour in hours:
            with database.reading() as db:
                found = [
                    (each.machine_id, each.sums) for each in find_chains(db, chains.c.hour_start == hour)
                ]
            others = {holder for _, sums in found for holder in sums.gpu_minutes} - agreements.terms_at(
                hour
            ).keys()
            if contracts.has_market and (
                new := sorted(each for each in others if (each, hour) not in self._is_booking)
            ):
                booked = contracts.market.rates(new, hour)
                self._is_booking |= {(holder, hour): holder in booked for holder in new}
            for name, sums in found:
                for holder in others & sums.gpu_minutes.keys():
                    if not self._is_booking.get((holder, hour)):
                        held[holder][name] = max(
                            held[holder][name], ceil(sums.gpu_minutes[holder] / sums.samples)
                        )
        return [Unbilled(holder, gpus.total(), sorted(gpus)) for holder, gpus in sorted(held.items())]


def open_chain(config: CustodianConfig, patience: float | None = None) -> Contracts:
    return Contracts(Node.at(config.rpc, config.rpc_seconds, patience), read_deployment(config.deployment))


def open_database(config: CustodianConfig, domain: Domain, *, to_change: bool = False) -> Database:
    """Beside the running service. Every version has the tables that are only read here."""
    if config.lacks_database_file:
        raise InputError(
            f"{config.data}: the custodian has not run here yet. Start it with `sledger custodian run`."
        )
    with ExitStack() as unless_it_opens:
        database = unless_it_opens.enter_context(closing(Database(config.database_url)))
        if not (stored := database.site_version(domain, config.site)) or to_change:
            FORMAT.require_current(stored, database.name)
        unless_it_opens.pop_all()
    return database


def closed_hours(config: CustodianConfig, since: int, until: int | None, now: float) -> range:
    """Those of the range that are posted or, if the chain cannot say, that have ended."""
    first, end = since, hour_of(now)
    if 0 < since < end:
        with suppress(SledgerError):
            contracts = open_chain(config, patience=0)
            first, end = (
                contracts.registry.site(config.site).first_hour,
                contracts.ledger.next_hour(config.site),
            )
    return range(max(since, first), min(end if until is None else until, end), HOUR)


def site_status(config: CustodianConfig, now: float) -> tuple[dict[str, object], dict[str, _Rows]]:
    """The site's figures, and tables of what needs attention."""
    contracts, roster, agreements = open_chain(config), Roster(config.site), read_agreements(config.contracts)
    head, site, _, next_batch = position = contracts.position(config.site, contracts.node.head())
    roster.follow(contracts, position)
    nonce = next_nonce(contracts.node, site.key, head) if site.key else 0
    in_service = roster.meters_in(hour_of(now))
    with closing(open_database(config, contracts.domain)) as database:
        unbilled = UnbilledGpus().find(database, contracts, agreements, now)
        is_current = database.site_version(contracts.domain, config.site) == FORMAT.version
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
                "correctionsWaiting": db.scalar(select(func.count()).select_from(corrections))
                if is_current
                else 0,
                "machines": len(in_service),
            }
    return fields, {
        "silentMeters": [
            {"machineId": name, "lastHeard": time and format_time(time)}
            for name, time in states.silent.items()
        ],
        "skewedMeters": [
            {"machineId": name, "secondsAhead": skew} for name, skew in sorted(states.skewed.items())
        ],
        "unbilledHolders": [
            {"holder": to_hex(each.holder), "gpus": each.gpus, "machines": each.machines} for each in unbilled
        ],
        "expiringAgreements": [
            {"name": each.name, "end": format_time(each.end or 0)} for each in agreements.expiring(now)
        ],
    }


def posts_affordable(node: Node, address: str) -> int:
    return node.balance(address) // max(1, read_prices(node, _POST_BYTES).cost(_POST_GAS))


def free_bytes(folder: Path) -> int:
    """A bundle's files are small, so inodes can run out first."""
    with reporting(folder, "read"):
        disk = os.statvfs(nearest_existing(folder))
    free = disk.f_bavail * disk.f_frsize
    return min(free, disk.f_favail * _MEAN_FILE_BYTES) if disk.f_files else free
