"""Reads a device on a daemon thread, since a call into a hung driver cannot be cancelled."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Generic, TypeVar

from sledger.errors import SledgerError, UnreachableError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Device(Generic[T]):
    """It has one thread at most, however long it hangs."""

    def __init__(self, name: str, read: Callable[[], T]) -> None:
        self.name = name
        self._read = read
        self._running: Future[T] | None = None
        self._asked: Future[T] | None = None
        self._deadline = 0.0

    def ask(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        # The late answer to an earlier minute is not taken for this one's.
        self._asked = None
        if self._running is None or self._running.done():
            self._asked = self._running = Future()
            Thread(target=self._run, args=(self._asked,), daemon=True).start()

    def answer(self) -> T:
        if self._asked is None:
            raise UnreachableError("It has not answered since an earlier minute. Check that it is up.")
        try:
            return self._asked.result(max(0, self._deadline - time.monotonic()))
        except TimeoutError:
            raise UnreachableError("It did not answer in time. Check that it is up.") from None

    def _run(self, answer: Future[T]) -> None:
        try:
            answer.set_result(self._read())
        except SledgerError as error:
            answer.set_exception(error)
        except Exception as error:
            # A reader's defect, too, must cost only its own reading.
            log.exception("%s could not be read.", self.name)
            answer.set_exception(
                UnreachableError(f"Reading it failed ({type(error).__name__}). See the log.")
            )
