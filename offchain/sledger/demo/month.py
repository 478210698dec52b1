"""A simulated hosting company closes a period: two mistakes, corrections, invoices and three owners."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sledger.audit.auditor import Auditor
from sledger.audit.invoices import Books
from sledger.audit.site import SiteAudit
from sledger.billing import collecting, invoices
from sledger.billing import settlement as billing
from sledger.billing.agreements import add_agreement, amend_agreement, read_agreements
from sledger.billing.drafting import draft_period
from sledger.chain.settlement import Terms
from sledger.custodian import corrections
from sledger.custodian.custodian import Custodian
from sledger.custodian.restating import USUAL_REASON, Difference, Restater
from sledger.demo.site import SITE, SimulatedSite, rental_contract
from sledger.demo.workload import GPUS, Workload, gpu_readings, gpu_uuids, machine_id
from sledger.governance.owners import listing_actions
from sledger.governance.sending import Plan
from sledger.meter.sampler import Observation
from sledger.protocol.invoices import HOLD, MILLION
from sledger.protocol.records import tenant_ref
from sledger.protocol.signing import Key
from sledger.protocol.units import DAY, YEAR_10000, count, dollars, money

FIRST, SECOND = "tenant-a", "tenant-b"
SELLER = "Simulated Hosting"

# Each machine's tenant, and how many of its GPUs that one holds.
_HELD = ((FIRST, 8), (FIRST, 8), (FIRST, 8), (SECOND, 8), ("", 0), (SECOND, 4))
_OWNERS = ({"A": 100}, {"A": 100}, {"B": 100}, {"B": 100}, {"C": 100}, {"A": 60, "C": 40})
_TERMS = {"tariff": 100_000, "max_wh_per_machine_hour": 5000, "fee_bps": 1000}


@dataclass(frozen=True)
class SteadyWorkload(Workload):
    def is_offline(self, number: int, hour: int) -> bool:
        return False

    def observe(self, number: int, hour: int, minute: int, holder_ids: Mapping[str, bytes]) -> Observation:
        account, held = _HELD[number]
        holders = dict.fromkeys(gpu_uuids(number)[:held], holder_ids[account]) if held else {}
        gpus = gpu_readings(number, minute, [position < held for position in range(GPUS)])
        return Observation(holders, gpus, 4000 if held else 1000)


STEADY = SteadyWorkload(machines=len(_HELD), hours=24)


class MonthStory:
    """The site has no terms and no agreements yet. `folder` gets the invoices."""

    def __init__(self, site: SimulatedSite, auditor: Auditor, folder: Path) -> None:
        self.site, self.folder, self._auditor, self._contracts = site, folder, auditor, site.contracts
        self.keys = {name: site.funded_key() for name in ("issuer", "host", FIRST, SECOND, "A", "B", "C")}
        self.refs = {name: tenant_ref(salt, rental_contract(name)) for name, salt in site.salts.items()}
        self.span = site.first_hour, site.first_hour + DAY

    def play(self) -> Iterator[str]:
        yield from self.record()
        yield from self.issue()
        yield from self.pay()
        yield from self.pay_out()

    def record(self) -> Iterator[str]:
        site, host = self.site, self.keys["host"].address
        owners = {
            machine_id(number): {
                self.keys[name].address: share * MILLION // 100 for name, share in shares.items()
            }
            for number, shares in enumerate(_OWNERS)
        }
        self.send(Plan(listing_actions(self._contracts, SITE, owners), ""), site.governance)
        terms = Terms(
            site.payees["owner"].address, power_payee=site.payees["power"].address, fee_payee=host, **_TERMS
        )
        self.send(
            billing.set_terms(self._contracts, SITE, terms, None, self.keys["issuer"].address, print),
            site.governance,
        )
        yield "Governance lists the owners A, B and C. Power costs $0.10 a kWh, and the fee is 10%"

        self._enter(SECOND, 21_000_000, minimum_gpus=16)
        yield "The second tenant's rate of $2.10 is typed as $21, and the first's agreement is forgotten"
        with site.custodian() as (custodian, url):
            for hour in range(STEADY.hours):
                if hour == 2:
                    self.change(SECOND, 2_100_000, from_hour=0)
                    yield "Two hours on, the rate is mended"
                elif hour == 3:
                    self._enter(FIRST, 2_000_000)
                    self.change(FIRST, 1_800_000, from_hour=12)
                    yield "Three hours on, the first's agreement is entered: $2.00 until noon, then $1.80"
                site.run_hour(hour, custodian, url)
            difference = self.correct(custodian)
        changes = [
            (money(difference.before[ref]), money(difference.after[ref])) for ref in self.refs.values()
        ]
        told = ", and the second's ".join(f"from {before} to {after}" for before, after in changes)
        yield f"{count(difference.corrections, 'correction')} take the first tenant's wrong hours {told}"

    def issue(self) -> Iterator[str]:
        agreements = read_agreements(self.site.contracts_file)
        draft = draft_period(self._auditor, self.books, agreements, SELLER, *self.span, print)
        self.send(invoices.issue(self._contracts, [draft], self.site.bundles, None), self.keys["issuer"])
        for document, path in zip(
            draft.documents, invoices.write_issued(self._contracts, [draft], self.folder), strict=True
        ):
            shortfall = document.bill.true_up_usdc
            minimum = f", of which {money(shortfall)} is the minimum's true-up" if shortfall else ""
            yield f"{document.buyer} is invoiced {money(document.change)}{minimum}: {path}"

    def pay(self) -> Iterator[str]:
        contracts, first, second = self._contracts, self.keys[FIRST], self.keys[SECOND]
        token, numbers = contracts.settlement.token().functions, self._numbers()
        deposit = contracts.invoicing.accounts(SITE, [self.refs[FIRST]])[self.refs[FIRST]].deposit
        for key, amount in ((first, 1_200_000_000), (second, 403_200_000)):
            self.site.chain.send(token.mint(key.address, amount), key)
        self.site.chain.send(token.transfer(deposit, 1_200_000_000), first)
        yield "The first tenant sends $1,200.00 to its deposit address, by a plain token transfer"
        self.send(
            invoices.pay(contracts, second.address, SITE, numbers[SECOND], 403_200_000, overpay=False), second
        )
        yield "The second tenant pays half of its invoice from a wallet"
        issuer = self.keys["issuer"]
        yield from self.send(
            invoices.refund(contracts, issuer.address, SITE, numbers[FIRST], token=None, to_invoice=False),
            issuer,
        )

    def pay_out(self) -> Iterator[str]:
        self.site.advance_to(self._contracts.node.time() + HOLD + 60)
        yield "Seven days pass, in which governance could have cancelled an invoice"
        for name in "ABC":
            key = self.keys[name]
            self.send(
                collecting.withdraw(
                    self._contracts, key.address, key.address, None, self._auditor.source, print
                ),
                key,
            )
            yield f"{name} withdraws {money(self._tokens(key))}"

    def results(self) -> tuple[SiteAudit, dict[str, list[dict[str, object]]]]:
        """Read back from the chain and the bundles."""
        state = self._auditor.audit(0, YEAR_10000)
        audit, books = SiteAudit(self._auditor, state, *self.span), self._auditor.books(state)
        recorded, accounts, rows = books.usage(*self.span, last_batch=0), books.accounts(), []
        for name, number in self._numbers().items():
            invoice, ref = books.invoices[number - 1], self.refs[name]
            amounts = {
                "recorded": sum(line.amount for line in recorded.lines[ref]),
                "corrected": sum(line.amount for line in books.usage(*self.span).lines[ref]),
                "total": invoice.current.total,
                "paid": accounts[ref].received,
                "refunded": accounts[ref].refunded,
                "due": invoice.balance,
            }
            rows.append({"number": number, **{f"{key}Usd": dollars(each) for key, each in amounts.items()}})
        shown = ("machineId", "receivedUsd", "powerUsd", "feeUsd", "ownerUsd")
        return audit, {
            "invoices": rows,
            "machines": [
                {key: row[key] for key in shown}
                | {
                    "unpaidPowerUsd": dollars(
                        collecting.latest_power(self._contracts, self._auditor.source, row["machineId"])[1]
                    )
                }
                for row in audit.machine_statement().rows
            ],
            "owners": [
                {
                    "owner": name,
                    "address": self.keys[name].address,
                    "withdrawnUsd": dollars(self._tokens(self.keys[name])),
                }
                for name in "ABC"
            ],
        }

    def books(self, since: int, until: int) -> Books:
        return self._auditor.books(self._auditor.audit(since, until))

    def change(self, account: str, rate: int, from_hour: int) -> None:
        amend_agreement(
            self.site.contracts_file, account, {"start": self.site.hour_start(from_hour), "rate": rate}
        )

    def correct(self, custodian: Custodian) -> Difference:
        restater = Restater(self._contracts, custodian.archive, SITE, *self.span)
        restated = list(restater.restate(read_agreements(self.site.contracts_file), USUAL_REASON))
        corrections.queue(custodian.database, restated)
        self.site.post(custodian)
        return Difference.of(restated)

    def send(self, plan: Plan, key: Key) -> Iterable[str]:
        for action in plan.actions:
            self.site.chain.send(action.call, key)
        return [action.description for action in plan.actions]

    def _enter(self, account: str, rate: int, **terms: Any) -> None:
        site, party = self.site, f"The simulated {'first' if account == FIRST else 'second'} tenant"
        entry = (
            [site.holder_ids[account]],
            self.refs[account],
            site.salts[account],
            rate,
            site.first_hour,
            None,
        )
        add_agreement(
            site.contracts_file, account, *entry, party=party, refund_to=self.keys[account].address, **terms
        )

    def _numbers(self) -> dict[str, int]:
        numbers = {each.tenant_ref: each.number for each in self._contracts.invoicing.all_invoices(SITE)}
        return {name: numbers[ref] for name, ref in self.refs.items()}

    def _tokens(self, key: Key) -> int:
        return int(
            self._contracts.node.call(self._contracts.settlement.token().functions.balanceOf(key.address))
        )
