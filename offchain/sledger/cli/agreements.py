"""`sledger contract` for the agreements that a custodian bills by, and `sledger correct` for closed hours."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from sledger.billing.agreements import agreement_ref, amend_agreement, enter_agreement, read_agreements
from sledger.cli.options import (
    ADDRESS,
    HOUR,
    ID,
    PATH,
    RATE,
    SHARE,
    example,
    group_with_example,
    json_option,
    range_options,
    stack,
)
from sledger.cli.output import confirm, print_fields, print_json, print_list, print_table, warn
from sledger.cli.services import clock_option, config_option, open_clock
from sledger.custodian import corrections
from sledger.custodian.config import CustodianConfig
from sledger.custodian.restating import Difference, Restater, public_reason
from sledger.custodian.status import closed_hours, open_chain, open_database
from sledger.protocol import units
from sledger.protocol.fields import to_hex
from sledger.protocol.units import YEAR_10000, count, dollars, format_time, hour_name, hour_of, money
from sledger.system.config import read_toml
from sledger.system.secrets import read_secret

_yes_option = click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
_terms_options = stack(
    click.option(
        "--minimum-gpus", type=click.IntRange(0), help="The tenant pays for at least this many GPUs."
    ),
    click.option("--tax", "tax_ppm", type=SHARE, help="The percentage of tax on its invoices."),
    click.option("--party", help="The tenant's name and postal address, for its invoices."),
    click.option(
        "--due-days", type=click.IntRange(0), help="How many days the tenant has to pay. It starts as 30."
    ),
    click.option("--refund-to", type=ADDRESS, help="The address to which the tenant's refunds go."),
    click.option(
        "--machine",
        "machines",
        type=ID,
        multiple=True,
        help="A machine whose owners are paid the minimum if the tenant uses nothing. Repeatable.",
    ),
    _yes_option,
    config_option,
    clock_option,
    json_option,
)


@group_with_example("sledger contract list --config custodian.toml")
def contract() -> None:
    """Enter tenants' agreements: who is billed, at what rate."""


@contract.command(
    epilog=example(
        "sledger contract add agreement.pdf --account research --rate 0.90 --config custodian.toml"
    )
)
@click.argument("document", type=PATH)
@click.option(
    "--account",
    "accounts",
    multiple=True,
    required=True,
    help="An account's name in the scheduler. Repeatable.",
)
@click.option("--rate", type=RATE, required=True, help="Dollars per GPU-hour.")
@click.option("--from", "start", type=HOUR, help="The first hour billed. By default, the current hour.")
@click.option("--until", "end", type=HOUR, help="The first hour no longer billed.")
@click.option("--name", help="A name for your own use. By default, the file's name.")
@_terms_options
def add(
    document: Path,
    accounts: Sequence[str],
    start: int | None,
    name: str | None,
    yes: bool,
    config: Path,
    clock_file: Path | None,
    as_json: bool,
    **terms: Any,
) -> None:
    """Enter a tenant's agreement, so that its scheduler accounts are billed.

    DOCUMENT is the signed agreement, in any format. The command prints a secret salt, with which the tenant
    finds its records. If the agreement starts in the past, it offers to bill the closed hours again.
    """
    settings = read_toml(CustodianConfig, config)
    now = open_clock(clock_file, settings.deployment).now()
    name, start = name or document.stem, start or hour_of(now)
    _confirm_rate(settings, terms["rate"], yes)
    holder_key = read_secret(settings.holder_key_file)
    ref, salt = enter_agreement(
        settings.contracts, holder_key, document, name, accounts, start=start, **terms
    )
    print_fields(
        {"name": name, "start": format_time(start), "tenantRef": to_hex(ref), "salt": to_hex(salt)}, as_json
    )
    if not as_json:
        click.echo(
            "Give the salt to the tenant alone. With it and the document, they can find their records.\n"
            f"The custodian bills it from {hour_name(start)} on. To bill earlier hours, move that with "
            "`sledger contract change --start`.\n"
            "When a period is over, draft its invoices with `sledger invoice draft`."
        )
    _offer_correction(config, closed_hours(settings, start, terms["end"], now), ask=not (yes or as_json))


@contract.command(
    epilog=example(
        "sledger contract change agreement --rate 0.80 --from 2027-01-01T00 --config custodian.toml",
        "sledger contract change agreement --party Example --refund-to 0xTENANT --config custodian.toml",
    )
)
@click.argument("name")
@click.option("--rate", type=RATE, help="Dollars per GPU-hour.")
@click.option(
    "--from", "since", type=HOUR, help="The first hour of the new rate, minimum or tax. By default, the next."
)
@click.option("--until", type=HOUR, help="The hour from which the earlier terms apply again.")
@click.option("--start", type=HOUR, help="Change the hour in which the agreement itself begins.")
@_terms_options
def change(
    name: str,
    since: int | None,
    until: int | None,
    yes: bool,
    config: Path,
    clock_file: Path | None,
    as_json: bool,
    **terms: Any,
) -> None:
    """Change an agreement's terms. Its salt and its tenantRef stay.

    If the change reaches into the past, the command offers to bill the closed hours again.
    """
    settings = read_toml(CustodianConfig, config)
    now, before = open_clock(clock_file, settings.deployment).now(), read_agreements(settings.contracts)
    dated = {
        key: value for key in ("rate", "minimum_gpus", "tax_ppm") if (value := terms.pop(key)) is not None
    }
    if not dated and (since or until or all(each in (None, ()) for each in terms.values())):
        raise click.UsageError(
            "Say what to change. --from and --until go with --rate, --minimum-gpus or --tax."
        )
    if "rate" in dated:
        _confirm_rate(settings, dated["rate"], yes)
    span = {"start": since or hour_of(now) + units.HOUR, "end": until}
    agreement = amend_agreement(settings.contracts, name, span | dated if dated else None, **terms)
    rows = [
        {
            "from": format_time(each.start),
            "until": format_time(each.end) if each.end < YEAR_10000 else None,
            "rateUsd": dollars(each.rate_usdc_per_gpu_hour),
            "minimumGpus": each.minimum_gpus,
        }
        for each in agreement.spans()
    ]
    print_list("terms", rows, as_json)
    old = next(each for each in before.contract if each.name == name)
    if dated.keys() - {"rate"} and (since or now) < hour_of(now):
        warn("If those hours are invoiced already, draft their period again to get a credit or debit note.")
    if old.refund_to not in (None, agreement.refund_to):
        warn(
            "If the tenant has had an invoice, also run `sledger invoice refund-to` to redirect its refunds."
        )
    _offer_correction(
        config, closed_hours(settings, *old.repriced_by(agreement), now), ask=not (yes or as_json)
    )


@contract.command(epilog=example("sledger contract end agreement 2027-01-01T00 --config custodian.toml"))
@click.argument("name")
@click.argument("hour", type=HOUR)
@config_option
@clock_option
def end(name: str, hour: int, config: Path, clock_file: Path | None) -> None:
    """End an agreement, or move its end. HOUR is the first hour that is not billed."""
    settings = read_toml(CustodianConfig, config)
    before = read_agreements(settings.contracts)
    agreement = amend_agreement(settings.contracts, name, end=hour)
    click.echo(f"{name} is billed until {format_time(hour)}.")
    old = next(each for each in before.contract if each.name == name)
    now = open_clock(clock_file, settings.deployment).now()
    _offer_correction(config, closed_hours(settings, *old.repriced_by(agreement), now), ask=False)


@contract.command("list", epilog=example("sledger contract list --config custodian.toml"))
@config_option
@clock_option
@json_option
def list_contracts(config: Path, clock_file: Path | None, as_json: bool) -> None:
    """Check the file of agreements and show their present terms, without the salts."""
    settings = read_toml(CustodianConfig, config)
    now, rows = hour_of(open_clock(clock_file, settings.deployment).now()), []
    for agreement in read_agreements(settings.contracts).contract:
        hour = min(max(now, agreement.start), (agreement.end or YEAR_10000) - units.HOUR)
        rows.append(
            {
                "name": agreement.name,
                "rateUsd": str(dollars(agreement.at(hour, "rate"))),
                "start": format_time(agreement.start),
                "end": agreement.end and format_time(agreement.end),
                "tenantRef": to_hex(agreement.tenant_ref),
                "minimumGpus": agreement.at(hour, "minimum_gpus"),
                "party": agreement.party or None,
            }
        )
    print_list("contracts", rows, as_json)


@contract.command(epilog=example("sledger contract ref agreement.pdf --salt-file salt.txt"))
@click.argument("document", type=PATH)
@click.option("--salt-file", type=PATH, required=True, help="A file with the salt that the site gave you.")
@json_option
def ref(document: Path, salt_file: Path, as_json: bool) -> None:
    """Work out your tenantRef, the hash that stands for your agreement in the records. For tenants."""
    print_fields({"tenantRef": to_hex(agreement_ref(document, read_secret(salt_file)))}, as_json)


def _confirm_rate(settings: CustodianConfig, rate: int, yes: bool) -> None:
    usual = (
        read_agreements(settings.contracts).usual_rates_unlike(rate) if settings.contracts.exists() else None
    )
    if usual:
        others = " to ".join(dict.fromkeys(map(money, usual)))
        confirm(f"{money(rate)} a GPU-hour is far from this site's other rates, {others}. Is it right?", yes)


def _offer_correction(config: Path, hours: range, *, ask: bool) -> None:
    if not hours:
        return
    span = f"--from {hour_name(hours.start)} --until {hour_name(hours.stop)}"
    click.echo(
        f"This changes {count(len(hours), 'closed hour')}, {hour_name(hours.start)} to "
        f"{hour_name(hours[-1])}. To bill them as the agreement now says, run:\n"
        f"  sledger correct {span} --config {shlex.quote(str(config))}",
        err=True,
    )
    if ask and sys.stdin.isatty() and click.confirm("Show that correction now?", default=True, err=True):
        _correct(config, hours.start, hours.stop, None, yes=False, dry_run=False, as_json=False)


@click.command(
    epilog=example(
        "sledger correct --month 2026-09 --config custodian.toml",
        "sledger correct --day 2026-09-27 --reason 'The rate was mistyped' --yes --config custodian.toml",
    )
)
@range_options
@click.option("--reason", help="Why, in up to 200 characters. It is public forever, so name nobody.")
@_yes_option
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@config_option
@json_option
def correct(config: Path, since: int, until: int, reason: str | None, **flags: bool) -> None:
    """Bill closed hours again, as the agreements now say.

    Fix the agreement first, with `sledger contract`. This command then shows what would change for each
    tenant, asks you to confirm, and has the running custodian post the corrections. It also bills hours again
    that became void when a key was revoked.
    """
    if (since, until) == (0, YEAR_10000):
        raise click.UsageError("Say which hours, with --month, --day, or --from and --until.")
    _correct(config, since, until, reason, **flags)


def _correct(
    config: Path, since: int, until: int, reason: str | None, *, yes: bool, dry_run: bool, as_json: bool
) -> None:
    settings = read_toml(CustodianConfig, config)
    agreements, contracts = read_agreements(settings.contracts), open_chain(settings)
    reason = public_reason(reason, agreements)
    with closing(open_database(settings, contracts.domain, to_change=True)) as database:
        corrections.require_none_waiting(database, contracts, settings.site)
        restater = Restater(contracts, settings.archive(contracts.domain), settings.site, since, until)
        difference = Difference.of(restater.restate(agreements, reason))
        rows = difference.rows(agreements)
        if not as_json and difference.corrections:
            print_table(rows)
        if restater.unseen:
            unseen = count(len(restater.unseen), "void machine-hour")
            click.echo(
                f"{unseen} cannot be restated, since the custodian has no samples of that time.", err=True
            )
        posts, is_posted = bool(difference.corrections) and not dry_run, False
        if posts:
            confirm(f"That takes {count(difference.corrections, 'correction')}. Post them?", yes)
            corrections.queue(database, restater.restate(agreements, reason))
            is_posted = corrections.wait_until_posted(database, contracts, settings.site)
    if as_json:
        print_json(
            {"corrections": difference.corrections, "tenants": rows, "queued": posts, "posted": is_posted}
        )
    elif not difference.corrections:
        click.echo("Nothing to correct: the posted hours bill what the agreements say.")
    elif is_posted:
        click.echo(f"Posted {count(difference.corrections, 'correction')}.")
    elif posts:
        click.echo(
            "They are queued, and the custodian posts them when it runs. See `sledger custodian status`."
        )
