"""What is wrong with a service: for `doctor`, and for its log, its metrics and /health while it runs."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from prometheus_client import Gauge

from sledger.errors import SledgerError


class Finding(NamedTuple):
    """Unless it passed, `detail` says how to mend it."""

    name: str
    status: Literal["passed", "warning", "failed", "skipped"]
    detail: str


class Caution(SledgerError):  # noqa: N818 (it is no error)
    """A check raises this for what works now, and should still be seen to."""


def examine(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "passed", check())
    except Caution as caution:
        return Finding(name, "warning", str(caution))
    except SledgerError as error:
        return Finding(name, "failed", str(error))


log = logging.getLogger(__name__)

_REPEAT_SECONDS = 60


class Health:
    """An error that `passes` is not a failure, and is raised. One of the `alarms` is logged as critical."""

    def __init__(
        self,
        failing: Gauge,
        *,
        passes: tuple[type[Exception], ...] = (),
        alarms: tuple[type[Exception], ...] = (),
    ) -> None:
        self._failing, self._passes, self._alarms = failing, passes, alarms
        self._failures: dict[str, str] = {}
        self._logged_at: dict[tuple[str, str], float] = {}

    def problems(self) -> list[str]:
        return [f"{task}: {failure}" for task, failure in list(self._failures.items())]

    def clear(self) -> None:
        for task in list(self._failures):
            self._succeed(task)

    @contextmanager
    def trying(self, task: str) -> Iterator[None]:
        """A failure is noted and goes no further, since every task is tried again."""
        try:
            yield
        except self._passes:
            raise
        except SledgerError as error:
            self._fail(task, str(error), error)
        except Exception as error:
            self._fail(task, f"Unexpected {type(error).__name__}. Report this, with the log.", error)
        else:
            if task in self._failures:
                log.info("The task %r works again.", task, extra={"event": "recovered", "task": task})
            self._succeed(task)

    def _succeed(self, task: str) -> None:
        self._failures.pop(task, None)
        self._failing.labels(task).set(0)

    def _fail(self, task: str, failure: str, error: Exception) -> None:
        self._failing.labels(task).set(1)
        now = time.monotonic()
        self._logged_at = {
            said: at for said, at in list(self._logged_at.items()) if now < at + _REPEAT_SECONDS
        }
        if task not in self._failures or (task, failure) not in self._logged_at:
            self._logged_at[task, failure] = now
            level, event = (
                (logging.CRITICAL, "alarm") if isinstance(error, self._alarms) else (logging.ERROR, "failed")
            )
            traceback = None if isinstance(error, SledgerError) else error
            log.log(level, "%s", failure, exc_info=traceback, extra={"event": event, "task": task})
        self._failures[task] = failure
