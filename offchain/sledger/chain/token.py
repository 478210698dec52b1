"""The stablecoin, as one who is about to pay with it sees it."""

from web3.contract.contract import Contract

from sledger.chain.actions import Action
from sledger.chain.node import Node
from sledger.errors import InputError
from sledger.protocol.units import money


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
