"""`sledger audit`, and what the other commands that audit a site share with it."""

import io
import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from decimal import Decimal
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import click

from sledger.audit import Finding, SiteAudit
from sledger.audit.auditor import LOG_CALLS, Auditor
from sledger.audit.findings import PRINTED, WEBHOOK, post_findings, tell_news
from sledger.audit.index import SiteState
from sledger.audit.site import open_auditor
from sledger.bundles.sources import Source
from sledger.chain.contracts import Chain
from sledger.chain.fees import MAX_FEE_GWEI
from sledger.cli.chain import open_wallet, print_steps
from sledger.cli.options import (
    ID,
    PATH,
    URL,
    F,
    example,
    fee_option,
    from_environment,
    json_option,
    password_option,
    range_options,
    source_options,
    stack,
)
from sledger.cli.output import EXIT, print_check
from sledger.cli.services import start_service
from sledger.errors import SledgerError
from sledger.market.challenger import Challenger
from sledger.market.parties import Step
from sledger.protocol.units import HOUR, count, format_time, hour_name
from sledger.system.processes import collect_rarely
from sledger.system.service import Tasks

_MOST_SHOWN = 20


def index_options(command: F) -> F:
    text = "Keep what is verified in this file or PostgreSQL database, and resume from it."
    return stack(
        from_environment("--index", click.STRING, text),
        from_environment(
            "--index-key",
            PATH,
            "The key file that detects changes to the index. By default, one in your settings folder.",
        ),
    )(command)


def log_calls_option(default: int) -> Callable[[F], F]:
    return click.option(
        "--log-calls",
        type=click.IntRange(0),
        default=default,
        show_default=True,
        help="The most RPC calls to spend on events, which give serial numbers, inspections and payers.",
    )


def audit_options(log_calls: int) -> Callable[[F], F]:
    return stack(
        source_options,
        index_options,
        click.option(
            "--models", type=PATH, help="A file of thresholds for each GPU model, to replace Sledger's."
        ),
        click.option(
            "--jobs", type=click.IntRange(1, 256), help="How many processes. By default, one for each core."
        ),
        log_calls_option(log_calls),
    )


def open_audit(
    site: str, deployment: Path, rpc: Chain, jobs: int | None, source: Source | None = None, **options: Any
) -> AbstractContextManager[Auditor]:
    collect_rarely()
    return open_auditor(site, deployment, rpc, source, jobs=jobs or os.cpu_count() or 1, **options)


def run_audit(auditor: Auditor, since: int, until: int, *, again: bool = False) -> SiteAudit:
    return SiteAudit(auditor, audit_with_progress(auditor, since, until, again), since, until)


def audit_with_progress(
    auditor: Auditor, since: int, until: int, again: bool = False, *, resumes: bool = False
) -> SiteState:
    shown = sys.stderr if sys.stderr.isatty() else io.StringIO()
    with click.progressbar(range(1), label="Auditing bundles", show_pos=True, file=shown) as bar:

        def progress(_: int, total: int) -> None:
            bar.length = total
            bar.update(1)

        return auditor.audit(since, until, progress, again=again, resumes=resumes)


@click.command(
    epilog=example(
        "sledger audit IAD-4 --month 2026-09 --bundles http://127.0.0.1:8080",
        "sledger audit IAD-4 --kubo http://127.0.0.1:5001 --index index.db --follow",
    )
)
@click.argument("site", type=ID)
@range_options
@audit_options(LOG_CALLS)
@click.option(
    "--quick", is_flag=True, help="Skip the samples and CIDs. This is faster, but misses invented minutes."
)
@click.option("--again", is_flag=True, help="Check everything again, even what the index already holds.")
@click.option("--follow", is_flag=True, help="Keep running, and audit each new post as it arrives.")
@click.option(
    "--every",
    type=click.FloatRange(0.1, 86_400),
    default=60,
    metavar="SECONDS",
    help="How often --follow looks for new posts.",
)
@from_environment("--webhook", URL, "POST each new finding here, as JSON.")
@click.option(
    "--challenge",
    "keystore",
    type=PATH,
    help="Slash the site's bond for each fault that can be proved, and pay the gas from this keystore.",
)
@password_option
@fee_option(MAX_FEE_GWEI)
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
    max_fee_gwei: Decimal,
    as_json: bool,
    **options: Any,
) -> int:
    """Check everything that a site has posted.

    Give a range to check only those hours. It needs no key. Exits with 0 if nothing failed, 1 if something
    did, and 2 if something could not be checked.
    """
    with open_audit(site, **options) as auditor:
        challenge: Callable[[], Iterable[Step]] = list
        if keystore:
            wallet = open_wallet(auditor.contracts, keystore, password_file, max_fee_gwei)
            challenger = Challenger(auditor.contracts, wallet, site, auditor.source)
            challenge = partial(challenger.round, auditor.index, since, until)

        def tell(channel: str, listener: Callable[[list[Finding]], None]) -> None:
            tell_news(auditor.index, channel, listener, site, since, until)

        def call_webhook() -> None:
            if webhook:
                tell(WEBHOOK, partial(post_findings, webhook, site))

        def pass_on() -> None:
            tell(PRINTED, partial(_print_news, as_json))
            print_steps(challenge(), as_json)
            call_webhook()

        if follow:
            audit_with_progress(auditor, since, until, again, resumes=True)
            auditor.contracts.node.be_brief()
            return _follow(auditor, since, until, every, pass_on)
        found = run_audit(auditor, since, until, again=again)
        if as_json:
            _print_json(found, {"challenges": [step._asdict() for step in challenge()]} if keystore else {})
        else:
            print_audit(found)
            print_steps(challenge(), as_json)
        try:
            call_webhook()
        except SledgerError as error:
            click.echo(f"Error: {error}", err=True)
            return EXIT[found.outcome] or 2
    return EXIT[found.outcome]


def _print_json(audit: SiteAudit, more: dict[str, object]) -> None:
    head = {
        "site": audit.site,
        "outcome": audit.outcome,
        "valid": {"valid": True, "invalid": False}.get(audit.outcome),
        "quick": audit.quick,
        "from": format_time(audit.since),
        "until": format_time(audit.until),
        **{
            name: getattr(audit, name)
            for name in ("hours", "records", "supplements", "corrections", "levels")
        },
        **more,
    }
    # A line at a time, since a year's findings need not fit in memory.
    click.echo(json.dumps(head, indent=2).removesuffix("\n}") + ',\n  "findings": [', nl=False)
    for number, finding in enumerate(audit.findings()):
        click.echo(f"{',' if number else ''}\n    {json.dumps(finding.fields())}", nl=False)
    click.echo("\n  ]\n}")


def print_audit(audit: SiteAudit) -> None:
    click.secho(f"{audit.site}, {hour_name(audit.since)} to {hour_name(audit.until - HOUR)} UTC", bold=True)
    for (level, cause), alike in groupby(
        audit.groups(), lambda group: (group.latest.level, group.latest.cause)
    ):
        for latest, times, first_hour in islice(alike, _MOST_SHOWN):
            since = f" since {hour_name(first_hour)}" if first_hour else ""
            print_check(cause, level, f"{latest}" + f" ({times:,} times{since})" * (times > 1))
        if rest := sum(1 for _ in alike):
            click.echo(f"  and {count(rest, 'more machine')} with this cause, which --json lists")
    verified = f"{count(audit.records, 'record')} and {count(audit.supplements, 'supplement')}"
    corrected = f", and {count(audit.corrections, 'correction')}" if audit.corrections else ""
    click.echo(f"Verified {verified} in {count(audit.hours, 'hour')}{corrected}.")
    caveat = ", without the checks of samples and CIDs" if audit.quick and audit else ""
    if audit.is_unfinished:
        click.echo(f"The hours from {format_time(audit.until)} on are not posted yet, and were not audited.")
        caveat += ", as far as it is posted" if audit else ""
    click.secho(audit.outcome.upper() + caveat, bold=True, fg="green" if audit else "red")


def _print_news(as_json: bool, findings: list[Finding]) -> None:
    for finding in findings:
        if as_json:
            click.echo(json.dumps(finding.fields()))
        else:
            print_check(finding.cause, finding.level, str(finding))


def _follow(auditor: Auditor, since: int, until: int, every: float, pass_on: Callable[[], None]) -> int:
    reached = 0

    def look() -> None:
        nonlocal reached
        if reached != (next_hour := auditor.catch_up(since, until).next_hour):
            reached = next_hour
            click.echo(f"Audited {auditor.site} up to {format_time(min(reached, until))}.", err=True)
        pass_on()

    Tasks(start_service("text")).repeat("audit", look, every)
    return 0
