"""What the commands that read the chain or send transactions share."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import click
from web3.types import TxReceipt

from sledger.chain.abi import DESCRIBED, Action, describe
from sledger.chain.contracts import Contracts
from sledger.cli.keystores import unlock
from sledger.cli.options import (
    ADDRESS,
    PATH,
    chain_options,
    json_option,
    password_option,
    stack,
)
from sledger.cli.output import cell, print_fields, print_json, printable
from sledger.governance.safe import write_safe_files
from sledger.market.steps import Step
from sledger.protocol.signing import Key


class Plan(NamedTuple):
    actions: Sequence[Action]
    # The account that the contract expects these from, and so by default the Safe's address.
    sender: str
    # What stands on the chain afterwards, given the last receipt.
    result: Callable[[TxReceipt], Mapping[str, object]] | None = None


def plan_one(description: str, call: Any, sender: str) -> Plan:
    return Plan([Action(description, call)], sender)


def sends(make_plan: Callable[..., Plan]) -> Callable[..., None]:
    """Make a command of a function that takes the Registry and the command's own options."""

    @wraps(make_plan)
    def with_registry(contracts: Contracts, **options: Any) -> Plan:
        return make_plan(contracts.registry, **options)

    return sends_in_a_role(with_registry)


def sends_in_a_role(make_plan: Callable[..., Plan]) -> Callable[..., None]:
    """The same, of a function that takes the contracts, and finds on the chain who must send."""
    return _command(make_plan, lambda contracts, _, **options: make_plan(contracts, **options))


def sends_as_anyone(make_plan: Callable[..., Plan]) -> Callable[..., None]:
    """The same, of a function that takes the contracts and the sender's address."""

    @wraps(make_plan)
    def with_address(contracts: Contracts, sender: Key | str, **options: Any) -> Plan:
        return make_plan(contracts, sender if isinstance(sender, str) else sender.address, **options)

    return sends_with_key(with_address)


def sends_with_key(make_plan: Callable[..., Plan]) -> Callable[..., None]:
    """The same, of a function that takes the contracts and the key, or else the Safe's address."""

    def with_sender(contracts: Contracts, sender: Key | str | None, **options: Any) -> Plan:
        if sender is None:
            raise click.UsageError("Anyone can send this, so --safe-file needs --safe, the Safe's address.")
        return make_plan(contracts, sender, **options)

    return _command(make_plan, with_sender)


def _command(named_after: Callable[..., Plan], make_plan: Callable[..., Plan]) -> Callable[..., None]:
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
        plan = make_plan(contracts, key or safe, **options)
        if key:
            _send(contracts, plan, key, as_json)
        elif safe_file:
            _write_for_safe(contracts, plan._replace(sender=safe or plan.sender), safe_file, as_json)

    return stack(
        chain_options,
        click.option("--keystore", type=PATH, help="Send now, signed with this keystore."),
        password_option,
        click.option(
            "--safe-file", type=PATH, help="Send nothing, and write a Safe Transaction Builder file."
        ),
        click.option(
            "--safe", type=ADDRESS, help="That Safe's address. By default, whoever has the role for this."
        ),
        json_option,
    )(command)


def _send(contracts: Contracts, plan: Plan, key: Key, as_json: bool) -> None:
    sent, described = [], {contracts.deployment.contracts.get(name) for name in DESCRIBED}
    for action in plan.actions:
        receipt = contracts.node.send(action.call, key)
        # What was done may differ from what was asked: times are moved up.
        transaction, events = (
            receipt["transactionHash"].to_0x_hex(),
            [*filter(None, (describe(log) for log in receipt["logs"] if log["address"] in described))],
        )
        sent.append({"description": action.description, "transaction": transaction, "events": events})
        if not as_json:
            click.echo(f"{action.description}: done in {transaction}")
            for event in events:
                (_, name), *fields = event.items()
                click.echo(f"  {name}  " + "  ".join(f"{field}={cell(value)}" for field, value in fields))
    result = plan.result(receipt) if plan.result and sent else {}
    if as_json:
        print_json({**result, "transactions": sent})
    elif result:
        print_fields(result, as_json=False)
    elif not sent:
        click.echo("Nothing to do: the chain already says so.")


def _write_for_safe(contracts: Contracts, plan: Plan, safe_file: Path, as_json: bool) -> None:
    # Owners should not gather signatures for a call that would fail.
    for action in plan.actions:
        if not action.builds_on_the_last:
            contracts.node.call(action.call, sender=plan.sender)
    paths = write_safe_files(contracts, plan.actions, safe_file, plan.sender, int(time.time()))
    if as_json:
        print_json({"safe": plan.sender, "files": [str(path) for path in paths]})
        return
    for path, action in zip(paths, plan.actions, strict=True):
        click.echo(f"{action.description}: wrote {path}")
    click.echo(f"Nothing was sent. Load {len(paths)} file(s) into the Transaction Builder of {plan.sender}.")


def reads(show: Callable[..., int | None]) -> Callable[..., int | None]:
    """Make a command of a function that takes `contracts` and `as_json`."""

    @wraps(show)
    def command(deployment: Path, rpc: str, **options: Any) -> int | None:
        return show(contracts=Contracts.open(deployment, rpc), **options)

    return stack(chain_options, json_option)(command)


def print_steps(steps: Iterable[Step], as_json: bool) -> list[Step]:
    """A line for each, as it is done."""
    done = []
    for step in steps:
        done.append(step)
        if as_json:
            click.echo(json.dumps(step._asdict()))
        elif step.error:
            click.echo(f"Error: {step.description}: {printable(step.error)}", err=True)
        else:
            click.echo(step.description + (f": done in {step.transaction}" if step.transaction else "."))
    return done
