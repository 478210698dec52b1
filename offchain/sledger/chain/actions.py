"""A transaction that someone means to send."""

from typing import NamedTuple

from web3.contract.contract import ContractFunction


class Action(NamedTuple):
    description: str
    call: ContractFunction
    # It would fail until the action before it is mined, so it cannot be tried ahead.
    builds_on_the_last: bool = False
