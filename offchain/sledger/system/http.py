"""The one HTTP client. Its requests are bounded in size and time, and its errors hold no secret."""

import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, Unpack
from urllib.parse import unquote, urlsplit

from pydantic_core import from_json
from requests import PreparedRequest, Request, Response, Session
from requests.adapters import HTTPAdapter
from requests.exceptions import SSLError
from urllib3.exceptions import HTTPError

from sledger.errors import InputError, UnreachableError

_CHUNK = 64 * 1024
_MOST_KEPT_CONNECTIONS = 64
# Shorter parts of a URL, such as v3 or ipfs, are common words.
_SHORTEST_KEY = 5


class TlsError(UnreachableError):
    """The server was reached, and could not be trusted."""


class StatusError(UnreachableError):
    """The server answered, and not with 200."""

    def __init__(self, message: str, status: int, body: bytes = b"") -> None:
        super().__init__(message)
        self.status, self.body = status, body


def origin(url: str) -> str:
    """A URL without its password, path and query, any of which may hold a key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def scrubbed(text: str, url: str, *, has_route: bool = False) -> str:
    """The start of what a server said, without the parts of its URL that may hold a key.

    If the URL ends in a route of ours, a plain word of it stays where it is used as a word.
    """
    parts = urlsplit(url)
    private = f"{parts.netloc.rpartition('@')[0]}/{parts.path}/{parts.query}"
    pieces = {piece for each in (private, unquote(private)) for piece in re.split("[/:=&]", each)}
    text = re.sub(r"(\w+://)(?:[^\s/]*@)?([^\s/?'\"]+)[^\s'\"]*", r"\1\2", text[:_CHUNK])
    for piece in sorted(pieces, key=len, reverse=True):
        if len(piece) >= _SHORTEST_KEY:
            place = "(?<=[/:=])" if has_route and re.fullmatch("[a-z]{,9}", piece) else ""
            text = re.sub(place + re.escape(piece), "...", text, flags=re.IGNORECASE)
    return text[:300].strip()


def client_context(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(f"{ca_file}: {cause}. Give the PEM certificate of the server's issuer.") from None


def _checked_identity(certificate: Path, key_file: Path) -> tuple[str, str]:
    try:
        # With a password, so that OpenSSL never asks for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(certificate, key_file, password="")
    except OSError as error:
        cause = (
            "they are not a certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
        )
        raise InputError(
            f"{certificate} and {key_file}: {cause}. Give both as PEM, with no password."
        ) from None
    return str(certificate), str(key_file)


class _Adapter(HTTPAdapter):
    def send(self, request: PreparedRequest, *arguments: Any, **options: Any) -> Response:
        """Kubo redirects to CID.ipfs.localhost, which many resolvers do not take for loopback."""
        parts = urlsplit(str(request.url))
        if parts.scheme == "http" and str(parts.hostname).endswith(".localhost"):
            request, host = request.copy(), parts.netloc.rpartition("@")[2]
            request.url = parts._replace(netloc=f"localhost:{parts.port or 80}").geturl()
            request.headers["Host"], options["proxies"] = host, {}
        return super().send(request, *arguments, **options)


class Client(Session):
    """Says which servers are trusted, and keeps its connections until it is closed.

    `ca_file` replaces the public authorities, and a `fingerprint` pins one certificate. A `direct` client is
    for the site's own devices: it uses no proxy, follows no redirect, and trusts the host's authorities.
    `identity` is the client's own certificate and its key.
    """

    def __init__(
        self,
        ca_file: Path | None = None,
        *,
        fingerprint: str | None = None,
        insecure: bool = False,
        direct: bool = False,
        identity: tuple[Path, Path] | None = None,
    ) -> None:
        super().__init__()
        self._last: tuple[object, PreparedRequest, Any] | None = None
        if identity:
            self.cert = _checked_identity(*identity)
        self.trust_env = not direct
        adapter = _Adapter(pool_maxsize=_MOST_KEPT_CONNECTIONS)
        self.adapters.update({"http://": adapter, "https://": adapter})
        if ca_file:
            client_context(ca_file)
            self.verify = str(ca_file)
        elif fingerprint or insecure:
            self.verify = False
            adapter.poolmanager.connection_pool_kw["assert_fingerprint"] = fingerprint
        elif direct:
            on_host = ssl.get_default_verify_paths()
            self.verify = on_host.cafile or on_host.capath or True

    def open(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None, seconds: float
    ) -> Response:
        """Preparing a request takes as long as sending it, so one like the last is prepared only once."""
        like = method, url, dict(headers), [(each.name, each.value) for each in self.cookies]
        if not ((last := self._last) and last[0] == like):
            # Without `auth`, an entry in ~/.netrc would replace the caller's Authorization.
            auth = (lambda request: request) if "Authorization" in headers else None
            blank = self.prepare_request(Request(method, url, headers, auth=auth))
            settings = self.merge_environment_settings(blank.url, {}, True, self.verify, None)
            self._last = last = like, blank, settings
        request = last[1].copy()
        request.prepare_body(body, None)
        return self.send(request, timeout=seconds, **last[2])

    def get_redirect_target(self, resp: Response) -> str | None:
        if not (self.trust_env and resp.is_redirect and resp.request.method == "GET"):
            return None
        # requests would read the redirect's body whole, however long it is.
        resp.close()
        return super().get_redirect_target(resp)


class Options(TypedDict):
    """A request is a GET, or with a `body` a POST of JSON, unless it has a `method`."""

    limit: int
    seconds: float
    body: NotRequired[bytes | None]
    method: NotRequired[str]
    headers: NotRequired[Mapping[str, str]]
    client: NotRequired[Client]


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


def request(url: str, **options: Unpack[Options]) -> Reply:
    """Whatever its status."""
    with _answer(url, options) as (response, chunks):
        return Reply(response.status_code, response.headers, b"".join(chunks))


def stream(url: str, **options: Unpack[Options]) -> Iterator[bytes]:
    with _answer(url, options) as (response, chunks):
        if (status := response.status_code) != 200:
            said = response.raw.read1(_CHUNK, decode_content=True)
            reason = scrubbed(said.decode(errors="replace"), url, has_route=True)
            raise StatusError(
                f"{origin(url)} answered HTTP {status}: {reason!r}. Check the address.", status, said
            )
        yield from chunks


def fetch(url: str, **options: Unpack[Options]) -> bytes:
    return b"".join(stream(url, **options))


def fetch_object(url: str, **options: Unpack[Options]) -> dict[str, Any]:
    """For an address that may hold a key, which the text of a failure could repeat."""
    try:
        return json_object_in(fetch(url, **options), url)
    except StatusError as error:
        message = f"{origin(url)} answered HTTP {error.status}. Check the address, and its token or key."
        raise StatusError(message, error.status) from None


def json_in(body: bytes) -> Any:
    """None unless it is JSON."""
    try:
        # It stops at 200 levels. Python's own parser would crash, since web3 lifts the recursion limit.
        return from_json(body)
    except ValueError:
        return None


def json_object_in(body: bytes, url: str) -> dict[str, Any]:
    if not isinstance(value := json_in(body), dict):
        raise UnreachableError(
            f"{origin(url)} did not answer with a JSON object of at most 200 levels. Check the address."
        )
    return value


@contextmanager
def _answer(url: str, options: Options) -> Iterator[tuple[Response, Iterator[bytes]]]:
    limit, seconds, body = options["limit"], options["seconds"], options.get("body")
    headers = {**({} if body is None else {"Content-Type": "application/json"}), **options.get("headers", {})}
    deadline = time.monotonic() + seconds

    def chunks() -> Iterator[bytes]:
        size = 0
        while chunk := response.raw.read1(_CHUNK, decode_content=True):
            if (size := size + len(chunk)) > limit:
                raise UnreachableError(f"{origin(url)} sent more than the limit of {limit:,} bytes.")
            if time.monotonic() > deadline:
                raise UnreachableError(f"{origin(url)} took more than {seconds:g} s to answer.")
            yield chunk

    try:
        with (
            nullcontext(options["client"]) if "client" in options else Client() as client,
            client.open(
                options.get("method", "GET" if body is None else "POST"), url, headers, body, min(seconds, 60)
            ) as response,
        ):
            yield response, chunks()
    except SSLError as error:
        raise TlsError(f"{origin(url)} {_tls_failure(error)}") from None
    except (OSError, HTTPError, ValueError) as error:
        raise UnreachableError(
            f"{origin(url)} did not answer ({type(error).__name__}). Check the address and that it is up."
        ) from None


def _tls_failure(failure: BaseException) -> str:
    error: BaseException | None = failure
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"has a certificate that is not trusted: {error.verify_message.rstrip('.')}. Check that it names "
            "this host, that it is in date by this clock, and that its issuer is public or in your CA file."
        )
    if pinned := re.search(r'Fingerprints did not match.*got "([0-9a-f]+)"', str(failure)):
        return f"has a certificate that is not trusted: its fingerprint is {pinned[1]}."
    if re.search("CERTIFICATE_REQUIRED|ALERT_(BAD_CERTIFICATE|UNKNOWN_CA|CERTIFICATE)", str(failure)):
        return "refused this client's certificate. Check that one is given, and listed there."
    return "did not complete a TLS handshake. Check that it serves https on that port."
