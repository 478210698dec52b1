"""Removes from the database what an anchored bundle holds."""

from sqlalchemy import select

from sledger.bundles.layout import Bundle, Hour
from sledger.custodian import frozen, inbox
from sledger.custodian.database import Database, Mark, read_mark, set_mark
from sledger.custodian.lateness import MAX_LATENESS, has_chain, is_over, is_supplemented
from sledger.custodian.schema import chains, links, supplemented
from sledger.protocol.units import DAY, HOUR, MINUTE

# Longer than Ethereum takes to finalise. After a deeper reorg, the content is read back from the bundle.
SETTLING_SECONDS = 30 * MINUTE
# Intake waits while a page is deleted.
_PAGE = 1000


def settle(database: Database, bundle: Bundle) -> None:
    """The bundle is the oldest unsettled one of its kind, and its folder was checked."""
    with database.writing() as db:
        frozen.discard(db, bundle)
        if isinstance(bundle, Hour):
            set_mark(db, Mark.UNSETTLED_HOUR, bundle.start + HOUR)
            db.execute(links.delete().where(links.c.hour_start < bundle.start))
            db.execute(
                supplemented.delete().where(
                    supplemented.c.hour_start < bundle.start - MAX_LATENESS - DAY, ~has_chain()
                )
            )
        else:
            set_mark(db, Mark.UNSETTLED_BATCH, bundle.number + 1)


def prune_samples(database: Database, now: float) -> bool:
    """Delete a page of the machine-hours that are billed in full, and say whether there was one."""
    with database.reading() as db:
        settled_hour = chains.c.hour_start < read_mark(db, Mark.UNSETTLED_HOUR)
        settled_batch = supplemented.c.batch < read_mark(db, Mark.UNSETTLED_BATCH)
        done = (
            settled_hour,
            is_over(now),
            (chains.c.length <= chains.c.billed) | is_supplemented(settled_batch),
        )
        hour_start = db.scalar(select(chains.c.hour_start).where(*done).limit(1))
    if hour_start is None:
        return False
    with database.writing() as db:
        page = select(chains.c.machine_id).where(chains.c.hour_start == hour_start, *done).limit(_PAGE)
        inbox.drop_chains(db, hour_start, db.scalars(page).all())
    return True
