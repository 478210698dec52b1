"""Saving an invoice or a statement with its evidence, and checking one."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

import click

from sledger.audit.reading import open_source, require_source
from sledger.audit.report import Check, Outcome
from sledger.billing.checking import (
    check_document,
    is_issued,
    machines_billed,
    not_issued,
    require_deployment,
)
from sledger.billing.documents import Document
from sledger.billing.earnings import Statement, check_statement
from sledger.bundles.attachments import MAX_BYTES
from sledger.bundles.evidence import INVOICE_FILE, STATEMENT_FILE, EvidenceFile, Recorder
from sledger.cli.audit import audit_with_progress, open_audit
from sledger.cli.options import PATH
from sledger.cli.output import EXIT, print_check, print_json, printable, warn
from sledger.errors import InputError
from sledger.protocol.codec import as_published, decode_file, encode
from sledger.protocol.units import day_name, dollars, money
from sledger.system.files import as_text, read_bytes, read_text

evidence_option = click.option(
    "--evidence", type=PATH, help="Also save the result and the records that prove it, in this ZIP file."
)


class Recording(NamedTuple):
    """`options` are for `open_audit`. `save` takes an outcome, and the checked file's name and content."""

    options: dict[str, Any]
    save: Callable[[Outcome, str, Callable[[], bytes]], None]


@contextmanager
def recording(path: Path | None, options: dict[str, Any]) -> Iterator[Recording]:
    if path is None:
        yield Recording(options, lambda *_: None)
        return
    if path.exists():
        raise InputError(f"{path}: it exists and is left as it is. Choose another name.")

    def save(outcome: Outcome, name: str, subject: Callable[[], bytes]) -> None:
        if outcome is Outcome.UNKNOWN:
            warn(f"{path} is not written, since some of the evidence could not be read. Try another source.")
        else:
            recorder.save(path, name, subject())
            click.echo(f"Saved the evidence as {path}. Anyone can check it with `sledger verify`.", err=True)

    with closing(Recorder(require_source(open_source(options["bundles"], options["kubo"])))) as recorder:
        # An index would answer for files that must be read to be saved.
        yield Recording(options | {"source": recorder, "index": None}, save)


def check_file(
    file: Path, own_ref: bytes | None, evidence: Path | None, as_json: bool, options: dict[str, Any]
) -> int:
    """An invoice's or a statement's file, or an evidence file that holds either."""
    if file.suffix.lower() == ".pdf":
        raise InputError(f"{file}: a PDF cannot be checked. Give the JSON file that came with it.")
    if _is_evidence(file):
        held = EvidenceFile(file)
        if len(subjects := held.names & {INVOICE_FILE, STATEMENT_FILE}) != 1:
            raise InputError(
                f"{file}: it does not hold one {INVOICE_FILE} or {STATEMENT_FILE}, so it is not evidence."
            )
        data = held.content(subjects.pop(), MAX_BYTES)
        options = options | {"bundles": file, "kubo": None, "index": None}
    else:
        data = read_bytes(file, MAX_BYTES)
    with as_published(file):
        text = as_text(data, file)
        is_statement = "periods" in decode_file(dict[str, object], text, "")
        subject = decode_file(Statement, text, "") if is_statement else decode_file(Document, text, "")
    with recording(evidence, options) as (options, save):
        if isinstance(subject, Statement):
            checks = list(check_statement(subject, partial(open_audit, **options)))
            outcome = _report("Statement", {}, checks, as_json)
        else:
            outcome = _check_invoice(subject, own_ref, as_json, options)
        save(outcome, STATEMENT_FILE if is_statement else INVOICE_FILE, partial(encode, subject, indent=2))
    return EXIT[outcome]


def is_a_bill(file: Path) -> bool:
    """An invoice, a statement or evidence. No value in a record or a supplement can hold these keys."""
    return _is_evidence(file) or bool(re.search(r'"(bill|periods)"\s*:', read_text(file, MAX_BYTES)))


def _is_evidence(file: Path) -> bool:
    return file.suffix.lower() == ".zip" or is_zipfile(file)


def _check_invoice(
    document: Document, own_ref: bytes | None, as_json: bool, options: dict[str, Any]
) -> Outcome:
    bill = document.bill
    with open_audit(bill.site, **options) as auditor:
        require_deployment(bill, auditor.contracts.domain)
        invoices = auditor.contracts.invoicing.all_invoices(bill.site)
        # Or else a forged file would choose how much is fetched.
        if is_issued(document, invoices):
            names = machines_billed(auditor, document, invoices[document.number - 1])
            auditor.narrow(names, with_invoices=False)
            books = auditor.books(audit_with_progress(auditor, bill.start, bill.end))
            checks, invoices = list(check_document(books, document, own_ref)), books.invoices
        else:
            checks = [not_issued(document, invoices)]
    is_valid = Outcome.of(each.status for each in checks) is Outcome.VALID
    due = invoices[document.number - 1].balance if is_valid else None
    fields = {
        "name": document.name,
        "totalUsd": dollars(bill.total),
        "dueUsd": None if due is None else dollars(due),
    }
    title = f"{document.kind.capitalize()} {document.name}, for the period from {day_name(bill.start)}"
    return _report(
        title,
        fields,
        checks,
        as_json,
        "" if due is None else f"Still due on the invoice: {money(max(0, due))}.\n",
    )


def _report(
    title: str, fields: Mapping[str, object], checks: Sequence[Check], as_json: bool, footing: str = ""
) -> Outcome:
    outcome = Outcome.of(each.status for each in checks)
    if as_json:
        print_json({**fields, "outcome": outcome, "checks": [each._asdict() for each in checks]})
        return outcome
    click.secho(printable(title), bold=True)
    for each in checks:
        print_check(*each)
    click.echo(footing, nl=False)
    click.secho(outcome.upper(), bold=True, fg="green" if outcome is Outcome.VALID else "red")
    return outcome
