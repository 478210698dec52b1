"""The checks between bundles. They are made anew in every audit, even of what the index holds."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from sledger.audit.report import Outcome
from sledger.audit.site.index import read_bundle, read_entries
from sledger.audit.site.results import Audited, Entry, Finding, Level, Standing
from sledger.audit.site.schema import entries
from sledger.bundles.layout import Hour
from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.listings import Machine
from sledger.protocol.units import HOUR, SAMPLES_PER_HOUR, hour_name

_CAUSE = "chain"

_Link = tuple[Standing, Level | None, str]
_GOOD: _Link = (Standing.GOOD, None, "")
_VOID: _Link = (Standing.VOID, None, "")


def linked(db: Connection, audited: Audited, machines: Mapping[str, Machine], next_hour: int) -> Audited:
    """With each entry's standing, given the earlier bundles in the index."""
    bundle, findings = audited.bundle, [each for each in audited.findings if each.cause != _CAUSE]
    if audited.posted.voided:
        links = [_VOID] * len(audited.entries)
    elif isinstance(bundle, Hour):
        hashes = _hashes_before(db, bundle)
        links = [_to_hour_before(each, machines[each.machine_id], hashes or {}) for each in audited.entries]
        if hashes is None and any(
            machines[each.machine_id].first_hour < bundle.start for each in audited.entries
        ):
            detail = f"prevHash is not checked, since {hour_name(bundle.start - HOUR)} is not at hand"
            findings.append(Finding.of_bundle(bundle, Level.UNKNOWN, _CAUSE, detail))
    else:
        links = [_to_original(db, each, next_hour) for each in audited.entries]

    standing = []
    for entry, (stands, level, detail) in zip(audited.entries, links, strict=True):
        standing.append(entry if entry.standing == stands else entry._replace(standing=stands.value))
        if level:
            findings.append(Finding(entry.batch, entry.hour_start, entry.machine_id, level, _CAUSE, detail))
    return audited._replace(entries=standing, findings=findings)


def _hashes_before(db: Connection, hour: Hour) -> Mapping[str, bytes] | None:
    """A record that failed its own checks is left out, and so is all of a void hour."""
    before = read_bundle(db, Hour(hour.site, hour.start - HOUR))
    if before and before.posted.voided:
        return {}
    if before is None or before.outcome is Outcome.UNKNOWN:
        return None
    query = select(entries.c.machine_id, entries.c.hash).filter_by(
        site=hour.site, batch=0, hour_start=hour.start - HOUR
    )
    return dict(db.execute(query).all())


def _to_hour_before(record: Entry, machine: Machine, hashes: Mapping[str, bytes]) -> _Link:
    if record.hour_start == machine.first_hour:
        return _GOOD if record.prev_hash == ZERO_HASH else _broken("prevHash is not zero in its first hour")
    if record.prev_hash == hashes.get(record.machine_id, record.prev_hash):
        return _GOOD
    return _broken(f"prevHash is not the hash of its record of {hour_name(record.hour_start - HOUR)}")


def _to_original(db: Connection, added: Entry, next_hour: int) -> _Link:
    if added.hour_start >= next_hour:
        return _broken("it adds to an hour that is not posted")
    hour = read_bundle(db, Hour(added.site, added.hour_start))
    if hour and hour.posted.voided:
        return _VOID
    same = (entries.c.machine_id == added.machine_id, entries.c.hour_start == added.hour_start)
    earlier = {
        each.batch: each
        for each in read_entries(db, *same, entries.c.site == added.site, entries.c.batch < added.batch)
    }
    original = earlier.pop(0, None)
    if original is None or original.standing != Standing.GOOD:
        return Standing.DISPUTED, Level.UNKNOWN, "the record that it adds to is not verified"
    if added.prev_hash != original.hash:
        return _broken("prevHash is not the hash of the record that it adds to")
    if repeats := [batch for batch, each in earlier.items() if each.standing == Standing.GOOD]:
        return _broken(f"batch {repeats[0]} has already added to this record")
    if original.samples + added.samples > SAMPLES_PER_HOUR:
        return _broken("with its record, it has more than 60 samples")
    if added.edge_minute is not None and not _goes_on(original, added.edge_head, added.edge_minute):
        return _broken("its samples do not go on from its record's, so a minute is billed twice or left out")
    return _GOOD


def _goes_on(original: Entry, head: bytes | None, minute: int) -> bool:
    if original.edge_minute is None:
        return True
    return not original.ended and head == original.edge_head and minute > original.edge_minute


def _broken(detail: str) -> _Link:
    return Standing.DISPUTED, Level.FAILED, detail
