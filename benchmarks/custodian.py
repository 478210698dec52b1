"""Speed and memory of the real custodian process on a simulated site. Exits with 1 if a target is missed."""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from eth_account import Account
from figures import Figure, report
from large_site import LargeSite, backlog_rate, live_rate, peak_megabytes

from sledger.bundles.layout import Hour
from sledger.demo.chain import anvil
from sledger.protocol.fields import keccak
from sledger.protocol.records import SIGNED_FIELDS, Record, sign_record, signed_values
from sledger.protocol.signing import Domain, Key

START = 1_790_503_200
# By the number of machines: seconds from the top of the hour to the posted root, and megabytes.
CLOSING_TARGETS = {10_000: (15, None), 100_000: (180, 1000)}
INTAKE_MACHINES = 2000


def signing() -> Iterator[Figure]:
    key, domain, ref = Key(keccak(b"custodian")), Domain(1, "0x" + "11" * 20), keccak(b"tenant")
    records = [
        Record(1, f"CR-{n:06}", "IAD-4", START, 60, 27_360, 3412, 900_000, 6_840_000, ref, ref)
        for n in range(5000)
    ]
    members = [
        dict(zip(("type", "name"), field.split(), strict=True))
        for field in SIGNED_FIELDS["Record"].split(",")
    ]
    messages = [
        dict(zip((member["name"] for member in members), signed_values(each), strict=True))
        for each in records
    ]
    spelled = {
        "name": "Sledger",
        "version": "1",
        "chainId": domain.chain_id,
        "verifyingContract": domain.ledger,
    }
    # Parsed once, which spares the baseline deriving the public key for each record.
    account = Account.from_key(key.secret)

    began = time.perf_counter()
    theirs = [
        account.sign_typed_data(spelled, {"Record": members}, message).signature for message in messages
    ]
    between = time.perf_counter()
    ours = [sign_record(record, domain, key).signature for record in records]
    ended = time.perf_counter()
    if ours != theirs:
        sys.exit("The signatures differ, so their speed means nothing.")
    yield Figure("Baseline: eth-account with coincurve, records a second", len(records) / (between - began))
    yield Figure("Hash and sign, records a second", len(records) / (ended - between))
    yield Figure("  times the baseline", (between - began) / (ended - between), at_least=5)


def intake(folder: Path) -> Iterator[Figure]:
    # On the wall clock, with a chain that is so far behind it that no hour closes.
    with anvil(int(time.time()) - 5 * 3600, "--disable-block-gas-limit") as rpc:
        site = LargeSite(folder, rpc, INTAKE_MACHINES)
        yield Figure("Baseline: an aiohttp server that stores nothing, requests a second", site.bare_rate())
        with site.custodian() as process:
            yield Figure("Intake of live samples, a second", live_rate(site, process.port), at_least=1000)
            yield Figure(
                "Intake from backlogs, samples a second", backlog_rate(site, process.port), at_least=20_000
            )


def closing(folder: Path, machines: int, kubo: str | None) -> Iterator[Figure]:
    seconds, megabytes = CLOSING_TARGETS.get(machines, (None, None))
    with anvil(START, "--disable-block-gas-limit", "--prune-history") as rpc:
        site = LargeSite(folder, rpc, machines, kubo)
        site.fill_first_hour()
        site.set_clock(site.first_hour + 3590)
        with site.custodian("--clock-file", "clock") as process:
            took, peak = site.time_the_post(process), peak_megabytes(process.popen.pid)
        bundle = site.require_whole(Hour(site.name, site.first_hour))
        began = time.perf_counter()
        shutil.copytree(bundle, folder / "copy")
        yield Figure(
            f"Baseline: copying the bundle of {machines:,} machines, seconds", time.perf_counter() - began
        )
        yield Figure(
            f"Top of the hour to a posted root, {machines:,} machines, seconds", took, at_most=seconds
        )
        yield Figure("  peak memory, MB", peak, at_most=megabytes)


def figures(sizes: list[int], kubo: str | None) -> Iterator[Figure]:
    yield from signing()
    with tempfile.TemporaryDirectory() as folder:
        yield from intake(Path(folder))
    for machines in sizes:
        with tempfile.TemporaryDirectory() as folder:
            yield from closing(Path(folder), machines, kubo)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, nargs="*", default=list(CLOSING_TARGETS))
    parser.add_argument("--kubo", help="Also publish to this Kubo API before posting.")
    arguments = parser.parse_args()
    sys.exit(report(figures(arguments.machines, arguments.kubo)))
