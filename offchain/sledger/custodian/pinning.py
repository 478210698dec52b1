"""Keeps every posted bundle on every Kubo and pinning service, and the recent ones in the folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Event

from sledger.audit.reading import read_post
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.bundles.pinning import PinningService, PinStatus
from sledger.chain.rpc import NodeError
from sledger.custodian import metrics
from sledger.custodian.archive import Archive
from sledger.custodian.posts import View
from sledger.errors import SledgerError, UnreachableError
from sledger.protocol.listings import PostedHour
from sledger.protocol.units import DAY, HOUR
from sledger.system import log
from sledger.system.http import origin

# An older folder may be moved away once Kubo holds it.
_IN_FOLDER = 7 * DAY
# A week's batches, if they were hourly.
_RECENT_BATCHES = 168
_LISTING_SECONDS, _SERVICE_PATIENCE = HOUR, 6 * HOUR

# Each Kubo's pins: the CIDs under each name.
_Pins = Mapping[Kubo, Mapping[str, set[bytes]]]


@dataclass
class _Hosted:
    """A service's pins are listed once an hour, since its calls are limited."""

    service: PinningService
    pins: dict[bytes, PinStatus] = field(default_factory=dict)
    listed_at: float = -_LISTING_SECONDS
    asked_at: dict[bytes, float] = field(default_factory=dict)

    def list_if_due(self, now: float) -> None:
        if not 0 <= now - self.listed_at < _LISTING_SECONDS:
            self.pins, self.listed_at = self.service.pins(), now

    def keep(self, bundle: Bundle, cid: bytes, archive: Archive, now: float) -> None:
        held, since = self.pins.get(cid), self.asked_at.setdefault(cid, now)
        if held is None or held.status == "failed":
            kubo = archive.nodes[0]
            self.pins[cid] = self.service.add(cid, archive.pin_name(bundle), kubo.addresses(), held)
            log.info("pinning", f"{self.service.name} was asked to pin {bundle.name}.", bundle=bundle.name)
            # It may not be able to dial a Kubo behind a firewall.
            with suppress(SledgerError):
                kubo.connect(self.pins[cid].delegates or ())
        if self.pins[cid].status != "pinned" and now > since + _SERVICE_PATIENCE:
            raise UnreachableError(
                f"{self.service.name} has not pinned {bundle.name} in six hours. Check that it "
                "can reach your Kubo."
            )


class Pinning:
    def __init__(self, archive: Archive, services: Sequence[PinningService] = ()) -> None:
        self._archive, self._hosted = archive, [_Hosted(service) for service in services]
        self._posts: dict[str, PostedHour] = {}

    def keep(self, view: View, stop: Event) -> None:
        """One pass, newest first. It raises the first failure only when it has done all that it can."""
        failures: list[SledgerError] = []
        pins: dict[Kubo, Mapping[str, set[bytes]]] = {}
        for node in self._archive.nodes:
            try:
                pins[node] = node.named_pins()
            except SledgerError as error:
                failures.append(error)
        hosted = []
        for each in self._hosted:
            try:
                each.list_if_due(view.own_time)
                hosted.append(each)
            except SledgerError as error:
                failures.append(error)

        unkept = 0
        for bundle in _posted(view):
            if stop.is_set():
                return
            try:
                if not (cid := self._keep(view, bundle, pins)):
                    continue
                for each in list(hosted):
                    try:
                        each.keep(bundle, cid, self._archive, view.own_time)
                    except SledgerError:
                        # A service that refuses one bundle is not sent all the others.
                        if cid not in each.pins:
                            hosted.remove(each)
                        raise
            except NodeError:
                raise
            except SledgerError as error:
                unkept += 1
                failures.append(error)
        metrics.UNKEPT_BUNDLES.set(unkept)
        if failures:
            raise failures[0]

    def _keep(self, view: View, bundle: Bundle, pins: _Pins) -> bytes | None:
        """Gives its CID, if Kubo holds it."""
        known, archive = self._posts.get(bundle.name), self._archive
        if known is None and _is_old(view, bundle):
            # The custodian pins only what it built, so an old pin that all agree on needs no call.
            named = [each.get(archive.pin_name(bundle), set()) for each in pins.values()]
            if named and len(agreed := set.intersection(*named)) == 1:
                return agreed.pop()
            if not pins and (archive.nodes or archive.folder(bundle).is_dir()):
                return None
        if known is None or self._lacks(bundle, known, pins, view.own_time):
            # Read again, since it may have been replaced or voided.
            known = self._posts[bundle.name] = read_post(view.contracts, bundle)
            if self._lacks(bundle, known, pins, view.own_time):
                self._mend(bundle, known, pins)
                return known.summary.cid if pins else None
        return known.summary.cid if any(self._on_nodes(bundle, known, pins)) else None

    def _on_nodes(self, bundle: Bundle, posted: PostedHour, pins: _Pins) -> list[bool]:
        return [
            posted.summary.cid in named.get(self._archive.pin_name(bundle), ()) for named in pins.values()
        ]

    def _lacks(self, bundle: Bundle, posted: PostedHour, pins: _Pins, now: float) -> bool:
        archive, on_nodes = self._archive, self._on_nodes(bundle, posted, pins)
        belongs_in_folder = not archive.nodes or now < posted.posted_at + _IN_FOLDER
        in_folder = archive.folder(bundle).is_dir()
        written_off = posted.posted_at < archive.vouched_before and not (in_folder or any(on_nodes))
        whole = all(on_nodes) and (in_folder or not belongs_in_folder)
        return not (whole or posted.voided or written_off)

    def _mend(self, bundle: Bundle, posted: PostedHour, pins: _Pins) -> None:
        self._archive.restore(bundle, posted.summary)
        for node, has_it in zip(pins, self._on_nodes(bundle, posted, pins), strict=True):
            if not has_it:
                self._archive.pin(node, bundle, posted.summary)
                log.info("pinned", f"Pinned {bundle.name} on {origin(node.url)}.", bundle=bundle.name)


def _posted(view: View) -> Iterator[Bundle]:
    yield from (
        Hour(view.site_id, start) for start in reversed(range(view.site.first_hour, view.next_hour, HOUR))
    )
    yield from (Batch(view.site_id, number) for number in reversed(range(1, view.next_batch)))


def _is_old(view: View, bundle: Bundle) -> bool:
    if isinstance(bundle, Hour):
        return bundle.start < view.next_hour - _IN_FOLDER
    return bundle.number < view.next_batch - _RECENT_BATCHES
