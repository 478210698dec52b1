"""The index: where an audit keeps what it verified."""

import hmac
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from struct import Struct
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, select

from sledger.audit import schema
from sledger.audit.report import Audited, Entry, Finding, Outcome, Standing, bundle_at, place
from sledger.bundles.layout import Bundle, Hour
from sledger.chain.registry import CustodianKey
from sledger.chain.settlement import Day
from sledger.protocol.codec import decode
from sledger.protocol.listings import Machine, PostedHour, Summary
from sledger.protocol.signing import Domain
from sledger.protocol.units import FINALITY, HOUR, day_of
from sledger.system.sql import Store, insert_many, upsert

QUICK = "quick"
# Ends the depth of whatever today's list of checks has seen. Release 0.1.0 wrote none.
EDITION = "/2"

_POST = Struct(">32s32sQQQQQ42s??")


@dataclass(frozen=True)
class SiteState:
    """The site as the chain showed it at `checked_at`, when every indexed post was compared with it too."""

    site: str
    checked_at: int
    first_hour: int
    next_hour: int
    next_batch: int
    operator: str
    key: str | None
    suspended: bool
    keys: tuple[CustodianKey, ...]

    def is_final(self, posted: PostedHour) -> bool:
        return not posted.voided and self.checked_at > posted.posted_at + FINALITY


class Indexed(NamedTuple):
    bundle: Bundle
    posted: PostedHour
    outcome: Outcome
    depth: str
    seal: bytes

    @property
    def is_quick(self) -> bool:
        return self.depth.startswith(QUICK)

    @property
    def lacks_checks(self) -> bool:
        """Release 0.1.0 checked no supplement's original, and in a quick audit no `custodian` field."""
        return not self.depth.endswith(EDITION) and (self.is_quick or not isinstance(self.bundle, Hour))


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
        # The last two fields are left out if they are empty, as indexes of version 1 were sealed.
        entries = sorted(each[: None if each.reason or each.unbilled else -2] for each in audited.entries)
        return self.seal(*audited.bundle, *summary, *post, str(audited.outcome), depth, entries, findings)


class Index(Store):
    @classmethod
    def open(cls, where: str, domain: Domain, *, create: bool) -> "Index":
        owner = f"Ledger {domain.ledger} on chain {domain.chain_id}"
        return cls.at(where, schema.FORMAT, owner, create=create, durable=False)


def read_site(db: Connection, site: str) -> SiteState | None:
    body = db.scalar(select(schema.sites.c.body).where(schema.sites.c.site == site))
    return decode(SiteState, body, "The index") if body else None


def read_machines(db: Connection, *conditions: ColumnElement[bool], most: int | None = None) -> list[Machine]:
    query = (
        select(schema.machines.c.body).where(*conditions).order_by(schema.machines.c.machine_id).limit(most)
    )
    return [decode(Machine, body, "The index") for body in db.scalars(query)]


def read_bundles(db: Connection, site: str, *conditions: ColumnElement[bool]) -> Iterator[Indexed]:
    table = schema.bundles
    query = select(table).where(table.c.site == site, *conditions).order_by(table.c.batch, table.c.hour_start)
    for row in db.execute(query):
        *summary, posted_at, key, late, voided = _POST.unpack(row.post)
        posted = PostedHour(Summary(*summary), posted_at, key.decode(), late, voided)
        yield Indexed(
            bundle_at(site, row.batch, row.hour_start), posted, Outcome(row.outcome), row.depth, row.seal
        )


def read_days(db: Connection, site: str, since: int, until: int) -> list[Day]:
    days = schema.days
    query = select(days.c.body).where(days.c.site == site, days.c.start.between(day_of(since), until - 1))
    return [Day(*json.loads(body)) for body in db.scalars(query.order_by(days.c.start))]


def read_hours(db: Connection, site: str, since: int, until: int) -> dict[int, Indexed]:
    columns = schema.bundles.c
    found = read_bundles(db, site, columns.batch == 0, columns.hour_start.between(since, until - 1))
    return {each.bundle[1]: each for each in found}


def read_bundle(db: Connection, bundle: Bundle) -> Indexed | None:
    found = list(read_bundles(db, bundle.site, *_of(schema.bundles, bundle)))
    return found[0] if found else None


def read_entries(db: Connection, *conditions: ColumnElement[bool]) -> list[Entry]:
    """Of the records that passed their own checks."""
    return _entries(db, *conditions, schema.entries.c.standing != Standing.UNVERIFIED.value)


def _entries(db: Connection, *conditions: ColumnElement[bool]) -> list[Entry]:
    return list(map(Entry._make, db.execute(select(schema.entries).where(*conditions)).all()))


def read_audited(db: Connection, indexed: Indexed) -> Audited:
    bundle = indexed.bundle
    found = db.execute(select(schema.findings).where(*_of(schema.findings, bundle)))
    findings = [Finding(*row[1:]) for row in found]
    return Audited(*indexed[:3], _entries(db, *_of(schema.entries, bundle)), findings)


def store(db: Connection, audited: Audited, depth: str, seal: bytes) -> None:
    bundle, (summary, posted_at, key, late, voided) = audited.bundle, audited.posted
    drop(db, bundle)
    post = _POST.pack(*summary, posted_at, key.encode(), late, voided)
    row = (bundle.site, *place(bundle), posted_at, post, audited.outcome.value, depth, seal)
    upsert(db, schema.bundles, [dict(zip(schema.bundles.c.keys(), row, strict=True))])
    insert_many(db, schema.entries, audited.entries)
    store_findings(db, bundle.site, audited.findings)


def store_findings(db: Connection, site: str, findings: list[Finding]) -> None:
    insert_many(db, schema.findings, [(site, *each[:3], str(each.level), *each[4:]) for each in findings])


def drop(db: Connection, bundle: Bundle) -> None:
    for table in (schema.bundles, schema.entries, schema.findings):
        db.execute(table.delete().where(*_of(table, bundle)))


def drop_strays(db: Connection, site: str, since: int, until: int, hours: range, batches: range) -> None:
    """Remove the rows of that time that belong to none of these bundles, since no audit would check them."""
    for table in (schema.bundles, schema.entries):
        hour, batch = table.c.hour_start, table.c.batch
        in_an_hour = (batch == 0) & hour.between(hours.start, hours.stop - 1) & (hour % HOUR == 0)
        checked = in_an_hour | batch.between(batches.start, batches.stop - 1)
        db.execute(
            table.delete().where(table.c.site == site, hour.between(max(since, 1), until - 1), ~checked)
        )


def _of(table: Table, bundle: Bundle) -> list[ColumnElement[bool]]:
    batch, hour_start = place(bundle)
    hour = [table.c.hour_start == hour_start] if isinstance(bundle, Hour) else []
    return [table.c.site == bundle.site, table.c.batch == batch, *hour]
