"""`sledger site setup` and `sledger site approve`."""

import shlex
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from sledger.chain.contracts import Contracts
from sledger.cli.chain import Command, sends, site_argument
from sledger.cli.options import ADDRESS, HOST_PORT, PATH, URL, Parsed, example, one_of
from sledger.cli.output import confirm, warn
from sledger.custodian.config import CustodianConfig
from sledger.custodian.invitations import TOKEN_DAYS, Invitations
from sledger.custodian.setup import listing, open_custodian, trusted_ca
from sledger.errors import InputError
from sledger.governance import hardware
from sledger.governance.machines_file import read_machines_file
from sledger.governance.sending import Plan
from sledger.system.config import read_toml
from sledger.system.typed import parse_url

_REHEARSAL_URL = "https://127.0.0.1:8710"
# For each holder source, the key that says where it is read, and whether that must be given.
_HOLDERS_AT = {
    "file": ("file", False),
    "slurm": ("url", True),
    "kubernetes": ("url", False),
    "market": ("rpc", True),
    "simulated": ("", False),
}
_MOST_NAMED = 10
_UNLISTED = "sledger.unlisted"

_config_option = click.option(
    "--config", type=PATH, default="custodian.toml", show_default=True, help="The custodian's TOML file."
)


def _parse_own_url(text: str) -> str:
    parts = urlsplit(parse_url(text.strip()))
    if parts.scheme != "https" or parts.username or parts.path.strip("/") or parts.query:
        raise ValueError("write it as https://HOST:PORT, like https://custodian.example.com:8710")
    return f"https://{parts.netloc}"


def _then_say(next_step: Callable[..., str]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        @wraps(command)
        def ending(**options: Any) -> None:
            command(**options)
            if not options["as_json"]:
                click.echo(next_step(**options))

        return ending

    return decorate


def _after_setup(config: Path, safe_file: Path | None, **_: object) -> str:
    is_waiting = safe_file and click.get_current_context().meta[_UNLISTED]
    when = "Once the Safe has listed the site," if is_waiting else "Next,"
    return (
        f"{when} start the custodian: sledger custodian run --config {shlex.quote(str(config))}\n"
        f"Then give each machine its token from {config.with_name('tokens')}/, and run there: "
        "sledger meter join TOKEN"
    )


@click.command(
    epilog=example(
        "sledger site setup IAD-4 machines.csv --url https://custodian.example.com:8710 --holders kubernetes"
        " --safe-file add.json"
    )
)
@site_argument
@click.argument("file", type=PATH)
@click.option(
    "--url",
    type=Parsed("url", _parse_own_url),
    help=f"Where meters reach the custodian. Only a rehearsal has a default, {_REHEARSAL_URL}.",
)
@click.option(
    "--holders", type=one_of(*_HOLDERS_AT), required=True, help="How a meter learns who holds each GPU."
)
@click.option(
    "--holders-at",
    metavar="URL|PATH",
    help="Where it reads that: the file, the Slurm relay, the exporter, or an RPC endpoint for the market.",
)
@click.option(
    "--operator", type=ADDRESS, help="Who logs status and may suspend the key. By default, governance."
)
@_config_option
@click.option("--listen", type=HOST_PORT, help="Where the custodian listens, if that is not --url.")
@click.option("--monitor", type=HOST_PORT, help="Where it serves /metrics. By default, 127.0.0.1:8711.")
@click.option("--data", type=PATH, help="Keep its database and its bundles under this folder.")
@click.option("--kubo", type=URL, help="Also publish its bundles on IPFS, through this Kubo API.")
@click.option("--ca-file", type=PATH, help="The private issuer of a certificate that you put in [tls].")
@_then_say(_after_setup)
@sends
def setup(
    contracts: Contracts,
    site: str,
    file: Path,
    url: str | None,
    holders: str,
    holders_at: str | None,
    operator: str | None,
    config: Path,
    data: Path | None,
    ca_file: Path | None,
    **given: str | None,
) -> Plan:
    """Set a site up from the spreadsheet of its machines. Run it on the custodian's host.

    It makes the custodian's configuration, key and certificate, writes a one-time token for each machine, and
    has governance list the site. FILE is a CSV file with the columns machine_id, gpus, model and serials.

    You can run it again, to finish after an interruption or to invite machines that you have added.
    """
    context, is_rehearsal = click.get_current_context(), bool(contracts.deployment.clock_file)
    if url is None and not is_rehearsal:
        raise click.UsageError("Give --url, the address at which meters will reach the custodian.")
    if holders == "simulated" and not contracts.node.is_development:
        raise click.UsageError("--holders simulated is only for a rehearsal. Choose a real source.")
    url, source = url or _REHEARSAL_URL, _holder_source(holders, holders_at)
    rows, _ = read_machines_file(file, site, needs_keys=False)
    settings = {key: value for key, value in given.items() if value}
    if data:
        settings |= {"data": str(data.absolute() / "data"), "bundles": str(data.absolute() / "bundles")}

    custodian = open_custodian(
        config, site, context.params["deployment"], context.params["rpc"], url, settings
    )
    ca = trusted_ca(custodian, config, url, ca_file)
    plan, key = listing(contracts.registry, custodian, operator)
    enrolled = {} if plan.actions else contracts.registry.machines(site)
    invitations = Invitations(custodian)
    invited = [
        row
        for row in rows
        if invitations.joined_key(row) or not (row.meter_key or row.machine_id in enrolled)
    ]
    for warning in invitations.invite(invited, url, ca, source, config.with_name("tokens")):
        warn(warning)
    waiting = sum(not invitations.joined_key(row) for row in invited)
    context.meta[_UNLISTED] = bool(plan.actions)
    click.echo(f"{config} sets up the custodian of {site}. Its key is {key}.", err=True)
    click.echo(
        f"Machines that have yet to join: {waiting}. A token works once, within {TOKEN_DAYS} days.", err=True
    )
    if is_rehearsal:
        # It loads an EVM, for which a real site should not wait.
        from sledger.demo.chain import DevChain

        DevChain(contracts.node).fund(key)
    elif not contracts.node.balance(key):
        click.echo(f"Send some of the chain's coin to {key}, to pay for the custodian's posts.", err=True)
    return plan


def _holder_source(source: str, at: str | None) -> dict[str, str]:
    key, is_needed = _HOLDERS_AT[source]
    if (is_needed and not at) or (at and not key):
        raise click.UsageError(f"--holders {source} {'takes no' if at else 'needs'} --holders-at.")
    if source == "file":
        return {"source": source, key: at or "holders.json"}
    return {"source": source, **({key: URL(at)} if at else {})}


def _after_approval(safe_file: Path | None, **_: object) -> str:
    when = "Once the Safe has enrolled them, the" if safe_file else "The"
    return (
        f"{when} meters start by themselves at the top of the next hour.\n"
        "Next, say who is billed at what rate: sledger contract add --help"
    )


@click.command(epilog=example("sledger site approve IAD-4 machines.csv --safe-file enrol.json"))
@site_argument
@click.argument("file", type=PATH)
@_config_option
@click.option("--yes", is_flag=True, help="Approve without being asked.")
@_then_say(_after_approval)
@sends
def approve(contracts: Contracts, site: str, file: Path, config: Path, yes: bool) -> Plan:
    """Enrol the machines whose meters have joined. For governance.

    It lists each meter's key first. Compare those with what `sledger meter join` printed on the machines,
    because whoever holds a meter's key can invent its usage. Run it again for machines that join later.
    """
    custodian = read_toml(CustodianConfig, config)
    if custodian.site != site:
        raise InputError(f"{config}: site: it is {custodian.site}. Give the --config of {site}.")
    rows, owners = read_machines_file(file, site, needs_keys=False)
    invitations, enrolled = Invitations(custodian), contracts.registry.machines(site)
    new = [
        row._replace(meter_key=row.meter_key or invitations.joined_key(row) or "")
        for row in rows
        if row.machine_id not in enrolled
    ]
    joined, absent = [row for row in new if row.meter_key], [r.machine_id for r in new if not r.meter_key]
    if absent:
        names = " ".join(absent[:_MOST_NAMED]) + (" and others" if len(absent) > _MOST_NAMED else "")
        missing = f"These machines have not joined yet: {names}."
        if not joined:
            raise InputError(
                f"{missing} Run `sledger meter join` on each, mend any fault that it reports, and try again."
            )
        warn(f"{missing} Run this command again when they have.")
    if not joined:
        return Plan([], contracts.registry.owner())
    shares = {row.machine_id: owners[row.machine_id] for row in joined if row.machine_id in owners}
    plan = hardware.enrol(contracts, site, joined, shares, warn)
    for row in joined:
        click.echo(f"  {row.machine_id}  {row.gpus} x {row.model}  {row.meter_key}", err=True)
    confirm("Is each key the one that its machine printed?", yes)
    return plan
