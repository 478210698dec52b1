"""The price index: for each GPU model, the median of the sites' median metered rates over 24 hours."""

from collections import Counter, defaultdict
from contextlib import closing
from statistics import median_high, median_low
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from sledger.audit import schema
from sledger.audit.index import Index, read_machines
from sledger.audit.results import Standing
from sledger.chain.contracts import Contracts
from sledger.protocol.units import DAY, format_time, hour_of, micro_dollars


class Price(NamedTuple):
    model: str
    rate: int
    sites: int
    records: int
    until: int

    def fields(self) -> dict[str, object]:
        return {
            "model": self.model,
            "rateUsd": micro_dollars(self.rate),
            "sites": self.sites,
            "records": self.records,
            "until": format_time(self.until),
        }


def prices_in(index: str, contracts: Contracts) -> dict[str, Price]:
    with closing(Index.open(index, contracts.domain, create=False)) as opened, opened.reading() as db:
        return read_prices(db, contracts.node.time())


def read_prices(db: Connection, now: int) -> dict[str, Price]:
    """Of the verified records that bill something, in the last 24 whole hours. Each counts once."""
    until, entries = hour_of(now), schema.entries.c
    by_site: dict[str, list[list[int]]] = defaultdict(list)
    for site in db.scalars(select(schema.sites.c.site)).all():
        models = {each.machine_id: each.model for each in read_machines(db, schema.machines.c.site == site)}
        query = (
            select(entries.machine_id, entries.rate, func.count())
            .filter_by(site=site, batch=0, standing=Standing.GOOD.value)
            .where(entries.hour_start.between(until - DAY, until - 1), entries.gpu_seconds > 0)
            .group_by(entries.machine_id, entries.rate)
        )
        rates: dict[str, Counter[int]] = defaultdict(Counter)
        for machine_id, rate, records in db.execute(query):
            rates[models[machine_id]][rate] += records
        for model, counted in rates.items():
            by_site[model].append(list(counted.elements()))
    return {
        model: Price(
            model, _median_down(list(map(_median_down, sites))), len(sites), sum(map(len, sites)), until
        )
        for model, sites in sorted(by_site.items())
    }


def _median_down(rates: list[int]) -> int:
    return (median_low(rates) + median_high(rates)) // 2
