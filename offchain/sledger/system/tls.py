"""Certificates: the one that a server shows, and those that a client trusts."""

import ssl
from pathlib import Path

from sledger.errors import InputError
from sledger.system.config import RelativePath, Section


class Tls(Section):
    certificate: RelativePath
    key_file: RelativePath


def server_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, an encrypted key would prompt for one.
        context.load_cert_chain(tls.certificate, tls.key_file, password="")
    except OSError as error:
        raise InputError(
            f"{tls.certificate} and {tls.key_file}: they cannot be loaded ({error.strerror}). "
            "Give [tls] a certificate and its unencrypted key, both as PEM."
        ) from None
    return context


def client_context(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise InputError(
            f"{ca_file}: no certificate can be read from it. Give the issuer's, as PEM."
        ) from None
