"""Whether the node's keys can pay their way."""

from sledger.chain.node import Node
from sledger.errors import InputError

# The dearest thing that either key sends, at twice the present price, as a wallet would bid.
_GAS = 2 * 250_000
_IN_HAND = 20


def can_pay(node: Node, address: str, transactions: int) -> bool:
    with node.talking() as web3:
        return node.balance(address) >= transactions * _GAS * web3.eth.gas_price


def require_gas(node: Node, role: str, address: str) -> str:
    if not can_pay(node, address, _IN_HAND):
        raise InputError(f"The {role}, {address}, lacks the gas for {_IN_HAND} transactions. Fund it.")
    return f"the {role} has the gas for {_IN_HAND} transactions"
