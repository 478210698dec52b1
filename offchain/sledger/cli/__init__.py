"""The `sledger` command. Commands import what they need when they run, so that `--help` is quick."""

import sys

import click

from sledger.cli.allocations import allocations
from sledger.cli.audit import audit
from sledger.cli.completion import completion
from sledger.cli.contract import contract
from sledger.cli.custodian import custodian
from sledger.cli.demo import demo
from sledger.cli.explorer import explorer
from sledger.cli.key import key
from sledger.cli.keygen import keygen
from sledger.cli.machine import machine
from sledger.cli.market.bond import bond
from sledger.cli.market.general import market
from sledger.cli.market.lease import lease
from sledger.cli.market.offer import offer
from sledger.cli.market.rental import rental
from sledger.cli.market.vault import vault
from sledger.cli.meter import meter
from sledger.cli.node import node
from sledger.cli.options import group_with_example
from sledger.cli.output import printable
from sledger.cli.probe import probe
from sledger.cli.qemu import qemu
from sledger.cli.renting.access import access
from sledger.cli.renting.passkey import passkey
from sledger.cli.renting.rent import rent
from sledger.cli.renting.shell import gpus, shell
from sledger.cli.settlement import settlement
from sledger.cli.site import ownership, site
from sledger.cli.slurm import slurm
from sledger.cli.statement import statement
from sledger.cli.verify import verify
from sledger.errors import SledgerError


class _ByExtra(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for extra, commands in COMMANDS.items():
            with formatter.section(f"With sledger[{extra}]" if extra else "With no extra"):
                formatter.write_dl([(f"{each.name:<11}", each.get_short_help_str(200)) for each in commands])


@group_with_example("sledger demo", cls=_ByExtra, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sledger")
def sledger() -> None:
    """Provable GPU rent: signed hourly records, anchored on an EVM chain.

    Exit status 0 is good, 1 is a check that failed, and 2 is bad input or something out of reach.
    """


# By the extra that installs what they import.
COMMANDS = {
    "demo": (demo,),
    "verify": (key, keygen, machine, ownership, settlement, site, verify),
    "audit": (audit, bond, lease, market, offer, rental, statement, vault),
    "explorer": (explorer,),
    "meter": (meter, probe),
    "custodian": (contract, custodian, slurm),
    "renter": (access, gpus, passkey, rent, shell),
    "provider": (node,),
    "allocations": (allocations,),
    None: (completion, qemu),
}
sledger.commands = {str(each.name): each for commands in COMMANDS.values() for each in commands}


def main() -> None:
    # Only a failed check may exit with 1, which is also what click and Python use for any error.
    try:
        sys.exit(sledger(prog_name="sledger", standalone_mode=False) or 0)
    except SystemExit as ending:
        # click answers a closed pipe so.
        if not isinstance(ending.__context__, BrokenPipeError):
            raise
    except click.ClickException as error:
        error.show()
    except click.Abort:
        click.echo("Stopped.", err=True)
    except (SledgerError, OSError) as error:
        for line in str(error).splitlines():
            click.echo(f"Error: {printable(line)}", err=True)
    except ModuleNotFoundError as error:
        click.echo(f"Error: {error.name} is not installed. Run: pip install 'sledger[{_extra()}]'", err=True)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    sys.exit(2)


def _extra() -> str:
    asked = sledger.commands.get(sys.argv[1])
    return next((extra for extra, commands in COMMANDS.items() if extra and asked in commands), "all")
