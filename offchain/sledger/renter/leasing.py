"""From a quote to a workspace that is ready."""

import time
from contextlib import suppress

from sledger.chain.contracts import Contracts
from sledger.chain.market import Lease
from sledger.errors import InputError, RefusedError, UnreachableError
from sledger.market import Renter
from sledger.market.renter import require_genuine
from sledger.protocol.quotes import Quote
from sledger.protocol.signing import Key
from sledger.renter.client import NodeClient, UnknownToNodeError
from sledger.wire.node_api import AccessRequest, OpenedAccess, Quoted, QuoteRequest, WorkspaceStatus

_POLL_SECONDS, _CATCH_UP_SECONDS = 0.5, 60


def get_quote(node: NodeClient, contracts: Contracts, asked: QuoteRequest) -> Quoted:
    """Checked to be the provider's, and for what was asked."""
    if node.identity[1:] != (contracts.deployment.chain_id, contracts.market.contract.address):
        raise InputError(
            f"{node.url} sells on another market. Check the deployment file, or use another node."
        )
    quoted = node.ask(Quoted, "POST", "/v1/quotes", asked)
    quote, offer = quoted.quote, quoted.offer
    require_genuine(contracts, quote)
    given = quote.renter, quote.image, quote.seconds, len(quote.gpus), quote.machine_id
    is_too_small = offer.gpu_memory_gib < asked.gpu_memory_gib
    if is_too_small or given != (asked.renter, asked.image, asked.seconds, asked.gpus, offer.machine_id):
        raise InputError(f"{node.url} quoted something else than was asked for. Use another node.")
    return quoted


def fund(renter: Renter, quote: Quote) -> int:
    """Deposits what the vault lacks of the escrow, and gives that amount."""
    lacking = max(0, quote.escrow - renter.market.balance(renter.address).free)
    if lacking:
        renter.deposit(lacking)
    return lacking


def renewed(node: NodeClient, contracts: Contracts, asked: QuoteRequest, agreed: Quoted) -> Quote:
    """The agreed quote, or if that is about to run out, a new one that is no worse."""
    quote = agreed.quote
    if contracts.node.time() < quote.issued_at + contracts.market.terms.quote_life * 3 // 4:
        return quote
    fresh = get_quote(node, contracts, asked).quote
    models = {contracts.registry.machine(each.machine_id).model for each in (quote, fresh)}
    if fresh.escrow > quote.escrow or len(models) > 1:
        raise InputError(
            "The quote ran out, and the new one is dearer or of another GPU. Run the command again."
        )
    return fresh


def open_access(node: NodeClient, key: Key, lease_id: int, quote: Quote) -> str:
    """The service key. The node's view of the chain may be a little behind."""
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    while True:
        try:
            return node.ask(
                OpenedAccess, "PUT", f"/v1/bookings/{lease_id}/access", AccessRequest(quote=quote), by=key
            ).service_key
        except (UnreachableError, UnknownToNodeError):
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def end(renter: Renter, lease_id: int) -> Lease:
    """Stops the charge, or takes back the escrow of a lease that never started."""
    if renter.market.lease(lease_id).state == "waiting" or renter.market.has_time_left(lease_id):
        try:
            renter.end_lease(lease_id)
        except RefusedError as error:
            if error.reason != "NotOpen":
                raise
    return renter.market.lease(lease_id)


def wait_until_ready(node: NodeClient, contracts: Contracts, lease_id: int) -> None:
    """It outlasts a restart of the node, for as long as the chain gives the provider."""
    while True:
        # Read first, since a node that ends a lease knows why by then.
        has_time = contracts.market.has_time_left(lease_id)
        status = None
        with suppress(UnreachableError):
            status = node.ask(WorkspaceStatus, "GET", f"/v1/bookings/{lease_id}")
        if status and status.state == "ready":
            return
        if status and status.state == "failed":
            raise UnreachableError(status.detail[:300])
        if not has_time:
            raise UnreachableError(f"Lease {lease_id} ended before its workspace was ready.")
        time.sleep(_POLL_SECONDS)
