"""`sledger demo --market`."""

import click

from sledger.audit.auditor import Auditor
from sledger.audit.prices import read_prices
from sledger.cli.output import print_json, print_table
from sledger.demo.market import MarketStory
from sledger.demo.site import SITE, SimulatedSite
from sledger.protocol.units import format_time, micro_dollars

_LEASE_COLUMNS = (
    "id",
    "state",
    "gpus",
    "rateUsd",
    "confirmedSeconds",
    "escrowUsd",
    "chargedUsd",
    "paidUsd",
    "feeUsd",
    "refundedUsd",
)
_RENTAL_COLUMNS = ("id", "gpus", "totalUsd", "epochPriceUsd", "paidUsd", "refundedUsd", "closure")


def show_market(site: SimulatedSite, auditor: Auditor, paths: dict[str, str], as_json: bool) -> bool:
    """False unless the cheat was slashed and every booking finished."""
    story, market = MarketStory(site, auditor), site.contracts.market
    for happened in story.play():
        if not as_json:
            click.echo(f"  {format_time(site.now)[11:16]}  {happened}.")

    bookings = list(market.newest_first())[::-1]
    leases = [market.lease(each).fields() for each in bookings if each.is_lease]
    rentals = [market.rental(each) for each in bookings if not each.is_lease]
    with auditor.index.reading() as db:
        prices = [price.fields() for price in read_prices(db, site.now).values()]
    if as_json:
        results = {
            "leases": leases,
            "rentals": [each.fields() | {"verdicts": market.verdicts(each)} for each in rentals],
            "slashes": [_in_dollars(slash) for slash in story.slashes],
            "withdrawn": _in_dollars(story.withdrawn),
            "bond": market.bond(SITE).fields(),
            "prices": prices,
        }
        print_json({"simulated": True, "site": SITE, **paths, **results})
    else:
        click.secho("\nThe leases, read back from the chain", bold=True)
        print_table([{name: lease[name] for name in _LEASE_COLUMNS} for lease in leases])
        click.secho("\nThe rentals", bold=True)
        print_table(
            [
                {name: each.fields()[name] for name in _RENTAL_COLUMNS}
                | {
                    "verdicts": ", ".join(
                        f"{hours} {verdict}" for _, hours, verdict in each.runs(market.verdicts(each))
                    )
                }
                for each in rentals
            ]
        )
        click.secho("\nThe price index", bold=True)
        print_table(prices)
    return bool(story.slashes) and not any(each.is_open for each in bookings)


def _in_dollars(amounts: dict[str, int]) -> dict[str, object]:
    return {f"{name}Usd": micro_dollars(amount) for name, amount in amounts.items()}
