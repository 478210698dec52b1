"""Checks a whole hour against what the Ledger holds for it."""

from pathlib import Path

from sledger.audit import record_checks
from sledger.audit.bundle_checks import against_the_post, check_each, own_summary, some
from sledger.audit.reading import Context
from sledger.audit.report import Report, judge
from sledger.audit.verdict_checks import posted_check
from sledger.audit.words import bundle_arithmetic
from sledger.bundles.layout import Hour, folder_cid, record_file
from sledger.errors import SledgerError
from sledger.protocol.codec import decode_file
from sledger.protocol.listings import Machine, Summary
from sledger.protocol.records import SignedRecord
from sledger.protocol.units import count
from sledger.protocol.verdicts import machine_hour


def check(folder: Path, hour: Hour, summary: Summary, context: Context) -> Report:
    """`folder` is a private copy of the bundle, and `context.read` reads from it."""
    listed = context.contracts.registry.machines(hour.site)
    machines = [listed[machine_id] for machine_id in sorted(listed) if listed[machine_id].serves(*hour)]
    found = [_find(machine, hour, context) for machine in machines]
    records = [record for record in found if isinstance(record, SignedRecord)]
    absent = [problem for problem in found if isinstance(problem, str)]

    reports = check_each(
        records, lambda record, ask: record_checks.check(record, listed[record.machine_id], context, ask)
    )
    own = own_summary(records, folder_cid(folder), context)
    checks = (
        posted_check(hour, context.posted),
        judge(
            "machines", not absent, f"a record for each of {count(len(machines), 'machine')}", some(absent)
        ),
        *against_the_post(own, summary, reports, context),
    )
    return Report(
        site=hour.site,
        hour_start=hour.start,
        checks=checks,
        arithmetic=bundle_arithmetic(hour, own),
        records=reports,
    )


def _find(machine: Machine, hour: Hour, context: Context) -> SignedRecord | str:
    """The machine's record, or what is wrong with its file."""
    name = record_file(machine.machine_id)
    try:
        data = context.read(name)
    except SledgerError:
        return f"{name} is missing"
    try:
        record = decode_file(SignedRecord, data, name)
    except SledgerError as error:
        return str(error)
    if machine_hour(record) != (machine.machine_id, *hour):
        return f"{name} holds the record of another machine, site or hour"
    return record
