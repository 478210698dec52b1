"""Decides what time the meter signs for, from its own clock, the monotonic clock and the custodian's.

The custodian's time is only a vote: whoever can forge a receipt must not be able to choose the minute.
"""

from threading import Lock

from sledger.protocol.units import HOUR, MINUTE
from sledger.system import log
from sledger.system.clock import Clock
from sledger.system.health import Complaint

NOTABLE_SKEW = 10
# The custodian refuses a sample that is further ahead.
MOST_SKEW = 2 * MINUTE

_LARGEST_SLIP = 30
_FIRST_RECEIPT_SECONDS = 3
_SETTLING_SECONDS = 3 * MINUTE
_VOTE_SECONDS = HOUR


def describe_skew(skew: float) -> str:
    return f"This clock is {abs(skew):,.1f} s {'ahead of' if skew > 0 else 'behind'} the custodian's."


class Timekeeper:
    """It holds each clock as an origin: what that clock would have read when the steady one read zero."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.doubt = Complaint(log.error, "clock_doubted")
        self.skew = Complaint(log.warning, "clock_skew")
        # Whether the custodian has agreed with the time that is being kept.
        self.confirmed = False
        self._lock = Lock()
        self._started = clock.steady() if clock.steady else 0
        self._origin = clock.now() - self._started if clock.steady else 0
        self._stepped_at: float | None = None
        self._vote: float | None = None
        self._voted_at = 0.0

    def hear(self, custodian_time: float) -> float:
        """Take the time from a receipt that has just come, and return how far this clock is ahead of it."""
        skew = self.clock.now() - custodian_time
        if self.clock.steady:
            with self._lock:
                self._voted_at = self.clock.steady()
                self._vote = custodian_time - self._voted_at
        if abs(skew) > NOTABLE_SKEW:
            self.skew.make(f"{describe_skew(skew)} Check NTP on both.")
        else:
            self.skew.settle("This clock agrees with the custodian's again.")
        return skew

    def now(self) -> float | None:
        """None while it is not known well enough to sign anything."""
        if self.clock.steady is None:
            return self.clock.now()
        with self._lock:
            elapsed = self.clock.steady()
            # A clock is most often wrong just after boot, so the custodian gets a moment to speak.
            if self._vote is None and elapsed - self._started < _FIRST_RECEIPT_SECONDS:
                return None
            vote = self._vote if elapsed - self._voted_at < _VOTE_SECONDS else None
            return self._judge(self.clock.now() - elapsed, vote, elapsed)

    def _judge(self, origin: float, vote: float | None, elapsed: float) -> float | None:
        if self._follows(origin, vote, elapsed):
            self._origin, self._stepped_at = origin, None
        elif self._stepped_at is None:
            self._stepped_at = elapsed
        self.confirmed |= vote is not None and abs(self._origin - vote) <= MOST_SKEW

        if self._stepped_at is not None:
            stepped = f"The clock stepped by {origin - self._origin:+,.0f} s."
            if self.confirmed:
                self.doubt.make(f"{stepped} The meter keeps the earlier time. Check NTP.")
                return self._origin + elapsed
            self.doubt.make(f"{stepped} Nothing is signed until it settles. Check NTP.")
            return None
        # The disagreement is still reported, as `skew`.
        if vote is not None and not self.confirmed and not self.clock.is_synchronised():
            self.doubt.make(f"{describe_skew(origin - vote)} Nothing is signed until they agree. Check NTP.")
            return None
        self.doubt.settle("The clock is believed again.")
        return self._origin + elapsed

    def _follows(self, origin: float, vote: float | None, elapsed: float) -> bool:
        step = origin - self._origin
        if abs(step) <= _LARGEST_SLIP:
            return True
        has_lasted = self._stepped_at is not None and elapsed - self._stepped_at >= _SETTLING_SECONDS
        # NTP's lasting correction is followed, even if the witnesses still have the old time.
        if has_lasted and self.clock.is_synchronised():
            return True
        if vote is not None and abs(origin - vote) <= min(MOST_SKEW, abs(self._origin - vote)):
            return True
        if self.confirmed:
            return False
        # With no witness, a step that lasts is most likely NTP's. One back can end no hour early.
        return step < 0 or has_lasted
