"""Who sent a request, be it a wallet or the operator, and the refusals that a caller is told."""

import hmac
import secrets
import time
from http import HTTPStatus
from threading import Lock

from sledger.errors import InputError
from sledger.protocol.fields import parse_hash, parse_hex
from sledger.protocol.signing import recover
from sledger.wire.node_api import SCHEME, NodeIdentity


class ApiError(InputError):
    status = HTTPStatus.BAD_REQUEST


class UnknownCallerError(ApiError):
    status = HTTPStatus.UNAUTHORIZED


class DeniedError(ApiError):
    status = HTTPStatus.FORBIDDEN


class NotFoundError(ApiError):
    status = HTTPStatus.NOT_FOUND


class NotNowError(ApiError):
    status = HTTPStatus.CONFLICT


class TooManyError(ApiError):
    status = HTTPStatus.TOO_MANY_REQUESTS


NONCE_SECONDS = 120


class Callers:
    """A nonce is sealed with a key that dies with this process, so only used ones need be remembered."""

    def __init__(self, node: NodeIdentity, admin_token: str) -> None:
        self._node, self._admin = node, f"Bearer {admin_token}".encode()
        self._seal_key, self._started = secrets.token_bytes(32), time.monotonic()
        self._used: dict[bytes, int] = {}
        self._lock = Lock()

    def is_operator(self, authorization: str) -> bool:
        return hmac.compare_digest(authorization.encode(errors="replace"), self._admin)

    def new_nonce(self) -> bytes:
        return self._sealed(self._now().to_bytes(4) + secrets.token_bytes(12))

    def signer(self, authorization: str, method: str, path: str, body: bytes) -> str:
        """Spends the nonce. A signature of anything else gives a stranger's address."""
        try:
            scheme, nonce_text, signature = authorization.split()
            nonce = parse_hash(nonce_text)
            wallet = recover(self._node.request_digest(method, path, body, nonce), parse_hex(signature))
        except ValueError:
            wallet = None
        if not wallet or scheme != SCHEME:
            raise UnknownCallerError(f"Sign the request, and send `Authorization: {SCHEME} NONCE SIGNATURE`.")
        with self._lock:
            issued, oldest = int.from_bytes(nonce[:4]), self._now() - NONCE_SECONDS
            if (
                not hmac.compare_digest(nonce, self._sealed(nonce[:16]))
                or issued < oldest
                or nonce in self._used
            ):
                raise UnknownCallerError(
                    "The nonce has been used, or has expired. Get another from /v1/nonces."
                )
            while self._used and self._used[first := next(iter(self._used))] < oldest:
                del self._used[first]
            self._used[nonce] = issued
        return wallet

    def _sealed(self, head: bytes) -> bytes:
        return head + hmac.digest(self._seal_key, head, "sha256")[:16]

    def _now(self) -> int:
        return int(time.monotonic() - self._started)
