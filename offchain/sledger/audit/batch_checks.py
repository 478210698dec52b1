"""Checks a whole batch of supplements against what the Ledger holds for it."""

from pathlib import Path

from sledger.audit import supplement_checks
from sledger.audit.bundle_checks import against_the_post, check_each, own_summary, some
from sledger.audit.reading import Context, load
from sledger.audit.report import Report, judge
from sledger.audit.verdict_checks import posted_check
from sledger.audit.words import bundle_arithmetic
from sledger.bundles.layout import BATCH_FILE, Batch, entry_name, folder_cid, record_file
from sledger.errors import SledgerError
from sledger.protocol.listings import Summary
from sledger.protocol.records import SignedSupplement
from sledger.protocol.units import count
from sledger.protocol.verdicts import machine_hour


def check(folder: Path, batch: Batch, summary: Summary, context: Context) -> Report:
    """`folder` is a private copy of the bundle, and `context.read` reads from it."""
    names = sorted(path.name for path in folder.glob("*.json") if path.name != BATCH_FILE)
    found = [_find(name, batch, context) for name in names]
    supplements = sorted((each for each in found if isinstance(each, SignedSupplement)), key=machine_hour)
    problems = [problem for problem in found if isinstance(problem, str)]
    # A machine and hour have one file name, so a tree that holds them twice counts more than the files.
    different = count(len(supplements), "different machine-hour")
    if len(supplements) != summary.record_count:
        problems.append(f"the Ledger counts {summary.record_count:,}, and the files are of {different}")

    listed = context.contracts.registry.machines(batch.site)
    reports = check_each(
        supplements,
        lambda each, ask: supplement_checks.check(each, listed.get(each.machine_id), context, ask),
    )
    own = own_summary(supplements, folder_cid(folder), context)
    checks = (
        posted_check(batch, context.posted),
        judge("files", not problems, f"a supplement for each of {different}", some(problems)),
        *against_the_post(own, summary, reports, context),
    )
    return Report(
        site=batch.site,
        batch=batch.number,
        checks=checks,
        arithmetic=bundle_arithmetic(batch, own),
        supplements=reports,
    )


def _find(name: str, batch: Batch, context: Context) -> SignedSupplement | str:
    """The supplement, or what is wrong with its file."""
    try:
        supplement = load(SignedSupplement, context.read, name)
    except SledgerError as error:
        return str(error)
    if record_file(entry_name(supplement)) != name or (supplement.site, supplement.batch) != batch:
        return f"{name} holds the supplement of another machine, site, hour or batch"
    return supplement
