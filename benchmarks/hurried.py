"""Runs `sledger` with time sped up. HURRY holds a real time, the time that it stands for, and a speed."""

import os
import threading
import time

from sledger.cli import main

if __name__ == "__main__":
    began, stands_for, speed = map(float, os.environ["HURRY"].split())
    now, steady, sleep, wait = time.time, time.monotonic, time.sleep, threading.Event.wait
    vars(time).update(
        time=lambda: stands_for + (now() - began) * speed,
        monotonic=lambda: steady() * speed,
        sleep=lambda seconds: sleep(seconds / speed),
    )
    threading.Event.wait = lambda self, timeout=None: wait(self, timeout and timeout / speed)  # type: ignore[method-assign]
    main()
