"""`sledger verify`."""

from collections.abc import Sequence
from pathlib import Path

import click

from sledger.audit import Report, Verifier
from sledger.cli.evidence import check_file, is_a_bill
from sledger.cli.options import HOUR, ID, example, json_option, source_options
from sledger.cli.output import EXIT, print_check, print_json, printable
from sledger.protocol.units import format_time, hour_name

_FORMS = ({"target"}, {"machine", "hour"}, {"site", "hour"}, {"site", "batch"})
_MOST_REMARKS_SHOWN = 20


@click.command(
    epilog=example(
        "sledger verify bundles/IAD-4/2026-09-27T14/CR-IAD4-07-04.json",
        "sledger verify bundles/IAD-4/2026-09-27T14",
        "sledger verify --machine CR-IAD4-07-04 --hour 2026-09-27T14 --bundles http://127.0.0.1:8080",
        "sledger verify bundles/IAD-4/supplements-000001/CR-IAD4-07-04@2026-09-27T14.json",
        "sledger verify --site IAD-4 --batch 1 --bundles http://127.0.0.1:8080",
        "sledger verify evidence.zip",
    )
)
@click.argument("target", metavar="[FILE|FOLDER|CID]", required=False)
@click.option("--machine", type=ID, help="With --hour, fetch this machine's record.")
@click.option("--site", type=ID, help="With --hour or --batch, fetch this site's whole bundle.")
@click.option("--hour", type=HOUR, help="The hour's start, in UTC unless it has a zone.")
@click.option(
    "--batch",
    type=click.IntRange(min=1),
    metavar="N",
    help="The number of a batch of supplements or corrections.",
)
@click.option(
    "--calldata", is_flag=True, help="Also print the calldata for verifyRecord or verifySupplement."
)
@source_options
@json_option
def verify(
    target: str | None,
    machine: str | None,
    site: str | None,
    hour: int | None,
    batch: int | None,
    bundles: str | None,
    kubo: str | None,
    calldata: bool,
    deployment: Path,
    rpc: Sequence[str],
    as_json: bool,
) -> int:
    """Check a record or an hour against the chain.

    It can also check a supplement, a correction, a batch of either, an invoice, a statement or an evidence
    file. Exits with 0 if it is valid, 1 if it is not, and 2 if it could not be checked.
    """
    given = {"target": target, "machine": machine, "site": site, "hour": hour, "batch": batch}
    if {name for name, value in given.items() if value not in (None, "")} not in _FORMS:
        raise click.UsageError(
            "Say what to check: give a file, a folder or a CID, or --machine and --hour, or --site and "
            "--hour, or --site and --batch."
        )
    if target and Path(target).is_file() and is_a_bill(Path(target)):
        options = {"bundles": bundles, "kubo": kubo, "deployment": deployment, "rpc": rpc}
        return check_file(Path(target), None, None, as_json, options | {"jobs": 1, "log_calls": 0})
    verifier = Verifier(deployment, rpc, bundles=bundles, kubo=kubo)
    if batch is not None:
        report = verifier.site_batch(str(site), batch)
    elif hour is not None:
        report = verifier.machine_hour(machine, hour) if machine else verifier.site_hour(str(site), hour)
    else:
        report = verifier.target(str(target))

    if as_json:
        print_json(_as_json(report, calldata))
    else:
        print_report(report)
        if calldata:
            _print_calldata(report)
    return EXIT[report.outcome]


def print_report(report: Report) -> None:
    click.secho(_title(report), bold=True)
    for check in report.checks:
        print_check(*check)
    # An hour's own lateness is shown once, not for each record.
    entries = (*report.supplements, *report.corrections) if report.kind == "batch" else report.records
    remarks = [
        (check, f"{record.entry} {check.name}")
        for record in sorted(entries, key=lambda record: record.valid)
        for check in record.checks
        if check.status != "passed" and check.name != "posted" and check.detail != "not reached"
    ]
    for check, name in remarks[:_MOST_REMARKS_SHOWN]:
        print_check(f"{name}:", check.status, check.detail)
    if len(remarks) > _MOST_REMARKS_SHOWN:
        click.echo(f"  and {len(remarks) - _MOST_REMARKS_SHOWN:,} more remarks, which --json lists")
    for arithmetic in filter(None, (report.arithmetic, report.original, report.together)):
        click.echo(arithmetic)
    unchecked = [check.name for check in report.checks if report.valid and check.status == "skipped"]
    caveat = f", without the check of {' or '.join(unchecked)}" if unchecked else ""
    click.secho(report.outcome.upper() + caveat, bold=True, fg="green" if report.valid else "red")
    for later in (*report.supplements, *report.corrections) if report.kind == "record" else ():
        click.echo()
        print_report(later)


def _title(report: Report) -> str:
    hour = f"{report.site}, hour {hour_name(report.hour_start)} UTC"
    return {
        "record": f"{report.machine_id} at {hour}",
        "hour": hour,
        "supplement": f"Supplement to {report.machine_id} at {hour}, in batch {report.batch}",
        "correction": f"Correction of {report.machine_id} at {hour}, in batch {report.batch}: "
        + printable(report.reason or ""),
        "batch": f"{report.site}, batch {report.batch} of "
        + ("corrections" if report.corrections else "supplements"),
    }[report.kind]


def _print_calldata(report: Report) -> None:
    for each in (report, *report.records, *report.supplements):
        if each.calldata:
            click.echo(
                f"Calldata of {each.entry} for the Ledger's verify{each.kind.title()}:\n{each.calldata}"
            )


def _as_json(report: Report, calldata: bool) -> dict[str, object]:
    fields: dict[str, object] = {
        "kind": report.kind,
        "outcome": report.outcome,
        "valid": {"valid": True, "invalid": False}.get(report.outcome),
        "site": report.site,
        **({} if report.kind == "batch" else {"hourStart": format_time(report.hour_start)}),
        **({} if report.batch is None else {"batch": report.batch}),
        "checks": [check._asdict() for check in report.checks],
        "arithmetic": report.arithmetic,
    }
    if report.kind == "supplement":
        fields |= {"original": report.original, "together": report.together}
    if report.reason:
        fields["reason"] = report.reason
    if report.corrections:
        fields["corrections"] = [_as_json(correction, calldata) for correction in report.corrections]
    if report.machine_id:
        fields |= {
            "machineId": report.machine_id,
            "verdict": None if report.verdict is None else report.verdict.name,
            **({"calldata": report.calldata} if calldata else {}),
        }
    if report.kind == "hour":
        fields["records"] = [_as_json(record, calldata) for record in report.records]
    if report.kind == "batch" or report.supplements:
        fields["supplements"] = [_as_json(supplement, calldata) for supplement in report.supplements]
    return fields
