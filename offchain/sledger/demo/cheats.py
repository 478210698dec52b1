"""Five ways to cheat, each tried on its own copy of the bundles."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sledger.audit import Outcome, Status, Verifier
from sledger.bundles.layout import hour_folder, record_file
from sledger.demo.site import SITE, SimulatedSite
from sledger.demo.workload import GPUS, machine_id
from sledger.protocol.codec import encode
from sledger.protocol.fields import format_cid
from sledger.protocol.records import SignedRecord, charge_down, record_hash, sign_record
from sledger.protocol.units import HOUR, hour_name
from sledger.system.files import read_json

_VICTIM = machine_id(0)


class Cheat(NamedTuple):
    name: str
    attempt: str
    caught: bool
    # What gave it away.
    finding: str


def try_cheats(site: SimulatedSite) -> Iterator[Cheat]:
    posted = site.contracts.ledger.hour(SITE, site.first_hour)
    own_key = next(key for key in site.keys if posted and key.address == posted.key)
    other_key = site.funded_key()
    site.add_site("SIM-2", other_key)
    domain = site.contracts.domain

    yield _forge(
        site,
        "A changed number",
        "more GPU time, with the gross to match",
        lambda record: _billing(record, GPUS * 60 * record.samples),
    )
    yield _delete_an_hour(site)
    yield _forge(
        site,
        "A swapped record",
        "the site's own key signs a dearer record after the root is posted",
        lambda record: sign_record(_billing(record, GPUS * 60 * record.samples), domain, own_key),
    )
    yield _forge(
        site,
        "A key from another site",
        "the key of SIM-2 signs the record",
        lambda record: sign_record(record, domain, other_key),
    )
    yield _forge(
        site,
        "Usage above the ceiling",
        f"the site's own key signs {GPUS + 1} GPU-hours on {GPUS} GPUs",
        lambda record: sign_record(_billing(record, (GPUS + 1) * HOUR), domain, own_key),
    )


def _billing(record: SignedRecord, gpu_seconds: int) -> SignedRecord:
    return replace(
        record, gpu_seconds=gpu_seconds, gross_usdc=charge_down(gpu_seconds, record.rate_usdc_per_gpu_hour)
    )


def _forge(
    site: SimulatedSite, name: str, attempt: str, change: Callable[[SignedRecord], SignedRecord]
) -> Cheat:
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(hour_folder(site.bundles, SITE, site.first_hour), copy, dirs_exist_ok=True)
        path = Path(copy, record_file(_VICTIM))
        path.write_bytes(encode(change(read_json(SignedRecord, path)), indent=2))
        report = Verifier(site.deployment, site.chain.node.web3).record(path)
    failures = [check.detail for check in report.checks if check.status is Status.FAILED]
    finding = f"{report.verdict.name}: {failures[0]}" if report.verdict and failures else "nothing"
    return Cheat(name, attempt, report.outcome is Outcome.INVALID, finding)


def _delete_an_hour(site: SimulatedSite) -> Cheat:
    ledger, deleted = site.contracts.ledger, site.hour_start(max(0, site.workload.hours - 2))
    with tempfile.TemporaryDirectory() as copy:
        bundles = Path(copy)
        shutil.copytree(site.bundles, bundles, dirs_exist_ok=True)
        shutil.rmtree(hour_folder(bundles, SITE, deleted))
        records = [read_json(SignedRecord, path) for path in bundles.glob(f"{SITE}/*/{record_file(_VICTIM)}")]

    present, hashes = (
        {r.hour_start for r in records},
        {record_hash(r, site.contracts.domain) for r in records},
    )
    findings = [
        f"the prevHash of {hour_name(record.hour_start)} leads nowhere"
        for record in records
        if any(record.prev_hash) and record.prev_hash not in hashes
    ] + [
        f"the Ledger still lists {hour_name(hour_start)} as {format_cid(posted.summary.cid)[:16]}..."
        for hour_start in range(site.first_hour, ledger.next_hour(SITE), HOUR)
        if hour_start not in present and (posted := ledger.hour(SITE, hour_start))
    ]
    attempt = f"the folder of {hour_name(deleted)} is removed"
    return Cheat("A deleted hour", attempt, bool(findings), ", and ".join(findings) or "nothing")
