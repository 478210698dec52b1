"""How soon the command answers, beside a Python that does nothing."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from figures import Figure, report

RUNS = 31


def milliseconds(*command: str | Path) -> float:
    def once() -> float:
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return 1000 * (time.perf_counter() - started)

    return median(once() for _ in range(RUNS))


if __name__ == "__main__":
    baseline = Figure("Baseline: Python starts and stops, ms", milliseconds(sys.executable, "-c", ""))
    helping = milliseconds(Path(sys.executable).with_name("sledger"), "--help")
    sys.exit(report([baseline, Figure("sledger --help, ms", helping, at_most=150)]))
