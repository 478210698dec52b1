"""The checks that a whole hour and a whole batch share."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from sledger.audit.reading import Context, load
from sledger.audit.report import Check, Report, Status, judge
from sledger.audit.words import bundle_arithmetic, noun
from sledger.bundles.layout import Hour
from sledger.errors import SledgerError
from sledger.protocol.fields import format_cid
from sledger.protocol.listings import Summary, summarise
from sledger.protocol.records import SignedRecord, record_hash
from sledger.protocol.tree import root_of

R = TypeVar("R", bound=SignedRecord)

# Each comparison is a call to the node, so a large bundle has evenly spaced records compared.
_MOST_COMPARED = 100


def check_each(records: Sequence[R], check: Callable[[R, bool], Report]) -> tuple[Report, ...]:
    """`check` is told whether to ask the contract too."""
    stride = _stride(len(records))
    return tuple(check(record, index % stride == 0) for index, record in enumerate(records))


def own_summary(records: Sequence[SignedRecord], cid: bytes, context: Context) -> Summary:
    return summarise(records, root_of([record_hash(r, context.contracts.domain) for r in records]), cid)


def against_the_post(
    own: Summary, posted: Summary, reports: Sequence[Report], context: Context
) -> Iterator[Check]:
    bundle = context.bundle
    entry = "record" if isinstance(bundle, Hour) else "supplement"
    cid, own_cid = format_cid(posted.cid), format_cid(own.cid)
    yield judge("cid", own.cid == posted.cid, cid, f"these files are {own_cid}, and the Ledger holds {cid}")
    yield judge(
        "root",
        own.root == posted.root,
        f"the {entry}s give the posted root",
        f"the {entry}s, in their proper order, give another root",
    )
    yield judge(
        "totals",
        own._replace(root=posted.root, cid=posted.cid) == posted,
        f"the {entry}s add up to the posted totals",
        f"posted: {bundle_arithmetic(bundle, posted)}",
    )
    yield _cover(posted, context)

    # A whole bundle must hold every proof and samples file, so here a missing one is a failure.
    bad = [str(report.entry) for report in reports if not report.valid]
    yield judge(
        f"{entry}s", not bad, f"all {len(reports):,} verify", f"{len(bad):,} do not verify: {some(bad)}"
    )
    compared = len(reports[:: _stride(len(reports))])
    yield Check(
        "contract", Status.PASSED, f"check{entry.title()} gives the same verdict on {compared:,} of them"
    )


def some(problems: Sequence[str]) -> str:
    return "; ".join(problems[:5]) + (f"; and {len(problems) - 5:,} more" if len(problems) > 5 else "")


def _stride(records: int) -> int:
    return records // _MOST_COMPARED + 1


def _cover(posted: Summary, context: Context) -> Check:
    name, expected = context.bundle.cover_file, context.bundle.cover(context.contracts.domain, posted)
    try:
        agrees = load(type(expected), context.read, name) == expected
    except SledgerError:
        agrees = False
    return judge(
        f"{noun(context.bundle)} file",
        agrees,
        f"{name} agrees with the Ledger",
        f"{name} differs from the Ledger",
    )
