"""Log lines about trouble that lasts: at once, and then four times an hour for each cause."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

_REPEAT_SECONDS = 15 * 60


class _Recent:
    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def is_news(self, message: str) -> bool:
        # Times and counts change while the cause is the same. A lone digit stays, as it may name a device.
        cause, now = re.sub(r"[0-9][0-9,.]+", "", message), time.monotonic()
        self._quiet_until = {known: until for known, until in self._quiet_until.items() if until > now}
        if cause in self._quiet_until:
            return False
        self._quiet_until[cause] = now + _REPEAT_SECONDS
        return True


class Complaint:
    """One kind of trouble, whose end is logged too. While it lasts, `standing` says what it is."""

    def __init__(self, log: logging.Logger, level: int, event: str) -> None:
        self._log = log
        self._level = level
        self._event = event
        self._recent = _Recent()
        self.standing: str | None = None

    def make(self, message: str, *, traceback: bool = False) -> None:
        self.standing = message
        if self._recent.is_news(message):
            self._log.log(self._level, "%s", message, exc_info=traceback, extra={"event": self._event})

    def settle(self, message: str) -> None:
        if self.standing:
            self.standing, self._recent = None, _Recent()
            self._log.info("%s", message, extra={"event": f"{self._event}_ended"})


@contextmanager
def without_repeats(log: logging.Logger, event: str) -> Iterator[None]:
    """Quieten a log that complains every minute, and give its lines an event."""
    recent = _Recent()

    def is_news(record: logging.LogRecord) -> bool:
        vars(record).setdefault("event", event)
        return recent.is_news(record.getMessage())

    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)
