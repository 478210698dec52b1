"""What each holder is billed: by the contracts file, or else by its booking on the market."""

from collections.abc import Collection

from sledger.chain.node import NodeError
from sledger.custodian.posts import View
from sledger.custodian.tenancies import Tenancies
from sledger.protocol.billing import Terms
from sledger.protocol.units import HOUR, MINUTE, hour_name


def terms_of(
    view: View, tenancies: Tenancies, hour_start: int, holders: Collection[bytes]
) -> dict[bytes, Terms]:
    terms = tenancies.terms_at(hour_start)
    others = sorted(holder for holder in holders if holder not in terms)
    if not (others and view.contracts.has_market):
        return terms
    market = view.contracts.market
    rates = market.rates(others)
    # A line that is left out now can never be paid, so the node must have seen what the meters saw.
    is_behind = view.last_block_time < hour_start + HOUR - MINUTE
    if len(rates) < len(others) and is_behind and market.bond(view.site_id).since:
        raise NodeError(
            f"The node at {view.contracts.node.name} has no block from the end of {hour_name(hour_start)}, "
            "and may lack its bookings. Let it catch up."
        )
    return terms | {ref: Terms(ref, rate) for ref, rate in rates.items()}
