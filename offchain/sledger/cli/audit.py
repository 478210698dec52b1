"""`sledger audit`."""

import json
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import click

from sledger.audit.auditor import Auditor
from sledger.audit.findings import (
    PRINTED,
    WEBHOOK,
    in_range,
    post_findings,
    read_findings,
    read_tally,
    tell_news,
)
from sledger.audit.index import Index, SiteState
from sledger.audit.results import Finding
from sledger.cli.auditing import audit_options, open_audit, require_hours, run_audit
from sledger.cli.chain import print_steps
from sledger.cli.keystores import unlock
from sledger.cli.options import (
    ID,
    PATH,
    URL,
    example,
    from_environment,
    json_option,
    password_option,
    range_options,
)
from sledger.cli.output import EXIT, print_check, printable
from sledger.cli.services import start_service
from sledger.errors import SledgerError
from sledger.market.challenger import Challenger
from sledger.market.parties import Step
from sledger.protocol.units import HOUR, count, format_time, hour_name

_MOST_SHOWN = 20
_RETRY_SECONDS = 600


@click.command(
    epilog=example(
        "sledger audit IAD-4 --month 2026-09 --bundles http://127.0.0.1:8080",
        "sledger audit IAD-4 --kubo http://127.0.0.1:5001 --index index.db --follow",
    )
)
@click.argument("site", type=ID)
@range_options
@audit_options
@click.option(
    "--quick", is_flag=True, help="Check only signatures, trees, totals and chains: no samples or CIDs."
)
@click.option("--again", is_flag=True, help="Fetch and check even what the index holds.")
@click.option("--follow", is_flag=True, help="Go on with each new post, until stopped.")
@click.option(
    "--every", type=click.FloatRange(0.1, 86_400), default=60, metavar="SECONDS", help="For --follow."
)
@from_environment("--webhook", URL, "POST each new finding here, as JSON.")
@click.option(
    "--challenge",
    "keystore",
    type=PATH,
    help="Have the bond slashed for what can be proved, and pay with this keystore.",
)
@password_option
@json_option
def audit(
    site: str,
    since: int,
    until: int,
    again: bool,
    follow: bool,
    every: float,
    webhook: str | None,
    keystore: Path | None,
    password_file: Path | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Check everything that a site has posted.

    Give a range to check only those hours. It needs no key. Exits with 0 if nothing failed, 1 if something
    did, and 2 if something could not be checked.
    """
    with open_audit(site, **options) as auditor:
        challenge = _challenging(auditor, keystore, password_file, since, until)
        state = run_audit(auditor, since, until, again=again)
        if follow:
            return _follow(auditor, state, since, until, every, webhook, challenge, as_json)
        require_hours(state, since, until)
        more = {"challenges": [step._asdict() for step in challenge()]} if keystore and as_json else {}
        outcome = print_audit(
            auditor.index, state, since, until, quick=options["quick"], as_json=as_json, **more
        )
        if not as_json:
            print_steps(challenge(), as_json)
        try:
            if webhook:
                tell_news(auditor.index, WEBHOOK, partial(post_findings, webhook, site), site, since, until)
        except SledgerError as error:
            click.echo(f"Error: {error}", err=True)
            return EXIT[outcome] or 2
    return EXIT[outcome]


def _challenging(
    auditor: Auditor, keystore: Path | None, password_file: Path | None, since: int, until: int
) -> Callable[[], Iterable[Step]]:
    if keystore is None:
        return list
    key = unlock(keystore, password_file)
    return partial(
        Challenger(auditor.contracts, key, auditor.site, auditor.source).round, auditor.index, since, until
    )


def print_audit(
    index: Index, state: SiteState, since: int, until: int, *, quick: bool, as_json: bool, **more: object
) -> str:
    """Print what was found, and return the outcome."""
    first, end = max(since, state.first_hour), min(until, state.next_hour)
    with index.reading() as db:
        tally, findings = (
            read_tally(db, state.site, since, until),
            read_findings(db, *in_range(state.site, since, until)),
        )
        if as_json:
            head = {
                "site": state.site,
                "outcome": tally.outcome,
                "valid": {"valid": True, "invalid": False}.get(tally.outcome),
                "quick": quick,
                "from": format_time(first),
                "until": format_time(end),
                **tally._asdict(),
                **more,
            }
            # A line at a time, since a year's findings need not fit in memory.
            click.echo(json.dumps(head, indent=2).removesuffix("\n}") + ',\n  "findings": [', nl=False)
            for number, finding in enumerate(findings):
                click.echo(f"{',' if number else ''}\n    {json.dumps(finding.fields())}", nl=False)
            click.echo("\n  ]\n}")
            return tally.outcome

        click.secho(f"{state.site}, {hour_name(first)} to {hour_name(end - HOUR)} UTC", bold=True)
        for level, of_level in groupby(findings, lambda finding: finding.level):
            for finding in islice(of_level, _MOST_SHOWN):
                _print_finding(finding)
            if tally.levels[level] > _MOST_SHOWN:
                click.echo(
                    f"  and {tally.levels[level] - _MOST_SHOWN:,} more of this kind, which --json lists"
                )
    verified = f"{count(tally.records, 'record')} and {count(tally.supplements, 'supplement')}"
    click.echo(f"Verified {verified} in {count(tally.hours, 'hour')}.")
    caveat = ", without the checks of samples and CIDs" if quick and tally.outcome == "valid" else ""
    click.secho(tally.outcome.upper() + caveat, bold=True, fg="green" if tally.outcome == "valid" else "red")
    return tally.outcome


def _print_finding(finding: Finding) -> None:
    hour = hour_name(finding.hour_start) if finding.hour_start else ""
    where = " ".join(
        filter(None, (hour, finding.machine_id, f"batch {finding.batch}" if finding.batch > 0 else ""))
    )
    print_check(finding.cause, finding.level, f"{where}: {finding.detail}" if where else finding.detail)


def _follow(
    auditor: Auditor,
    state: SiteState,
    since: int,
    until: int,
    every: float,
    webhook: str | None,
    challenge: Callable[[], Iterable[Step]],
    as_json: bool,
) -> int:
    def show(findings: list[Finding]) -> None:
        for finding in findings:
            if as_json:
                click.echo(json.dumps(finding.fields()))
            else:
                _print_finding(finding)

    stop, retried_at, reached = start_service("text"), time.monotonic(), 0
    while True:
        try:
            if reached:
                retry = time.monotonic() - retried_at > _RETRY_SECONDS
                retried_at = time.monotonic() if retry else retried_at
                state = auditor.catch_up(since, until, retry=retry)
            if reached != state.next_hour:
                reached = state.next_hour
                click.echo(f"Audited {state.site} up to {format_time(min(reached, until))}.", err=True)
            tell_news(auditor.index, PRINTED, show, state.site, since, until)
            print_steps(challenge(), as_json)
            if webhook:
                tell_news(
                    auditor.index,
                    WEBHOOK,
                    partial(post_findings, webhook, state.site),
                    state.site,
                    since,
                    until,
                )
        except SledgerError as error:
            click.echo(f"Error: {printable(str(error))} It will be tried again.", err=True)
        if stop.wait(every):
            return 0
