"""Connects Ape to an anvil, and spares it the work that no test looks at, which is most of a test's time."""

from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from ape import networks
from ape.exceptions import TransactionError
from ape.logging import logger
from ape_ethereum import provider
from ape_ethereum.trace import Trace, TransactionTrace
from ape_foundry.provider import FoundryProvider
from eth_utils.address import to_checksum_address

_CONSOLE = "0x" + b"console.log".hex().zfill(40)


@contextmanager
def connected_to(url):
    with pytest.MonkeyPatch.context() as patch, closing(HTTPConnection(urlsplit(url).netloc)) as connection:

        def post(_method, body):
            connection.request("POST", "/", body, {"Content-Type": "application/json"})
            return connection.getresponse().read()

        patch.setenv("APE_FOUNDRY_HOST", url)
        with networks.parse_network_choice("ethereum:local:foundry", disconnect_after=True) as anvil:
            # Only Ape's own web3 is changed, since the package's tests run in this process too.
            anvil.web3.provider._make_request = post
            anvil.web3.middleware_onion.remove("validation")
            _take_shortcuts(patch, anvil)
            yield


def _take_shortcuts(patch, anvil):
    # These trace each transaction, only to print it.
    patch.setattr(provider, "_post_send_transaction", lambda *_: None)
    patch.setattr(Trace, "show", lambda *_, **__: None)
    patch.setattr(TransactionError, "with_ape_traceback", lambda error: error)
    # These ask the chain for the same answer before each transaction.
    answers = {"auto_mine": True, "base_fee": 0, "priority_fee": 0, "is_connected": True}
    for name, answer in (answers | {"max_gas": anvil.max_gas}).items():
        patch.setattr(FoundryProvider, name, answer)
    patch.setattr(logger, "success", lambda *_: None)
    # A receipt that is not there at once would be asked for again only after a tenth of a second.
    eth = anvil.web3.eth
    eth.wait_for_transaction_receipt = partial(eth.wait_for_transaction_receipt, poll_latency=0.002)
    patch.setattr(TransactionTrace, "get_addresses_used", _addresses_called)


def _addresses_called(trace, reverse=False):
    """Ape finds the source of a nested error in a trace of every step, which this chain does not keep."""
    calls = trace.provider.make_request("trace_transaction", [trace.transaction_hash])[1:]
    for call in reversed(calls) if reverse else calls:
        if (address := call["action"].get("to", _CONSOLE)) != _CONSOLE:
            yield to_checksum_address(address)
