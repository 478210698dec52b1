"""`sledger demo`."""

import logging
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sledger.cli.options import PATH, URL, example, json_option
from sledger.cli.output import print_json
from sledger.cli.verify import print_report
from sledger.protocol.units import hour_name

if TYPE_CHECKING:
    from sledger.audit import Report
    from sledger.demo.cheats import Cheat
    from sledger.demo.site import SimulatedSite


@click.command(epilog=example("sledger demo", "sledger demo --rpc http://127.0.0.1:8545 --machines 40"))
@click.option(
    "--out", type=PATH, default="demo-out", show_default=True, help="Gets the deployment and the bundles."
)
@click.option("--rpc", type=URL, help="Use a development chain that is running, and leave it so.")
@click.option("--machines", type=click.IntRange(1, 9999), default=4, show_default=True)
@click.option("--hours", type=click.IntRange(1, 744), default=4, show_default=True)
@json_option
def demo(out: Path, rpc: str | None, machines: int, hours: int, as_json: bool) -> int:
    """Run a simulated site, verify what it posts, then cheat in five ways and see each caught."""
    from sledger.audit import Verifier
    from sledger.bundles.layout import hour_folder
    from sledger.demo.cheats import try_cheats
    from sledger.demo.site import SITE, SimulatedSite
    from sledger.demo.stage import open_chain
    from sledger.demo.workload import GPUS, Workload

    # The custodian's warning about the offline machine is told as part of the story instead.
    logging.getLogger("sledger").setLevel(logging.ERROR)
    with open_chain(rpc, out, hours) as (chain, chain_name), tempfile.TemporaryDirectory() as scratch:
        if not as_json:
            _heading(f"A simulated site, {SITE}: {machines} x {GPUS} GPUs for {hours} h, on {chain_name}")
        site = SimulatedSite(chain, Workload(machines, hours), out, Path(scratch))
        verifier, reports = Verifier(site.deployment, chain.node.web3), []
        for hour_start in site.run():
            reports.append(verifier.folder(hour_folder(site.bundles, SITE, hour_start)))
            if not as_json:
                _print_hour(site, reports[-1])
        cheats = list(try_cheats(site))

    if as_json:
        posted = [{"hour": hour_name(report.hour_start), "outcome": report.outcome} for report in reports]
        paths = {"deployment": str(site.deployment), "bundles": str(site.bundles)}
        print_json(
            {
                "simulated": True,
                "site": SITE,
                **paths,
                "hours": posted,
                "cheats": [c._asdict() for c in cheats],
            }
        )
    else:
        _heading("\nOne record, check by check")
        print_report(reports[min(1, hours - 1)].records[0])
        _print_cheats(cheats)
        _print_next_steps(site, out, rpc)
    return 0 if all(reports) and all(cheat.caught for cheat in cheats) else 1


def _heading(text: str) -> None:
    click.secho(text, bold=True)


def _print_hour(site: "SimulatedSite", report: "Report") -> None:
    workload, hour = site.workload, (report.hour_start - site.first_hour) // 3600
    click.echo(f"  {hour_name(report.hour_start)}  posted, {report.outcome}. {report.arithmetic}")
    stories = (
        ["the custodian key was rotated, and earlier hours stay valid"]
        if hour == workload.rotation_hour
        else []
    )
    for number, record in enumerate(report.records):
        if workload.is_offline(number, hour):
            stories.append(f"{record.machine_id} was offline, so its record has no samples and bills nothing")
            continue
        if workload.is_mixed(number, hour):
            stories.append(f"{record.machine_id} served two leases at two rates")
        if workload.loses_minutes(number, hour):
            stories.append(
                f"{record.machine_id} took 57 samples, and the three minutes missed are not billed"
            )
    for story in stories:
        click.echo(f"{'':17}{story}")


def _print_cheats(cheats: list["Cheat"]) -> None:
    _heading("\nFive cheats, each on a copy")
    for cheat in cheats:
        mark = click.style("caught", fg="green") if cheat.caught else click.style("MISSED", fg="red")
        click.echo(f"  {mark}  {cheat.name}: {cheat.attempt}.\n{'':10}{cheat.finding}")


def _print_next_steps(site: "SimulatedSite", out: Path, rpc: str | None) -> None:
    from sledger.bundles.layout import hour_folder, record_file
    from sledger.demo.site import SITE
    from sledger.demo.stage import SAVED_CHAIN
    from sledger.demo.workload import machine_id
    from sledger.system.http import origin

    sledger, folder = _spelled(sys.argv[0]), hour_folder(site.bundles, SITE, site.first_hour)
    record = shlex.quote(str(folder / record_file(machine_id(0))))
    _heading("\nTry next")
    click.echo(f"  cat {record}")
    if rpc is None and not (out / SAVED_CHAIN).exists():
        click.echo(
            "  This chain ended with the demo. To verify records yourself, install Foundry's anvil and"
        )
        click.echo(f"  run `{sledger} demo` again: it then saves the chain.")
        return
    if rpc is None:
        anvil = _spelled(shutil.which("anvil") or "anvil")
        click.echo(f"  {anvil} --silent --load-state {shlex.quote(str(out / SAVED_CHAIN))} &")
    node = origin(rpc) if rpc else "http://127.0.0.1:8545"
    click.echo(f"  export SLEDGER_DEPLOYMENT={shlex.quote(str(site.deployment))} SLEDGER_RPC={node}")
    click.echo(f"  {sledger} verify {record} --calldata")
    click.echo(f"  {sledger} verify {shlex.quote(str(folder))}")
    click.echo(f"  {sledger} key list {SITE}")
    click.echo("Then change a number in the record, and verify it again.")


def _spelled(program: str) -> str:
    """A program's path as it is best typed from here."""
    path = Path(program).absolute()
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
