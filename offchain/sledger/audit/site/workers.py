"""Audits bundles on every core."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from threading import Thread

from sledger.audit.site.bundle_audit import Setting, audit_bundle
from sledger.audit.site.results import Audited
from sledger.bundles.layout import Bundle
from sledger.errors import SledgerError
from sledger.protocol.listings import PostedHour
from sledger.system.processes import collect_rarely

# Begins a bundle's audit, and gives a function that waits for it.
Begin = Callable[[Bundle, PostedHour], Callable[[], Audited]]

_setting: Setting


@contextmanager
def workers(setting: Setting, jobs: int) -> Iterator[Begin]:
    if jobs == 1:
        yield lambda bundle, posted: partial(audit_bundle, setting, bundle, posted)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start, (setting,))
    try:
        yield lambda bundle, posted: pool.submit(_audit, bundle, posted).result
    except BrokenProcessPool:
        raise SledgerError("A worker was killed, perhaps for memory. Try fewer --jobs.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(setting: Setting) -> None:
    global _setting
    _setting = setting
    collect_rarely()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _audit(bundle: Bundle, posted: PostedHour) -> Audited:
    return audit_bundle(_setting, bundle, posted)
