"""A lease's whole life, from its quote to its end."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from heapq import heappop, heappush

from sledger.chain.contracts import Contracts
from sledger.chain.market import Booking
from sledger.chain.wallet import Wallet
from sledger.errors import InputError, RefusedError, SledgerError, UnreachableError
from sledger.market import Renter
from sledger.market.quotes import require_genuine
from sledger.protocol.quotes import Quote, mask_of
from sledger.protocol.signing import Key
from sledger.protocol.units import money
from sledger.renter.access import (
    Invite,
    add_passkey,
    booking_path,
    forget,
    passkeys_of,
    save_service_key,
    session,
)
from sledger.renter.client import POLL_SECONDS, NodeClient, UnknownToNodeError, patiently
from sledger.renter.finding import Nodes, require_same_market
from sledger.renter.jobs import Job, ResultsLeftError, run_job
from sledger.renter.terminal import ENDINGS, Workspace
from sledger.wire.node_api import (
    AccessRequest,
    ExtensionRequest,
    OpenedAccess,
    Quoted,
    QuoteRequest,
    WorkspaceStatus,
)

_CATCH_UP_SECONDS = 60
_PURPOSE = "sledger rent"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# After these the renter's work is still in the workspace, and the renter can go back to it.
_INTERRUPTIONS = ("disconnected", "node stopped", "replaced", "passkey removed", "token revoked")


class OfferFailedError(InputError):
    """The provider gave no workspace. Any lease of it has ended."""


@contextmanager
def blaming_the_provider(*kinds: type[SledgerError]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise OfferFailedError(str(error)) from None


class Leasing:
    """One lease. Whatever stops it before its shell opens, a signal included, also ends it on the chain.

    `say` tells the renter of each step, and `invite` is given the purpose of a visit to the browser.
    """

    def __init__(
        self,
        node: NodeClient,
        contracts: Contracts,
        wallet: Wallet,
        say: Callable[[str], None],
        invite: Callable[[str], Invite],
    ) -> None:
        self._node, self._contracts, self._key, self._say, self._invite = (
            node,
            contracts,
            wallet.key,
            say,
            invite,
        )
        self._wallet, self._renter = wallet, Renter(contracts, wallet)
        self.id, self._was_told_to_stop = 0, False

    def start(self, asked: QuoteRequest, quoted: Quoted, *, for_shell: bool) -> str | None:
        """Funds the lease, and waits for its workspace. For a shell, it signs in and gives the token."""
        quote, usual = self._prepare(asked, quoted), {number: signal.getsignal(number) for number in _SIGNALS}
        try:
            return self._start(quote, for_shell=for_shell)
        except OfferFailedError:
            if self._was_told_to_stop:
                raise KeyboardInterrupt from None
            for number, handler in usual.items():
                signal.signal(number, handler)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            raise

    def _start(self, quote: Quote, *, for_shell: bool) -> str | None:
        node, key = self._node, self._key
        # A signal waits until there is a lease to end.
        _on_signals(_stop_once)
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        with blaming_the_provider(RefusedError):
            self.id = self._renter.open_lease(quote, purpose=_PURPOSE)
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            self._say(f"Lease {self.id} is funded. Nothing is charged until its workspace is ready.")
            with blaming_the_provider(SledgerError):
                service_key = open_access(node, key, self.id, quote)
            save_service_key(node, self.id, service_key)
            _wait_until_ready(node, self._contracts, self.id)
            self._say("The workspace is ready, and the charge has started.")
            if not for_shell:
                return None
            with blaming_the_provider(UnreachableError):
                return session(node, self.id, key.address, None, self._invite("sign in"))
        except BaseException:
            self._end()
            raise

    def use(self, token: str, job: Job, *, keep: bool) -> int | None:
        """Runs the job, and gives its status if it has one. The lease then ends, unless it is kept."""
        try:
            closed = run_job(Workspace(self._node, self.id, token, self._say), job)
            keep = keep or closed.ending in _INTERRUPTIONS
            if closed.ending != "exited":
                self._say(ENDINGS[closed.ending])
        except ResultsLeftError:
            keep = True
            raise
        finally:
            (self.leave_running if keep else self._end)()
        return closed.status

    def leave_running(self) -> None:
        self._say(
            f"You pay for lease {self.id} until its time is up, "
            f"or until you run `sledger lease end {self.id}`."
        )
        self._say(
            f"For a shell: sledger shell {self.id} --node {self._node.url} --wallet {self._key.address}"
        )

    def _prepare(self, asked: QuoteRequest, quoted: Quoted) -> Quote:
        # An earlier run's deposit counts towards this one, and so does the escrow of its unused lease.
        if earlier := self._wallet.resume(_PURPOSE):
            abandoned = self._contracts.market.booked_in(earlier.receipt)
            self._wallet.forget(earlier.receipt)
            self._renter.stop_charge(abandoned)
            self._say(f"Lease {abandoned}, left by an interrupted run, is cancelled and refunded.")
        if deposited := fund(self._renter, quoted.quote):
            self._say(
                f"Deposited {money(deposited)} in the vault. "
                "`sledger vault withdraw` returns what is not spent."
            )
        # Before anything is locked, in case this person has no way to make one.
        with blaming_the_provider(SledgerError):
            passkeys = passkeys_of(self._node, self._key)
        if not passkeys:
            with blaming_the_provider(UnreachableError):
                add_passkey(self._node, self._key, self._invite("make a passkey for this node"))
        with blaming_the_provider(SledgerError):
            return _renewed(self._node, self._contracts, asked, quoted)

    def _note_stop(self, *_: object) -> None:
        self._was_told_to_stop = True

    def _end(self) -> None:
        _on_signals(self._note_stop)
        try:
            self._renter.stop_charge(self.id)
            lease = self._contracts.market.lease(self.id)
        except SledgerError as error:
            raise InputError(
                f"Lease {self.id} may still be running: {error} Run `sledger lease end {self.id}`."
            ) from None
        finally:
            _on_signals(signal.SIG_IGN)
        forget(self._node, self.id)
        # The terminal may be gone.
        with suppress(OSError):
            if not lease.booking.is_open:
                self._say(f"Lease {self.id} is {lease.state}, and was charged {money(lease.charged)}.")
                return
            most = money(lease.charged + lease.booking.locked)
            self._say(f"Lease {self.id} has ended, and costs at most {most}.")
            self._say(f"For its receipt, once the hour is over: sledger lease show {self.id} --wait")


def extend_lease(
    node: NodeClient,
    contracts: Contracts,
    wallet: Wallet,
    lease_id: int,
    seconds: int,
    agree: Callable[[Booking, Quote], None],
) -> None:
    """`agree` raises to decline the quote. A run that ended in doubt can be repeated without paying twice."""
    if earlier := wallet.resume(purpose := f"sledger extend {lease_id} {seconds}"):
        wallet.forget(earlier.receipt)
        return
    lease, renter = contracts.market.lease(lease_id).booking, Renter(contracts, wallet)
    if lease.renter != wallet.address:
        raise InputError(f"Lease {lease_id} is rented by {lease.renter}. Use that wallet's keystore.")
    require_same_market(node, contracts)
    path = f"{booking_path(lease_id, wallet.key)}/quotes"
    quote = node.ask(Quote, "POST", path, ExtensionRequest(seconds), by=wallet.key)
    require_genuine(contracts, quote)
    given = quote.renter, quote.machine_id, mask_of(quote.gpus), quote.seconds
    if given != (lease.renter, lease.machine_id, lease.gpus, seconds):
        raise InputError(f"{node.url} did not quote what you asked for. Nothing was spent.")
    agree(lease, quote)
    # The lease's whole escrow is rounded at once, so it can grow by a base unit more than the quote's.
    fund(renter, quote, spare=1)
    renter.extend_lease(lease_id, quote, purpose=purpose)


def get_quote(node: NodeClient, contracts: Contracts, asked: QuoteRequest) -> Quoted:
    """Checked to be the provider's, and for what was asked."""
    require_same_market(node, contracts)
    quoted = node.ask(Quoted, "POST", "/v1/quotes", asked)
    quote, offer = quoted.quote, quoted.offer
    require_genuine(contracts, quote)
    given = quote.renter, quote.image, quote.seconds, len(quote.gpus), quote.machine_id
    is_too_small = offer.gpu_memory_gib < asked.gpu_memory_gib
    if is_too_small or given != (asked.renter, asked.image, asked.seconds, asked.gpus, offer.machine_id):
        raise InputError(f"{node.url} did not quote what you asked for. Use another node.")
    return quoted


def cheapest_first(
    market: Nodes, asked: QuoteRequest, max_rate: int | None, say: Callable[[str], None]
) -> Iterator[tuple[NodeClient, Quoted]]:
    """Each node's quote, when its turn comes. One that quotes more than it listed goes back in the queue."""
    fitting = [each for each in market.find(say) if each.fits(asked)]
    nodes = {each.node.url: each for each in reversed(fitting)}.values()
    queue = sorted((each.machine.rate_usdc_per_gpu_hour, False, each.node.url, each.node) for each in nodes)
    while queue and (max_rate is None or queue[0][0] <= max_rate):
        rate, has_quoted, url, node = heappop(queue)
        try:
            quoted = get_quote(node, market.contracts, asked)
        except SledgerError as error:
            say(f"{url} gave no quote: {str(error)[:300]}")
            continue
        if quoted.quote.rate_usdc_per_gpu_hour <= rate:
            yield node, quoted
        elif not has_quoted:
            heappush(queue, (quoted.quote.rate_usdc_per_gpu_hour, True, url, node))


def fund(renter: Renter, quote: Quote, *, spare: int = 0) -> int:
    """Deposits what the vault lacks of the escrow, and gives that amount."""
    lacking = max(0, quote.escrow + spare - renter.market.balance(renter.address).free)
    if lacking:
        renter.deposit(lacking)
    return lacking


def _renewed(node: NodeClient, contracts: Contracts, asked: QuoteRequest, agreed: Quoted) -> Quote:
    """The agreed quote, or if that is about to run out, a new one that is no worse."""
    quote = agreed.quote
    if contracts.node.time() < quote.issued_at + contracts.market.terms.quote_life * 3 // 4:
        return quote
    fresh = get_quote(node, contracts, asked).quote
    models = {contracts.registry.machine(each.machine_id).model for each in (quote, fresh)}
    if fresh.escrow > quote.escrow or len(models) > 1:
        raise InputError(
            "The quote expired, and the new one costs more or is for another GPU. Run the command again."
        )
    return fresh


def open_access(node: NodeClient, key: Key, lease_id: int, quote: Quote) -> str:
    """The service key. The node's view of the chain may be a little behind."""
    path, request = f"{booking_path(lease_id, key)}/access", AccessRequest(quote=quote)
    ask = partial(node.ask, OpenedAccess, "PUT", path, request, by=key)
    return patiently(ask, _CATCH_UP_SECONDS, UnreachableError, UnknownToNodeError).service_key


def _wait_until_ready(node: NodeClient, contracts: Contracts, lease_id: int) -> None:
    """It outlasts a restart of the node, for as long as the chain gives the provider."""
    charged_since = None
    while True:
        # Read first, since a node that ends a lease knows why by then.
        has_time = contracts.market.has_time_left(lease_id)
        status = None
        with suppress(SledgerError):
            status = node.ask(WorkspaceStatus, "GET", f"/v1/bookings/{lease_id}")
        if status and status.state == "ready":
            return
        if status and status.state == "failed":
            raise OfferFailedError(status.detail[:300])
        if not charged_since and contracts.market.lease(lease_id).booking.start:
            charged_since = time.monotonic()
        if charged_since and time.monotonic() > charged_since + _CATCH_UP_SECONDS:
            raise OfferFailedError(
                f"The provider started charging for lease {lease_id}, but gives no workspace."
            )
        if not has_time:
            raise OfferFailedError(f"Lease {lease_id} ended before its workspace was ready.")
        time.sleep(POLL_SECONDS)


def _stop_once(*_: object) -> None:
    """A terminal that closes can send two, and the second must not cut short the ending of the lease."""
    _on_signals(signal.SIG_IGN)
    raise KeyboardInterrupt


def _on_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in _SIGNALS:
        signal.signal(number, handler)
