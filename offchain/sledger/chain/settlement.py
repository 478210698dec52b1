"""The Settlement and its stablecoin, read as Python values. Money is in base units."""

from collections.abc import Iterator
from typing import NamedTuple

from eth_utils.address import to_checksum_address
from web3.contract.contract import Contract, ContractFunction

from sledger.chain.abi import Action, Deployed, artifact
from sledger.chain.node import Node
from sledger.errors import InputError
from sledger.protocol.fields import pack_id
from sledger.protocol.units import DAY, YEAR_10000, day_name, day_of, dollars, money

# In a deployment file, the Settlement of release 0.1.0 once a newer one has replaced it.
FORMER_SETTLEMENT = "FormerSettlement"

_DAYS_IN_A_CALL = 31


class Terms(NamedTuple):
    owner: str
    tariff: int
    max_wh_per_machine_hour: int
    fee_bps: int
    power_payee: str
    fee_payee: str

    def fee_on(self, after_power: int) -> int:
        return after_power * self.fee_bps // 10_000


class Day(NamedTuple):
    """`power`, `fee` and `owner` are what has been credited."""

    start: int
    closed: bool
    hours_counted: int
    gross: int
    energy_wh: int
    power_line: int
    received: int
    gap: int
    power: int
    fee: int
    owner: int
    # If so, its receipts are its invoices', which only a statement can tell.
    invoiced: bool = False

    def fields(self) -> dict[str, object]:
        paid = {"received": self.received, "gap": self.gap}
        split = {"power": self.power, "fee": self.fee, "owner": self.owner}
        return {
            "day": day_name(self.start),
            "closed": self.closed,
            "hours": self.hours_counted.bit_count(),
            "grossUsd": dollars(self.gross),
            **{f"{name}Usd": None if self.invoiced else dollars(amount) for name, amount in paid.items()},
            **{f"{name}Usd": dollars(amount) if self.closed else None for name, amount in split.items()},
        }


class Settlement:
    """It also shows the days and the credits of the `former` one. That of release 0.1.0 has no `payouts`."""

    def __init__(
        self,
        node: Node,
        contract: Contract,
        payouts: Contract | None = None,
        former: "Settlement | None" = None,
    ) -> None:
        self.node, self.payouts, self.former = node, payouts, former
        self.contract = contract
        self.functions = contract.functions

    def token(self) -> Contract:
        """Only its ERC-20 functions are called."""
        address = to_checksum_address(self.node.call(self.functions.token()))
        return Deployed(self.node.web3, address, artifact("TestDollar")["abi"])

    def own_first_day(self, site: str) -> int | None:
        return self.node.call(self.functions.firstDayOf(pack_id(site))) or None

    def first_day(self, site: str) -> int | None:
        firsts = [each.own_first_day(site) for each in self.all]
        return min(filter(None, firsts), default=None)

    @property
    def all(self) -> list["Settlement"]:
        return [self.former, self] if self.former else [self]

    def of_day(self, site: str, day: int) -> "Settlement":
        """The one that holds that day."""
        return self.former if self.former and day < (self.own_first_day(site) or YEAR_10000) else self

    def terms(self, site: str, day: int) -> Terms:
        return Terms(*self.node.call(self.of_day(site, day).functions.getTerms(pack_id(site), day)))

    def own_credit(self, payee: str) -> int:
        return int(self.node.call(self.functions.creditOf(payee)))

    def credit(self, payee: str) -> int:
        return sum(each.own_credit(payee) for each in self.all)

    def days(self, site: str, since: int, until: int, now: int | None = None) -> Iterator[Day]:
        """Those that have terms, have begun, and overlap the range."""
        first = self.own_first_day(site)
        if self.former:
            yield from self.former.days(site, since, min(until, first or until), now)
        if not first:
            return
        starts = range(max(first, day_of(since)), min(until, (now or self.node.time()) + 1), DAY)
        invoiced_from = (
            self.node.call(self.payouts.functions.invoicedFrom(pack_id(site))) if self.payouts else YEAR_10000
        )
        for offset in range(0, len(starts), _DAYS_IN_A_CALL):
            page = starts[offset : offset + _DAYS_IN_A_CALL]
            shown = self.node.call(self.functions.getDays(pack_id(site), page[0], len(page)))
            for start, (*figures, credited) in zip(page, shown, strict=True):
                yield Day._make((start, *figures, *credited, start >= invoiced_from))


def require_balance(node: Node, token: Contract, payer: str, amount: int) -> None:
    if (held := node.call(token.functions.balanceOf(payer))) < amount:
        raise InputError(
            f"{payer} holds {money(held)} of the stablecoin {token.address}, and needs {money(amount)}."
        )


def approvals(node: Node, token: Contract, payer: str, spender: str, name: str, amount: int) -> list[Action]:
    """What must be sent before `spender`, which people know as `name`, can take that amount."""
    allowance = node.call(token.functions.allowance(payer, spender))
    if allowance >= amount:
        return []
    # Some tokens refuse to change an allowance that is not zero.
    first = (
        [Action("Take back the earlier approval", token.functions.approve(spender, 0))] if allowance else []
    )
    approval = token.functions.approve(spender, amount)
    return [*first, Action(f"Let {name} take {money(amount)}", approval, builds_on_the_last=bool(first))]


def spending(
    settlement: Settlement, payer: str, amount: int, description: str, call: ContractFunction
) -> list[Action]:
    """A call for which the Settlement takes that amount, after the approval that it needs."""
    node, token = settlement.node, settlement.token()
    require_balance(node, token, payer, amount)
    actions = approvals(node, token, payer, settlement.contract.address, "the Settlement", amount)
    return [*actions, Action(description, call, builds_on_the_last=bool(actions))]
