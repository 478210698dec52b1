"""A site's money for its accountant: receivables, payments, payouts, and a double-entry journal."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from sledger.audit import schema
from sledger.audit.events import site_events
from sledger.audit.history import ChainState
from sledger.audit.index import Index, Sealer
from sledger.audit.statements import Row
from sledger.billing.agreements import DUE_DAYS, Agreement
from sledger.chain.contracts import Contracts
from sledger.chain.logs import newest_logs
from sledger.errors import UnreachableError
from sledger.protocol.fields import keccak, parse_hash, to_address, to_hex
from sledger.protocol.units import DAY, YEAR_10000, day_name, day_of, dollars, format_time
from sledger.system.tables import safe_cell
from sledger.system.typed import parse_time

Event = Mapping[str, Any]

# Each with the least number of days by which it is overdue.
_AGES = {
    "over90Usd": 91,
    "days61To90Usd": 61,
    "days31To60Usd": 31,
    "days1To30Usd": 1,
    "notDueUsd": -YEAR_10000,
}
COLUMNS = {
    "receivables": ("invoice", "tenant", "issuedOn", "dueOn", "daysOverdue", "dueUsd", *reversed(_AGES)),
    "payments": ("payer", "payerIs", "time", "tenant", "day", "amountUsd", "transaction"),
    "payouts": ("payee", "as", "machineId", "amountUsd"),
    "journal": ("date", "entry", "description", "account", "debitUsd", "creditUsd", "transaction"),
}

_HELD, _RENT, _TAX = "Assets:Settlement", "Income:Rent", "Liabilities:Tax"
_TRANSFER = to_hex(keccak(b"Transfer(address,address,uint256)"))


class Entry(NamedTuple):
    """Debits are above zero, and the postings add up to zero."""

    event: Event
    description: str
    postings: dict[str, int]


class Accounts:
    """Reads the site's events, and compares them with the contracts, since an endpoint may drop some."""

    def __init__(
        self,
        contracts: Contracts,
        site: str,
        index: Index,
        key: bytes,
        log_calls: int,
        agreements: Sequence[Agreement],
    ) -> None:
        self._contracts, self._site, self._log_calls = contracts, site, log_calls
        self._agreements = {each.tenant_ref: each for each in agreements}
        self._terms = cache(partial(contracts.settlement.terms, site))
        chain = ChainState(index, Sealer(contracts.domain, key), contracts, site, None)
        for again in (False, True):
            self._state = chain.start(0, YEAR_10000, log_calls, again=again, resumes=False)
            self._days = [
                each for each in contracts.settlement.days(site, 0, YEAR_10000) if not each.invoiced
            ]
            self._invoices = contracts.invoicing.all_invoices(site) if contracts.has_invoices else []
            refs = [each.tenant_ref for each in self._invoices]
            self._accounts = contracts.invoicing.accounts(site, refs) if refs else {}
            with index.reading() as db:
                self._events = site_events(db, schema.events.c.site == site)
            if self._is_whole():
                return
        raise UnreachableError(
            f"The events that were read do not add up to what the contracts hold for {site}, so the "
            "books would be wrong. Use --index, more --log-calls, and an endpoint that keeps old logs."
        )

    def _is_whole(self) -> bool:
        def total(name: str, *fields: str) -> int:
            return sum(
                int(each[field])
                for each in self._events
                if each["event"] == name
                for field in fields or ["amount"]
            )

        accounts, invoicing = self._accounts.values(), self._contracts.invoicing if self._invoices else None
        machines = list(self._contracts.registry.machines(self._site)) if invoicing else []
        starts = {each.start for each in self._invoices}
        collected = sum(
            each.received
            for start in starts
            if invoicing
            for each in invoicing.standings(machines, start).values()
        )
        billed = {(each["number"], each["note"]) for each in self._events if each["event"] == "Billed"}
        former_power = sum(
            each["amount"]
            for each in self._events
            if each["event"] == "PowerPaid" and not int(each["payer"], 16)
        )
        pairs = [
            (total("Paid"), sum(day.received for day in self._days)),
            (
                total("Credited", "power", "fee", "owner"),
                sum(day.power + day.fee + day.owner for day in self._days),
            ),
            (total("Received"), sum(each.received for each in accounts)),
            (total("Refunded"), sum(each.refunded for each in accounts)),
            (total("Applied") - total("Released"), sum(each.paid for each in self._invoices)),
            (total("Collected", "power", "fee") + total("OwnerCredited") + former_power, collected),
            (len(billed), sum(len(each.versions) for each in self._invoices)),
        ]
        return all(logged == held for logged, held in pairs)

    def _tenant(self, ref: bytes) -> str:
        agreement = self._agreements.get(ref)
        return (agreement and (agreement.party.partition("\n")[0] or agreement.name)) or to_hex(ref)

    def receivables(self, since: int, until: int) -> Iterator[Row]:
        """As they stand now."""
        today = day_of(self._state.checked_at)
        invoices = self._contracts.invoicing.swept(self._site)[0] if self._invoices else []

        def row(number: int | None, tenant: str | None, issued: int, due_on: int, due: int) -> Row:
            # What a credit note has still to give back is never overdue.
            overdue = (today - due_on) // DAY if due > 0 else 0
            age = next(name for name, least in _AGES.items() if overdue >= least)
            cells = number, tenant, day_name(issued), day_name(due_on), max(0, overdue), dollars(due)
            ages = {name: dollars(due if name == age else 0) for name in reversed(_AGES)}
            return dict(zip(COLUMNS["receivables"], cells, strict=False)) | ages

        for day in self._days:
            if day.gap > 0 and since <= day.start < until:
                yield row(None, None, day.start, day.start + DAY, day.gap)
        for each in invoices:
            if each.balance and since <= each.start < until:
                issued, agreement = day_of(each.versions[0].issued_at), self._agreements.get(each.tenant_ref)
                due_on = issued + (agreement.due_days if agreement else DUE_DAYS) * DAY
                yield row(each.number, self._tenant(each.tenant_ref), issued, due_on, each.balance)

    def payments(self, since: int, until: int) -> list[Row]:
        """`payerIs` shows a payer that is also paid by the site, and so may be paying itself."""
        deposits = {each.deposit for each in self._accounts.values()}
        paid = [
            each
            for each in self._events
            if "payer" in each and int(each["payer"], 16) and each["payer"] not in deposits
        ]
        roles, rows = self._roles(), []
        for each in (*paid, *self._transfers()):
            if not each["time"] or since <= parse_time(each["time"]) < until:
                tenant = self._tenant(parse_hash(each["tenantRef"])) if "tenantRef" in each else None
                payer_is = sorted(roles[each["payer"]]) if each["payer"] else None
                day = each["day"][:10] if "day" in each else None
                cells = (
                    each["payer"],
                    payer_is,
                    each["time"],
                    tenant,
                    day,
                    dollars(each["amount"]),
                    each["transaction"],
                )
                rows.append(dict(zip(COLUMNS["payments"], cells, strict=True)))
        return sorted(rows, key=lambda row: (row["payer"] or "", row["time"] or ""))

    def _roles(self) -> Mapping[str, set[str]]:
        roles = defaultdict(set, {self._contracts.registry.owner(): {"governance"}})
        for each in self._events:
            named = {"operator": each.get("operator"), "issuer": each.get("issuer")}
            if each["event"] == "TermsSet":
                owner, *_, power, fee = (
                    to_address(bytes.fromhex(it[2:])) if isinstance(it, str) else None for it in each["terms"]
                )
                named |= {"owner": owner, "power-payee": power, "fee-payee": fee}
            for role, address in (*named.items(), *(("owner", owner) for owner, _ in each.get("owners", ()))):
                roles[address or ""].add(role)
        return roles

    def _transfers(self) -> Iterator[Event]:
        """Plain transfers to deposit addresses. What the logs do not explain has no payer and no time."""
        node, refs = self._contracts.node, {each.deposit: ref for ref, each in self._accounts.items()}
        unexplained = Counter({each.deposit: each.waiting for each in self._accounts.values()})
        for each in self._events:
            if each["event"] == "Received" and each["payer"] in refs:
                unexplained[each["payer"]] += each["amount"]
        topics = [_TRANSFER, None, [to_hex(int(each, 16).to_bytes(32)) for each in +unexplained]]
        query = {"address": [self._contracts.settlement.token().address], "topics": topics}
        for log in (
            newest_logs(node, query, self._contracts.deployment.block, self._log_calls)
            if +unexplained
            else ()
        ):
            payer, deposit = (to_address(bytes(each[-20:])) for each in log["topics"][1:3])
            amount, block = int.from_bytes(log["data"]), node.block(log["blockNumber"])
            if amount and block:
                unexplained[deposit] -= amount
                where = {
                    "time": format_time(block.time),
                    "transaction": to_hex(bytes(log["transactionHash"])),
                }
                yield where | {"payer": payer, "tenantRef": to_hex(refs[deposit]), "amount": amount}
            if not +unexplained:
                return
        for deposit, amount in (+unexplained).items():
            yield dict.fromkeys(("payer", "time", "transaction")) | {
                "tenantRef": to_hex(refs[deposit]),
                "amount": amount,
            }

    def payouts(self, since: int, until: int) -> list[Row]:
        """What was credited to each payee, which it can then withdraw."""
        sums = Counter[tuple[str, str, str]]()
        for entry in self.journal(since, until):
            for account, amount in entry.postings.items():
                kind, _, payee = account.rpartition(":")
                if kind.startswith("Expenses:") or (kind == _TAX and entry.event["event"] == "TaxCollected"):
                    sums[payee, kind.rpartition(":")[2].lower(), entry.event.get("machineId", "")] += amount
        rows = (
            (payee, role, name or None, dollars(amount))
            for (payee, role, name), amount in sorted(sums.items())
        )
        return [dict(zip(COLUMNS["payouts"], each, strict=True)) for each in rows]

    def journal(self, since: int, until: int) -> Iterator[Entry]:
        """An invoice is income when it is issued. A day that is paid by the day is income when it is paid."""
        billed: dict[int, tuple[int, int]] = {}
        for event in self._events:
            description, postings = self._postings(event, billed)
            postings = {account: amount for account, amount in postings.items() if amount}
            if postings and since <= parse_time(event["time"]) < until:
                yield Entry(event, description, postings)

    def _postings(self, event: Event, billed: dict[int, tuple[int, int]]) -> tuple[str, dict[str, int]]:
        ref, amount, number = event.get("tenantRef", ""), event.get("amount", 0), event.get("number", 0)
        owed, credit = f"Assets:Receivable:{ref[:18]}", f"Liabilities:Credit:{ref[:18]}"
        tenant = self._tenant(parse_hash(ref)) if ref else ""

        def paid_out(**amounts: tuple[str, int]) -> dict[str, int]:
            spent = {f"Expenses:{kind}:{payee}": each for kind, (payee, each) in amounts.items()}
            return spent | {_HELD: -sum(spent.values())}

        match event["event"]:
            case "Billed" | "InvoiceCancelled":
                (total_was, tax_was), billed[number] = (
                    billed.get(number, (0, 0)),
                    (event.get("total", 0), event.get("tax", 0)),
                )
                total, tax = billed[number][0] - total_was, billed[number][1] - tax_was
                what = (
                    "Cancelled invoice"
                    if "note" not in event
                    else "Note on invoice"
                    if total_was or event["note"]
                    else "Invoice"
                )
                return f"{what} {number} to {tenant}", {
                    owed: total,
                    _RENT: tax - total,
                    f"{_TAX}:{self._invoices[number - 1].tax_payee}": -tax,
                }
            case "Received":
                return f"Payment for {tenant}", {_HELD: amount, credit: -amount}
            case "Applied":
                return f"Invoice {number} paid from the credit of {tenant}", {credit: amount, owed: -amount}
            case "Released":
                return f"Invoice {number} returned money to {tenant}", {owed: amount, credit: -amount}
            case "Refunded":
                return f"Refund to {tenant}", {credit: amount, _HELD: -amount}
            case "TaxCollected":
                return f"Tax of invoice {number}", {f"{_TAX}:{event['payee']}": amount, _HELD: -amount}
            case "Collected":
                terms = self._terms(parse_time(event["start"]))
                shares = paid_out(
                    Power=(terms.power_payee, event["power"]), Fee=(terms.fee_payee, event["fee"])
                )
                return f"Power and fee of {event['machineId']}", shares
            case "OwnerCredited":
                return f"Owner's part of {event['machineId']}", paid_out(Owner=(event["owner"], amount))
            case "Repaid" if int(event["payer"], 16):
                return f"A credit note on invoice {number} repaid by {event['payer']}", {
                    _HELD: amount,
                    "Income:Repayments": -amount,
                }
            case "PowerPaid" if int(event["payer"], 16):
                return f"Power of {event['machineId']} paid by {event['payer']}", {
                    f"Expenses:Power:{event['payee']}": amount,
                    "Income:Repayments": -amount,
                }
            case "PowerPaid":
                return f"Power of {event['machineId']} before its move", paid_out(
                    Power=(event["payee"], amount)
                )
            case "Paid":
                return f"Payment for {event['day'][:10]} by {event['payer']}", {_HELD: amount, _RENT: -amount}
            case "Credited":
                terms = self._terms(parse_time(event["day"]))
                shares = paid_out(
                    Power=(terms.power_payee, event["power"]),
                    Fee=(terms.fee_payee, event["fee"]),
                    Owner=(terms.owner, event["owner"]),
                )
                return f"Receipts of {event['day'][:10]}", shares
        return "", {}


def journal_rows(journal: Sequence[Entry]) -> list[Row]:
    return [
        dict(
            zip(
                COLUMNS["journal"],
                (
                    event["time"][:10],
                    number,
                    description,
                    account,
                    dollars(max(0, amount)),
                    dollars(max(0, -amount)),
                    event["transaction"],
                ),
                strict=True,
            )
        )
        for number, (event, description, postings) in enumerate(journal, 1)
        for account, amount in postings.items()
    ]


def as_beancount(journal: Sequence[Entry]) -> str:
    opened: dict[str, str] = {}
    blocks = []
    for event, description, postings in journal:
        date, narration = (
            event["time"][:10],
            str(safe_cell(description)).replace("\\", "\\\\").replace('"', '\\"'),
        )
        lines = [f'{date} * "{narration}"', f'  transaction: "{event["transaction"]}"']
        for account, amount in postings.items():
            opened.setdefault(account, date)
            lines.append(f"  {account}  {dollars(amount)} USD")
        blocks.append("\n".join(lines))
    # With no tolerance, a journal that is a millionth of a dollar out does not balance.
    options = 'option "operating_currency" "USD"\noption "tolerance_multiplier" "0"'
    return (
        "\n\n".join(
            [options, "\n".join(f"{date} open {account} USD" for account, date in opened.items()), *blocks]
        )
        + "\n"
    )
