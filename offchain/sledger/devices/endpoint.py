"""An HTTP server that is sent credentials: how it is trusted, and bounded requests that go nowhere else."""

import re
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, StrictBool, model_validator
from pydantic_core import from_json
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.exceptions import HTTPError, SSLError

from sledger.errors import InputError, UnreachableError
from sledger.system.config import RelativePath, Section, Url
from sledger.system.files import read_bytes
from sledger.system.http import origin

_CHUNK = 64 * 1024


def _fingerprint(text: str) -> str:
    # As `openssl x509 -fingerprint -sha256` prints it, or only the digits.
    digits = re.sub(r"[\s:]", "", text.rpartition("=")[2]).lower()
    if not re.fullmatch(r"[0-9a-f]{64}", digits):
        raise ValueError("write the certificate's SHA-256 fingerprint, which has 64 hex digits")
    return digits


class Endpoint(Section):
    url: Url
    ca_file: RelativePath | None = None
    fingerprint: Annotated[str, AfterValidator(_fingerprint)] | None = None
    insecure: StrictBool = False

    @model_validator(mode="after")
    def _check_trust(self) -> Self:
        parts = urlsplit(self.url)
        if "@" in parts.netloc:
            raise ValueError("`url` has a login in it; remove that, and keep the secret in a file")
        if sum(map(bool, (self.ca_file, self.fingerprint, self.insecure))) > 1:
            raise ValueError("keep one of `ca_file`, `fingerprint` and `insecure`")
        if parts.scheme == "http" and (self.ca_file or self.fingerprint):
            raise ValueError("`ca_file` and `fingerprint` have no effect on http://; write https:// in `url`")
        return self

    def refuse_clear_text(self, secret: str) -> None:
        parts = urlsplit(self.url)
        local = parts.hostname in ("127.0.0.1", "::1", "localhost")
        if parts.scheme == "http" and not local and not self.insecure:
            raise ValueError(f"http:// would send the {secret} in the clear; use https://, or set `insecure`")


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


def request(
    endpoint: Endpoint,
    method: str,
    path: str,
    headers: Mapping[str, str],
    *,
    limit: int,
    seconds: float,
    body: bytes | None = None,
) -> Reply:
    """No proxy is used and no redirect is followed, so `headers` reach only this endpoint."""
    deadline, name, data = time.monotonic() + seconds, origin(endpoint.url), bytearray()
    headers = {"Accept": "application/json", **headers}
    try:
        with (
            _pool(endpoint, seconds) as pool,
            closing(
                pool.urlopen(method, path, body, headers, redirect=False, preload_content=False)
            ) as reply,
        ):
            while chunk := reply.read1(_CHUNK):
                data += chunk
                if len(data) > limit:
                    raise UnreachableError(f"{name} sent more than the limit of {limit:,} bytes.")
                if time.monotonic() > deadline:
                    raise UnreachableError(f"{name} took more than {seconds:g} s to answer.")
            return Reply(reply.status, reply.headers, bytes(data))
    except SSLError as error:
        raise UnreachableError(
            f"{name} is not trusted ({error}). Set `ca_file` to the authority that signed its certificate, "
            "or `fingerprint` to the certificate's SHA-256."
        ) from None
    except HTTPError as error:
        raise UnreachableError(
            f"{name} did not answer ({type(error).__name__}). Check the address and that it is up."
        ) from None


def json_object_in(reply: Reply, source: str) -> dict[str, Any]:
    try:
        value = from_json(reply.body)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise UnreachableError(f"{source} did not answer with a JSON object. Check the address.")
    return value


def header_token(token: str, source: Path | str) -> str:
    """The HTTP library would refuse any other token with a message that quotes it."""
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"{source}: it gave no usable token. A token is one word of ASCII.")
    return token


def _pool(endpoint: Endpoint, seconds: float) -> HTTPConnectionPool:
    parts = urlsplit(endpoint.url)
    host = parts.hostname or ""
    if parts.scheme == "http":
        return HTTPConnectionPool(host, parts.port, timeout=seconds, retries=False)
    trust: dict[str, Any] = {}
    if endpoint.ca_file:
        trust = {"ca_cert_data": read_bytes(endpoint.ca_file).decode("ascii", errors="ignore") or "-"}
    elif endpoint.fingerprint or endpoint.insecure:
        trust = {"cert_reqs": "CERT_NONE", "assert_fingerprint": endpoint.fingerprint}
    return HTTPSConnectionPool(host, parts.port, timeout=seconds, retries=False, **trust)
