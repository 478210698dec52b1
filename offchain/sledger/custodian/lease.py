"""Which of the custodians that share a database leads. No two clocks are compared."""

import logging
import time

from sqlalchemy import select

from sledger.custodian.database import Database, DeposedError
from sledger.custodian.schema import identity

log = logging.getLogger(__name__)


class Lease:
    """The leader counts beats. A standby takes over once that count has stood still for `seconds`."""

    def __init__(self, database: Database, name: str, seconds: float) -> None:
        self._database = database
        self._name = name
        self._seconds = seconds
        self.beat_seconds = seconds / 6
        self._just_started = True
        self._seen: object = None
        self._unchanged_since = 0.0

    def try_to_lead(self) -> bool:
        with self._database.reading() as db:
            state = db.execute(select(identity.c.leader, identity.c.term, identity.c.beats)).one()
        # The lock on the data folder shows that an earlier process of this name is dead.
        vacant = state.leader is None or (self._just_started and state.leader == self._name)
        expired = state == self._seen and time.monotonic() - self._unchanged_since >= self._seconds
        taken = (vacant or expired) and self._take(state.term, state.beats)
        self._just_started = False
        if not taken and self._seen is None:
            log.info("Standing by while %s leads.", state.leader, extra={"event": "standby"})
        if taken or state != self._seen:
            self._seen = None if taken else state
            self._unchanged_since = time.monotonic()
        return taken

    def beat(self) -> None:
        if not self._update(self._database.term, beats=identity.c.beats + 1):
            raise DeposedError("Another custodian has taken over this site.")

    def release(self) -> None:
        self._update(self._database.term, leader=None)

    def _take(self, term: int, beats: int) -> bool:
        unchanged = identity.update().where(identity.c.term == term, identity.c.beats == beats)
        with self._database.changing() as db:
            taken = db.execute(unchanged.values(term=term + 1, leader=self._name)).rowcount == 1
        if taken:
            self._database.term = term + 1
        return taken

    def _update(self, term: int, **values: object) -> bool:
        with self._database.changing() as db:
            return db.execute(identity.update().where(identity.c.term == term).values(**values)).rowcount == 1
