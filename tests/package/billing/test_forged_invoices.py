"""A dishonest issuer changes a draft before it issues it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from sledger.billing.documents import Document
from sledger.billing.drafting import Draft
from sledger.protocol.codec import encode
from sledger.protocol.invoices import parts_of
from sledger.protocol.units import DAY, HOUR
from sledger.system.files import read_json

DRAFT = Path("out/draft.json")


@pytest.fixture
def drafted(business):
    """One tenant holds both machines, and owes $48 for one and $24 for the other."""
    business.open()
    business.agree("a", "--rate 2 --account tenant-b")
    business.meter(0, 1, 2)
    business.draft()
    return business


def with_bill(draft, **changes):
    bill = replace(draft.documents[0].bill, **changes)
    bill = bill if "parts" in changes else replace(bill, parts=parts_of(bill.lines, 0, ()))
    return replace(draft, documents=(replace(draft.documents[0], bill=bill, total_usdc=bill.total),))


def lines(draft):
    return draft.documents[0].bill.lines


def with_seconds(draft, *seconds, **changes):
    return with_bill(
        draft,
        lines=tuple(
            replace(line, gpu_seconds=each, **changes)
            for line, each in zip(lines(draft), seconds, strict=True)
        ),
    )


FORGERIES = {
    "leaves out a machine": (lambda draft: with_bill(draft, lines=lines(draft)[:1]), "omitted"),
    "bills a machine and gives it no part": (
        lambda draft: with_bill(draft, parts={"SIM-0001": 72_000_000}),
        "omitted",
    ),
    "shifts money": (
        lambda draft: with_bill(draft, parts={"SIM-0001": 47_000_000, "SIM-0002": 25_000_000}),
        "shifted",
    ),
    "shifts hours": (lambda draft: with_seconds(draft, 43_200, 86_400), "shifted"),
    "adds hours": (lambda draft: with_seconds(draft, 90_000, 43_200), "inflated"),
    "bills the period twice": (
        lambda draft: replace(draft, documents=(*draft.documents, replace(draft.documents[0], number=2))),
        "twice",
    ),
    "repeats a line": (lambda draft: with_bill(draft, lines=(*lines(draft), lines(draft)[0])), "twice"),
    "bills an hour of the next period": (
        lambda draft: with_seconds(draft, 115_200, 57_600, last_hour=draft.period.end),
        "twice",
    ),
    "overcharges power": (
        lambda draft: replace(
            draft,
            power=replace(
                draft.power,
                costs={draft.period.start: (costs := {"SIM-0001": 1_400_000, "SIM-0002": 1_200_000})},
                totals=costs,
            ),
        ),
        "power",
    ),
}


@pytest.mark.parametrize(("forge", "cause"), FORGERIES.values(), ids=FORGERIES)
def test_audit__forged_invoice__names_the_cause(drafted, forge, cause):
    DRAFT.write_bytes(encode(forge(read_json(Draft, DRAFT))))
    drafted.run("invoice issue out --bundles bundles", "issuer")

    assert drafted.audit(code=1) == [("failed", cause)]
    if cause != "power":
        last = max(Path("out").glob("SIM*.json"))
        assert (
            cause in drafted.run(f"invoice check {last} --bundles bundles --jobs 1 --index i.db", code=1).out
        )
        # Without an index it reads only the machines that are billed.
        if forge is FORGERIES["leaves out a machine"][0]:
            assert (drafted.check(last), "missing from the invoice is not noticed" in drafted.said) == (
                {},
                True,
            )
        else:
            assert (drafted.check(last, code=1)["records"], cause in drafted.said) == ("failed", True)

    drafted.invoice()
    assert (drafted.audit(), sum(map(float, drafted.due()))) == ([], 72)


def test_check__a_program_has_reordered_the_keys__is_still_valid(drafted):
    drafted.run("invoice issue out --bundles bundles", "issuer")
    text = Path("out/SIM-1-000001.json").read_text()

    Path("saved.json").write_text(json.dumps(json.loads(text, object_pairs_hook=lambda it: dict(it[::-1]))))

    assert drafted.check("saved.json") == {}


def test_check__terms_or_a_period_that_would_inflate_a_minimum__is_invalid(drafted):
    draft = read_json(Draft, DRAFT)
    longer = with_bill(draft, end=draft.period.end + DAY).documents[0]
    DRAFT.write_bytes(encode(replace(draft, documents=(longer,))))
    drafted.run("invoice issue out --bundles bundles", "issuer")
    issued = read_json(Document, file := Path("out/SIM-1-000001.json"))

    assert (drafted.check(file, code=1), drafted.audit(code=1)) == (
        {"records": "failed"},
        [("failed", "commitment")],
    )
    assert "$2.00 a GPU-hour from 2026-09-28 21:00 until 2026-09-29 00:00" in drafted.said
    file.write_bytes(encode(replace(issued, terms=issued.terms * 2)))
    assert drafted.check(file, code=1) == {"records": "failed", "terms": "failed"}


def test_audit__hour_moved_to_a_second_tenant_with_no_note_for_the_first__is_invoiced_twice(drafted):
    drafted.run("invoice issue out --bundles bundles", "issuer")
    drafted.run("contract end a 2026-09-28T23")
    Path("b.pdf").write_text("Another simulated agreement")
    drafted.run(
        "contract add b.pdf --account tenant-b --rate 2 --from 2026-09-28T23 --party B --refund-to @b"
    )
    drafted.correct()
    drafted.draft()
    draft = read_json(Draft, DRAFT)
    DRAFT.write_bytes(encode(replace(draft, documents=draft.documents[1:])))

    drafted.run("invoice issue out --bundles bundles", "issuer")

    assert drafted.audit(code=1) == [("failed", "twice"), ("warning", "outdated")]
    assert drafted.check("out/SIM-1-000001.json") == {"records": "warning"}


def test_audit__invoice_that_ignores_an_earlier_correction__fails(drafted, monkeypatch):
    drafted.run("contract change a --rate 1 --from 2026-09-28T21")
    drafted.correct()
    drafted.site.advance_to(drafted.site.now + DAY + HOUR)
    monkeypatch.setattr("sledger.billing.invoices._require_current", lambda *_: None)

    drafted.run("invoice issue out --bundles bundles", "issuer")

    assert drafted.audit(code=1) == [("failed", "outdated")]
    assert drafted.check("out/SIM-1-000001.json", code=1) == {"records": "failed"}

    def hide_the_batch(path, content):
        return None if path.name == "supplements-000001" else content

    assert drafted.check("out/SIM-1-000001.json", code=2, lie=hide_the_batch) == {"records": "unknown"}
