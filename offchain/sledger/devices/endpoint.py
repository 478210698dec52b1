"""A device that is sent credentials over HTTP: how it is trusted, and requests that go nowhere else."""

import re
from pathlib import Path
from typing import Annotated, Self, Unpack
from urllib.parse import urlsplit

from pydantic import AfterValidator, StrictBool, model_validator

from sledger.errors import InputError
from sledger.system.config import RelativePath, Section, Url
from sledger.system.http import Client, Options, Reply, TlsError, origin, request


def _fingerprint(text: str) -> str:
    # As `openssl x509 -fingerprint -sha256` prints it, or only the digits.
    digits = re.sub(r"[\s:]", "", text.rpartition("=")[2]).lower()
    if not re.fullmatch(r"[0-9a-f]{64}", digits):
        raise ValueError("write the certificate's SHA-256 fingerprint, which has 64 hex digits")
    return digits


class Endpoint(Section):
    #: The server's address, such as `https://10.0.0.7`.
    url: Url
    #: The authority that issued the server's certificate, unless that is a public one.
    ca_file: RelativePath | None = None
    #: Trust only the certificate with this SHA-256 fingerprint. This suits a self-signed certificate.
    fingerprint: Annotated[str, AfterValidator(_fingerprint)] | None = None
    #: Trust any certificate, and allow a password or a token to go over plain HTTP to another host.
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

    def send(self, path: str, **options: Unpack[Options]) -> Reply:
        options["headers"] = {"Accept": "application/json", **options.get("headers", {})}
        try:
            with Client(
                self.ca_file, fingerprint=self.fingerprint, insecure=self.insecure, direct=True
            ) as options["client"]:
                return request(origin(self.url) + path, **options)
        except TlsError as error:
            raise TlsError(
                f"{error} Set `ca_file` to the authority that signed its certificate, "
                "or `fingerprint` to the certificate's SHA-256."
            ) from None


def header_token(token: str, source: Path | str) -> str:
    """The HTTP library would refuse any other token with a message that quotes it."""
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"{source}: it gave no usable token. A token is one word of ASCII.")
    return token
