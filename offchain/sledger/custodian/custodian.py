"""Brings a site's Ledger up to date, one step at a time. Any step can be tried again after a crash."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sledger.bundles.cids import format_cid
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import Hour, hour_folder
from sledger.bundles.sources import bundle_limits
from sledger.bundles.writing import Companions, write_bundle
from sledger.chain.contracts import Contracts
from sledger.chain.registry import Site
from sledger.custodian.closing import close_hour
from sledger.custodian.intake import take
from sledger.custodian.recovery import recover_hour
from sledger.custodian.store import Store
from sledger.custodian.tenancies import read_tenancies
from sledger.errors import RefusedError, SledgerError, UnreachableError
from sledger.protocol.ids import pack_id
from sledger.protocol.listings import Machine, Summary
from sledger.protocol.records import sign_record
from sledger.protocol.signing import Key
from sledger.protocol.units import HOUR, hour_name
from sledger.protocol.uplink import Receipt, Upload

log = logging.getLogger(__name__)


class ForeignRootError(SledgerError):
    """The Ledger holds an hour that this custodian did not build."""


@dataclass(kw_only=True)
class Custodian:
    site: str
    contracts: Contracts
    store: Store
    keys: Sequence[Key]
    contracts_file: Path
    bundles: Path
    kubo: Kubo | None = None
    # How long after an hour's end a silent meter is waited for.
    grace_seconds: int
    # Until when, after an outage of its own, it lets the meters drain their buffers.
    drain_until: float = 0

    _machines: dict[str, Machine] = field(default_factory=dict, init=False)
    _revision: int | None = field(default=None, init=False)
    # Spares a post that keeps failing from writing its bundle each time.
    _unposted: dict[tuple[int, str], Summary] = field(default_factory=dict, init=False)

    def follow_registry(self) -> Site:
        site = self.contracts.registry.site(self.site)
        if site.revision != self._revision:
            self._machines = self.contracts.registry.machines(self.site)
            self._revision = site.revision
        return site

    def take(self, upload: Upload, now: float) -> Receipt:
        machine = self._machines.get(upload.machine_id)
        receipt = take(self.store, self.contracts.domain, machine, upload, now)
        if receipt.refused and machine:
            log.warning(
                "Refused %s of %s: %s", hour_name(upload.hour_start), upload.machine_id, receipt.refused
            )
        return receipt

    def step(self, now: float) -> bool:
        """Post the next hour if it is due, and say whether one was posted."""
        # Both clocks must agree that an hour is over, and the list of machines must be no older than that.
        now = min(now, self.contracts.node.time())
        site = self._accept_named_key(self.follow_registry())
        hour_start = self.contracts.ledger.next_hour(self.site)
        self._require_own_hours(site.first_hour, hour_start)
        key = self._posting_key(site)

        if not self.store.is_frozen(hour_start):
            meters = {
                machine_id: machine.meter_key_at(hour_start)
                for machine_id, machine in sorted(self._machines.items())
                if machine.serves(self.site, hour_start)
            }
            if not self._is_due(hour_start, meters, now):
                return False
            terms = read_tenancies(self.contracts_file).terms_at(hour_start)
            close_hour(self.store, self.contracts.domain, self.site, hour_start, meters, terms)

        summary = self._unposted.get((hour_start, key.address)) or self._publish(hour_start, key)
        self._unposted = {(hour_start, key.address): summary}
        try:
            receipt = self.contracts.ledger.post_hour(self.site, hour_start, summary, key)
        except RefusedError as error:
            # Some nodes judge a call by their last block, which may be from just before the hour's end.
            if error.reason == "HourNotOver":
                return False
            raise
        log.info(
            "Posted %s: %d records, bundle %s, transaction %s.",
            hour_name(hour_start),
            summary.record_count,
            format_cid(summary.cid),
            receipt["transactionHash"].to_0x_hex(),
        )
        return True

    def _is_due(self, hour_start: int, meters: Mapping[str, str], now: float) -> bool:
        if now < hour_start + HOUR:
            return False
        deadline = max(hour_start + HOUR + self.grace_seconds, self.drain_until)
        return now >= deadline or self.store.ended_machines(hour_start).issuperset(meters.items())

    def _publish(self, hour_start: int, key: Key) -> Summary:
        domain = self.contracts.domain
        records = [sign_record(record, domain, key) for record in self.store.frozen_records(hour_start)]
        evidence = self.store.frozen_evidence(hour_start)
        folder = hour_folder(self.bundles, self.site, hour_start)
        summary = write_bundle(
            folder, Hour(self.site, hour_start), domain, records, map(Companions.of, evidence)
        )
        if self.kubo and self.kubo.publish(folder, bundle_limits(summary.record_count)) != summary.cid:
            raise UnreachableError(
                f"{folder}: it changed while it was published. Let nothing else write there."
            )
        self.store.remember_summary(hour_start, summary)
        return summary

    def _require_own_hours(self, first_hour: int, next_hour: int) -> None:
        # The last one checked is checked again, since a reorg may have replaced it.
        since = max(first_hour, min(self.store.checked_until(), next_hour) - HOUR)
        for hour_start in range(since, next_hour, HOUR):
            posted = self.contracts.ledger.hour(self.site, hour_start)
            if posted is None:
                raise UnreachableError("The chain changed while it was read.")
            if not (
                posted.voided
                or self.store.has_built(hour_start, posted.summary)
                or recover_hour(
                    self.store, self.bundles, self.contracts.domain, self.site, hour_start, posted.summary
                )
            ):
                raise ForeignRootError(
                    f"ALARM: {posted.key} posted {hour_name(hour_start)}, which was not built here. "
                    "If the key is stolen, suspend and revoke it. If a disk was lost, restore its bundle. "
                    "Samples are still taken, and nothing is posted until that hour is void or known."
                )
        self.store.set_checked_until(next_hour)

    def _accept_named_key(self, site: Site) -> Site:
        if key := self._held(site.next_key):
            try:
                self.contracts.node.send(
                    self.contracts.registry.functions.acceptKey(pack_id(self.site)), key, "latest"
                )
            except SledgerError as error:
                log.error("The named key %s could not take over. %s", key.address, error)
                return site
            log.info("The key %s has taken over.", key.address)
            return self.follow_registry()
        return site

    def _posting_key(self, site: Site) -> Key:
        key = self._held(site.key)
        if key is None:
            raise SledgerError(
                f"The key of {self.site} is {site.key or 'not set'}, and no [[key]] holds it. "
                "Add its keystore and restart, or have governance name one of this custodian's keys."
            )
        if site.suspended:
            raise SledgerError(f"The key {site.key} is suspended. Governance can resume or rotate it.")
        return key

    def _held(self, address: str | None) -> Key | None:
        return next((key for key in self.keys if key.address == address), None)
