"""Tells the custodian's own outage from a silent meter, so that its hours end up late but whole."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sledger.errors import UnreachableError

# Shorter trouble leaves the meters time to deliver within the grace.
_OUTAGE_SECONDS = 30


class Outages:
    """A start counts as the end of an outage, and so does a pause of the whole machine."""

    def __init__(self, real_time: Callable[[], float] = time.time) -> None:
        self._real_time = real_time
        self._last_success = 0.0
        self._lost_samples = False

    @contextmanager
    def storing(self) -> Iterator[None]:
        try:
            yield
        except UnreachableError:
            self._lost_samples = True
            raise

    @contextmanager
    def stepping(self) -> Iterator[bool]:
        """Yields whether the custodian is in an outage, or has only now come out of one."""
        lost_samples, self._lost_samples = self._lost_samples, False
        yield lost_samples or self._real_time() - self._last_success > _OUTAGE_SECONDS
        self._last_success = self._real_time()
