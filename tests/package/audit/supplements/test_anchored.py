"""Batches whose root is on the chain, and which are false or void all the same."""

import pytest

from sledger.audit import Verdict
from sledger.protocol.fields import ZERO_HASH
from tests.package.audit.supplements.books import ENTRY, HOUR, Books


@pytest.fixture
def books(site):
    books = Books(site)
    books.post_hour(0, (40, 30), ended=(False, True))
    return books


def failed_names(report):
    reports = (report, *report.supplements)
    return {check.name for each in reports for check in each.checks if check.status == "failed"}


@pytest.mark.parametrize(
    ("post", "failed"),
    [
        (lambda b: b.post_batch(b.late(0, 0)), set()),
        (lambda b: b.post_batch(b.late(0, 0), gross_usdc=1), {"totals", "batch file"}),
        (lambda b: b.post_batch(b.late(0, 0, energy_wh=1)), {"supplements", "samples"}),
        # Minutes that the original has billed, and a gap after it.
        (lambda b: b.post_batch(b.late(0, 0, count=50, after=30, ended=False)), {"supplements", "link"}),
        (lambda b: b.post_batch(b.late(0, 0, after=41)), {"supplements", "link"}),
        # A meter that signed another hour than the original's, and one that went on after its end.
        (lambda b: b.post_batch(b.late(0, 0, watts=1)), {"supplements", "link"}),
        (lambda b: b.post_batch(b.late(1, 0)), {"supplements", "link"}),
        (lambda b: b.post_batch(b.late(0, 0, after=39)), {"supplements", "together"}),
        (lambda b: b.post_batch(b.late(0, 0, prev_hash=ZERO_HASH)), {"supplements", "original"}),
    ],
)
def test_verify__anchored_lies__are_caught(books, post, failed):
    assert failed_names(books.verifier().folder(post(books))) == failed


def test_verify__anchored_batch_out_of_order__fails_the_root_alone(books):
    books.post_hour(1, (10, 10))

    assert failed_names(books.verifier().folder(books.post_batch(books.late(0, 1), books.late(0, 0)))) == {
        "root"
    }


def test_verify__anchored_batch_with_a_machine_hour_twice__fails_the_files(books):
    folder = books.post_batch(books.late(0, 0), unwritten=[books.late(0, 0, count=50)[0]])

    assert "files" in failed_names(books.verifier().folder(folder))


@pytest.mark.parametrize(
    ("revoked", "verdict", "said"),
    [(0, Verdict.OriginalInvalid, "the hour is void"), (1, Verdict.BatchVoid, "the batch is void")],
)
def test_verify__hour_or_batch_voided_afterwards__is_invalid(books, revoked, verdict, said):
    books.rotate()
    file = books.post_batch(books.late(0, 0)) / ENTRY
    assert books.verifier().record(file)
    books.revoke(books.site.keys[revoked])

    report = books.verifier().record(file)

    assert (report.outcome, report.verdict) == ("invalid", verdict)
    assert [said in check.detail for check in report.checks if check.status == "failed"] == [True]
    assert books.verifier(bundles=books.site.bundles).machine_hour("SIM-0001", HOUR).supplements == ()
