"""Speed and memory of the real audit and explorer, on simulated sites. Exits with 1 if a target is missed."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import reduce
from pathlib import Path

from coincurve import PublicKey
from figures import Figure, report
from large_site import GPUS, HOLDERS, KEY, SLEDGER, LargeSite, peak_megabytes, wait_while_running

from sledger.audit import schema
from sledger.audit.index import Index, SiteState, store
from sledger.audit.report import Outcome
from sledger.audit.results import Audited, Entry
from sledger.bundles.layout import Hour, bundle_folder
from sledger.bundles.writing import Companions, write_bundle
from sledger.chain.settlement import Day
from sledger.demo.chain import anvil
from sledger.protocol.billing import Evidence, Terms, build_record
from sledger.protocol.codec import encode
from sledger.protocol.fields import ZERO_HASH, keccak
from sledger.protocol.listings import Machine, PostedHour, Summary
from sledger.protocol.records import record_hash, sign_record
from sledger.protocol.samples import SampleChain
from sledger.protocol.units import DAY, HOUR, SAMPLES_PER_HOUR, hour_name, month_of
from sledger.system.http import fetch
from sledger.system.sql import upsert

START = 1_790_503_200
SLEDS, HOURS, FEWER_HOURS = 1000, 80, 20
INDEXED_SLEDS = 1400


def post_hours(site: LargeSite) -> None:
    domain, links = site.contracts.domain, dict.fromkeys(site.ids, ZERO_HASH)
    terms = {holder: Terms(keccak(holder), 900_000 + number) for number, holder in enumerate(HOLDERS)}
    samples = [
        tuple(site.sample(sled, minute) for minute in range(SAMPLES_PER_HOUR)) for sled in range(SLEDS)
    ]
    site.chain.advance_to(site.first_hour + HOURS * HOUR)
    for start in range(site.first_hour, site.first_hour + HOURS * HOUR, HOUR):
        records, companions, hour = [], [], Hour(site.name, start)
        for name, meter, seen in zip(site.ids, site.meters, samples, strict=True):
            rules = SampleChain(domain, name, start, GPUS)
            end = meter.sign(rules.checkpoint(reduce(rules.extend, seen, rules.start()), ended=True))
            evidence = Evidence(
                1, name, start, True, end, {holder: terms[holder] for holder in seen[0].holders}, seen
            )
            records.append(sign_record(build_record(evidence, site.name, links[name]), domain, KEY))
            companions.append(Companions.of(evidence))
            links[name] = record_hash(records[-1], domain)
        summary = write_bundle(
            bundle_folder(site.folder / "bundles", hour), hour, domain, records, companions
        )
        site.contracts.ledger.post_hour(*hour, summary, KEY)


def run_audit(site: LargeSite, hours: int, *options: str) -> tuple[float, float]:
    """Seconds, and the megabytes of the command and its workers together."""
    until, peaks = hour_name(site.first_hour + hours * HOUR), dict[int, float]()
    command = [
        SLEDGER,
        "audit",
        site.name,
        "--bundles",
        "bundles",
        *site.options,
        "--until",
        until,
        "--json",
        *options,
    ]
    began, output = time.perf_counter(), site.folder / "audit.json"
    with output.open("w") as file, subprocess.Popen(command, cwd=site.folder, stdout=file) as audit:
        while audit.poll() is None:
            with suppress(OSError, IndexError):
                children = Path(f"/proc/{audit.pid}/task/{audit.pid}/children").read_text().split()
                peaks |= {pid: peak_megabytes(pid) for pid in (audit.pid, *map(int, children))}
            time.sleep(0.05)
    took = time.perf_counter() - began
    if audit.returncode or json.loads(output.read_text())["records"] != hours * SLEDS:
        sys.exit("The audit did not verify every record, so its time means nothing.")
    return took, sum(peaks.values())


def audit_figures(site: LargeSite) -> Iterator[Figure]:
    began, digest = time.perf_counter(), keccak(b"record")
    signature = KEY.sign(digest)
    for _ in range(10_000):
        PublicKey.from_signature_and_message(
            signature[:64] + bytes([signature[64] - 27]), digest, hasher=None
        )
    yield Figure(
        "Baseline: coincurve alone on one core, signatures a second", 10_000 / (time.perf_counter() - began)
    )

    for what, target, options in (
        ("Signatures, trees and chains", 10_000, ["--quick"]),
        ("With samples", 1000, []),
    ):
        (short, least), (long, most) = (run_audit(site, hours, *options) for hours in (FEWER_HOURS, HOURS))
        yield Figure(
            f"{what}, records a second", (HOURS - FEWER_HOURS) * SLEDS / (long - short), at_least=target
        )
        yield Figure(f"  counting the start too, over {HOURS * SLEDS:,}", HOURS * SLEDS / long)
        yield Figure(f"  peak memory for {FEWER_HOURS} hours, MB", least)
        yield Figure(f"  peak memory for {HOURS} hours, MB", most, at_most=round(1.1 * least))


def fill_index(site: LargeSite, path: Path) -> tuple[str, int]:
    """A made-up month, stored as an audit stores it. Returns one of its machines, and its size."""
    (since, until), names = (
        month_of(START + 30 * DAY),
        [f"CR-BIG-{number:06}" for number in range(INDEXED_SLEDS)],
    )
    summary = Summary(
        ZERO_HASH, ZERO_HASH, len(names), 27_360 * len(names), 3412 * len(names), 6_840_000 * len(names)
    )
    state = SiteState("BIG", until, since, until, 1, KEY.address, KEY.address, False, ())
    with closing(Index.open(str(path), site.contracts.domain, create=True)) as index, index.changing() as db:
        upsert(db, schema.sites, [{"site": "BIG", "body": encode(state).decode()}])
        for name in names:
            machine = Machine(name, "BIG", GPUS, since, None, "in-service", "L40S", ())
            upsert(
                db, schema.machines, [{"machine_id": name, "site": "BIG", "body": encode(machine).decode()}]
            )
        for start in range(since, until, DAY):
            day = Day(start, True, 2**24 - 1, *[10**9] * 8)
            upsert(db, schema.days, [{"site": "BIG", "start": start, "body": json.dumps(day)}])
        for start in range(since, until, HOUR):
            rest = (
                60,
                27_360,
                3412,
                900_000,
                6_840_000,
                *[ZERO_HASH] * 3,
                "good",
                bytes(44),
                True,
                ZERO_HASH,
                59,
            )
            entries = [Entry._make((name, start, 0, "BIG", *rest)) for name in names]
            posted = PostedHour(summary, start + HOUR, KEY.address, False, False)
            store(db, Audited(Hour("BIG", start), posted, Outcome.VALID, entries, []), "made up", b"")
    return names[len(names) // 2], len(names) * (until - since) // HOUR


def page_figures(site: LargeSite) -> Iterator[Figure]:
    (name, size), log = fill_index(site, site.folder / "index.db"), site.folder / "explorer.log"
    command = [
        SLEDGER,
        "explorer",
        "--index",
        "index.db",
        "--bundles",
        ".",
        *site.options,
        "--listen",
        "127.0.0.1:0",
    ]
    with log.open("w") as output, subprocess.Popen(command, cwd=site.folder, stderr=output) as explorer:
        try:
            while not (started := re.search(r"http://\S+", log.read_text())):
                wait_while_running(explorer, log)

            def milliseconds(path: str) -> float:
                began = time.perf_counter()
                fetch(started[0] + path, limit=10**7, seconds=60)
                return 1000 * (time.perf_counter() - began)

            yield Figure(
                "Baseline: a page with no data, ms",
                statistics.median(milliseconds("check") for _ in range(21)),
            )
            times = [milliseconds(f"machines/{name[:-2]}{number:02}") for number in range(21)]
            yield Figure(
                f"A machine's page of a month, among {size:,} records, ms",
                statistics.median(times),
                at_most=200,
            )
            yield Figure("  the slowest of 21 machines, with the first", max(times))
            yield Figure("  the site's page", milliseconds("sites/BIG"))
        finally:
            explorer.terminate()


def figures(folder: Path) -> Iterator[Figure]:
    with anvil(START, "--disable-block-gas-limit") as rpc:
        site = LargeSite(folder, rpc, SLEDS)
        post_hours(site)
        yield from audit_figures(site)
        yield from page_figures(site)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report(figures(Path(scratch))))
