"""Times drafting a month's invoices for 1,000 machines and 100 tenants, from an audited index."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from figures import Figure, report
from large_site import GOVERNANCE, HOLDERS, KEY, SLEDGER, LargeSite

from sledger.audit.index import store
from sledger.audit.report import Audited, Entry, Outcome, pack_lines
from sledger.audit.site import open_auditor
from sledger.billing.settlement import set_terms
from sledger.bundles.layout import Hour
from sledger.chain.settlement import Terms
from sledger.demo.chain import anvil
from sledger.protocol.fields import ZERO_HASH, keccak, pack_id
from sledger.protocol.listings import Summary
from sledger.protocol.records import LeaseLine, charge_down, combine
from sledger.protocol.units import DAY, HOUR

MACHINES = 1000
# 2026-10-01, which begins a month of 31 days.
START = 1_790_812_800
END = START + 31 * DAY


def post_month(site: LargeSite) -> None:
    payee, ledger = GOVERNANCE.address, site.contracts.ledger.functions
    terms = Terms(payee, 100_000, 5000, 1000, payee, payee)
    for action in set_terms(site.contracts, site.name, terms, None, payee, print).actions:
        site.chain.send(action.call, GOVERNANCE)
    site.chain.advance_to(END)
    for day in range(START, END, DAY):
        summaries = [Summary(ZERO_HASH, ZERO_HASH, MACHINES, 0, 0, 0)] * 24
        site.chain.send(ledger.postHours(pack_id(site.name), day, summaries), KEY)


def fill_index(site: LargeSite) -> None:
    """Made-up records, each with two tenants whose hours vary, sealed as an audit seals what it verified."""
    folder, dice, hashes = site.folder, random.Random(0), dict.fromkeys(site.ids, ZERO_HASH)
    refs = list(map(keccak, HOLDERS))
    with open_auditor(
        site.name,
        folder / "deployment.json",
        site.rpc,
        bundles=folder,
        index=folder / "index.db",
        index_key=folder / "index.key",
    ) as auditor:
        for start in range(START, END, HOUR):
            entries = []
            for number, name in enumerate(site.ids):
                tenants = number % 100, (number + 1) % 100
                lines = tuple(
                    LeaseLine(refs[each], 60 * dice.randint(1, 240), 900_000 + each) for each in tenants
                )
                ref, seconds, rate = combine(lines)
                before, hashes[name] = hashes[name], dice.randbytes(32)
                figures = 60, seconds, 3412, rate, charge_down(seconds, rate), ref, before, hashes[name]
                edges = True, dice.randbytes(33), 59
                entries.append(
                    Entry._make(
                        (name, start, 0, site.name, *figures, "good", pack_lines(lines), *edges, None, None)
                    )
                )
            posted = site.contracts.ledger.hour(site.name, start)
            assert posted
            audited = Audited(Hour(site.name, start), posted, Outcome.VALID, entries, [])
            with auditor.index.changing() as db:
                store(db, audited, auditor._depth, auditor._sealer.of_bundle(audited, auditor._depth))


def figures(folder: Path) -> Iterator[Figure]:
    with anvil(START - 2 * HOUR, "--disable-block-gas-limit") as rpc:
        site = LargeSite(folder, rpc, MACHINES)
        post_month(site)
        fill_index(site)

        def run(*words: str) -> tuple[float, bytes]:
            options = (
                "--month",
                "2026-10",
                "--bundles",
                ".",
                "--index",
                "index.db",
                "--index-key",
                "index.key",
            )
            began = time.perf_counter()
            printed = subprocess.check_output(
                [SLEDGER, *words, *options, *site.options, "--json"], cwd=folder
            )
            return time.perf_counter() - began, printed

        yield Figure("Baseline: auditing the same month again from its index, s", run("audit", site.name)[0])
        seconds, printed = run(
            "invoice",
            "draft",
            site.name,
            "--contracts",
            "contracts.toml",
            "--seller",
            "Simulated",
            "--out",
            "out",
        )
        if len(json.loads(printed)["drafts"]) != len(HOLDERS):
            sys.exit("Some tenants have no invoice, so the time means nothing.")
        yield Figure(
            f"Drafting a month of {MACHINES:,} machines, with {len(HOLDERS)} PDFs, s", seconds, at_most=30
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report(figures(Path(scratch))))
