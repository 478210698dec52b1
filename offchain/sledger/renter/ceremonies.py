"""The steps for which a person takes a browser and a passkey."""

import time
from collections.abc import Callable

from sledger.errors import InputError, UnreachableError
from sledger.protocol.signing import Key
from sledger.renter.client import NodeClient
from sledger.wire.node_api import Binding, Ceremony, Enrolment, Passkey, Passkeys, SignIn, SignInRequest

# Is given a link, and the code that its page will show.
Invite = Callable[[str, str], None]

_POLL_SECONDS, _PATIENCE_SECONDS = 0.4, 30


def passkeys_of(node: NodeClient, key: Key) -> tuple[Passkey, ...]:
    return node.ask(Passkeys, "GET", f"/v1/wallets/{key.address}/passkeys", by=key).passkeys


def add_passkey(node: NodeClient, key: Key, invite: Invite) -> Passkey:
    ceremony = node.ask(Enrolment, "POST", f"/v1/wallets/{key.address}/enrolments", by=key).ceremony
    if not (made := _finished(node, ceremony, invite).made):
        raise InputError("The node shows no passkey from that ceremony. Try again.")
    binding = Binding(ceremony, key.sign(node.identity.passkey_digest(key.address, made)))
    return node.ask(Passkey, "POST", f"/v1/wallets/{key.address}/passkeys", binding, by=key)


def sign_in(node: NodeClient, booking_id: int, wallet: str, service_key: str, invite: Invite) -> str:
    """The grant."""
    begun = node.ask(SignIn, "POST", "/v1/sign-ins", SignInRequest(booking_id, wallet, service_key))
    _finished(node, begun.ceremony, invite)
    return begun.grant


def _finished(node: NodeClient, ceremony: str, invite: Invite) -> Ceremony:
    def look() -> Ceremony:
        return node.ask(Ceremony, "GET", f"/v1/ceremonies/{ceremony}")

    invite(f"{node.url}/passkey#{ceremony}", (seen := look()).code)
    heard_at = time.monotonic()
    while seen.state == "waiting":
        time.sleep(_POLL_SECONDS)
        try:
            seen, heard_at = look(), time.monotonic()
        except UnreachableError:
            if time.monotonic() > heard_at + _PATIENCE_SECONDS:
                raise
    if seen.state == "failed":
        raise InputError("The node refused the passkey. Try again, with one that this wallet added.")
    return seen
