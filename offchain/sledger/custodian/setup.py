"""Setting a custodian up so that meters can join it: its files, its certificate and its site's listing."""

import ipaddress
import socket
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from sledger.chain.deployment import read_deployment
from sledger.chain.registry import Registry
from sledger.custodian.config import CustodianConfig, Keyring, configuration, create_custodian
from sledger.errors import InputError, RefusedError
from sledger.governance.sending import Plan
from sledger.governance.sites import add_site
from sledger.system.config import parse_toml, read_toml
from sledger.system.files import read_text, write_atomically
from sledger.system.http import client_context
from sledger.system.web import Tls, server_context

_CERTIFICATE_DAYS = 3650
_TLS = {"certificate": "custodian.pem", "key_file": "custodian-key.pem"}


def open_custodian(
    path: Path, site: str, deployment: Path, rpc: Sequence[str], url: str, settings: Mapping[str, str]
) -> CustodianConfig:
    """Makes its files if there is no configuration. One that exists must agree with `settings`."""
    address = urlsplit(url)
    every = {"listen": address.netloc + ("" if address.port else ":443"), **settings, "tls": _TLS}
    wanted = parse_toml(CustodianConfig, configuration(site, deployment.name, rpc, every), path)
    if not path.exists():
        if "listen" not in settings:
            _require_reachable(str(address.hostname))
        # A copy, since a service may not be allowed to read the folder that the original is in.
        text, copy = read_text(deployment), path.with_name(deployment.name)
        if not copy.exists():
            write_atomically(copy, text.encode())
        create_custodian(path, site, copy if read_text(copy) == text else deployment, rpc, every)
    config = read_toml(CustodianConfig, path)
    for key in ("site", *settings):
        if getattr(config, key) != getattr(wanted, key):
            raise InputError(
                f"{path}: {key}: it is not what you gave, and this file is never rewritten. "
                "Change it there, or name another file with --config."
            )
    if read_deployment(config.deployment).domain != read_deployment(deployment).domain:
        raise InputError(f"{path}: deployment: it has other contracts than {deployment}. Use the same file.")
    if config.tls == wanted.tls and config.tls and not config.tls.certificate.exists():
        _make_certificate(config.tls, str(address.hostname))
    return config


def trusted_ca(config: CustodianConfig, path: Path, url: str, ca_file: Path | None) -> str | None:
    """What a meter is to check the custodian's certificate against. None means the public authorities."""
    if config.tls is None:
        raise InputError(
            f"{path}: it has no [tls], and a meter that joins is sent the holder key. "
            "Add [tls], or set each meter up with `sledger meter init`."
        )
    host, certificate = str(urlsplit(url).hostname), config.tls.certificate
    to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
    server = server_context(config.tls).wrap_bio(to_server, to_client, server_side=True)
    own = x509.load_pem_x509_certificate(read_text(certificate).encode())
    ca_file = ca_file or (certificate if own.issuer == own.subject else None)
    client = client_context(ca_file).wrap_bio(to_client, to_server, server_hostname=host)
    try:
        # The handshake that a meter will make, so that no token is written which cannot work.
        for side in (client, server, client):
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"{certificate}: a meter would not trust it as {host}: {error.verify_message.rstrip('.')}. "
            "Give the --url that it was made for, and --ca-file if its issuer is private. "
            f"If no meter uses it yet, you can delete it and {path}, and run the command again."
        ) from None
    return _certificates_in(ca_file) if ca_file else None


def listing(registry: Registry, config: CustodianConfig, operator: str | None) -> tuple[Plan, str]:
    """What governance must still send for the site to be listed, and the custodian's key."""
    held = [signer.address for signer in Keyring(lambda: config.key).signers]
    try:
        site = registry.site(config.site)
    except RefusedError as error:
        if error.reason != "UnknownSite":
            raise
        return add_site(registry, config.site, operator or registry.owner(), held[-1], None), held[-1]
    key = next((key for key in (site.next_key, site.key) if key and key in held), None)
    if key is None:
        raise InputError(
            f"{config.site} is listed already, with a key that this custodian does not hold. Choose another "
            "id, or give the --config of that site's custodian. `sledger custodian doctor` says more."
        )
    if operator not in (None, site.operator):
        raise InputError(f"{site.operator} operates {config.site}. Use `sledger site set-operator`.")
    return Plan([], registry.owner()), key


def _require_reachable(host: str) -> None:
    """Debian gives a host's own name a loopback address, on which no other machine could reach it."""
    if host != "localhost" and isinstance(_name_of(host), x509.DNSName):
        with suppress(OSError):
            if ipaddress.ip_address(found := socket.gethostbyname(host)).is_loopback:
                raise InputError(f"--url: here, {host} means {found}. Give the real address as --listen.")


def _certificates_in(path: Path) -> str:
    """Without any private key that the same file holds."""
    found = x509.load_pem_x509_certificates(read_text(path).encode())
    return "".join(each.public_bytes(Encoding.PEM).decode() for each in found)


def _name_of(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _make_certificate(tls: Tls, host: str) -> None:
    """It signs itself and nothing else, so a meter that trusts it trusts no other server."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string("CN=Sledger custodian")
    lifetime = now - timedelta(days=1), now + timedelta(days=_CERTIFICATE_DAYS)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *lifetime)
        .add_extension(x509.SubjectAlternativeName([_name_of(host)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    write_atomically(tls.key_file, secret, mode=0o600)
    write_atomically(tls.certificate, certificate.public_bytes(Encoding.PEM))
