"""Plans the transactions that set a site's terms, pay for its days and close them."""

from collections.abc import Callable, Iterator, Sequence

from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.chain.settlement import Day, Terms, spending
from sledger.errors import InputError
from sledger.governance.sending import Plan, plan_one
from sledger.protocol.fields import pack_id
from sledger.protocol.units import DAY, FINALITY, HOUR, YEAR_10000, count, day_name, day_of, money, percent

_CLOSING_TIMEOUT = 14 * DAY
# A year's days fit one transaction on any chain.
_MOST_DAYS_PAID = 366
# These take about ten million gas.
_DAYS_COUNTED = 31 * DAY
_HIGHEST_TARIFF = 100 * 10**6


def set_terms(
    contracts: Contracts,
    site: str,
    terms: Terms,
    first_day: int | None,
    issuer: str | None,
    warn: Callable[[str], None],
) -> Plan:
    if terms.tariff > _HIGHEST_TARIFF:
        raise InputError("--tariff is above the limit of $100. Give dollars per kWh, like 0.11.")
    bond = contracts.market.bond(site) if contracts.has_market else None
    if bond and (bond.amount or bond.newest_booking):
        raise InputError(f"{site} is on the market, and would be paid twice. Its provider must unbond first.")
    former, tomorrow = contracts.settlement.former, day_of(contracts.node.time()) + DAY
    if first_day is None and (former or (bond and bond.since)):
        # Its earlier days may have been paid in another way.
        first_day = tomorrow
    if former and (paid := [day for day in former.days(site, first_day or 0, YEAR_10000) if day.received]):
        raise InputError(
            f"{day_name(paid[-1].start)} was paid on the former Settlement. Give a later --from."
        )
    description = (
        f"Set the terms of {site}: power at {money(terms.tariff)} a kWh to {terms.power_payee}, "
        f"a fee of {percent(terms.fee_bps)}% to {terms.fee_payee}, and the rest to {terms.owner}"
    )
    call = contracts.settlement.functions.setTerms(pack_id(site), first_day or 0, terms)
    # The issuer first, so that nobody can pay a day by the day in between.
    named = set_issuer(contracts, site, issuer, warn).actions if issuer else []
    return Plan([*named, Action(description, call)], contracts.registry.owner())


def set_issuer(contracts: Contracts, site: str, issuer: str, warn: Callable[[str], None]) -> Plan:
    if issuer == contracts.registry.site(site).next_key:
        raise InputError(
            f"{issuer} is named as the next custodian key of {site}, so it cannot issue. Use another."
        )
    days = contracts.settlement.days(site, 0, YEAR_10000)
    if (ahead := -sum(day.gap for day in days if day.received)) > 0:
        warn(f"{site} was paid {money(ahead)} more than its days' rent. Invoices will not count that money.")
    call = contracts.invoicing.payouts.setIssuer(pack_id(site), issuer)
    return plan_one(f"Let {issuer} issue the invoices of {site}", call, contracts.registry.owner())


def set_tax_payee(contracts: Contracts, site: str, payee: str) -> Plan:
    contracts.registry.site(site)
    call = contracts.invoicing.payouts.setTaxPayee(pack_id(site), payee)
    return plan_one(f"Send the tax of {site} to {payee}", call, contracts.registry.owner())


def pay(
    contracts: Contracts, payer: str, site: str, amount: int, since: int, until: int, *, overpay: bool
) -> Plan:
    if (since, until) == (0, YEAR_10000):
        raise InputError("Say which days it is for, with --month, --day, or --from and --until.")
    days = _paid_by_the_day(contracts, site, since, until)
    payments = _spread(amount, days, overpay=overpay)
    counting = _counting(contracts, site) if any(day.closed and day.start in payments for day in days) else ()
    return Plan([*counting, *payment_actions(contracts, site, payer, payments)], payer)


def close_days(contracts: Contracts, sender: str, site: str, since: int, until: int) -> Plan:
    days = _paid_by_the_day(contracts, site, since, until)
    actions = list(closing_actions(contracts, site, days))
    if not actions and len(days) == 1 and not days[0].closed:
        # The contract's refusal says when it can be closed.
        functions = contracts.settlement.of_day(site, days[0].start).functions
        contracts.node.call(functions.closeDay(pack_id(site), days[0].start))
    return Plan(actions, sender)


def _paid_by_the_day(contracts: Contracts, site: str, since: int, until: int) -> list[Day]:
    if days := [day for day in days_with_terms(contracts, site, since, until) if not day.invoiced]:
        return days
    raise InputError(
        f"Those days of {site} are paid by invoice, since it has an issuer or its machines have owners. "
        "See `sledger invoice --help`."
    )


def days_with_terms(contracts: Contracts, site: str, since: int, until: int) -> list[Day]:
    contracts.registry.site(site)
    first = contracts.settlement.first_day(site)
    if first is None:
        raise InputError(f"{site} has no terms. Governance sets them with `sledger settlement set-terms`.")
    if since % DAY or until % DAY:
        raise InputError("Settlement is by whole UTC days. Give --from and --until as dates.")
    days = list(contracts.settlement.days(site, since, until))
    if not days:
        raise InputError(
            f"Choose days that have begun, from {day_name(first)} on. The terms of {site} start on that day."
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
            f"Those days have {money(amount - left)} left to pay, which is less than {money(amount)}. A "
            "payment cannot be taken back. Pay less, or pass --overpay to put the rest on the last day."
        )
    payments[days[-1].start] += left
    return {start: paid for start, paid in payments.items() if paid}


def payment_actions(contracts: Contracts, site: str, payer: str, payments: dict[int, int]) -> list[Action]:
    if not 0 < len(payments) <= _MOST_DAYS_PAID:
        raise InputError(f"Give an amount above zero, for at most {_MOST_DAYS_PAID} days at a time.")
    settlement, total = contracts.settlement.of_day(site, min(payments)), sum(payments.values())
    if settlement is not contracts.settlement.of_day(site, max(payments)):
        first = day_name(contracts.settlement.own_first_day(site) or 0)
        raise InputError(f"The Settlement was replaced on {first}. Pay separately for the days before that.")
    description = (
        f"Pay {money(total)} to {site} for {count(len(payments), 'day')} from {day_name(min(payments))}"
    )
    call = settlement.functions.pay(pack_id(site), list(payments.items()))
    return spending(settlement, payer, total, description, call)


def closing_actions(contracts: Contracts, site: str, days: Sequence[Day]) -> Iterator[Action]:
    """Closes each day that can be. On a Settlement of 0.1.0, it also takes out the hours voided since."""
    now, next_hour, name = contracts.node.time(), contracts.ledger.next_hour(site), pack_id(site)
    revoked = [key.void_since for key in contracts.registry.keys(site) if key.void_since]
    counting = _counting(contracts, site)
    for day in days:
        if not day.closed and (next_hour >= day.start + DAY or now >= day.start + DAY + _CLOSING_TIMEOUT):
            yield from counting
            functions = contracts.settlement.of_day(site, day.start).functions
            yield Action(f"Close {day_name(day.start)} of {site}", functions.closeDay(name, day.start))
        elif (
            day.closed
            and any(since + FINALITY > day.start for since in revoked)
            and _has_void(contracts, site, day)
        ):
            call = contracts.settlement.of_day(site, day.start).functions.recountDay(name, day.start)
            yield Action(f"Take the void hours out of {day_name(day.start)} of {site}", call)


def _counting(contracts: Contracts, site: str) -> Iterator[Action]:
    """Crediting a day first counts the power of the others, and a backlog may not fit a transaction."""
    settlement = contracts.settlement
    if settlement.payouts and (first := settlement.own_first_day(site)):
        calls = (
            settlement.functions.progressOf(pack_id(site)),
            settlement.payouts.functions.invoicedFrom(pack_id(site)),
        )
        (_, _, counted), invoiced_from = contracts.node.call_all(calls)
        end = min(contracts.ledger.next_hour(site), invoiced_from) - DAY
        for day in range(max(first, counted) + _DAYS_COUNTED, end, _DAYS_COUNTED):
            call = settlement.functions.recountDay(pack_id(site), day)
            yield Action(f"Count the power of {site} up to {day_name(day)}", call)


def _has_void(contracts: Contracts, site: str, day: Day) -> bool:
    counted = (
        contracts.ledger.hour(site, day.start + n * HOUR) for n in range(24) if day.hours_counted >> n & 1
    )
    return any(posted and posted.voided for posted in counted)
