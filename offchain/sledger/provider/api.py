"""The node's JSON routes. Each has one class, and its annotations are its description."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

from sledger.chain.contracts import Connection
from sledger.chain.market import Booking
from sledger.protocol.fields import Address, Hash
from sledger.protocol.quotes import Quote
from sledger.provider.callers import ApiError, Callers, DeniedError, NotFoundError, NotNowError
from sledger.provider.database import read_access, read_image, read_shells, read_tokens
from sledger.provider.gate import Gate
from sledger.provider.machines import Machine
from sledger.provider.passkeys import Passkeys
from sledger.provider.sales import Sales
from sledger.provider.supervisor import Supervisor
from sledger.provider.watch import Watch, workspace_name
from sledger.system.health import Health
from sledger.system.sql import Store
from sledger.wire import node_api as shapes

F = TypeVar("F", bound=Callable[..., Any])
RouteClass = Literal["open", "owner", "admin"]


class Route(NamedTuple):
    """An owner's route names a `booking`, whose renter must sign, or the `wallet` that must."""

    route_class: RouteClass
    method: str
    path: str
    handler: Callable[..., Any]


ROUTES: list[Route] = []


def _route(route_class: RouteClass, method: str, path: str) -> Callable[[F], F]:
    def register(handler: F) -> F:
        ROUTES.append(Route(route_class, method, path, handler))
        return handler

    return register


@dataclass
class Api:
    about: shapes.NodeStatus
    store: Store
    chain: Connection
    machines: Mapping[str, Machine]
    watch: Watch
    sales: Sales
    supervisor: Supervisor
    passkeys: Passkeys
    gate: Gate
    callers: Callers
    health: Health

    def booking(self, number: int) -> Booking:
        """From the chain, since its renter may be quicker than the watch."""
        (booking,) = self.chain.contracts.market.bookings([number])
        if booking.machine_id not in self.machines:
            raise NotFoundError(f"There is no booking {number} on this node's machines.")
        if booking.is_open:
            self.watch.wake()
        return booking

    @_route("open", "GET", "/v1/status")
    def get_status(self) -> shapes.NodeStatus:
        """This node's URL, site and market, and whether it can read the chain."""
        return replace(self.about, sees_chain=self.watch.is_current)

    @_route("open", "GET", "/v1/offers")
    def list_offers(self) -> shapes.Offers:
        """What each machine has free now."""
        return shapes.Offers(self.sales.offers(self.chain.contracts))

    @_route("open", "POST", "/v1/quotes")
    def get_quote(self, body: shapes.QuoteRequest) -> shapes.Quoted:
        """A signed quote for a lease. It reserves nothing."""
        return self.sales.quote(self.chain.contracts, body)

    @_route("open", "GET", "/v1/balances/{wallet}")
    def get_balance(self, wallet: Address) -> shapes.VaultBalance:
        """An account's balance in the vault."""
        return shapes.VaultBalance(*self.chain.contracts.market.balance(wallet))

    @_route("open", "GET", "/v1/bookings/{booking}")
    def get_workspace(self, booking: shapes.BookingId) -> shapes.WorkspaceStatus:
        """The state of a booking's workspace."""
        found = self.watch.find(booking) or self.booking(booking)
        state, detail = self.supervisor.describe(found)
        left = max(0, int(found.end - self.watch.now())) if state == "ready" else None
        return shapes.WorkspaceStatus(booking, found.machine_id, state, detail, found.is_lease, left)

    @_route("open", "POST", "/v1/nonces")
    def get_nonce(self) -> shapes.Nonce:
        """A nonce for one signed request, within two minutes."""
        return shapes.Nonce(self.callers.new_nonce())

    @_route("open", "POST", "/v1/sign-ins")
    def begin_sign_in(self, body: shapes.SignInRequest) -> shapes.SignIn:
        """Begin a sign-in, which a browser finishes at /passkey#CEREMONY."""
        return self.gate.begin_sign_in(body)

    @_route("open", "GET", "/v1/ceremonies/{ceremony}")
    def get_ceremony(self, ceremony: shapes.Token) -> shapes.Ceremony:
        """The state of a ceremony, which lasts five minutes."""
        return self.passkeys.ceremony(ceremony).shown()

    @_route("open", "POST", "/v1/ceremonies/{ceremony}")
    def answer_ceremony(self, ceremony: shapes.Token, body: shapes.CeremonyAnswer) -> shapes.Ceremony:
        """Give the authenticator's answer. A ceremony takes only one."""
        return self.passkeys.answer(ceremony, body.credential).shown()

    @_route("open", "POST", "/v1/tokens")
    def issue_token(self, body: shapes.Bearer) -> shapes.IssuedToken:
        """Exchange a grant for the token that its sign-in asked for."""
        return self.gate.issue_token(body.secret)

    @_route("open", "POST", "/v1/tokens/check")
    def check_token(self, body: shapes.Bearer) -> shapes.AccessToken:
        """Describe a token, if it would open a shell now."""
        return self.gate.check_token(body.secret)[0]

    @_route("open", "POST", "/v1/tokens/revoke")
    def give_up_token(self, body: shapes.Revocation) -> shapes.AccessToken:
        """Revoke the token that is sent, and close its shells."""
        token = self.gate.find_token(body.secret)
        if body.booking_id not in (None, token.booking_id):
            raise ApiError(f"That token is for booking {token.booking_id}, and not for {body.booking_id}.")
        return self.gate.revoke_token(token.id)

    @_route("open", "POST", "/v1/tokens/end-lease")
    def end_lease(self, body: shapes.Bearer) -> shapes.AccessToken:
        """Have the node end the token's lease, if the renter made it. This answers before that is mined."""
        return self.gate.release(body.secret)

    @_route("owner", "GET", "/v1/bookings/{booking}/tokens")
    def list_tokens(self, booking: shapes.BookingId) -> shapes.AccessTokens:
        """A booking's newest 1,000 tokens and sessions."""
        return shapes.AccessTokens(read_tokens(self.store, name=workspace_name(self.booking(booking))))

    @_route("owner", "DELETE", "/v1/bookings/{booking}/tokens/{token}")
    def revoke_token(self, booking: shapes.BookingId, token: shapes.TokenId) -> shapes.AccessToken:
        """Revoke a token or a session, and close its shells."""
        return self.gate.revoke_token(token, name=workspace_name(self.booking(booking)))

    @_route("owner", "POST", "/v1/bookings/{booking}/quotes")
    def get_extension_quote(self, booking: shapes.BookingId, body: shapes.ExtensionRequest) -> Quote:
        """A signed quote that extends a running lease, at the offer's present rate."""
        lease = self.booking(booking)
        if not lease.is_lease:
            raise ApiError(f"Booking {booking} is a rental. Extend it with `sledger rental extend`.")
        state, detail = self.supervisor.describe(lease)
        if state != "ready":
            raise NotNowError(f"{detail} Only a lease whose workspace is ready can be extended.")
        image = read_image(self.store, workspace_name(lease))
        return self.sales.quote_extension(self.chain.contracts, lease, image, body.seconds)

    @_route("owner", "PUT", "/v1/bookings/{booking}/access")
    def open_access(self, booking: shapes.BookingId, body: shapes.AccessRequest) -> shapes.OpenedAccess:
        """Set the list of wallets, and get a new service key. Live shells are closed."""
        return self._open(booking, body, "renter")

    @_route("owner", "DELETE", "/v1/bookings/{booking}/access")
    def revoke_access(self, booking: shapes.BookingId) -> shapes.Access:
        """Void the service key, and close live shells. The booking goes on."""
        return self.gate.revoke(booking, "renter")

    @_route("owner", "GET", "/v1/bookings/{booking}/shells")
    def list_shells(self, booking: shapes.BookingId) -> shapes.ShellReceipts:
        """The receipts of a booking's newest 1,000 shells."""
        return shapes.ShellReceipts(read_shells(self.store, name=workspace_name(self.booking(booking))))

    @_route("owner", "POST", "/v1/wallets/{wallet}/enrolments")
    def begin_enrolment(self, wallet: Address) -> shapes.Enrolment:
        """Begin to make a passkey. A browser continues at /passkey#CEREMONY."""
        is_customer = self.gate.is_listed(wallet) or any(self.chain.contracts.market.balance(wallet))
        if not is_customer:
            raise DeniedError(
                f"{wallet} has nothing in the vault, and is on no booking's list. To add a passkey, "
                "first run `sledger vault deposit`, or ask a renter to list the wallet."
            )
        return shapes.Enrolment(self.passkeys.begin_enrolment(wallet).id)

    @_route("owner", "POST", "/v1/wallets/{wallet}/passkeys")
    def bind_passkey(self, wallet: Address, body: shapes.Binding) -> shapes.Passkey:
        """Bind the passkey that a ceremony made to the wallet."""
        return self.passkeys.bind(wallet, body)

    @_route("owner", "GET", "/v1/wallets/{wallet}/passkeys")
    def list_passkeys(self, wallet: Address) -> shapes.Passkeys:
        """The wallet's passkeys."""
        return shapes.Passkeys(self.passkeys.of(wallet))

    @_route("owner", "DELETE", "/v1/wallets/{wallet}/passkeys/{passkey}")
    def remove_passkey(self, wallet: Address, passkey: Hash) -> shapes.Passkeys:
        """Remove a passkey, and close the shells that it opened."""
        self.gate.remove_passkey(wallet, passkey)
        return self.list_passkeys(wallet)

    @_route("admin", "GET", "/v1/admin/problems")
    def list_problems(self) -> shapes.Problems:
        """The tasks whose last try failed."""
        return shapes.Problems(tuple(self.health.problems()))

    @_route("admin", "GET", "/v1/admin/access")
    def list_access(self) -> shapes.AccessList:
        """Who has access to each of the 1,000 most recently opened bookings."""
        return shapes.AccessList(read_access(self.store))

    @_route("admin", "PUT", "/v1/admin/bookings/{booking}/access")
    def open_access_as_operator(
        self, booking: shapes.BookingId, body: shapes.AccessRequest
    ) -> shapes.OpenedAccess:
        """Set the list of wallets, and get a new service key, even if the node did not quote the lease."""
        return self._open(booking, body, "operator")

    @_route("admin", "DELETE", "/v1/admin/bookings/{booking}/access")
    def revoke_access_as_operator(self, booking: shapes.BookingId) -> shapes.Access:
        """Void the service key, close live shells, and end the booking."""
        return self.gate.revoke(booking, "operator")

    @_route("admin", "GET", "/v1/admin/bookings/{booking}/shells")
    def list_shells_as_operator(self, booking: shapes.BookingId) -> shapes.ShellReceipts:
        """The receipts of a booking's newest 1,000 shells."""
        return shapes.ShellReceipts(read_shells(self.store, booking_id=booking))

    def _open(self, number: int, asked: shapes.AccessRequest, by: shapes.Party) -> shapes.OpenedAccess:
        booking = self.booking(number)
        if asked.quote:
            self.sales.require_own(self.chain.contracts, booking, asked.quote)
        return self.gate.open(booking, asked, by)
