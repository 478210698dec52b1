"""Closing an hour: turning its sums and tallies into frozen records."""

from collections.abc import Callable, Collection, Mapping, Sequence

from sledger.billing.agreements import Agreements
from sledger.bundles.layout import Hour
from sledger.chain.rpc import NodeError
from sledger.custodian import inbox
from sledger.custodian.database import Database
from sledger.custodian.frozen import Entry, freeze
from sledger.custodian.posts import View
from sledger.custodian.schema import chains
from sledger.custodian.tallies import Arrival, take_tallies
from sledger.protocol.billing import Evidence, Sums, Terms, bill
from sledger.protocol.fields import ZERO_HASH, to_hex
from sledger.protocol.listings import Machine
from sledger.protocol.signing import Domain
from sledger.protocol.tallies import Tally
from sledger.protocol.units import HOUR, MINUTE, count, hour_name
from sledger.system import log

# A meter whose last sample is older than this is silent, and not about to end its hour.
_LIVELY_MINUTE = 55
_MOST_NAMED = 10


def is_due(
    database: Database, hour_start: int, machines: int, now: float, grace: int, *, draining: bool
) -> bool:
    if now < hour_start + HOUR:
        return False
    with database.reading() as db:
        ended = inbox.count_ended(db, hour_start)
        if ended >= machines:
            return True
        if draining:
            return False
        only_silent_left = ended > 0 and not inbox.any_unended(db, hour_start, _LIVELY_MINUTE)
    return only_silent_left or now >= hour_start + HOUR + grace


def close_hour(
    database: Database,
    domain: Domain,
    hour: Hour,
    meters: Mapping[str, str],
    terms_of: Callable[[Collection[bytes]], Mapping[bytes, Terms]],
    previous: Mapping[str, bytes],
    machines: Mapping[str, Machine],
    late: set[Arrival],
) -> None:
    """`meters` has the key of each machine that serves in the hour, and `previous` its last record's hash."""
    terms: dict[bytes, Terms] = {}
    asked: set[bytes] = set()
    while True:
        with database.writing() as db:
            found = inbox.find_chains(db, chains.c.hour_start == hour.start)
            held = {chain.machine_id: chain for chain in found if meters.get(chain.machine_id) == chain.meter}
            holders = {holder for chain in held.values() for holder in chain.sums.gpu_minutes}
            if holders <= asked:
                tallies = take_tallies(db, hour, machines, late)
                content = (
                    _entry(
                        hour,
                        name,
                        held.get(name),
                        terms,
                        previous.get(name, ZERO_HASH),
                        tallies.get(name, ()),
                    )
                    for name in meters
                )
                freeze(db, hour, domain, content)
                db.execute(
                    chains.update().where(chains.c.hour_start == hour.start).values(billed=chains.c.length)
                )
                break
        # This may wait for the chain, so intake goes on meanwhile, and can bring more holders.
        terms |= terms_of(holders - asked)
        asked |= holders

    if unfinished := [name for name in meters if not (name in held and held[name].ended)]:
        _warn(hour, "unfinished", f"{count(len(unfinished), 'meter')} did not finish it", unfinished)
    if unbilled := [to_hex(holder) for holder in sorted(holders - terms.keys())]:
        _warn(hour, "unbilled", f"no agreement bills {count(len(unbilled), 'holder')}", unbilled)


def _entry(
    hour: Hour,
    machine_id: str,
    chain: inbox.Chain | None,
    terms: Mapping[bytes, Terms],
    prev_hash: bytes,
    tallies: Sequence[Tally],
) -> Entry:
    sums, ended, signature = (chain.sums, chain.ended, chain.signature) if chain else (Sums(), False, None)
    contracts = {holder: terms[holder] for holder in sorted(sums.gpu_minutes) if holder in terms}
    lines = sums.lines(contracts)
    record = bill(machine_id, hour.site, hour.start, sums, lines, prev_hash)
    evidence = Evidence(1, machine_id, hour.start, ended, signature, contracts, (), tallies=tuple(tallies))
    return Entry(record, lines, evidence, sums.samples)


def _warn(hour: Hour, event: str, what: str, names: Sequence[str]) -> None:
    log.warning(event, f"{hour.name}: {what}: {' '.join(names[:_MOST_NAMED])}", hour=hour.name)


def terms_of(
    view: View, agreements: Agreements, hour_start: int, holders: Collection[bytes]
) -> dict[bytes, Terms]:
    terms = agreements.terms_at(hour_start)
    others = sorted(holder for holder in holders if holder not in terms)
    if not (others and view.contracts.has_market):
        return terms
    market = view.contracts.market
    rates = market.rates(others, hour_start)
    # A line that is left out now can never be added, so the endpoint must have seen what the meters saw.
    is_behind = view.last_block_time < hour_start + HOUR - MINUTE
    if len(rates) < len(others) and is_behind and market.bond(view.site_id).since:
        raise NodeError(
            f"The RPC endpoint {view.contracts.node.name} has no block from the end of "
            f"{hour_name(hour_start)}, and may lack its bookings. Let it catch up."
        )
    return terms | {ref: Terms(ref, rate) for ref, rate in rates.items()}
