"""What the Ledger holds for the site, and whether this custodian built it."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from sqlalchemy import Connection

from sledger.audit.reading import read_post
from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.chain.contracts import Contracts
from sledger.chain.registry import Site
from sledger.custodian import frozen, metrics
from sledger.custodian.archive import Archive, read_signed
from sledger.custodian.database import Database, Mark, read_mark, set_mark
from sledger.custodian.schema import MAX_LATENESS, chains, links, supplemented, transactions
from sledger.errors import SledgerError
from sledger.protocol.fields import format_cid
from sledger.protocol.listings import PostedHour
from sledger.protocol.units import FINALITY, HOUR, MINUTE, count
from sledger.system import log

# A new database reviews only the hours that governance could still void.
_REVIEWED = FINALITY


class ForeignRootError(SledgerError):
    """The Ledger holds a root that this custodian did not build."""


@dataclass(frozen=True)
class View:
    """One look at the chain. `now` is the earlier of its clock and the custodian's."""

    contracts: Contracts
    site_id: str
    site: Site
    next_hour: int
    next_batch: int
    last_block_time: int
    now: float
    own_time: float
    # What has been read since the look.
    _posts: dict[str, PostedHour] = field(default_factory=dict)

    def later(self, own_time: float) -> "View":
        """The same look, to spare the endpoint while the custodian only waits."""
        return replace(self, now=self.now + own_time - self.own_time, own_time=own_time)

    def has_posted(self, bundle: Bundle) -> bool:
        return bundle.start < self.next_hour if isinstance(bundle, Hour) else bundle.number < self.next_batch

    def post(self, bundle: Bundle) -> PostedHour:
        if bundle.name not in self._posts:
            self._posts[bundle.name] = read_post(self.contracts, bundle)
        return self._posts[bundle.name]


@dataclass
class Witness:
    """Watches every post that is not yet settled."""

    database: Database
    archive: Archive
    _seen: dict[str, tuple[Bundle, PostedHour]] = field(default_factory=dict)
    _recheck_at: float = 0

    def review(self, view: View) -> None:
        """Raises ForeignRootError for as long as a root that was not built here is not void."""
        unsettled = {bundle.name: bundle for bundle in self._unsettled(view)}
        for name in [name for name in self._seen if name not in unsettled]:
            bundle, _ = self._seen.pop(name)
            if not view.has_posted(bundle):
                _report_reorg(bundle)
        # A reorg can replace a post unseen. The next hour builds on the last, so that is read every time.
        everything, last = view.now >= self._recheck_at, Hour(view.site_id, view.next_hour - HOUR).name
        for name, bundle in unsettled.items():
            # An old post is read once more as it settles. After a lost database there can be thousands.
            seen = self._seen.get(name)
            if seen is None or name == last or (everything and view.now < seen[1].posted_at + HOUR):
                self.require_own(view, bundle)
        if everything:
            self._recheck_at = view.now + MINUTE
        metrics.FOREIGN_ROOT.set(0)

    def require_own(self, view: View, bundle: Bundle) -> PostedHour:
        posted = view.post(bundle)
        _, earlier = self._seen.pop(bundle.name, (bundle, None))
        if posted != earlier:
            with self.database.reading() as db:
                built = posted.summary in frozen.read_builds(db, bundle)
            if earlier and earlier._replace(voided=posted.voided) != posted:
                _report_reorg(bundle)
            if not built:
                self._account_for(bundle, posted)
            elif not posted.voided:
                cid, records = format_cid(posted.summary.cid), count(posted.summary.record_count, "record")
                log.info(
                    "posted", f"Posted {bundle.name}: {records}, bundle {cid}.", bundle=bundle.name, cid=cid
                )
        self._seen[bundle.name] = (bundle, posted)
        return posted

    def _unsettled(self, view: View) -> Iterator[Bundle]:
        with self.database.reading() as db:
            marked_hour = read_mark(db, Mark.UNSETTLED_HOUR)
            marked_batch = read_mark(db, Mark.UNSETTLED_BATCH)
        hour = min(marked_hour or max(view.site.first_hour, view.next_hour - _REVIEWED), view.next_hour)
        batch = min(marked_batch or _oldest_batch_that_matters(view), view.next_batch)
        if hour < marked_hour:
            _report_reorg(Hour(view.site_id, hour))
        if (hour, batch) != (marked_hour, marked_batch):
            with self.database.writing() as db:
                set_mark(db, Mark.UNSETTLED_HOUR, hour)
                set_mark(db, Mark.UNSETTLED_BATCH, batch)
        yield from (Hour(view.site_id, start) for start in range(hour, view.next_hour, HOUR))
        yield from (Batch(view.site_id, number) for number in range(batch, view.next_batch))

    def _account_for(self, bundle: Bundle, posted: PostedHour) -> None:
        """The database did not build this post. It may have been lost, or the key stolen."""
        held = self.archive.holds(bundle, posted.summary)
        if not held and posted.voided:
            with self.database.writing() as db:
                if isinstance(bundle, Batch):
                    frozen.move_up(db, bundle)
                else:
                    frozen.release_tallies(db, bundle)
            return
        if not held and posted.posted_at >= self.archive.vouched_before:
            metrics.FOREIGN_ROOT.set(1)
            raise ForeignRootError(
                f"ALARM: {posted.key} posted {bundle.name}, which was not built here. If the key is stolen, "
                "suspend and revoke it. If a disk was lost, start Kubo or restore that bundle's folder. "
                "Until you do one of these, the custodian still takes samples but posts nothing."
            )
        self._adopt(bundle, posted, held=held)

    def _adopt(self, bundle: Bundle, posted: PostedHour, *, held: bool) -> None:
        issued = []
        if isinstance(bundle, Batch) and held:
            issued = read_signed(self.archive.restore(bundle, posted.summary), bundle, self.archive.domain)
        with self.database.writing() as db:
            # What was frozen under this name gives way to what was posted, with the hours built on it.
            frozen.discard(db, bundle)
            frozen.note_build(db, bundle, posted.summary, posted.key)
            if isinstance(bundle, Hour):
                _discard_from(db, bundle)
                db.execute(chains.update().where(chains.c.hour_start == bundle.start).values(billed=None))
            else:
                db.execute(supplemented.delete().where(supplemented.c.batch == bundle.number))
                frozen.note_supplemented(db, bundle, issued)
                if not held:
                    set_mark(db, Mark.SUPPLEMENTS_FROM, posted.posted_at)
        log.info("recognised", f"Recognised {bundle.name} as this site's own.", bundle=bundle.name)


def _discard_from(db: Connection, hour: Hour) -> None:
    """Forget the hour's record hashes, and each later hour that was frozen on top of them."""
    db.execute(links.delete().where(links.c.hour_start == hour.start))
    frozen.release_tallies(db, hour)
    while frozen.is_frozen(db, hour := Hour(hour.site, hour.start + HOUR)):
        frozen.discard(db, hour)
        frozen.release_tallies(db, hour)
        db.execute(links.delete().where(links.c.hour_start == hour.start))
        # A signed post of it would now break the chain of prevHash, and must not be sent again.
        db.execute(transactions.delete())


def _oldest_batch_that_matters(view: View) -> int:
    """An earlier one adds only to hours for which no sample is taken any more."""
    horizon, numbers = view.next_hour - MAX_LATENESS, range(1, view.next_batch)
    return 1 + bisect_left(
        numbers, horizon, key=lambda number: view.post(Batch(view.site_id, number)).posted_at
    )


def _report_reorg(bundle: Bundle) -> None:
    metrics.REORGS.inc()
    log.warning(
        "reorg",
        f"The post of {bundle.name} left the chain, or the RPC endpoint is behind. "
        "It will be sent again, unchanged.",
        bundle=bundle.name,
    )
