"""Spares Ape the work that no test looks at, which is most of a test's time."""

import time
from collections.abc import Iterator
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from ape.exceptions import TransactionError
from ape.logging import logger
from ape_ethereum import provider
from ape_ethereum.trace import Trace, TransactionTrace
from ape_foundry.provider import FoundryProvider
from eth_utils.address import to_checksum_address
from web3 import HTTPProvider
from web3._utils.threads import Timeout

_CONSOLE = "0x" + b"console.log".hex().zfill(40)


def take_shortcuts(patch: pytest.MonkeyPatch, url: str) -> None:
    connection = HTTPConnection(urlsplit(url).netloc)

    def post(_provider: object, _method: str, body: bytes) -> bytes:
        connection.request("POST", "/", body, {"Content-Type": "application/json"})
        return connection.getresponse().read()

    patch.setattr(HTTPProvider, "_make_request", post)
    # These trace each transaction, only to print it.
    patch.setattr(provider, "_post_send_transaction", lambda *_: None)
    patch.setattr(Trace, "show", lambda *_, **__: None)
    patch.setattr(TransactionError, "with_ape_traceback", lambda error: error)
    # These ask the chain for the same answer before each transaction.
    for name, answer in (("auto_mine", True), ("base_fee", 0), ("priority_fee", 0)):
        patch.setattr(FoundryProvider, name, answer)
    patch.setattr(logger, "success", lambda *_: None)
    # A receipt that is not there at once would be asked for again only after a tenth of a second.
    patch.setattr(Timeout, "sleep", _nap)
    patch.setattr(TransactionTrace, "get_addresses_used", _addresses_called)


def _nap(timeout: Timeout, _seconds: float) -> None:
    time.sleep(0.002)
    timeout.check()


def _addresses_called(trace: TransactionTrace, reverse: bool = False) -> Iterator[str]:
    """Ape finds the source of a nested error in a trace of every step, which this chain does not keep."""
    calls = trace.provider.make_request("trace_transaction", [trace.transaction_hash])[1:]
    for call in reversed(calls) if reverse else calls:
        if (address := call["action"].get("to", _CONSOLE)) != _CONSOLE:
            yield to_checksum_address(address)
