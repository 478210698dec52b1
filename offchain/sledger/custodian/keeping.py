"""Keeps every posted bundle pinned on every Kubo node, and the recent ones in the folder."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from threading import Event

from sledger.audit.reading import read_post
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.chain.contracts import Contracts
from sledger.chain.node import NodeError
from sledger.custodian import metrics
from sledger.custodian.archive import Archive
from sledger.errors import SledgerError
from sledger.protocol.listings import PostedHour
from sledger.protocol.units import DAY, HOUR
from sledger.system.http import origin

log = logging.getLogger(__name__)

# An older folder may be moved away once Kubo holds it.
_IN_FOLDER = 7 * DAY


@dataclass
class Keeper:
    site: str
    archive: Archive
    _posts: dict[str, PostedHour] = field(default_factory=dict)

    def keep(self, contracts: Contracts, now: float, stop: Event) -> None:
        """One pass, newest first. It raises the first failure only when it has done all that it can."""
        failures: list[SledgerError] = []
        pins: dict[Kubo, set[bytes]] = {}
        for node in self.archive.nodes:
            try:
                pins[node] = node.pins()
            except SledgerError as error:
                failures.append(error)

        unkept = 0
        for bundle in self._posted(contracts):
            if stop.is_set():
                return
            try:
                known = self._posts.get(bundle.name)
                if known is None or self._lacks(bundle, known, pins, now):
                    # Read again, since it may have been replaced or voided.
                    posted = self._posts[bundle.name] = read_post(contracts, bundle)
                    if self._lacks(bundle, posted, pins, now):
                        self._mend(bundle, posted, pins)
            except NodeError:
                raise
            except SledgerError as error:
                unkept += 1
                failures.append(error)
        metrics.UNKEPT_BUNDLES.set(unkept)
        if failures:
            raise failures[0]

    def _posted(self, contracts: Contracts) -> Iterator[Bundle]:
        hours = range(
            contracts.registry.site(self.site).first_hour, contracts.ledger.next_hour(self.site), HOUR
        )
        yield from (Hour(self.site, start) for start in reversed(hours))
        yield from (
            Batch(self.site, number) for number in reversed(range(1, contracts.ledger.next_batch(self.site)))
        )

    def _lacks(self, bundle: Bundle, posted: PostedHour, pins: dict[Kubo, set[bytes]], now: float) -> bool:
        belongs_in_folder = not self.archive.nodes or now < posted.posted_at + _IN_FOLDER
        in_folder = self.archive.folder(bundle).is_dir()
        on_nodes = [posted.summary.cid in pinned for pinned in pins.values()]
        written_off = posted.posted_at < self.archive.vouched_before and not (in_folder or any(on_nodes))
        whole = all(on_nodes) and (in_folder or not belongs_in_folder)
        return not (whole or posted.voided or written_off)

    def _mend(self, bundle: Bundle, posted: PostedHour, pins: dict[Kubo, set[bytes]]) -> None:
        self.archive.restore(bundle, posted.summary)
        for node, pinned in pins.items():
            if posted.summary.cid not in pinned:
                self.archive.pin(node, bundle, posted.summary)
                log.info(
                    "Pinned %s on %s.",
                    bundle.name,
                    origin(node.url),
                    extra={"event": "pinned", "bundle": bundle.name},
                )
