"""Checks a whole bundle against what the Ledger holds for its hour."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sledger.audit import record_checks
from sledger.audit.record_checks import HourContext, load
from sledger.audit.report import Check, Report, Status, judge
from sledger.audit.verdict_checks import posted_check
from sledger.audit.words import count, hour_arithmetic
from sledger.bundles.cids import folder_cid, format_cid
from sledger.bundles.layout import HOUR_FILE, Hour, HourFile, record_file
from sledger.errors import SledgerError
from sledger.protocol.codec import decode_file
from sledger.protocol.listings import Machine, Summary, summarise
from sledger.protocol.records import SignedRecord, record_hash
from sledger.protocol.tree import Tree

# Each comparison is a call to the node, so a large hour has evenly spaced records compared.
_MOST_COMPARED = 100


def check(folder: Path, site: str, hour_start: int, hour: HourContext) -> Report:
    """`folder` is a private copy of the bundle, and `hour.read` reads from it."""
    posted = posted_check(hour_start, hour.posted)
    if hour.posted is None:
        return Report(site=site, hour_start=hour_start, checks=(posted,), arithmetic="")
    summary = hour.posted.summary
    listed = hour.contracts.registry.machines(site)
    machines = [
        listed[machine_id] for machine_id in sorted(listed) if listed[machine_id].serves(site, hour_start)
    ]
    found = [_find(machine, hour_start, hour) for machine in machines]
    records = [record for record in found if isinstance(record, SignedRecord)]
    absent = [problem for problem in found if isinstance(problem, str)]

    stride = len(records) // _MOST_COMPARED + 1
    reports = tuple(
        record_checks.check(record, listed[record.machine_id], hour, ask_contract=index % stride == 0)
        for index, record in enumerate(records)
    )
    own = summarise(
        records, Tree([record_hash(r, hour.contracts.domain) for r in records]).root, folder_cid(folder)
    )
    checks = (
        posted,
        judge(
            "machines", not absent, f"a record for each of {count(len(machines), 'machine')}", _some(absent)
        ),
        *_against_the_post(own, summary),
        _hour_file(Hour(site, hour_start).cover(hour.contracts.domain, summary), hour),
        _records(reports),
        Check(
            "contract",
            Status.PASSED,
            f"checkRecord gives the same verdict on {len(records[::stride]):,} of them",
        ),
    )
    return Report(
        site=site, hour_start=hour_start, checks=checks, arithmetic=hour_arithmetic(own), records=reports
    )


def _find(machine: Machine, hour_start: int, hour: HourContext) -> SignedRecord | str:
    """The machine's record, or what is wrong with its file."""
    name = record_file(machine.machine_id)
    try:
        data = hour.read(name)
    except SledgerError:
        return f"{name} is missing"
    try:
        record = decode_file(SignedRecord, data, name)
    except SledgerError as error:
        return str(error)
    if (record.machine_id, record.site, record.hour_start) != (machine.machine_id, machine.site, hour_start):
        return f"{name} holds the record of another machine, site or hour"
    return record


def _against_the_post(own: Summary, posted: Summary) -> Iterator[Check]:
    cid, own_cid = format_cid(posted.cid), format_cid(own.cid)
    yield judge("cid", own.cid == posted.cid, cid, f"these files are {own_cid}, and the Ledger holds {cid}")
    yield judge(
        "root", own.root == posted.root, "the records give the posted root", "the records give another root"
    )
    same_totals = own._replace(root=posted.root, cid=posted.cid) == posted
    yield judge(
        "totals", same_totals, "the records add up to the posted totals", f"posted: {hour_arithmetic(posted)}"
    )


def _hour_file(expected: HourFile, hour: HourContext) -> Check:
    try:
        agrees = load(HourFile, hour.read, HOUR_FILE) == expected
    except SledgerError:
        agrees = False
    return judge(
        "hour file", agrees, f"{HOUR_FILE} agrees with the Ledger", f"{HOUR_FILE} differs from the Ledger"
    )


def _records(reports: Sequence[Report]) -> Check:
    # A whole bundle must hold every proof and samples file, so here a missing one is a failure.
    bad = [str(report.machine_id) for report in reports if not report.valid]
    return judge(
        "records", not bad, f"all {len(reports):,} verify", f"{len(bad):,} do not verify: {_some(bad)}"
    )


def _some(problems: Sequence[str]) -> str:
    return "; ".join(problems[:5]) + (f"; and {len(problems) - 5:,} more" if len(problems) > 5 else "")
