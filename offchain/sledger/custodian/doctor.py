"""Checks all that a custodian depends on. It changes nothing, and can run beside the service."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from cryptography import x509

from sledger.billing.agreements import read_agreements
from sledger.bundles.kubo import Kubo
from sledger.chain.contracts import Contracts
from sledger.chain.deployment import read_deployment
from sledger.chain.fees import gwei, read_prices
from sledger.chain.node import Node
from sledger.chain.registry import Registry
from sledger.chain.rpc import SERVICE_PATIENCE
from sledger.custodian.config import CustodianConfig, Keyring, PinningSource
from sledger.custodian.database import Database
from sledger.custodian.status import UnbilledGpus, free_bytes, posts_affordable
from sledger.errors import InputError, RefusedError, SledgerError
from sledger.governance.sites import rotate_key
from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.records import Record
from sledger.protocol.signing import Domain
from sledger.protocol.units import MINUTE, count, format_time, hour_of
from sledger.system.files import nearest_existing, read_bytes, reporting
from sledger.system.health import Caution, Finding, examine
from sledger.system.http import origin
from sledger.system.web import Tls, server_context

_GIB = 1024**3
_WEEK_OF_POSTS = 168


def examine_custodian(config: CustodianConfig, now: float) -> Iterator[Finding]:
    deployment = read_deployment(config.deployment)
    nodes: list[Contracts] = []
    keyrings: list[Keyring] = []

    def node(url: str) -> str:
        contracts = Contracts(Node.at(url, config.rpc_seconds, SERVICE_PATIENCE), deployment)
        contracts.registry.site(config.site)
        nodes.append(contracts)
        return f"{origin(url)} holds the deployment, and lists {config.site}"

    def keys() -> str:
        keyrings.append(Keyring(lambda: config.key))
        # No Ledger has this domain or this hour, so the signature is of no use to anyone.
        trial = Record(1, "doctor", "doctor", 0, 0, 0, 0, 0, 0, ZERO_HASH, ZERO_HASH)
        nowhere = Domain(deployment.chain_id, "0x" + "00" * 20)
        return "can sign as " + ", ".join(
            signer.sign_record(trial, nowhere).custodian for signer in keyrings[0].signers
        )

    yield from (examine("rpc", partial(node, url)) for url in config.rpc)
    yield examine("keys", keys)
    if nodes:
        yield examine("clock", partial(_clock, nodes[0].node, now))
    if nodes and keyrings:
        held = [signer.address for signer in keyrings[0].signers]
        yield examine("listing", partial(_listing, nodes[0], config.site, held))
        site = nodes[0].registry.site(config.site)
        yield from (
            examine("gas", partial(_gas, nodes[0].node, key, config.fee_cap))
            for key in held
            if key in (site.key, site.next_key)
        )
    else:
        yield Finding("listing", "skipped", "the key's listing and balance need an RPC endpoint and the keys")
    yield from (examine("ipfs", partial(_kubo, url)) for url in config.kubo or ())
    yield from (examine("pinning", partial(_pinning, source)) for source in config.pinning)
    if not config.kubo:
        yield Finding("ipfs", "warning", "bundles are only in the folder. Set `kubo` to publish them")
    yield examine("database", partial(_database, config, deployment.domain))
    yield from (examine("disk", partial(_disk, folder)) for folder in (config.data, config.bundles))
    yield examine("contracts", partial(_contracts, config, nodes[0] if nodes else None, now))
    yield examine("expiry", partial(_expiry, config, now))
    if nodes and not config.lacks_database_file:
        yield examine("billing", partial(_unbilled, config, nodes[0], now))
    if config.tls:
        yield examine("tls", partial(_certificate, config.tls))
    elif config.listen[0] not in ("127.0.0.1", "::1", "localhost"):
        yield Finding(
            "tls", "warning", "the link to the meters can be read and its answers forged. Add [tls]"
        )


def _clock(node: Node, now: float) -> str:
    ahead = now - node.time()
    if abs(ahead) > 2 * MINUTE:
        side = "ahead of" if ahead > 0 else "behind"
        raise SledgerError(
            f"this clock is {abs(ahead):,.0f} s {side} the chain's. Turn on NTP, and check the RPC endpoint."
        )
    return f"within {abs(ahead):.0f} s of the chain's"


def _listing(contracts: Contracts, site_id: str, held: list[str]) -> str:
    site = contracts.registry.site(site_id)
    if site.next_key in held:
        return f"{site.next_key} is named, and takes over when the custodian runs"
    if site.key not in held:
        state = f"is {site.key}, which no [[key]] holds" if site.key else "is revoked, or not yet accepted"
        raise SledgerError(f"the site's key {state}. {_rotation(contracts.registry, site_id, held)}")
    if site.suspended:
        raise SledgerError(
            f"{site.key} is suspended. If it is safe, have governance run `sledger key resume {site_id}`. "
            f"If it is not: {_rotation(contracts.registry, site_id, held)}"
        )
    return f"{site.key} is the site's key"


def _rotation(registry: Registry, site: str, held: list[str]) -> str:
    """The Registry is asked, since it refuses a key that has served anywhere or has had another role."""
    for key in reversed(held):
        with suppress(InputError, RefusedError):
            (action,), governance = rotate_key(registry, site, key)
            registry.node.call(action.call, sender=governance)
            return f"Have governance run `sledger key rotate {site} {key}`."
    return (
        "No key here can be named again. Make one with `sledger keygen keystore`, add it as a [[key]], "
        f"send it gas, and have governance name it with `sledger key rotate {site} ADDRESS`."
    )


def _gas(node: Node, address: str, fee_cap: int) -> str:
    posts, base_fee = posts_affordable(node, address), read_prices(node, 0).base
    if posts < _WEEK_OF_POSTS:
        raise (Caution if posts else SledgerError)(
            f"{address} can pay for {posts} posts, less than a week's. Fund it."
        )
    if base_fee > fee_cap:
        raise SledgerError(
            f"the base fee is {gwei(base_fee)} gwei. Raise max_fee_gwei, or wait for it to fall."
        )
    return f"{address} can pay for {posts:,} posts at today's fee"


def _kubo(url: str) -> str:
    try:
        return f"{origin(url)} answers, and pins {len(Kubo(url).pins('sledger/')):,} bundles"
    except SledgerError as error:
        raise SledgerError(
            f"{error} Run `ipfs daemon`, and give `kubo` its API's address, not its gateway's."
        ) from None


def _pinning(source: PinningSource) -> str:
    source.open().pins(most_pages=1)
    return f"{origin(source.url)} takes the token"


def _database(config: CustodianConfig, domain: Domain) -> str:
    if config.lacks_database_file:
        return "it is made at the first start"
    with closing(Database(config.database_url)) as database:
        if not database.site_version(domain, config.site):
            return "it is empty, and gets its tables at the first start"
    return "it is this site's"


def _disk(folder: Path) -> str:
    with reporting(folder, "write"), tempfile.TemporaryFile(dir=nearest_existing(folder)):
        free = free_bytes(folder) / _GIB
    if free < 5:
        raise Caution(
            f"{folder} has {free:.1f} GiB free. A machine needs 24 MB and 2,200 inodes a month, "
            "or 49 MB with Kubo on the same disk."
        )
    return f"{folder} has {free:,.0f} GiB free"


def _contracts(config: CustodianConfig, chain: Contracts | None, now: float) -> str:
    path = config.contracts
    billed = len(read_agreements(path).terms_at(hour_of(now)))
    if chain and chain.has_market and chain.market.bond(config.site).amount:
        return f"it bills the market's bookings, and {count(billed, 'holder')} by {path}"
    if not billed:
        raise Caution(f"{path} bills nobody in this hour. Add a tenant with `sledger contract add`.")
    return f"{path} bills {count(billed, 'holder')} in this hour"


def _expiry(config: CustodianConfig, now: float) -> str:
    if ending := read_agreements(config.contracts).expiring(now):
        ends = ", ".join(f"{each.name} at {format_time(each.end or 0)}" for each in ending)
        raise Caution(
            f"these agreements end soon: {ends}. Move an end with `sledger contract end`, or add another."
        )
    return "no agreement ends within 14 days"


def _unbilled(config: CustodianConfig, contracts: Contracts, now: float) -> str:
    with closing(Database(config.database_url)) as database:
        if not database.site_version(contracts.domain, config.site):
            return "no samples have come yet"
        unbilled = UnbilledGpus().find(database, contracts, read_agreements(config.contracts), now)
    if gpus := sum(each.gpus for each in unbilled):
        raise SledgerError(
            f"no agreement bills {count(gpus, 'held GPU')}. `sledger custodian status` names the holders. "
            "Add each with `sledger contract add`, at a rate of 0 if it is not to pay."
        )
    return "every GPU that is held is billed"


def _certificate(tls: Tls) -> str:
    server_context(tls)
    expiry = x509.load_pem_x509_certificate(read_bytes(tls.certificate)).not_valid_after_utc
    left = expiry - datetime.now(UTC)
    if left < timedelta(days=14):
        raise (Caution if left > timedelta() else InputError)(
            f"{tls.certificate} ends on {expiry:%Y-%m-%d}. Renew it, and restart."
        )
    return f"{tls.certificate} is good until {expiry:%Y-%m-%d}"
