"""Plans the transactions that set a site's terms, pay for its days, close them and withdraw."""

from collections.abc import Iterator, Sequence

from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.chain.settlement import Day, Terms, approvals, require_balance
from sledger.errors import InputError
from sledger.governance.sending import Plan, plan_one
from sledger.protocol.fields import pack_id
from sledger.protocol.units import DAY, FINALITY, HOUR, YEAR_10000, count, day_name, money, percent

_CLOSING_TIMEOUT = 14 * DAY
# A year's days fit one transaction on any chain.
_MOST_DAYS_PAID = 366
_HIGHEST_TARIFF = 100 * 10**6


def set_terms(contracts: Contracts, site: str, terms: Terms, first_day: int | None) -> Plan:
    if terms.tariff > _HIGHEST_TARIFF:
        raise InputError("--tariff is above the limit of $100. Give dollars per kWh, like 0.11.")
    bond = contracts.market.bond(site) if contracts.has_market else None
    if bond and (bond.amount or bond.newest_booking):
        raise InputError(f"{site} is on the market, and would be paid twice. Its provider must unbond first.")
    description = (
        f"Set the terms of {site}: {money(terms.tariff)} a kWh to {terms.power_payee}, "
        f"{percent(terms.fee_bps)}% to {terms.fee_payee}, the rest to {terms.owner}"
    )
    call = contracts.settlement.functions.setTerms(pack_id(site), first_day or 0, terms)
    return plan_one(description, call, contracts.registry.owner())


def pay(
    contracts: Contracts, payer: str, site: str, amount: int, since: int, until: int, *, overpay: bool
) -> Plan:
    if (since, until) == (0, YEAR_10000):
        raise InputError("Say which days it is for, with --month, --day, or --from and --until.")
    payments = _spread(amount, invoiced_days(contracts, site, since, until), overpay=overpay)
    return Plan(payment_actions(contracts, site, payer, payments), payer)


def close_days(contracts: Contracts, sender: str, site: str, since: int, until: int) -> Plan:
    days = invoiced_days(contracts, site, since, until)
    actions = list(closing_actions(contracts, site, days))
    if not actions and len(days) == 1 and not days[0].closed:
        # The contract's refusal says when it can be closed.
        contracts.node.call(contracts.settlement.functions.closeDay(pack_id(site), days[0].start))
    return Plan(actions, sender)


def withdraw(contracts: Contracts, payee: str, to: str | None) -> Plan:
    amount, to = contracts.settlement.credit(payee), to or payee
    if not amount:
        raise InputError(
            f"{payee} has no credit. A day's receipts are credited by `sledger settlement close`."
        )
    return plan_one(f"Withdraw {money(amount)} to {to}", contracts.settlement.functions.withdraw(to), payee)


def invoiced_days(contracts: Contracts, site: str, since: int, until: int) -> list[Day]:
    contracts.registry.site(site)
    first = contracts.settlement.first_day(site)
    if first is None:
        raise InputError(f"{site} has no terms. Governance sets them with `sledger settlement set-terms`.")
    if since % DAY or until % DAY:
        raise InputError("Settlement is by whole UTC days. Give --from and --until as dates.")
    days = list(contracts.settlement.days(site, since, until))
    if not days:
        raise InputError(
            f"No day in that range has both begun and terms. Those of {site} start on {day_name(first)}."
        )
    return days


def _spread(amount: int, days: Sequence[Day], *, overpay: bool) -> dict[int, int]:
    """Fills the days' gaps, oldest first."""
    payments, left = {}, amount
    for day in days:
        payments[day.start] = min(left, max(0, day.gap))
        left -= payments[day.start]
    if left and not overpay:
        raise InputError(
            f"Those days lack {money(amount - left)}, and {money(amount)} is more. A payment cannot be taken "
            "back. Check that it is not paid already, or pass --overpay to put the rest on the last day."
        )
    payments[days[-1].start] += left
    return {start: paid for start, paid in payments.items() if paid}


def payment_actions(contracts: Contracts, site: str, payer: str, payments: dict[int, int]) -> list[Action]:
    settlement, total = contracts.settlement, sum(payments.values())
    if not 0 < len(payments) <= _MOST_DAYS_PAID:
        raise InputError(f"Pay more than nothing, for at most {_MOST_DAYS_PAID} days at a time.")
    token = settlement.token()
    require_balance(contracts.node, token, payer, total)
    actions = approvals(contracts.node, token, payer, settlement.contract.address, "the Settlement", total)
    days = f"{count(len(payments), 'day')} from {day_name(min(payments))}"
    call = settlement.functions.pay(pack_id(site), list(payments.items()))
    return [
        *actions,
        Action(f"Pay {money(total)} to {site} for {days}", call, builds_on_the_last=bool(actions)),
    ]


def closing_actions(contracts: Contracts, site: str, days: Sequence[Day]) -> Iterator[Action]:
    """Closes each day that can be, and recounts each whose hours were voided since."""
    functions, now, next_hour = (
        contracts.settlement.functions,
        contracts.node.time(),
        contracts.ledger.next_hour(site),
    )
    revoked = [key.void_since for key in contracts.registry.keys(site) if key.void_since]
    for day in days:
        name, end = day_name(day.start), day.start + DAY
        if not day.closed and (next_hour >= end or now >= end + _CLOSING_TIMEOUT):
            yield Action(f"Close {name} of {site}", functions.closeDay(pack_id(site), day.start))
        elif (
            day.closed
            and any(since + FINALITY > day.start for since in revoked)
            and _has_void(contracts, site, day)
        ):
            yield Action(
                f"Take the void hours out of {name} of {site}", functions.recountDay(pack_id(site), day.start)
            )


def _has_void(contracts: Contracts, site: str, day: Day) -> bool:
    counted = (
        contracts.ledger.hour(site, day.start + n * HOUR) for n in range(24) if day.hours_counted >> n & 1
    )
    return any(posted and posted.voided for posted in counted)
