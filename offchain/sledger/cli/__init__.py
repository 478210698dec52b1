"""The `sledger` command. A command's module is imported when it is called, so that `--help` is quick."""

import atexit
import gc
import os
import sys
from collections import Counter, UserDict
from collections.abc import Iterator
from importlib import import_module

import click
from click.shell_completion import CompletionItem, shell_complete

from sledger.cli.output import print_error
from sledger.errors import SledgerError

# Each command's module, and the first sentence of its own help.
SECTIONS = {
    "Get started": {
        "demo": ("demo", "Run a simulated site, and see cheats caught."),
        "rehearsal": ("rehearsal", "Try everything on a local chain, with a clock that you move."),
        "keygen": ("keystores", "Make a new key, in a file that only you can read."),
        "completion": ("", "Print a script that lets your shell complete commands."),
    },
    "Check what a site has posted": {
        "verify": ("verify", "Check a record or an hour against the chain."),
        "audit": ("audit", "Check everything that a site has posted."),
        "statement": ("statement", "Work out what was earned or is owed in a period."),
        "explorer": ("explorer", "Serve an audit's results as web pages and a JSON API."),
    },
    "Meter a site": {
        "meter": ("meter", "Run the service that samples a machine every minute."),
        "probe": ("devices", "Read one device once, to check its set-up."),
        "slurm": ("devices", "Tell a site's meters who holds their GPUs under Slurm."),
        "custodian": ("custodian", "Run the service that signs and posts a site's hours."),
    },
    "Bill tenants and pay owners": {
        "contract": ("agreements", "Enter tenants' agreements: who is billed, at what rate."),
        "correct": ("agreements", "Bill closed hours again, as the agreements now say."),
        "invoice": ("invoice", "Draft, issue, check and pay a period's invoices."),
        "owner": ("owner", "List who owns each machine, and sell a share."),
        "settlement": ("settlement", "Set a site's terms, pay for its days, and withdraw."),
        "books": ("books", "Export receivables, payments, payouts or the journal."),
        "allocations": ("allocations", "Report exactly what each tenant had reserved, and price it."),
        "collector": ("collector", "Run the service that follows a cluster's allocations."),
    },
    "Govern sites": {
        "site": ("governance", "Set a site up, approve its meters, or show it."),
        "machine": ("governance", "Enrol, move and retire machines, and log their status."),
        "key": ("governance", "List, rotate, suspend and revoke custodian keys."),
        "ownership": ("governance", "Hand governance to another account, in two steps."),
    },
    "Rent GPUs": {
        "gpus": ("rent", "Show the GPUs that can be booked now, cheapest first."),
        "rent": ("rent", "Lease GPUs from a provider, and open a shell on them."),
        "extend": ("rent", "Add time to a running lease, and keep its workspace."),
        "shell": ("workspace", "Open a shell in a booking's workspace."),
        "copy": ("workspace", "Copy files and folders into a workspace, or out of it."),
        "forward": ("workspace", "Reach a workspace's ports from this computer."),
        "ssh": ("workspace", "Let your own ssh, rsync and editor into a workspace."),
        "job": ("workspace", "Run a command with its files, with nobody watching."),
        "token": ("tokens", "Let a script into one booking, with no passkey."),
        "passkey": ("access", "Manage the passkeys that a wallet signs in with."),
        "access": ("access", "Choose who may open a shell in a booking's workspace."),
        "vault": ("market", "Put money into the market, and take it out."),
        "lease": ("bookings", "Lease GPUs by the second."),
        "rental": ("bookings", "Rent GPUs for a term, and pay hour by hour."),
    },
    "Offer GPUs for rent": {
        "bond": ("market", "Manage the bond for a site's bookings, and vouch for its keys."),
        "offer": ("market", "Offer GPUs at a price, and see what is on offer."),
        "node": ("node", "Run the service that sells a provider's GPUs."),
        "qemu": ("qemu", "Start and stop workspaces, as QEMU virtual machines."),
        "market": ("market", "Show the market's terms and prices, or run its keeper."),
    },
}


class LazyCommands(UserDict[str, click.Command]):
    """A group's commands. Each of `modules` is imported from that module of this package when it is used."""

    def __init__(self, modules: dict[str, str]) -> None:
        super().__init__()
        self._modules = modules

    def __missing__(self, name: str) -> click.Command:
        command: click.Command = getattr(import_module(f"{__name__}.{self._modules[name]}"), name)
        return command

    def __contains__(self, name: object) -> bool:
        return name in self._modules or name in self.data

    def __iter__(self) -> Iterator[str]:
        return iter([*self._modules, *self.data])

    def __len__(self) -> int:
        return len(self._modules) + len(self.data)


def refuse_repeated_options(context: click.Context, arguments: list[str]) -> None:
    """Of an option that takes one value, click would keep the last. Subcommands are checked too."""
    command = context.command
    _, rest, given = command.make_parser(context).parse_args(list(arguments))
    for option, times in Counter(given).items():
        if times > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            message = f"{option.opts[0]} takes one value, and was given {times} times. Give it once."
            raise click.UsageError(message, context)
    if rest and isinstance(command, click.Group) and (child := command.get_command(context, rest[0])):
        refuse_repeated_options(click.Context(child, context, rest[0]), rest[1:])


class _Root(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            refuse_repeated_options(ctx, args)
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:<11}", summary) for name, (_, summary) in commands.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        # A group's own way would import every command that matches, for its summary.
        names = [
            CompletionItem(name, help=summary)
            for name, (_, summary) in sorted(_COMMANDS.items())
            if name.startswith(incomplete)
        ]
        return names + click.Command.shell_complete(self, ctx, incomplete)


_COMMANDS = {name: entry for commands in SECTIONS.values() for name, entry in commands.items()}


@click.group(
    cls=_Root,
    commands=LazyCommands({name: module for name, (module, _) in _COMMANDS.items() if module}),
    epilog="\b\nExample:\n  sledger demo",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="sledger")
def sledger() -> None:
    """Provable GPU rent: signed hourly records, anchored on an EVM chain.

    The exit status is 0 on success, 1 if a check failed, and 2 if the input was wrong or something could not
    be reached.
    """


@sledger.command(
    epilog="\b\nExample:\n  sledger completion bash > ~/.local/share/bash-completion/completions/sledger"
)
@click.argument("shell", type=click.Choice(["bash", "fish", "zsh"], case_sensitive=False))
def completion(shell: str) -> int:
    """Print a script that lets your shell complete commands."""
    return shell_complete(sledger, {}, "sledger", "_SLEDGER_COMPLETE", f"{shell}_source")


def main() -> None:
    # Or else Python spends a tenth of a second looking for garbage as it exits.
    atexit.register(gc.freeze)
    # Or else the next file or socket would take a closed stream's number, and get its output.
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
    # Only a failed check may exit with 1, which is also what click and Python use for any error.
    try:
        sys.exit(sledger(prog_name="sledger", standalone_mode=False) or 0)
    except SystemExit as ending:
        # click answers a closed pipe so.
        if not isinstance(ending.__context__, BrokenPipeError):
            raise
    except click.ClickException as error:
        error.show()
        if isinstance(error, click.MissingParameter) and error.param and error.param.envvar:
            click.echo(f"Give it, or set {error.param.envvar}.", err=True)
            if os.path.exists("deployment.json") and os.path.exists("activate"):  # noqa: PTH110
                click.echo("This folder is a rehearsal, so run: source ./activate", err=True)
    except click.Abort:
        click.echo("Stopped.", err=True)
    except (SledgerError, OSError) as error:
        print_error(str(error))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    sys.exit(2)
