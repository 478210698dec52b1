"""The custodian's own copies of its bundles: a folder, and any number of Kubo nodes."""

import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import RLock

from sledger.bundles.cids import folder_cid
from sledger.bundles.copies import Limits
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import Bundle, bundle_folder
from sledger.bundles.sources import Folder, Location, bundle_limits
from sledger.errors import SledgerError, UnreachableError
from sledger.protocol.cids import format_cid
from sledger.protocol.codec import encode
from sledger.protocol.listings import PostedHour, Summary
from sledger.protocol.signing import Domain
from sledger.system.files import reporting

log = logging.getLogger(__name__)

_MOST_RECORDS = 1_000_000


@dataclass
class Archive:
    """Only the custodian writes to these, so what they hold is its own work, whatever the database knows."""

    bundles: Path
    domain: Domain
    nodes: Sequence[Kubo] = ()
    # The operator's word that every post made before then is the site's own, even if its bundle is lost.
    vouched_before: int = 0
    _replacing: RLock = field(default_factory=RLock)

    def folder(self, bundle: Bundle) -> Path:
        return bundle_folder(self.bundles, bundle)

    def is_in_folder(self, bundle: Bundle, summary: Summary) -> bool:
        folder = self.folder(bundle)
        with reporting(folder, "read"):
            return folder.is_dir() and folder_cid(folder) == summary.cid

    def holds(self, bundle: Bundle, summary: Summary) -> bool:
        """Whether a bundle with this CID is here, and has this root, count and totals."""
        location, cover = Location(bundle, summary.cid), encode(bundle.cover(self.domain, summary), indent=2)
        with suppress(SledgerError):
            has_the_cover = Folder(self.bundles).read(location, bundle.cover_file) == cover
            if has_the_cover and self.is_in_folder(bundle, summary):
                return True
        for node in self.nodes:
            with suppress(SledgerError):
                if summary.cid in node.pins(self._pin_name(bundle)):
                    return node.read(location, bundle.cover_file) == cover
        return False

    def is_written_off(self, bundle: Bundle, posted: PostedHour) -> bool:
        return posted.posted_at < self.vouched_before and not self.holds(bundle, posted.summary)

    def pin(self, node: Kubo, bundle: Bundle, summary: Summary) -> None:
        folder = self.folder(bundle)
        if node.publish(folder, bundle_limits(summary.record_count), self._pin_name(bundle)) != summary.cid:
            raise UnreachableError(
                f"{folder}: it changed while it was published. Let nothing else write there."
            )

    def publish(self, bundle: Bundle, summary: Summary) -> None:
        """Pin it on the first node that works. The others get it once it is posted."""
        for node in self.nodes:
            try:
                self.pin(node, bundle, summary)
                return
            except UnreachableError:
                if node is self.nodes[-1]:
                    raise

    def restore(self, bundle: Bundle, summary: Summary) -> Path:
        """The bundle's folder, checked against its CID, and fetched again if it is missing or damaged."""
        with self._replacing:
            if self.is_in_folder(bundle, summary):
                return self.folder(bundle)
            for node in self.nodes:
                with suppress(UnreachableError):
                    # Only by its own name: what someone else pinned there may be a thief's bundle.
                    if summary.cid in node.pins(self._pin_name(bundle)):
                        return self._fetch(
                            node, Location(bundle, summary.cid), bundle_limits(summary.record_count)
                        )
        raise UnreachableError(
            f"{self.folder(bundle)}: it is missing or damaged, and no Kubo node gave it. "
            f"Copy {format_cid(summary.cid)} there from a backup or any IPFS node."
        )

    def find_unposted(self, bundle: Bundle, *, ask_every_node: bool) -> Path | None:
        """The bundle, if it was signed before the database was lost. Its content must then stand."""
        if self.folder(bundle).is_dir():
            return self.folder(bundle)
        failures = []
        for node in self.nodes:
            try:
                for cid in node.pins(self._pin_name(bundle)):
                    return self._fetch(node, Location(bundle, cid), bundle_limits(_MOST_RECORDS))
            except UnreachableError as error:
                failures.append(error)
        if failures and (ask_every_node or len(failures) == len(self.nodes)):
            raise UnreachableError(f"{bundle.name} waits for Kubo, which may hold it already. {failures[0]}")
        return None

    def _fetch(self, node: Kubo, location: Location, limits: Limits) -> Path:
        folder = bundle_folder(self.bundles, location.bundle)
        with reporting(folder, "write"):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
                copy = Path(scratch, "copy")
                copy.mkdir()
                node.download(location, copy, limits)
                if folder_cid(copy) != location.cid:
                    raise UnreachableError(f"Kubo gave other bytes for {format_cid(location.cid)}.")
                os.sync()
                shutil.rmtree(folder, ignore_errors=True)
                copy.rename(folder)
        log.info("Restored %s from Kubo.", folder.name, extra={"event": "restored", "bundle": folder.name})
        return folder

    def _pin_name(self, bundle: Bundle) -> str:
        return f"sledger/{self.domain.chain_id}/{self.domain.ledger}/{bundle.site}/{bundle.name}"
