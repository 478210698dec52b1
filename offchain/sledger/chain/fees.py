"""What a transaction costs."""

from decimal import Decimal
from hashlib import shake_128
from typing import Annotated, NamedTuple

from eth_abi.abi import encode
from pydantic import Field

from sledger.chain.node import Block, Node, number
from sledger.errors import InputError
from sledger.protocol.fields import keccak, to_hex

GWEI = 10**9
# The most that a unit of gas may cost, unless another cap is set. A keeper collects cents, and can wait.
MAX_FEE_GWEI, KEEPER_MAX_FEE_GWEI = Decimal(100), Decimal(5)

FeeCap = Annotated[Decimal, Field(gt=0, le=10**6, decimal_places=9)]

# Every OP Stack chain has its GasPriceOracle here. Elsewhere there is no code, and the answer is empty.
_L1_ORACLE = "0x420000000000000000000000000000000000000F"
_L1_FEE = keccak(b"getL1Fee(bytes)")[:4]
_ENVELOPE_BYTES = 60


class Prices(NamedTuple):
    """In wei: two for a unit of gas, and what a rollup adds to the whole transaction."""

    base: int
    tip: int
    l1_fee: int

    def cost(self, gas: int) -> int:
        return gas * (self.base + self.tip) + self.l1_fee


def read_prices(node: Node, data_bytes: int, head: Block | None = None) -> Prices:
    head = head or node.head()
    if head.base_fee is None:
        raise InputError("This chain has no EIP-1559 fees, so Sledger cannot send on it.")
    # Bytes that do not compress, so that the fee is not understated.
    argument = encode(["bytes"], [shake_128().digest(data_bytes + _ENVELOPE_BYTES)])
    l1_call = {"to": _L1_ORACLE, "data": to_hex(_L1_FEE + argument)}
    with node.talking():
        tip, l1_fee = node.ask_all([("eth_maxPriorityFeePerGas", ()), ("eth_call", (l1_call, "latest"))])
        return Prices(head.base_fee, number(tip), 0 if l1_fee == "0x" else number(l1_fee))


def wei(gwei: Decimal) -> int:
    return int(gwei * GWEI)


def gwei(wei: int) -> str:
    return f"{(Decimal(wei) / GWEI).normalize():f}"
