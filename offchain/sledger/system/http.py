"""HTTP requests that are bounded in size and time, and whose errors hold no secret."""

import re
import ssl
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import requests
from urllib3.exceptions import HTTPError

from sledger.errors import UnreachableError

_CHUNK = 64 * 1024


class TlsError(UnreachableError):
    """The server was reached, and could not be trusted."""


class StatusError(UnreachableError):
    """The server answered, and not with 200."""

    def __init__(self, message: str, status: int, body: bytes = b"") -> None:
        super().__init__(message)
        self.status, self.body = status, body


def parse_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        # Its own message may quote a piece of a password.
        raise ValueError(
            "its host or port is malformed; percent-encode any / ? # [ or ] in a password"
        ) from None
    if parts.scheme not in ("http", "https") or not parts.hostname or port == 0:
        raise ValueError("write a URL that starts with http:// or https://")
    return url


def parse_node_url(url: str) -> str:
    """A provider's node, spelled as a browser spells its origin."""
    parts = urlsplit(parse_url(url.strip()))
    host, usual_port = str(parts.hostname), 443 if parts.scheme == "https" else 80
    if parts.path.strip("/") or parts.query or parts.fragment or parts.username:
        raise ValueError("write only the scheme, the host and the port, like https://gpus.example.com")
    if not re.fullmatch(r"([a-z0-9-]+\.)*[a-z][a-z0-9-]*", host):
        raise ValueError(
            "passkeys need a host's name in ASCII, and not an IP address; for a trial, use localhost"
        )
    if parts.scheme == "http" and host != "localhost":
        raise ValueError("passkeys need https://, except on localhost")
    return f"{parts.scheme}://{host}" + ("" if parts.port in (None, usual_port) else f":{parts.port}")


def origin(url: str) -> str:
    """A URL without its password, path and query, any of which may hold a key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def stream(
    url: str,
    *,
    limit: int,
    seconds: float,
    body: bytes | None = None,
    ca_file: Path | None = None,
    session: requests.Session | None = None,
    method: str | None = None,
) -> Iterator[bytes]:
    """GET `url`, or POST `body` to it as JSON, unless there is a `method`. Only a plain GET is redirected.

    `ca_file` replaces the public certificate authorities. A `session` keeps the connection for the next call.
    """
    deadline, size = time.monotonic() + seconds, 0
    try:
        with (session or requests).request(
            method or ("GET" if body is None else "POST"),
            url,
            data=body,
            headers=None if body is None else {"Content-Type": "application/json"},
            timeout=min(seconds, 60),
            allow_redirects=body is None and not method,
            stream=True,
            verify=str(ca_file) if ca_file else True,
        ) as response:
            if response.status_code != 200:
                said = response.raw.read1(_CHUNK, decode_content=True)
                reason = said[:300].decode(errors="replace").strip()
                raise StatusError(
                    f"{origin(url)} answered HTTP {response.status_code}: {reason!r}. Check the address.",
                    response.status_code,
                    said,
                )
            while chunk := response.raw.read1(_CHUNK, decode_content=True):
                size += len(chunk)
                if size > limit:
                    raise UnreachableError(f"{origin(url)} sent more than the limit of {limit:,} bytes.")
                if time.monotonic() > deadline:
                    raise UnreachableError(f"{origin(url)} took more than {seconds:g} s to answer.")
                yield chunk
    except requests.exceptions.SSLError as error:
        raise TlsError(f"{origin(url)} {_tls_failure(error)}") from None
    except (OSError, HTTPError) as error:
        raise UnreachableError(
            f"{origin(url)} did not answer ({type(error).__name__}). Check the address and that it is up."
        ) from None


def fetch(
    url: str,
    *,
    limit: int,
    seconds: float,
    body: bytes | None = None,
    ca_file: Path | None = None,
    session: requests.Session | None = None,
    method: str | None = None,
) -> bytes:
    return b"".join(
        stream(url, limit=limit, seconds=seconds, body=body, ca_file=ca_file, session=session, method=method)
    )


def _tls_failure(error: BaseException | None) -> str:
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"has a certificate that is not trusted: {error.verify_message.rstrip('.')}. Check that it names "
            "this host, that it is in date by this clock, and that its issuer is public or in your CA file."
        )
    return "did not complete a TLS handshake. Check that it serves https on that port."
