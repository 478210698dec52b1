"""Slow work on threads of its own, one at a time for each subject."""

import time
from collections.abc import Callable
from threading import Thread

from sledger.system.health import Health

_RETRY_SECONDS = 10


class Jobs:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._threads: dict[str, Thread] = {}

    def collect(self) -> None:
        """Call it before reading what the jobs change, so that none is begun again on an older reading."""
        self._threads = {subject: thread for subject, thread in self._threads.items() if thread.is_alive()}

    def begin(self, subject: str, task: str, work: Callable[[], None]) -> None:
        def run() -> None:
            with self._health.trying(task):
                work()
                return
            time.sleep(_RETRY_SECONDS)

        if subject not in self._threads:
            # Never joined: a boot can take minutes, and the node's next start takes it up.
            self._threads[subject] = Thread(target=run, daemon=True)
            self._threads[subject].start()
