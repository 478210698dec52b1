"""What the commands that read the chain or send transactions share."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any

import click
from web3.types import TxReceipt

from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.cli.keystores import unlock
from sledger.cli.options import ADDRESS, ID, PATH, chain_options, json_option, password_option, stack
from sledger.cli.output import cell, print_error, print_fields, print_json
from sledger.governance.sending import Plan, Sent, send_plan, write_safe_files
from sledger.market.parties import Party, Step
from sledger.protocol.signing import Key

Command = Callable[..., None]
# Reads what stands on the chain after a command's last transaction.
Result = Callable[[TxReceipt], Mapping[str, object]]

site_argument = click.argument("site", type=ID)


def reads(show: Callable[..., int | None]) -> Callable[..., int | None]:
    """Make a command of a function that takes `contracts` and `as_json`."""

    @wraps(show)
    def command(deployment: Path, rpc: str, **options: Any) -> int | None:
        return show(contracts=Contracts.open(deployment, rpc), **options)

    return stack(chain_options, json_option)(command)


def sends(make_plan: Callable[..., Plan]) -> Command:
    """Make a command of a function that takes the contracts, and finds on the chain who must send."""
    return _sending(make_plan, lambda contracts, _, options: (make_plan(contracts, **options), None))


def sends_as_anyone(make_plan: Callable[..., Plan]) -> Command:
    """Make a command of a function that takes the contracts and the sender's address."""

    def prepare(contracts: Contracts, sender: Key | str | None, options: Any) -> tuple[Plan, None]:
        address = sender.address if isinstance(sender, Key) else _named(sender)
        return make_plan(contracts, address, **options), None

    return _sending(make_plan, prepare)


def acts_as(role: type[Party]) -> Callable[[Callable[..., Result]], Command]:
    """Make a command of a function that takes a party of the market, and calls its steps."""

    def decorate(act: Callable[..., Result]) -> Command:
        def prepare(contracts: Contracts, sender: Key | str | None, options: Any) -> tuple[Plan, Result]:
            actions: list[Action] = []
            party = role(contracts, sender if isinstance(sender, Key) else _named(sender), plan=actions)
            return Plan(actions, party.address), act(party, **options)

        return _sending(act, prepare)

    return decorate


def _named(safe: str | None) -> str:
    if safe is None:
        raise click.UsageError("Anyone can send this, so --safe-file needs --safe, the Safe's address.")
    return safe


def _sending(
    named_after: Callable[..., object],
    prepare: Callable[[Contracts, Key | str | None, Any], tuple[Plan, Result | None]],
) -> Command:
    @chain_options
    @click.option("--keystore", type=PATH, help="Send now, signed with this keystore.")
    @password_option
    @click.option("--safe-file", type=PATH, help="Send nothing, and write a Safe Transaction Builder file.")
    @click.option("--safe", type=ADDRESS, help="That Safe's address. By default, the account that must send.")
    @json_option
    @wraps(named_after)
    def command(
        deployment: Path,
        rpc: str,
        keystore: Path | None,
        password_file: Path | None,
        safe_file: Path | None,
        safe: str | None,
        as_json: bool,
        **options: Any,
    ) -> None:
        if (keystore is None) == (safe_file is None):
            raise click.UsageError(
                "Give either --keystore, to send now, or --safe-file, to write it for a Safe."
            )
        if keystore and safe:
            raise click.UsageError("--safe goes with --safe-file. Leave it out to send with --keystore.")
        contracts = Contracts.open(deployment, rpc)
        key = unlock(keystore, password_file) if keystore else None
        plan, result = prepare(contracts, key or safe, options)
        if key:
            _print_sent(send_plan(contracts, plan, key), result, as_json)
        elif safe_file:
            plan = Plan(plan.actions, safe or plan.sender)
            _print_written(plan, write_safe_files(contracts, plan, safe_file), as_json)

    return command


def _print_sent(sending: Iterable[Sent], result: Result | None, as_json: bool) -> None:
    sent = []
    for description, receipt, events in sending:
        transaction = receipt["transactionHash"].to_0x_hex()
        sent.append({"description": description, "transaction": transaction, "events": events})
        if not as_json:
            click.echo(f"{description}: done in {transaction}")
            for event in events:
                (_, name), *fields = event.items()
                click.echo(f"  {name}  " + "  ".join(f"{field}={cell(value)}" for field, value in fields))
    standing = result(receipt) if result and sent else {}
    if as_json:
        print_json({**standing, "transactions": sent})
    elif standing:
        print_fields(standing, as_json=False)
    elif not sent:
        click.echo("Nothing to do: the chain already says so.")


def _print_written(plan: Plan, paths: list[Path], as_json: bool) -> None:
    if as_json:
        print_json({"safe": plan.sender, "files": paths})
        return
    for path, action in zip(paths, plan.actions, strict=True):
        click.echo(f"{action.description}: wrote {path}")
    click.echo(f"Nothing was sent. Load {len(paths)} file(s) into the Transaction Builder of {plan.sender}.")


def print_steps(steps: Iterable[Step], as_json: bool) -> list[Step]:
    """A line for each, as it is done."""
    done = []
    for step in steps:
        done.append(step)
        if as_json:
            click.echo(json.dumps(step._asdict()))
        elif step.error:
            print_error(f"{step.description}: {step.error}")
        else:
            click.echo(step.description + (f": done in {step.transaction}" if step.transaction else "."))
    return done
