"""Time and memory of the allocation database, on a simulated history. Exits with 1 if a target is missed."""

import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from figures import Figure, report

SLEDGER = Path(sys.executable).with_name("sledger")
START, HOUR, MILLION = 1_735_689_600, 3600, 10**6
MEAN_HOURS, SPREAD_HOURS = 24, 720


def write_history(path: Path, hours: float) -> None:
    """Allocations of a few minutes to two days, that start at any second of a month."""
    chance = random.Random(1)
    with path.open("w") as file:
        file.write("resource_id,tenant,start,end,gpu,gpu_profile,vcpu,memory_gib,storage_gib,public_ips\n")
        while hours > 0:
            start = START + chance.randrange(SPREAD_HOURS * HOUR)
            length = chance.randrange(300, 2 * MEAN_HOURS * HOUR)
            gpus, profile = chance.choice([(1, "whole"), (8, "whole"), (2, "1g.10gb")])
            shape = f"{gpus},{profile},{chance.randrange(1, 64_000) / 1000},{8 * gpus},100,1"
            file.write(
                f"{chance.getrandbits(128):032x},tenant-{chance.randrange(200)},"
                f"{start},{start + length},{shape}\n"
            )
            hours -= length / HOUR


def measure(db: Path, *arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes of one command, from its start."""
    began = time.perf_counter()
    command = subprocess.Popen(
        [SLEDGER, "allocations", *map(str, arguments), "--db", db], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(command.pid, 0)
    command.returncode = status
    if status:
        sys.exit(f"{arguments[0]} failed.")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def bare_inserts(path: Path) -> float:
    began = time.perf_counter()
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE rows (hour, id, length, PRIMARY KEY (hour, id)) WITHOUT ROWID")
        db.executemany(
            "INSERT INTO rows VALUES (?, ?, ?)", ((n // 1000, n % 1000, n) for n in range(MILLION))
        )
    return time.perf_counter() - began


def figures(folder: Path) -> Iterator[Figure]:
    yield Figure("Baseline: a million bare rows into SQLite, s", bare_inserts(folder / "bare.db"))
    first: list[float] = []
    for millions in (1, 10):
        db, history, name = (
            folder / f"{millions}.db",
            folder / "history.csv",
            f"{millions} million allocation-hours",
        )
        write_history(history, millions * MILLION)
        (importing, import_peak), (running, run_peak) = measure(db, "import", history), measure(db, "run")
        first = first or [importing + running, running]
        yield Figure(f"{name}: import, s", importing)
        yield Figure(f"{name}: run, s", running, at_most=round(12 * first[1], 1) if millions > 1 else 15)
        yield Figure(
            f"{name}: both, s", importing + running, at_most=round(12 * first[0], 1) if millions > 1 else 15
        )
        yield Figure(f"{name}: import, MB", import_peak, at_most=300)
        yield Figure(f"{name}: run, MB", run_peak, at_most=300)
        totalling, total_peak = measure(db, "export", "--group-by", "tenant,meter,profile")
        yield Figure(f"{name}: totals by tenant, s", totalling)
        yield Figure(f"{name}: totals by tenant, MB", total_peak, at_most=300)
        if millions == 1:
            exporting, export_peak = measure(db, "export")
            yield Figure(f"{name}: every row as CSV, s", exporting)
            yield Figure(f"{name}: every row as CSV, MB", export_peak, at_most=300)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report(figures(Path(scratch))))
