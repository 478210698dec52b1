"""Calls a provider's node. Nothing that it says about money is believed without the chain."""

import time
from collections.abc import Callable
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import to_hex
from sledger.protocol.signing import Key
from sledger.system.files import MIB
from sledger.system.http import Client, Options, StatusError, client_context, fetch
from sledger.wire.node_api import SCHEME, Failure, NodeIdentity, NodeStatus, Nonce

T = TypeVar("T")

POLL_SECONDS = 0.5
_ANSWER_SECONDS, _BUSY_SECONDS = 60, 10


class UnknownToNodeError(InputError):
    """The node has not seen what was named."""


class _BusyError(UnreachableError):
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


class NodeClient:
    def __init__(self, url: str, ca_file: Path | None = None) -> None:
        self.url, self.ca_file = url, ca_file
        if ca_file:
            # A wrong file is reported now, and not as a node that is out of reach.
            client_context(ca_file)

    @cached_property
    def identity(self) -> NodeIdentity:
        status = self.ask(NodeStatus, "GET", "/v1/status")
        if status.url != self.url:
            raise InputError(
                f"The node at {self.url} calls itself {status.url!r}. Use that, if you trust it."
            )
        return NodeIdentity(self.url, status.chain_id, status.market)

    def ask(
        self, shape: type[T], method: str, path: str, body: object = None, by: Key | str | None = None
    ) -> T:
        """`by` is the wallet that signs, or the operator's token."""
        return patiently(lambda: self._ask_once(shape, method, path, body, by), _BUSY_SECONDS, _BusyError)

    def _ask_once(self, shape: type[T], method: str, path: str, body: object, by: Key | str | None) -> T:
        data = None if body is None else encode(body)
        options = Options(method=method, body=data, limit=4 * MIB, seconds=_ANSWER_SECONDS)
        if by:
            proof = self._signed(by, method, path, data) if isinstance(by, Key) else f"Bearer {by}"
            options["headers"] = {"Authorization": proof}
        try:
            with Client(self.ca_file) as options["client"]:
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
            return _BusyError(said)
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return UnreachableError(said)
        return (UnknownToNodeError if error.status == HTTPStatus.NOT_FOUND else InputError)(said)

    def _signed(self, key: Key, method: str, path: str, data: bytes | None) -> str:
        identity, nonce = self.identity, self.ask(Nonce, "POST", "/v1/nonces").nonce
        signature = key.sign(identity.request_digest(method, path, data or b"", nonce))
        return f"{SCHEME} {to_hex(nonce)} {to_hex(signature)}"
