"""The simulated tenants pay for every day in full, but for the last."""

from sledger.chain.settlement import Day
from sledger.demo.site import SITE, SimulatedSite
from sledger.governance.settling import closing_actions, payment_actions

_LAST_DAYS_PERCENT = 80


def settle(site: SimulatedSite) -> list[Day]:
    contracts, tenant, span = (
        site.contracts,
        site.funded_key(),
        (site.first_hour, site.hour_start(site.workload.hours)),
    )
    days = list(contracts.settlement.days(SITE, *span))
    payments = {day.start: day.gross for day in days}
    payments[days[-1].start] = days[-1].gross * _LAST_DAYS_PERCENT // 100
    contracts.node.send(
        contracts.settlement.token().functions.mint(tenant.address, sum(payments.values())), tenant
    )
    for action in (
        *payment_actions(contracts, SITE, tenant.address, payments),
        *closing_actions(contracts, SITE, days),
    ):
        contracts.node.send(action.call, tenant)
    return list(contracts.settlement.days(SITE, *span))
