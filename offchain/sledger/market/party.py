"""What anyone on the market can do."""

from collections.abc import Sequence

from web3.contract.contract import ContractFunction
from web3.types import TxReceipt

from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.chain.settlement import approvals, require_balance
from sledger.errors import InputError, RefusedError
from sledger.protocol.fields import keccak
from sledger.protocol.quotes import positions_of
from sledger.protocol.signing import Key, typed_digest
from sledger.protocol.units import HOUR, count, money

_PERMIT_TYPEHASH = keccak(
    b"Permit(address owner,address spender,uint256 value,uint256 nonce,uint256 deadline)"
)


class Party:
    """Each step is mined before it returns. With `plan`, steps are only added to that, and need no key."""

    def __init__(self, contracts: Contracts, key: Key | str, *, plan: list[Action] | None = None) -> None:
        self.contracts, self.market = contracts, contracts.market
        self.address = key if isinstance(key, str) else key.address
        self._key, self._plan = key, plan

    def deposit(self, amount: int, *, permit: bool = False) -> None:
        """With `permit`, in one transaction. Otherwise it approves the amount first, if that is needed."""
        node, token = self.contracts.node, self.contracts.settlement.token()
        _require_some(amount)
        require_balance(node, token, self.address, amount)
        description = f"Deposit {money(amount)}"
        if permit:
            self._do(description, self.market.functions.depositWithPermit(amount, *self._permit(amount)))
            return
        needed = approvals(node, token, self.address, self.market.contract.address, "the vault", amount)
        for each in needed:
            self._do(each.description, each.call, builds=each.builds_on_the_last)
        self._do(description, self.market.functions.deposit(amount), builds=bool(needed))

    def withdraw(self, amount: int | None = None, to: str | None = None) -> None:
        """By default all that is not locked, to the party's own address."""
        if amount is None and not (amount := self.market.balance(self.address).free):
            raise InputError(f"{self.address} has nothing in the vault that is not locked.")
        _require_some(amount)
        to = to or self.address
        self._do(f"Withdraw {money(amount)} to {to}", self.market.functions.withdraw(amount, to))

    def end_lease(self, lease_id: int) -> None:
        self._do(f"End lease {lease_id}", self.market.leases.functions.end(lease_id))

    def expire_lease(self, lease_id: int) -> None:
        self._do(f"Expire lease {lease_id}", self.market.leases.functions.expire(lease_id))

    def _do(self, description: str, call: ContractFunction, *, builds: bool = False) -> TxReceipt | None:
        if self._plan is None:
            return self.contracts.node.send(call, self._own_key())
        self._plan.append(Action(description, call, builds))
        return None

    def _own_key(self) -> Key:
        if isinstance(self._key, str):
            raise InputError("This needs a key's signature, which a Safe cannot give. Use a keystore.")
        return self._key

    def _permit(self, amount: int) -> tuple[int, int, bytes, bytes]:
        node, token = self.contracts.node, self.contracts.settlement.token().functions
        try:
            separator, nonce = node.call(token.DOMAIN_SEPARATOR()), node.call(token.nonces(self.address))
        except RefusedError:
            raise InputError("The stablecoin has no permit. Deposit without one.") from None
        deadline, parties = node.time() + HOUR, (int(self.address, 16), int(self.market.contract.address, 16))
        digest = typed_digest(separator, _PERMIT_TYPEHASH, *parties, amount, nonce, deadline)
        signature = self._own_key().sign(digest)
        return deadline, signature[64], signature[:32], signature[32:64]


def choose_gpus(machine_id: str, gpus: int | Sequence[int], free: int, slots: int) -> tuple[int, ...]:
    """`gpus` is their positions, or how many of the first that are free."""
    chosen = positions_of(free)[:gpus] if isinstance(gpus, int) else tuple(sorted(set(gpus)))
    wanted = gpus if isinstance(gpus, int) else len(chosen)
    if not (0 < wanted <= slots and set(chosen) <= set(positions_of(free))):
        raise InputError(
            f"{machine_id} has {count(slots, 'GPU')} to let now, among {list(positions_of(free))}. "
            "Ask for those, or try another machine."
        )
    return chosen


def _require_some(amount: int) -> None:
    if amount <= 0:
        raise InputError("The amount must be above zero.")
