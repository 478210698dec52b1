"""HTTP requests that are bounded in size and time, and whose errors hold no secret."""

import time
from collections.abc import Iterator
from urllib.parse import urlsplit

import requests
from urllib3.exceptions import HTTPError

from sledger.errors import UnreachableError

_CHUNK = 64 * 1024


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


def origin(url: str) -> str:
    """A URL without its password, path and query, any of which may hold a key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def stream(url: str, *, limit: int, seconds: float, body: bytes | None = None) -> Iterator[bytes]:
    """GET `url`, or POST `body` to it as JSON. Redirects are followed only for GET."""
    deadline, size = time.monotonic() + seconds, 0
    try:
        with requests.request(
            "GET" if body is None else "POST",
            url,
            data=body,
            headers=None if body is None else {"Content-Type": "application/json"},
            timeout=min(seconds, 60),
            allow_redirects=body is None,
            stream=True,
        ) as response:
            if response.status_code != 200:
                reason = response.raw.read1(300, decode_content=True).decode(errors="replace").strip()
                raise UnreachableError(
                    f"{origin(url)} answered HTTP {response.status_code}: {reason!r}. Check the address."
                )
            while chunk := response.raw.read1(_CHUNK, decode_content=True):
                size += len(chunk)
                if size > limit:
                    raise UnreachableError(f"{origin(url)} sent more than the limit of {limit:,} bytes.")
                if time.monotonic() > deadline:
                    raise UnreachableError(f"{origin(url)} took more than {seconds:g} s to answer.")
                yield chunk
    except (requests.RequestException, HTTPError) as error:
        raise UnreachableError(
            f"{origin(url)} did not answer ({type(error).__name__}). Check the address and that it is up."
        ) from None


def fetch(url: str, *, limit: int, seconds: float, body: bytes | None = None) -> bytes:
    return b"".join(stream(url, limit=limit, seconds=seconds, body=body))
