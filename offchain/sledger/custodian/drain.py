"""Tells the custodian's own outage from a silent meter, so that its hours end up late but whole."""

from sledger.protocol.units import HOUR, MINUTE

# A working site sends a sample every minute.
_SILENCE = 3 * MINUTE
_LONGEST_DRAIN = 6 * HOUR


class Drain:
    """The time that meters are given after an outage: `seconds`, and longer while backlogs still arrive."""

    def __init__(self, seconds: int, now: float) -> None:
        self._seconds = seconds
        self._heard_at = self._looked_at = now
        self.begin(now)

    def begin(self, now: float) -> None:
        self._began_at, self._until = now, now + self._seconds

    def heard(self, now: float, *, backlog: bool) -> None:
        if now - self._heard_at > _SILENCE:
            self.begin(now)
        elif backlog and now < self._until:
            self._until = max(
                self._until, min(now + min(self._seconds, MINUTE), self._began_at + _LONGEST_DRAIN)
            )
        self._heard_at = now

    def looked(self, now: float) -> None:
        """The chain has answered. If it and the meters were both gone, the fault was here."""
        stepped_back = now < self._began_at - MINUTE
        if stepped_back or now - max(self._heard_at, self._looked_at) > _SILENCE:
            self.begin(now)
        self._looked_at = now

    def is_on(self, now: float) -> bool:
        return now < self._until
