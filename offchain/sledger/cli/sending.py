"""What every command that changes the Registry shares: send with a keystore, or write a file for a Safe."""

import time
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from sledger.cli.options import PATH, ask_password, chain_options, from_environment, json_option, stack
from sledger.cli.output import cell, print_json

if TYPE_CHECKING:
    from sledger.chain.contracts import Contracts
    from sledger.governance.actions import Action


class Plan(NamedTuple):
    actions: Sequence["Action"]
    # The account that the Registry expects these from, and so the Safe's address.
    sender: str


def plan_one(description: str, call: Any, sender: str) -> Plan:
    from sledger.governance.actions import Action

    return Plan([Action(description, call)], sender)


def sends(make_plan: Callable[..., Plan]) -> Callable[..., None]:
    """Make a command of a function that takes the Registry and the command's own options."""

    @wraps(make_plan)
    def command(
        deployment: Path,
        rpc: str,
        keystore: Path | None,
        password_file: Path | None,
        safe_file: Path | None,
        as_json: bool,
        **options: Any,
    ) -> None:
        from sledger.chain.contracts import Contracts

        if (keystore is None) == (safe_file is None):
            raise click.UsageError(
                "Give either --keystore, to send now, or --safe-file, to write it for a Safe."
            )
        contracts = Contracts.open(deployment, rpc)
        plan = make_plan(contracts.registry, **options)
        if keystore:
            _send(contracts, plan, keystore, password_file, as_json)
        elif safe_file:
            _write_for_safe(contracts, plan, safe_file, as_json)

    return stack(
        chain_options,
        click.option("--keystore", type=PATH, help="Send now, signed with this keystore."),
        from_environment(
            "--password-file", PATH, "Holds the keystore's password. Without it, you are asked."
        ),
        click.option(
            "--safe-file", type=PATH, help="Send nothing, and write a Safe Transaction Builder file."
        ),
        json_option,
    )(command)


def _send(
    contracts: "Contracts", plan: Plan, keystore: Path, password_file: Path | None, as_json: bool
) -> None:
    from sledger.chain.keystore import open_keystore
    from sledger.governance.actions import describe_events

    key = open_keystore(keystore, ask_password(password_file))
    sent = []
    for action in plan.actions:
        receipt = contracts.node.send(action.call, key)
        transaction, events = receipt["transactionHash"].to_0x_hex(), describe_events(contracts, receipt)
        sent.append({"description": action.description, "hash": transaction, "events": events})
        if not as_json:
            click.echo(f"{action.description}: done in {transaction}")
            for event in events:
                (_, name), *fields = event.items()
                click.echo(f"  {name}  " + "  ".join(f"{field}={cell(value)}" for field, value in fields))
    if as_json:
        print_json({"transactions": sent})
    elif not sent:
        click.echo("Nothing to do: the Registry already says so.")


def _write_for_safe(contracts: "Contracts", plan: Plan, safe_file: Path, as_json: bool) -> None:
    from sledger.governance.safe import write_safe_files

    # Owners should not gather signatures for a call that would fail.
    for action in plan.actions:
        contracts.node.call(action.call, sender=plan.sender)
    paths = write_safe_files(contracts, plan.actions, safe_file, plan.sender, int(time.time()))
    if as_json:
        print_json({"safe": plan.sender, "files": [str(path) for path in paths]})
        return
    for path, action in zip(paths, plan.actions, strict=True):
        click.echo(f"{action.description}: wrote {path}")
    click.echo(f"Nothing was sent. Load {len(paths)} file(s) into the Transaction Builder of {plan.sender}.")
