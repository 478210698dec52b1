"""Closing an hour: fixing its content for good, before anything is signed."""

import logging
from collections.abc import Iterator, Mapping

from sledger.custodian.store import Store
from sledger.protocol.billing import Evidence, Terms, build_record
from sledger.protocol.fields import ZERO_HASH, to_hex
from sledger.protocol.records import Record, record_hash
from sledger.protocol.signing import Domain
from sledger.protocol.units import HOUR, hour_name

log = logging.getLogger(__name__)


def close_hour(
    store: Store,
    domain: Domain,
    site: str,
    hour_start: int,
    meters: Mapping[str, str],
    terms: Mapping[bytes, Terms],
) -> None:
    """`meters` gives the meter key of each machine that serves in the hour."""
    # An hour before that is not here was posted by another and is void, and no link across it is checked.
    previous = {
        record.machine_id: record_hash(record, domain) for record in store.frozen_records(hour_start - HOUR)
    }
    unbilled: set[bytes] = set()
    unfinished: list[str] = []

    def content() -> Iterator[tuple[Record, Evidence]]:
        for machine_id, meter in meters.items():
            chain = store.chain(machine_id, hour_start, meter)
            samples = store.samples(machine_id, hour_start, chain.head.length) if chain else ()
            ended, signature = (chain.ended, chain.signature) if chain else (False, None)
            holders = {holder for sample in samples for holder in sample.holders}
            contracts = {holder: terms[holder] for holder in sorted(holders) if holder in terms}
            unbilled.update(holders - contracts.keys())
            if not ended:
                unfinished.append(machine_id)
            evidence = Evidence(1, machine_id, hour_start, ended, signature, contracts, samples)
            yield build_record(evidence, site, previous.get(machine_id, ZERO_HASH)), evidence

    store.freeze(hour_start, content())
    name = hour_name(hour_start)
    if unfinished:
        log.warning("%s: %d meters did not finish it: %s", name, len(unfinished), " ".join(unfinished[:10]))
    if unbilled:
        holders = " ".join(map(to_hex, sorted(unbilled)[:10]))
        log.warning("%s: %d holders have no contract and are not billed: %s", name, len(unbilled), holders)
