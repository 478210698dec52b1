"""Looks for an unfinished record's supplement. The chain does not say which batch holds it."""

from bisect import bisect_left
from dataclasses import replace

from sledger.audit import supplement_checks
from sledger.audit.reading import Context, open_bundle
from sledger.audit.report import Check, Report, Status
from sledger.bundles.layout import BATCH_FILE, Batch, entry_name, record_file
from sledger.bundles.sources import Source
from sledger.errors import SledgerError
from sledger.protocol.codec import decode_file
from sledger.protocol.listings import Machine
from sledger.protocol.records import Record, SignedSupplement, Supplement, signed_values
from sledger.protocol.units import SAMPLES_PER_HOUR
from sledger.protocol.verdicts import machine_hour

# Each costs a call to the node and two reads. Batches posted hourly reach past a meter's seven days.
_MOST_BATCHES = 200


def with_supplement(
    report: Report, record: Record, machine: Machine, hour: Context, source: Source
) -> Report:
    """Add what is found to a valid record's report. It never changes the record's own outcome."""
    unfinished = any((check.name, check.status) == ("samples", Status.WARNING) for check in report.checks)
    if not (report.valid and unfinished and record.samples < SAMPLES_PER_HOUR):
        return report
    try:
        found = _search(record, machine, hour, source)
    except SledgerError as error:
        found = f"the search for it stopped: {error}"
    if isinstance(found, str):
        maybe = Check("supplement", Status.WARNING, f"one may exist or be still to come; {found}")
        return replace(report, checks=(*report.checks, maybe))
    status = Status.PASSED if found.valid else Status.WARNING
    held = Check("supplement", status, f"batch {found.batch} has one, shown apart: {found.outcome}")
    return replace(report, checks=(*report.checks, held), supplements=(found,))


def _search(record: Record, machine: Machine, hour: Context, source: Source) -> Report | str:
    """The first supplement in the batches that were posted since the hour, or where there is none."""
    contracts, name = hour.contracts, record_file(entry_name(Supplement(*signed_values(record))))

    def since_the_hour(number: int) -> bool:
        posted = contracts.ledger.batch(record.site, number)
        return bool(posted and hour.posted and posted.posted_at >= hour.posted.posted_at)

    numbers = range(1, contracts.ledger.next_batch(record.site))
    numbers = numbers[bisect_left(numbers, True, key=since_the_hour) :]
    if not numbers:
        return "no batch has been posted since the hour"
    for number in numbers[:_MOST_BATCHES]:
        batch = open_bundle(contracts, source, Batch(record.site, number))
        if batch.posted is None or batch.posted.voided:
            continue
        # A source fails alike for a file that a batch lacks and for a batch that the source lacks.
        batch.read(BATCH_FILE)
        try:
            data = batch.read(name)
        except SledgerError:
            continue
        supplement = decode_file(SignedSupplement, data, name)
        if machine_hour(supplement) != machine_hour(record) or supplement.batch != number:
            return f"batch {number} has another supplement in its place, so verify that batch"
        return supplement_checks.check(supplement, machine, batch)
    searched = f"the source gave none from batches {numbers[0]} to {numbers[:_MOST_BATCHES][-1]}"
    return searched + (", and later ones were not searched" if len(numbers) > _MOST_BATCHES else "")
