"""The way into a workspace: a booking's service key, a wallet's passkeys, signing in, and tokens."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from click import get_app_dir

from sledger.errors import InputError, UnreachableError
from sledger.protocol.codec import encode
from sledger.protocol.fields import to_hex
from sledger.protocol.signing import Key
from sledger.renter.client import POLL_SECONDS, NodeClient, patiently
from sledger.system.files import make_folder, read_json, reporting, waiting_for, write_atomically
from sledger.system.secrets import read_token
from sledger.wire.node_api import (
    SESSION_SECONDS,
    Access,
    AccessRequest,
    AccessToken,
    Bearer,
    Binding,
    Ceremony,
    Enrolment,
    IssuedToken,
    OpenedAccess,
    Passkey,
    Passkeys,
    Revocation,
    SignIn,
    SignInRequest,
    TokenRequest,
)

# Is given a link, and the code that its page will show.
Invite = Callable[[str, str], None]

_PATIENCE_SECONDS = 30


def set_access(
    node: NodeClient, booking_id: int, by: Key | str, request: AccessRequest, out: Path | None
) -> tuple[Access, Path]:
    """Saves the new service key in `out`, which must not exist, or else in its usual file."""
    # Checked first, since the old service key stops working.
    if out and out.exists():
        raise InputError(f"{out}: it exists and is left as it is. Choose another name.")
    opened = node.ask(OpenedAccess, "PUT", f"{booking_path(booking_id, by)}/access", request, by=by)
    return opened.access, save_service_key(node, booking_id, opened.service_key, out)


def booking_path(booking_id: int, by: Key | str) -> str:
    """`by` is the renter's wallet, or the operator's token."""
    return f"/v1/bookings/{booking_id}" if isinstance(by, Key) else f"/v1/admin/bookings/{booking_id}"


def usual_key_file(node: NodeClient, booking_id: int) -> Path:
    return Path(get_app_dir("sledger"), "service-keys", quote(node.url, safe=""), f"{booking_id}.key")


def saved_nodes(booking_id: int) -> list[str]:
    """Those for which a service key or a session of that booking is saved."""
    found = Path(get_app_dir("sledger"), "service-keys").glob(f"*/{booking_id}.*")
    return sorted({unquote(path.parent.name) for path in found if path.suffix in (".key", ".session")})


def forget(node: NodeClient, booking_id: int) -> None:
    for suffix in (".key", ".session", ".ssh", ".lock"):
        usual_key_file(node, booking_id).with_suffix(suffix).unlink(missing_ok=True)


def save_service_key(node: NodeClient, booking_id: int, service_key: str, out: Path | None = None) -> Path:
    path = out or usual_key_file(node, booking_id)
    write_atomically(path, f"{service_key}\n".encode(), mode=0o600, replace=not out)
    return path


def read_service_key(node: NodeClient, booking_id: int, given: Path | None) -> str:
    path = given or usual_key_file(node, booking_id)
    if not (given or path.exists()):
        raise InputError(
            f"No service key of booking {booking_id} is saved here. "
            f"Give --service-key-file, or as its renter run `sledger access open {booking_id}`."
        )
    return read_token(path)


def passkeys_of(node: NodeClient, key: Key) -> tuple[Passkey, ...]:
    return node.ask(Passkeys, "GET", f"/v1/wallets/{key.address}/passkeys", by=key).passkeys


def add_passkey(node: NodeClient, key: Key, invite: Invite) -> Passkey:
    ceremony = node.ask(Enrolment, "POST", f"/v1/wallets/{key.address}/enrolments", by=key).ceremony
    if not (made := _finished(node, ceremony, invite).made):
        raise InputError("The node did not receive a passkey from the browser. Try again.")
    binding = Binding(ceremony, key.sign(node.identity.passkey_digest(key.address, made)))
    return node.ask(Passkey, "POST", f"/v1/wallets/{key.address}/passkeys", binding, by=key)


def remove_passkey(node: NodeClient, key: Key, passkey_id: bytes) -> tuple[Passkey, ...]:
    """Gives those that are left."""
    path = f"/v1/wallets/{key.address}/passkeys/{to_hex(passkey_id)}"
    return node.ask(Passkeys, "DELETE", path, by=key).passkeys


def sign_in(
    node: NodeClient,
    booking_id: int,
    wallet: str,
    service_key: str,
    invite: Invite,
    token: TokenRequest | None = None,
) -> str:
    """Gives the grant, which opens one shell, or is exchanged for the `token`."""
    begun = node.ask(SignIn, "POST", "/v1/sign-ins", SignInRequest(booking_id, wallet, service_key, token))
    _finished(node, begun.ceremony, invite)
    return begun.grant


def make_token(
    node: NodeClient, booking_id: int, wallet: str, service_key: str, invite: Invite, asked: TokenRequest
) -> IssuedToken:
    grant = sign_in(node, booking_id, wallet, service_key, invite, asked)
    return node.ask(IssuedToken, "POST", "/v1/tokens", Bearer(grant))


def check_token(node: NodeClient, booking_id: int, secret: str) -> AccessToken:
    token = node.ask(AccessToken, "POST", "/v1/tokens/check", Bearer(secret))
    if token.booking_id != booking_id:
        raise InputError(f"That token is for booking {token.booking_id}, and not for {booking_id}.")
    return token


def saved_session(node: NodeClient, booking_id: int) -> IssuedToken | None:
    with suppress(InputError):
        return read_json(IssuedToken, _session_file(node, booking_id))
    return None


def session(
    node: NodeClient, booking_id: int, wallet: str | None, key_file: Path | None, invite: Invite
) -> str:
    """The saved session's secret, or if that no longer works, a new one's."""
    with reporting(lock := (path := _session_file(node, booking_id)).with_suffix(".lock"), "write"):
        make_folder(path.parent)
        lock.touch(0o600)
    # Commands that start together share one sign-in, and so leave no session that signing out would miss.
    with waiting_for(lock):
        saved = saved_session(node, booking_id)
        if saved and wallet in (None, saved.token.wallet):
            with suppress(InputError):
                check_token(node, booking_id, saved.secret)
                return saved.secret
        factors = wallet_for(node, booking_id, wallet), read_service_key(node, booking_id, key_file)
        made = make_token(node, booking_id, *factors, invite, TokenRequest(SESSION_SECONDS))
        write_atomically(path, encode(made), mode=0o600)
    return made.secret


def wallet_for(node: NodeClient, booking_id: int, given: str | None) -> str:
    saved = saved_session(node, booking_id)
    if not (wallet := given or (saved.token.wallet if saved else None)):
        raise InputError(f"You have not signed in to booking {booking_id} here. Give your --wallet.")
    return wallet


def give_up_token(node: NodeClient, booking_id: int, secret: str) -> AccessToken:
    return node.ask(AccessToken, "POST", "/v1/tokens/revoke", Revocation(secret, booking_id))


def _session_file(node: NodeClient, booking_id: int) -> Path:
    return usual_key_file(node, booking_id).with_suffix(".session")


def _finished(node: NodeClient, ceremony: str, invite: Invite) -> Ceremony:
    def look() -> Ceremony:
        return node.ask(Ceremony, "GET", f"/v1/ceremonies/{ceremony}")

    invite(f"{node.url}/passkey#{ceremony}", (seen := look()).code)
    while seen.state == "waiting":
        time.sleep(POLL_SECONDS)
        seen = patiently(look, _PATIENCE_SECONDS, UnreachableError)
    if seen.state == "failed":
        raise InputError("The node refused the passkey. Try again, with one that this wallet added.")
    return seen
