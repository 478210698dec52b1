"""Logs that are of no one site, and so are not in an audit's index."""

from collections.abc import Iterator, Mapping
from typing import Any

from web3._utils.method_formatters import log_entry_formatter
from web3.types import LogReceipt

from sledger.chain.node import Node
from sledger.chain.rpc import NodeError


def newest_logs(node: Node, query: Mapping[str, Any], oldest_block: int, calls: int) -> Iterator[LogReceipt]:
    """Newest first, as far back as that many calls reach.

    An endpoint may drop old logs and not say so, so the caller must compare them with the contracts' state.
    """
    high = node.head().number
    size = high + 1
    for _ in range(calls):
        if high < oldest_block or not size:
            return
        low = max(oldest_block, high - size + 1)
        try:
            found = node.attempt(
                "eth_getLogs", {**query, "fromBlock": hex(low), "toBlock": hex(high)}, patience=0
            )
        except NodeError:
            found = None
        if not isinstance(found, list):
            # Providers' limits are round numbers.
            size = 10 ** (len(str(high - low)) - 1) if high > low else 0
            continue
        with node.talking():
            logs = [log_entry_formatter(log) for log in found]
        yield from reversed(logs)
        high = low - 1
