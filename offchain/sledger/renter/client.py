"""Calls a provider's node. Nothing that it says about money is believed without the chain."""

import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from http import HTTPStatus
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from threading import Thread
from typing import TypeVar
from urllib.parse import urlsplit

from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import to_hex
from sledger.protocol.signing import Key
from sledger.system.files import MIB
from sledger.system.http import Client, Options, StatusError, client_context, fetch
from sledger.wire.node_api import SCHEME, Failure, NodeIdentity, NodeStatus, Nonce

T = TypeVar("T")

POLL_SECONDS = 0.5
_BUSY_SECONDS = 10
# These reach the IPv4 address in their last four bytes.
_TRANSLATED = tuple(map(ip_network, ("::/96", "::ffff:0:0/96", "64:ff9b::/96")))


class UnknownToNodeError(InputError):
    """The node has not seen what was named."""


class BusyError(UnreachableError):
    """The node did nothing, and so can be asked again."""


def patiently(ask: Callable[[], T], seconds: float, *passing: type[SledgerError]) -> T:
    """Asks again after any of those errors, for that long."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return ask()
        except passing:
            if time.monotonic() > deadline:
                raise
        time.sleep(POLL_SECONDS)


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address) and any(address in network for network in _TRANSLATED):
        address = IPv4Address(address.packed[-4:])
    return address.is_global and not address.is_multicast


class NodeClient:
    """A node whose URL came from a stranger is `public_only`. No request takes longer than `seconds`."""

    def __init__(
        self, url: str, ca_file: Path | None = None, *, public_only: bool = False, seconds: float = 60
    ) -> None:
        self.url, self.ca_file, self.public_only, self._seconds = url, ca_file, public_only, seconds
        if ca_file:
            # A wrong file is reported now, and not as a node that is out of reach.
            client_context(ca_file)

    @cached_property
    def identity(self) -> NodeIdentity:
        status = self.ask(NodeStatus, "GET", "/v1/status")
        if status.url != self.url:
            raise InputError(
                f"The node at {self.url} calls itself {status.url!r}. If you trust it, give that as --node."
            )
        return NodeIdentity(self.url, status.chain_id, status.market)

    def ask(
        self, shape: type[T], method: str, path: str, body: object = None, by: Key | str | None = None
    ) -> T:
        """`by` is the wallet that signs, or the operator's token."""
        once = partial(self._ask_once, shape, method, path, body, by)
        return patiently(partial(self._in_time, once), min(self._seconds, _BUSY_SECONDS), BusyError)

    def require_allowed(self) -> None:
        """If its name is pointed inwards after this check, no server there has that name's certificate."""
        if not self.public_only:
            return
        try:
            found = (
                socket.getaddrinfo(urlsplit(self.url).hostname, None) if self.url.startswith("https:") else []
            )
        except (OSError, ValueError):
            raise UnreachableError(
                f"{self.url} has no address. Check that this computer is online."
            ) from None
        if not (found and all(_is_public(ip_address(each[4][0])) for each in found)):
            raise InputError(f"{self.url} is at a private address. If you trust it, give --allow-private.")

    def _in_time(self, work: Callable[[], T]) -> T:
        """A name's lookup, or headers that come a byte at a time, outlast any socket's own limit."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        Thread(target=run, daemon=True).start()
        try:
            return outcome.result(self._seconds)
        except TimeoutError:
            raise UnreachableError(f"{self.url} took more than {self._seconds:g} s to answer.") from None

    def _ask_once(self, shape: type[T], method: str, path: str, body: object, by: Key | str | None) -> T:
        self.require_allowed()
        data = None if body is None else encode(body)
        options = Options(method=method, body=data, limit=4 * MIB, seconds=self._seconds)
        if by:
            proof = self._signed(by, method, path, data) if isinstance(by, Key) else f"Bearer {by}"
            options["headers"] = {"Authorization": proof}
        try:
            with Client(self.ca_file) as options["client"]:
                options["client"].max_redirects = 0
                answer = fetch(self.url + path, **options)
        except StatusError as error:
            raise self._refusal(error) from None
        return decode(shape, answer, f"The answer of {self.url}")

    def _refusal(self, error: StatusError) -> SledgerError:
        """An UnreachableError if it is worth trying again."""
        try:
            said = decode(Failure, error.body, self.url).error[:1000]
        except InputError:
            return error
        if error.status == HTTPStatus.TOO_MANY_REQUESTS:
            return BusyError(said)
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return UnreachableError(said)
        return (UnknownToNodeError if error.status == HTTPStatus.NOT_FOUND else InputError)(said)

    def _signed(self, key: Key, method: str, path: str, data: bytes | None) -> str:
        identity, nonce = self.identity, self.ask(Nonce, "POST", "/v1/nonces").nonce
        signature = key.sign(identity.request_digest(method, path, data or b"", nonce))
        return f"{SCHEME} {to_hex(nonce)} {to_hex(signature)}"
