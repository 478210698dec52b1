"""Closing an hour: turning its tallies into frozen records."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping

from sledger.bundles.layout import Hour
from sledger.custodian import inbox
from sledger.custodian.database import Database
from sledger.custodian.frozen import Entry, freeze
from sledger.custodian.schema import chains
from sledger.protocol.billing import Evidence, Tally, Terms, bill
from sledger.protocol.fields import ZERO_HASH, to_hex
from sledger.protocol.signing import Domain
from sledger.protocol.units import HOUR

log = logging.getLogger(__name__)

# A meter whose last sample is older than this is silent, and not about to end its hour.
_LIVELY_MINUTE = 55
_MOST_NAMED = 10


def is_due(
    database: Database,
    hour_start: int,
    machines: int,
    now: float,
    grace: int,
    *,
    draining: bool,
    patient: bool,
) -> bool:
    """If it is `patient`, even meters that have fallen silent get the grace."""
    if now < hour_start + HOUR:
        return False
    with database.reading() as db:
        ended = inbox.count_ended(db, hour_start)
        if ended >= machines:
            return True
        if draining:
            return False
        only_silent_left = not patient and ended > 0 and not inbox.any_unended(db, hour_start, _LIVELY_MINUTE)
    return only_silent_left or now >= hour_start + HOUR + grace


def close_hour(
    database: Database,
    domain: Domain,
    hour: Hour,
    meters: Mapping[str, str],
    terms_of: Callable[[Collection[bytes]], Mapping[bytes, Terms]],
    previous: Mapping[str, bytes],
) -> None:
    """`meters` has the key of each machine that serves in the hour, and `previous` its last record's hash."""
    unbilled: set[bytes] = set()
    unfinished: list[str] = []

    def content(held: Mapping[str, inbox.Chain]) -> Iterator[Entry]:
        terms = terms_of({holder for chain in held.values() for holder in chain.tally.gpu_minutes})
        for machine_id in meters:
            chain = held.get(machine_id)
            tally, ended, signature = (
                (chain.tally, chain.ended, chain.signature) if chain else (Tally(), False, None)
            )
            contracts = {holder: terms[holder] for holder in sorted(tally.gpu_minutes) if holder in terms}
            unbilled.update(tally.gpu_minutes.keys() - contracts.keys())
            if not ended:
                unfinished.append(machine_id)
            lines = tally.lines(contracts)
            record = bill(
                machine_id, hour.site, hour.start, tally, lines, previous.get(machine_id, ZERO_HASH)
            )
            yield Entry(
                record,
                lines,
                Evidence(1, machine_id, hour.start, ended, signature, contracts, ()),
                tally.samples,
            )

    with database.writing() as db:
        found = inbox.find_chains(db, chains.c.hour_start == hour.start)
        held = {chain.machine_id: chain for chain in found if meters.get(chain.machine_id) == chain.meter}
        freeze(db, hour, domain, content(held))
        db.execute(chains.update().where(chains.c.hour_start == hour.start).values(billed=chains.c.length))

    if unfinished:
        names, extra = " ".join(unfinished[:_MOST_NAMED]), {"event": "unfinished", "hour": hour.name}
        log.warning("%s: %d meters did not finish it: %s", hour.name, len(unfinished), names, extra=extra)
    if unbilled:
        names, extra = (
            " ".join(map(to_hex, sorted(unbilled)[:_MOST_NAMED])),
            {"event": "unbilled", "hour": hour.name},
        )
        log.warning(
            "%s: %d holders have no contract and are not billed: %s",
            hour.name,
            len(unbilled),
            names,
            extra=extra,
        )
