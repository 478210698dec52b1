"""What is wrong with a service: for `doctor`, and for its log, its metrics and /health while it runs."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from prometheus_client import Gauge

from sledger.errors import SledgerError
from sledger.system import log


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


class _Recent:
    """Spares a log the same trouble again and again."""

    def __init__(self, seconds: float = 15 * 60) -> None:
        self._seconds = seconds
        self._quiet_until: dict[str, float] = {}

    def is_news(self, message: str) -> bool:
        # Times and counts change while the cause is the same. A lone digit stays, as it may name a device.
        cause, now = re.sub(r"[0-9][0-9,.]+", "", message), time.monotonic()
        self._quiet_until = {known: until for known, until in list(self._quiet_until.items()) if until > now}
        if cause in self._quiet_until:
            return False
        self._quiet_until[cause] = now + self._seconds
        return True


class Health:
    """An error that `passes` is not a failure, and is raised. One of the `alarms` is logged as critical."""

    def __init__(
        self,
        failing: Gauge | None = None,
        *,
        passes: tuple[type[Exception], ...] = (),
        alarms: tuple[type[Exception], ...] = (),
    ) -> None:
        self._failing, self._passes, self._alarms = failing, passes, alarms
        self._failures: dict[str, str] = {}
        self._recent = _Recent(60)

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
                log.info("recovered", f"The task {task!r} works again.", task=task)
            self._succeed(task)

    def _succeed(self, task: str) -> None:
        self._failures.pop(task, None)
        if self._failing:
            self._failing.labels(task).set(0)

    def _fail(self, task: str, failure: str, error: Exception) -> None:
        if self._failing:
            self._failing.labels(task).set(1)
        if self._recent.is_news(f"{task}: {failure}") or task not in self._failures:
            write, event = (
                (log.critical, "alarm") if isinstance(error, self._alarms) else (log.error, "failed")
            )
            write(event, failure, _unexpected(error), task=task)
        self._failures[task] = failure


class Complaint:
    """One kind of trouble, logged four times an hour and when it ends. While it lasts, `standing` says it."""

    def __init__(self, write: log.Write, event: str) -> None:
        self._write, self._event, self._recent = write, event, _Recent()
        self.standing: str | None = None

    def make(self, message: str, cause: Exception | None = None) -> None:
        self.standing = message
        if self._recent.is_news(message):
            self._write(self._event, message, _unexpected(cause))

    def settle(self, message: str) -> None:
        if self.standing:
            self.standing, self._recent = None, _Recent()
            log.info(f"{self._event}_ended", message)


def _unexpected(error: Exception | None) -> Exception | None:
    """Only a defect's traceback is worth logging."""
    return None if isinstance(error, SledgerError) else error
