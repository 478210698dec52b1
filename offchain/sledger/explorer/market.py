"""The market's pages. They are read from the chain as it stands."""

from collections.abc import Callable
from functools import cache

from sledger.chain.contracts import Contracts
from sledger.chain.market import Booking, Market
from sledger.errors import InputError
from sledger.explorer.views import Fields, NotFoundError
from sledger.protocol.units import format_time

_ROWS = 50
# A page looks no further than this, however few of them it shows.
_MOST_READ = 1000


def receipts(contracts: Contracts, before: int | None) -> Fields:
    """Of finished leases, with nothing of who ran what."""
    market = _market(contracts)
    bookings, more = _page(market, before, lambda each: each.is_lease and not each.is_open)
    offer, rows = cache(market.offer), []
    for booking in bookings:
        lease = market.lease(booking).fields()
        shown = {
            name: lease[name]
            for name in ("id", "state", "end", "gpus", "confirmedSeconds", "chargedUsd", "feeUsd")
        }
        rows.append(shown | {"model": offer(booking.offer_id).model})
    return {"receipts": rows, "moreBefore": more}


def rentals(contracts: Contracts, before: int | None) -> Fields:
    market = _market(contracts)
    bookings, more = _page(market, before, lambda each: not each.is_lease)
    return {"rentals": [market.rental(each).fields() for each in bookings], "moreBefore": more}


def rental(contracts: Contracts, rental_id: int) -> Fields:
    market = _market(contracts)
    try:
        found = market.rental(rental_id)
    except InputError:
        raise NotFoundError(f"There is no rental {rental_id}.") from None
    verdicts = market.verdicts(found)
    runs = [
        {"from": format_time(start), "hours": hours, "verdict": verdict}
        for start, hours, verdict in found.runs(verdicts)
    ]
    about = {"site": found.booking.site, "model": market.offer(found.booking.offer_id).model}
    return (
        found.fields() | about | {"slaMinutes": market.terms.sla_minutes, "verdicts": verdicts, "runs": runs}
    )


def offers(contracts: Contracts) -> list[Fields]:
    if not contracts.has_market:
        return []
    return [contracts.market.offer_fields(each) for each in contracts.market.standing_offers()]


def _page(
    market: Market, before: int | None, wanted: Callable[[Booking], bool]
) -> tuple[list[Booking], int | None]:
    """The newest that are wanted, and where the next page starts."""
    found, last = [], 1
    for booking in market.newest_first(before, _MOST_READ):
        last = booking.id
        if wanted(booking):
            found.append(booking)
        if len(found) == _ROWS:
            break
    return found, last if last > 1 else None


def _market(contracts: Contracts) -> Market:
    if not contracts.has_market:
        raise NotFoundError("This deployment has no market.")
    return contracts.market
